/// The Mover's planner decides how bytes should move, from three sources of knowledge, each overruling the
/// one before: what firmware and engines claim, the stored profile, and the copies that it has seen in this
/// process.
///
/// It reads these names of the profile, where <from>, <to> and <place> are names of places, every file
/// place being "file", and <near> is the place that "local" means to the reading thread:
///
///     copy.<engine>.<from>.<to>.bandwidth    bytes a second, for a large copy
///     copy.<engine>.<from>.<to>.latency      seconds, for a copy of a page
///     copy.<engine>.<from>.<to>.threads      the fewest that reach that bandwidth
///     copy.<engine>.<from>.<to>.split        the best Split for a large copy, as its number
///     read.<near>.<place>.bandwidth          bytes a second, for loads by all nearby threads
///     read.<near>.<place>.latency            seconds, for a load that depends on the last
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "memferry/base/profile.hpp"
#include "memferry/move/engine.hpp"

namespace memferry {

/// How the Mover would do a copy.
struct Plan {
  std::vector<std::string> engines;  ///< One; or two, with staging between them; or none.
  Hints hints;                       ///< Of the first engine.
  std::optional<Speed> speed;        ///< Expected of the first engine, if anything is known.
  std::string why;
  bool compressed =
      false;  ///< Whether the bytes cross a device's link as 842. `speed` then counts plain ones.
};

/// Whether bytes that the CPU can read where they lie should first be copied.
struct Advice {
  bool prefetch = false;
  unsigned copy_threads = 0;  ///< To begin with. 0 if the copy takes no cores.
  std::string why;
};

}  // namespace memferry
