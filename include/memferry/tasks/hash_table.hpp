/// A hash table that many threads use at once, spread over the nodes.
///
///     HashTable<std::string, long> counts;
///     counts.insert_or_update(word, [](long& count) { ++count; });      // from any thread
///     counts.for_each([](const std::string& word, long& count) { ... });   // each entry, on its node
#pragma once

#include <concepts>
#include <functional>
#include <mutex>
#include <shared_mutex>
#include <string_view>

#include "memferry/tasks/detail/table_segment.hpp"

namespace memferry {

struct HashTableOptions {
  /// The nodes that hold a shard each. Empty: each that is "local" to some CPU of this process.
  std::vector<std::string> places;
  WhenFull when_full = WhenFull::fail;
};

namespace detail {

/// std::hash, but a table of strings is searched with any text, without making a string of it.
template <class Key>
struct TableHash : std::hash<Key> {};

template <class Allocator>
struct TableHash<std::basic_string<char, std::char_traits<char>, Allocator>> : std::hash<std::string_view> {
  using is_transparent = void;
};

/// std::equal_to, but strings with different allocators compare too.
struct TableEqual {
  template <class Key, class Other>
  bool operator()(const Key& key, const Other& other) const {
    if constexpr (requires { typename TableHash<Key>::is_transparent; }) {
      return std::string_view(key) == std::string_view(other);
    } else {
      return key == other;
    }
  }
};

/// Enough that threads seldom meet at a lock.
[[nodiscard]] std::size_t segments_per_shard(std::size_t shards);

/// An odd number that is new at each call, in any process.
[[nodiscard]] std::uint64_t fresh_multiplier();

/// Calls `visit(shard, segment)` for each, in tasks on the CPUs of that shard's node.
void visit_segments(std::span<const Home> shards, std::size_t segments,
                    const std::function<void(std::size_t, std::size_t)>& visit);

}  // namespace detail

/// Any thread or task may call any member, and each call on one key is atomic.
///
/// No reference to an entry leaves the table, since entries move as it grows. A callback gets one under a
/// lock that covers many keys, so it should be short, and must not use this table. If it throws, the lock
/// is released and its changes stay. If anything else throws, the table is as it was.
///
/// Keys and values may be of any type, even one that cannot move. Entries lie at their shard's node. So does
/// what they allocate there, if they take a std::pmr allocator or PlaceGuard::available().
/// With a `Hash` that has `is_transparent`, as the default for strings does, a key may be given as any type
/// that `Hash` and `Equal` take.
template <class Key, class Value, class Hash = detail::TableHash<Key>, class Equal = detail::TableEqual>
class HashTable {
 public:
  /// Throws ErrorKind::unavailable for a missing place. A full node makes insertions throw std::bad_alloc.
  explicit HashTable(const HashTableOptions& options = {}, Hash hash = {}, Equal equal = {})
      : hash_(std::move(hash)),
        equal_(std::move(equal)),
        homes_(detail::find_homes(options.places, options.when_full)) {
    const std::size_t count = detail::segments_per_shard(homes_.size());
    shards_.reserve(homes_.size());
    segments_.reserve(homes_.size() * count);
    for (const detail::Home& home : homes_) {
      for (Segment& segment : shards_.emplace_back(count, *home.arena)) {
        segment.home = &home;
        segments_.push_back(&segment);
      }
    }
  }

  HashTable(const HashTable&) = delete;
  HashTable& operator=(const HashTable&) = delete;

  /// Adds a Value made from `arguments`, unless `key` is there. Returns whether it did.
  template <class K = Key, class... Arguments>
  bool insert(K&& key, Arguments&&... arguments) {
    return change(std::forward<K>(key), [&](const Found& found, auto&& own_key) {
      if (found) return false;
      found.emplace(std::forward<decltype(own_key)>(own_key), std::forward<Arguments>(arguments)...);
      return true;
    });
  }

  /// Returns whether `key` is new.
  template <class K = Key, class V = Value>
  bool insert_or_assign(K&& key, V&& value) {
    return change(std::forward<K>(key), [&](const Found& found, auto&& own_key) {
      if (found) {
        found.segment.changing([&] { found.slot->entry().second = std::forward<V>(value); });
        return false;
      }
      found.emplace(std::forward<decltype(own_key)>(own_key), std::forward<V>(value));
      return true;
    });
  }

  /// Calls `edit(value)`, after adding a Value() if `key` is new. Returns whether it is.
  template <class K = Key, std::invocable<Value&> Edit>
  bool insert_or_update(K&& key, Edit&& edit) {
    return change(std::forward<K>(key), [&](const Found& found, auto&& own_key) {
      const bool is_new = !found;
      Slot& slot = is_new ? found.emplace(std::forward<decltype(own_key)>(own_key)) : *found.slot;
      found.segment.changing([&] { edit(slot.entry().second); });
      return is_new;
    });
  }

  /// Calls `edit(value)` if `key` is there, and returns whether it is.
  template <class K = Key, std::invocable<Value&> Edit>
  bool update(const K& key, Edit&& edit) {
    return change(key, [&](const Found& found, const auto& /*key*/) {
      if (found) found.segment.changing([&] { edit(found.slot->entry().second); });
      return static_cast<bool>(found);
    });
  }

  /// Returns whether `key` was there.
  template <class K = Key>
  bool erase(const K& key) {
    return change(key, [&](const Found& found, const auto& /*key*/) {
      if (!found) return false;
      found.segment.erase(*found.slot);
      return true;
    });
  }

  /// Calls `look(value)` if `key` is there, and returns whether it is. Other readers may look at once.
  template <class K = Key, std::invocable<const Value&> Look>
  bool visit(const K& key, Look&& look) const {
    return locate<std::shared_lock>(key, [&](const Found& found, const auto& /*key*/) {
      if (found) look(std::as_const(found.slot->entry().second));
      return static_cast<bool>(found);
    });
  }

  /// A copy of the value.
  template <class K = Key>
  [[nodiscard]] std::optional<Value> find(const K& key) const {
    std::optional<Value> copy;
    visit(key, [&](const Value& value) { copy.emplace(value); });
    return copy;
  }

  template <class K = Key>
  [[nodiscard]] bool contains(const K& key) const {
    return visit(key, [](const Value&) {});
  }

  /// Calls `each(key, value)` for every entry, from many tasks at once, each on the CPUs of the entry's
  /// node. An entry that is added or erased meanwhile may be missed; any other is seen exactly once.
  /// Returns when all calls have ended, and rethrows one of their exceptions.
  template <std::invocable<const Key&, Value&> Each>
  void for_each(const Each& each) {
    each_entry<std::lock_guard>([&](const Segment& segment, Entry& entry) {
      segment.changing([&] { each(std::as_const(entry.first), entry.second); });
    });
  }

  /// The same for reading, beside other readers.
  template <class Each>  // A constraint would compile a generic `each` that writes with a const Value.
  void for_each(const Each& each) const {
    each_entry<std::shared_lock>(
        [&](const Segment&, const Entry& entry) { each(entry.first, entry.second); });
  }

  /// Exact while nothing is being added or erased. It asks every part of the table, so it is not free.
  [[nodiscard]] std::size_t size() const noexcept {
    std::size_t total = 0;
    for (const Segment* segment : segments_) total += segment->size();
    return total;
  }

  /// Grows now to what about `count` entries need.
  void reserve(std::size_t count) {
    const std::size_t share = count / segments_.size();
    for (Segment* segment : segments_) {
      const std::lock_guard lock(segment->lock);
      segment->reserve(share + share / 16);
    }
  }

  /// Erases all entries and frees their memory, one part after another.
  void clear() {
    for (Segment* segment : segments_) {
      const std::lock_guard lock(segment->lock);
      segment->clear();
    }
  }

  /// The node where `key` lies or would lie, for sending a task there.
  template <class K = Key>
  [[nodiscard]] const Place& place_of(const K& key) const {
    return *segment_for(mixed_hash(as_key(key))).home->place;
  }

 private:
  using Segment = detail::TableSegment<Key, Value>;
  using Slot = typename Segment::Slot;
  using Entry = typename Segment::Entry;

  struct Found {
    Segment& segment;
    Slot* slot;
    std::uint32_t tag;

    explicit operator bool() const noexcept { return slot != nullptr && slot->tag != 0; }

    template <class... Arguments>
    Slot& emplace(Arguments&&... arguments) const {
      return segment.emplace(slot, tag, std::forward<Arguments>(arguments)...);
    }
  };

  /// `key` itself if it can be hashed as it is, or else a Key made of it.
  template <class K>
  static decltype(auto) as_key(K&& key) {
    if constexpr (std::same_as<std::remove_cvref_t<K>, Key> || requires { typename Hash::is_transparent; }) {
      return std::forward<K>(key);
    } else {
      static_assert(std::convertible_to<K, Key>, "this is not the table's type of key");
      return static_cast<Key>(std::forward<K>(key));
    }
  }

  /// std::hash leaves integers as they are, but both halves are needed: one for the segment, one for the
  /// slot.
  template <class K>
  [[nodiscard]] std::uint64_t mixed_hash(const K& key) const {
    constexpr std::uint64_t kOdd = 0x9e3779b97f4a7c15;
    const auto product = static_cast<__uint128_t>(hash_(key)) * kOdd;
    const std::uint64_t folded =
        (static_cast<std::uint64_t>(product >> 64) ^ static_cast<std::uint64_t>(product)) * kOdd;
    return folded ^ (folded >> 32);
  }

  [[nodiscard]] Segment& segment_for(std::uint64_t hash) const noexcept {
    return *segments_[(hash >> 32) * segments_.size() >> 32];
  }

  template <template <class> class Lock, class K, class Action>
  bool locate(K&& given, const Action& action) const {
    decltype(auto) key = as_key(std::forward<K>(given));
    const std::uint64_t hash = mixed_hash(key);
    const std::uint32_t tag = static_cast<std::uint32_t>(hash * slot_order_ >> 32) | Segment::kFull;
    Segment& segment = segment_for(hash);
    segment.prefetch(tag);
    const Lock<detail::SharedLock> lock(segment.lock);
    Slot* slot = segment.probe(tag, [&](const Key& held) { return equal_(held, key); });
    return action(Found{segment, slot, tag}, std::forward<decltype(key)>(key));
  }

  template <class K, class Action>
  bool change(K&& key, const Action& action) {
    return locate<std::lock_guard>(std::forward<K>(key), action);
  }

  template <template <class> class Lock, class Visit>
  void each_entry(const Visit& visit) const {
    detail::visit_segments(homes_, shards_.front().size(), [&](std::size_t shard, std::size_t number) {
      const Segment& segment = shards_[shard][number];
      const Lock<detail::SharedLock> lock(segment.lock);
      segment.for_each_slot([&](Slot& slot) { visit(segment, slot.entry()); });
    });
  }

  [[no_unique_address]] Hash hash_;
  [[no_unique_address]] Equal equal_;

  /// With one order for all tables, keys that come from another's for_each would fill one end of each
  /// array first, in quadratic time.
  const std::uint64_t slot_order_ = detail::fresh_multiplier();

  std::vector<detail::Home> homes_;
  std::vector<std::vector<Segment, ArenaAllocator<Segment>>> shards_;
  std::vector<Segment*> segments_;  // Those of all shards.
};

}  // namespace memferry
