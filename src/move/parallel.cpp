#include "memferry/move/parallel.hpp"

#include <algorithm>
#include <deque>
#include <mutex>
#include <system_error>

#include "base/process.hpp"
#include "memferry/base/park.hpp"
#include "memferry/topology/machine.hpp"
#include "move/cpu/affinity.hpp"

namespace memferry {
namespace {

// Threads that join a caller in its work. The caller never waits for one that has not begun.
class HelpingThreads {
 public:
  void run(unsigned count, const std::function<void()>& work) {
    Call call{work};
    std::unique_lock lock(mutex_);
    grow_to(count - 1);
    invitations_.insert(invitations_.end(), count - 1, &call);
    invited_.notify(static_cast<int>(count - 1));
    lock.unlock();
    work();
    lock.lock();
    std::erase(invitations_, &call);
    left_.wait(lock, [&] { return call.joined == 0; });
  }

 private:
  struct Call {
    const std::function<void()>& work;
    unsigned joined = 0;
  };

  void grow_to(unsigned count) {
    try {
      for (; started_ < count; ++started_) start_thread("mf-codec", [this] { serve(); }).detach();
    } catch (const std::system_error&) {
      // Fewer threads do the same work.
    }
  }

  void serve() {
    run_near(std::nullopt);
    std::unique_lock lock(mutex_);
    while (true) {
      invited_.wait(lock, [&] { return !invitations_.empty(); });
      Call& call = *invitations_.front();
      invitations_.pop_front();
      ++call.joined;
      lock.unlock();
      call.work();
      lock.lock();
      if (--call.joined == 0) left_.notify();
    }
  }

  std::mutex mutex_;  // Guards the rest, and each Call::joined.
  Condition invited_, left_;
  std::deque<Call*> invitations_;
  unsigned started_ = 0;
};

}  // namespace

Parallel on_threads(unsigned threads) {
  constexpr unsigned kMostOfAnyUse = 256;
  static PerProcess<HelpingThreads> pool;
  return {
      std::min(threads == 0 ? Machine::current().threads() : threads, kMostOfAnyUse),
      [](unsigned count, const std::function<void()>& work) { pool.get().run(std::max(count, 1U), work); }};
}

}  // namespace memferry
