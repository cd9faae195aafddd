// The RTL and its twin side by side. Every test drives both, so every test also holds them equal.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "router.hpp"

namespace memferry::vlink {

/// How many of each thing vlink_pkg.sv has room for.
struct RtlSizes {
  unsigned links, lines, requests, registrations, cores, endpoints;
  std::uint64_t addresses;
};

extern const RtlSizes kRtlSizes;

/// The two ends of a linked list, as slot numbers. The first slot to be used is 1, and 0 stands for none.
struct Ends {
  unsigned head = 0;
  unsigned tail = 0;

  bool operator==(const Ends&) const = default;
};

struct Row {
  Ends lines, requests;

  bool operator==(const Row&) const = default;
};

/// What the RTL's first two stages do in one cycle.
struct Stages {
  std::optional<unsigned> read_link;
  Row read_row;  ///< What stage 1 latches, after forwarding.
  bool decides = false;
  bool hit = false;
};

class Routers {
 public:
  /// The sizes in `settings` are cut to the RTL's, which starts from random state.
  /// The environment's MEMFERRY_WAVEFORM names a VCD file to write.
  explicit Routers(const RouterSettings& settings = {}, unsigned seed = 1, std::uint64_t first_cycle = 0);
  ~Routers();

  /// Throws if the two differ in an output or a counter, or if an assertion of the RTL fails.
  RouterOutputs step(const RouterInputs& inputs = {});

  /// The twin skips up to `most` idle cycles, while the RTL steps through them and must stay silent.
  void skip_idle(std::uint64_t most);

  Answer send(const Packet& packet) { return *step({packet}).answer; }

  /// Steps until an injection leaves, or `most` cycles have passed.
  std::optional<Injection> await_injection(unsigned most = 100);

  void reply(std::uint16_t link, bool accepted) { step({.outcome = Outcome{link, accepted}}); }

  [[nodiscard]] const Router& twin() const { return twin_; }

  // Inside the RTL: during the last step, and after it.
  [[nodiscard]] const Stages& stages() const;
  [[nodiscard]] Row link_table(unsigned link) const;
  [[nodiscard]] Ends request_inputs() const;
  [[nodiscard]] Ends line_inputs() const;
  [[nodiscard]] Ends line_outputs() const;

 private:
  class Rtl;
  void compare(const RouterOutputs& rtl, const RouterOutputs& twin) const;

  Router twin_;
  std::unique_ptr<Rtl> rtl_;
};

/// A line whose 64 bytes all depend on `number`.
Line numbered_line(std::uint64_t number);

inline Packet push_of(std::uint16_t link, std::uint64_t number) {
  return {.op = Op::push, .link = link, .line = numbered_line(number)};
}

}  // namespace memferry::vlink
