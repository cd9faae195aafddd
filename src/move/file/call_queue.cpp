#include "move/file/call_queue.hpp"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <utility>

#include "memferry/base/size.hpp"

namespace memferry::file_engine {
namespace {

// Enough to keep a fast SSD busy. It also bounds the bounce buffers, and the wait after a cancel.
constexpr std::uint64_t kMostBytesUnderWay = 32 * MiB;

}  // namespace

struct PendingBatch {
  Batch batch;
  Completion done;
  std::size_t calls_left = 0;
  std::optional<Error> error;
  std::atomic<bool> broken{false};
};

bool ActiveCall::begin() noexcept {
  if (batch_->broken.load(std::memory_order_relaxed) || batch_->batch.stop.stop_requested()) return false;
  if (!call_.bounces) return true;
  try {
    bounce_ = Buffer(host_place(), call_.extent.size);
  } catch (const Error& error) {
    error_ = error;
    return false;
  }
  if (call_.writes) std::memcpy(memory(), call_.parts[0].memory, call_.extent.size);
  return true;
}

// A folio that was there before the plan's fences may reach across one, and a direct write would remove both.
void ActiveCall::avoid_cached_folios() noexcept {
  const auto is_cached = [&](std::uint64_t at) { return call_.file->resident({at, 1}); };
  if (direct_ && (is_cached(call_.extent.offset) || is_cached(call_.extent.end() - 1)))
    call_.direct = direct_ = false;
}

ActiveCall::Arguments ActiveCall::arguments() const noexcept {
  return {direct_ ? call_.file->direct()->descriptor : call_.file->descriptor(),
          call_.writes,
          memory() + progress_,
          {call_.extent.offset + progress_, call_.extent.size - progress_}};
}

bool ActiveCall::advance(std::int64_t result) noexcept {
  if (result == -EINTR || result == -EAGAIN) return false;
  // Some file systems accept O_DIRECT and refuse its transfers, and some memory cannot be pinned.
  if (direct_ && (result == -EINVAL || result == -EFAULT)) {
    direct_ = false;
    return false;
  }
  const std::string& name = call_.file->name();
  if (result < 0 || (result == 0 && call_.writes)) {
    error_ = Error::system(result < 0 ? static_cast<int>(-result) : EIO,
                           (call_.writes ? "cannot write " : "cannot read ") + name);
    return true;
  }
  progress_ += static_cast<std::uint64_t>(result);
  std::uint64_t needed = 0;
  for (const Part& part : call_.parts) needed = std::max(needed, part.extent.end());
  if (call_.extent.offset + progress_ < needed) {
    if (result != 0) return false;
    error_ = Error(ErrorKind::io, name + " was cut short: it ends before byte " + std::to_string(needed));
    return true;
  }
  if (call_.bounces && !call_.writes) {
    for (const Part& part : call_.parts) std::memcpy(part.memory, in_bounce(part), part.extent.size);
  }
  whole_ = true;
  return true;
}

void ActiveCall::finish_by_blocking() noexcept {
  for (bool ended = false; !ended;) {
    const auto [descriptor, writes, at, extent] = arguments();
    const auto offset = static_cast<off_t>(extent.offset);
    const ssize_t count =
        writes ? pwrite(descriptor, at, extent.size, offset) : pread(descriptor, at, extent.size, offset);
    ended = advance(count < 0 ? -errno : count);
  }
}

void CallQueue::push(Batch batch, Completion done) {
  auto pending = std::make_shared<PendingBatch>();
  std::vector<std::unique_ptr<ActiveCall>> calls;
  for (Call& call : plan(batch.transfers))
    calls.push_back(std::make_unique<ActiveCall>(std::move(call), pending));
  pending->batch = std::move(batch);
  pending->done = std::move(done);
  pending->calls_left = calls.size();
  std::unique_lock lock(mutex_);
  auto& queue = calls.front()->call_.writes ? writes_ : reads_;
  queue.insert(queue.end(), std::move_iterator(calls.begin()), std::move_iterator(calls.end()));
  lock.unlock();
  changed_.notify(static_cast<int>(std::min<std::size_t>(calls.size(), INT32_MAX)));
}

std::unique_ptr<ActiveCall> CallQueue::take() {
  if (!writes_.empty()) writes_.front()->avoid_cached_folios();
  const bool may_write =
      !writes_.empty() && (writes_under_way_ == 0 || writes_.front()->call_.direct == writing_direct_);
  if (bytes_under_way_ >= kMostBytesUnderWay || (!may_write && reads_.empty())) return nullptr;
  writes_turn_ = may_write && (reads_.empty() || !writes_turn_);
  auto& queue = writes_turn_ ? writes_ : reads_;
  std::unique_ptr<ActiveCall> next = std::move(queue.front());
  queue.pop_front();
  bytes_under_way_ += next->call_.extent.size;
  if (next->call_.writes) {
    ++writes_under_way_;
    writing_direct_ = next->call_.direct;
  }
  return next;
}

std::unique_ptr<ActiveCall> CallQueue::try_pop() {
  const std::lock_guard lock(mutex_);
  return take();
}

std::unique_ptr<ActiveCall> CallQueue::pop() {
  std::unique_ptr<ActiveCall> next;
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return (next = take()) != nullptr || closed_; });
  // One retired call may have made room for several.
  if (!reads_.empty() || !writes_.empty()) changed_.notify(1);
  return next;
}

void CallQueue::retire(std::unique_ptr<ActiveCall> call) {
  const std::shared_ptr<PendingBatch> pending = call->batch_;
  std::unique_lock lock(mutex_);
  bytes_under_way_ -= call->call_.extent.size;
  if (call->call_.writes) --writes_under_way_;
  if (!call->whole_) pending->broken = true;
  if (!pending->error) pending->error = call->error_;
  const bool last = --pending->calls_left == 0;
  lock.unlock();
  call.reset();
  if (!last) return;
  Outcome outcome{.error = pending->error};
  if (pending->broken) outcome.left = std::move(pending->batch.transfers);
  std::exchange(pending->done, nullptr)(std::move(outcome));
}

void CallQueue::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  changed_.notify();
}

}  // namespace memferry::file_engine
