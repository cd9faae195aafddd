#pragma once

#include "memferry/memory/buffer.hpp"

namespace memferry {

/// The places "file:/folder", where a Buffer is an unnamed, mapped file.
[[nodiscard]] std::unique_ptr<PlaceKind> make_scratch_files();

}  // namespace memferry
