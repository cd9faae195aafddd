#pragma once

#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <span>

namespace memferry {

/// Calls pread or pwrite until all of `bytes` are done, since a call may do fewer or be interrupted.
/// Returns how many were done, which is fewer only at the end of the file, or -1 with errno set.
template <class Call, class Byte>
ssize_t whole_io(Call call, int descriptor, std::span<Byte> bytes, std::uint64_t offset) noexcept {
  std::size_t done = 0;
  while (done < bytes.size()) {
    const ssize_t count =
        call(descriptor, &bytes[done], bytes.size() - done, static_cast<off_t>(offset + done));
    if (count == 0) break;
    if (count < 0 && errno != EINTR) return -1;
    if (count > 0) done += static_cast<std::size_t>(count);
  }
  return static_cast<ssize_t>(done);
}

}  // namespace memferry
