// CAF, as section 4.2.4 of the thesis describes it: a device that queues 64-bit registers, with its buffer
// divided among the queues. It has the router's place, latency and bytes. A consumer polls it.
#include <algorithm>
#include <deque>

#include "chip.hpp"

namespace memferry::vlink::sim {
namespace {

class CafQueue final : public SharedTransport {
 public:
  explicit CafQueue(Chip& chip) : chip_(chip) { ++chip.caf_queues; }
  CafQueue(const CafQueue&) = delete;
  ~CafQueue() override { --chip_.caf_queues; }

 private:
  using Register = std::array<std::byte, 8>;

  bool try_put(std::span<const std::byte> unit) override {
    const std::size_t all = chip_.parameters.router.producer_entries * kLineBytes / sizeof(Register);
    Thread& self = call_device();
    if (registers_.size() >= std::max<std::size_t>(all / chip_.caf_queues, 1)) {
      ++chip_.stats.refused_pushes;
      return self.look_again(), false;
    }
    std::ranges::copy(unit, registers_.emplace_back().begin());
    return true;
  }

  bool try_take(std::span<std::byte> unit) override {
    Thread& self = call_device();
    if (registers_.empty()) return self.look_again(), false;
    std::copy_n(registers_.front().begin(), unit.size(), unit.begin());
    registers_.pop_front();
    return true;
  }

  Thread& call_device() {
    Thread& self = *Thread::running();
    self.sync();
    const Cycle latency = chip_.parameters.router_latency;
    const Cycle arrival = chip_.memory.send(self.time, Memory::Packet::header) + latency;
    self.time = chip_.memory.send(arrival + 1, Memory::Packet::header) + latency;
    return self;
  }

  Chip& chip_;
  std::deque<Register> registers_;
};

}  // namespace

std::unique_ptr<Transport> make_caf(Chip& chip, std::size_t /*unit*/, const QueueOptions& /*options*/) {
  return std::make_unique<CafQueue>(chip);
}

}  // namespace memferry::vlink::sim
