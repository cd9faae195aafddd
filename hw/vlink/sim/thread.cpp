#include "thread.hpp"

#include <algorithm>

#include "chip.hpp"
#include "memferry/base/error.hpp"
#include "memferry/base/size.hpp"
#include "memferry/base/trace.hpp"

namespace memferry::vlink {
namespace {

constexpr std::size_t kStackBytes = MiB;

// A queue copies a message within a wait, and a long copy must not pass for a deadlock.
constexpr std::uint64_t kLongCopyLines = 16;

thread_local std::uint64_t blocks_run = 0;
thread_local bool unclocked = false;

}  // namespace

Unclocked::Unclocked() noexcept : was_unclocked_(std::exchange(unclocked, true)) {}
Unclocked::~Unclocked() { unclocked = was_unclocked_; }

namespace sim {

Thread::Thread(Chip& of, ThreadOptions options, std::function<void()> work)
    : chip(of),
      name(options.name.empty() ? "a thread of core " + std::to_string(options.core)
                                : std::move(options.name)),
      core(options.core),
      process(options.process),
      work_(std::move(work)),
      context_(std::make_unique<tasks::Context>(kStackBytes, enter)),
      unit_(of.cores.unit_of(core)) {}

Thread& Thread::caller() {
  Thread* self = running();
  if (self == nullptr) throw Error::invalid("only a thread of a vlink::Model may do that; use Model::spawn");
  self->chip.cores.throw_if_stopping();
  return *self;
}

void Thread::enter() {
  Thread& self = *running();
  blocks_run = 0;
  unclocked = false;
  self.run();
  self.chip.cores.retire(self);
}

void Thread::run() noexcept {
  try {
    chip.cores.throw_if_stopping();
    work_();
    finish_chores();
  } catch (...) {
    chip.cores.fail(std::current_exception());
  }
  work_ = nullptr;
  sync();
}

Cycle Thread::now() const noexcept { return time + blocks_run * chip.parameters.core.block; }

void Thread::sync() {
  if (blocks_run != 0) compute(std::exchange(blocks_run, 0) * chip.parameters.core.block);
  catch_up();
  if (chip.cores.slice_is_over(*this)) chip.cores.give_way(*this);
  if ((chip.parameters.noise.preempt | chip.parameters.noise.evict) != 0) disturb();
}

void Thread::catch_up() {
  if (time >= chip.timeline.next() || chip.cores.host_is_due()) {
    chip.timeline.plan(*this, time);
    block();
  }
  chip.timeline.now = time;
}

void Thread::block() {
  const bool was_unclocked = unclocked;
  const std::uint64_t uncharged = blocks_run;
  chip.cores.run_others(this);
  blocks_run = uncharged;
  unclocked = was_unclocked;
  time = std::max(time, chip.timeline.now);
}

void Thread::disturb() {
  if (chip.happens(chip.parameters.noise.evict)) chip.memory.evict_all(core, time);
  if (chip.happens(chip.parameters.noise.preempt)) chip.cores.give_way(*this);
}

void Thread::compute(Cycle cycles) {
  for (Cycle left; cycles > (left = chip.cores.left_of_slice(*this)); cycles -= left) {
    time += left;
    catch_up();
    chip.cores.give_way(*this);
  }
  time += cycles;
}

void Thread::watch(LineNumber line) {
  if (waits_ != 0 && std::ranges::find(watched_, line) == watched_.end()) watched_.push_back(line);
}

void Thread::wait_until(Cycle at) {
  time = at;
  catch_up();
}

Cycle Thread::obtain(LineNumber line, bool to_write) {
  for (Cycle again = 0; (again = unit_.request(line, to_write)) > time;) wait_until(again);
  return chip.memory.use(core, line, to_write);
}

void Thread::load(Address at, std::uint64_t bytes) {
  const LineNumber first = at / kLineBytes, end = (at + bytes - 1) / kLineBytes + 1;
  Cycle ready = 0;
  for (LineNumber line = first, asked = first; line < end; ++line, ++time) {
    sync();
    // The lines of one range do not depend on each other, so their misses overlap.
    const LineNumber ahead = std::min(end, line + chip.parameters.core.misses);
    for (; end - first > 1 && asked < ahead && unit_.has_room_for_miss_at() <= time; ++asked) {
      if (asked >= line) unit_.request(asked, false);
    }
    ready = std::max(ready, obtain(line, false));
    if (line == first) watch(line);
    if (line - first >= kLongCopyLines) chip.cores.note_progress();
  }
  time = std::max(time, ready);
}

const void* Thread::locate_word(Address at, const void* word) {
  sync();
  const void* found = unit_.forward(word);
  const Cycle ready = found != nullptr ? 0 : obtain(at / kLineBytes, false);
  time = std::max(time + 1, ready);
  watch(at / kLineBytes);
  return found != nullptr ? found : word;
}

void Thread::store(Address at, std::uint64_t bytes) {
  const LineNumber first = at / kLineBytes;
  for (LineNumber line = first; line * kLineBytes < at + bytes; ++line) {
    issue({line});
    if (line - first >= kLongCopyLines) chip.cores.note_progress();
  }
}

void Thread::issue(const LoadStoreUnit::Store& store) {
  sync();
  wait_for_stores(chip.parameters.core.stores - 1);
  unit_.store(store);
  ++time;
}

void Thread::wait_for_stores(std::size_t left) {
  if (unit_.stores() <= left) return;
  unit_.tell_when_left(left, *this);
  block();
}

void Thread::prefetch(Address at, bool to_write) {
  sync();
  // As on x86, it waits for room among the misses, and is not dropped.
  while (!chip.memory.holds(core, at / kLineBytes, to_write) && unit_.has_room_for_miss_at() > time) {
    wait_until(unit_.has_room_for_miss_at());
  }
  unit_.request(at / kLineBytes, to_write, true);
  ++time;
}

void Thread::load_early(Address at) {
  sync();
  unit_.request(at / kLineBytes, false);
}

void Thread::own(Address at) {
  const LineNumber line = at / kLineBytes;
  sync();
  unit_.request(line, true);
  wait_for_stores(0);
  const Cycle ready = obtain(line, true);
  time = std::max({time + 1, ready, unit_.stored_at()});
  watch(line);
}

void Thread::read_modify_write(Address at) {
  own(at);
  time += chip.parameters.core.atomic - 1;
}

Cycle Thread::relax(Cycle since) {
  time += chip.parameters.core.pause;
  if (time - since < chip.cores.spin_time() || !chip.cores.is_wanted(core)) return since;
  catch_up();
  chip.cores.give_way(*this);
  return time;
}

void Thread::tell(Cycle at) {
  has_news_ = true;
  if (!is_skipping_) return;
  // It notices at its next look.
  const Cycle period = chip.parameters.core.pause + watched_.size();
  chip.timeline.plan(*this, time + round_up(std::max({at, chip.timeline.now, time + 1}) - time, period));
}

void Thread::add_chore(const std::shared_ptr<Chore>& chore) {
  const auto is_it = [&](const std::weak_ptr<Chore>& known) {
    return !known.owner_before(chore) && !chore.owner_before(known);
  };
  if (std::ranges::none_of(chores_, is_it)) chores_.push_back(chore);
}

// Another thread may drop the chores while one is under way.
void Thread::do_chores() {
  for (std::size_t at = 0; at < chores_.size();) {
    const std::shared_ptr<Chore> chore = chores_[at].lock();
    if (chore && chore->advance()) {
      ++at;
    } else if (at < chores_.size()) {
      chores_.erase(chores_.begin() + static_cast<std::ptrdiff_t>(at));
      look_again();
    }
  }
}

void Thread::finish_chores() {
  const Reason owed = [this] {
    std::string all;
    for (const std::weak_ptr<Chore>& known : chores_) {
      if (const std::shared_ptr<Chore> chore = known.lock(); chore && all.empty()) all = chore->owed();
    }
    return all;
  };
  wait(owed, [&] { return owed().empty(); });
}

Thread::Wait::Wait(Thread& thread, const Reason& reason) noexcept
    : thread_(thread), reason_(reason), outermost_(thread.waits_++ == 0) {
  if (!outermost_) return;
  thread.watched_.clear();
  thread.has_news_ = false;
}

Thread::Wait::~Wait() {
  --thread_.waits_;
  if (began_ == kNoCycle) return;
  if (!outermost_) {
    // This wait may have used up news that the outer one needs.
    thread_.look_again();
    return;
  }
  thread_.reason_ = nullptr;
  thread_.chip.cores.count_waiter(-1);
  if (trace::enabled()) thread_.chip.record(thread_.name, "waits", began_, thread_.time);
}

void Thread::Wait::pass_time() {
  Thread& self = thread_;
  Cores& cores = self.chip.cores;
  if (began_ == kNoCycle) {
    began_ = self.time;
    if (outermost_) {
      self.reason_ = &reason_;
      cores.count_waiter(1);
    }
  }
  if (outermost_) {
    if (reason_) cores.throw_if_stopping();
    self.do_chores();
  }
  self.sync();
  cores.check_progress();
  // The window opens only after a whole attempt, so what that asked of a device has time to arrive.
  spinning_since_ = std::min(spinning_since_, self.time);
  const Cycle gives_way_at = cores.is_wanted(self.core) ? spinning_since_ + cores.spin_time() : kNoCycle;
  if (self.time >= gives_way_at) {
    cores.give_way(self);
    spinning_since_ = kNoCycle;
  } else if (self.has_news_) {
    self.time += self.chip.parameters.core.pause;
  } else {
    if (gives_way_at != kNoCycle) self.chip.timeline.plan(self, gives_way_at);
    self.is_skipping_ = true;
    self.block();
    self.is_skipping_ = false;
  }
  self.has_news_ = false;
  if (outermost_) self.watched_.clear();
}

}  // namespace sim
}  // namespace memferry::vlink

// GCC and Clang call this in each basic block of code compiled with -fsanitize-coverage=trace-pc.
extern "C" void __sanitizer_cov_trace_pc() {
  memferry::vlink::blocks_run += memferry::vlink::unclocked ? 0 : 1;
}
