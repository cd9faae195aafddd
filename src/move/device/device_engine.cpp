// The "cuda" and "opencl" engines, which differ only in their kind of place.
#include <algorithm>

#include "memferry/memory/file.hpp"
#include "memferry/move/packed.hpp"
#include "move/device/allocation.hpp"
#include "move/device/parts.hpp"
#include "move/device/staged_copy.hpp"
#include "move/device/watcher.hpp"
#include "move/parts.hpp"

namespace memferry {
namespace device {
namespace {

// Transfers that go the same way.
struct Group {
  Ends ends;
  bool direct = false;
  std::vector<Transfer> transfers;
};

std::shared_ptr<Device> device_if_any(const Region& region) {
  return is_device(*region.place) ? Allocation::of(region).device() : nullptr;
}

bool is_pinned(const Region& host, Device& device) {
  if (!host.place->addressable) return false;
  const std::span bytes(host.address(), host.size);
  // Asking the driver takes as long as staging a small transfer.
  return device.parts().pinned->hold(bytes) ||
         (host.size > kSmallCopy && device.context().pinned_by_program(bytes));
}

bool goes_directly(const Ends& ends, const Transfer& transfer) {
  if (!ends.src) return is_pinned(transfer.src, *ends.dst);
  if (!ends.dst) return is_pinned(transfer.dst, *ends.src);
  return ends.dst == ends.src ||
         (ends.dst->api() == ends.src->api() && ends.dst->context().reaches(ends.src->context()));
}

std::vector<Group> grouped(const std::vector<Transfer>& transfers) {
  std::vector<Group> groups;
  for (const Transfer& transfer : transfers) {
    Ends ends{device_if_any(transfer.dst), device_if_any(transfer.src)};
    const bool direct = goes_directly(ends, transfer);
    auto group = std::ranges::find_if(
        groups, [&](const Group& one) { return one.ends == ends && one.direct == direct; });
    if (group == groups.end()) group = groups.insert(group, {std::move(ends), direct, {}});
    group->transfers.push_back(transfer);
  }
  return groups;
}

void copy_directly(const Ends& ends, const Batch& work, const Done& done) {
  const Lane lane = ends.dst == ends.src ? Lane::compute : ends.dst ? Lane::upload : Lane::download;
  Queue& queue = (ends.dst ? ends.dst : ends.src)->queue(lane);
  const auto enqueue = [&] {
    for (const auto& [dst, src] : work.transfers) {
      if (work.stop.stop_requested() || exiting()) throw detail::cancelled_error();
      if (work.operation == Operation::fill) {
        queue.fill(dst, work.fill);
      } else if (!ends.src) {
        queue.upload(dst, src.address());
      } else if (!ends.dst) {
        queue.download(dst.address(), src);
      } else {
        queue.copy(dst, src);
      }
    }
  };
  const bool small = work.transfers.size() == 1 && work.transfers[0].dst.size <= kSmallCopy;
  run_on(queue, enqueue, done, small && !work.hints.background);
}

std::vector<std::shared_ptr<Engine>> host_engines(DeviceEngineOptions options) {
  if (options.host_engines.empty()) return {make_cpu_engine(), make_file_engine(), make_packed_engine()};
  return std::move(options.host_engines);
}

class DeviceEngine final : public Engine {
 public:
  DeviceEngine(Api api, DeviceEngineOptions options)
      : api_(api), host_(host_engines(std::move(options)), Profile::stored()) {
    const auto reaches = [&](const Place& place) {
      return host_.route(Operation::copy, host_place(), place, host_.choose({})).size() == 1;
    };
    if (!reaches(host_place()))
      throw Error::invalid("a device's engine needs a host engine that copies memory");
    reaches_files_ = reaches(file_place());
    unpacks_ = reaches(packed_place());
  }

  [[nodiscard]] std::string_view name() const noexcept override {
    return api_ == Api::cuda ? "cuda" : "opencl";
  }

  [[nodiscard]] std::string description() const override {
    return std::string(name_of(api_)) + " devices, through pinned staging buffers";
  }

  [[nodiscard]] bool loads_driver() const noexcept override { return true; }

  [[nodiscard]] std::optional<std::string> why_unavailable() const override {
    DeviceList list = list_devices(kind());
    return list.devices.empty() ? std::optional(std::move(list.why_none)) : std::nullopt;
  }

  [[nodiscard]] bool serves(Operation operation, const Place& dst, const Place& src) const noexcept override {
    const auto reached = [&](const Place& place) {
      return place.addressable || is_device(place) || (reaches_files_ && place.kind == "file");
    };
    return (operation == Operation::copy || operation == Operation::fill) &&
           ((dst.kind == kind() && (reached(src) || (unpacks_ && is_packed(src)))) ||
            (src.kind == kind() && reached(dst)));
  }

  // It cuts stages itself, and some drivers take only a 32-bit length in one command.
  [[nodiscard]] std::uint64_t piece_size() const noexcept override { return GiB; }

  void submit(Batch batch, Completion done) override {
    const Busy busy;
    if (exiting()) throw Error(ErrorKind::cancelled, "the process is exiting, and its devices are closed");
    std::vector<Group> groups = grouped(batch.transfers);
    const Done all = detail::join<const Result&>(
        groups.size(),
        [busy, transfers = std::move(batch.transfers), done = std::move(done)](const Result& result) {
          if (!result) return done({});
          done({transfers, result->kind() == ErrorKind::cancelled ? std::nullopt : result});
        });
    for (Group& group : groups) {
      Batch work{batch.operation, std::move(group.transfers), batch.fill, {}, batch.stop, batch.hints};
      try {
        group.direct ? copy_directly(group.ends, work, all)
                     : copy_staged(group.ends, std::move(work), host_, all);
      } catch (const Error& error) {
        all(error);
      }
    }
  }

 private:
  [[nodiscard]] std::string_view kind() const noexcept { return api_ == Api::cuda ? "gpu" : "cl"; }

  const Api api_;
  detail::Router host_;
  bool reaches_files_ = false, unpacks_ = false;
};

}  // namespace
}  // namespace device

std::shared_ptr<Engine> make_cuda_engine(DeviceEngineOptions options) {
  return std::make_shared<device::DeviceEngine>(device::Api::cuda, std::move(options));
}

std::shared_ptr<Engine> make_opencl_engine(DeviceEngineOptions options) {
  return std::make_shared<device::DeviceEngine>(device::Api::opencl, std::move(options));
}

}  // namespace memferry
