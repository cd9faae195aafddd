// A driver, loaded at run time, and its life in the process.
#pragma once

#include <dlfcn.h>

#include <atomic>
#include <functional>

#include "move/device/backend.hpp"

namespace memferry::device {

/// Memory of the program's, as its driver knows it.
struct Foreign {
  unsigned number = 0;
  void* memory = nullptr;  ///< The whole allocation.
  std::uint64_t offset = 0;
  bool writable = true;
  void* context = nullptr;               ///< Null if the place's own context can use it.
  std::shared_ptr<const void> retained;  ///< Keeps `memory` valid, where the driver counts references.
};

/// Any thread may call any member.
class Driver {
 public:
  virtual ~Driver() = default;

  /// Starts the driver if need be. Throws ErrorKind::unavailable if it is missing or has no device.
  [[nodiscard]] virtual const std::vector<DeviceInfo>& devices() = 0;

  /// The same, without starting it if there is a way.
  [[nodiscard]] virtual std::vector<DeviceInfo> preview() { return devices(); }

  /// The device's own context, or with `context` one of the program's.
  [[nodiscard]] virtual std::unique_ptr<Context> open(unsigned number, void* context) = 0;

  /// Throws unless `part` lies inside `memory`.
  [[nodiscard]] virtual Foreign identify(void* memory, Extent part) = 0;
};

[[nodiscard]] Driver& cuda_driver();
[[nodiscard]] Driver& opencl_driver();

/// "CUDA" or "OpenCL".
[[nodiscard]] const char* name_of(Api api) noexcept;

/// A driver calls this just before it starts.
void note_start(Api api) noexcept;
[[nodiscard]] bool started(Api api) noexcept;

/// Whether the driver started in a parent process, whose threads it needs.
[[nodiscard]] bool inherited(Api api) noexcept;
void refuse_if_inherited(Api api);

/// Makes exit() wait for what is Busy before the driver's own exit handlers, which were registered earlier,
/// run.
void settle_at_exit() noexcept;
[[nodiscard]] bool exiting() noexcept;

/// Whether a destructor should still hand things back to the driver.
[[nodiscard]] inline bool can_release(Api api) noexcept { return !inherited(api) && !exiting(); }

/// Marks work that will call a driver. Look at exiting() after making one.
class Busy {
 public:
  Busy() noexcept;
  Busy(const Busy& /*other*/) noexcept : Busy() {}
  Busy& operator=(const Busy&) noexcept = default;
  ~Busy();
};

/// Opens a library for good. Throws ErrorKind::unavailable, with `way_out`.
[[nodiscard]] void* load_library(const char* name, const std::string& way_out);

/// Throws ErrorKind::unavailable if the library lacks it.
[[nodiscard]] void* find_symbol(void* library, const char* name);

// A member that points to a function of `library`. The second step lets a header's macro pick the version.
#define MEMFERRY_DRIVER_CALL(function) MEMFERRY_DRIVER_CALL_NAMED(function)
// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a member's name.
#define MEMFERRY_DRIVER_CALL_NAMED(function) \
  decltype(&::function) function = reinterpret_cast<decltype(&::function)>(find_symbol(library, #function))
// NOLINTEND(bugprone-macro-parentheses)

/// The NUMA node of a PCI device, where the kernel knows it.
[[nodiscard]] std::optional<unsigned> node_of_pci(unsigned domain, unsigned bus, unsigned device);

}  // namespace memferry::device
