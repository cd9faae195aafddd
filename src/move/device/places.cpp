// The "gpu" and "cl" kinds of place, and the Device behind each.
#include <algorithm>
#include <deque>
#include <list>

#include "move/device/allocation.hpp"
#include "move/device/parts.hpp"
#include "topology/text.hpp"

namespace memferry {
namespace device {
namespace {

// Contexts of the program's that stay open between its copies, since their queues and stages are slow to
// make.
constexpr std::size_t kRecentContexts = 2;

class DeviceKind final : public PlaceKind {
 public:
  DeviceKind(Api api, std::string kind) : api_(api), kind_(std::move(kind)) {}

  [[nodiscard]] Driver& driver() const {
    refuse_if_inherited(api_);
    return api_ == Api::cuda ? cuda_driver() : opencl_driver();
  }

  const Place& find(std::string_view argument) override {
    const std::string name = kind_ + (argument.empty() ? "" : ":") + std::string(argument);
    try {
      const std::vector<DeviceInfo>& devices = driver().devices();
      const auto number = argument.empty() ? 0 : topology::to_number(argument).value_or(devices.size());
      if (number < devices.size()) return slot(number).place;
      std::string names;
      for (const DeviceInfo& info : devices) names += ", " + info.place + " (" + info.model + ")";
      throw Error(ErrorKind::unavailable, "this machine has " + names.substr(2));
    } catch (const Error& error) {
      throw Error(error.kind(), "no place " + name + ": " + error.what());
    }
  }

  Buffer allocate(const Place& place, std::uint64_t size, BufferOptions /*options*/) override {
    return device_at(place)->allocate(size);
  }

  [[nodiscard]] unsigned number_of(const Place& place) const {
    const std::vector<DeviceInfo>& devices = driver().devices();
    const auto found = std::ranges::find(devices, place.name, &DeviceInfo::place);
    if (found == devices.end()) throw Error::invalid(place.name + " is not a place of this machine");
    return found - devices.begin();
  }

  std::shared_ptr<Device> open(unsigned number, void* context = nullptr) {
    Slot& own = slot(number);
    // A Device must not be destroyed under the lock.
    std::shared_ptr<Device> evicted;
    const std::lock_guard lock(mutex_);
    if (own.device && (context == nullptr || context == own.device->context().native().context)) {
      return own.device;
    }
    std::erase_if(foreign_, [](const auto& entry) { return entry.second.expired(); });
    std::shared_ptr<Device> device = context == nullptr ? nullptr : foreign_[context].lock();
    if (device) return device;
    device = std::make_shared<Device>(own.place, driver().devices()[number], driver().open(number, context));
    if (own.opened++ == 0) settle_at_exit();
    if (context == nullptr) return own.device = device;
    foreign_[context] = device;
    recent_.push_back(device);
    if (recent_.size() > kRecentContexts) {
      evicted = std::move(recent_.front());
      recent_.pop_front();
    }
    return device;
  }

  Region wrap(void* memory, Extent part, std::shared_ptr<const void> owner) {
    const Foreign foreign = driver().identify(memory, part);
    const auto allocation = Allocation::wrap(open(foreign.number, foreign.context), foreign);
    // Memory that nothing keeps alive is lent. A null owner says so, and can still hold the handle.
    const void* alive = owner || foreign.retained ? allocation.get() : nullptr;
    using Owners = std::pair<std::shared_ptr<const void>, std::shared_ptr<Allocation>>;
    return {&allocation->device()->place(),
            allocation.get(),
            foreign.offset,
            part.size,
            foreign.writable,
            {std::make_shared<Owners>(std::move(owner), allocation), alive}};
  }

 private:
  struct Slot {
    Place place;
    std::shared_ptr<Device> device;
    std::size_t opened = 0;
  };

  Slot& slot(std::size_t number) {
    const std::vector<DeviceInfo>& devices = driver().devices();
    const std::lock_guard lock(mutex_);
    while (slots_.size() <= number) {
      const DeviceInfo& info = devices[slots_.size()];
      slots_.push_back(
          {{.name = info.place, .kind = kind_, .capacity = info.capacity, .cpus = host_near(info).cpus}});
    }
    return slots_[number];
  }

  const Api api_;
  const std::string kind_;
  std::mutex mutex_;  // Guards the rest. A forked child is refused before it could take it.
  std::deque<Slot> slots_;
  std::map<void*, std::weak_ptr<Device>> foreign_;
  std::list<std::shared_ptr<Device>> recent_;
};

DeviceKind& registered(Api api, const std::string& name) {
  auto kind = std::make_unique<DeviceKind>(api, name);
  DeviceKind& kept = *kind;
  register_place_kind(name, std::move(kind));
  return kept;
}

// NOLINTBEGIN(bugprone-throwing-static-initialization): only if there is no memory as the library loads.
DeviceKind& gpus = registered(Api::cuda, "gpu");
DeviceKind& cls = registered(Api::opencl, "cl");
// NOLINTEND(bugprone-throwing-static-initialization)

DeviceKind& kind_of(const Place& place) {
  if (!is_device(place))
    throw Error::invalid(place.name + " is not a device; name one such as gpu:0 or cl:0");
  return place.kind == "gpu" ? gpus : cls;
}

}  // namespace

std::shared_ptr<Device> device_at(const Place& place) {
  DeviceKind& kind = kind_of(place);
  return kind.open(kind.number_of(place));
}

std::shared_ptr<Device> device_of(const Region& region) {
  if (region.place == nullptr) throw Error::invalid("a region has no place");
  if (!is_device(*region.place) || region.handle == nullptr) return device_at(*region.place);
  return Allocation::of(region).device();
}

}  // namespace device

DeviceList list_devices(std::string_view kind) {
  if (kind != "gpu" && kind != "cl") {
    throw Error::invalid("'" + std::string(kind) + "' is no kind of device; there are gpu and cl");
  }
  try {
    return {(kind == "gpu" ? device::gpus : device::cls).driver().preview(), {}};
  } catch (const Error& error) {
    return {{}, error.what()};
  }
}

DeviceInfo device_info(const Place& place) {
  const auto& kind = device::kind_of(place);
  return kind.driver().devices()[kind.number_of(place)];
}

Region cuda_region(void* pointer, std::uint64_t size, std::shared_ptr<const void> owner) {
  // An empty array has no pointer to ask about.
  if (size == 0 && pointer == nullptr) return Buffer("gpu", 0).region();
  return device::gpus.wrap(pointer, {0, size}, std::move(owner));
}

Region opencl_region(void* memory, Extent part, std::shared_ptr<const void> owner) {
  if (part.size == 0 && memory == nullptr) return Buffer("cl", 0).region();
  return device::cls.wrap(memory, part, std::move(owner));
}

}  // namespace memferry
