#include "move/durable.hpp"

#include <deque>
#include <utility>

#include "base/condition.hpp"
#include "memory/pmem/media.hpp"

namespace memferry::detail {
namespace {

// Persistent memory is slower with more writers than this.
constexpr unsigned kMostFlushingThreads = 4;

class FlushingThreads {
 public:
  void run(std::function<void()> flush) {
    std::unique_lock lock(mutex_);
    try {
      if (threads_ < kMostFlushingThreads && unfinished_ >= threads_) {
        start_thread("memferry flush", [this] { serve(); }).detach();
        ++threads_;
      }
    } catch (const Error&) {
      if (threads_ == 0) {
        lock.unlock();
        return flush();
      }
    }
    queue_.push_back(std::move(flush));
    ++unfinished_;
    lock.unlock();
    arrived_.notify(1);
  }

 private:
  [[noreturn]] void serve() {
    for (std::unique_lock lock(mutex_);; --unfinished_) {
      arrived_.wait(lock, [&] { return !queue_.empty(); });
      std::function<void()> flush = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      std::exchange(flush, nullptr)();
      lock.lock();
    }
  }

  std::mutex mutex_;  // Guards the rest.
  Condition arrived_;
  std::deque<std::function<void()>> queue_;
  unsigned threads_ = 0, unfinished_ = 0;
};

PerProcess<FlushingThreads> flushing_threads;

// What a batch writes to persistent memory.
struct Written {
  std::vector<std::span<const std::byte>> ranges;  // With a layout, it starts at the array's first element.
  std::shared_ptr<const Layout> layout;

  [[nodiscard]] Result persist() const {
    try {
      if (layout) {
        persist_strided(*layout, ranges.front().data());
      } else {
        pmem::Flusher flusher;
        for (const std::span range : ranges) flusher.add(range);
        flusher.finish();
      }
      return std::nullopt;
    } catch (const Error& error) {
      return error;
    }
  }
};

}  // namespace

void persist_strided(const Layout& layout, const std::byte* dst) {
  if (!pmem::mapping_at(dst + layout.offsets_of(0).dst)) return;
  pmem::Flusher flusher;
  for (std::uint64_t run = 0, count = layout.run_count(); run < count; ++run) {
    flusher.add({dst + layout.offsets_of(run).dst, layout.run});
  }
  flusher.finish();
}

Done once_durable(const Batch& work, Done done) {
  if (work.operation == Operation::prefault) return done;
  Written written{.layout = work.layout};
  for (const auto& [dst, src] : work.transfers) {
    if (!dst.place->addressable) continue;
    // With row numbers, the array's first element need not be among those written.
    const std::byte* first = dst.address() + (work.layout ? work.layout->offsets_of(0).dst : 0);
    if (may_be_persistent(first) && pmem::mapping_at(first)) {
      written.ranges.emplace_back(dst.address(), work.layout ? 0 : dst.size);
    }
  }
  if (written.ranges.empty()) return done;
  return [written = std::make_shared<const Written>(std::move(written)),
          done = std::move(done)](const Result& copied) {
    if (copied) return done(copied);
    flushing_threads.get().run([written, done] { done(written->persist()); });
  };
}

}  // namespace memferry::detail
