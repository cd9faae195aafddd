#include "c/boundary.hpp"
#include "memferry/cache/array_stream.hpp"

using namespace memferry;
using namespace memferry::c;

struct memferry_stream {
  ArrayStream tiles;
  std::uint64_t row_size;
};

// A field that was added in padding would not change struct_size.
static_assert(offsetof(memferry_stream_options, to) + sizeof(const char*) == sizeof(memferry_stream_options));

namespace {

StreamedArray rows_of(const memferry_buffer& source, std::uint64_t row_size) {
  const Region& bytes = source.region;
  if (bytes.size % row_size != 0) {
    throw Error::invalid(std::to_string(bytes.size) + " bytes are not whole rows of " +
                         std::to_string(row_size));
  }
  const std::uint64_t rows = bytes.size / row_size;
  if (source.data == nullptr && !bytes.place->addressable)
    return PackedArray(bytes, {.item_size = row_size, .shape = {rows}});
  return ArrayView{.data = source.data,
                   .item_size = row_size,
                   .shape = {rows},
                   .strides = {static_cast<std::int64_t>(row_size)},
                   .writable = bytes.writable,
                   .owner = bytes.owner};
}

}  // namespace

memferry_status memferry_stream_open(const memferry_buffer* source, const memferry_stream_options* options,
                                     memferry_stream** stream, memferry_error* error) {
  return guarded(error, [&] {
    if (options != nullptr && options->struct_size != sizeof *options) {
      throw Error::invalid(
          "the stream's options have a struct_size of " + std::to_string(options->struct_size) +
          "; set it to sizeof(memferry_stream_options), and use no later header than " + MEMFERRY_VERSION);
    }
    const memferry_stream_options given = options == nullptr ? memferry_stream_options{} : *options;
    const std::uint64_t row_size = std::max<std::uint64_t>(given.row_size, 1);
    StreamOptions chosen{.budget = given.budget,
                         .tile = given.tile,
                         .halo = given.halo,
                         .write_back = given.write_back,
                         .copy = given.copy,
                         .to = given.to == nullptr ? "" : given.to};
    *stream = new memferry_stream{ArrayStream::of({rows_of(*source, row_size)}, std::move(chosen)), row_size};
  });
}

memferry_status memferry_stream_next(memferry_stream* stream, memferry_tile* tile, memferry_error* error) {
  return guarded(error, [&] {
    const std::optional<Step> step = stream->tiles.next();
    if (!step) return MEMFERRY_END;
    const ArrayView& view = step->tiles[0];
    const Region visible{&host_place(), view.data, 0, view.shape[0] * stream->row_size,
                         view.writable, view.owner};
    *tile = {handle_of(step->on_device.empty() ? visible : step->on_device[0]), step->rows.start,
             step->rows.stop, step->halo_before};
    return MEMFERRY_OK;
  });
}

memferry_status memferry_stream_close(memferry_stream* stream, memferry_error* error) {
  return guarded(error, [&] { stream->tiles.close(); });
}

void memferry_stream_release(memferry_stream* stream) { delete stream; }
