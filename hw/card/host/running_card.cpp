#include "running_card.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>

#include "base/process.hpp"
#include "memferry/base/size.hpp"
#include "memferry_card_interface.h"
#include "memory/pmem/store.hpp"
#include "mfcard.h"

namespace memferry::card_host {
namespace {

using card_sim::kMemoryBytes;

constexpr std::uint64_t kCyclesAtATime = 64;

// To the driver, memory without a directory is a new card's. A file of the same size may be anything.
bool is_blank_or_marked(const pmem::Descriptor& file) {
  std::vector<std::uint64_t> start(MiB / sizeof(std::uint64_t));
  if (pread(file.get(), start.data(), MiB, 0) < 0) return false;
  return start[0] == MFCARD_DIRECTORY_MARK ||
         start[MFCARD_DIRECTORY_BYTES / sizeof start[0]] == MFCARD_DIRECTORY_MARK ||
         std::ranges::all_of(start, [](std::uint64_t word) { return word == 0; });
}

// The lock lasts as long as the mapping.
pmem::Descriptor open_memory(const std::string& file) {
  pmem::Descriptor opened(open(file.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  struct stat status {};
  if (opened.get() < 0 || fstat(opened.get(), &status) != 0)
    throw Error::system(errno, "cannot open " + file);
  if (flock(opened.get(), LOCK_EX | LOCK_NB) != 0) {
    throw Error(ErrorKind::unavailable, "another process is simulating a card in " + file, EBUSY);
  }
  if (!S_ISREG(status.st_mode) || (status.st_size != 0 && status.st_size != kMemoryBytes) ||
      !is_blank_or_marked(opened)) {
    throw Error::invalid(file + " is not a card's memory of " + format_size(kMemoryBytes) +
                         "; name a new file");
  }
  // A store into a hole on a full disk would be SIGBUS.
  if (const int code = posix_fallocate(opened.get(), 0, kMemoryBytes)) {
    if (status.st_size == 0) std::ignore = ftruncate(opened.get(), 0);
    throw Error::system(code, "cannot take " + format_size(kMemoryBytes) + " for " + file);
  }
  return opened;
}

std::shared_ptr<std::byte> map_memory(const std::string& file) {
  const pmem::Descriptor opened = file.empty() ? pmem::Descriptor(-1) : open_memory(file);
  const int flags = file.empty() ? MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE : MAP_SHARED;
  void* memory = mmap(nullptr, kMemoryBytes, PROT_READ | PROT_WRITE, flags, opened.get(), 0);
  if (memory == MAP_FAILED) throw Error::system(errno, "cannot map the simulated card's memory");
  madvise(memory, kMemoryBytes, MADV_DONTFORK);
  return {static_cast<std::byte*>(memory), [](std::byte* mapped) { munmap(mapped, kMemoryBytes); }};
}

}  // namespace

RunningCard::RunningCard(card_sim::Host& host, const std::string& file)
    : storage_(map_memory(file)),
      simulator_(memferry_card_simulator(host, {.storage = {storage_.get(), kMemoryBytes}})) {
  posted_.reserve(MFC_FUNCTIONS);
  delivered_.reserve(MFC_FUNCTIONS);
  thread_ = start_thread("memferry rtl", [this] { run(); });
}

RunningCard::~RunningCard() {
  closing_ = true;
  nudge();
  thread_.join();
}

void RunningCard::nudge() noexcept {
  ++changes_;
  wake(changes_);
}

std::unique_lock<std::mutex> RunningCard::pause() {
  ++arriving_;
  std::unique_lock lock(mutex_);
  --arriving_;
  nudge();
  deliver();
  return lock;
}

std::uint64_t RunningCard::read(std::uint32_t offset) {
  const auto paused = pause();
  return simulator_->read(offset);
}

void RunningCard::write(std::uint32_t offset, std::uint64_t value, unsigned bytes) {
  const auto paused = pause();
  simulator_->write(offset, value, bytes);
}

void RunningCard::post(std::uint32_t offset, std::uint64_t value) noexcept {
  std::unique_lock lock(posted_lock_);
  const auto same = std::ranges::find(posted_, offset, &Posted::value_type::first);
  (same != posted_.end() ? *same : posted_.emplace_back()) = {offset, value};
  lock.unlock();
  nudge();
}

void RunningCard::deliver() {
  std::unique_lock lock(posted_lock_);
  posted_.swap(delivered_);
  lock.unlock();
  for (const auto& [offset, value] : delivered_) simulator_->write(offset, value);
  delivered_.clear();
}

void RunningCard::run() {
  while (true) {
    const std::uint32_t seen = changes_;
    if (closing_) return;
    if (arriving_ == 0) {
      const std::lock_guard lock(mutex_);
      deliver();
      if (simulator_->run(kCyclesAtATime)) continue;
    }
    park(changes_, seen);
  }
}

}  // namespace memferry::card_host
