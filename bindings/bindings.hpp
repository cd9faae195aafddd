// What the layers' bindings share.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "memferry/base/park.hpp"
#include "memferry/move/layout.hpp"

namespace memferry::bindings {

namespace nb = nanobind;
using namespace nb::literals;

void bind_base(nb::module_& module);
void bind_topology(nb::module_& module);
void bind_memory(nb::module_& module);
void bind_persistent(nb::module_& module);
void bind_arena(nb::module_& module);
void bind_codec(nb::module_& module);
void bind_move(nb::module_& module);
void bind_region(nb::module_& module);
void bind_dlpack(nb::module_& module);
void bind_device(nb::module_& module);
void bind_stream(nb::module_& module);
void bind_cache(nb::module_& module);
void bind_graph(nb::module_& module);
void bind_channel(nb::module_& module);
void bind_query(nb::module_& module);

/// Binds a struct of counters, which prints as a dataclass does.
template <class Stats>
void bind_stats(nb::module_& module, const char* name, const char* doc,
                const std::vector<std::pair<const char*, std::uint64_t Stats::*>>& counters) {
  nb::class_<Stats> type(module, name, doc);
  std::string shown;
  for (const auto& [counter, member] : counters) {
    type.def_ro(counter, member);
    shown += std::string(shown.empty() ? "" : ", ") + counter + "={0." + counter + "}";
  }
  type.def("__repr__", [pattern = name + ("(" + shown + ")")](nb::handle self) {
    return nb::str(pattern.c_str()).format(self);
  });
}

/// Releases the GIL for its lifetime.
class WithoutGil {
 public:
  WithoutGil() noexcept : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil();

 private:
  PyThreadState* state_;
};

/// Bytes that Python sees through the buffer protocol, and their owner.
struct Memory {
  std::span<const std::byte> bytes;
  bool writable;
  std::shared_ptr<const void> owner;
};

/// A view of any object with the buffer protocol. Its owner may be dropped on any thread.
[[nodiscard]] ArrayView view_of(nb::handle object);

/// The bytes of such an object, from its first to its last.
[[nodiscard]] inline Region region_of(nb::handle object) {
  const ArrayView view = view_of(object);
  Region region = Region::of(view.hull(), view.owner);
  region.writable = view.writable;
  return region;
}

/// An address or a driver's handle, which Python libraries pass as an int.
[[nodiscard]] inline void* pointer_at(std::uintptr_t number) noexcept {
  return reinterpret_cast<void*>(number);  // NOLINT(performance-no-int-to-ptr)
}

/// Keeps `object` alive. It may be dropped on any thread.
[[nodiscard]] std::shared_ptr<const void> hold(nb::handle object);

/// The time `timeout` seconds from now; never, for None.
[[nodiscard]] inline Deadline deadline_of(std::optional<double> timeout) {
  return timeout ? deadline_after(*timeout) : kNever;
}

/// Lets go of the objects whose owners were dropped without the GIL. Requires the GIL.
void release_dropped_objects();

/// Does that at the end of its scope.
struct ReleaseAfter {
  ~ReleaseAfter() { release_dropped_objects(); }
};

/// Arranges for that to stop when Python exits.
void watch_for_exit();

/// Calls `wait(deadline)` without the GIL until it is true, and answers Ctrl-C meanwhile.
/// Returns false if `limit` came first.
template <class Wait>
bool wait_interruptibly(Wait wait, Deadline limit = kNever) {
  const ReleaseAfter release_after;
  while (true) {
    {
      const WithoutGil unlocked;
      if (wait(std::min(limit, Clock::now() + std::chrono::milliseconds(100)))) return true;
    }
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    if (Clock::now() >= limit) return false;
  }
}

}  // namespace memferry::bindings
