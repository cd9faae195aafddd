// The card's RTL under Verilator, between a model of the host link and a model of the card's memory.
// It is built as libmemferry_card_sim.so, which a program may link or dlopen.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace memferry::card_sim {

inline constexpr double kClockHz = 250e6;
inline constexpr std::size_t kBeatBytes = 64;
inline constexpr double kBusBytesPerSecond = kClockHz * kBeatBytes;

/// The build gives the RTL the same. Software reads these from the GEOMETRY register.
inline constexpr std::size_t kPageBytes = std::size_t{1} << MEMFERRY_CARD_PageBits;
inline constexpr std::size_t kSpaceBytes = std::size_t{1} << MEMFERRY_CARD_VirtualBits;
inline constexpr std::size_t kMemoryBytes = std::size_t{1} << MEMFERRY_CARD_PhysicalBits;

/// How fast a link or a memory is. The default is ideal: it answers in the next cycle and keeps up with the
/// bus.
struct Timing {
  double read_ns = 0;   ///< From a request to its first data.
  double write_ns = 0;  ///< From a write's data until it is in place, and durable.
  double read_bytes_per_second = kBusBytesPerSecond;
  double write_bytes_per_second = kBusBytesPerSecond;
  std::size_t block_bytes = kBeatBytes;  ///< Touching a block costs the time of all of it.
  bool duplex = true;                    ///< Whether reads and writes have their bandwidths at the same time.
};

inline constexpr Timing kIdeal{};
/// PCIe 3.0 x16 with payloads of 256 bytes. The latencies here and below are estimates.
inline constexpr Timing kPcie{800, 400, 14.2e9, 14.2e9};
/// One channel of DDR4-2133, which is faster than the bus.
inline constexpr Timing kDram{120, 120, kBusBytesPerSecond, kBusBytesPerSecond, kBeatBytes, false};
/// One Optane DIMM of the 100 series.
inline constexpr Timing kOptane{300, 120, 6.6e9, 2.3e9, 256, false};

/// The machine that the card is plugged into. It is called only from within the Simulator's members.
class Host {
 public:
  virtual ~Host() = default;

  /// Reads within one aligned 64-byte line at a bus address. Returns false if nothing is there.
  /// The card reads whole lines, also for a descriptor, a table entry or the edge of a copy.
  virtual bool read(std::uint64_t address, std::span<std::byte> bytes) = 0;

  /// Writes within one such line. A completion is one call of 8 aligned bytes, after the data that it covers.
  virtual void write(std::uint64_t address, std::span<const std::byte> bytes) = 0;

  /// Comes after the completion that caused it.
  virtual void interrupt(unsigned /*function*/) {}
};

struct Options {
  Timing link = kIdeal;
  Timing memory = kIdeal;
  /// The card's memory: up to kMemoryBytes that outlive the simulator. Map a file to make it persist.
  /// An access past its end is a bus error. A write reaches it only when the memory acknowledges it.
  std::span<std::byte> storage;
  unsigned stall_percent = 0;  ///< How often each port holds back a request or a response, at random.
  std::uint64_t seed = 1;
  const char* waveform = nullptr;  ///< A VCD file to write. Needs the build that MEMFERRY_WAVEFORMS selects.
};

/// One card, fresh from reset. One thread at a time may use it.
/// A member throws std::logic_error if the card breaks a rule of its buses.
class Simulator {
 public:
  virtual ~Simulator() = default;

  /// Access a register at `function * MFC_WINDOW_BYTES + MFC_REG_...`. Each takes a few cycles.
  virtual std::uint64_t read(std::uint32_t offset) = 0;
  virtual void write(std::uint32_t offset, std::uint64_t value, unsigned bytes = 8) = 0;

  /// Runs that many cycles, or fewer if the card goes idle. Returns whether it still has work.
  /// An idle card does nothing until the next register write.
  virtual bool run(std::uint64_t cycles) = 0;

  [[nodiscard]] virtual std::uint64_t cycle() const = 0;
};

}  // namespace memferry::card_sim

/// Makes a simulator for the caller to delete. `host` must outlive it.
extern "C" [[gnu::visibility("default")]] memferry::card_sim::Simulator* memferry_card_simulator(
    memferry::card_sim::Host& host, const memferry::card_sim::Options& options);
