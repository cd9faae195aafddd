// A few long tasks: each compresses one piece of a text with zlib.
#pragma once

#include <zlib.h>

#include <stdexcept>
#include <string_view>
#include <vector>

namespace example {

template <class Allocator>
std::vector<char, Allocator> compress_piece(std::string_view piece, const Allocator& allocator) {
  uLongf size = compressBound(piece.size());
  std::vector<char, Allocator> packed(size, allocator);
  const int status = compress2(reinterpret_cast<Bytef*>(packed.data()), &size,
                               reinterpret_cast<const Bytef*>(piece.data()), piece.size(), Z_BEST_SPEED);
  if (status != Z_OK) throw std::runtime_error(zError(status));
  packed.resize(size);
  return packed;
}

}  // namespace example
