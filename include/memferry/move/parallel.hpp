#pragma once

#include "memferry/codec/codec.hpp"

namespace memferry {

/// Packs and unpacks frames on `threads` threads, the caller's among them. 0: as many as the machine allows.
/// The others come from one pool for the process, which starts them on first use.
[[nodiscard]] Parallel on_threads(unsigned threads = 0);

}  // namespace memferry
