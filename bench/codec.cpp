// One file of data, packed in chunks by 842 and its peers, and in frames beside the bare libraries.
#include <dlfcn.h>
#include <lz4.h>
#include <zstd.h>

#include <atomic>
#include <fstream>

#include "codec/842/reference.hpp"
#include "harness.hpp"
#include "memferry/codec/842.hpp"
#include "memferry/codec/frame_stream.hpp"
#include "team.hpp"

namespace {

using Bytes = std::span<std::byte>;
using Input = std::span<const std::byte>;
// Every codec is given its chunks in the form that 842 takes.
using Chunks = std::span<mf::Chunk842>;
using Coder = std::function<void(Chunks)>;

struct Contender {
  std::string who;
  Coder encode, decode;
  std::size_t chunk_size = mf::kDefaultChunkSize;
  std::size_t most = SIZE_MAX;  // A slow one gets only so much of the data.
};

Coder one_by_one(const std::function<std::size_t(Bytes, Input)>& code) {
  return [code](Chunks chunks) {
    for (mf::Chunk842& chunk : chunks) chunk.size = code(chunk.out, chunk.in);
  };
}

Contender ibm842(const std::string& who) {
  return {who, [](Chunks chunks) { mf::encode842(chunks); }, [](Chunks chunks) { mf::decode842(chunks); }};
}

Contender ibm842_by_chunk() {
  return {"memferry, a chunk a call", one_by_one([](Bytes out, Input in) { return mf::encode842(out, in); }),
          one_by_one([](Bytes out, Input in) { return mf::decode842(out, in); })};
}

Contender reference() {
  return {.who = "memferry, reference",
          .encode = [](Chunks chunks) { std::ranges::for_each(chunks, mf::x842::reference::encode); },
          .decode = [](Chunks chunks) { std::ranges::for_each(chunks, mf::x842::reference::decode); },
          .most = 2 * mf::kDefaultChunkSize};
}

Coder shared_by(bench::Team& team, const Coder& coder) {
  return [&team, coder](Chunks chunks) {
    std::atomic<std::size_t> next = 0;
    team.run([&](unsigned) {
      for (std::size_t at = 0; (at = next.fetch_add(mf::kBatch842)) < chunks.size();) {
        coder(chunks.subspan(at, std::min(mf::kBatch842, chunks.size() - at)));
      }
    });
  };
}

Contender lz4() {
  const auto by = [](auto* function) {
    return one_by_one([function](Bytes out, Input in) {
      return function(reinterpret_cast<const char*>(in.data()), reinterpret_cast<char*>(out.data()),
                      static_cast<int>(in.size()), static_cast<int>(out.size()));
    });
  };
  return {"LZ4", by(LZ4_compress_default), by(LZ4_decompress_safe)};
}

Contender zstd() {
  const std::shared_ptr<ZSTD_CCtx> packer(ZSTD_createCCtx(), ZSTD_freeCCtx);
  const std::shared_ptr<ZSTD_DCtx> unpacker(ZSTD_createDCtx(), ZSTD_freeDCtx);
  return {"zstd -1", one_by_one([packer](Bytes out, Input in) {
            return ZSTD_compressCCtx(packer.get(), out.data(), out.size(), in.data(), in.size(), 1);
          }),
          one_by_one([unpacker](Bytes out, Input in) {
            return ZSTD_decompressDCtx(unpacker.get(), out.data(), out.size(), in.data(), in.size());
          })};
}

// With LZ4 and a shuffle, on one thread. It takes all the data at once, and cuts its own blocks.
// Debian has no such library, so it is the one in Blosc2's Python package.
Contender blosc2(const std::string& path, int item_size, std::size_t size) {
  void* const library = dlopen(path.c_str(), RTLD_NOW);
  bench::require(library != nullptr, "cannot load " + path);
  const auto find = [&]<class Function>(const char* name, Function*& function) {
    function = reinterpret_cast<Function*>(dlsym(library, name));
    bench::require(function != nullptr, path + " has no " + name);
  };
  void (*init)() = nullptr;
  int (*set_compressor)(const char*) = nullptr;
  int (*compress)(int level, int shuffle, int item_size, const void*, int, void*, int) = nullptr;
  int (*decompress)(const void*, int, void*, int) = nullptr;
  find("blosc2_init", init);
  find("blosc1_set_compressor", set_compressor);
  find("blosc2_compress", compress);
  find("blosc2_decompress", decompress);
  init();
  bench::require(set_compressor("lz4") >= 0, path + " has no LZ4");
  return {"Blosc2", one_by_one([=](Bytes out, Input in) {
            return compress(5, item_size > 1 ? 1 : 0, item_size, in.data(), static_cast<int>(in.size()),
                            out.data(), static_cast<int>(out.size()));
          }),
          one_by_one([=](Bytes out, Input in) {
            return decompress(in.data(), static_cast<int>(in.size()), out.data(),
                              static_cast<int>(out.size()));
          }),
          size};
}

Contender frame(const std::string& who, mf::Codec codec, std::size_t size) {
  return {who, one_by_one([codec](Bytes out, Input in) {
            mf::FrameWriter writer({.codec = codec});
            const std::size_t written = writer.write(out, in);
            return written + writer.finish(out.subspan(written));
          }),
          one_by_one([](Bytes out, Input in) {
            mf::Frame(mf::Region::of(in)).read(out, 0);
            return out.size();
          }),
          size};
}

// All contenders use the same buffers, so none has more of the cache.
class Track {
 public:
  explicit Track(const std::string& path)
      : plain_(std::filesystem::file_size(path)),
        stored_(room_for(plain_.size()) + mf::MiB),
        again_(plain_.size()) {
    std::ifstream(path, std::ios::binary).read(reinterpret_cast<char*>(plain_.data()), std::ssize(plain_));
  }

  [[nodiscard]] std::size_t size() const { return plain_.size(); }

  void race(const std::string& title, const std::vector<Contender>& contenders, std::uint64_t rounds) {
    std::vector<std::function<void()>> turns;
    for (const Contender& contender : contenders) {
      std::ranges::fill(again_, std::byte{0x5A});
      const Lap checked = lap(contender);
      bench::require(std::ranges::equal(checked.plain, std::span(again_).first(checked.plain.size())),
                     contender.who + " does not give back the " + title);
      turns.emplace_back([&] {
        const Lap timed = lap(contender);
        const auto bytes = static_cast<double>(timed.plain.size());
        bench::print_sample(title + ", encode", contender.who, "MB/s", bytes / timed.encoding / 1e6);
        if (timed.plain.size() == size()) {
          bench::print_sample(title + ", encode", contender.who, "% size", 100 * timed.stored / bytes);
        }
        bench::print_sample(title + ", decode", contender.who, "MB/s", bytes / timed.decoding / 1e6);
      });
    }
    bench::take_turns(rounds, turns);
  }

 private:
  struct Lap {
    Input plain;
    double stored = 0, encoding = 0, decoding = 0;
  };

  static std::size_t room_for(std::size_t size) { return size + size / 8; }

  Lap lap(const Contender& contender) {
    Lap lap{.plain = std::span(plain_).first(std::min(size(), contender.most))};
    std::vector<mf::Chunk842> packing, unpacking;
    for (std::size_t at = 0; at < lap.plain.size(); at += contender.chunk_size) {
      const Input chunk = lap.plain.subspan(at, std::min(contender.chunk_size, lap.plain.size() - at));
      const Bytes rest = std::span(stored_).subspan(room_for(at));
      const bool is_last = at + chunk.size() == lap.plain.size();
      packing.push_back({.out = is_last ? rest : rest.first(room_for(chunk.size())), .in = chunk});
    }
    lap.encoding = bench::timed([&] { contender.encode(packing); }).wall;
    for (const mf::Chunk842& chunk : packing) {
      bench::require(chunk.size <= chunk.out.size(), contender.who + " failed to pack");
      const Bytes out = std::span(again_).subspan(chunk.in.data() - plain_.data(), chunk.in.size());
      unpacking.push_back({.out = out, .in = chunk.out.first(chunk.size)});
      lap.stored += static_cast<double>(chunk.size);
    }
    lap.decoding = bench::timed([&] { contender.decode(unpacking); }).wall;
    return lap;
  }

  std::vector<std::byte> plain_, stored_, again_;
};

void run(const bench::Arguments& arguments) {
  Track track(arguments.text("file"));
  const std::string kind = arguments.text("kind");
  const std::uint64_t rounds = arguments.number("rounds");

  bench::Team team(2);
  const Contender ours = ibm842("memferry");
  const auto item_size = static_cast<unsigned>(arguments.number("item_size"));
  std::vector<Contender> contenders{
      ours,
      {"memferry, 2 threads", shared_by(team, ours.encode), shared_by(team, ours.decode)},
      ibm842_by_chunk(),
      reference(),
      frame("memferry, lz4 and shuffle", {.method = mf::Method::lz4, .shuffle = item_size}, track.size()),
      frame("memferry, auto", {.method = mf::Method::automatic, .shuffle = item_size}, track.size()),
      lz4(),
      zstd()};
  for (const std::string& path : arguments.texts("blosc2")) {
    contenders.push_back(blosc2(path, static_cast<int>(item_size), track.size()));
  }
  track.race(kind, contenders, rounds);

  if (arguments.number("frames") != 0) {
    track.race(kind + " in an lz4 frame", {frame("memferry", {mf::Method::lz4}, track.size()), lz4()},
               rounds);
    track.race(kind + " in a zstd frame", {frame("memferry", {mf::Method::zstd}, track.size()), zstd()},
               rounds);
  }
}

}  // namespace

int main(int count, char** words) { return bench::run(count, words, run); }
