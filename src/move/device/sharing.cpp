// Sharing memory and queues with the program's own code for the device.
#include "memferry/move/card.hpp"
#include "move/card/session.hpp"
#include "move/device/allocation.hpp"
#include "move/device/parts.hpp"

namespace memferry {
namespace {

using device::Allocation;

// A ticket that keeps `region` alive, and ends when `start` has called what it is given.
template <class Start>
Ticket ticket_for(const Region& region, const Start& start) {
  auto job = std::make_shared<detail::Job>(std::vector{region.owner});
  start([job](const detail::Result& result) { job->finish(result); });
  return detail::ticket_of(std::move(job));
}

}  // namespace

NativeContext native_context(const Place& place) { return device::device_at(place)->context().native(); }

NativeMemory native_memory(const Region& region) {
  const NativeContext context = device::device_of(region)->context().native();
  return {context, region.handle == nullptr ? nullptr : Allocation::of(region).memory(), region.offset};
}

Buffer pinned_buffer(const Place& device, std::uint64_t size) {
  if (is_card(device)) return card::Session::at(device).pinned_buffer(size);
  return device::device_at(device)->pinned(size);
}

Ticket queued_work(const Region& region, DeviceQueue queue) {
  const auto device = device::device_of(region);
  return ticket_for(region, [&](const detail::Done& done) { device::after_queue(*device, queue, done); });
}

Ticket queued_work(const Region& region) {
  // A card runs none of the program's code.
  if (region.place != nullptr && is_card(*region.place)) return {};
  device::refuse_if_inherited(device::device_of(region)->api());
  if (region.handle == nullptr || !Allocation::of(region).has_users()) return {};
  return ticket_for(region, [&](const detail::Done& done) { Allocation::of(region).after_users(done); });
}

void used_on(const Region& region, DeviceQueue queue) {
  (void)device::device_of(region);
  if (region.handle != nullptr) Allocation::of(region).note_user(queue);
}

void queue_after(const Region& region, DeviceQueue queue, const Ticket& ticket) {
  device::device_of(region)->context().hold_until(queue, ticket);
}

DeviceMemory device_memory(const Place& device) {
  const device::Device::Parts& parts = device::device_at(device)->parts();
  DeviceMemory use = parts.pool.use();
  const std::lock_guard lock(parts.pinned->mutex);
  use.pinned = parts.pinned->total;
  return use;
}

void trim_device(const Place& device) {
  device::Device::Parts& parts = device::device_at(device)->parts();
  parts.pool.trim();
  parts.uploads.trim();
  parts.downloads.trim();
}

}  // namespace memferry
