// What must hold for every store of named buffers, on this machine and in the guest.
#pragma once

#include <array>
#include <csignal>

#include "memferry/move/mover.hpp"
#include "memory/pmem/store.hpp"
#include "support/support.hpp"

namespace memferry::testing {

using Sizes = std::map<std::string, std::uint64_t>;

inline CreateOptions holding(Bytes bytes, std::string note = "") {
  return {[bytes = std::move(bytes)](const Buffer& buffer) { std::ranges::copy(bytes, buffer.data()); },
          std::move(note)};
}

/// An exception ends the child, which must not go on to run tests.
inline pid_t start_child(const std::function<void()>& work) noexcept {
  const pid_t child = fork();
  if (child != 0) return child;
  work();
  _exit(0);
}

/// `Store` is PersistentStore or pmem::Store, and is empty before and after.
template <class Store>
void expect_named_buffers(const Store& store) {
  const Bytes first = random_bytes(10'001, 1), second = random_bytes(10'001, 2);
  (void)store.create("a", first.size(), holding(first, "a note"));
  (void)store.create("..", 0, {});
  EXPECT_EQ(store.list(), (Sizes{{"..", 0}, {"a", first.size()}}));
  EXPECT_TRUE(fails(ErrorKind::io, "already has 'a'", [&] { (void)store.create("a", 1, {}); }));
  EXPECT_TRUE(fails(ErrorKind::io, "no buffer named 'b'", [&] { (void)store.open("b"); }));
  EXPECT_TRUE(fails(ErrorKind::io, "no buffer named 'b'", [&] { store.remove("b"); }));
  EXPECT_EQ(store.open("..").size(), 0U);
  {
    const NamedBuffer removed = store.open("a");
    EXPECT_EQ(removed.note(), "a note");
    store.remove("a");
    (void)store.create("a", second.size(), holding(second));
    EXPECT_TRUE(same_bytes(removed.span(), first));
    EXPECT_TRUE(same_bytes(store.open("a").span(), second));
  }
  EXPECT_TRUE(same_bytes(store.create("reused", first.size(), {}).span(), Bytes(first.size())));

  const auto refuse = [](const Buffer&) { throw Error::invalid("no data"); };
  EXPECT_TRUE(fails(ErrorKind::invalid_argument, "no data", [&] { (void)store.create("c", 9, {refuse}); }));
  const auto overtake = [&](const Buffer&) { (void)store.create("c", 7, {}); };
  EXPECT_TRUE(fails(ErrorKind::io, "already has 'c'", [&] { (void)store.create("c", 9, {overtake}); }));
  EXPECT_EQ(store.open("c").size(), 7U);
  for (const char* name : {"a", "..", "reused", "c"}) store.remove(name);
  EXPECT_EQ(store.list(), Sizes{});
}

/// A child copies records and tells of each ticket that ends. It is killed with more in flight, and while
/// it creates another buffer.
template <class Store>
void expect_a_kill_to_lose_nothing(const Store& store) {
  constexpr std::uint64_t kRecord = 70'001, kRecords = 40;
  const Bytes source = random_bytes(kRecord * kRecords, 5);
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  const pid_t child = start_child([&] {
    const Buffer log = store.create("log", source.size(), {});
    const auto write_until_killed = [&](const Buffer&) {
      for (std::uint64_t i = 0;; i = std::min(i + 1, kRecords - 1)) {
        const auto record = std::span(source).subspan(i * kRecord, kRecord);
        copy(log.span().subspan(i * kRecord, kRecord), record, {.engine = i % 2 == 0 ? "" : "cpu"}).wait();
        if (write(ends[1], &i, sizeof i) < 0) _exit(1);
      }
    };
    (void)store.create("unfinished", 100, {write_until_killed});
  });
  close(ends[1]);
  std::uint64_t last = 0;
  while (read(ends[0], &last, sizeof last) > 0) {
    if (last == 10) kill(child, SIGKILL);
  }
  close(ends[0]);
  waitpid(child, nullptr, 0);
  ASSERT_GE(last, 10U);
  const std::uint64_t promised = (last + 1) * kRecord;
  EXPECT_TRUE(same_bytes(store.open("log").span().first(promised), std::span(source).first(promised)));
  EXPECT_EQ(store.list(), (Sizes{{"log", source.size()}}));
  store.remove("log");
}

/// Processes create buffers at once, and no two get the same bytes.
template <class Store>
void expect_processes_to_take_turns(const Store& store) {
  constexpr int kProcesses = 3, kEach = 6;
  const auto contents = [](int number) { return random_bytes(5000 + number, number); };
  std::array<pid_t, kProcesses> children{};
  for (int process = 0; process < kProcesses; ++process) {
    children[process] = start_child([&] {
      for (int number = process * kEach; number < (process + 1) * kEach; ++number) {
        (void)store.create(std::to_string(number), contents(number).size(), holding(contents(number)));
      }
    });
  }
  for (const pid_t child : children) waitpid(child, nullptr, 0);
  for (int number = 0; number < kProcesses * kEach; ++number) {
    EXPECT_TRUE(same_bytes(store.open(std::to_string(number)).span(), contents(number)));
    store.remove(std::to_string(number));
  }
}

}  // namespace memferry::testing
