#include "move/device/driver.hpp"

#include <array>
#include <cstdio>
#include <cstdlib>

#include "topology/text.hpp"

namespace memferry::device {
namespace {

// A driver that hangs must not keep the process from ending.
constexpr auto kLongestExit = std::chrono::seconds(5);

// For each Api: 0, or one more than the detail::fork_count() at which its driver started.
std::array<std::atomic<std::uint32_t>, 2> started_at;

std::atomic<bool> exit_began{false};

struct BusyCount {
  ParkWord count{0};
};
PerProcess<BusyCount> busy;

void wait_for_busy() {
  exit_began = true;
  const KeepThread exiting_thread;
  const Deadline deadline = Clock::now() + kLongestExit;
  const ParkWord& count = busy.get().count;
  for (std::uint32_t seen = count; seen != 0 && Clock::now() < deadline; seen = count) {
    park(count, seen, deadline);
  }
}

}  // namespace

const char* name_of(Api api) noexcept { return api == Api::cuda ? "CUDA" : "OpenCL"; }

void note_start(Api api) noexcept {
  std::uint32_t never = 0;
  started_at[static_cast<int>(api)].compare_exchange_strong(never, detail::fork_count() + 1);
}

bool started(Api api) noexcept { return started_at[static_cast<int>(api)] != 0; }

bool inherited(Api api) noexcept {
  return started(api) && started_at[static_cast<int>(api)] != detail::fork_count() + 1;
}

void refuse_if_inherited(Api api) {
  if (!inherited(api)) return;
  throw Error(ErrorKind::unavailable, std::string(name_of(api)) +
                                          " was started before this process was forked, and cannot work in "
                                          "the child; fork before the first use, or spawn a new process");
}

void settle_at_exit() noexcept { (void)std::atexit(wait_for_busy); }

bool exiting() noexcept { return exit_began; }

Busy::Busy() noexcept { ++busy.get().count; }

Busy::~Busy() {
  ParkWord& count = busy.get().count;
  if (--count == 0 && exiting()) wake(count);
}

void* load_library(const char* name, const std::string& way_out) {
  if (void* library = dlopen(name, RTLD_NOW | RTLD_LOCAL)) return library;
  throw Error(ErrorKind::unavailable, std::string(dlerror()) + "; " + way_out);
}

void* find_symbol(void* library, const char* name) {
  if (void* symbol = dlsym(library, name)) return symbol;
  throw Error(ErrorKind::unavailable, "the driver lacks " + std::string(name) + "; install a newer one");
}

std::optional<unsigned> node_of_pci(unsigned domain, unsigned bus, unsigned device) {
  std::array<char, 80> path{};
  std::snprintf(path.data(), path.size(), "/sys/bus/pci/devices/%04x:%02x:%02x.0/numa_node", domain, bus,
                device);
  return topology::to_number(topology::read_text(path.data()));
}

}  // namespace memferry::device
