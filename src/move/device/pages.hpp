#pragma once

#include <memory>

#include "memory/pages.hpp"

namespace memferry::device {

/// Pages for a driver to pin. Unlike its own, they are at `near`, are huge, and take direct reads.
[[nodiscard]] inline std::shared_ptr<std::byte> own_pages(const Place& near, std::uint64_t size) {
  const std::span pages = map_pages(near, size);
  return {pages.data(), [pages](std::byte*) { unmap_pages(pages); }};
}

}  // namespace memferry::device
