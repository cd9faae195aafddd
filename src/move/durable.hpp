// The last step of a copy into persistent memory, whichever engines did the rest.
#pragma once

#include "memferry/move/engine.hpp"
#include "move/job.hpp"

namespace memferry::detail {

/// Makes durable what a strided copy has written. `dst` is the array's first element.
void persist_strided(const Layout& layout, const std::byte* dst);

/// `done`, but a success reaches it only once what `work` writes to persistent memory is durable. An
/// engine's thread must not wait for that, so others do: any CPU can write back any cache's lines.
[[nodiscard]] Done once_durable(const Batch& work, Done done);

}  // namespace memferry::detail
