#include "topology/choice.hpp"

#include <algorithm>
#include <tuple>

namespace memferry::topology {
namespace {

// Each choice takes the candidates nearest first, and so gives a tie to the nearest.
using NearestFirst = std::vector<Candidate>;

// To the CPU a GPU's memory is HBM behind a slower link, and the GPU needs it for itself.
auto speed_rank(const Candidate& one) { return std::pair(one.node->on_gpu() && !one.overridden, one.kind); }

const Candidate& choose_local(const NearestFirst& candidates, const Node* home) {
  return *std::ranges::min_element(candidates, {}, [&](const Candidate& one) {
    return std::pair(one.node != home, one.kind != Kind::dram);
  });
}

const Place* choose_fast(NearestFirst candidates, unsigned cpu, const Candidate& local) {
  // Without a figure, assume that a link to another socket is slower than local memory. If the cpuset
  // puts even that on another socket, whatever lies beside it is no further away.
  const unsigned viewpoint = contains(local.node->near, cpu) ? cpu : local.node->near.front();
  std::erase_if(candidates, [&](const Candidate& one) {
    const Node& node = *one.node;
    return !contains(node.near, cpu) && !contains(node.near, viewpoint) && !node.bandwidth_from.contains(cpu);
  });
  // Whoever overrides a kind distrusts the firmware, and so its figures.
  const bool figures_hold = std::ranges::all_of(candidates, [&](const Candidate& one) {
    return one.node->bandwidth_from.contains(cpu) && !one.overridden;
  });
  if (!figures_hold) return std::ranges::min(candidates, {}, speed_rank).place;
  const auto bandwidth = [&](const Candidate& one) { return one.node->bandwidth_from.at(cpu); };
  return std::ranges::max_element(candidates, {}, bandwidth)->place;
}

// Like nodes differ by what the kernel reserves, which is no reason to cross a socket.
const Place* choose_big(const NearestFirst& candidates) {
  const auto size = [](const Candidate& one) { return one.node->on_gpu() ? 0 : one.node->size; };
  const std::uint64_t largest = size(std::ranges::max(candidates, {}, size));
  const auto about_as_large = [&](const Candidate& one) { return size(one) >= largest - largest / 10; };
  return std::ranges::find_if(candidates, about_as_large)->place;
}

}  // namespace

Choices choose_for(unsigned cpu, std::vector<Candidate> candidates, const Hardware& hardware) {
  const Node* home = hardware.home_of(cpu);
  std::ranges::sort(candidates, {}, [&](const Candidate& one) {
    const Node& node = *one.node;
    const auto distance = home == nullptr ? std::nullopt : hardware.distance(home->number, node.number);
    return std::tuple(!contains(node.near, cpu), distance.value_or(UINT64_MAX), node.near.size(),
                      node.number);
  });
  const Candidate& local = choose_local(candidates, home);
  Choices choices{
      .local = local.place, .fast = choose_fast(candidates, cpu, local), .big = choose_big(candidates)};
  for (const Candidate& one : candidates) {
    const Place*& nearest = choices.nearest[static_cast<int>(one.kind)];
    if (nearest == nullptr) nearest = one.place;
  }
  return choices;
}

}  // namespace memferry::topology
