// The flow bench's workloads, compiled so that the model counts their kernels' basic blocks.
#pragma once

#include <string_view>

#include "flow/workload.hpp"

namespace bench::vlink {

/// Throws for an unknown name.
void make_counted(std::string_view name, flow::Workload& work, flow::Size size);

}  // namespace bench::vlink
