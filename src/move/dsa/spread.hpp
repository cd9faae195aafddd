// Which devices share a batch, and which bytes each of them gets.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "memferry/move/engine.hpp"
#include "memferry/topology/machine.hpp"

namespace memferry::dsa {

using Node = std::optional<unsigned>;

/// Indices into `devices`, which gives the node of each and is not empty. Devices that are equally good
/// take turns, so `turn` should rise by one a batch.
[[nodiscard]] std::vector<std::size_t> choose_devices(const Batch& batch, std::span<const Node> devices,
                                                      const Machine& machine, std::size_t turn);

/// At most `count` runs of about equal bytes, in order, none of them empty.
[[nodiscard]] std::vector<std::vector<Transfer>> share_out(std::vector<Transfer> transfers,
                                                           std::size_t count);

}  // namespace memferry::dsa
