#include <algorithm>
#include <cstdlib>

#include "memferry/topology/machine.hpp"
#include "move/device/allocation.hpp"
#include "move/device/parts.hpp"

namespace memferry::device {
namespace {

// For each direction, enough for eight threads to fill a chunk each while as many wait for the link.
constexpr std::uint64_t kUsualStaging = 64 * MiB;

class PinnedMemory {
 public:
  PinnedMemory(Api api, std::shared_ptr<PinnedRanges> ranges, Region bytes)
      : api_(api), ranges_(std::move(ranges)), bytes_(std::move(bytes)) {
    const std::lock_guard lock(ranges_->mutex);
    ranges_->sizes[bytes_.address()] = bytes_.size;
    ranges_->total += bytes_.size;
  }
  PinnedMemory(const PinnedMemory&) = delete;
  PinnedMemory& operator=(const PinnedMemory&) = delete;

  ~PinnedMemory() {
    if (inherited(api_)) return;
    const std::lock_guard lock(ranges_->mutex);
    ranges_->sizes.erase(bytes_.address());
    ranges_->total -= bytes_.size;
  }

 private:
  Api api_;
  std::shared_ptr<PinnedRanges> ranges_;
  Region bytes_;
};

StageRing ring_of(Device& device) {
  return {[&device](std::uint64_t size) { return device.pinned(size).region(); }, staging_limit() / 2};
}

}  // namespace

const Place& host_near(const DeviceInfo& info) {
  const auto places = Machine::current().places();
  const auto near = std::ranges::find(places, info.near_node, &Place::node);
  return near != places.end() ? *near : Machine::current().find("local");
}

std::uint64_t staging_limit() {
  const char* setting = std::getenv("MEMFERRY_STAGING");
  if (setting == nullptr || *setting == '\0') return kUsualStaging;
  try {
    if (const std::uint64_t limit = parse_size(setting); limit >= 2 * StageRing::kChunk) return limit;
  } catch (const Error&) {
    // The message below names the setting.
  }
  throw Error::invalid("MEMFERRY_STAGING is '" + std::string(setting) + "', but must be a size of at least " +
                       format_size(2 * StageRing::kChunk));
}

bool PinnedRanges::hold(std::span<const std::byte> bytes) {
  const std::lock_guard lock(mutex);
  const auto after = sizes.upper_bound(bytes.data());
  if (after == sizes.begin()) return false;
  const auto [start, size] = *std::prev(after);
  return bytes.data() + bytes.size() <= start + size;
}

Device::Parts::Parts(Device& device, std::unique_ptr<Context> opened)
    : context(std::move(opened)),
      queues{context->make_queue(), context->make_queue(), context->make_queue()},
      pool(*context, device.place()),
      uploads(ring_of(device)),
      downloads(ring_of(device)) {}

Device::Device(const Place& place, DeviceInfo info, std::unique_ptr<Context> context)
    : place_(place), info_(std::move(info)), parts_(std::make_unique<Parts>(*this, std::move(context))) {}

Device::~Device() = default;

Device::Parts& Device::parts() const {
  refuse_if_inherited(api());
  return *parts_;
}

Context& Device::context() const { return *parts().context; }

Queue& Device::queue(Lane lane) const { return *parts().queues[static_cast<int>(lane)]; }

Buffer Device::allocate(std::uint64_t size) {
  if (size == 0) return {place_, 0};
  const MemoryPool::Block block = parts().pool.take(size);
  const auto allocation = Allocation::adopt(shared_from_this(), block.memory, block.size);
  return {Region{&place_, allocation.get(), 0, size, true, allocation}, nullptr};
}

Buffer Device::pinned(std::uint64_t size) {
  const Place& near = host_near(info_);
  if (size == 0) return {near, 0};
  // Pinning touches every page, so asking for too much would end in the OOM killer and not in an error.
  if (size > StageRing::kChunk && size > Machine::current().available_memory()) {
    throw Error(ErrorKind::out_of_memory,
                "cannot pin " + format_size(size) + ", since only " +
                    format_size(Machine::current().available_memory()) + " of memory is free",
                ENOMEM);
  }
  Region bytes = context().pin(near, round_up(size, page_size()));
  std::byte* data = bytes.address();
  const Place* place = bytes.place;
  auto owner = std::make_shared<PinnedMemory>(api(), parts().pinned, std::move(bytes));
  return {Region{place, data, 0, size, true, std::move(owner)}, data};
}

std::shared_ptr<const Kernel> Device::kernel(const std::string& source, const std::string& name) {
  const std::lock_guard lock(parts().build_mutex);
  std::shared_ptr<const Kernel>& kernel = parts().kernels[{name, source}];
  if (!kernel) {
    kernel = context().build(source, name);
    // A compiler registers exit handlers of its own.
    settle_at_exit();
  }
  return kernel;
}

}  // namespace memferry::device
