// The whole simulated machine. Whatever a program holds of it keeps it alive.
#pragma once

#include <random>

#include "cores.hpp"
#include "system.hpp"
#include "transport.hpp"

namespace memferry::vlink::sim {

struct Chip : std::enable_shared_from_this<Chip> {
  Chip(const QueueKind& of_queues, const Parameters& given);

  /// The running thread if it is one of this chip's, or else null.
  [[nodiscard]] Thread* own_thread() const noexcept {
    Thread* self = Thread::running();
    return self != nullptr && &self->chip == this ? self : nullptr;
  }

  /// As Thread::caller(), and it must be one of this chip's.
  [[nodiscard]] Thread& caller() const;

  /// The calling thread's time, or else that of the last event.
  [[nodiscard]] Cycle now() const noexcept {
    const Thread* self = own_thread();
    return self != nullptr ? std::max(self->now(), timeline.now) : timeline.now;
  }

  [[nodiscard]] Deadline time_of(Cycle cycle) const noexcept {
    return Deadline(std::chrono::nanoseconds(cycle * 1000 / parameters.megahertz));
  }
  void record(std::string_view track, std::string_view name, Cycle begin, Cycle end,
              std::size_t bytes = 0) const;

  /// True once in `one_in` calls on average, or never for 0.
  bool happens(std::uint64_t one_in) { return one_in != 0 && noise() % one_in == 0; }

  struct Array {
    Address address = 0;
    std::size_t bytes = 0;
  };

  const QueueKind& kind;
  const Parameters parameters;
  Stats stats;
  std::minstd_rand noise;
  Timeline timeline;
  Memory memory;
  Cores cores;
  System system;
  std::unordered_map<const void*, Array> arrays;  // Those of reads() and writes().
  std::size_t queues_made = 0, caf_queues = 0;
};

}  // namespace memferry::vlink::sim
