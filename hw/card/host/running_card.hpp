// The simulated card on a thread of its own, as hardware runs beside the CPU.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "base/spin.hpp"
#include "simulator.hpp"

namespace memferry::card_host {

/// Any thread may call any member. An idle card takes no CPU.
class RunningCard {
 public:
  /// The card's memory is `file`, which is made if it is missing, or with no name is lost with this object.
  /// Throws an Error if the file is in use, or is not one that a card has made.
  RunningCard(card_sim::Host& host, const std::string& file);
  RunningCard(const RunningCard&) = delete;
  ~RunningCard();

  [[nodiscard]] std::uint64_t read(std::uint32_t offset);
  void write(std::uint32_t offset, std::uint64_t value, unsigned bytes = 8);

  /// As a posted write of a doorbell: it returns at once, and arrives before any later read() or write().
  void post(std::uint32_t offset, std::uint64_t value) noexcept;

  /// Stops the clock while it is held.
  [[nodiscard]] std::unique_lock<std::mutex> pause();

 private:
  using Posted = std::vector<std::pair<std::uint32_t, std::uint64_t>>;

  void run();
  void deliver();
  void nudge() noexcept;

  std::shared_ptr<std::byte> storage_;
  ParkWord changes_{0};
  std::atomic<unsigned> arriving_{0};  // Threads that want mutex_, and to which the clock gives way.
  std::atomic<bool> closing_{false};

  SpinLock posted_lock_;
  Posted posted_;  // Guarded by posted_lock_. The newest value for each register.

  std::mutex mutex_;  // Guards the next two.
  std::unique_ptr<card_sim::Simulator> simulator_;
  Posted delivered_;
  std::thread thread_;
};

}  // namespace memferry::card_host
