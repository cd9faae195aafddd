#include <fcntl.h>
#include <sys/stat.h>

#include <cinttypes>
#include <thread>

#include "memferry/memory/where.hpp"
#include "memory/pmem/directory.hpp"
#include "support/flushes.hpp"
#include "support/stores.hpp"

namespace {
thread_local std::function<void(int)> before_fsync;
}  // namespace

extern "C" int fsync(int descriptor) {
  if (before_fsync) before_fsync(descriptor);
  return static_cast<int>(syscall(SYS_fsync, descriptor));
}

namespace memferry::testing {
namespace {

// As version 1 stores them. Every later version must open these very bytes.
constexpr std::string_view kDeviceSample(
    "memferry\1\0\0\0\x3b\0\0\0\0\x10\x20\0\0\0\0\0"
    "\0\0\x20\0\0\0\0\0\5\0\0\0\0\0\0\0\2\0\0\0\1\0\0\0abn"
    "\xd1\x96\x14\x51\xbd\x3a\x0b\xa5",
    59);

Bytes bytes_in(std::string_view text) {
  const auto bytes = std::as_bytes(std::span(text));
  return {bytes.begin(), bytes.end()};
}

class PmemFolder : public ::testing::Test {
 protected:
  const PretendGranularity pretend_{"page"};
  const TempDir dir_;
  const std::string place_ = "pmem:" + dir_.path().string();
  const PersistentStore store_{place_};
};

TEST_F(PmemFolder, KeepsNamedBuffers) {
  expect_named_buffers(store_);
  expect_processes_to_take_turns(store_);
  expect_a_kill_to_lose_nothing(store_);
  EXPECT_TRUE(std::filesystem::is_empty(dir_.path()));
}

TEST_F(PmemFolder, ANameIsDurableAfterItsFileAndBeforeItsUse) {
  std::string synced;
  before_fsync = [&](int descriptor) {
    synced +=
        std::filesystem::is_directory("/proc/self/fd/" + std::to_string(descriptor)) ? "folder" : "file";
    synced += exists(dir_.path() / "a.pmem") ? "+ " : "- ";
  };
  store_.create("a", 1);
  EXPECT_EQ(std::exchange(synced, ""), "file- file+ folder+ ");
  (void)store_.open("a");
  EXPECT_EQ(std::exchange(synced, ""), "folder+ ") << "its creator may have been killed";
  store_.remove("a");
  EXPECT_EQ(synced, "folder- ");
  before_fsync = nullptr;
}

TEST_F(PmemFolder, LiveBuffersHoldNoPthreadKeys) {
  const auto next_key = [] {
    pthread_key_t key = 0;
    EXPECT_EQ(pthread_key_create(&key, nullptr), 0);
    pthread_key_delete(key);
    return key;
  };
  std::vector<Buffer> live{Buffer(place_, 1)};
  const pthread_key_t before = next_key();
  while (live.size() < 20) live.emplace_back(place_, 1);
  EXPECT_EQ(next_key(), before);
}

TEST_F(PmemFolder, MappingAFileLeavesTheMemoryOfOtherThreadsAlone) {
  std::atomic<int> holes = 0;
  std::jthread other([&](const std::stop_token& stop) {
    // It would fit where a reservation of one aligned page has been, but not beside it.
    constexpr std::size_t kSize = 2 * MiB - 64 * KiB;
    std::array<unsigned char, kSize / (4 * KiB)> pages{};
    std::array<void*, 16> held{};
    while (!stop.stop_requested()) {
      for (void*& start : held) start = mmap(nullptr, kSize, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      for (void* start : held) {
        holes += mincore(start, kSize, pages.data()) != 0 ? 1 : 0;
        munmap(start, kSize);
      }
    }
  });
  for (int round = 0; round < 1000 && holes == 0; ++round) (void)Buffer(place_, 1);
  other = {};
  EXPECT_EQ(holes, 0);
}

TEST_F(PmemFolder, BuffersKnowTheirPlace) {
  const Buffer unnamed(place_ + "/.", 5000, {.prefault = true});
  EXPECT_EQ(&unnamed.place(), &store_.place());
  EXPECT_EQ(store_.granularity(), Granularity::page);
  EXPECT_TRUE(std::filesystem::is_empty(dir_.path()));
  const Buffer named = store_.create("a", 100);
  EXPECT_EQ(Buffer::region_of(named.span().last(10)).value_or(Region{}).place, &store_.place());
  EXPECT_EQ(where(named.span()), (Sizes{{store_.place().name, 100}}));
  EXPECT_EQ(&place_of(unnamed.span()), &store_.place());
  EXPECT_TRUE(holds_in_child([&] { return &find_place(place_) == &store_.place(); }));
}

TEST_F(PmemFolder, SaysWhatIsNotPersistentMemory) {
  const auto refused = [](const std::string& name, std::string_view words) {
    return fails(ErrorKind::unavailable, words, [&] { PersistentStore{name}; });
  };
  EXPECT_TRUE(refused(place_ + "/absent", "cannot be found; this machine has"));
  EXPECT_TRUE(refused("pmem:" + dir_.write("file", "text").string(), "neither a folder nor a DAX device"));
  EXPECT_TRUE(refused("pmem:/dev/null", "neither a folder nor a DAX device"));
  EXPECT_TRUE(refused("pmem:/dev/shm", "volatile"));
  EXPECT_TRUE(refused("local", "keeps nothing across a restart"));
  EXPECT_TRUE(refused(dir_.path(), "write " + place_));
  EXPECT_TRUE(refused("pmem:999", "no place 'pmem:999'"));
  unsetenv("MEMFERRY_PMEM_ON_DISK");
  EXPECT_TRUE(refused(place_, "not on persistent memory with DAX"));
  EXPECT_TRUE(fails(ErrorKind::unavailable, "MEMFERRY_PMEM_ON_DISK", [&] { store_.create("a", 1); }));
}

TEST_F(PmemFolder, RefusesBadNamesAndSizes) {
  for (const std::string& name : {std::string(), std::string("../a"), std::string("/a"),
                                  std::string("a\0b", 3), std::string(201, 'a')}) {
    EXPECT_TRUE(fails(ErrorKind::invalid_argument, "name", [&] { store_.create(name, 1); }));
    EXPECT_TRUE(fails(ErrorKind::invalid_argument, "name", [&] { (void)store_.open(name); }));
    EXPECT_TRUE(fails(ErrorKind::invalid_argument, "name", [&] { store_.remove(name); }));
  }
  EXPECT_TRUE(fails(ErrorKind::out_of_memory, "which holds", [&] { store_.create("a", UINT64_MAX); }));
  EXPECT_TRUE(fails(ErrorKind::invalid_argument, "note",
                    [&] { store_.create("a", 1, {.note = std::string(3001, 'n')}); }));
  const std::string longest(200, '\xff'), note(3000, '\0');
  store_.create(longest, 1, {.note = note});
  EXPECT_EQ(store_.open(longest).note(), note);
}

TEST_F(PmemFolder, LeavesOtherFilesAlone) {
  store_.create("ours", 10);
  store_.create("cut", 10'000);
  std::filesystem::resize_file(dir_.path() / "cut.pmem", 9000);
  dir_.write("theirs.pmem", random_bytes(9000, 1));
  dir_.write("folder.pmem/file", "");
  std::filesystem::create_symlink("ours.pmem", dir_.path() / "link.pmem");
  ASSERT_EQ(mkfifo((dir_.path() / "pipe.pmem").c_str(), 0600), 0);
  EXPECT_EQ(store_.list(), (Sizes{{"ours", 10}}));
  for (const char* name : {"cut", "theirs", "folder", "link", "pipe"}) {
    EXPECT_TRUE(fails(ErrorKind::io, "not one of memferry's", [&] { (void)store_.open(name); }));
    EXPECT_TRUE(fails(ErrorKind::io, "not one of memferry's", [&] { store_.remove(name); }));
    EXPECT_TRUE(fails(ErrorKind::io, "already has", [&] { store_.create(name, 1); }));
  }
}

// Memory with a path, which stands in for a DAX device.
class DeviceImage {
 public:
  static constexpr std::uint64_t kHead = 2 * MiB;

  explicit DeviceImage(std::uint64_t room) : size_(kHead + room) {
    EXPECT_EQ(ftruncate(file_.get(), static_cast<off_t>(size_)), 0);
  }

  [[nodiscard]] std::unique_ptr<pmem::Store> open() const {
    return pmem::open_device("/proc/self/fd/" + std::to_string(file_.get()));
  }

  [[nodiscard]] Bytes read() const {
    Bytes bytes(size_);
    EXPECT_EQ(pread(file_.get(), bytes.data(), size_, 0), std::ssize(bytes));
    return bytes;
  }

  void write(std::uint64_t offset, const Bytes& bytes) const {
    EXPECT_EQ(pwrite(file_.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset)), std::ssize(bytes));
  }

 private:
  const pmem::Descriptor file_{memfd_create("device", MFD_CLOEXEC)};
  std::uint64_t size_;
};

TEST(PmemDevice, KeepsNamedBuffers) {
  const DeviceImage image(3 * MiB);
  const auto store = image.open();
  EXPECT_TRUE(same_bytes(image.read(), Bytes(5 * MiB))) << "looking must not write";
  expect_named_buffers(*store);
  expect_processes_to_take_turns(*store);
  expect_a_kill_to_lose_nothing(*store);
  EXPECT_EQ(store->allocate(3 * MiB).size(), 3 * MiB) << "all room must be free again";
}

TEST(PmemDevice, LiveBuffersNeverShareBytes) {
  const DeviceImage image(64 * page_size());
  // Two stores know as little of each other as two processes do.
  const std::array stores{image.open(), image.open()};
  std::map<std::uint64_t, Buffer> live;
  std::mt19937_64 random(1);
  int refusals = 0;
  for (std::uint64_t step = 0; step < 300; ++step) {
    const pmem::Store& store = *stores[random() % 2];
    const std::uint64_t size = 1 + random() % (12 * page_size());
    if (live.size() > random() % 16) {
      const auto victim = std::next(live.begin(), static_cast<int>(random() % live.size()));
      ASSERT_TRUE(same_bytes(victim->second.span(), random_bytes(victim->second.size(), victim->first)));
      live.erase(victim);
      continue;
    }
    try {
      const Buffer buffer = step % 3 == 0 ? store.create("brief", size, {}) : store.allocate(size);
      if (step % 3 == 0) store.remove("brief");
      std::ranges::copy(random_bytes(size, step), buffer.data());
      live[step] = buffer;
    } catch (const Error& error) {
      ASSERT_EQ(error.kind(), ErrorKind::out_of_memory) << error.what();
      ++refusals;
    }
  }
  EXPECT_GT(refusals, 0);
}

TEST(PmemDevice, RefusesWhatItCannotReadAndChangesNothing) {
  const auto refused = [](const DeviceImage& image, std::string_view words) {
    const Bytes before = image.read();
    const auto result = fails(ErrorKind::unavailable, words, [&] { (void)image.open()->allocate(64 * KiB); });
    return result ? same_bytes(image.read(), before) : result;
  };
  for (const std::uint64_t offset : {0UL, 1080UL, DeviceImage::kHead - 1, DeviceImage::kHead + 50'000}) {
    const DeviceImage theirs(64 * KiB);
    theirs.write(offset, {std::byte{1}});
    EXPECT_TRUE(refused(theirs, "data that is not memferry's"));
  }
  const DeviceImage image(128 * KiB);
  (void)image.open()->create("a", 5, {});
  image.write(30, {std::byte{0xff}});
  EXPECT_EQ(image.open()->list(), (Sizes{{"a", 5}})) << "the second copy is whole";
  image.write(1 * MiB + 30, {std::byte{0xff}});
  EXPECT_TRUE(refused(image, "damaged"));
  image.write(8, {std::byte{2}});
  EXPECT_TRUE(refused(image, "version 2"));
}

TEST(PmemDevice, TheFormatIsAsDocumented) {
  const auto bytes = std::as_bytes(std::span(kDeviceSample));
  EXPECT_TRUE(same_bytes(pmem::Directory{0x201000, {{"ab", "n", {0x200000, 5}}}}.encode(), bytes));
  EXPECT_TRUE(pmem::Directory::decode(bytes, ""));
  for (std::size_t at = 0; at < bytes.size(); ++at) {
    Bytes damaged(bytes.begin(), bytes.end());
    damaged[at] ^= std::byte{1};
    const bool later_version = at > 8 && at < 12;
    EXPECT_TRUE(later_version || !pmem::Directory::decode(damaged, "")) << at;
    EXPECT_FALSE(pmem::Directory::decode(bytes.first(at), ""));
  }
}

TEST(PmemDevice, OpensEitherCopyOfVersionOneAndMakesItDurable) {
  const PretendGranularity pretend("cache_line");
  for (const std::uint64_t copy : {0 * MiB, 1 * MiB}) {
    const DeviceImage image(128 * KiB);
    const auto store = image.open();
    // As by a process that was killed before it flushed them.
    image.write(copy, bytes_in(kDeviceSample));
    image.write(DeviceImage::kHead, bytes_in("ferry"));
    Bytes durable;
    const OnFlush hear([&](std::span<const std::byte> flushed) {
      durable.assign(flushed.begin(), flushed.end());
      return 0;
    });
    const NamedBuffer buffer = store->open("ab");
    EXPECT_TRUE(same_bytes(durable, bytes_in(kDeviceSample)));
    EXPECT_EQ(buffer.note(), "n");
    (void)store->create("later", 9, holding(Bytes(9, std::byte{1})));
    EXPECT_TRUE(same_bytes(buffer.span(), bytes_in("ferry")));
    EXPECT_EQ(store->list(), (Sizes{{"ab", 5}, {"later", 9}}));
  }
}

std::uint64_t offset_in_mapped_file(const void* address) {
  const auto wanted = reinterpret_cast<std::uintptr_t>(address);
  std::ifstream maps("/proc/self/maps");
  std::uint64_t begin = 0, end = 0, offset = 0;
  for (std::string line; end <= wanted && std::getline(maps, line);) {
    std::sscanf(line.c_str(), "%" SCNx64 "-%" SCNx64 " %*s %" SCNx64, &begin, &end, &offset);
  }
  return offset + wanted - begin;
}

TEST(PmemDevice, PowerMayFailAtAnyMoment) {
  using Contents = std::map<std::string, Bytes>;
  const PretendGranularity pretend("cache_line");
  const DeviceImage image(32 * KiB), afterwards(32 * KiB);
  const auto store = image.open();
  bool restarted = false;
  const auto contents_of = [&](const Bytes& bytes) {
    restarted = true;
    afterwards.write(0, bytes);
    const auto reopened = afterwards.open();
    Contents contents;
    for (const auto& [name, size] : reopened->list()) {
      const Buffer buffer = reopened->open(name);
      contents[name].assign(buffer.data(), buffer.data() + size);
    }
    restarted = false;
    return contents;
  };
  Bytes medium = image.read();
  Contents before, after;
  std::mt19937 random(1);
  const OnFlush power_fails([&](std::span<const std::byte> flushed) {
    if (restarted) return 0;
    // Of the words that are stored but not flushed, any may have reached the medium.
    const Bytes cached = image.read();
    Bytes torn = medium;
    for (std::size_t page = 0; page < torn.size(); page += 4096) {
      if (std::memcmp(&torn[page], &cached[page], 4096) == 0) continue;
      for (std::size_t at = page; at < page + 4096; at += 8) {
        if (random() % 2 == 0) std::memcpy(&torn[at], &cached[at], 8);
      }
    }
    const Contents left = contents_of(torn);
    EXPECT_TRUE(left == before || left == after);
    std::ranges::copy(flushed, &medium[offset_in_mapped_file(flushed.data())]);
    return 0;
  });
  const auto change = [&](const std::string& name, const Bytes& bytes, const CreateOptions& options) {
    const bool removes = after.erase(name) != 0;
    if (!removes) after[name] = bytes;
    removes ? store->remove(name) : (void)store->create(name, bytes.size(), options);
    EXPECT_TRUE(contents_of(medium) == after);
    before = after;
  };
  for (const char* name : {"a", "b", "a"}) {
    const Bytes bytes = random_bytes(5000, random());
    change(name, bytes, holding(bytes));
  }
  // One copy is now all there is, so it must be overwritten last.
  image.write(30, {medium[30] = std::byte{0xff}});
  change("zeros over a", Bytes(6000), {});
}

}  // namespace
}  // namespace memferry::testing
