#include <linux/membarrier.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <thread>

#include "memferry/flow/channel_policy.hpp"
#include "memferry/topology/machine.hpp"

namespace memferry {
namespace {

using std::chrono::microseconds;

// A wait first pauses this often, about a microsecond in all, without reading the clock.
constexpr unsigned kQuickPauses = 48;

// Then it offers its core to others. This outlasts a wake-up, or two threads that answer each other would
// go on finding each other asleep.
constexpr microseconds kYieldingTime{50};

// After a sleep or a yield this long, yielding is not worth trying for a while.
constexpr microseconds kLongAbsence{500};

// Tasks never use it, so it is not held across a switch of threads.
thread_local Deadline no_yield_before{};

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

void ChannelPolicy::park(const ParkWord& word, std::uint32_t expected, Deadline deadline) {
  memferry::park(word, expected, deadline);
}

const Place& ChannelPolicy::local_place() noexcept { return Machine::current().find("local"); }

bool ChannelPolicy::Spinner::pause(Deadline deadline) noexcept {
  if (pauses_ == 0 && has_thread_parker()) return false;
  if (pauses_ < kQuickPauses) {
    const auto count = pauses_ == 0 ? std::clamp<std::uint64_t>(streak_ / 4, 1, kQuickPauses) : 1;
    for (unsigned done = 0; done < count; ++done) relax();
    pauses_ += count;
    return true;
  }
  const Deadline now = Clock::now();
  if (until_ == Deadline{}) until_ = std::min(deadline, now + kYieldingTime);
  if (now >= until_ || now < no_yield_before) return false;
  sched_yield();
  // A thread that never waits has had a whole time slice. A sleeper would have been let in ahead of it.
  if (const auto away = Clock::now() - now; away > kLongAbsence) {
    no_yield_before = now + std::min<Clock::duration>(20 * away, std::chrono::milliseconds(100));
  }
  return true;
}

}  // namespace memferry
