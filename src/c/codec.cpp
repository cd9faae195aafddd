#include "c/boundary.hpp"
#include "memferry/codec/842.hpp"
#include "memferry/codec/frame.hpp"
#include "memferry/move/parallel.hpp"

using namespace memferry;
using namespace memferry::c;

struct memferry_frame : Frame {
  using Frame::Frame;
};

namespace {

memferry_buffer* handle_of_bytes(std::vector<std::byte> bytes) {
  const auto kept = std::make_shared<std::vector<std::byte>>(std::move(bytes));
  return handle_of(Region::of(std::span(*kept), kept));
}

}  // namespace

memferry_status memferry_compress(const void* plain, size_t size, const char* codec, unsigned threads,
                                  memferry_buffer** frame, memferry_error* error) {
  return guarded(error, [&] {
    const FrameOptions options{.codec = Codec::parse(codec), .parallel = on_threads(threads)};
    *frame = handle_of_bytes(compress(span_at(plain, size), options));
  });
}

memferry_status memferry_decompress(const void* frame, size_t size, unsigned threads, memferry_buffer** plain,
                                    memferry_error* error) {
  return guarded(error,
                 [&] { *plain = handle_of_bytes(decompress(span_at(frame, size), on_threads(threads))); });
}

memferry_status memferry_frame_open(const memferry_buffer* stored, memferry_frame** frame,
                                    memferry_error* error) {
  return guarded(error, [&] { *frame = new memferry_frame(stored->region); });
}

uint64_t memferry_frame_plain_size(const memferry_frame* frame) { return frame->plain_size(); }

memferry_status memferry_frame_read(const memferry_frame* frame, void* plain, size_t size, uint64_t offset,
                                    unsigned threads, memferry_error* error) {
  return guarded(error, [&] { frame->read(span_at(plain, size), offset, on_threads(threads)); });
}

void memferry_frame_release(memferry_frame* frame) { delete frame; }

size_t memferry_bound842(size_t size) { return bound842(size); }

memferry_status memferry_encode842(void* stream, size_t room, const void* plain, size_t size, size_t* written,
                                   memferry_error* error) {
  return guarded(error, [&] { *written = encode842(span_at(stream, room), span_at(plain, size)); });
}

memferry_status memferry_decode842(void* plain, size_t room, const void* stream, size_t size, size_t* written,
                                   memferry_error* error) {
  return guarded(error, [&] { *written = decode842(span_at(plain, room), span_at(stream, size)); });
}
