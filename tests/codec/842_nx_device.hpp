// Stands in for /dev/crypto with Linux's NX driver behind it. It reads requests by their offsets, not through
// the library's structs, and fails the test on any that breaks a rule.
#pragma once

#include <fcntl.h>

#include <map>
#include <mutex>

#include "codec/842/bits.hpp"
#include "codec/842/cryptodev.hpp"
#include "codec/842_support.hpp"
#include "memferry/base/size.hpp"

namespace memferry::testing {

/// What the driver makes of `plain` when a rule is broken: a header, and a group for each `limit` bytes.
inline Bytes with_nx_header(std::span<const std::byte> plain, std::size_t limit) {
  const std::size_t count = (plain.size() + limit - 1) / limit;
  std::vector<std::pair<std::uint64_t, unsigned>> header{{0xF842, 16}, {-plain.size() % 8, 16}, {count, 8}};
  Bytes output(5 + 10 * count), whole(plain.begin(), plain.end());
  whole.resize(round_up(plain.size(), 8));
  for (std::size_t at = 0, end = 0; at < whole.size(); at += limit, end = output.size()) {
    const auto part = std::span(whole).subspan(at, std::min(limit, whole.size() - at));
    const Bytes stream = packed_842(part);
    output.resize(round_up(output.size(), 128));
    header.insert(header.end(), {{output.size() - end, 16}, {stream.size(), 32}, {part.size(), 32}});
    output.insert(output.end(), stream.begin(), stream.end());
  }
  std::ranges::copy(stream_of(header), output.begin());
  return output;
}

class NxDevice final : public x842::cryptodev::Calls {
 public:
  enum class Module { absent, stock, software, hardware };

  Module module = Module::hardware;
  std::size_t limit = 65536;
  int failure = 0;  // What every run fails with, if anything.
  std::size_t opened = 0, runs = 0, chunks = 0, headers = 0;

  ~NxDevice() override { EXPECT_TRUE(files_.empty()) << "a descriptor is still open"; }

  int open(const char* path, int flags) override {
    const std::scoped_lock lock(mutex_);
    EXPECT_STREQ(path, "/dev/crypto");
    EXPECT_EQ(flags, O_RDWR | O_CLOEXEC);
    if (module == Module::absent) return refuse(ENOENT);
    return files_.emplace(++opened, 0).first->first;
  }

  int close(int descriptor) override {
    const std::scoped_lock lock(mutex_);
    EXPECT_EQ(files_.at(descriptor), 0U) << "a session is still open";
    files_.erase(descriptor);
    return 0;
  }

  int ioctl(int descriptor, unsigned long request, void* argument) override {
    const std::scoped_lock lock(mutex_);
    if (module == Module::stock) return refuse(EINVAL);
    auto* const fields = static_cast<char*>(argument);
    std::uint32_t& session = files_.at(descriptor);
    if (request == _IOWR('c', 102, char[48])) {
      EXPECT_EQ(x842::load<std::uint64_t>(fields), 0U) << "a cipher or a MAC";
      EXPECT_EQ(x842::load<std::uint32_t>(fields + 8), 65U);
      x842::store(fields + 40, session = 1000 + descriptor);
      return 0;
    }
    EXPECT_EQ(x842::load<std::uint32_t>(fields), session);
    if (request == _IOWR('c', 104, char[80])) return run(fields);
    if (request == _IOWR('c', 107, char[396])) {
      std::snprintf(fields + 4 + 5 * 64, 64, module == Module::hardware ? "842-nx" : "842-generic");
    } else {
      EXPECT_EQ(request, _IOW('c', 103, char[4]));
      session = 0;
    }
    return 0;
  }

 private:
  static int refuse(int code) {
    errno = code;
    return -1;
  }

  int run(const char* fields) {
    using x842::load;
    const bool encodes = load<std::uint16_t>(fields + 4) == 0;
    const auto count = load<std::uint32_t>(fields + 48);
    const auto in_size = load<std::uint32_t>(fields + 8), out_size = load<std::uint32_t>(fields + 12);
    const auto* sizes = load<std::uint32_t*>(fields + 56);
    auto* const rooms = load<std::uint32_t*>(fields + 64);
    EXPECT_TRUE(count >= 1 && count <= 64 && in_size % count == 0 && out_size % count == 0);
    EXPECT_LE(std::max(in_size, out_size) / count, 128 * KiB);
    ++runs;
    for (std::size_t i = 0; i < count; ++i) {
      if (failure != 0) return refuse(failure);
      Chunk842 chunk{.out = {load<std::byte*>(fields + 24) + out_size / count * i, rooms[i]},
                     .in = {load<std::byte*>(fields + 16) + in_size / count * i, sizes[i]}};
      EXPECT_TRUE(sizes[i] <= in_size / count && rooms[i] <= out_size / count);
      for (const std::span<const std::byte> end : {chunk.in, std::span<const std::byte>(chunk.out)}) {
        EXPECT_EQ(reinterpret_cast<std::uintptr_t>(end.data()) % 128, 0U);
        EXPECT_TRUE(end.size() >= 8 && end.size() % 8 == 0) << end.size();
      }
      encodes ? encode(chunk) : x842::reference::decode(chunk);
      if (chunk.fault != Fault842::none && chunk.fault != Fault842::no_room) return refuse(EINVAL);
      load<std::int32_t*>(fields + 72)[i] = chunk.fault == Fault842::none ? 0 : -ENOSPC;
      rooms[i] = static_cast<std::uint32_t>(chunk.size);
      ++chunks;
    }
    return 0;
  }

  void encode(Chunk842& chunk) {
    const bool breaks_rule = std::max(chunk.in.size(), chunk.out.size()) > limit;
    headers += breaks_rule ? 1 : 0;
    const Bytes output = breaks_rule ? with_nx_header(chunk.in, limit) : packed_842(chunk.in);
    if (output.size() > chunk.out.size()) {
      chunk.fault = Fault842::no_room;
    } else {
      chunk.size = std::ranges::copy(output, chunk.out.begin()).out - chunk.out.begin();
    }
  }

  std::mutex mutex_;
  std::map<int, std::uint32_t> files_;  // Each descriptor's session.
};

}  // namespace memferry::testing
