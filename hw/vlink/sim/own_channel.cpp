// memferry's own Channel, unchanged, with a policy that sends its atomics, messages and prefetches through
// the modelled caches.
#include <algorithm>

#include "chip.hpp"
#include "memferry/flow/channel.hpp"

namespace memferry::vlink::sim {
namespace {

/// Where a channel and its ring lie in simulated memory.
struct Mirror {
  [[nodiscard]] Address of(const void* host) const noexcept {
    const auto at = reinterpret_cast<std::uintptr_t>(host);
    return at - channel < channel_bytes ? channel_copy + (at - channel)
                                        : ring_copy + (at - ring) % ring_bytes;
  }

  std::uintptr_t channel, ring;
  std::size_t channel_bytes, ring_bytes;
  Address channel_copy, ring_copy;
};

// That of the channel which is being called. It is null while one is set up.
thread_local const Mirror* active_mirror = nullptr;

// Other threads may call other channels during `operation`.
template <class Operation>
void mirrored(Operation operation) {
  const Mirror* mirror = active_mirror;
  if (mirror != nullptr) operation(*Thread::running(), *mirror);
  active_mirror = mirror;
}

struct ModelPolicy {
  template <class T>
  struct Atomic {
    [[nodiscard, gnu::noinline]] T load(std::memory_order /*order*/ = {}) const noexcept {
      T seen = value;
      mirrored([&](Thread& self, const Mirror& mirror) { seen = self.load_word(mirror.of(this), value); });
      return seen;
    }
    [[gnu::noinline]] void store(T next, std::memory_order /*order*/ = {}) noexcept {
      if (active_mirror == nullptr) value = next;
      mirrored([&](Thread& self, const Mirror& mirror) { self.store_word(mirror.of(this), value, next); });
    }
    T exchange(T next) noexcept { return modify(this), std::exchange(value, next); }
    T fetch_add(T more) noexcept { return modify(this), std::exchange(value, value + more); }
    T fetch_or(T bits) noexcept { return modify(this), std::exchange(value, value | bits); }
    bool compare_exchange_strong(T& expected, T next) noexcept {
      modify(this);
      if (value != expected) return expected = value, false;
      return value = next, true;
    }
    T value;
  };

  template <class T>
  static T load_own(const Atomic<T>& word) noexcept {
    return word.load();
  }

  [[gnu::noinline]] static void read(const void* at, std::size_t bytes) noexcept {
    mirrored([&](Thread& self, const Mirror& mirror) { self.load(mirror.of(at), bytes); });
  }
  [[gnu::noinline]] static void wrote(const void* at, std::size_t bytes) noexcept {
    mirrored([&](Thread& self, const Mirror& mirror) { self.store(mirror.of(at), bytes); });
  }
  [[gnu::noinline]] static void modify(const void* at) noexcept {
    mirrored([&](Thread& self, const Mirror& mirror) { self.read_modify_write(mirror.of(at)); });
  }
  [[gnu::noinline]] static void prefetch(const void* at, bool to_write) noexcept {
    mirrored([&](Thread& self, const Mirror& mirror) { self.prefetch(mirror.of(at), to_write); });
  }
  static void prefetch_to_read(const void* line) noexcept { prefetch(line, false); }
  static void prefetch_to_write(const void* line) noexcept { prefetch(line, true); }

  [[gnu::noinline]] static void stand_back(std::uint64_t messages) noexcept {
    Thread& self = *Thread::running();
    self.time += memferry::detail::ChannelPolicy::pauses_for(messages) * self.chip.parameters.core.pause;
  }

  /// Waits for a turn. The caller does all other waiting, as for every kind of queue, so nobody sleeps.
  class Spinner {
   public:
    explicit Spinner(std::uint64_t streak) noexcept : streak_(streak) {}

    [[gnu::noinline]] bool pause(Deadline /*deadline*/) noexcept {
      if (streak_ != 0) stand_back(streak_);
      if (streak_ != kContended && !is_for_turn_) return false;
      is_for_turn_ = true;
      streak_ = 0;
      mirrored([this](Thread& self, const Mirror&) { since_ = self.relax(std::min(since_, self.time)); });
      return true;
    }

   private:
    std::uint64_t streak_;
    bool is_for_turn_ = false;
    Cycle since_ = kNoCycle;
  };

  /// A deadline that lets a call stand back, and has always passed.
  static constexpr Deadline kPast{std::chrono::nanoseconds(1)};
  static Deadline now() noexcept { return kPast; }

  static void light_fence() noexcept {}
  static void heavy_fence() noexcept {}
  static bool has_heavy_fence() noexcept { return true; }
  static void park(const Atomic<std::uint32_t>& /*word*/, std::uint32_t /*expected*/, Deadline /*deadline*/) {
  }
  static void wake(const Atomic<std::uint32_t>& /*word*/, int /*count*/) noexcept {}
  static void outlast(const std::atomic<std::uint32_t>& /*calls*/) noexcept {}
  static const Place& local_place() noexcept { return memferry::detail::ChannelPolicy::local_place(); }

  static constexpr std::uint32_t kFencesAfterSleep = memferry::detail::ChannelPolicy::kFencesAfterSleep;
  static constexpr std::uint64_t kContended = memferry::detail::ChannelPolicy::kContended;
  static constexpr std::size_t kLinesAhead = memferry::detail::ChannelPolicy::kLinesAhead;
};

template <std::size_t kBytes, ChannelKind kKind>
class OwnChannel final : public SharedTransport {
 public:
  OwnChannel(Chip& chip, std::size_t capacity) : channel_(capacity, {.place = "local"}) {
    active_mirror = nullptr;
    mirror_.channel = reinterpret_cast<std::uintptr_t>(&channel_);
    mirror_.ring = reinterpret_cast<std::uintptr_t>(&*channel_.try_reserve());
    mirror_.channel_bytes = sizeof channel_;
    mirror_.ring_bytes = capacity * kBytes + 2 * kLineBytes;
    mirror_.channel_copy = chip.memory.allocate(mirror_.channel_bytes, true);
    mirror_.ring_copy = chip.memory.allocate(mirror_.ring_bytes + kLineBytes, true);
  }

 private:
  using Slot = std::array<std::byte, kBytes>;

  bool try_put(std::span<const std::byte> unit) override {
    Slot slot{};
    std::ranges::copy(unit, slot.begin());
    active_mirror = &mirror_;
    return channel_.push(slot, ModelPolicy::kPast);
  }

  bool try_take(std::span<std::byte> unit) override {
    active_mirror = &mirror_;
    const std::optional<Slot> slot = channel_.pop(ModelPolicy::kPast);
    if (slot) std::copy_n(slot->begin(), unit.size(), unit.begin());
    return slot.has_value();
  }

  memferry::Channel<Slot, kKind, ModelPolicy> channel_;
  Mirror mirror_{};
};

template <std::size_t kBytes>
std::unique_ptr<Transport> make_with_slots(Chip& chip, const QueueOptions& options) {
  const auto make = [&]<ChannelKind kKind>() -> std::unique_ptr<Transport> {
    return std::make_unique<OwnChannel<kBytes, kKind>>(chip, options.capacity);
  };
  if (options.producers == 1) {
    return options.consumers == 1 ? make.template operator()<ChannelKind::one_to_one>()
                                  : make.template operator()<ChannelKind::one_to_many>();
  }
  return options.consumers == 1 ? make.template operator()<ChannelKind::many_to_one>()
                                : make.template operator()<ChannelKind::many_to_many>();
}

}  // namespace

// A Channel's type fixes the size of its slots, and each size takes time to compile.
std::unique_ptr<Transport> make_own_channel(Chip& chip, std::size_t unit, const QueueOptions& options) {
  if (unit <= 8) return make_with_slots<8>(chip, options);
  return unit <= 48 ? make_with_slots<48>(chip, options) : make_with_slots<64>(chip, options);
}

}  // namespace memferry::vlink::sim
