// What would this pipeline gain from a hardware queue? Usage: what_if [MACHINE.conf]
#include <cstdio>
#include <memferry/flow/graph.hpp>
#include <memferry/vlink/model.hpp>

namespace mf = memferry;

// An ordinary graph, which counts the steps of Collatz sequences.
static mf::Graph make_graph(std::uint64_t& total) {
  const auto numbers = [](mf::Out<std::uint64_t>& out) {
    for (std::uint64_t number = 1; number <= 2000; ++number) out.push(number);
  };
  const auto steps = [](std::uint64_t number) {
    std::uint64_t count = 0;
    for (; number != 1; ++count) number = number % 2 == 0 ? number / 2 : 3 * number + 1;
    return count;
  };
  mf::Graph graph;
  graph += numbers >> steps * 8 >> [&total](std::uint64_t count) { total += count; };
  return graph;
}

int main(int count, char** words) try {
  const auto machine = count > 1 ? mf::vlink::Config::read(words[1]) : mf::vlink::Config();
  std::uint64_t total = 0;
  make_graph(total).run();
  std::printf("%-18s %lu steps\n", "this machine", total);
  for (const std::string_view queue : mf::vlink::Model::queue_kinds()) {
    mf::vlink::Model model(queue, machine);
    make_graph(total = 0).run(model);
    const mf::vlink::Stats stats = model.stats();
    std::printf("%-18s %lu steps %8lu cycles %7lu snoops\n", queue.data(), total, stats.cycles, stats.snoops);
  }
} catch (const mf::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
