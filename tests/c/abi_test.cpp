// The C functions, as a C program calls them.
#include <atomic>
#include <cmath>
#include <thread>

#include "memferry/memferry.h"
#include "support/files.hpp"

namespace memferry::testing {
namespace {

// Releases a handle that a call writes.
template <class T, void (*kRelease)(T*)>
struct Handle {
  Handle() = default;
  Handle(const Handle&) = delete;
  ~Handle() { kRelease(pointer); }
  void reset() { kRelease(std::exchange(pointer, nullptr)); }
  T** out() { return &pointer; }
  operator T*() const { return pointer; }
  T* pointer = nullptr;
};
using CBuffer = Handle<memferry_buffer, memferry_buffer_release>;
using CTicket = Handle<memferry_ticket, memferry_ticket_release>;
using CStream = Handle<memferry_stream, memferry_stream_release>;
using CCache = Handle<memferry_cache, memferry_cache_release>;
using CEntry = Handle<memferry_entry, memferry_entry_release>;
using CSender = Handle<memferry_sender, memferry_sender_release>;
using CReceiver = Handle<memferry_receiver, memferry_receiver_release>;
using CFrame = Handle<memferry_frame, memferry_frame_release>;

#define ASSERT_OK(call) ASSERT_EQ(call, MEMFERRY_OK) << error.message

class CAbi : public ::testing::Test {
 protected:
  static std::span<std::byte> seen(const memferry_buffer* buffer) {
    return {static_cast<std::byte*>(memferry_buffer_data(buffer)), memferry_buffer_size(buffer)};
  }
  memferry_status wrap(Bytes& bytes, CBuffer& buffer) {
    return memferry_buffer_wrap(bytes.data(), bytes.size(), true, nullptr, nullptr, buffer.out(), &error);
  }
  bool says(std::string_view words) const {
    return std::string_view(error.message).find(words) != words.npos;
  }

  memferry_error error{};
  Bytes bytes = random_bytes(3 * MiB + 24, 1);
  TempDir folder;
};

TEST_F(CAbi, ListsAndFindsPlaces) {
  const memferry_place *local = nullptr, *place = nullptr;
  ASSERT_OK(memferry_place_find("local", &local, &error));
  EXPECT_TRUE(std::string_view(memferry_place_name(local)).starts_with(memferry_place_kind(local)));
  EXPECT_GT(memferry_place_capacity(local), MiB);
  int listed = 0;
  for (std::size_t i = 0; memferry_place_at(i, &place, &error) == MEMFERRY_OK; ++i) listed += place == local;
  EXPECT_EQ(listed, 1);
}

TEST_F(CAbi, EachKindOfFailureHasItsStatusAndWords) {
  CBuffer buffer;
  std::uint64_t size = 0;
  EXPECT_EQ(memferry_buffer_create("hbm:999", 1, buffer.out(), &error), MEMFERRY_UNAVAILABLE);
  EXPECT_TRUE(says("hbm:999"));
  EXPECT_EQ(memferry_buffer_create("local", 1ULL << 60, buffer.out(), nullptr), MEMFERRY_OUT_OF_MEMORY);
  EXPECT_EQ(memferry_buffer_open((folder.path() / "absent").c_str(), false, buffer.out(), &error),
            MEMFERRY_IO);
  EXPECT_EQ(error.system_code, ENOENT);
  EXPECT_EQ(memferry_buffer_open(std::string(5000, 'x').c_str(), false, buffer.out(), &error), MEMFERRY_IO);
  EXPECT_LT(strnlen(error.message, sizeof error.message), sizeof error.message);
  EXPECT_EQ(memferry_parse_size("much", &size, &error), MEMFERRY_INVALID_ARGUMENT);
  EXPECT_EQ(buffer.pointer, nullptr);
  ASSERT_OK(memferry_parse_size("2KiB", &size, &error));
  EXPECT_EQ(size, 2048U);
}

TEST_F(CAbi, ChainedCopiesKeepTheirEndsThroughEveryKindOfPlace) {
  for (const std::string& place :
       {std::string("fast"), std::string("packed"), "file:" + folder.path().string()}) {
    std::atomic<int> releases = 0;
    const auto count = [](void* counter) { ++*static_cast<std::atomic<int>*>(counter); };
    CBuffer source, middle, result;
    CTicket first, second;
    ASSERT_OK(
        memferry_buffer_wrap(bytes.data(), bytes.size(), false, count, &releases, source.out(), &error));
    ASSERT_OK(memferry_buffer_create(place.c_str(), bytes.size(), middle.out(), &error));
    ASSERT_OK(memferry_buffer_create("local", bytes.size(), result.out(), &error));
    EXPECT_EQ(memferry_copy(source, middle, nullptr, nullptr, first.out(), &error),
              MEMFERRY_INVALID_ARGUMENT);
    EXPECT_EQ(memferry_copy(middle, source, "mule", nullptr, first.out(), &error), MEMFERRY_UNAVAILABLE);
    ASSERT_OK(memferry_copy(middle, source, nullptr, nullptr, first.out(), &error));
    ASSERT_OK(memferry_copy(result, middle, nullptr, first, second.out(), &error));
    EXPECT_EQ(releases, 0);
    source.reset(), middle.reset(), first.reset();
    EXPECT_EQ(memferry_ticket_wait(second, NAN, &error), MEMFERRY_INVALID_ARGUMENT);
    ASSERT_OK(memferry_ticket_wait(second, INFINITY, &error));
    memferry_ticket_cancel(second);
    ASSERT_OK(memferry_ticket_wait(second, 0, &error));
    EXPECT_TRUE(same_bytes(seen(result), bytes)) << place;
    second.reset();
    while (releases == 0) std::this_thread::yield();
    EXPECT_EQ(releases, 1);
  }
}

TEST_F(CAbi, AStreamGivesHalosAndWritesAFileBack) {
  const auto path = folder.write("rows", bytes);
  { const Mapped made_cold(path); }
  memferry_stream_options options{.row_size = 7, .tile = 50'000, .halo = 2, .write_back = true};
  CBuffer file;
  CStream stream;
  ASSERT_OK(memferry_buffer_open(path.c_str(), true, file.out(), &error));
  EXPECT_EQ(memferry_stream_open(file, &options, stream.out(), &error), MEMFERRY_INVALID_ARGUMENT);
  EXPECT_TRUE(says("struct_size"));
  options.struct_size = sizeof options;
  EXPECT_EQ(memferry_stream_open(file, &options, stream.out(), &error), MEMFERRY_INVALID_ARGUMENT);
  EXPECT_TRUE(says("whole rows of 7"));
  options.row_size = 12;
  ASSERT_OK(memferry_stream_open(file, &options, stream.out(), &error));
  file.reset();

  Bytes changed = bytes;
  memferry_tile tile{};
  memferry_status status = MEMFERRY_OK;
  while ((status = memferry_stream_next(stream, &tile, &error)) == MEMFERRY_OK) {
    const std::uint64_t from = (tile.start - tile.halo_before) * 12;
    const std::uint64_t to = std::min<std::uint64_t>((tile.stop + 2) * 12, bytes.size());
    EXPECT_TRUE(same_bytes(seen(tile.bytes), std::span(bytes).subspan(from, to - from)));
    changed[tile.start * 12] = seen(tile.bytes)[tile.halo_before * 12] ^= std::byte{0xff};
    memferry_buffer_release(tile.bytes);
  }
  EXPECT_EQ(status, MEMFERRY_END);
  EXPECT_EQ(tile.stop * 12, bytes.size());
  EXPECT_TRUE(same_bytes(read_file(path), changed));
}

TEST_F(CAbi, TilesOfPackedBytesOutliveTheirStream) {
  CBuffer source, packed, empty;
  CTicket ticket;
  CStream stream;
  ASSERT_OK(wrap(bytes, source));
  ASSERT_OK(memferry_buffer_create("packed", bytes.size(), packed.out(), &error));
  EXPECT_EQ(memferry_buffer_data(packed), nullptr);
  ASSERT_OK(memferry_copy(packed, source, nullptr, nullptr, ticket.out(), &error));
  ASSERT_OK(memferry_ticket_wait(ticket, MEMFERRY_FOREVER, &error));
  ASSERT_OK(memferry_stream_open(packed, nullptr, stream.out(), &error));
  memferry_tile tile{};
  ASSERT_OK(memferry_stream_next(stream, &tile, &error));
  ASSERT_OK(memferry_stream_close(stream, &error));
  stream.reset();
  EXPECT_FALSE(memferry_buffer_is_writable(tile.bytes));
  EXPECT_TRUE(same_bytes(seen(tile.bytes), std::span(bytes).first(tile.stop)));
  memferry_buffer_release(tile.bytes);

  ASSERT_OK(memferry_buffer_open(folder.write("empty", "").c_str(), false, empty.out(), &error));
  ASSERT_OK(memferry_stream_open(empty, nullptr, stream.out(), &error));
  EXPECT_EQ(memferry_stream_next(stream, &tile, &error), MEMFERRY_END);
}

TEST_F(CAbi, AnEntryGivesItsCopyUntilTheSourceIsInvalidated) {
  for (const char* place : {"local", "packed"}) {
    CBuffer source, part, copy, after;
    CCache cache;
    CEntry entry;
    ASSERT_OK(wrap(bytes, source));
    EXPECT_EQ(memferry_buffer_slice(source, 1, bytes.size(), part.out(), &error), MEMFERRY_INVALID_ARGUMENT);
    ASSERT_OK(memferry_buffer_slice(source, 100, 1, part.out(), &error));
    ASSERT_OK(memferry_cache_create(place, 16 * MiB, true, cache.out(), &error));
    ASSERT_OK(memferry_cache_access(cache, source, entry.out(), &error));
    ASSERT_OK(memferry_entry_wait(entry, MEMFERRY_FOREVER, copy.out(), &error));
    const Bytes before = bytes;
    seen(part)[0] ^= std::byte{1};
    ASSERT_OK(memferry_cache_invalidate(cache, part, &error));
    ASSERT_OK(memferry_entry_wait(entry, 0, after.out(), &error));
    entry.reset(), cache.reset();
    EXPECT_TRUE(same_bytes(seen(copy), before)) << place;
    EXPECT_EQ(memferry_buffer_data(after), bytes.data());
    EXPECT_FALSE(memferry_buffer_is_writable(after));
  }
}

TEST_F(CAbi, AChannelCarriesMessagesAndEnds) {
  const std::string name = "c-abi-" + std::to_string(getpid());
  CSender sender;
  CReceiver receiver;
  const void* data = nullptr;
  std::size_t size = 0;
  ASSERT_OK(memferry_receiver_open(name.c_str(), receiver.out(), &error));
  for (const double timeout : {0.001, 0.0, -1.0})
    EXPECT_EQ(memferry_receiver_pop(receiver, timeout, &data, &size, &error), MEMFERRY_TIMEOUT);
  ASSERT_OK(memferry_sender_open(name.c_str(), 64 * KiB, sender.out(), &error));
  const std::size_t sizes[] = {5, 0, 200'000, 1};
  const std::jthread sending([&] {
    for (const std::size_t length : sizes)
      EXPECT_EQ(memferry_sender_push(sender, bytes.data(), length, 60, nullptr), MEMFERRY_OK);
    EXPECT_EQ(memferry_sender_close(sender, 60, nullptr), MEMFERRY_OK);
  });
  for (const std::size_t length : sizes) {
    ASSERT_OK(memferry_receiver_pop(receiver, 60, &data, &size, &error));
    EXPECT_TRUE(same_bytes({static_cast<const std::byte*>(data), size}, std::span(bytes).first(length)));
  }
  EXPECT_EQ(memferry_receiver_pop(receiver, 60, &data, &size, &error), MEMFERRY_END);
}

TEST_F(CAbi, FramesRoundTripSeekAndShowDamage) {
  bytes.resize(200'000);
  std::fill_n(bytes.begin(), 150'000, std::byte{7});
  for (const char* codec : {"842", "zstd:3"}) {
    CBuffer stored, plain;
    CFrame frame;
    ASSERT_OK(memferry_compress(bytes.data(), bytes.size(), codec, 0, stored.out(), &error));
    const std::span packed = seen(stored);
    EXPECT_LT(packed.size(), 70'000U);
    ASSERT_OK(memferry_decompress(packed.data(), packed.size(), 1, plain.out(), &error));
    EXPECT_TRUE(same_bytes(seen(plain), bytes));
    ASSERT_OK(memferry_frame_open(stored, frame.out(), &error));
    stored.reset();
    EXPECT_EQ(memferry_frame_plain_size(frame), bytes.size());
    Bytes part(50'000);
    ASSERT_OK(memferry_frame_read(frame, part.data(), part.size(), 140'000, 1, &error));
    EXPECT_TRUE(same_bytes(part, std::span(bytes).subspan(140'000, 50'000)));
    packed[packed.size() / 2] ^= std::byte{1};
    EXPECT_EQ(memferry_frame_read(frame, part.data(), part.size(), 140'000, 1, &error), MEMFERRY_IO);
    EXPECT_EQ(error.system_code, EBADMSG);
  }
}

TEST_F(CAbi, Bare842RoundTripsWithinItsBound) {
  bytes.resize(1001);
  Bytes stream(memferry_bound842(bytes.size())), plain(bytes.size());
  std::size_t packed = 0, unpacked = 0;
  ASSERT_OK(memferry_encode842(stream.data(), stream.size(), bytes.data(), bytes.size(), &packed, &error));
  ASSERT_OK(memferry_decode842(plain.data(), plain.size(), stream.data(), packed, &unpacked, &error));
  EXPECT_EQ(unpacked, bytes.size());
  EXPECT_TRUE(same_bytes(plain, bytes));
  EXPECT_LT(memferry_decode842(plain.data(), 1000, stream.data(), packed, &unpacked, &error), 0);
}

}  // namespace
}  // namespace memferry::testing
