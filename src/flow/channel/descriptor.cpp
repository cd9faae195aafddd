#include "flow/channel/descriptor.hpp"

#include <unistd.h>

#include <mutex>
#include <vector>

#include "base/fork_gate.hpp"
#include "memferry/base/detail/fork.hpp"

namespace memferry::named {
namespace {

struct OpenDescriptors {
  std::mutex mutex;  // Guards the numbers, and is held across a fork.
  std::vector<int> numbers;
};

// Never destroyed, since an end may outlive main().
OpenDescriptors& open_descriptors = *new OpenDescriptors;

[[maybe_unused]] const int kCloseInChild =
    lock_across_fork([] { open_descriptors.mutex.lock(); }, [] { open_descriptors.mutex.unlock(); },
                     [] {
                       for (const int number : open_descriptors.numbers) close(number);
                       open_descriptors.numbers.clear();
                       open_descriptors.mutex.unlock();
                     });

}  // namespace

Descriptor::Descriptor(const std::function<int()>& open) : forks_(detail::fork_count()) {
  const std::lock_guard lock(open_descriptors.mutex);
  open_descriptors.numbers.push_back(-1);
  number_ = open_descriptors.numbers.back() = open();
  if (number_ < 0) open_descriptors.numbers.pop_back();
}

Descriptor::~Descriptor() {
  if (number_ < 0 || forks_ != detail::fork_count()) return;
  const std::lock_guard lock(open_descriptors.mutex);
  std::erase(open_descriptors.numbers, number_);
  close(number_);
}

}  // namespace memferry::named
