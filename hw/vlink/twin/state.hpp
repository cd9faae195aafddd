// What the twin keeps between cycles.
#pragma once

#include <deque>
#include <vector>

#include "predictor.hpp"
#include "router.hpp"

namespace memferry::vlink::twin {

/// Shares a buffer's entries among links. An open link claims one even while it holds none.
class Quota {
 public:
  Quota(unsigned entries, unsigned links) : spare_(entries), held_(links) {}

  [[nodiscard]] unsigned held(unsigned link) const { return held_[link]; }
  [[nodiscard]] bool has_spare() const { return spare_ != 0; }
  [[nodiscard]] bool admits(unsigned link) const { return held_[link] <= spare_; }

  void open() { --spare_; }
  void close(unsigned link) { spare_ += held_[link] == 0; }
  void take(unsigned link) { spare_ -= held_[link]++ != 0; }
  void release(unsigned link, bool open) { spare_ += --held_[link] != 0 || !open; }

 private:
  unsigned spare_;
  std::vector<unsigned> held_;
};

struct Request {
  Target target;
  bool withdrawn = false;
};

struct Registration {
  bool valid = false;
  bool injecting = false;
  bool timing = false;
  bool ripe = false;  // It has waited as long as was predicted.
  std::uint16_t link = 0;
  Target base;
  unsigned lines = 0;
  unsigned offset = 0;
  std::uint64_t due = 0;
  History history;
};

struct Link {
  bool open = false;
  // Oldest first. Only the first `listed_*` have passed stage 2. A line stays in front while it is injected.
  std::deque<Line> lines;
  std::deque<Request> requests;
  unsigned listed_lines = 0;
  unsigned listed_requests = 0;
  std::vector<unsigned> registrations;  // In ascending order.
  unsigned turn = 0;                    // The registration that was considered last.

  bool injecting = false;
  bool awaits_outcome = false;
  bool accepted = false;
  std::uint16_t injected_endpoint = 0;
  std::optional<unsigned> injected_registration;

  [[nodiscard]] bool injects_to(std::uint16_t endpoint) const {
    return injecting && injected_endpoint == endpoint;
  }
};

enum class Kind : std::uint8_t { request, line, outcome, look };
constexpr unsigned kKinds = 4;

struct Token {
  Kind kind = Kind::look;
  std::uint16_t link = 0;
};

/// What stage 2 leaves for stage 3.
struct Decision {
  std::uint16_t link = 0;
  bool frees_line = false;
  bool discards = false;
  bool frees_request = false;
  bool injects = false;
  bool again = false;
};

}  // namespace memferry::vlink::twin
