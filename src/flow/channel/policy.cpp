#include <linux/membarrier.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <thread>
#include <utility>

#include "memferry/flow/detail/channel_policy.hpp"
#include "memferry/topology/machine.hpp"

namespace memferry::detail {
namespace {

using std::chrono::microseconds;

// A wait first pauses this often, about a microsecond in all, without reading the clock.
constexpr unsigned kQuickPauses = 48;

// The longest stand-back. A catch-up costs the other side about a microsecond on a far core.
constexpr unsigned kMostPauses = 128;

// Then it offers its core to others. This outlasts a wake-up, or two threads that answer each other would
// go on finding each other asleep.
constexpr microseconds kYieldingTime{50};

// After a yield this long, yielding is not worth trying for a while.
constexpr microseconds kLongAbsence{500};

thread_local bool shares_core = false;
thread_local Deadline no_yield_before{};

// A yield this long let another thread run. A system call alone takes from 0.1 to 2 µs, by the kernel's
// defences, and a thread that took that for a switch would never spin again.
Clock::duration switch_time() noexcept {
  static std::atomic<Clock::duration> known{};
  if (known.load(std::memory_order_relaxed) == Clock::duration{}) {
    Clock::duration call = Clock::duration::max();
    for (int trial = 0; trial < 8; ++trial) {
      const Deadline start = Clock::now();
      syscall(SYS_getppid);
      call = std::min(call, Clock::now() - start);
    }
    known.store(microseconds(2) + 2 * call, std::memory_order_relaxed);
  }
  return known.load(std::memory_order_relaxed);
}

// Whether the other side may be waiting for this very core.
bool spinning_is_harmful() noexcept { return shares_core || detail::has_thread_parker(); }

unsigned pause_for(std::uint64_t messages) noexcept {
  const unsigned count = ChannelPolicy::pauses_for(messages);
  for (unsigned done = 0; done < count; ++done) relax();
  return count;
}

}  // namespace

bool ChannelPolicy::has_heavy_fence() noexcept {
  // A forked child inherits the registration.
  static const bool registered = syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0) == 0;
  return registered;
}

void ChannelPolicy::heavy_fence() noexcept {
  // A filter installed since may refuse the call. No store stays buffered for a millisecond.
  if (syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0) != 0) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

// NOLINTNEXTLINE(bugprone-exception-escape): making the ring has loaded the machine, which has this place.
const Place& ChannelPolicy::local_place() noexcept { return Machine::current().find("local"); }

unsigned ChannelPolicy::pauses_for(std::uint64_t messages) noexcept {
  const unsigned most = messages == kContended ? kQuickPauses : kMostPauses;
  return static_cast<unsigned>(std::clamp<std::uint64_t>(messages / 4, 1, most));
}

void ChannelPolicy::stand_back(std::uint64_t messages) noexcept {
  if (!spinning_is_harmful()) pause_for(messages);
}

bool ChannelPolicy::Spinner::pause(Deadline deadline) noexcept {
  if (pauses_ == 0 && streak_ != kContended && spinning_is_harmful()) pauses_ = kQuickPauses;
  if (pauses_ < kQuickPauses) {
    pauses_ += pause_for(std::exchange(streak_, 0));
    return true;
  }
  if (detail::has_thread_parker()) return false;
  const Deadline now = Clock::now();
  if (until_ == Deadline{}) until_ = std::min(deadline, now + kYieldingTime);
  shares_core = false;
  if (now >= until_ || now < no_yield_before) return false;
  sched_yield();
  const Clock::duration away = Clock::now() - now;
  shares_core = away > switch_time();
  // A thread that never waits has had a whole time slice. A sleeper would have been let in ahead of it.
  if (away > kLongAbsence)
    no_yield_before = now + std::min<Clock::duration>(20 * away, std::chrono::milliseconds(100));
  return true;
}

}  // namespace memferry::detail
