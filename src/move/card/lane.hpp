#pragma once

#include <deque>
#include <list>

#include "memferry/move/engine.hpp"
#include "move/card/ring.hpp"

namespace memferry::card {

/// An engine's ring on one card, and the thread that pins memory for it, feeds it and reaps it.
/// Batches take turns by descriptor, so a small copy does not wait for all of a large one.
class Lane {
 public:
  /// Two of these are pinned at a time, which stays within Linux's usual limit of 8 MiB.
  static constexpr std::uint64_t kPiece = 2 << 20;

  explicit Lane(Session& session);

  /// Requires that it has no batch.
  ~Lane();

  /// As Engine::submit. Any thread may call it.
  void submit(Batch batch, Completion done);

 private:
  struct Work {
    Batch batch;
    Completion done;
    Outcome outcome;
    std::size_t next = 0;     // The first transfer that is not wholly in the ring,
    std::uint64_t taken = 0;  // and how much of it is.
    bool staged = false;      // Whether that one goes through stage_.
    std::size_t flights = 0;
  };

  struct Flight {
    Work* work;
    Transfer part;
    std::optional<std::uint64_t> pinned_at;  // The window that is pinned for it alone.
    std::byte* stage = nullptr;
    std::uint64_t stage_bytes = 0;  // With what was skipped at the stage's end.
    bool ends_batch = false;
  };

  void serve();
  void reap();
  void land(std::optional<Error> error);
  void feed();
  void wait();
  void report_ended();

  /// Each returns false if the work must wait for a flight to land.
  [[nodiscard]] bool launch_next(Work& work);
  [[nodiscard]] bool launch_pinning(Work& work, const Transfer& part);
  [[nodiscard]] bool launch_staged(Work& work, const Transfer& rest);
  void launch(Flight flight, std::uint64_t window);

  Session& session_;

  // The thread's own.
  const Buffer stage_;  // Used as a ring, for copies too small to pin and memory that cannot be.
  Ring ring_;
  std::list<Work> works_;
  std::deque<Flight> flights_;
  std::uint64_t bytes_in_flight_ = 0, pinned_bytes_ = 0, stage_next_ = 0, stage_used_ = 0;
  std::optional<Error> broken_;

  ParkWord bell_{0};
  std::atomic<bool> closing_{false};
  std::mutex inbox_lock_;
  std::list<Work> inbox_;
  std::thread thread_;
};

}  // namespace memferry::card
