// The fourteen workloads of Qinzhe Wu's dissertation, "Architectural Support for Message Queue Task
// Parallelism" (2023), written from its Table 3.3. The sizes and the work for each message are our own.
#pragma once

#include <string_view>

#include "flow/analytics.hpp"
#include "flow/cycles.hpp"
#include "flow/streams.hpp"

namespace bench::flow {

struct Recipe {
  std::string_view name;
  void (*make)(Workload& work, Size size);
};

inline constexpr std::array<Recipe, 14> kRecipes{{{"ping-pong", ping_pong},
                                                  {"halo", halo},
                                                  {"sweep", sweep},
                                                  {"bitonic", bitonic},
                                                  {"incast", incast},
                                                  {"outcast", outcast},
                                                  {"pipeline", pipeline},
                                                  {"firewall", firewall},
                                                  {"FIR", fir},
                                                  {"chasing", chasing},
                                                  {"search", search},
                                                  {"tc", tc},
                                                  {"dc", dc},
                                                  {"bc", bc}}};

}  // namespace bench::flow
