// The library, over the kernel's driver and the RTL.
#include <linux/seccomp.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include "guest/card_fixture.hpp"
#include "memferry/cache/cache.hpp"
#include "memferry/cache/stream.hpp"

namespace memferry::testing {
namespace {

TEST_F(GuestCard, IsFoundAndDescribed) {
  in_new_process([] {
    EXPECT_EQ(card_places(), std::vector<std::string>{"card:0"});
    EXPECT_EQ(&find_place("card"), &card());
    EXPECT_EQ(make_card_engine()->why_unavailable(), std::nullopt);
    EXPECT_EQ(make_card_engine()->description(),
              "DMA to and from an offload card; card:0 has pages of 1 MiB and 511 free rings, in one BAR for "
              "lack of SR-IOV, and is polled since no interrupt comes");
  });
}

TEST_F(GuestCard, QueuesKeepOrderAndBuffersKeepNames) {
  in_new_process([] {
    expect_queue_to_keep_order(card());
    expect_names_on_card(card());
  });
}

TEST_F(GuestCard, StreamsAndCachesUseIt) {
  in_new_process([] {
    Bytes bytes = random_bytes(300'001, 1);
    const Region there = card_holding(card(), bytes);
    for (const auto& tile : Stream<std::byte>(there, {.tile = 70'000, .halo = 3, .write_back = true})) {
      for (std::byte& item : tile.writable()) item = ~item;
    }
    for (std::byte& item : bytes) item = ~item;
    Cache fast("hbm", MiB);
    EXPECT_TRUE(same_bytes(fast.access(there).wait(), bytes));
    for (const auto& tile : Stream(std::span(bytes), {.tile = 200'000, .to = "card:0"})) {
      EXPECT_TRUE(
          same_bytes(bytes_on_card(tile.region()), std::span(bytes).subspan(tile.rows().start, tile.size())));
    }
  });
}

TEST_F(GuestCard, MemoryThatCannotBePinnedIsStaged) {
  in_new_process([] {
    const Bytes bytes = random_bytes(700'001, 1);
    const Region there = card_holding(card(), bytes);
    const Buffer on_dax("pmem:/mnt/pmem", bytes.size());
    copy(on_dax.region(), there).wait();
    EXPECT_TRUE(same_bytes(on_dax.span(), bytes));

    const rlimit little{600 * KiB, 600 * KiB};
    ASSERT_EQ(setrlimit(RLIMIT_MEMLOCK, &little), 0);
    become(1000, 1000);
    EXPECT_TRUE(fails(ErrorKind::out_of_memory, "ulimit -l", [] { (void)pinned_buffer(card(), MiB); }));
    const Bytes other = random_bytes(bytes.size(), 2);
    copy(there, Region::of(std::span(other))).wait();
    EXPECT_TRUE(same_bytes(bytes_on_card(there), other));
  });
}

TEST_F(GuestCard, AQueueCopiesWithNoSystemCall) {
  EXPECT_TRUE(holds_in_child([] {
    const Buffer there(card(), MiB), out = pinned_buffer(card(), MiB), back = pinned_buffer(card(), 4096);
    std::ranges::copy(random_bytes(MiB, 1), out.data());
    CardQueue queue(card());
    // From here on, any call but read, write and exit kills the process.
    if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT) != 0) return false;
    const bool one_descriptor = queue.copy(there.region(), out.region()) == 1;
    const std::uint64_t last = queue.copy(back.region(), there.region().slice(MiB - 4096, 4096));
    while (!queue.done(last)) relax();
    return syscall(SYS_exit,
                   !one_descriptor || std::memcmp(back.data(), out.data() + MiB - 4096, 4096) != 0) == 0;
  }));
}

TEST_F(GuestCard, NamesHaveOwnersAndOutliveTheDriver) {
  const Bytes bytes = random_bytes(5000, 1);
  in_new_process([&] {
    become(1000, 100);
    (void)PersistentStore("card").create("ours", bytes.size(), copied_from(bytes));
    share_on_card(card(), "ours", 0640);
  });
  ASSERT_EQ(syscall(SYS_delete_module, "mfcard", 0), 0);
  in_new_process([] {
    EXPECT_NE(make_card_engine()->why_unavailable().value_or("").find("load mfcard.ko"), std::string::npos);
  });
  ASSERT_EQ(syscall(SYS_finit_module, pmem::Descriptor(open("/mfcard.ko", O_RDONLY)).get(), "", 0), 0);

  in_new_process([] {
    become(1002, 200);
    EXPECT_TRUE(
        fails(ErrorKind::io, "Permission denied", [] { (void)PersistentStore("card").open("ours"); }));
  });
  in_new_process([&] {
    become(1001, 100);
    const PersistentStore store("card");
    Region ours = store.open("ours").region();
    EXPECT_FALSE(std::exchange(ours.writable, true));
    EXPECT_TRUE(fails(ErrorKind::io, "read-only", [&] { fill(ours, std::byte{}).wait(); }));
    EXPECT_TRUE(same_bytes(bytes_on_card(ours), bytes));
    EXPECT_TRUE(fails(ErrorKind::io, "not permitted", [&] { share_on_card(card(), "ours", 0666); }));
    EXPECT_TRUE(fails(ErrorKind::io, "not permitted", [&] { store.remove("ours"); }));
  });
  in_new_process([] {
    become(1000, 100);
    const PersistentStore store("card");
    const Region ours = store.open("ours").region().slice(0, 3);
    in_new_process([] { fill(PersistentStore("card").open("ours").region(), std::byte{7}).wait(); });
    EXPECT_TRUE(same_bytes(bytes_on_card(ours), Bytes(3, std::byte{7})));
    store.remove("ours");
  });
}

}  // namespace
}  // namespace memferry::testing
