#include <unistd.h>

#include <cerrno>

#include "base/fork_gate.hpp"
#include "base/process.hpp"
#include "move/file/backend.hpp"

namespace memferry::file_engine {
namespace {

// They mostly sleep, so this is the disk's queue depth and not a count of cores.
constexpr std::size_t kThreads = 16;

void perform(ActiveCall& call) {
  const ForkDelay delay;
  for (bool ended = !call.begin(); !ended;) {
    const auto [descriptor, writes, memory, extent] = call.arguments();
    const auto offset = static_cast<off_t>(extent.offset);
    const ssize_t count = writes ? pwrite(descriptor, memory, extent.size, offset)
                                 : pread(descriptor, memory, extent.size, offset);
    ended = call.advance(count < 0 ? -errno : count);
  }
}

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
      perform(*call);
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
