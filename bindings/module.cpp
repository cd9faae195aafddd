#include "bindings.hpp"

// NOLINTNEXTLINE(performance-unnecessary-value-param): nanobind's macro.
NB_MODULE(_core, module) {
  using namespace memferry::bindings;
  // A daemon thread may hold objects at exit, which is no leak.
  nb::set_leak_warnings(false);
  watch_for_exit();
  bind_base(module);
  bind_topology(module);
  bind_memory(module);
  bind_persistent(module);
  bind_arena(module);
  bind_codec(module);
  bind_move(module);
  bind_region(module);
  bind_dlpack(module);
  bind_device(module);
  bind_stream(module);
  bind_cache(module);
  bind_graph(module);
  bind_channel(module);
  bind_query(module);
}
