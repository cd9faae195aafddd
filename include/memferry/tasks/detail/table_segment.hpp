/// The part of a HashTable that one lock guards: open addressing with linear probing, in one array.
#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <memory>
#include <tuple>
#include <utility>

#include "memferry/base/size.hpp"
#include "memferry/tasks/detail/homes.hpp"
#include "memferry/tasks/detail/shared_lock.hpp"

namespace memferry::detail {

/// Invariants:
///  - A slot's tag is 0 if it is empty, and otherwise 31 bits of its key's hash with kFull. So growing and
///    erasing call no hash function, and compare no keys.
///  - No empty slot lies between an entry and the slot that its tag names.
///  - At least a quarter of the slots are empty.
template <class Key, class Value>
class alignas(64) TableSegment {
 public:
  using Entry = std::pair<Key, Value>;
  static constexpr std::uint32_t kFull = 1U << 31;

  /// Entries that are large, or could throw as they move, stay in blocks of their own.
  static constexpr bool kBoxed = sizeof(Entry) > 128 || !std::is_nothrow_move_constructible_v<Entry>;
  using Stored = std::conditional_t<kBoxed, Entry*, Entry>;

  struct Slot {
    Slot() noexcept {}  // NOLINT(modernize-use-equals-default): the union would delete it.
    ~Slot() {}          // NOLINT(modernize-use-equals-default)

    Entry& entry() noexcept {
      if constexpr (kBoxed) {
        return *stored;
      } else {
        return stored;
      }
    }

    std::uint32_t tag = 0;
    union {
      Stored stored;
    };
  };

  TableSegment() = default;
  TableSegment(const TableSegment&) = delete;
  ~TableSegment() { clear(); }

  /// Starts to load the slot for `tag`. It needs no lock, so that the two cache misses overlap.
  void prefetch(std::uint32_t tag) const noexcept {
    // During growth the address may be nonsense, which a prefetch ignores.
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(slots()) +
                                                     (tag & mask()) * sizeof(Slot)));
  }

  /// The slot whose key `matches`, or else the empty one where it belongs. Null if there are no slots.
  template <class Matches>
  [[nodiscard]] Slot* probe(std::uint32_t tag, const Matches& matches) const {
    Slot* const slots = this->slots();
    const std::uint32_t mask = this->mask();
    if (slots == nullptr) return nullptr;
    for (std::uint32_t at = tag & mask;; at = (at + 1) & mask) {
      Slot& slot = slots[at];
      if (slot.tag == tag ? matches(std::as_const(slot.entry().first)) : slot.tag == 0) return &slot;
    }
  }

  /// Requires that probe() gave `vacant`. If it throws, the entries are as they were.
  template <class K, class... Arguments>
  Slot& emplace(Slot* vacant, std::uint32_t tag, K&& key, Arguments&&... arguments) {
    if (size() >= capacity() / 4 * 3) {
      // A small array grows fourfold: that costs little memory, and saves half the moves.
      reserve(capacity() * sizeof(Slot) < 16 * KiB ? 3 * size() + 1 : size() + 1);
      vacant = first_empty(slots(), mask(), tag);
    }
    const auto build = [&] {
      auto keys = std::forward_as_tuple(std::forward<K>(key));
      auto values = std::forward_as_tuple(std::forward<Arguments>(arguments)...);
      if constexpr (kBoxed) {
        vacant->stored = home->allocator().template new_object<Entry>(std::piecewise_construct,
                                                                      std::move(keys), std::move(values));
      } else {
        home->allocator().construct(&vacant->stored, std::piecewise_construct, std::move(keys),
                                    std::move(values));
      }
    };
    changing(build);
    vacant->tag = tag;
    size_.store(size() + 1, std::memory_order_relaxed);
    return *vacant;
  }

  /// Runs `work`, which may allocate for an entry.
  template <class Work>
  void changing(const Work& work) const {
    std::is_trivially_destructible_v<Entry> ? work() : home->within(work);
  }

  void erase(Slot& slot) noexcept {
    Slot* const slots = this->slots();
    const std::uint32_t mask = this->mask();
    destroy(slot);
    size_.store(size() - 1, std::memory_order_relaxed);
    auto hole = static_cast<std::uint32_t>(&slot - slots);
    for (std::uint32_t at = (hole + 1) & mask; slots[at].tag != 0; at = (at + 1) & mask) {
      const bool probes_through_hole = ((at - slots[at].tag) & mask) >= ((at - hole) & mask);
      if (probes_through_hole) relocate(slots[at], slots[std::exchange(hole, at)]);
    }
  }

  /// Makes room for `count` entries in all.
  void reserve(std::size_t count) {
    if (count <= capacity() / 4 * 3) return;
    if (count > kFull / 4 * 3) throw std::bad_array_new_length();
    const std::size_t wanted = std::bit_ceil(std::max<std::size_t>(8, (count + 2) / 3 * 4));
    Slot* const fresh = ArenaAllocator<Slot>(*home->arena).allocate(wanted);
    std::uninitialized_default_construct_n(fresh, wanted);
    const auto fresh_mask = static_cast<std::uint32_t>(wanted - 1);
    for_each_slot([&](Slot& slot) { relocate(slot, *first_empty(fresh, fresh_mask, slot.tag)); });
    replace_slots(fresh, fresh_mask);
  }

  void clear() noexcept {
    if constexpr (kBoxed || !std::is_trivially_destructible_v<Entry>) {
      for_each_slot([&](Slot& slot) { destroy(slot); });
    }
    replace_slots(nullptr, 0);
    size_.store(0, std::memory_order_relaxed);
  }

  template <class Visit>
  void for_each_slot(const Visit& visit) const {
    for (Slot& slot : std::span(slots(), capacity())) {
      if (slot.tag != 0) visit(slot);
    }
  }

  /// It needs no lock.
  [[nodiscard]] std::uint32_t size() const noexcept { return size_.load(std::memory_order_relaxed); }

 private:
  [[nodiscard]] Slot* slots() const noexcept { return slots_.load(std::memory_order_relaxed); }
  [[nodiscard]] std::uint32_t mask() const noexcept { return mask_.load(std::memory_order_relaxed); }
  [[nodiscard]] std::size_t capacity() const noexcept { return mask() == 0 ? 0 : std::size_t{mask()} + 1; }

  static Slot* first_empty(Slot* slots, std::uint32_t mask, std::uint32_t tag) noexcept {
    while (slots[tag & mask].tag != 0) ++tag;
    return &slots[tag & mask];
  }

  static void relocate(Slot& from, Slot& to) noexcept {
    std::construct_at(&to.stored, std::move(from.stored));
    std::destroy_at(&from.stored);
    to.tag = std::exchange(from.tag, 0);
  }

  void destroy(Slot& slot) noexcept {
    if constexpr (kBoxed) {
      home->allocator().delete_object(slot.stored);
    } else {
      std::destroy_at(&slot.stored);
    }
    slot.tag = 0;
  }

  void replace_slots(Slot* fresh, std::uint32_t fresh_mask) noexcept {
    if (slots() != nullptr) ArenaAllocator<Slot>(*home->arena).deallocate(slots(), capacity());
    slots_.store(fresh, std::memory_order_relaxed);
    mask_.store(fresh_mask, std::memory_order_relaxed);
  }

  std::atomic<Slot*> slots_{nullptr};
  std::atomic<std::uint32_t> mask_{0};

 public:
  const Home* home = nullptr;

  /// Every operation writes this cache line and only reads the one above, which all CPUs can then keep.
  alignas(64) mutable SharedLock lock;

 private:
  std::atomic<std::uint32_t> size_{0};
};

}  // namespace memferry::detail
