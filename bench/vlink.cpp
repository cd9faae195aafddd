// The flow bench's workloads on the multicore model.
//     machine=FILE     in place of the thesis's
//     trace=FILE       a timeline of all that runs
// Each part is one experiment:
//     case=TEXT  who=QUEUE...  set=NAME=VALUE...  per_mille=N
//     run=threads or graph, with workload=NAME replicas=N; run=stream; or run=check, with rounds=N
#include <cmath>

#include "flow/on_memferry.hpp"
#include "harness.hpp"
#include "vlink/counted_workloads.hpp"
#include "vlink/hardware.hpp"
#include "vlink/on_model.hpp"

namespace {

using namespace bench::vlink;
using bench::flow::Size;
using bench::flow::Workload;

struct Experiment {
  const bench::Arguments& arguments;
  std::string name;
  std::vector<std::string> queues;
  vl::Config config;
  double scale;
};

void print_stats(const std::string& name, const std::string& who, const vl::Stats& stats) {
  const auto print = [&](const char* unit, auto value) {
    bench::print_sample(name, who, unit, static_cast<double>(value));
  };
  print("µs", stats.seconds * 1e6);
  print("snoops", stats.snoops);
  print("invalidations", stats.invalidations);
  print("DRAM lines", stats.memory_lines);
  print("% bus", 100.0 * static_cast<double>(stats.bus_cycles) / static_cast<double>(stats.cycles));
  if (stats.injections == 0) return;
  print("pushes", stats.injections);
  print("failed", stats.rejections);
}

void run_workload(const Experiment& it, bool as_graph) {
  const std::string workload = it.arguments.text("workload");
  const Size size{it.scale, static_cast<unsigned>(it.arguments.number("replicas"))};
  Workload plain;
  make_counted(workload, plain, size);
  run_plainly(plain);
  for (const std::string& queue : it.queues) {
    vl::Model model(queue, it.config);
    Workload work;
    make_counted(workload, work, size);
    work.latencies.now = [] { return mf::Deadline(); };
    add_footprints(work);
    as_graph ? bench::flow::as_graph(work).run(model) : OnModel(work, model).run();
    bench::require(work.answer() == plain.answer(), it.name + ": " + queue + " gave a wrong answer");
    print_stats(it.name, queue, model.stats());
  }
}

/// Two threads, on cores 0 and 1, which pass messages while `goes_on(id)`.
class Pair {
 public:
  Pair(vl::Model& model, Pattern pattern, const std::function<bool(std::uint64_t)>& goes_on)
      : there_(model, {.name = "there", .capacity = kMeasuredCapacity}),
        back_(model, {.name = "back", .capacity = kMeasuredCapacity}) {
    model.spawn({.name = "ping", .core = 0}, [=, this] {
      for (std::uint64_t id = 0; goes_on(id); ++id) {
        there_.push({.id = id});
        if (pattern == Pattern::round_trip) back_.pop();
      }
      there_.close();
    });
    model.spawn({.name = "pong", .core = 1}, [=, this] {
      for (std::uint64_t id = 0; const std::optional<Message> message = there_.pop(); ++id) {
        bench::require(message->id == id, "a modelled queue gave a wrong message");
        if (pattern == Pattern::round_trip) back_.push(*message);
      }
    });
  }

 private:
  vl::Channel<Message> there_, back_;
};

/// STREAM's triad on the last core, alone and then beside ping-pong on each queue.
void run_stream(const Experiment& it) {
  constexpr std::size_t kStep = 512, kCyclesForItem = 1;
  const std::size_t items = Size{it.scale}.of(10'000) * kStep;
  const auto run = [&](const std::string& queue, bool alone) {
    vl::Model model(queue, it.config);
    std::vector<double> a(items), b(items, 1), c(items, 2);
    std::optional<vl::Stats> stats;
    std::optional<Pair> pair;
    if (!alone) pair.emplace(model, Pattern::round_trip, [&](std::uint64_t) { return !stats; });
    model.spawn({.name = "STREAM", .core = model.cores() - 1}, [&] {
      for (std::size_t first = 0; first < items; first += kStep) {
        vl::reads(b, first, kStep);
        vl::reads(c, first, kStep);
        for (std::size_t at = first; at < first + kStep; ++at) a[at] = b[at] + 3 * c[at];
        vl::spend(kStep * kCyclesForItem);
        vl::writes(a, first, kStep);
      }
      stats = model.stats();
    });
    model.run();
    bench::require(a == std::vector<double>(items, 7), "STREAM gave a wrong answer");
    print_stats(it.name, alone ? "alone" : queue, *stats);
  };
  run("locked", true);
  for (const std::string& queue : it.queues) run(queue, false);
}

/// This machine's latencies in the model's terms. Its caches are only made large enough for the queues.
vl::Config like_this_machine(const Sample& measured) {
  const auto cycles = [&](double seconds) {
    return std::clamp<long>(std::lround(seconds / measured.cycle), 1, 9999);
  };
  // A transfer is three crossings and a look-up, taken to be equally long, and five cycles at its ends.
  constexpr long kEnds = 5;
  const long path = std::max(cycles(measured.transfer) - kEnds, 0L);
  vl::Config config;
  config.set("cores", 2).set("megahertz", std::max(std::lround(1e-6 / measured.cycle), 1L));
  config.set("bus.latency", path / 4).set("llc.latency", path - path / 4 * 3);
  config.set("llc.migrates", measured.migrates ? 1 : 0);
  config.set("core.pause", cycles(measured.pause)).set("core.atomic", cycles(measured.atomic));
  config.set("l1.size", "512 KiB").set("l1.ways", 8).set("l1.next_line", 1).set("core.stores", 64);
  config.set("core.misses", std::clamp(std::lround(measured.transfer / measured.overlapped), 1L, 256L));
  return config;
}

/// Whether the two CPUs seem to share a core, a last-level cache or neither.
const char* distance_of(const Sample& sample) {
  const double cycles = sample.transfer / sample.cycle;
  return cycles < 45 ? "one core" : cycles < 250 ? "near cores" : "far cores";
}

/// A virtual machine's cores may move, so each sample has latencies of its own.
void check_against_hardware(const Experiment& it) {
  const std::uint64_t count = Size{it.scale}.of(100'000);
  for (std::uint64_t round = 0; round < it.arguments.number("rounds"); ++round) {
    for (const std::string& queue : it.queues) {
      for (const Pattern pattern : {Pattern::round_trip, Pattern::stream}) {
        const Sample sample = measure(queue, pattern, (pattern == Pattern::stream ? 20 : 2) * count);
        vl::Model model(queue, like_this_machine(sample));
        const Pair pair(model, pattern, [count](std::uint64_t id) { return id < count; });
        model.run();
        const double modelled = model.stats().seconds / static_cast<double>(count);
        const std::string cores = it.name + ", " + distance_of(sample);
        const std::string name =
            (cores + (pattern == Pattern::stream ? ", stream, " : ", round trip, ")).append(queue);
        bench::print_sample(name, "hardware", "ns", sample.queue * 1e9);
        bench::print_sample(name, "model", "ns", modelled * 1e9);
        bench::print_sample(name, "model", "x the hardware's", modelled / sample.queue);
        for (const auto& [what, seconds] :
             {std::pair("line transfer", sample.transfer), std::pair("overlapped line", sample.overlapped),
              std::pair("pause", sample.pause), std::pair("atomic", sample.atomic),
              std::pair("cycle", sample.cycle)}) {
          bench::print_sample(cores + ", " + what, "hardware", "ns", seconds * 1e9);
        }
      }
    }
  }
}

void simulate(const bench::Arguments& arguments) {
  const std::vector<std::string> machine = arguments.texts("machine"), trace = arguments.texts("trace");
  const vl::Config base = machine.empty() ? vl::Config() : vl::Config::read(machine[0]);
  std::vector<Experiment> experiments;
  for (const bench::Arguments& part : arguments.parts()) {
    Experiment it{part, part.text("case"), part.texts("who"), base,
                  static_cast<double>(part.number("per_mille")) / 1000};
    for (const std::string& setting : part.texts("set")) {
      it.config.set(setting.substr(0, setting.find('=')), setting.substr(setting.find('=') + 1));
    }
    experiments.push_back(it);
  }
  if (!trace.empty()) mf::trace::start();
  for (const Experiment& it : experiments) {
    const std::string run = it.arguments.text("run");
    run == "stream"  ? run_stream(it)
    : run == "check" ? check_against_hardware(it)
                     : run_workload(it, run == "graph");
  }
  if (!trace.empty()) mf::trace::stop(trace[0]);
}

}  // namespace

int main(int count, char** words) { return bench::run(count, words, simulate); }
