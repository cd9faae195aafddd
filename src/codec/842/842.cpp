#include "memferry/codec/842.hpp"

#include <string>

#include "base/process.hpp"
#include "codec/842/nx.hpp"
#include "codec/842/nx_header.hpp"
#include "memferry/base/error.hpp"

namespace memferry {
namespace {

PerProcess<x842::NxOrCpu> nx_or_cpu;

}  // namespace

std::string_view describe(Fault842 fault) noexcept {
  switch (fault) {
    case Fault842::none:
      return "the 842 stream is sound";
    case Fault842::no_room:
      return "the 842 output does not fit in the room given";
    case Fault842::truncated:
      return "the 842 stream stops before its end mark and CRC";
    case Fault842::bad_template:
      return "the 842 stream holds a template that the format does not have";
    case Fault842::bad_index:
      return "the 842 stream holds an index or a repeat that reaches before its start";
    case Fault842::bad_crc:
      return "the 842 stream fails its CRC";
    case Fault842::bad_header:
      return "the 842 stream does not match its NX header";
  }
  return "the 842 stream has an unknown fault";
}

void encode842(std::span<Chunk842> chunks) { nx_or_cpu.get().encode(chunks); }

void decode842(std::span<Chunk842> chunks) {
  nx_or_cpu.get().decode(chunks);
  // A header reads as a template that does not exist.
  for (Chunk842& chunk : chunks) {
    if (x842::has_nx_header(chunk.in)) x842::decode_groups(chunk);
  }
}

std::size_t encode842(std::span<std::byte> stream, std::span<const std::byte> plain) {
  Chunk842 chunk{.out = stream, .in = plain};
  encode842({&chunk, 1});
  if (chunk.fault == Fault842::none) return chunk.size;
  throw Error::invalid("the 842 stream of " + std::to_string(plain.size()) + " bytes does not fit in " +
                       std::to_string(stream.size()) + "; give it " + std::to_string(bound842(plain.size())));
}

std::size_t decode842(std::span<std::byte> plain, std::span<const std::byte> stream) {
  Chunk842 chunk{.out = plain, .in = stream};
  decode842({&chunk, 1});
  if (chunk.fault == Fault842::none) return chunk.size;
  if (chunk.fault == Fault842::no_room) {
    throw Error::invalid("the 842 stream holds more than " + std::to_string(plain.size()) +
                         " bytes; allow a larger size, unless the stream is damaged");
  }
  throw Error(ErrorKind::io,
              std::string(describe(chunk.fault)) + "; it is damaged, or is not a bare 842 stream", EBADMSG);
}

}  // namespace memferry
