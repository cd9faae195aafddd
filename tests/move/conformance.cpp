#include "move/conformance.hpp"

#include <thread>

namespace memferry::testing {
namespace {

using ::testing::Values;

// The two ends of some copies, and what the destination should hold after them.
struct Ends {
  Ends(const Site& to, const Site& from, std::size_t size)
      : site(to),
        source(random_bytes(size, size)),
        expected(random_bytes(size, size + 1)),
        dst(to.store(expected)),
        src(from.store(source)) {}

  Transfer part(std::uint64_t dst_at, std::uint64_t src_at, std::uint64_t size) {
    std::memcpy(expected.data() + dst_at, source.data() + src_at, size);
    return {dst.slice(dst_at, size), src.slice(src_at, size)};
  }
  std::vector<Transfer> whole() { return {part(0, 0, dst.size)}; }
  [[nodiscard]] ::testing::AssertionResult as_expected() const {
    return same_bytes(site.load(dst), expected);
  }

  Site site;
  Bytes source, expected;
  Region dst, src;
};

// Runs `check` towards the subject's site, and back from it.
void both_ways(const Subject& subject, std::size_t size, const std::function<void(Ends&)>& check) {
  Ends out(subject.site, host_site(), size);
  check(out);
  Ends back(host_site(), subject.site, size);
  check(back);
}

// Naming the engine keeps small copies from being done inline.
CopyOptions forced(const Mover& mover, const Ticket* after = nullptr) {
  return {mover.engines()[0]->name(), after};
}

TEST_P(Conformance, CopiesEverySizeAndAlignmentAndNothingElse) {
  Mover mover({GetParam().make_engine()});
  both_ways(GetParam(), scaled(24 * MiB), [&](Ends& ends) {
    std::uint64_t base = 0;
    const auto check = [&](std::uint64_t size, std::uint64_t dst_shift, std::uint64_t src_shift) {
      const Transfer transfer = ends.part(base + dst_shift, base + src_shift, size);
      mover.copy(transfer.dst, transfer.src, forced(mover)).wait();
      base += round_up(size + 1024, 4096);
    };
    // Makes the host's address and the other end's offset agree modulo a page.
    const auto phase = [](const Region& region) {
      return region.place->addressable ? -reinterpret_cast<std::uintptr_t>(region.address()) % 4096 : 0;
    };
    for (const std::uint64_t size :
         {0, 1, 63, 64, 65, 511, 512, 4095, 4096, 4097, scaled(65536), scaled(600'001)}) {
      for (const auto& [dst_shift, src_shift] : {std::pair{0, 0}, {1, 1}, {0, 7}, {511, 0}, {128, 640}}) {
        check(size, phase(ends.dst) + dst_shift, phase(ends.src) + src_shift);
      }
    }
    check(scaled(9 * MiB) + 3, phase(ends.dst) + 5, phase(ends.src) + 5);
    const Transfer to_the_end = ends.part(base + 8193, base + 8193, ends.dst.size - base - 8193);
    mover.copy(to_the_end.dst, to_the_end.src, forced(mover)).wait();
    EXPECT_TRUE(ends.as_expected());
  });
}

TEST_P(Conformance, CopiesRandomBatches) {
  Mover mover({GetParam().make_engine()});
  std::mt19937_64 random(5);
  for (const std::uint64_t longest : {100, scaled(20'000), scaled(1'500'000)}) {
    both_ways(GetParam(), std::min<std::uint64_t>(scaled(8 * MiB), 2000 * longest) + 77, [&](Ends& ends) {
      std::vector<Transfer> batch;
      for (std::uint64_t at = 0; at + 2 * longest < ends.dst.size;
           at += random() % 2 * (random() % longest)) {
        const std::uint64_t size = random() % longest;
        batch.push_back(ends.part(at, random() % 2 == 0 ? at : random() % (ends.src.size - size + 1), size));
        at += size;
      }
      std::ranges::shuffle(batch, random);
      mover.copy(batch).wait();
      EXPECT_TRUE(ends.as_expected());
    });
  }
}

TEST_P(Conformance, MovesBetweenOverlappingRanges) {
  Mover mover({GetParam().make_engine()});
  Bytes expected = random_bytes(scaled(10 * MiB), 1);
  const Region region = GetParam().site.store(expected);
  for (const auto& [to, from] :
       {std::pair{0, 1}, {4097, 0}, {scaled(1'000'000), 3}, {8, scaled(900'000)}, {5, 5}}) {
    mover.copy(region.slice(to, scaled(9 * MiB)), region.slice(from, scaled(9 * MiB))).wait();
    std::memmove(&expected[to], &expected[from], scaled(9 * MiB));
    ASSERT_TRUE(same_bytes(GetParam().site.load(region), expected)) << from << " to " << to;
  }
}

TEST_P(Conformance, Fills) {
  Mover mover({GetParam().make_engine()});
  Bytes expected = random_bytes(scaled(6 * MiB), 1);
  const Region region = GetParam().site.store(expected);
  for (const auto& [at, size] : {std::pair{3, scaled(5'000'001)}, {scaled(6'000'001), 9}}) {
    mover.fill(region.slice(at, size), std::byte{0xA5}, forced(mover)).wait();
    std::fill_n(&expected[at], size, std::byte{0xA5});
  }
  EXPECT_TRUE(same_bytes(GetParam().site.load(region), expected));
}

TEST_P(Conformance, KeepsTheOrderOfChainedTickets) {
  Mover mover({GetParam().make_engine()});
  const Bytes bytes = random_bytes(scaled(MiB) + 1, 1);
  Region from = host_site().store(bytes);
  Ticket last;
  for (int hop = 0; hop < 12; ++hop) {
    const Region to = (hop % 2 == 0 ? GetParam().site : host_site()).store(Bytes(bytes.size()));
    last = mover.copy(to, from, forced(mover, &last));
    from = to;
  }
  last.wait();
  EXPECT_TRUE(same_bytes(host_site().load(from), bytes));
}

TEST_P(Conformance, LeavesACancelledBatchUndone) {
  both_ways(GetParam(), scaled(5 * MiB), [&](Ends& ends) {
    Event open;
    Mover mover({held_until(open, GetParam().make_engine())});
    const Ticket ticket = mover.copy(ends.dst, ends.src);
    const Ticket follower = mover.copy(ends.dst, ends.src, {.after = &ticket});
    EXPECT_FALSE(ticket.done());
    ticket.cancel();
    open.set();
    EXPECT_TRUE(fails(ErrorKind::cancelled, "cancelled", [&] { ticket.wait(); }));
    EXPECT_TRUE(fails(ErrorKind::cancelled, "cancelled", [&] { follower.wait(); }));
    EXPECT_TRUE(ends.as_expected());
  });
}

TEST_P(Conformance, TouchesNothingOnceACancelledWaitReturns) {
  Mover mover({GetParam().make_engine()});
  both_ways(GetParam(), scaled(12 * MiB), [&](Ends& ends) {
    for (const int microseconds : {0, 100, 1000}) {
      const Ticket ticket = mover.copy(ends.dst, ends.src);
      std::this_thread::sleep_for(std::chrono::microseconds(microseconds));
      ticket.cancel();
      try {
        ticket.wait();
        ends.expected = ends.source;
      } catch (const Error& error) {
        EXPECT_EQ(error.kind(), ErrorKind::cancelled);
        ends.expected = ends.site.load(ends.dst);
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(3));
      EXPECT_TRUE(ends.as_expected());
    }
  });
}

TEST_P(Conformance, TakesOverFromAnEngineThatFailsMidway) {
  both_ways(GetParam(), scaled(10 * MiB), [&](Ends& ends) {
    Mover mover({failing_after(scaled(5 * MiB), GetParam().make_engine()), GetParam().make_engine()});
    mover.copy(ends.whole()).wait();
    EXPECT_TRUE(ends.as_expected());
  });
}

TEST_P(Conformance, ReportsAFailureThatNoRouteMends) {
  both_ways(GetParam(), scaled(10 * MiB), [&](Ends& ends) {
    Mover mover({failing_after(scaled(5 * MiB), GetParam().make_engine())});
    EXPECT_TRUE(fails(ErrorKind::io, "the stand-in broke", [&] { mover.copy(ends.whole()).wait(); }));
  });
}

TEST_P(Conformance, ServesManyThreadsThatExitBeforeTheirCopiesEnd) {
  constexpr std::uint64_t kThreads = 6, kEach = 20;
  const std::uint64_t size = scaled(70'001);
  Mover mover({GetParam().make_engine()});
  both_ways(GetParam(), kThreads * kEach * size, [&](Ends& ends) {
    std::vector<Ticket> tickets(kThreads * kEach);
    std::vector<std::jthread> threads;
    for (std::uint64_t thread = 0; thread < kThreads; ++thread) {
      threads.emplace_back([&, thread] {
        for (std::uint64_t i = thread; i < tickets.size(); i += kThreads) {
          tickets[i] = mover.copy({ends.part(i * size, i * size, size)});
        }
      });
    }
    threads.clear();
    for (const Ticket& ticket : tickets) ticket.wait();
    EXPECT_TRUE(ends.as_expected());
  });
}

TEST_P(Conformance, FinishesWorkInFlightAtShutdown) {
  both_ways(GetParam(), scaled(8 * MiB), [&](Ends& ends) {
    {
      Mover mover({GetParam().make_engine()});
      for (int at = 0; at < scaled(8 * MiB); at += scaled(MiB))
        (void)mover.copy({ends.part(at, at, scaled(MiB))});
      ends.src = {};
    }
    EXPECT_TRUE(ends.as_expected());
  });
}

std::shared_ptr<Engine> cached_cpu() { return make_cpu_engine({.threads = 3, .non_temporal_from = GiB}); }
std::shared_ptr<Engine> non_temporal_cpu() { return make_cpu_engine({.non_temporal_from = 1}); }
std::shared_ptr<Engine> ring() { return make_file_engine(); }
std::shared_ptr<Engine> threads() { return make_file_engine({.io_uring = false}); }

INSTANTIATE_TEST_SUITE_P(Cpu, Conformance, Values(Subject{cached_cpu, host_site()}));
INSTANTIATE_TEST_SUITE_P(CpuNonTemporal, Conformance, Values(Subject{non_temporal_cpu, host_site()}));
INSTANTIATE_TEST_SUITE_P(FileCold, Conformance, Values(Subject{ring, file_site(true)}));
INSTANTIATE_TEST_SUITE_P(FileWarm, Conformance, Values(Subject{ring, file_site(false)}));
INSTANTIATE_TEST_SUITE_P(FileThreads, Conformance, Values(Subject{threads, file_site(true)}));
INSTANTIATE_TEST_SUITE_P(Vault, Conformance, Values(Subject{make_vault_engine, vault_site()}));

}  // namespace
}  // namespace memferry::testing
