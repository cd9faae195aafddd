// The far end of one of the card's Avalon-MM host ports: its timing, and the rules that the card must keep.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <deque>
#include <random>
#include <stdexcept>
#include <string>
#include <utility>

#include "simulator.hpp"

namespace memferry::card_sim {

using Line = std::array<std::byte, kBeatBytes>;

inline void expect(bool holds, const char* rule) {
  if (!holds) throw std::logic_error(std::string("the card broke a rule: ") + rule);
}

/// Says at random when to hold something back.
class Stalls {
 public:
  Stalls(unsigned percent, std::uint64_t seed) : percent_(percent), random_(seed) {}

  bool operator()() {
    if (percent_ == 0) return false;
    // Only long stalls fill the card's queues.
    if (long_stall_ == 0 && random_() % 4096 == 0) long_stall_ = random_() % (40 * percent_);
    if (long_stall_ == 0) return random_() % 100 < percent_;
    --long_stall_;
    return true;
  }

 private:
  std::uint64_t percent_, long_stall_ = 0;
  std::minstd_rand random_;
};

/// What the card drives in one cycle.
struct Command {
  bool read, write;
  std::uint64_t address;
  unsigned lines;
  std::uint64_t enables;
  const void* data;
};

/// What the agent drives in one cycle.
struct Reply {
  bool wait = false, data_valid = false, write_done = false, error = false;
};

class Agent {
 public:
  /// Each kind is as careless of order as the card's contract allows. A link reads at the last moment, but
  /// after the writes before it. A memory reads at once, and sees a write only when it acknowledges it.
  enum class Kind { link, memory };

  Agent(Kind kind, Host& target, const Timing& timing, unsigned stall_percent, std::uint64_t seed)
      : kind_(kind),
        target_(target),
        timing_(timing),
        waits_(stall_percent, seed * 3 + 1),
        late_reads_(stall_percent, seed * 3 + 2),
        late_writes_(stall_percent, seed * 3 + 3) {}

  /// Begins cycle `now`, and puts any read data in `data`.
  Reply reply(std::uint64_t now, void* data) {
    now_ = static_cast<double>(now);
    Reply reply{.wait = waits_() || busy_until_[timing_.duplex] > now_ + kBacklogCycles};
    const bool late_write = late_writes_(), late_read = late_reads_();
    if (!late_write && !writes_.empty() && writes_.front().due <= now_) land(reply);
    // Both kinds of response share the error signal.
    if (!late_read && !reply.write_done && !reads_.empty() && reads_.front().due <= now_) answer(reply, data);
    waiting_ = reply.wait;
    return reply;
  }

  /// Ends the cycle.
  void accept(const Command& command) {
    check(command);
    if (waiting_) return;
    if (command.read) queue_reads(command);
    if (command.write) queue_write(command);
  }

  /// Queues an interrupt behind the writes.
  void interrupt(unsigned function) {
    writes_.push_back({.address = function});
    ++posted_;
  }

  [[nodiscard]] std::uint64_t posted() const { return posted_; }
  [[nodiscard]] std::uint64_t landed() const { return posted_ - writes_.size(); }
  [[nodiscard]] bool idle() const { return reads_.empty() && writes_.empty(); }

 private:
  static constexpr double kBacklogCycles = 128;
  static constexpr std::uint64_t kAllBytes = ~std::uint64_t{0};

  struct Read {
    double due;
    std::uint64_t address, after_writes;
    bool error;
    Line data;
  };

  struct Write {
    double due;
    std::uint64_t address, enables;  // An interrupt enables nothing.
    bool ends_burst;
    Line data;
  };

  void check(const Command& command) {
    expect(!(command.read && command.write), "a port reads or writes, not both");
    expect(command.write || written_ == 0, "a write burst has no gaps");
    if (held_) {
      expect(command.read == last_.read && command.write == last_.write && command.enables == last_.enables &&
                 (!command.write || std::memcmp(command.data, held_data_.data(), kBeatBytes) == 0),
             "a request stays as it is while it waits");
    }
    if (held_ || written_ != 0) {
      expect(command.address == last_.address && command.lines == last_.lines, "a burst keeps its address");
    }
    held_ = waiting_ && (command.read || command.write);
    if (!command.read && !command.write) return;
    expect(command.address % kBeatBytes == 0, "addresses are aligned");
    expect(command.lines != 0 && command.address / kBeatBytes % 8 + command.lines <= 8,
           "a burst stays within an aligned 512 bytes");
    const std::uint64_t enables = command.enables, filled_below = enables | (enables - 1);
    expect(enables != 0 && (filled_below & (filled_below + 1)) == 0, "a line's bytes are contiguous");
    if (command.read) {
      expect(enables == kAllBytes, "reads take whole lines");
    } else {
      expect((written_ == 0 || (enables & 1)) && (written_ + 1 == command.lines || enables >> 63),
             "a burst's bytes are contiguous");
    }
    last_ = command;
    if (held_) std::memcpy(held_data_.data(), command.data, kBeatBytes);
  }

  /// Returns the cycle in which the line's turn is over.
  double serve(bool write, std::uint64_t address) {
    double& busy_until = busy_until_[write && timing_.duplex];
    busy_until = std::max(busy_until, now_);
    const std::uint64_t block = address / timing_.block_bytes;
    if (std::exchange(last_block_[write], block) != block) {
      const double rate = write ? timing_.write_bytes_per_second : timing_.read_bytes_per_second;
      busy_until += static_cast<double>(timing_.block_bytes) * kClockHz / rate;
    }
    return busy_until + (write ? timing_.write_ns : timing_.read_ns) * kClockHz / 1e9;
  }

  void queue_reads(const Command& command) {
    for (unsigned line = 0; line < command.lines; ++line) {
      const std::uint64_t address = command.address + line * kBeatBytes;
      Read& read = reads_.emplace_back(Read{serve(false, address), address, posted_});
      if (kind_ == Kind::memory) read.error = !target_.read(address, read.data);
    }
  }

  void queue_write(const Command& command) {
    const std::uint64_t address = command.address + written_ * kBeatBytes;
    written_ = (written_ + 1) % command.lines;
    Write& write = writes_.emplace_back(Write{serve(true, address), address, command.enables, written_ == 0});
    std::memcpy(write.data.data(), command.data, kBeatBytes);
    ++posted_;
  }

  void land(Reply& reply) {
    const Write write = writes_.front();
    writes_.pop_front();
    if (write.enables == 0) return target_.interrupt(static_cast<unsigned>(write.address));
    const auto first = static_cast<std::size_t>(std::countr_zero(write.enables));
    const std::size_t bytes = kBeatBytes - first - std::countl_zero(write.enables);
    target_.write(write.address + first, std::span(write.data).subspan(first, bytes));
    if (kind_ == Kind::memory && write.ends_burst) {
      reply.write_done = true;
      reply.error = !target_.read(write.address + kBeatBytes - 1, {});
    }
  }

  void answer(Reply& reply, void* data) {
    Read& read = reads_.front();
    if (kind_ == Kind::link) {
      if (landed() < read.after_writes) return;
      read.error = !target_.read(read.address, read.data);
    }
    reply.data_valid = true;
    reply.error = read.error;
    // With an error the bus keeps its last data, which the card must not pass on.
    if (!read.error) std::memcpy(data, read.data.data(), kBeatBytes);
    reads_.pop_front();
  }

  Kind kind_;
  Host& target_;
  Timing timing_;
  Stalls waits_, late_reads_, late_writes_;
  std::deque<Read> reads_;
  std::deque<Write> writes_;
  double now_ = 0;
  std::array<double, 2> busy_until_{};
  std::array<std::uint64_t, 2> last_block_{kAllBytes, kAllBytes};
  std::uint64_t posted_ = 0;
  unsigned written_ = 0;  // Lines of the burst under way.
  bool waiting_ = false, held_ = false;
  Command last_{};
  Line held_data_{};
};

}  // namespace memferry::card_sim
