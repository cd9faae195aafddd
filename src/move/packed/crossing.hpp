#pragma once

#include "memferry/move/engine.hpp"
#include "move/job.hpp"

namespace memferry::packed {

/// Data that keeps more of its size than this does not shrink.
inline constexpr double kShrinks = 0.9;

/// Does a batch without compressing it, and then calls its second argument.
using Plainly = std::function<void(Batch, const detail::Done&)>;

/// Hears what is not known to be whole, and whether the rest shrank.
using Crossed = std::function<void(Outcome, bool shrank)>;

/// Takes `work` across a device's link compressed, a few legs at a time. Unless its hints insist, it stops
/// once the data does not shrink. Calls `crossed` once, unless it throws.
void cross_compressed(Batch work, Plainly plainly, Crossed crossed);

/// Takes the next `most` bytes off `stack`, whose first transfer is at its back.
[[nodiscard]] std::vector<Transfer> take_bytes(std::vector<Transfer>& stack, std::uint64_t most);

}  // namespace memferry::packed
