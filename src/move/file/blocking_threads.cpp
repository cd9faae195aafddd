#include "base/fork_gate.hpp"
#include "base/process.hpp"
#include "move/file/backend.hpp"

namespace memferry::file_engine {
namespace {

// They mostly sleep, so this is the disk's queue depth and not a count of cores.
constexpr std::size_t kThreads = 16;

class BlockingThreads final : public Backend {
 public:
  explicit BlockingThreads(CallQueue& queue) : queue_(queue) {
    try {
      while (threads_.size() < kThreads)
        threads_.push_back(start_thread("memferry file", [this] { serve(); }));
    } catch (const Error&) {
      if (threads_.empty()) throw;
    }
  }

  ~BlockingThreads() override {
    queue_.close();
    for (std::thread& thread : threads_) thread.join();
  }

  // The queue wakes them itself.
  void notify() noexcept override {}

 private:
  void serve() {
    while (std::unique_ptr<ActiveCall> call = queue_.pop()) {
      if (const ForkDelay delay; call->begin()) call->finish_by_blocking();
      queue_.retire(std::move(call));
    }
  }

  CallQueue& queue_;
  std::vector<std::thread> threads_;
};

}  // namespace

std::unique_ptr<Backend> start_blocking_threads(CallQueue& queue) {
  return std::make_unique<BlockingThreads>(queue);
}

}  // namespace memferry::file_engine
