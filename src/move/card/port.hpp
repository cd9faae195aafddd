#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "memferry_card_interface.h"
#include "mfcard.h"

namespace memferry::card {

struct MappedRing {
  mfcard_ring info{};
  std::byte* memory = nullptr;
  std::byte* registers = nullptr;
};

/// One session with the card's driver, which runs in the kernel or, over the simulator, in this process.
/// Any thread may call any member.
class Port {
 public:
  virtual ~Port() = default;

  /// As ioctl, but returns 0 or an errno value.
  [[nodiscard]] virtual int request(unsigned long code, void* argument) noexcept = 0;

  /// Fills in the pointers for `ring.info`. Returns 0 or an errno value.
  [[nodiscard]] virtual int map(MappedRing& ring) noexcept = 0;
  virtual void unmap(const MappedRing& ring) noexcept = 0;

  /// Comes after the stores before it.
  virtual void ring_bell(const MappedRing& ring, std::uint32_t submitted) noexcept = 0;
};

/// Each throws an Error that says what is missing. With no `file`, the simulator's memory is lost at exit.
[[nodiscard]] std::unique_ptr<Port> open_driver(const std::string& device);
[[nodiscard]] std::unique_ptr<Port> open_simulator(const std::string& file);

}  // namespace memferry::card

/// What open_simulator() finds in libmemferry_card_in_process.so.
extern "C" memferry::card::Port* memferry_card_in_process(const std::string& file);
