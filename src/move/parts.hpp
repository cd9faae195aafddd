// What the Mover and the engines share to split work and to join its ends.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <utility>

#include "memferry/move/engine.hpp"

namespace memferry::detail {

[[nodiscard]] inline std::uint64_t bytes_of(std::span<const Transfer> transfers) noexcept {
  std::uint64_t bytes = 0;
  for (const Transfer& transfer : transfers) bytes += transfer.dst.size;
  return bytes;
}

inline void add_part(std::optional<Error>& first, const std::optional<Error>& part) {
  if (!first) first = part;
}

inline void add_part(memferry::Outcome& sum, const memferry::Outcome& part) {
  sum.left.insert(sum.left.end(), part.left.begin(), part.left.end());
  add_part(sum.error, part.error);
}

/// Calls `done` with the first error and all that was left, once it has been called `count` times itself.
template <class Part>
[[nodiscard]] std::function<void(Part)> join(std::size_t count, std::function<void(Part)> done) {
  if (count == 1) return done;
  struct Parts {
    std::mutex mutex;
    std::size_t awaited = 0;
    std::remove_cvref_t<Part> sum;
    std::function<void(Part)> done;
  };
  auto parts = std::make_shared<Parts>();
  parts->awaited = count;
  parts->done = std::move(done);
  return [parts](const std::remove_cvref_t<Part>& part) {
    std::unique_lock lock(parts->mutex);
    add_part(parts->sum, part);
    if (--parts->awaited != 0) return;
    lock.unlock();
    std::exchange(parts->done, nullptr)(std::move(parts->sum));
  };
}

}  // namespace memferry::detail
