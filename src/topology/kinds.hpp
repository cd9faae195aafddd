// Which kind of memory a node holds.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <string_view>

#include "topology/hardware.hpp"

namespace memferry::topology {

/// Fastest first.
enum class Kind { hbm, dram, cxl, pmem };
inline constexpr std::array<std::string_view, 4> kKindNames{"hbm", "dram", "cxl", "pmem"};

[[nodiscard]] constexpr std::string_view name_of(Kind kind) { return kKindNames[static_cast<int>(kind)]; }

[[nodiscard]] std::optional<Kind> kind_named(std::string_view name) noexcept;

/// From its label if it has one, else by how it compares with the memory that its CPUs call their own.
[[nodiscard]] Kind judge_kind(const Node& node, const Hardware& hardware);

/// Reads "2=hbm,3=cxl" as kinds by node number. Throws if it is malformed or names a missing node.
[[nodiscard]] std::map<unsigned, Kind> parse_node_kinds(std::string_view setting, const Hardware& hardware);

}  // namespace memferry::topology
