#include <liburing.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <cstdlib>

#include "base/fork_gate.hpp"
#include "base/process.hpp"
#include "move/file/backend.hpp"

namespace memferry::file_engine {
namespace {

constexpr unsigned kDepth = 127;  // And one entry for the doorbell.

class Uring {
 public:
  explicit Uring(unsigned entries) {
    if (const int result = io_uring_queue_init(entries, &ring_, 0); result < 0) {
      throw Error::system(-result, "io_uring is refused");
    }
  }
  Uring(const Uring&) = delete;
  ~Uring() { io_uring_queue_exit(&ring_); }

  io_uring* get() noexcept { return &ring_; }

 private:
  io_uring ring_{};
};

// All I/O is submitted by this one thread, since the kernel cancels that of a thread that exits.
class Ring final : public Backend {
 public:
  explicit Ring(CallQueue& queue) : queue_(queue), doorbell_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    if (doorbell_ < 0) throw Error::system(errno, "cannot make an eventfd");
    try {
      thread_ = start_thread("memferry file", [this] { serve(); });
    } catch (const Error&) {
      close(doorbell_);
      throw;
    }
  }

  ~Ring() override {
    closing_ = true;
    notify();
    thread_.join();
    close(doorbell_);
  }

  void notify() noexcept override { eventfd_write(doorbell_, 1); }

 private:
  void serve() {
    listen();
    std::optional<ForkDelay> delay;
    while (!closing_ || under_way_ != 0) {
      if (!delay) delay.emplace();
      const bool drained_queue = start_calls();
      if (under_way_ == 0) {
        delay.reset();
        if (!drained_queue) continue;
      }
      // A failure here is a passing lack of memory or a signal; what was not submitted stays queued.
      io_uring_submit_and_wait(uring_.get(), 1);
      reap();
    }
  }

  // Returns false if it stopped before the queue had nothing more to give.
  bool start_calls() {
    while (under_way_ < kDepth && !ForkDelay::fork_waits()) {
      std::unique_ptr<ActiveCall> call = queue_.try_pop();
      if (!call) return true;
      if (call->begin()) {
        ++under_way_;
        prepare(call.release());
      } else {
        queue_.retire(std::move(call));
      }
    }
    return false;
  }

  // The ring owns `call` until its completion. There is always a free entry, since kDepth bounds them.
  void prepare(ActiveCall* call) {
    const auto [descriptor, writes, memory, extent] = call->arguments();
    io_uring_sqe* entry = io_uring_get_sqe(uring_.get());
    if (writes) {
      io_uring_prep_write(entry, descriptor, memory, static_cast<unsigned>(extent.size), extent.offset);
    } else {
      io_uring_prep_read(entry, descriptor, memory, static_cast<unsigned>(extent.size), extent.offset);
    }
    io_uring_sqe_set_data(entry, call);
  }

  void listen() {
    eventfd_t rung = 0;
    eventfd_read(doorbell_, &rung);
    io_uring_sqe* entry = io_uring_get_sqe(uring_.get());
    io_uring_prep_poll_add(entry, doorbell_, POLLIN);
    io_uring_sqe_set_data(entry, nullptr);
  }

  void reap() {
    for (io_uring_cqe* completion = nullptr; io_uring_peek_cqe(uring_.get(), &completion) == 0;) {
      auto* call = static_cast<ActiveCall*>(io_uring_cqe_get_data(completion));
      const int result = completion->res;
      io_uring_cqe_seen(uring_.get(), completion);
      if (call == nullptr) {
        listen();
      } else if (result != -ECANCELED && !call->advance(result)) {
        prepare(call);
      } else {
        // Nothing here cancels, but the kernel does when it needs a thread and a limit refuses one.
        if (result == -ECANCELED) call->finish_by_blocking();
        --under_way_;
        queue_.retire(std::unique_ptr<ActiveCall>(call));
      }
    }
  }

  CallQueue& queue_;
  Uring uring_{kDepth + 1};
  int doorbell_;
  unsigned under_way_ = 0;
  std::atomic<bool> closing_{false};
  std::thread thread_;
};

std::optional<std::string> why_a_trial_fails() {
  try {
    Uring trial(1);
    // This feature came with plain reads and writes, in Linux 5.6.
    if ((trial.get()->features & IORING_FEAT_RW_CUR_POS) == 0) return "io_uring needs Linux 5.6";
    // A seccomp filter may allow the ring and forbid its use.
    io_uring_prep_nop(io_uring_get_sqe(trial.get()));
    if (const int result = io_uring_submit_and_wait(trial.get(), 1); result < 0) {
      throw Error::system(-result, "io_uring is refused");
    }
  } catch (const Error& error) {
    return error.what();
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::string> why_no_io_uring() {
  const char* setting = std::getenv("MEMFERRY_IO_URING");
  if (setting != nullptr && std::string_view(setting) == "0") return "MEMFERRY_IO_URING is 0";
  // A ring that closes interrupts a later system call of each thread that used it.
  std::optional<std::string> reason;
  start_thread("memferry file", [&] { reason = why_a_trial_fails(); }).join();
  return reason;
}

std::unique_ptr<Backend> start_ring(CallQueue& queue) { return std::make_unique<Ring>(queue); }

}  // namespace memferry::file_engine
