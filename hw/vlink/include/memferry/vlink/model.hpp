/// A timing model of a multicore with Virtual-Link. Code really runs on it, and the model counts the cycles.
///
///     vlink::Model model("virtual-link");
///     graph.run(model);
///     model.stats().seconds;
///
/// A *thread* is a worker of a Graph, or comes from spawn(). All of them take turns on the host thread that
/// runs the model, in the order of their simulated times, so a program always gives the same figures. They
/// must not wait for each other by any means but the model's, nor hold a host mutex across a call of it.
///
/// A thread's own work takes time in three ways: spend(); reads() and writes(); and, in code compiled with
/// -fsanitize-coverage=trace-pc, the setting core.block for each basic block that it runs.
#pragma once

#include <functional>
#include <memory>
#include <ranges>
#include <span>
#include <string>
#include <string_view>

#include "memferry/flow/executor.hpp"
#include "memferry/vlink/config.hpp"

namespace memferry::vlink {

namespace sim {
struct Chip;
}

/// What has happened since the model was made.
struct Stats {
  std::uint64_t cycles = 0;
  double seconds = 0;
  std::uint64_t messages = 0;        ///< Received from any queue.
  std::uint64_t snoops = 0;          ///< Requests that a private cache had to answer.
  std::uint64_t invalidations = 0;   ///< Of those, the ones that took its copy.
  std::uint64_t upgrades = 0;        ///< Writes to a line that was held shared.
  std::uint64_t memory_lines = 0;    ///< Read from DRAM or written to it.
  std::uint64_t bus_cycles = 0;      ///< In which the interconnect carried a packet.
  std::uint64_t refused_pushes = 0;  ///< For lack of room in a device.
  std::uint64_t injections = 0;      ///< Of a line into a cache, asked for or not.
  std::uint64_t rejections = 0;      ///< Of those, the ones that the cache turned away.
  std::uint64_t speculations = 0;    ///< The injections that nobody had asked for.
  std::uint64_t failed_speculations = 0;
  std::uint64_t context_switches = 0;

  bool operator==(const Stats&) const = default;
};

struct ThreadOptions {
  std::string name;  ///< For errors and traces.
  unsigned core = 0;
  unsigned process = 0;  ///< Threads with one number share their endpoints.
};

/// One host thread at a time may use a Model and all that belongs to it. Any may cancel a Graph on it.
class Model final : public Executor {
 public:
  /// The names that `queue` may have, from "lock-free" to SPAMeR with each predictor.
  [[nodiscard]] static std::span<const std::string_view> queue_kinds() noexcept;

  /// Every link of a Graph and every Queue on this model is of the kind `queue`.
  /// Throws for an unknown kind or an impossible machine, and names the setting.
  explicit Model(std::string_view queue = "virtual-link", const Config& config = {});
  Model(const Model&) = delete;
  ~Model() override;

  /// Adds a thread. Those on one core share it by time slices, and give way when they wait.
  void spawn(const ThreadOptions& options, std::function<void()> work);

  /// Simulates until all threads have ended. If one throws, the others are stopped by ErrorKind::cancelled,
  /// and this rethrows the first exception. A deadlock is an Error that says who waits for whom.
  void run();

  [[nodiscard]] Stats stats() const;

  // For a Graph.
  void prepare(const GraphShape& shape) override;
  [[nodiscard]] std::unique_ptr<Worker> start(std::function<void()> work, unsigned core) override;
  [[nodiscard]] unsigned cores() const noexcept override;
  [[nodiscard]] bool has_idle_core() const noexcept override { return true; }
  void yield() override {}
  void park(const ParkWord& word, std::uint32_t expected) override;
  void wake(const ParkWord& word) noexcept override;
  void pause(std::chrono::nanoseconds time) noexcept override;
  [[nodiscard]] Deadline now() const noexcept override;
  [[nodiscard]] const Allocator& allocator() const noexcept override { return *allocator_; }
  [[nodiscard]] const Schedule& schedule() const noexcept override { return Schedule::polling(); }

 private:
  friend class Queue;
  std::shared_ptr<sim::Chip> chip_;
  std::unique_ptr<Allocator> allocator_;
};

namespace detail {
void touch(std::span<const std::byte> array, std::size_t offset, std::size_t bytes, bool writes);

template <class Array>
void touch(const Array& array, std::size_t first, std::size_t count, bool writes) {
  constexpr std::size_t kEach = sizeof(std::ranges::range_value_t<Array>);
  touch(std::as_bytes(std::span(array)), first * kEach, count * kEach, writes);
}
}  // namespace detail

// Outside a model's thread these do nothing, so a kernel that calls them still runs on hardware.

/// Keeps the caller's core busy.
void spend(std::uint64_t cycles);

/// Takes `count` items of `array`, from `first` on, through the modelled caches. An array is known by its
/// start, so always pass the whole. It lies in DRAM at first. Throws for items past its end.
template <std::ranges::contiguous_range Array>
void reads(const Array& array, std::size_t first, std::size_t count = 1) {
  detail::touch(array, first, count, false);
}
template <std::ranges::contiguous_range Array>
void writes(const Array& array, std::size_t first, std::size_t count = 1) {
  detail::touch(array, first, count, true);
}

/// In its scope basic blocks take no time. It is for checks, logs and measurements.
class Unclocked {
 public:
  Unclocked() noexcept;
  Unclocked(const Unclocked&) = delete;
  ~Unclocked();

 private:
  bool was_unclocked_;
};

}  // namespace memferry::vlink
