#include "move/packed/workers.hpp"

#include <algorithm>
#include <map>
#include <utility>

#include "base/condition.hpp"
#include "memferry/topology/machine.hpp"
#include "move/cpu/affinity.hpp"

namespace memferry::packed {
namespace {

class Workers {
 public:
  std::uint64_t enlist() {
    const std::lock_guard lock(mutex_);
    try {
      for (; threads_ < Machine::current().threads(); ++threads_) {
        start_thread("memferry packed", [this] { serve(); }).detach();
      }
    } catch (const Error&) {
      if (threads_ == 0) throw;
    }
    return errands_++;
  }

  void post(std::uint64_t errand, std::function<void()> work) {
    std::unique_lock lock(mutex_);
    queue_.emplace(errand, std::move(work));
    lock.unlock();
    arrived_.notify(1);
  }

 private:
  [[noreturn]] void serve() {
    run_near(std::nullopt);
    for (std::unique_lock lock(mutex_);; lock.lock()) {
      arrived_.wait(lock, [&] { return !queue_.empty(); });
      const auto next = queue_.extract(queue_.begin());
      lock.unlock();
      std::exchange(next.mapped(), nullptr)();
    }
  }

  std::mutex mutex_;  // Guards the rest.
  Condition arrived_;
  std::multimap<std::uint64_t, std::function<void()>> queue_;
  unsigned threads_ = 0;
  std::uint64_t errands_ = 0;
};

PerProcess<Workers> workers;

}  // namespace

Result attempt(const std::function<void()>& step) noexcept {
  try {
    step();
    return std::nullopt;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return Error::system(ENOMEM, "cannot pack or unpack");
  }
}

Errand::Errand() : number_(workers.get().enlist()) {}

void Errand::post(std::function<void()> step, Done done) const {
  workers.get().post(number_, [step = std::move(step), done = std::move(done)]() mutable {
    // What the step holds is let go before anyone hears that it has ended.
    const Result result = attempt(std::exchange(step, nullptr));
    done(result);
  });
}

void Errand::share(std::size_t count, unsigned threads, std::function<void(std::size_t)> step,
                   const Done& done) const {
  struct Shared {
    std::function<void(std::size_t)> step;
    std::atomic<std::size_t> next{0};
  };
  const auto shared = std::make_shared<Shared>();
  shared->step = std::move(step);
  const auto helpers =
      std::clamp<std::size_t>(count, 1, threads == 0 ? Machine::current().threads() : threads);
  const Done all = detail::join(helpers, done);
  for (std::size_t helper = 0; helper < helpers; ++helper) {
    post(
        [shared, count] {
          for (std::size_t i = 0; (i = shared->next++) < count;) shared->step(i);
        },
        [shared, count, all](const Result& result) {
          if (result) shared->next = count;
          all(result);
        });
  }
}

}  // namespace memferry::packed
