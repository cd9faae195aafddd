// Dataflow workloads on memferry and its peers.
//     workload=NAME...  the workloads, each a case
//     who=NAME...       only these contenders, if any is given
//     title=TEXT        follows a workload's name in its case
//     per_mille=N       the size, as thousandths of the full one
//     processes=N       1, or 2 that each run all of it at the same time
//     replicas=N  threads=N  at_once=N  rounds=N
#include "flow/on_memferry.hpp"
#include "flow/on_threads.hpp"
#include "flow/twin.hpp"
#include "flow/workloads.hpp"
#include "harness.hpp"

#ifdef MEMFERRY_BENCH_TBB
#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/task_arena.h>

#include "flow/on_tbb.hpp"
#endif

namespace {

using namespace bench::flow;

struct Contender {
  std::string who;
  std::function<void(const Workload&)> run;
  bool (*suits)(const Workload&) = [](const Workload&) { return true; };
};

// The threads of each runtime, which outlast the runs. A run builds its graph, and that is timed too.
class Contenders {
 public:
  explicit Contenders(unsigned threads) : threads_(threads) {
    add_memferry("memferry", mf::Schedule::adaptive());
    add_memferry("memferry, polling", mf::Schedule::polling());
    add_memferry("memferry, one-shot", mf::Schedule::one_shot());
    add_memferry("memferry, mixed", mf::Schedule::mixed());
    all_.push_back({"threads, Boost queues",
                    [](const Workload& work) { OnThreads(work, mf::Machine::current().threads()).run(); }});
#ifdef MEMFERRY_BENCH_TBB
    add_tbb("oneTBB flow graph", [](const Workload& work) { OnFlowGraph<tbb::flow::queueing>(work).run(); });
    add_tbb("oneTBB flow graph, lightweight",
            [](const Workload& work) { OnFlowGraph<tbb::flow::queueing_lightweight>(work).run(); });
    add_tbb("oneTBB parallel_pipeline", [threads](const Workload& work) { run_as_pipeline(work, threads); });
    all_.back().suits = suits_a_pipeline;
#endif
    usual_ = all_.size();
    add_memferry("memferry, queues of 64", mf::Schedule::polling(), Capacity{64, 64});
    add_memferry("memferry, queues of 65536", mf::Schedule::polling(), Capacity{65536, 65536});
    add_memferry("memferry, queues that grow from 64 to 65536", mf::Schedule::polling(), Capacity{64, 65536});
  }

  [[nodiscard]] std::vector<Contender> chosen(const std::vector<std::string>& names) const {
    std::vector<Contender> some;
    for (std::size_t at = 0; at < all_.size(); ++at) {
      if (names.empty() ? at < usual_ : std::ranges::count(names, all_[at].who) != 0)
        some.push_back(all_[at]);
    }
    return some;
  }

 private:
  void add_memferry(const char* who, const mf::Schedule& schedule, std::optional<Capacity> capacity = {}) {
    all_.push_back({who, [this, &schedule, capacity](const Workload& work) {
                      as_graph(work, capacity).run({.executor = &executor_, .schedule = &schedule});
                    }});
  }

  const unsigned threads_;
  mf::Scheduler scheduler_{{.workers = threads_}};
  mf::TaskExecutor executor_{scheduler_};
  std::vector<Contender> all_;
  std::size_t usual_;

#ifdef MEMFERRY_BENCH_TBB
  void add_tbb(const char* who, const std::function<void(const Workload&)>& run) {
    all_.push_back({who, [this, run](const Workload& work) { arena_.execute([&] { run(work); }); }});
  }

  tbb::global_control limit_{tbb::global_control::max_allowed_parallelism, threads_};
  tbb::task_arena arena_{static_cast<int>(threads_)};
#endif
};

struct Case {
  std::string name;
  const Recipe& recipe;
  Size size;
  std::size_t at_once;
  std::uint64_t expected;
  const Twin* twin;
};

void take_sample(const Case& of, const Contender& contender) {
  std::deque<Workload> works(of.at_once);
  for (Workload& work : works) of.recipe.make(work, of.size);
  // The last contender's threads may still be looking for work.
  std::this_thread::sleep_for(std::chrono::milliseconds(2));
  if (of.twin != nullptr) std::ignore = of.twin->meet({});
  bench::Times times = bench::timed([&] {
    std::vector<std::jthread> others;
    for (std::size_t at = 1; at < works.size(); ++at)
      others.emplace_back([&, at] { contender.run(works[at]); });
    contender.run(works[0]);
  });
  for (const Workload& work : works) {
    bench::require(work.answer() == of.expected, of.name + ": " + contender.who + " gave a wrong answer");
  }
  auto items = static_cast<double>(works[0].count * works.size());
  const bench::Times other = of.twin != nullptr ? of.twin->meet(times) : bench::Times{};
  if (of.twin != nullptr && !of.twin->is_first()) return;
  const double fairness = std::min(times.wall, other.wall) / std::max(times.wall, other.wall);
  if (of.twin != nullptr) {
    items *= 2;
    times = {std::max(times.wall, other.wall), times.process + other.process};
  }
  bench::print_sample(of.name, contender.who, "k/s", items / times.wall / 1e3);
  bench::print_times(of.name, contender.who, times);
  bench::print_sample(of.name, contender.who, "µs p50", works[0].latencies.quantile(0.5) * 1e6);
  bench::print_sample(of.name, contender.who, "µs p99", works[0].latencies.quantile(0.99) * 1e6);
  if (of.twin != nullptr) bench::print_sample(of.name, contender.who, "shorter / longer run", fairness);
}

void measure(const bench::Arguments& arguments) {
  const auto twin = arguments.number("processes") == 2 ? std::make_unique<Twin>() : nullptr;
  const Contenders contenders(arguments.number("threads"));
  const Size size{static_cast<double>(arguments.number("per_mille")) / 1000,
                  static_cast<unsigned>(arguments.number("replicas"))};
  for (const std::string& name : arguments.texts("workload")) {
    const auto* recipe = std::ranges::find(kRecipes, name, &Recipe::name);
    bench::require(recipe != kRecipes.end(), "there is no workload " + name);
    Workload plain;
    recipe->make(plain, size);
    run_plainly(plain);
    const Case it{name + arguments.text("title"), *recipe,        size,
                  arguments.number("at_once"),    plain.answer(), twin.get()};
    std::vector<std::function<void()>> turns;
    for (const Contender& contender : contenders.chosen(arguments.texts("who"))) {
      if (contender.suits(plain)) turns.emplace_back([&it, contender] { take_sample(it, contender); });
    }
    bench::take_turns(arguments.number("rounds"), turns);
  }
}

}  // namespace

int main(int count, char** words) { return bench::run(count, words, measure); }
