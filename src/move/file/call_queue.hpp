#pragma once

#include <deque>
#include <memory>
#include <mutex>

#include "base/condition.hpp"
#include "memferry/base/park.hpp"
#include "memferry/memory/buffer.hpp"
#include "move/file/plan.hpp"

namespace memferry::file_engine {

struct PendingBatch;

/// A Call that is queued or under way. A back end repeats its system call until advance() is true.
class ActiveCall {
 public:
  struct Arguments {
    int descriptor;
    bool writes;
    std::byte* memory;
    Extent extent;
  };

  ActiveCall(Call call, std::shared_ptr<PendingBatch> batch)
      : call_(std::move(call)), batch_(std::move(batch)), direct_(call_.direct) {}

  /// Gets ready for the first system call. If false, it has ended without one.
  [[nodiscard]] bool begin() noexcept;

  [[nodiscard]] Arguments arguments() const noexcept;

  /// Takes a system call's count, or its negated errno value, and says whether the Call has ended.
  [[nodiscard]] bool advance(std::int64_t result) noexcept;

  /// Makes the remaining system calls on this thread.
  void finish_by_blocking() noexcept;

 private:
  friend class CallQueue;

  void avoid_cached_folios() noexcept;

  [[nodiscard]] std::byte* memory() const noexcept {
    return call_.bounces ? bounce_.data() : call_.parts[0].memory;
  }
  [[nodiscard]] std::byte* in_bounce(const Part& part) const noexcept {
    return memory() + (part.extent.offset - call_.extent.offset);
  }

  Call call_;
  std::shared_ptr<PendingBatch> batch_;
  Buffer bounce_;
  bool direct_;
  bool whole_ = false;
  std::uint64_t progress_ = 0;
  std::optional<Error> error_;
};

/// The calls of all batches, oldest first, for either back end. Any thread may call any member.
///
/// Direct and buffered writes are never under way together: a buffered write could dirty a large folio
/// that a direct write then fails to invalidate, which would leave stale bytes in the page cache.
class CallQueue {
 public:
  void push(Batch batch, Completion done);

  /// The next call that may start, or null.
  [[nodiscard]] std::unique_ptr<ActiveCall> try_pop();

  /// Sleeps until there is one. Null once closed.
  [[nodiscard]] std::unique_ptr<ActiveCall> pop();

  /// Takes back a call that has ended. The last of a batch completes it.
  void retire(std::unique_ptr<ActiveCall> call);

  void close();

 private:
  [[nodiscard]] std::unique_ptr<ActiveCall> take();

  std::mutex mutex_;  // Guards the rest, and each PendingBatch.
  Condition changed_;
  std::deque<std::unique_ptr<ActiveCall>> reads_, writes_;
  std::uint64_t bytes_under_way_ = 0;
  std::size_t writes_under_way_ = 0;
  bool writing_direct_ = false;
  bool writes_turn_ = false;
  bool closed_ = false;
};

}  // namespace memferry::file_engine
