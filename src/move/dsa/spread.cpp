#include "move/dsa/spread.hpp"

#include <algorithm>
#include <numeric>

#include "memferry/base/size.hpp"
#include "memferry/memory/where.hpp"
#include "move/parts.hpp"

namespace memferry::dsa {
namespace {

// Half of this still keeps a device at its peak.
constexpr std::uint64_t kSplitFrom = 2 * MiB;

// On firmware's scale of distances.
constexpr std::uint64_t kSameNode = 10, kSameCpus = 13, kOtherSocket = 20, kUnknown = 255;

Node node_of(const Region& region, const Machine& machine) {
  if (const Node found = place_of(region).node) return found;
  return machine.find("local").node;
}

// HBM and CXL nodes have no device of their own.
std::uint64_t distance(Node device, Node memory, const Machine& machine) {
  if (!device || !memory) return kUnknown;
  if (device == memory) return kSameNode;
  const auto places = machine.places();
  const auto from = std::ranges::find(places, device, &Place::node);
  const auto to = std::ranges::find(places, memory, &Place::node);
  if (from == places.end() || to == places.end()) return kUnknown;
  const bool same_cpus = std::ranges::find_first_of(from->cpus, to->cpus) != from->cpus.end();
  return machine.distance(*from, *to).value_or(same_cpus ? kSameCpus : kUnknown);
}

class Chooser {
 public:
  Chooser(std::span<const Node> devices, const Machine& machine, std::size_t turn)
      : devices_(devices), machine_(machine), turn_(turn) {}

  [[nodiscard]] std::vector<std::size_t> all() const {
    std::vector<std::size_t> indices(devices_.size());
    std::iota(indices.begin(), indices.end(), 0);
    return indices;
  }

  // Those of `among` that tie for nearest to `node`.
  [[nodiscard]] std::vector<std::size_t> nearest(Node node, std::vector<std::size_t> among) const {
    std::uint64_t least = UINT64_MAX;
    for (const std::size_t device : among) least = std::min(least, away(device, node));
    std::erase_if(among, [&](std::size_t device) { return away(device, node) > least; });
    return among;
  }

  // Those on the socket of `node` or, if it has none, the nearest.
  [[nodiscard]] std::vector<std::size_t> neighbours(Node node) const {
    std::vector<std::size_t> found = all();
    std::erase_if(found, [&](std::size_t device) { return away(device, node) >= kOtherSocket; });
    return found.empty() ? nearest(node, all()) : found;
  }

  [[nodiscard]] std::size_t in_turn(const std::vector<std::size_t>& among) const {
    return among[turn_ % among.size()];
  }

  // The device nearest `src`, and another of `partners`, as near `dst` as can be.
  [[nodiscard]] std::vector<std::size_t> pair(Node src, Node dst, std::vector<std::size_t> partners) const {
    const std::size_t first = in_turn(nearest(src, all()));
    std::erase(partners, first);
    if (partners.empty()) return {first};
    return {first, in_turn(nearest(dst, std::move(partners)))};
  }

  [[nodiscard]] std::vector<std::size_t> of_nodes(const std::vector<unsigned>& nodes) const {
    std::vector<std::size_t> found;
    for (const unsigned node : nodes) {
      for (const std::size_t device : nearest(node, all())) {
        if (std::ranges::count(found, device) == 0) found.push_back(device);
      }
    }
    return found;
  }

 private:
  [[nodiscard]] std::uint64_t away(std::size_t device, Node node) const {
    return distance(devices_[device], node, machine_);
  }

  std::span<const Node> devices_;
  const Machine& machine_;
  std::size_t turn_;
};

}  // namespace

std::vector<std::size_t> choose_devices(const Batch& batch, std::span<const Node> devices,
                                        const Machine& machine, std::size_t turn) {
  if (devices.size() == 1) return {0};
  const Chooser choose(devices, machine, turn);
  const Hints& hints = batch.hints;
  if (!hints.nodes.empty()) return choose.of_nodes(hints.nodes);
  if (hints.split == Split::all) return choose.all();
  if (hints.split == Split::round_robin) return {choose.in_turn(choose.all())};
  const Transfer& sample = batch.transfers[batch.transfers.size() / 2];
  const Node dst = node_of(sample.dst, machine);
  if (hints.split == Split::push_pull) {
    return choose.pair(node_of(sample.src, machine), dst, choose.nearest(dst, choose.all()));
  }
  // Left to choose, no work goes to a socket that holds neither end. And since one device is slower than
  // a node's memory, a neighbour helps where one device is nearest to both ends.
  if (detail::bytes_of(batch.transfers) < kSplitFrom) return {choose.in_turn(choose.neighbours(dst))};
  return choose.pair(node_of(sample.src, machine), dst, choose.neighbours(dst));
}

std::vector<std::vector<Transfer>> share_out(std::vector<Transfer> transfers, std::size_t count) {
  std::vector<std::vector<Transfer>> shares;
  if (count == 1) {
    shares.push_back(std::move(transfers));
    return shares;
  }
  const std::uint64_t each = round_up((detail::bytes_of(transfers) + count - 1) / count, 4 * KiB);
  std::uint64_t room = 0;
  for (const auto& [dst, src] : transfers) {
    for (std::uint64_t at = 0, size = 0; at < dst.size; at += size, room -= size) {
      if (room == 0) {
        shares.emplace_back();
        room = each;
      }
      size = std::min(room, dst.size - at);
      shares.back().push_back({dst.borrow(at, size), src.borrow(at, size)});
    }
  }
  return shares;
}

}  // namespace memferry::dsa
