// The threads that encode and decode: as many as the machine allows, for the whole process.
#pragma once

#include <cstdint>
#include <functional>

#include "move/job.hpp"

namespace memferry::packed {

using detail::Done;
using detail::Result;

/// The work of one copy. Workers serve the oldest errand first, so copies end in the order they began.
class Errand {
 public:
  /// Throws if no worker can be started.
  Errand();

  /// Runs `step` on a worker, and then `done` there with what it threw.
  void post(std::function<void()> step, Done done) const;

  /// Runs `step` for each number below `count`, on up to `threads` workers, or on all for 0.
  /// After an error it starts no more.
  void share(std::size_t count, unsigned threads, std::function<void(std::size_t)> step,
             const Done& done) const;

 private:
  std::uint64_t number_;
};

/// What `step` throws.
[[nodiscard]] Result attempt(const std::function<void()>& step) noexcept;

}  // namespace memferry::packed
