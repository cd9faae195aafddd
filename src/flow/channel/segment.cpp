#include "flow/channel/segment.hpp"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <bit>
#include <cerrno>

#include "flow/channel/meeting.hpp"
#include "memferry/base/size.hpp"

namespace memferry::named {
namespace {

constexpr std::uint64_t kLargestRing = GiB;

}  // namespace

void BetweenProcesses::park(const ParkWord& word, std::uint32_t expected, Deadline deadline) {
  if (detail::has_thread_parker()) return nap_in_task(deadline);
  const auto left = std::clamp<Clock::duration>(deadline - Clock::now(), {}, kPeerCheck);
  const timespec timeout{.tv_nsec = std::chrono::nanoseconds(left).count()};
  syscall(SYS_futex, &word, FUTEX_WAIT, expected, &timeout);
}

void BetweenProcesses::wake(const ParkWord& word, int count) noexcept {
  syscall(SYS_futex, &word, FUTEX_WAKE, count);
}

Error corrupt(const std::string& title) {
  return {ErrorKind::io,
          "the shared memory of " + title + " is corrupt, or of another version; open both ends again",
          EBADMSG};
}

Descriptor Segment::create(std::uint64_t capacity, const std::string& title) {
  if (capacity == 0 || capacity > kLargestRing) {
    throw Error::invalid("the capacity of " + title + " must be from 1 B to 1 GiB, not " +
                         format_size(capacity));
  }
  const std::uint64_t size = page_size() + std::bit_ceil(std::max<std::uint64_t>(capacity, page_size()));
  Descriptor memory([] { return memfd_create("memferry-channel", MFD_CLOEXEC | MFD_ALLOW_SEALING); });
  if (!memory || ftruncate(memory.number(), static_cast<off_t>(size)) != 0 ||
      fcntl(memory.number(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    throw Error::system(errno, "cannot make the memory of " + title);
  }
  return memory;
}

Segment::Segment(const Descriptor& memory, bool sends, const std::string& title) {
  const std::size_t page = page_size();
  const int seals = fcntl(memory.number(), F_GET_SEALS);
  struct stat status {};
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstat(memory.number(), &status) != 0) throw corrupt(title);
  capacity_ = status.st_size - page;
  if (!std::has_single_bit(capacity_) || capacity_ < page || capacity_ > kLargestRing) throw corrupt(title);

  // The first mapping reaches past the end of the memory, and the second takes the place of that part.
  const std::size_t length = page + 2 * capacity_;
  void* base = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_SHARED, memory.number(), 0);
  if (base == MAP_FAILED) throw Error::system(errno, "cannot map the memory of " + title);
  base_ = static_cast<std::byte*>(base);
  ring_ = base_ + page;
  if (mmap(ring_ + capacity_, capacity_, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, memory.number(),
           static_cast<off_t>(page)) == MAP_FAILED ||
      madvise(base, length, MADV_DONTFORK) != 0) {
    const int code = errno;
    unmap();
    throw Error::system(code, "cannot map the memory of " + title);
  }
  if (sends) new (base) Header;
}

Segment::~Segment() {
  if (forks_ == detail::fork_count()) unmap();
}

void Segment::unmap() noexcept { munmap(base_, page_size() + 2 * capacity_); }

}  // namespace memferry::named
