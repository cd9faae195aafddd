#pragma once

#include <optional>
#include <string>

namespace memferry::card {

/// Why this process has no card, or nothing if it can open one or has named the simulator.
[[nodiscard]] std::optional<std::string> why_no_card();

/// How each of them works here.
[[nodiscard]] std::string describe_cards();

}  // namespace memferry::card
