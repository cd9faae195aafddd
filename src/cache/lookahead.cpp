#include "memferry/cache/detail/lookahead.hpp"

#include <algorithm>

#include "memferry/base/size.hpp"

namespace memferry::detail {
namespace {

constexpr std::size_t kLeast = 2;
constexpr std::size_t kDeepest = 256;
constexpr std::uint64_t kBytesThatFillADevice = 32 * MiB;

}  // namespace

Lookahead::Lookahead(std::uint64_t load_bytes, std::size_t most) noexcept
    : most_(std::clamp<std::size_t>(most, 1, kDeepest)),
      fills_device_(std::min(most_, kLeast + kBytesThatFillADevice / std::max<std::uint64_t>(load_bytes, 1))),
      depth_(std::min(most_, kLeast)) {}

void Lookahead::observe(bool oldest_ready, bool newest_ready) noexcept {
  if (!oldest_ready) {
    // If the device was busy all along, it is the limit, and a longer queue would only hold memory.
    depth_ = std::max(depth_, std::min(2 * depth_, device_idled_ ? most_ : fills_device_));
    device_idled_ = false;
    idle_steps_ = 0;
  } else if (newest_ready) {
    device_idled_ = true;
    if (++idle_steps_ < 4 * depth_ || depth_ <= kLeast) return;
    --depth_;
    idle_steps_ = 0;
  }
}

}  // namespace memferry::detail
