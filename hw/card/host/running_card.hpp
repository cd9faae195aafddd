// The simulated card on a thread of its own, as hardware runs beside the CPU.
#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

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

  /// Stops the clock while it is held.
  [[nodiscard]] std::unique_lock<std::mutex> pause();

 private:
  void run();

  std::shared_ptr<std::byte> storage_;
  std::atomic<unsigned> arriving_{0};  // Threads that want mutex_, and to which the clock gives way.
  std::mutex mutex_;                   // Guards the rest.
  std::condition_variable changed_;
  std::unique_ptr<card_sim::Simulator> simulator_;
  bool busy_ = false, closing_ = false;
  std::thread thread_;
};

}  // namespace memferry::card_host
