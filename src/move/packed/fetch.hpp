#pragma once

#include "move/packed/bytes.hpp"
#include "move/packed/workers.hpp"

namespace memferry::packed {

/// Brings the stored bytes of the chunks that hold `wanted` into memory, if they lie in a cold file. Then it
/// calls `use` on a worker, with each such chunk once, in order, and `done` with the first error.
/// `wanted` is in the order of offsets. `bytes` must live until `done`.
void fetch(const Errand& errand, const PackedBytes& bytes, std::vector<Extent> wanted,
           std::function<void(std::vector<StoredChunk>)> use, const Done& done);

}  // namespace memferry::packed
