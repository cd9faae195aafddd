#include "simulator.hpp"

#include <memory>

#include "Vcard.h"
#include "agent.hpp"
#if VM_TRACE
#include "verilated_vcd_c.h"
#endif

namespace memferry::card_sim {
namespace {

constexpr std::uint8_t kAgentError = 0b10;

class Storage final : public Host {
 public:
  explicit Storage(std::span<std::byte> bytes) : bytes_(bytes) {}

  bool read(std::uint64_t address, std::span<std::byte> into) override {
    if (address >= bytes_.size() || into.size() > bytes_.size() - address) return false;
    std::copy_n(&bytes_[address], into.size(), into.data());
    return true;
  }

  void write(std::uint64_t address, std::span<const std::byte> from) override {
    if (address + from.size() <= bytes_.size()) std::copy(from.begin(), from.end(), &bytes_[address]);
  }

 private:
  std::span<std::byte> bytes_;
};

struct Context : VerilatedContext {
  explicit Context(const Options& options) {
    threads(1);
    traceEverOn(options.waveform != nullptr);
    if (options.stall_percent == 0) return;
    randReset(2);
    randSeed(static_cast<int>(options.seed % 1'000'000'000 + 1));
  }
};

class VerilatedCard final : public Simulator {
 public:
  VerilatedCard(Host& host, const Options& options)
      : context_(options),
        storage_(options.storage),
        link_(Agent::Kind::link, host, options.link, options.stall_percent, options.seed * 3),
        memory_(Agent::Kind::memory, storage_, options.memory, options.stall_percent, options.seed * 3 + 1),
        late_interrupts_(options.stall_percent, options.seed) {
    if (options.waveform) record(options.waveform);
    card_.bar_read_i = card_.bar_write_i = card_.rst_ni = 0;
    for (const bool level : {false, true}) set_clock(level);
    card_.rst_ni = 1;
  }

  std::uint64_t read(std::uint32_t offset) override {
    access(card_.bar_read_i, offset);
    while (!card_.bar_readdatavalid_o) tick();
    const std::uint64_t value = card_.bar_readdata_o;
    // On PCIe the answer does not pass the card's earlier writes.
    for (const std::uint64_t posted = link_.posted(); link_.landed() < posted;) tick();
    return value;
  }

  void write(std::uint32_t offset, std::uint64_t value, unsigned bytes) override {
    card_.bar_writedata_i = value << (offset % 8 * 8);
    card_.bar_byteenable_i = static_cast<std::uint8_t>(((1U << std::min(bytes, 8U)) - 1) << (offset % 8));
    access(card_.bar_write_i, offset);
  }

  bool run(std::uint64_t cycles) override {
    for (; cycles != 0 && !idle(); --cycles) tick();
    return !idle();
  }

  [[nodiscard]] std::uint64_t cycle() const override { return cycle_; }

 private:
  [[nodiscard]] bool idle() const { return card_.idle_o && link_.idle() && memory_.idle(); }

  void access(CData& strobe, std::uint32_t offset) {
    constexpr std::uint32_t kBarBytes = 1 << 21;
    if (offset >= kBarBytes) throw std::out_of_range("the offset is past the card's registers");
    card_.bar_address_i = offset & ~7U;
    strobe = 1;
    while (card_.bar_waitrequest_o) tick();
    tick();
    strobe = 0;
  }

  void tick() {
    const Reply link = link_.reply(cycle_, card_.host_readdata_i.data());
    card_.host_waitrequest_i = link.wait;
    card_.host_readdatavalid_i = link.data_valid;
    card_.host_response_i = link.error ? kAgentError : 0;
    const Reply memory = memory_.reply(cycle_, card_.memory_readdata_i.data());
    card_.memory_waitrequest_i = memory.wait;
    card_.memory_readdatavalid_i = memory.data_valid;
    card_.memory_writeresponsevalid_i = memory.write_done;
    card_.memory_response_i = memory.error ? kAgentError : 0;
    card_.interrupt_ready_i = !late_interrupts_();
    set_clock(false);

    link_.accept({card_.host_read_o != 0, card_.host_write_o != 0, card_.host_address_o,
                  card_.host_burstcount_o, card_.host_byteenable_o, card_.host_writedata_o.data()});
    memory_.accept({card_.memory_read_o != 0, card_.memory_write_o != 0, card_.memory_address_o,
                    card_.memory_burstcount_o, card_.memory_byteenable_o, card_.memory_writedata_o.data()});
    expect(card_.interrupt_valid_o || !interrupt_waits_, "an interrupt stays while it waits");
    interrupt_waits_ = card_.interrupt_valid_o && !card_.interrupt_ready_i;
    if (card_.interrupt_valid_o && card_.interrupt_ready_i) link_.interrupt(card_.interrupt_function_o);
    set_clock(true);
    ++cycle_;
  }

  void set_clock(bool level) {
    // Verilator finds its context through the thread, and cards may share one or move between them.
    Verilated::threadContextp(&context_);
    card_.clk_i = level;
    card_.eval();
#if VM_TRACE
    constexpr auto kHalfCyclePicoseconds = static_cast<std::uint64_t>(1e12 / kClockHz / 2);
    context_.timeInc(kHalfCyclePicoseconds);
    if (waveform_.isOpen()) waveform_.dump(context_.time());
#endif
  }

  void record(const std::string& path) {
#if VM_TRACE
    card_.trace(&waveform_, 99);
    waveform_.open(path.c_str());
    if (!waveform_.isOpen()) throw std::runtime_error("cannot write " + path);
#else
    throw std::invalid_argument("cannot write " + path + ": configure with -DMEMFERRY_WAVEFORMS=ON");
#endif
  }

  Context context_;
  Vcard card_{&context_};
#if VM_TRACE
  VerilatedVcdC waveform_;
#endif
  Storage storage_;
  Agent link_, memory_;
  Stalls late_interrupts_;
  std::uint64_t cycle_ = 0;
  bool interrupt_waits_ = false;
};

}  // namespace
}  // namespace memferry::card_sim

memferry::card_sim::Simulator* memferry_card_simulator(memferry::card_sim::Host& host,
                                                       const memferry::card_sim::Options& options) {
  return new memferry::card_sim::VerilatedCard(host, options);
}
