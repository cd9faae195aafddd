#pragma once

#include <memory>
#include <optional>
#include <span>

#include "memferry/memory/file.hpp"

namespace memferry {

/// Addresses recognised as part of a mapped file, such as np.memmap's or Arrow's.
class FileMapping {
 public:
  /// Nothing if `bytes` are not one run of one file, or if that file cannot be opened again. A file that
  /// was deleted or replaced is found while the process has a descriptor for it.
  /// A buffer at a pmem place counts as memory, not as a file.
  /// It opens the file, and closing any descriptor drops the process's fcntl locks on that file.
  /// Throws if the process is out of descriptors.
  [[nodiscard]] static std::optional<FileMapping> find(std::span<const std::byte> bytes,
                                                       File::Access access = File::Access::read);

  [[nodiscard]] File& file() const noexcept { return *file_; }

  /// Where `bytes` lie in the file. Requires them to be within those given to find().
  [[nodiscard]] Extent extent_of(std::span<const std::byte> bytes) const noexcept;

  /// Whether reading the file gives what reading `bytes` gives. A private mapping's changed pages differ.
  [[nodiscard]] bool file_holds(std::span<const std::byte> bytes) const;

  /// Whether stores through the mapping reach the file.
  [[nodiscard]] bool shared() const noexcept { return shared_; }

 private:
  std::shared_ptr<File> file_;
  std::uintptr_t address_of_byte_zero_ = 0;
  bool shared_ = false;
};

}  // namespace memferry
