#include "vlink/counted_workloads.hpp"

#include "flow/workloads.hpp"

void bench::vlink::make_counted(std::string_view name, flow::Workload& work, flow::Size size) {
  const auto* recipe = std::ranges::find(flow::kRecipes, name, &flow::Recipe::name);
  if (recipe == flow::kRecipes.end())
    throw memferry::Error::invalid("there is no workload " + std::string(name));
  recipe->make(work, size);
}
