#include <algorithm>
#include <map>

#include "memferry/flow/graph_parts.hpp"

namespace memferry {
namespace {

class NeighbourPartitioner final : public Partitioner {
  [[nodiscard]] std::vector<Share> partition(const GraphShape& shape, unsigned cores) const override {
    std::size_t workers = 0, placed = 0;
    for (const GraphShape::Node& kernel : shape.kernels) workers += kernel.replicas;
    std::vector<Share> shares;
    std::map<unsigned, unsigned> leaders;
    for (const GraphShape::Node& kernel : shape.kernels) {
      const auto self = static_cast<unsigned>(shares.size());
      const unsigned leader = kernel.group ? leaders.try_emplace(*kernel.group, self).first->second : self;
      const std::size_t first =
          leader == self ? placed * std::min<std::size_t>(cores, workers) / workers : shares[leader].cores[0];
      Share& share = shares.emplace_back(Share{.group = leader});
      for (unsigned replica = 0; replica < kernel.replicas; ++replica) {
        share.cores.push_back((first + replica) % cores);
      }
      placed += kernel.replicas;
    }
    return shares;
  }
};

class ChannelAllocator final : public Allocator {
  [[nodiscard]] std::unique_ptr<Link> make_link(const Request& request) const override {
    const std::size_t grow_to = request.initial < request.capacity ? request.capacity : 0;
    return request.type.make_channel(request.initial, {.grow_to = grow_to});
  }
};

class PollingSchedule final : public Schedule {
  [[nodiscard]] bool follows(const Edge& /*edge*/) const noexcept override { return false; }
  [[nodiscard]] bool helps() const noexcept override { return false; }
};

class OneShotSchedule final : public Schedule {
  [[nodiscard]] bool follows(const Edge& edge) const noexcept override {
    return edge.cores == 1 || edge.consumers <= edge.producers;
  }
  [[nodiscard]] bool helps() const noexcept override { return true; }
};

class MixedSchedule : public Schedule {
 protected:
  [[nodiscard]] bool follows(const Edge& edge) const noexcept override {
    return edge.on_demand || (edge.grouped && edge.consumers <= edge.producers);
  }
  [[nodiscard]] bool helps() const noexcept override { return true; }
};

class AdaptiveSchedule final : public MixedSchedule {
  // The work that pays for a trip through a queue to a core that is awake, and to one that must be woken.
  static constexpr std::chrono::nanoseconds kWorthAQueue{125}, kWorthAWake{20'000};

  [[nodiscard]] bool follows(const Edge& edge) const noexcept override {
    if (MixedSchedule::follows(edge) || edge.cores == 1 || edge.trial == Trial::one_core) return true;
    // Replicas may wait for a core, since their producer will run them when its queues fill.
    if (!edge.core_at_hand && edge.consumers <= edge.producers) return true;
    // Two sides overlap for as long as the shorter one works. Replicas also overlap with each other.
    const auto gain = edge.consumers > 1 ? edge.downstream : std::min(edge.upstream, edge.downstream);
    // A cycle may hold one message, and then nothing overlaps. Replicas suggest more, and a trial will tell.
    const bool may_be_serial =
        edge.in_cycle && (edge.trial == Trial::none || edge.consumers <= edge.producers);
    if (gain < (may_be_serial ? kWorthAWake / 4 : kWorthAQueue)) return true;
    // A side with far less to do would sleep between messages.
    return gain < kWorthAWake && gain * 4 < std::max(edge.upstream, edge.downstream);
  }
};

template <class Part>
const Part kThePart{};

}  // namespace

const Partitioner& Partitioner::standard() noexcept { return kThePart<NeighbourPartitioner>; }
const Allocator& Allocator::standard() noexcept { return kThePart<ChannelAllocator>; }
const Schedule& Schedule::polling() noexcept { return kThePart<PollingSchedule>; }
const Schedule& Schedule::one_shot() noexcept { return kThePart<OneShotSchedule>; }
const Schedule& Schedule::mixed() noexcept { return kThePart<MixedSchedule>; }
const Schedule& Schedule::adaptive() noexcept { return kThePart<AdaptiveSchedule>; }

}  // namespace memferry
