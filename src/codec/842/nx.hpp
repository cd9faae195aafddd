// IBM's NX unit on POWER, where there is one. Whatever it cannot take, or fails, goes to the tuned codec,
// so results and faults do not depend on it.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "codec/842/cryptodev.hpp"
#include "memferry/codec/842.hpp"

namespace memferry::x842 {

/// Any thread may call any member.
class NxOrCpu {
 public:
  NxOrCpu();
  explicit NxOrCpu(cryptodev::Calls& calls);
  ~NxOrCpu();

  /// Always makes bare streams, with no header.
  void encode(std::span<Chunk842> chunks) { run(cryptodev::Direction::encode, chunks); }

  void decode(std::span<Chunk842> chunks) { run(cryptodev::Direction::decode, chunks); }

 private:
  class Session;

  void run(cryptodev::Direction direction, std::span<Chunk842> chunks);
  std::unique_ptr<Session> borrow();

  cryptodev::Calls& calls_;
  bool present_ = false;
  std::mutex mutex_;
  // A session serves one thread at a time. Guarded by mutex_.
  std::vector<std::unique_ptr<Session>> idle_;
};

}  // namespace memferry::x842
