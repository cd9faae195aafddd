#include <fcntl.h>

#include "guest/guest.hpp"
#include "memferry/cache/stream.hpp"
#include "memferry/memory/where.hpp"
#include "support/files.hpp"
#include "support/stores.hpp"

namespace memferry::testing {
namespace {

constexpr const char *kFsdax = "pmem:/mnt/pmem", *kDevdax = "pmem:/dev/dax1.0";

void expect_real_pmem(const char* place) {
  const PersistentStore store(place);
  EXPECT_EQ(store.granularity(), Granularity::cache_line);
  expect_named_buffers(store);
  expect_processes_to_take_turns(store);
  expect_a_kill_to_lose_nothing(store);

  const Bytes source = random_bytes(1 * MiB + 5, 1);
  const Buffer on_disk("file:/mnt/pmem", source.size()), unnamed(place, source.size(), {.prefault = true});
  copy(on_disk.region(), Region::of(std::span(source))).wait();
  copy(unnamed, on_disk).wait();
  EXPECT_TRUE(same_bytes(unnamed.span(), source));
  EXPECT_EQ(where(unnamed.span()), (Sizes{{place, source.size()}}));
  for (const auto& tile : Stream(unnamed.span(), {.tile = 400 * KiB, .write_back = true, .to = "hbm"})) {
    EXPECT_EQ(nodes_of(tile.data(), tile.size()), Nodes{2});
    set_all(tile.writable(), std::byte{});
  }
  EXPECT_TRUE(same_bytes(unnamed.span(), Bytes(source.size())));
  EXPECT_TRUE(
      fails(ErrorKind::out_of_memory, "cannot take", [&] { store.create("all", store.place().capacity); }));
  EXPECT_EQ(store.list(), Sizes{});
}

TEST(Pmem, TheMachineListsBothKinds) {
  EXPECT_EQ(persistent_places(), (std::vector<std::string>{kDevdax, kFsdax}));
}

TEST(Pmem, Fsdax) { expect_real_pmem(kFsdax); }

TEST(Pmem, Devdax) {
  // The guest starts with a file system's blocks on it.
  ASSERT_TRUE(
      fails(ErrorKind::unavailable, "data that is not memferry's", [] { (void)find_place(kDevdax); }));
  const pmem::Descriptor device(open("/dev/dax1.0", O_RDWR | O_CLOEXEC));
  void* start = mmap(nullptr, 16 * MiB, PROT_READ | PROT_WRITE, MAP_SHARED, device.get(), 0);
  ASSERT_NE(start, MAP_FAILED);
  std::memset(start, 0, 16 * MiB);
  munmap(start, 16 * MiB);
  expect_real_pmem(kDevdax);
}

}  // namespace
}  // namespace memferry::testing
