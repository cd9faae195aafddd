#include "memferry/cache/cache.hpp"

#include "c/boundary.hpp"

using namespace memferry;
using namespace memferry::c;

struct memferry_cache : Cache {
  using Cache::Cache;
};

struct memferry_entry {
  Entry entry;
  memferry_buffer source;
  bool on_device;
};

memferry_status memferry_cache_create(const char* place, uint64_t capacity, bool copy, memferry_cache** cache,
                                      memferry_error* error) {
  return guarded(error, [&] { *cache = new memferry_cache(place, capacity, {.copy = copy}); });
}

memferry_status memferry_cache_access(memferry_cache* cache, const memferry_buffer* source,
                                      memferry_entry** entry, memferry_error* error) {
  return guarded(error, [&] {
    const Place& place = cache->place();
    *entry = new memferry_entry{cache->access(source->region), *source,
                                !place.addressable && place.kind != "packed"};
  });
}

memferry_status memferry_cache_invalidate(memferry_cache* cache, const memferry_buffer* range,
                                          memferry_error* error) {
  return guarded(error, [&] { cache->invalidate(range->region); });
}

void memferry_cache_release(memferry_cache* cache) { delete cache; }

memferry_status memferry_entry_wait(const memferry_entry* entry, double timeout, memferry_buffer** bytes,
                                    memferry_error* error) {
  return guarded(error, [&] {
    const Entry& access = entry->entry;
    const bool ended = access.prepare(deadline_after(timeout));
    if (entry->on_device) {
      if (!ended) return MEMFERRY_TIMEOUT;
      *bytes = handle_of(access.wait_for_copy());
    } else if (access.copy()) {
      const auto kept = std::make_shared<const Entry>(access);
      *bytes = handle_of(Region::of(kept->now(), kept));
    } else {
      *bytes = new memferry_buffer(entry->source);
    }
    (*bytes)->region.writable = false;
    return MEMFERRY_OK;
  });
}

void memferry_entry_release(memferry_entry* entry) { delete entry; }
