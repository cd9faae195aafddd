// Turns transfers into the system calls that do them.
#pragma once

#include <vector>

#include "memferry/memory/file.hpp"
#include "memferry/move/engine.hpp"

namespace memferry::file_engine {

/// Bytes of a file, and where they are in memory.
struct Part {
  std::byte* memory;
  Extent extent;
};

/// One read or write.
struct Call {
  File* file;
  bool writes;
  bool direct;

  /// What the call covers. A read may cover more than its parts, and so reach past the end of the file.
  Extent extent;

  /// If true, it goes through a buffer of its own, because its parts are several or misaligned.
  bool bounces;
  std::vector<Part> parts;
};

/// Requires that all transfers read, or all write.
[[nodiscard]] std::vector<Call> plan(const std::vector<Transfer>& transfers);

}  // namespace memferry::file_engine
