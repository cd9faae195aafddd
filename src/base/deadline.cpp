#include <algorithm>
#include <cmath>

#include "memferry/base/error.hpp"
#include "memferry/base/park.hpp"

namespace memferry {

Deadline deadline_after(double seconds) {
  if (std::isnan(seconds)) throw Error::invalid("a time limit must be a number of seconds");
  constexpr double kDecades = 1e9;  // Much more would overflow the clock.
  if (seconds >= kDecades) return kNever;
  const std::chrono::duration<double> time(std::max(seconds, 0.0));
  return Clock::now() + std::chrono::ceil<Clock::duration>(time);
}

}  // namespace memferry
