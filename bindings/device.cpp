// Devices. Handles of the drivers pass as ints, and a call that may reach a driver lets go of the GIL.
#include "memferry/move/device.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"

namespace memferry::bindings {
namespace {

std::uintptr_t number_of(const void* handle) { return reinterpret_cast<std::uintptr_t>(handle); }

DeviceQueue queue_at(std::uintptr_t handle) { return {pointer_at(handle)}; }

void bind_device_places(nb::module_& module) {
  const nb::call_guard<WithoutGil> unlocked;
  module.def(
      "list_devices",
      [](std::string_view kind) {
        const DeviceList list = list_devices(kind);
        std::vector<std::tuple<std::string, std::string, std::uint64_t, std::optional<unsigned>, bool>> found;
        found.reserve(list.devices.size());
        for (const DeviceInfo& info : list.devices) {
          found.emplace_back(info.place, info.model, info.capacity, info.near_node, info.is_cpu);
        }
        return std::pair(found, list.why_none);
      },
      "kind"_a, unlocked);
  module.def(
      "native_context", [](const Place& place) { return number_of(native_context(place).context); },
      "place"_a, unlocked);
  module.def(
      "device_memory",
      [](const Place& place) {
        const DeviceMemory use = device_memory(place);
        return std::tuple(use.used, use.idle, use.pinned);
      },
      "place"_a, unlocked);
  module.def("trim_device", trim_device, "place"_a, unlocked);
}

void bind_device_regions(nb::module_& module) {
  module.def(
      "native_memory",
      [](const Region& region) {
        const NativeMemory native = native_memory(region);
        return std::pair(number_of(native.memory), native.offset);
      },
      "region"_a);
  module.def(
      "pinned_region",
      [](const Place& place, std::uint64_t size) { return pinned_buffer(place, size).region(); }, "device"_a,
      "size"_a, nb::call_guard<WithoutGil>());
  module.def(
      "cuda_region",
      [](std::uintptr_t address, std::uint64_t size, nb::handle owner) {
        const auto held = hold(owner);
        const WithoutGil unlocked;
        return cuda_region(pointer_at(address), size, held);
      },
      "address"_a, "size"_a, "owner"_a);
  module.def(
      "opencl_region",
      [](std::uintptr_t memory, std::uint64_t offset, std::uint64_t size, nb::handle owner) {
        const auto held = hold(owner);
        const WithoutGil unlocked;
        return opencl_region(pointer_at(memory), {offset, size}, held);
      },
      "memory"_a, "offset"_a, "size"_a, "owner"_a);
}

void bind_device_queues(nb::module_& module) {
  const nb::call_guard<WithoutGil> unlocked;
  module.attr("ALL_STREAMS") = number_of(DeviceQueue::all().handle);
  module.def(
      "queued_work",
      [](const Region& region, std::optional<std::uintptr_t> queue) {
        return queue ? queued_work(region, queue_at(*queue)) : queued_work(region);
      },
      "region"_a, "queue"_a = nb::none(), unlocked);
  module.def(
      "used_on", [](const Region& region, std::uintptr_t queue) { used_on(region, queue_at(queue)); },
      "region"_a, "queue"_a, unlocked);
  module.def(
      "queue_after",
      [](const Region& region, std::uintptr_t queue, const Ticket& ticket) {
        queue_after(region, queue_at(queue), ticket);
      },
      "region"_a, "queue"_a, "ticket"_a, unlocked);
}

}  // namespace

void bind_device(nb::module_& module) {
  bind_device_places(module);
  bind_device_regions(module);
  bind_device_queues(module);
}

}  // namespace memferry::bindings
