#pragma once

#include <cstddef>
#include <cstdint>

namespace memferry::detail {

/// How many loads to keep ahead of a consumer. It grows while that can hide a wait and shrinks while the
/// consumer is the slower side, so a stream holds no more memory than helps.
class Lookahead {
 public:
  /// Loads of about `load_bytes` each, of which the budget allows `most` at a time.
  Lookahead(std::uint64_t load_bytes, std::size_t most) noexcept;

  [[nodiscard]] std::size_t depth() const noexcept { return depth_; }

  /// The depth that keeps a device busy for a steady consumer.
  [[nodiscard]] std::size_t most_useful() const noexcept { return fills_device_; }

  /// Reports what the consumer found when it came for more: whether the oldest load was ready, and the
  /// newest.
  void observe(bool oldest_ready, bool newest_ready) noexcept;

 private:
  std::size_t most_;
  std::size_t fills_device_;  // Deeper than this helps only a consumer that works in bursts.
  std::size_t depth_;
  std::size_t idle_steps_ = 0;
  bool device_idled_ = false;
};

}  // namespace memferry::detail
