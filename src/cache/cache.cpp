#include "memferry/cache/cache.hpp"

#include <set>
#include <utility>

#include "cache/shard.hpp"
#include "memferry/topology/machine.hpp"
#include "move/packed/store.hpp"

namespace memferry {
namespace detail {
namespace {

// The place that `name` means to each CPU, or one place if they all agree.
std::vector<const Place*> places_by_cpu(std::string_view name) {
  const Machine& machine = Machine::current();
  const Place& here = find_place(name);
  const auto is_here = [&](const Place& place) { return &place == &here; };
  if (std::ranges::none_of(machine.places(), is_here)) return {&here};
  std::vector<const Place*> places;
  for (unsigned cpu = 0; cpu <= machine.cpus().back(); ++cpu) places.push_back(&machine.find(name, cpu));
  if (std::ranges::count(places, &here) == std::ssize(places)) return {&here};
  return places;
}

void require_capacity(const std::vector<const Place*>& by_cpu, std::uint64_t capacity) {
  if (capacity == 0) throw Error::invalid("a cache's capacity must be more than 0 bytes");
  std::uint64_t most = 0;
  std::string names;
  for (const Place* place : std::set(by_cpu.begin(), by_cpu.end())) {
    most += place->capacity;
    names += (names.empty() ? "" : " and ") + place->name;
  }
  if (by_cpu.front()->node) most = std::min(most, Machine::current().memory());
  if (capacity <= most) return;
  throw Error(ErrorKind::out_of_memory, "a cache of " + format_size(capacity) +
                                            " does not fit: this process may use " + format_size(most) +
                                            " of " + names + ", with any cgroup limit");
}

const Error& stood_back(bool by_trial) {
  static const auto* const fast_enough =
      new Error(ErrorKind::cancelled, "the source is as fast as a copy would be; see explain()");
  static const auto* const competes = new Error(
      ErrorKind::cancelled, "copying was slowing the program, or is being tried without; see explain()");
  return by_trial ? *competes : *fast_enough;
}

}  // namespace

class CacheCore {
 public:
  CacheCore(std::string_view place, std::uint64_t capacity, CacheOptions options)
      : places_(places_by_cpu(place)), capacity_(capacity), options_(std::move(options)) {
    require_capacity(places_, capacity);
  }

  CacheCore(const CacheCore&) = delete;

  ~CacheCore() {
    for (Link* link = newest_; link != nullptr && link->forks == detail::fork_count();) {
      const std::unique_ptr<Link> closed(std::exchange(link, link->next));
      closed->shard->close();
    }
  }

  [[nodiscard]] std::uint64_t capacity() const noexcept { return capacity_; }

  [[nodiscard]] const Place& place() const noexcept { return *places_[current_cpu() % places_.size()]; }

  // For each CPU in turn, up to a power of two. With a placement policy or packed blocks, none.
  [[nodiscard]] std::vector<const Guesses*> guesses_by_cpu() {
    std::vector<const Guesses*> guesses(
        options_.placement || is_packed(place()) ? 0 : std::bit_ceil(places_.size()));
    for (std::size_t cpu = 0; cpu < guesses.size(); ++cpu)
      guesses[cpu] = &link_at(*places_[cpu % places_.size()]).shard->guesses();
    return guesses;
  }

  // Without `may_copy`, nothing if no block holds it.
  [[nodiscard]] std::optional<Entry> look_up(const Region& asked, bool may_copy) {
    std::optional<Entry> entry = find_or_add(asked, may_copy);
    if (entry && entry->block_ && is_packed(entry->block_->contents().shard->place())) {
      Origin origin = entry->origin_ ? *entry->origin_
                                     : Origin{.visible = asked.address(),
                                              .place = entry->block_->contents().source_place};
      origin.unpacked = std::make_shared<Unpacked>();
      entry->origin_ = std::make_shared<const Origin>(std::move(origin));
    }
    return entry;
  }

  [[nodiscard]] std::optional<Entry> find_or_add(const Region& asked, bool may_copy) {
    if (asked.place == nullptr) throw Error::invalid("a region has no place");
    if (asked.size == 0) return Entry();
    Shard* shard = shard_for(asked);
    if (shard == nullptr && !may_copy) return std::nullopt;
    while (true) {
      if (shard != nullptr) {
        if (auto entry = find_by_address(*shard, asked)) return entry;
      }
      const std::uint64_t invalidations = invalidations_;
      const Source source(asked);
      if (shard == nullptr)
        return without_block(source, source.place(),
                             {ErrorKind::cancelled, "the placement policy named no place"});
      std::optional<Entry> entry = find_by_handle(*shard, source);
      if (!entry && !may_copy) return std::nullopt;
      if (!entry) entry = miss(*shard, source);
      // A store and its invalidation may have come after the pages were found clean, and before the block.
      if (entry && (!source.may_leave_file || invalidations == invalidations_)) return entry;
    }
  }

  void invalidate(const std::vector<Key>& keys) {
    ++invalidations_;
    for_each_shard([&](Shard& shard) { shard.invalidate(keys); });
  }

  [[nodiscard]] std::string explain(const Region& asked) {
    if (asked.size == 0) return "nothing to copy: it has no bytes";
    Shard* shard = shard_for(asked);
    if (shard == nullptr) return "read in place: the placement policy names no place";
    const Source source(asked);
    if (shard->has(source.key())) {
      return "hit: a block at " + shard->place().name + " holds it" +
             (source.in_file ? ", unless its file has changed" : "");
    }
    std::string text = shard->explain(source.place());
    if (text.starts_with("read")) return text;
    if (const std::uint64_t charge = charge_of(*shard, source, source.lay_out(shard->place()));
        charge > capacity_) {
      return std::string("read in place: ") + too_large(charge).what();
    }
    if (options_.copier) return text + "; by the cache's copier";
    const Plan plan = is_packed(*asked.place)
                          ? shard->mover().plan(shard->place(), asked)
                          : shard->mover().plan(shard->place(), source.place(), asked.size);
    return text + "; by " + (plan.engines.empty() ? "no engine" : plan.engines.front()) + ", " + plan.why;
  }

  template <class Action>
  void for_each_shard(Action action) {
    for (Link* link = newest_; link != nullptr && link->forks == detail::fork_count(); link = link->next)
      action(*link->shard);
  }

 private:
  // A list that only grows needs no lock. A forked child starts afresh, in front of its parent's shards.
  struct Link {
    std::shared_ptr<Shard> shard;
    Link* next;
    std::uint32_t forks = detail::fork_count();
  };

  Link& link_at(const Place& place) {
    for (Link* newest = newest_;;) {
      std::shared_ptr<Commons> commons;
      for (Link* link = newest; link != nullptr && link->forks == detail::fork_count(); link = link->next) {
        if (&link->shard->place() == &place) return *link;
        if (link->next == nullptr || link->next->forks != link->forks) commons = link->shard->commons();
      }
      if (!commons) commons = std::make_shared<Commons>(options_, capacity_);
      auto link = std::make_unique<Link>(Link{std::make_shared<Shard>(place, commons), newest});
      if (newest_.compare_exchange_strong(newest, link.get())) return *link.release();
    }
  }

  Shard* shard_for(const Region& asked) {
    const Place* wanted = options_.placement ? options_.placement(asked) : &place();
    return wanted == nullptr ? nullptr : link_at(*wanted).shard.get();
  }

  static std::optional<Entry> find_by_address(Shard& shard, const Region& asked) {
    if (!asked.place->addressable) return std::nullopt;
    const Key key = Key::of(asked);
    Pin block = shard.guesses().find(key.begin, asked.size, asked.owner != nullptr, current_cpu());
    if (!block) block = shard.find(key);
    if (!block) return std::nullopt;
    const std::uint64_t offset = key.begin - block.address();
    // Memory that had no owner then and has one now was freed in between.
    if (block->contents().owner || !asked.owner) return Entry(std::move(block), offset, asked.size);
    shard.discard(*block);
    return std::nullopt;
  }

  // By file, through any mapping or descriptor; or by a device's handle.
  static std::optional<Entry> find_by_handle(Shard& shard, const Source& source) {
    const Key key = source.key();
    Pin block = key.space == Key::kAddresses ? Pin() : shard.find(key);
    if (!block) return std::nullopt;
    const Block::Contents& contents = block->contents();
    if (source.in_file && source.file()->version() != contents.version) {
      shard.discard(*block);
      return std::nullopt;
    }
    auto origin = origin_of(source, *contents.source_place);
    return Entry(std::move(block), key.begin - contents.key.begin, source.region.size, std::move(origin));
  }

  // Nothing if another thread has added the block meanwhile.
  std::optional<Entry> miss(Shard& shard, const Source& source) {
    const Place& from = source.place();
    const Shard::Decision decision = shard.decide(from, source.key());
    if (!decision.threads) return without_block(source, from, stood_back(decision.by_trial));
    const Source::Layout layout = source.lay_out(shard.place());
    Block::Contents contents{.shard = shard.shared_from_this(),
                             .key = source.key(),
                             .source_place = &from,
                             .owner = source.in_file ? nullptr : source.region.owner,
                             .memory = layout.read_at + layout.read.size,
                             .charge = charge_of(shard, source, layout),
                             .lead = layout.lead,
                             .read_at = layout.read_at,
                             .hints = {.threads = *decision.threads, .background = true}};
    if (contents.charge > capacity_) {
      shard.count_no_room();
      return without_block(source, from, too_large(contents.charge));
    }
    if (File* file = source.file()) {
      contents.version = settled_version(*file);
      if (!contents.version) {
        return without_block(source, from, {ErrorKind::io, file->name() + " is still being changed"});
      }
    }

    Pin block;
    const Shard::Admission admission = admit(shard, contents, layout.read, block);
    if (admission == Shard::Admission::already_there) return std::nullopt;
    if (admission == Shard::Admission::no_room) {
      shard.count_no_room();
      return without_block(source, from,
                           {ErrorKind::out_of_memory,
                            "entries in use leave the cache no room for " + format_size(contents.charge)});
    }
    block->start();
    auto origin = contents.key.space == Key::kAddresses ? nullptr : origin_of(source, from);
    return Entry(std::move(block), 0, source.region.size, std::move(origin));
  }

  // The capacity is shared, so a full cache takes room from the shard that has most.
  Shard::Admission admit(Shard& shard, const Block::Contents& contents, const Region& read, Pin& block) {
    Shard* fullest = &shard;
    for_each_shard([&](Shard& other) {
      if (other.held() > fullest->held() + contents.charge) fullest = &other;
    });
    if (fullest != &shard && shard.commons()->taken + contents.charge > capacity_)
      fullest->shed(contents.charge);
    Shard::Admission admission = shard.add(contents, read, block);
    for_each_shard([&](Shard& other) {
      if (&other == &shard || admission != Shard::Admission::no_room) return;
      other.shed(contents.charge);
      admission = shard.add(contents, read, block);
    });
    return admission;
  }

  [[nodiscard]] std::uint64_t charge_of(const Shard& shard, const Source& source,
                                        const Source::Layout& layout) const {
    const std::uint64_t memory = layout.read_at + layout.read.size;
    if (shard.packs()) {
      // Only a start, which is corrected as the bytes are written. A sample of cold bytes would wait for a
      // disk.
      return source.place().addressable ? packed::Store::estimate({source.visible, source.region.size})
                                        : packed::Store::overhead(memory);
    }
    return options_.allocator ? memory : Buffer::footprint(memory);
  }

  [[nodiscard]] Error too_large(std::uint64_t bytes) const {
    return {ErrorKind::out_of_memory,
            "it needs " + std::to_string(bytes) + " bytes, and the cache holds " + std::to_string(capacity_)};
  }

  static std::shared_ptr<const Origin> origin_of(const Source& source, const Place& place,
                                                 std::optional<Error> why = {}) {
    const auto& in_file = source.in_file;
    return std::make_shared<const Origin>(
        Origin{source.region.owner, source.visible, in_file ? source.file()->shared_from_this() : nullptr,
               in_file ? in_file->offset + in_file->size : 0, &place, std::move(why)});
  }

  static Entry without_block(const Source& source, const Place& place, const Error& why) {
    return {Pin(), 0, source.region.size, origin_of(source, place, why)};
  }

  const std::vector<const Place*> places_;
  const std::uint64_t capacity_;
  const CacheOptions options_;
  std::atomic<Link*> newest_{nullptr};
  std::atomic<std::uint64_t> invalidations_{0};
};

}  // namespace detail

using detail::CacheCore;

Cache::Cache(std::string_view place, std::uint64_t capacity, CacheOptions options)
    : core_(std::make_unique<CacheCore>(place, capacity, std::move(options))),
      guesses_(core_->guesses_by_cpu()) {}

Cache::~Cache() = default;

Entry Cache::access_slowly(const Region& source) { return core_->look_up(source, true).value_or(Entry()); }

Entry Cache::access_slowly(std::span<const std::byte> source) { return access_slowly(Region::of(source)); }

std::optional<Entry> Cache::peek(const Region& source) { return core_->look_up(source, false); }

void Cache::invalidate(const Region& range) {
  if (range.place == nullptr) throw Error::invalid("a region has no place");
  if (range.size == 0) return;
  core_->invalidate(detail::keys_overlapping(range));
}

void Cache::flush() { core_->for_each_shard(std::mem_fn(&detail::Shard::flush)); }

void Cache::clear() { core_->invalidate({}); }

std::string Cache::explain(const Region& source) const { return core_->explain(source); }
const Place& Cache::place() const { return core_->place(); }
std::uint64_t Cache::capacity() const noexcept { return core_->capacity(); }

CacheStats Cache::stats() const {
  CacheStats stats;
  core_->for_each_shard([&](detail::Shard& shard) { shard.add_to(stats); });
  return stats;
}

}  // namespace memferry
