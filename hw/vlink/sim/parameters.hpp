// A Config that has been checked, as plain fields. thesis.conf says what each means.
#pragma once

#include "memferry/vlink/config.hpp"
#include "router.hpp"

namespace memferry::vlink::sim {

using Cycle = std::uint64_t;
using Address = std::uint64_t;

inline constexpr Cycle kNoCycle = UINT64_MAX;

struct Parameters {
  struct Level {
    std::uint64_t size, ways, latency;
  };

  /// Throws for settings that do not go together.
  [[nodiscard]] static Parameters of(const Config& config);

  std::uint64_t cores, megahertz;
  Level l1, llc;
  std::uint64_t fetches_next_line, llc_migrates;
  struct {
    std::uint64_t size, latency, line;
  } dram;
  struct {
    std::uint64_t latency, width;
  } bus;
  struct {
    std::uint64_t block, call, graph, atomic, pause, stores, misses;
  } core;
  struct {
    std::uint64_t spin, context_switch, slice;
  } os;
  struct {
    std::uint64_t ring_lines, fetch_ahead;
  } library;
  struct {
    std::uint64_t preempt, evict, seed;
  } noise;
  std::uint64_t router_latency;
  RouterSettings router;
};

[[nodiscard]] inline std::string in_quotes(std::string_view name) { return '"' + std::string(name) + '"'; }

}  // namespace memferry::vlink::sim
