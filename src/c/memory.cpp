#include <sys/mman.h>

#include "c/boundary.hpp"
#include "memferry/base/error.hpp"
#include "memferry/memory/buffer.hpp"
#include "memferry/memory/file.hpp"
#include "memferry/memory/where.hpp"
#include "memferry/topology/machine.hpp"

using namespace memferry;
using namespace memferry::c;

namespace {

const memferry_place* handle_of_place(const Place& place) {
  return reinterpret_cast<const memferry_place*>(&place);
}

const Place& place_behind(const memferry_place* place) { return *reinterpret_cast<const Place*>(place); }

Region map_whole(const File& file, bool writable) {
  const std::size_t size = file.size();
  Region region{.place = &host_place(), .size = size, .writable = writable};
  if (size == 0) return region;
  region.handle =
      mmap(nullptr, size, PROT_READ | (writable ? PROT_WRITE : 0), MAP_SHARED, file.descriptor(), 0);
  if (region.handle == MAP_FAILED) throw Error::system(errno, "cannot map " + file.name());
  region.owner = std::shared_ptr<void>(region.handle, [size](void* start) { munmap(start, size); });
  return region;
}

}  // namespace

memferry_status memferry_place_at(size_t index, const memferry_place** place, memferry_error* error) {
  return guarded(error, [&] {
    const std::span<const Place> places = Machine::current().places();
    if (index >= places.size()) return MEMFERRY_END;
    *place = handle_of_place(places[index]);
    return MEMFERRY_OK;
  });
}

memferry_status memferry_place_find(const char* name, const memferry_place** place, memferry_error* error) {
  return guarded(error, [&] { *place = handle_of_place(find_place(name)); });
}

const char* memferry_place_name(const memferry_place* place) { return place_behind(place).name.c_str(); }
const char* memferry_place_kind(const memferry_place* place) { return place_behind(place).kind.c_str(); }
uint64_t memferry_place_capacity(const memferry_place* place) { return place_behind(place).capacity; }

memferry_status memferry_buffer_create(const char* place, uint64_t size, memferry_buffer** buffer,
                                       memferry_error* error) {
  return guarded(error, [&] {
    const Buffer made(place, size);
    *buffer = new memferry_buffer{made.region(), made.data()};
  });
}

memferry_status memferry_buffer_open(const char* path, bool writable, memferry_buffer** buffer,
                                     memferry_error* error) {
  return guarded(error, [&] {
    const auto file = File::open(path, writable ? File::Access::read_write : File::Access::read);
    *buffer = handle_of(map_whole(*file, writable));
  });
}

memferry_status memferry_buffer_wrap(void* data, uint64_t size, bool writable, void (*release)(void*),
                                     void* context, memferry_buffer** buffer, memferry_error* error) {
  return guarded(error, [&] {
    Region region{.place = &host_place(), .handle = data, .size = size, .writable = writable};
    // An owner counts only if it is not null, and `context` may be.
    if (release != nullptr)
      region.owner = std::shared_ptr<const Place>(region.place, [=](const Place*) { release(context); });
    *buffer = handle_of(std::move(region));
  });
}

memferry_status memferry_buffer_slice(const memferry_buffer* whole, uint64_t offset, uint64_t size,
                                      memferry_buffer** part, memferry_error* error) {
  return guarded(error, [&] {
    Region region = whole->region.slice(offset, size);
    *part = new memferry_buffer{std::move(region), whole->data == nullptr ? nullptr : whole->data + offset};
  });
}

void* memferry_buffer_data(const memferry_buffer* buffer) { return buffer->data; }
uint64_t memferry_buffer_size(const memferry_buffer* buffer) { return buffer->region.size; }
bool memferry_buffer_is_writable(const memferry_buffer* buffer) { return buffer->region.writable; }

memferry_status memferry_buffer_place(const memferry_buffer* buffer, const memferry_place** place,
                                      memferry_error* error) {
  return guarded(error, [&] { *place = handle_of_place(place_of(buffer->region)); });
}

void memferry_buffer_release(memferry_buffer* buffer) { delete buffer; }
