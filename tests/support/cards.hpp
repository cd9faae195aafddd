// What must hold for every card: simulated in this process, and behind the kernel's driver in the guest.
#pragma once

#include "memferry/move/card.hpp"
#include "move/card/session.hpp"
#include "support/stores.hpp"

namespace memferry::testing {

inline Region card_holding(const Place& card, const Bytes& bytes) {
  Region region = Buffer(card, bytes.size()).region();
  copy(region, Region::of(std::span(bytes))).wait();
  return region;
}

inline Bytes bytes_on_card(const Region& region) {
  Bytes bytes(region.size);
  copy(Region::of(std::span(bytes)), region).wait();
  return bytes;
}

inline CreateOptions copied_from(Bytes bytes, std::string note = "") {
  return {[bytes = std::move(bytes)](const Buffer& buffer) {
            copy(buffer.region(), Region::of(std::span(bytes))).wait();
          },
          std::move(note)};
}

inline std::uint64_t free_on(const Place& card) { return card::Session::at(card).info().free_bytes; }

/// Runs `check` in a process of its own, which has its own session, and fails if it does.
inline void in_new_process(const std::function<void()>& check) {
  std::fflush(stdout);
  EXPECT_TRUE(holds_in_child([&] {
    EXPECT_NO_THROW(check());
    std::fflush(stdout);
    return !::testing::Test::HasFailure();
  }));
}

/// The card has no names before and after.
inline void expect_names_on_card(const Place& card) {
  const PersistentStore store(card.name);
  const std::uint64_t free = free_on(card);
  const Bytes first = random_bytes(10'001, 1);
  (void)store.create("a", first.size(), copied_from(first, "a note"));
  EXPECT_TRUE(fails(ErrorKind::io, "already has 'a'", [&] { (void)store.create("a", 1); }));
  EXPECT_TRUE(fails(ErrorKind::io, "no buffer named 'b'", [&] { (void)store.open("b"); }));
  EXPECT_TRUE(fails(ErrorKind::io, "no buffer named 'b'", [&] { share_on_card(card, "b", 0644); }));
  EXPECT_TRUE(fails(ErrorKind::invalid_argument, "0640", [&] { share_on_card(card, "a", 0755); }));
  {
    const NamedBuffer removed = store.open("a");
    EXPECT_EQ(removed.note(), "a note");
    EXPECT_EQ(store.open("a").region().offset, removed.region().offset);
    store.remove("a");
    EXPECT_EQ(store.create("a", 0).size(), 0U);
    EXPECT_TRUE(same_bytes(bytes_on_card(removed.region()), first));
  }
  const auto refuse = [](const Buffer& fresh) {
    EXPECT_TRUE(same_bytes(bytes_on_card(fresh.region()), Bytes(fresh.size())));
    throw Error::invalid("no data");
  };
  EXPECT_TRUE(
      fails(ErrorKind::invalid_argument, "no data", [&] { (void)store.create("c", 9000, {refuse}); }));
  EXPECT_EQ(store.list(), (Sizes{{"a", 0}}));
  store.remove("a");
  EXPECT_EQ(free_on(card), free);
}

/// Seeded copies, moves and fills through a ring that is mostly full, against an array of bytes.
inline void expect_queue_to_keep_order(const Place& card) {
  constexpr std::uint64_t kSize = 20'000;
  Bytes on_host = random_bytes(kSize, 1), on_card = random_bytes(kSize, 2);
  const Region there = card_holding(card, on_card);
  const Buffer pinned = pinned_buffer(card, kSize);
  std::ranges::copy(on_host, pinned.data());
  CardQueue queue(card, 4);
  std::mt19937_64 random(3);
  for (std::uint64_t number = 1; number <= 100; ++number) {
    const std::uint64_t size = 1 + random() % 6000, to = random() % (kSize - size),
                        from = random() % (kSize - size), kind = random() % 4;
    const bool to_host = kind == 0, from_host = kind == 1;
    const Region dst = (to_host ? pinned.region() : there).slice(to, size);
    if (kind == 3) {
      EXPECT_EQ(queue.fill(dst, std::byte(from)), number);
      std::fill_n(&on_card[to], size, std::byte(from));
    } else {
      EXPECT_EQ(queue.copy(dst, (from_host ? pinned.region() : there).slice(from, size)), number);
      std::memmove(&(to_host ? on_host : on_card)[to], &(from_host ? on_host : on_card)[from], size);
    }
    EXPECT_TRUE(number <= 4 || queue.done(number - 4));
  }
  queue.wait();
  EXPECT_TRUE(same_bytes(pinned.span(), on_host));
  EXPECT_TRUE(same_bytes(bytes_on_card(there), on_card));
}

}  // namespace memferry::testing
