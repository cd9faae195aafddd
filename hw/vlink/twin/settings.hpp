// What can be chosen about a routing device at run time. The defaults are the thesis's, where it has one.
#pragma once

#include <cstdint>

namespace memferry::vlink {

/// Decides how long a speculative push waits. docs/vlink-hardware.md gives each rule.
enum class Predictor : std::uint8_t { zero_delay, adaptive, tuned, paced };

struct RouterSettings {
  unsigned links = 64;                ///< Rows of the link table, at most 65,536.
  unsigned producer_entries = 64;     ///< Lines held for all links together, at most 2^30.
  unsigned consumer_entries = 64;     ///< Requests held for all links together, at most 2^30.
  unsigned speculation_entries = 64;  ///< Registrations, at most 65,536. With 0 it is plain Virtual-Link.

  Predictor predictor = Predictor::zero_delay;
  unsigned max_delay = 4096;  ///< No prediction waits more cycles. At most 65,535, like the next three.

  // For `tuned`.
  unsigned zeta = 128;  ///< The scan ends this many cycles after the last interval,
  unsigned tau = 48;    ///< begins this many before it,
  unsigned delta = 32;  ///< and takes steps of this many.
  unsigned alpha = 1;   ///< Past the scan, a failure shifts the delay left by this much. At most 15.
  unsigned beta = 2;    ///< How many pushes must succeed before intervals count. At most 15.

  // For `paced`. The first two are at most 65,535, and the others 15.
  unsigned retry = 72;    ///< A rejection waits this many cycles: about two round trips to a cache,
  unsigned step = 16;     ///< and its success doubles the pace and adds this many.
  unsigned patience = 4;  ///< In a long stall, a rejection waits for 2^-patience of it.
  unsigned haste = 3;     ///< A push that succeeds at once takes 2^-haste off the pace.
};

}  // namespace memferry::vlink
