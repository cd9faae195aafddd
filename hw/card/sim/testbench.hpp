// A machine around the simulated card, and a driver's part in it, for the RTL's tests and benchmarks.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "memferry_card_interface.h"
#include "simulator.hpp"

namespace memferry::card_sim {

using Bytes = std::vector<std::uint8_t>;

inline constexpr std::size_t kHostPage = MFC_HOST_PAGE_BYTES;

/// Rights to a page, which have the same bits on both sides.
enum Rights : unsigned { kNone, kRead, kWrite, kBoth };
static_assert(MFC_MMU_READ_MASK == kRead && MFC_HOST_ENTRY_READ_MASK == kRead);
static_assert(MFC_MMU_WRITE_MASK == kWrite && MFC_HOST_ENTRY_WRITE_MASK == kWrite);

inline mfc_descriptor descriptor(unsigned op, std::uint64_t destination, std::uint64_t source,
                                 std::uint64_t length) {
  return {.opcode = static_cast<__u8>(op), .destination = destination, .source = source, .length = length};
}

/// Bytes that are seeded noise.
inline Bytes noise(std::size_t size, std::uint64_t seed) {
  // It repeats, but not at a distance of whole lines.
  constexpr std::size_t kPeriod = 65'521;
  Bytes bytes(size);
  for (std::size_t at = 0; at + 8 <= std::min(size, kPeriod); at += 8) {
    seed = seed * 6364136223846793005 + 1442695040888963407;
    const std::uint64_t word = seed ^ seed >> 32;
    std::memcpy(&bytes[at], &word, 8);
  }
  for (std::size_t at = kPeriod; at < size; at += kPeriod) {
    std::memcpy(&bytes[at], bytes.data(), std::min(kPeriod, size - at));
  }
  return bytes;
}

class Testbench : Host {
 public:
  /// Where `host` and the driver's own memory lie on the bus. Both test the address's high bits.
  static constexpr std::uint64_t kHostBase = 0x8765'4321'0000'0000, kDriverBase = 0x1234'0000'0000'0000;

  /// A started function. Addresses are on the bus.
  struct Function {
    unsigned id, space, order;
    std::uint64_t host_pages, table, ring, completions;
    std::uint32_t submitted = 0;
    std::vector<unsigned> statuses;  ///< Of the descriptors that have completed.
    unsigned interrupts = 0;
    [[nodiscard]] std::uint32_t outstanding() const { return submitted - statuses.size(); }
    [[nodiscard]] bool full() const { return outstanding() == 1U << order; }
  };

  /// Both memories start as noise. The environment's MEMFERRY_WAVEFORM names a VCD file to write.
  Testbench(Options options, std::size_t host_bytes, std::size_t card_frames)
      : host(noise(host_bytes, options.seed)), memory(noise(card_frames * kPageBytes, ~options.seed)) {
    options.storage = std::as_writable_bytes(std::span(memory));
    options.waveform = std::getenv("MEMFERRY_WAVEFORM");
    card.reset(memferry_card_simulator(*this, options));
  }

  void map_card(unsigned space, std::uint64_t page, std::uint64_t frame, Rights rights) const {
    card->write(MFC_REG_MMU,
                MFC_PUT(MMU_SPACE, space) | MFC_PUT(MMU_PAGE, page) | MFC_PUT(MMU_FRAME, frame) | rights);
  }

  void map_host(const Function& function, std::uint64_t page, std::uint64_t frame, Rights rights) {
    put(function.table + page * 8, (kHostBase + frame * kHostPage) | rights);
  }

  /// Starts a function with an empty host table. The reference stays valid.
  Function& start(unsigned id, unsigned space, unsigned order, std::uint64_t host_pages) {
    // No more aligned than the card demands.
    Function& function = functions_.emplace_back(Function{
        id, space, order, host_pages, allocate(host_pages * 8, 8),
        allocate(sizeof(mfc_descriptor) << order, 32), allocate(sizeof(mfc_completion) << order, 8)});
    // A usable entry lies past the table's end, for a card that would look there.
    map_host(function, host_pages, 0, kBoth);
    card->write(MFC_REG_RING, function.ring);
    card->write(MFC_REG_COMPLETIONS, function.completions);
    card->write(MFC_REG_HOST_TABLE, function.table);
    card->write(MFC_REG_HOST_PAGES, host_pages);
    card->write(MFC_REG_START,
                MFC_PUT(START_FUNCTION, id) | MFC_PUT(START_SPACE, space) | MFC_PUT(START_RING_ORDER, order));
    return function;
  }

  /// Starts a function that sees all of both memories as they lie.
  Function& start_open(unsigned id, unsigned order = 6) {
    for (std::size_t frame = 0; frame < memory.size() / kPageBytes; ++frame)
      map_card(id, frame, frame, kBoth);
    Function& function = start(id, id, order, host.size() / kHostPage);
    for (std::size_t page = 0; page < function.host_pages; ++page) map_host(function, page, page, kBoth);
    return function;
  }

  void write_register(const Function& function, unsigned offset, std::uint64_t value) const {
    card->write(function.id * MFC_WINDOW_BYTES + offset, value);
  }

  /// Puts a descriptor in the ring, which has room, without ringing the doorbell.
  void queue(Function& function, const mfc_descriptor& work) {
    put(function.ring + sizeof work * (function.submitted++ % (1U << function.order)), work);
  }

  /// Waits for room, queues a descriptor and rings the doorbell.
  void submit(Function& function, const mfc_descriptor& work) {
    run_until([&] { return !function.full(); });
    queue(function, work);
    write_register(function, MFC_REG_DOORBELL, function.submitted);
  }

  /// Submits a descriptor and returns its status.
  unsigned execute(Function& function, const mfc_descriptor& work) {
    submit(function, work);
    drain(function);
    return function.statuses.back();
  }

  void drain(const Function& function) {
    run_until([&] { return function.outstanding() == 0; });
  }

  void fence() {
    card->write(MFC_REG_FENCE, 1);
    for (const std::uint64_t start = card->cycle(); card->read(MFC_REG_FENCE) != 0;) check_patience(start);
  }

  void stop(const Function& function) {
    card->write(MFC_REG_STOP, MFC_PUT(STOP_FUNCTION, function.id));
    fence();
  }

  template <class Condition>
  void run_until(Condition condition) {
    for (const std::uint64_t start = card->cycle(); !condition(); check_patience(start)) {
      if (!card->run(1) && !condition()) throw std::logic_error("the card went idle with work undone");
    }
  }

  Bytes host, memory;
  std::unique_ptr<Simulator> card;
  std::function<void(Function&)> on_completion;  ///< Is called in the cycle in which one arrives.
  std::function<void(std::size_t at, std::size_t bytes)> on_data;  ///< Likewise for a write to `host`.
  std::uint64_t unreadable = 0;  ///< The bus address of a line whose reads fail.

 private:
  void check_patience(std::uint64_t start) const {
    if (card->cycle() - start > 5'000'000) throw std::logic_error("the card hangs");
  }

  std::uint64_t allocate(std::size_t bytes, std::size_t alignment) {
    const std::size_t at = driver_.size() + alignment;
    driver_.resize((at + bytes) / kBeatBytes * kBeatBytes + 2 * kBeatBytes);
    return kDriverBase + at;
  }

  template <class T>
  void put(std::uint64_t address, const T& value) {
    std::memcpy(&driver_[address - kDriverBase], &value, sizeof value);
  }

  bool read(std::uint64_t address, std::span<std::byte> into) override {
    if (address == unreadable) return false;
    const bool data = address >= kHostBase;
    std::memcpy(into.data(), data ? &host.at(address - kHostBase) : &driver_.at(address - kDriverBase),
                into.size());
    return true;
  }

  void write(std::uint64_t address, std::span<const std::byte> from) override {
    if (address >= kHostBase) {
      std::memcpy(&host.at(address - kHostBase), from.data(), from.size());
      if (on_data) on_data(address - kHostBase, from.size());
      return;
    }
    for (Function& function : functions_) {
      mfc_completion completion{};
      const std::size_t slot = function.statuses.size() % (1U << function.order);
      if (address != function.completions + slot * sizeof completion || from.size() != sizeof completion)
        continue;
      std::memcpy(&completion, from.data(), sizeof completion);
      if (completion.count != function.statuses.size() + 1) break;
      function.statuses.push_back(completion.status);
      if (on_completion) on_completion(function);
      return;
    }
    throw std::logic_error("the card wrote something other than a next completion to the driver's memory");
  }

  void interrupt(unsigned id) override {
    for (Function& function : functions_) function.interrupts += function.id == id;
  }

  Bytes driver_;
  std::deque<Function> functions_;
};

}  // namespace memferry::card_sim
