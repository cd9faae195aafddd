// The parallel for. Each participant has a slice of the range, takes pieces from its front, and then helps
// with the other slices. So a loop costs a task for each worker and not for each piece, and the caller
// never waits for a helper that has not begun.
#include <algorithm>
#include <bit>
#include <map>
#include <string>

#include "memferry/base/error.hpp"
#include "tasks/scheduler_state.hpp"

namespace memferry {
namespace tasks {
namespace {

class Loop {
 public:
  /// Returns when every piece has been run or skipped. Requires: the caller may run in `domain`.
  static void run(Crew& crew, Domain& domain, std::size_t begin, std::size_t end, detail::LoopBody body,
                  const LoopOptions& options) {
    const Unguarded unguarded;
    const auto active = std::ranges::lower_bound(domain.workers, crew.active.load()) - domain.workers.begin();
    const auto loop =
        std::make_shared<Loop>(crew, begin, end, std::max<std::size_t>(active, 1), body, options.grain);
    for (Slice& slice : loop->slices_) {
      slice.dispensable = true;
      slice.domain = &domain;
      slice.priority = options.priority;
    }
    const bool helped = loop->call_helper(1, loop);
    loop->take_part(0);
    if (helped && crew.take_back(loop->slices_[1])) loop->slices_[1].loop.reset();
    loop->ended_.wait();
    if (loop->error_) std::rethrow_exception(std::exchange(loop->error_, nullptr));
  }

  Loop(Crew& crew, std::size_t begin, std::size_t end, std::size_t workers, detail::LoopBody body,
       std::size_t grain)
      : crew_(crew),
        body_(body),
        begin_(begin),
        size_(end - begin),
        // A power of two, so that pieces keep the alignment of the whole.
        unit_(grain != 0 ? grain : std::bit_ceil(size_ / workers / kUnitsInSlice)),
        units_left_((size_ - 1) / unit_ + 1),
        slices_(std::min<std::size_t>(workers, units_left_)),
        largest_piece_(grain != 0 ? 1 : units_left_ / slices_.size() / kFewestPieces + 1) {
    const std::size_t units = units_left_, slices = slices_.size();
    for (std::size_t at = 0, next = 0; at < slices; ++at) {
      slices_[at].next.store(next, std::memory_order_relaxed);
      slices_[at].end = next += units / slices + (at < units % slices ? 1 : 0);
    }
  }

 private:
  // With no grain, the pieces of a slice shrink from a sixteenth of it to a unit.
  static constexpr std::size_t kFewestPieces = 16, kUnitsInSlice = 128;

  // A range of units, and the task of the helper that starts with it.
  struct alignas(kApart) Slice final : Task {
    void run(const std::exception_ptr* refusal) noexcept override {
      const std::shared_ptr<Loop> alive = std::move(loop);
      if (refusal != nullptr) return;
      const auto index = static_cast<std::size_t>(this - alive->slices_.data());
      // Helpers call each other, as a tree.
      for (const std::size_t other : {2 * index, 2 * index + 1}) alive->call_helper(other, alive);
      alive->take_part(index);
    }

    std::shared_ptr<Loop> loop;  // While it is queued.
    std::atomic<std::size_t> next{0};
    std::size_t end = 0;
  };

  bool call_helper(std::size_t index, const std::shared_ptr<Loop>& self) noexcept {
    if (index >= slices_.size() || ended_.is_set()) return false;
    slices_[index].loop = self;
    try {
      crew_.submit(slices_[index], crew_.caller());
      return true;
    } catch (const std::bad_alloc&) {
      slices_[index].loop.reset();  // The others take its slice.
      return false;
    }
  }

  void take_part(std::size_t own) noexcept {
    std::size_t taken = 0;
    for (std::size_t step = 0; step < slices_.size(); ++step) {
      Slice& slice = slices_[(own + step) % slices_.size()];
      for (std::size_t from = slice.next.load(std::memory_order_relaxed); from < slice.end;) {
        const std::size_t left = slice.end - from;
        const bool failed = failed_.load(std::memory_order_relaxed);
        const std::size_t size = failed ? left : std::clamp<std::size_t>(left / 4, 1, largest_piece_);
        if (!slice.next.compare_exchange_weak(from, from + size, std::memory_order_relaxed)) continue;
        if (!failed) run_piece(from * unit_, size * unit_);
        taken += size;
        from = slice.next.load(std::memory_order_relaxed);
      }
    }
    if (taken != 0 && units_left_.fetch_sub(taken, std::memory_order_acq_rel) == taken) ended_.set();
  }

  void run_piece(std::size_t offset, std::size_t size) noexcept {
    try {
      body_.call(body_.context, begin_ + offset, begin_ + offset + std::min(size, size_ - offset));
    } catch (...) {
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
  }

  Crew& crew_;
  const detail::LoopBody body_;
  const std::size_t begin_, size_, unit_;
  std::atomic<std::size_t> units_left_;
  std::vector<Slice> slices_;
  const std::size_t largest_piece_;
  std::atomic<bool> failed_{false};
  std::exception_ptr error_;
  Event ended_;
};

/// Ranges of a span's items, numbered through as if they were one.
class Runs {
 public:
  void add(std::size_t begin, std::size_t end) {
    if (begin == end) return;
    runs_.push_back({size_, begin, end});
    size_ += end - begin;
  }

  [[nodiscard]] std::size_t size() const noexcept { return size_; }

  void visit(std::size_t from, std::size_t to, detail::LoopBody body) const {
    for (auto run = std::ranges::upper_bound(runs_, from, {}, &Run::number) - 1; from < to; ++run) {
      const std::size_t begin = run->begin + (from - run->number),
                        size = std::min(to - from, run->end - begin);
      body.call(body.context, begin, begin + size);
      from += size;
    }
  }

 private:
  struct Run {
    std::size_t number, begin, end;
  };
  std::vector<Run> runs_;
  std::size_t size_ = 0;
};

// Samples the pages, and bisects between two samples that differ. An item goes with its first byte.
std::map<Domain*, Runs> split_by_domain(std::span<const std::byte> bytes, std::size_t item_size,
                                        const std::function<Domain&(const void*)>& domain_near) {
  constexpr std::size_t kSamples = 256, kLeastStep = 16;
  const std::size_t page = page_size(), skew = reinterpret_cast<std::uintptr_t>(bytes.data()) % page;
  const std::size_t last = (skew + bytes.size() - 1) / page, step = std::max(last / kSamples, kLeastStep);
  const auto offset_of = [&](std::size_t number) { return number == 0 ? 0 : number * page - skew; };
  const auto domain_of = [&](std::size_t number) { return &domain_near(bytes.data() + offset_of(number)); };
  std::map<Domain*, Runs> runs;
  Domain* domain = domain_of(0);
  std::size_t first_item = 0;
  for (std::size_t same = 0; same < last;) {
    std::size_t other = std::min(same + step, last);
    Domain* next = domain_of(other);
    while (next != domain && other - same > 1) {
      const std::size_t middle = same + (other - same) / 2;
      if (Domain* found = domain_of(middle); found == domain) {
        same = middle;
      } else {
        other = middle;
        next = found;
      }
    }
    same = other;
    if (next == domain) continue;
    const std::size_t item = (offset_of(other) + item_size - 1) / item_size;
    runs[domain].add(std::exchange(first_item, item), item);
    domain = next;
  }
  runs[domain].add(first_item, bytes.size() / item_size);
  return runs;
}

}  // namespace
}  // namespace tasks

void Scheduler::loop(std::size_t begin, std::size_t end, detail::LoopBody body, const LoopOptions& options) {
  if (begin > end) {
    throw Error::invalid("a loop cannot run from " + std::to_string(begin) + " down to " +
                         std::to_string(end) + "; give the lower index first");
  }
  tasks::Crew& crew = state_->crew();
  tasks::Domain& domain = options.place.empty() ? crew.everyone() : state_->domain_at(options.place);
  if (begin == end) return;
  const auto run = [&] { tasks::Loop::run(crew, domain, begin, end, body, options); };
  const tasks::Worker* worker = tasks::this_worker();
  if (worker == nullptr && &domain == &crew.everyone()) {
    struct Hosted {
      ~Hosted() { tasks::exchange_host(last); }
      Scheduler* last;
    } const hosted{tasks::exchange_host(this)};
    run();
  } else if (crew.caller() != nullptr &&
             (&domain == &crew.everyone() || &domain == worker->running().domain)) {
    run();
  } else {
    spawn_in(domain, options.priority, run).get();
  }
}

void Scheduler::loop_near(std::span<const std::byte> bytes, std::size_t item_size, detail::LoopBody body,
                          const LoopOptions& options) {
  if (bytes.empty() || !options.place.empty() || state_->seating.groups.size() == 1) {
    return loop(0, bytes.size() / item_size, body, options);
  }
  const auto runs_by_domain = tasks::split_by_domain(
      bytes, item_size,
      [this](const void* address) -> tasks::Domain& { return state_->domain_near(address); });
  std::atomic<bool> failed{false};
  std::vector<Future<void>> futures;
  futures.reserve(runs_by_domain.size());
  for (const auto& entry : runs_by_domain) {
    if (entry.second.size() == 0) continue;
    futures.push_back(spawn_in(*entry.first, options.priority, [&] {
      const auto piece = [&](std::size_t from, std::size_t to) {
        try {
          if (!failed.load(std::memory_order_relaxed)) entry.second.visit(from, to, body);
        } catch (...) {
          failed = true;
          throw;
        }
      };
      tasks::Loop::run(state_->crew(), *entry.first, 0, entry.second.size(), detail::LoopBody(&piece),
                       options);
    }));
  }
  for (Future<void>& future : futures) future.get();
}

}  // namespace memferry
