// "card:sim": the driver's own code, tied to a simulated card in this process. A bus address is a pointer.
#include <sys/mman.h>
#include <unistd.h>

#include "core.h"
#include "memferry/base/error.hpp"
#include "memferry/base/park.hpp"
#include "memory/pages.hpp"
#include "move/card/port.hpp"
#include "running_card.hpp"

namespace memferry::card_host {
namespace {

constexpr std::uint64_t kWindowBytes = 4 * GiB;

class InProcess final : public card::Port, public mfcard, card_sim::Host {
 public:
  explicit InProcess(const std::string& file) : mfcard{}, hardware(*this, file) {
    function_count = MFC_FUNCTIONS;
    window_pages = kWindowBytes / MFC_HOST_PAGE_BYTES;
    int error = mfcard_silence(this);
    if (error == 0) error = mfcard_start(this, false);
    if (error == 0) error = mfcard_open(this, &session_);
    if (error == 0) return;
    mfcard_stop(this);
    if (complaint == nullptr) throw Error::system(-error, "cannot start the simulated card");
    throw Error(ErrorKind::unavailable, complaint.load() + std::string(", so the file is left as it is"),
                -error);
  }

  ~InProcess() override {
    mfcard_close(&session_);
    mfcard_stop(this);
  }

  static InProcess& of(mfcard* card) { return *static_cast<InProcess*>(card); }

  int request(unsigned long code, void* argument) noexcept override {
    mfcard_request copied;
    std::memcpy(&copied, argument, _IOC_SIZE(code));
    const int error = mfcard_serve(&session_, code, &copied);
    if (error == 0) std::memcpy(argument, &copied, _IOC_SIZE(code));
    return -error;
  }

  int map(card::MappedRing& ring) noexcept override {
    mfcard_function* function = mfcard_hold_ring(&session_, ring.info.number);
    ring.memory = static_cast<std::byte*>(function->ring.data);
    mfcard_let_go_of_ring(&session_, function);
    return 0;
  }

  void unmap(const card::MappedRing& /*ring*/) noexcept override {}

  void ring_bell(const card::MappedRing& ring, std::uint32_t submitted) noexcept override {
    hardware.post(ring.info.number * MFC_WINDOW_BYTES + MFC_REG_DOORBELL, submitted);
  }

  std::atomic<bool> cut_off{false};
  std::atomic<const char*> complaint{nullptr};
  ParkWord interrupts{0};

 private:
  // The card reads whole lines, and so bytes beside a copy that are another object's or another thread's.
  __attribute__((no_sanitize("address", "thread"))) bool read(std::uint64_t address,
                                                              std::span<std::byte> bytes) override {
    if (cut_off) return false;
    const auto* from = reinterpret_cast<const volatile std::byte*>(address);
    std::size_t at = 0;
    for (; address % 8 == 0 && at + 8 <= bytes.size(); at += 8) {
      const std::uint64_t word = *reinterpret_cast<const volatile std::uint64_t*>(from + at);
      std::memcpy(&bytes[at], &word, sizeof word);
    }
    for (; at < bytes.size(); ++at) bytes[at] = from[at];
    return true;
  }

  void write(std::uint64_t address, std::span<const std::byte> bytes) override {
    if (cut_off) return;
    std::uint64_t word = 0;
    const bool may_complete = bytes.size() == sizeof word && address % sizeof word == 0;
    std::memcpy(may_complete ? &word : reinterpret_cast<void*>(address), bytes.data(), bytes.size());
    if (may_complete) WRITE_ONCE(*reinterpret_cast<std::uint64_t*>(address), word);
  }

  void interrupt(unsigned /*function*/) override {
    ++interrupts;
    wake(interrupts);
  }

  mfcard_session session_{};

 public:
  RunningCard hardware;  // Last, since its thread uses the rest.
};

}  // namespace
}  // namespace memferry::card_host

using memferry::card_host::InProcess;

u64 mfcard_read(mfcard* card, u32 offset) { return InProcess::of(card).hardware.read(offset); }
void mfcard_write(mfcard* card, u32 offset, u64 value) { InProcess::of(card).hardware.write(offset, value); }
void mfcard_complain(mfcard* card, const char* message) { InProcess::of(card).complaint = message; }

void mfcard_cut_off(mfcard* card) {
  const auto paused = InProcess::of(card).hardware.pause();
  InProcess::of(card).cut_off = true;
}

int mfcard_alloc_dma(mfcard* /*card*/, mfcard_dma* dma, size_t size) {
  void* data =
      memferry::map_aligned(memferry::round_up(size, memferry::page_size()), PROT_READ | PROT_WRITE, 0)
          .data();
  *dma = {data, reinterpret_cast<std::uintptr_t>(data), size};
  return data != nullptr ? 0 : -ENOMEM;
}

void mfcard_free_dma(mfcard* /*card*/, mfcard_dma* dma) {
  if (dma->data != nullptr) memferry::unmap_pages({static_cast<std::byte*>(dma->data), dma->size});
}

int mfcard_pin_pages(mfcard_session* /*session*/, mfcard_pinned* pinned, u64 address) {
  const std::span bytes(reinterpret_cast<const std::byte*>(address), pinned->run.count * MFC_HOST_PAGE_BYTES);
  const int code =
      pinned->writable ? memferry::populate_for_writing(bytes) : memferry::populate_for_reading(bytes);
  for (u64 page = 0; page < pinned->run.count; ++page) {
    pinned->bus_addresses[page] = address + page * MFC_HOST_PAGE_BYTES;
  }
  return code == 0 || code == EINVAL ? 0 : -EFAULT;
}

void mfcard_unpin_pages(mfcard_session* /*session*/, mfcard_pinned* /*pinned*/) {}

u64 mfcard_interrupts(mfcard* card) { return InProcess::of(card).interrupts; }

int mfcard_sleep(mfcard* card, u64 seen, u32 microseconds, bool /*interruptible*/) {
  const memferry::KeepThread for_the_locks;
  memferry::park(InProcess::of(card).interrupts, seen,
                 memferry::Clock::now() + std::chrono::microseconds(microseconds));
  return 0;
}

bool mfcard_caller_is_dying() { return false; }
u32 mfcard_caller_uid() { return geteuid(); }
u32 mfcard_caller_gid() { return getegid(); }
bool mfcard_caller_in_group(u32 gid) { return gid == getegid() || group_member(gid) != 0; }
bool mfcard_caller_is_privileged() { return geteuid() == 0; }

[[gnu::visibility("default")]] memferry::card::Port* memferry_card_in_process(const std::string& file) {
  return new InProcess(file);
}
