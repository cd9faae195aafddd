#include "cores.hpp"

#include <cxxabi.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "chip.hpp"
#include "memferry/base/error.hpp"

namespace memferry::vlink::sim {
namespace {

constexpr std::size_t kMostWaitersShown = 12;

thread_local Thread* running_thread = nullptr;

}  // namespace

Thread* Thread::running() noexcept { return running_thread; }

Cores::Cores(Chip& chip)
    : chip_(chip),
      spin_time_(chip.parameters.os.spin + 4 * chip.parameters.router_latency + 16),
      cores_(chip.parameters.cores) {
  for (unsigned core = 0; core < cores_.size(); ++core)
    units_.emplace_back(core, chip.parameters, chip.memory, chip.timeline);
}

Thread& Cores::spawn(const ThreadOptions& options, std::function<void()> work) {
  if (options.core >= cores_.size()) {
    throw Error::invalid("there is no core " + std::to_string(options.core) + " among the model's " +
                         std::to_string(cores_.size()) + "; raise cores");
  }
  if (alive_.empty()) {
    failure_ = nullptr;
    is_deadlocked_ = false;
  }
  Thread& thread = threads_.emplace_back(chip_, options, std::move(work));
  alive_.push_back(&thread);
  is_busy_ = 1;
  Core& core = cores_[options.core];
  if (core.running == nullptr) {
    seat(thread, chip_.now());
  } else {
    core.ready.push_back(&thread);
    core.running->tell(chip_.now());
  }
  return thread;
}

void Cores::seat(Thread& thread, Cycle at) {
  cores_[thread.core].running = &thread;
  cores_[thread.core].slice_end = at + chip_.parameters.os.slice;
  chip_.timeline.plan(thread, thread.time = at);
}

void Cores::hand_over(Thread& from) {
  Core& core = cores_[from.core];
  chip_.memory.clear_pushable(from.core);
  from.selected = nullptr;
  from.look_again();
  core.running = nullptr;
  if (core.ready.empty()) return;
  ++chip_.stats.context_switches;
  seat(*core.ready.front(), from.time + chip_.parameters.os.context_switch);
  core.ready.pop_front();
}

void Cores::give_way(Thread& self) {
  cores_[self.core].ready.push_back(&self);
  hand_over(self);
  self.block();
}

void Cores::retire(Thread& self) {
  std::erase(alive_, &self);
  ended_.push_back(&self);
  is_busy_ = alive_.empty() ? 0 : 1;
  self.has_ended = 1;
  wake(self.has_ended, self.time);
  note_progress();
  hand_over(self);
  run_others(&self);
  std::abort();
}

void Cores::run_others(Thread* self) {
  Thread* next = nullptr;
  while (next == nullptr && !host_is_due()) {
    Actor* actor = chip_.timeline.advance();
    if (actor == nullptr) {
      if (failure_) break;
      report_deadlock();
    } else if (actor->take_turn()) {
      next = static_cast<Thread*>(actor);
    } else {
      check_progress();
    }
  }
  if (next != self) switch_stacks(self, next);
}

void Cores::switch_stacks(Thread* from, Thread* to) {
  void* const exceptions = abi::__cxa_get_globals();
  std::memcpy(from != nullptr ? &from->exceptions_ : &host_exceptions_, exceptions, sizeof host_exceptions_);
  std::memcpy(exceptions, to != nullptr ? &to->exceptions_ : &host_exceptions_, sizeof host_exceptions_);
  running_thread = to;
  (from != nullptr ? *from->context_ : host_).switch_to(to != nullptr ? *to->context_ : host_);
}

void Cores::run_while(const ParkWord& word, std::uint32_t expected) {
  if (running_thread != nullptr) throw Error::invalid("a thread of a model cannot run a model");
  // Within a task, a thread that waited for something real would carry the model to another host thread.
  const KeepThread stay;
  const Unclocked host;
  host_thread_ = std::this_thread::get_id();
  host_word_ = &word;
  host_expected_ = expected;
  run_others(nullptr);
  host_word_ = &is_busy_;
  for (Thread* thread : std::exchange(ended_, {})) thread->context_.reset();
}

std::exception_ptr Cores::run_all() {
  while (!alive_.empty()) run_while(is_busy_, 1);
  return std::exchange(failure_, nullptr);
}

void Cores::publish_stores() noexcept {
  for (LoadStoreUnit& unit : units_) unit.publish();
}

void Cores::line_changed(unsigned core, LineNumber line) {
  // The core's other threads look afresh when they get it back.
  Thread* thread = cores_[core].running;
  if (thread == nullptr || std::ranges::find(thread->watched_, line) == thread->watched_.end()) return;
  thread->tell(chip_.timeline.now);
}

void Cores::wake(const ParkWord& word, Cycle at) {
  for (Thread* thread : alive_) {
    if (thread->parked_on == &word) thread->tell(at);
  }
}

void Cores::unselect(const CacheLine& line) noexcept {
  for (Thread* thread : alive_) {
    if (thread->selected == &line) thread->selected = nullptr;
  }
}

void Cores::count_waiter(int change) noexcept {
  waiters_ += change;
  note_progress();
}

void Cores::note_progress() noexcept { last_progress_ = std::max(last_progress_, chip_.now()); }

void Cores::check_progress() {
  if (waiters_ != alive_.size() || failure_) return;
  // Time for the longest prediction, and for every thread to have many turns with many misses.
  const Parameters& it = chip_.parameters;
  const Cycle miss = 3 * it.bus.latency + it.l1.latency + it.llc.latency + it.dram.latency;
  const Cycle turn = it.os.context_switch + spin_time_ + 8 * (miss + it.core.pause + it.core.atomic);
  const Cycle patience = 8 * Cycle{it.router.max_delay} + 16 * turn * (alive_.size() + 4);
  if (chip_.timeline.now > last_progress_ + patience) report_deadlock();
}

void Cores::report_deadlock() {
  std::string text = "the model is deadlocked since cycle " + std::to_string(last_progress_);
  std::size_t waits = 0;
  for (const Thread* thread : alive_) {
    if (thread->reason_ == nullptr || !*thread->reason_ || ++waits > kMostWaitersShown) continue;
    text += (waits == 1 ? ": " : "; ") + in_quotes(thread->name) + " waits for " + (*thread->reason_)();
  }
  if (waits > kMostWaitersShown) text += "; " + std::to_string(waits - kMostWaitersShown) + " more wait";
  is_deadlocked_ = true;
  fail(std::make_exception_ptr(Error::invalid(text)));
}

void Cores::fail(std::exception_ptr failure) noexcept {
  if (failure_) return;
  failure_ = std::move(failure);
  for (Thread* thread : alive_) thread->tell(chip_.timeline.now);
}

void Cores::throw_if_stopping() const {
  if (!failure_ || std::uncaught_exceptions() != 0) return;
  // A Graph reports what its kernels throw.
  if (is_deadlocked_) std::rethrow_exception(failure_);
  throw Error(ErrorKind::cancelled, "the model has stopped");
}

}  // namespace memferry::vlink::sim
