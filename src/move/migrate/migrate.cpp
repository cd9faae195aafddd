#include "memferry/move/migrate.hpp"

#include <deque>

#include "base/process.hpp"
#include "memferry/base/trace.hpp"
#include "memferry/memory/where.hpp"
#include "memory/heap.hpp"
#include "memory/pages.hpp"
#include "move/job.hpp"
#include "move/migrate/migrator.hpp"

namespace memferry {
namespace {

// Runs migrations in turn, so that two of one range end as the later one says. Its thread ends when idle.
class MigrationQueue {
 public:
  void add(std::function<void()> migration) {
    const std::lock_guard lock(mutex_);
    if (!running_) start_thread("memferry pages", [this] { serve(); }).detach();
    running_ = true;
    waiting_.push_back(std::move(migration));
  }

 private:
  void serve() {
    while (const auto migration = next()) migration();
  }

  std::function<void()> next() {
    const std::lock_guard lock(mutex_);
    running_ = !waiting_.empty();
    if (!running_) return nullptr;
    std::function<void()> first = std::move(waiting_.front());
    waiting_.pop_front();
    return first;
  }

  std::mutex mutex_;  // Guards the rest.
  std::deque<std::function<void()>> waiting_;
  bool running_ = false;
};

PerProcess<MigrationQueue> migration_queue;

void require_destination(const Place& place) {
  if (!place.node) {
    throw Error::invalid("cannot migrate to " + place.name +
                         ", which is no memory node; copy to a buffer there instead");
  }
  if (const auto why = why_no_migration())
    throw Error(ErrorKind::unavailable, "cannot migrate to " + place.name + ": " + *why);
}

}  // namespace

std::optional<std::string> why_no_migration() {
  if (only_node() != nullptr) return std::nullopt;
  if (auto why = why_no_page_moves()) return why;
  return why_no_placement();
}

const MigrationReport& Migration::report() const {
  static const MigrationReport of_nothing;
  if (!job_) return of_nothing;
  (void)job_->settle(kNever);
  // In a forked child, wait() says why there is no report.
  if (job_->orphaned()) wait();
  return *report_;
}

Migration migrate(std::span<const Region> ranges, const Place& place, const MigrateOptions& options) {
  require_destination(place);
  std::vector<detail::Range> merged = detail::merged_ranges(ranges);
  if (merged.empty()) return {};
  auto migrator = std::make_shared<detail::Migrator>(std::move(merged), place, options);
  std::vector<std::shared_ptr<const void>> owners;
  for (const Region& range : ranges) {
    if (range.size == 0) continue;
    owners.push_back(range.owner);
    if (const detail::HeapNumber heap = detail::heap_of(range.address())) {
      Heap::numbered(heap).note_migration({range.address(), range.size}, place);
    }
  }
  auto job = std::make_shared<detail::Job>(std::move(owners));
  auto report = std::make_shared<MigrationReport>();
  migration_queue.get().add([migrator, job, report, &place] {
    const auto begin = Clock::now();
    const detail::Result result = migrator->run(job->stop().get_token(), *report);
    if (trace::enabled()) trace::record("migrate", "to " + place.name, begin, Clock::now(), report->moved);
    job->finish(result);
  });
  return {std::move(job), std::move(report)};
}

Migration migrate(Arena& arena, std::string_view place, const MigrateOptions& options,
                  const std::shared_ptr<const void>& owner) {
  const Place& target = find_place(place);
  require_destination(target);
  arena.rebind(target);
  std::vector<Region> ranges;
  for (const std::span<std::byte> range : arena.ranges()) ranges.push_back(Region::of(range, owner));
  return migrate(ranges, target, {.threads = options.threads});
}

}  // namespace memferry
