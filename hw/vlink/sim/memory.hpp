// The timing of private caches, a shared last level, MESI with a directory, the interconnect and DRAM.
// It holds no data. A miss has two steps: it joins its line's queue at the directory, and it takes effect
// when its snoops arrive. Until then the other cores go on using their copies.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "memferry/vlink/model.hpp"
#include "parameters.hpp"

namespace memferry::vlink::sim {

/// An address divided by the size of a line.
using LineNumber = std::uint64_t;

/// Something that serves one user in each cycle, and can be booked ahead.
class Calendar {
 public:
  /// Takes the first `cycles` that are free from `at` on, and returns the end of the last.
  Cycle book(Cycle at, Cycle cycles) noexcept {
    for (; cycles != 0; ++at) {
      Cycle& slot = booked_[at % kHorizon];
      if (std::exchange(slot, at) != at) --cycles;
    }
    return at;
  }

 private:
  static constexpr Cycle kHorizon = 1 << 15;
  std::vector<Cycle> booked_ = std::vector<Cycle>(kHorizon, kNoCycle);
};

/// The tags of a set-associative cache that evicts its least recently used line.
class Tags {
 public:
  static constexpr LineNumber kNoLine = UINT64_MAX;

  struct Way {
    LineNumber line = kNoLine;
    Cycle ready = 0;
    std::uint64_t used = 0;
    bool exclusive = false, dirty = false, pushable = false;
    bool written = false;  // Since it came to this cache.
  };

  explicit Tags(const Parameters::Level& level)
      : ways_(level.size / kLineBytes), set_size_(level.ways), set_mask_(ways_.size() / level.ways - 1) {}

  [[nodiscard]] Way* find(LineNumber line) noexcept {
    for (Way& way : set_of(line)) {
      if (way.line == line) return &way;
    }
    return nullptr;
  }
  [[nodiscard]] Way& victim_for(LineNumber line) noexcept;
  void use(Way& way) noexcept { way.used = ++uses_; }
  [[nodiscard]] std::span<Way> all() noexcept { return ways_; }

 private:
  std::span<Way> set_of(LineNumber line) noexcept {
    return {&ways_[(line & set_mask_) * set_size_], set_size_};
  }

  std::vector<Way> ways_;
  std::uint64_t set_size_, set_mask_, uses_ = 0;
};

class Memory {
 public:
  enum class Packet { header, line };

  /// Hears that a core has lost a line, or its pushable bit.
  using Listener = std::function<void(unsigned core, LineNumber line)>;

  Memory(const Parameters& parameters, Stats& stats, Listener listener);

  /// Whole lines that were never used. `warm` ones begin in the last level, as if just initialised.
  [[nodiscard]] Address allocate(std::uint64_t bytes, bool warm);

  [[nodiscard]] bool holds(unsigned core, LineNumber line, bool to_write) noexcept {
    const Tags::Way* way = private_[core].find(line);
    return way != nullptr && (way->exclusive || !to_write);
  }

  /// A hit. Returns when the line's data is, or was, there.
  Cycle use(unsigned core, LineNumber line, bool to_write) noexcept;

  struct Lookup {
    Cycle done;
    bool is_contended;  ///< If not, no other core can tell when the miss takes effect.
  };
  [[nodiscard]] Lookup look_up(unsigned core, LineNumber line, bool to_write, Cycle at);

  /// The second step of a miss. Returns when the core has the line.
  Cycle fill(unsigned core, LineNumber line, bool to_write, Cycle looked_up);

  /// Returns when a packet that is ready `at` that time has left for its destination.
  Cycle send(Cycle at, Packet packet) noexcept;

  [[nodiscard]] bool is_pushable(unsigned core, LineNumber line) noexcept;
  void set_pushable(unsigned core, LineNumber line, bool pushable);
  void clear_pushable(unsigned core) noexcept;
  void evict_all(unsigned core, Cycle at);

 private:
  struct Entry {
    std::uint64_t sharers = 0;  // A bit for each core.
    Cycle free_at = 0;
    unsigned queued = 0;    // Misses between their two steps.
    bool is_owned = false;  // One core will have it alone, after those.
  };
  static constexpr LineNumber kLinesInPage = 1024;

  static std::uint64_t bit(unsigned core) noexcept { return std::uint64_t{1} << core; }
  Entry& entry(LineNumber line);
  Cycle cross(Cycle at, Packet packet) noexcept { return send(at, packet) + parameters_.bus.latency; }
  Cycle serve_miss(unsigned core, LineNumber line, bool to_write, bool has_data, Cycle looked_up);
  Cycle snoop(unsigned core, LineNumber line, bool invalidates, bool supplies, Cycle at);
  Cycle read_shared(LineNumber line, Cycle at);
  Tags::Way& fill_shared(LineNumber line, Cycle at);
  void evict(unsigned core, Tags::Way& way, Cycle at);

  const Parameters& parameters_;
  Stats& stats_;
  Listener listener_;
  std::vector<Tags> private_;
  std::vector<std::vector<LineNumber>> made_pushable_;  // By each core, since its last context switch.
  Tags shared_;
  std::vector<std::unique_ptr<Entry[]>> directory_;
  Calendar bus_, dram_;
  Address allocated_ = 0;
};

}  // namespace memferry::vlink::sim
