// The routing device of Virtual-Link and SPAMeR as plain C++. A test holds it equal to the RTL in ../rtl/,
// cycle for cycle, at every port.
//
// A *link* is one M:N queue. Producers push *lines* to it. A consumer's *endpoint* says where it wants them:
// with a *request* for one line, or with a *registration* of a ring of lines, which the device fills unasked.
// The device *injects* a line into a cache, and keeps it until that cache's *outcome* says it was accepted.
//
// - A link has one injection under way at a time, and a rejected line is the next to go again. So lines are
//   accepted in the order of their pushes, whatever is rejected.
// - Requests are served oldest first and before registrations, which take turns. A rejection uses a request
//   up. A registration moves to the next line of its ring only after an acceptance.
// - Each open link has one entry of both buffers to itself. It gets another while it holds no more than are
//   spare, so a stalled link stops at about half of the buffer.
// - With nothing else going on, an injection leaves 5 cycles after the push, fetch or outcome that allows it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>

#include "settings.hpp"

namespace memferry::vlink {

inline constexpr std::size_t kLineBytes = 64;
inline constexpr unsigned kMaxRingLines = 255;
using Line = std::array<std::byte, kLineBytes>;

/// A line in a private cache. The RTL has 6 bits for the core, 12 for the endpoint and 48 for the address.
struct Target {
  std::uint16_t core = 0;
  std::uint16_t endpoint = 0;  ///< Any number that tells the consumers of one link apart.
  std::uint64_t address = 0;   ///< A multiple of kLineBytes.

  bool operator==(const Target&) const = default;
};

enum class Op : std::uint8_t {
  push,   ///< Queues `line`.
  fetch,  ///< Requests one line for `target`.
  enrol,  ///< SPAMeR's registration, of `ring_lines` lines from `target` on, to be filled from `ring_first`.
  withdraw,  ///< Ends the link's requests and registrations with `target.endpoint`. Loses no line.
  open,      ///< Claims the link's own entries.
  close,     ///< Ends all of the link's requests and registrations, and discards its lines.
};

/// What a core sends. An operation ignores the fields that it does not name.
struct Packet {
  Op op = Op::push;
  std::uint16_t link = 0;
  Target target;
  std::uint8_t ring_lines = 0;
  std::uint8_t ring_first = 0;
  Line line{};
};

enum class Answer : std::uint8_t {
  accepted,
  /// Back-pressure: no entry for this push, fetch, registration or newly opened link. Nothing changed.
  full,
  /// Send it again. An `open` waits until the link has drained after its `close`. A `withdraw` is accepted
  /// only once no injection is under way to the endpoint, so that its lines may then be used for anything.
  /// It and `close` also wait for the one before them.
  busy,
  /// The link is past the table, or is not open (for `open`: is open), or `ring_first` is outside the ring.
  fault,
};

struct Injection {
  std::uint16_t link = 0;
  Target target;
  bool speculative = false;
  Line line{};

  bool operator==(const Injection&) const = default;
};

/// A cache's reply. Each injection needs exactly one, in any later cycle, even if its link has closed.
struct Outcome {
  std::uint16_t link = 0;
  bool accepted = false;
};

/// What arrives in one cycle. The network queues whatever else is due.
struct RouterInputs {
  std::optional<Packet> packet;
  std::optional<Outcome> outcome;
  bool network_ready = true;  ///< Whether an injection may leave in this cycle.
};

struct RouterOutputs {
  std::optional<Answer> answer;  ///< To this cycle's packet. Every packet has one.
  std::optional<Injection> injection;

  bool operator==(const RouterOutputs&) const = default;
};

struct RouterCounters {
  std::uint64_t pushes = 0;  ///< Accepted ones, like `fetches`.
  std::uint64_t refused_pushes = 0;
  std::uint64_t fetches = 0;
  std::uint64_t refused_fetches = 0;
  std::uint64_t demand_accepted = 0;  ///< These four count outcomes.
  std::uint64_t demand_rejected = 0;
  std::uint64_t speculation_accepted = 0;
  std::uint64_t speculation_rejected = 0;
  std::uint64_t discarded = 0;  ///< Lines that a `close` threw away.

  bool operator==(const RouterCounters&) const = default;
};

/// What a link holds, for reports of a deadlock.
struct LinkStatus {
  bool open = false;
  bool injecting = false;
  unsigned lines = 0;
  unsigned requests = 0;  ///< A withdrawn one counts until those before it are gone.
  unsigned registrations = 0;
};

/// One thread at a time may use a Router.
class Router {
 public:
  static constexpr std::uint64_t kForever = std::numeric_limits<std::uint64_t>::max();

  /// All links are closed at first. Throws an Error that names a setting which is out of range.
  explicit Router(const RouterSettings& settings = {});
  Router(Router&&) noexcept;
  Router& operator=(Router&&) noexcept;
  ~Router();

  /// Runs cycle number cycle(). Throws an Error for an outcome that no injection awaits.
  RouterOutputs step(const RouterInputs& inputs = {});

  /// For how many cycles from now nothing happens unless something arrives: 0 while there is work, the time
  /// to the next speculative push, or kForever. Takes constant time.
  [[nodiscard]] std::uint64_t idle_cycles() const noexcept;

  /// The same as that many steps without inputs, in constant time. Throws an Error past idle_cycles().
  void skip(std::uint64_t cycles);

  /// How many cycles have been stepped or skipped.
  [[nodiscard]] std::uint64_t cycle() const noexcept;

  [[nodiscard]] const RouterCounters& counters() const noexcept;

  /// Requires: `link` is in the table.
  [[nodiscard]] LinkStatus status(unsigned link) const;

 private:
  class Device;
  std::unique_ptr<Device> device_;
};

}  // namespace memferry::vlink
