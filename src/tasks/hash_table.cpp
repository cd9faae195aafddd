#include "memferry/tasks/hash_table.hpp"

#include <random>

#include "memferry/tasks/scheduler.hpp"

namespace memferry::detail {

std::size_t segments_per_shard(std::size_t shards) {
  constexpr std::size_t kLeast = 128, kPerThread = 16;
  return std::max(kLeast, kPerThread * Machine::current().threads()) / shards + 1;
}

std::uint64_t fresh_multiplier() {
  static std::atomic<std::uint64_t> calls = 0;
  return std::mt19937_64(Clock::now().time_since_epoch().count() + ++calls)() | 1;
}

void visit_segments(std::span<const Home> shards, std::size_t segments,
                    const std::function<void(std::size_t, std::size_t)>& visit) {
  Scheduler& scheduler = Scheduler::current();
  std::vector<Future<void>> loops;
  loops.reserve(shards.size());
  for (std::size_t shard = 0; shard < shards.size(); ++shard) {
    const std::string_view place = shards[shard].place->name;
    const auto loop = [&, shard, place] {
      scheduler.parallel_for(0, segments, [&](std::size_t segment) { visit(shard, segment); },
                             {.place = place});
    };
    loops.push_back(scheduler.spawn(loop, {.place = place}));
  }
  for (Future<void>& loop : loops) loop.get();
}

}  // namespace memferry::detail
