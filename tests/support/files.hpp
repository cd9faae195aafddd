// Files in a known state of the page cache.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>

#include "memferry/base/size.hpp"
#include "support/support.hpp"

namespace memferry::testing {

inline void evict(int descriptor) {
  fdatasync(descriptor);
  posix_fadvise(descriptor, 0, 0, POSIX_FADV_DONTNEED);
}

/// A whole file, mapped. It starts out cold.
class Mapped {
 public:
  explicit Mapped(const std::filesystem::path& path, int flags = MAP_SHARED)
      : descriptor_(open(path.c_str(), O_RDWR | O_CLOEXEC)) {
    evict(descriptor_);
    const std::size_t size = std::filesystem::file_size(path);
    bytes_ = {static_cast<std::byte*>(mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, descriptor_, 0)),
              size};
  }
  Mapped(const Mapped&) = delete;
  ~Mapped() {
    munmap(bytes_.data(), bytes_.size());
    close(descriptor_);
  }

  [[nodiscard]] std::span<std::byte> bytes() const { return bytes_; }

  [[nodiscard]] std::size_t resident_bytes() const {
    std::vector<unsigned char> pages(round_up(bytes_.size(), page_size()) / page_size());
    mincore(bytes_.data(), bytes_.size(), pages.data());
    return std::ranges::count_if(pages, [](unsigned char page) { return (page & 1) != 0; }) * page_size();
  }

 private:
  int descriptor_;
  std::span<std::byte> bytes_;
};

}  // namespace memferry::testing
