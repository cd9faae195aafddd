#include "routers.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <span>
#include <stdexcept>
#include <string>

#include "Vvlink.h"
#include "Vvlink___024root.h"
#include "Vvlink_vlink_pkg.h"
#if VM_TRACE
#include "verilated_vcd_c.h"
#endif

namespace memferry::vlink {
namespace {

using Package = Vvlink_vlink_pkg;

// The layouts of vlink_pkg's token_t and row_t.
constexpr unsigned kTokenLinkBit = Package::LineSlotBits + Package::RequestSlotBits;
constexpr unsigned kTokenValidBit = kTokenLinkBit + Package::LinkBits + 2;
constexpr unsigned kRowRequestsBit = Package::RegistrationBits;
constexpr unsigned kRowLinesBit = kRowRequestsBit + 2 * Package::RequestSlotBits + 1;

unsigned field(std::uint64_t word, unsigned first, unsigned bits) {
  return word >> first & ((1U << bits) - 1);
}

Ends ends_of(std::uint64_t list, unsigned bits) {
  return field(list, 2 * bits, 1) != 0 ? Ends{field(list, bits, bits), field(list, 0, bits)} : Ends{};
}

Row row_of(std::uint64_t row) {
  return {ends_of(row >> kRowLinesBit, Package::LineSlotBits),
          ends_of(row >> kRowRequestsBit, Package::RequestSlotBits)};
}

RouterSettings fitted(RouterSettings settings) {
  settings.links = kRtlSizes.links;
  settings.producer_entries = std::min(settings.producer_entries, kRtlSizes.lines);
  settings.consumer_entries = std::min(settings.consumer_entries, kRtlSizes.requests);
  settings.speculation_entries = std::min(settings.speculation_entries, kRtlSizes.registrations);
  return settings;
}

}  // namespace

constinit const RtlSizes kRtlSizes{1U << Package::LinkBits,        1U << Package::LineSlotBits,
                                   1U << Package::RequestSlotBits, 1U << Package::RegistrationBits,
                                   1U << Package::CoreBits,        1U << Package::EndpointBits,
                                   1ULL << Package::AddressBits};

class Routers::Rtl {
 public:
  Rtl(const RouterSettings& settings, unsigned seed, std::uint64_t first_cycle) : context_(seed) {
    if (const char* path = std::getenv("MEMFERRY_WAVEFORM")) record(path);
    top_.producer_entries_i = settings.producer_entries;
    top_.consumer_entries_i = settings.consumer_entries;
    top_.speculation_entries_i = settings.speculation_entries;
    top_.predictor_i = static_cast<CData>(settings.predictor);
    top_.max_delay_i = settings.max_delay;
    top_.zeta_i = settings.zeta;
    top_.tau_i = settings.tau;
    top_.delta_i = settings.delta;
    top_.alpha_i = settings.alpha;
    top_.beta_i = settings.beta;
    top_.retry_i = settings.retry;
    top_.step_i = settings.step;
    top_.haste_i = settings.haste;
    top_.patience_i = settings.patience;
    top_.rst_ni = 0;
    for (const bool level : {false, true}) set_clock(level);
    top_.rst_ni = 1;
    top_.rootp->vlink__DOT__speculation__DOT__now_q = static_cast<IData>(first_cycle);
  }

  RouterOutputs step(const RouterInputs& inputs) {
    drive(inputs);
    set_clock(false);
    RouterOutputs outputs;
    if (inputs.packet) outputs.answer = static_cast<Answer>(top_.answer_o);
    if (top_.injection_valid_o && inputs.network_ready) {
      outputs.injection =
          Injection{top_.injection_link_o,
                    {top_.injection_core_o, top_.injection_endpoint_o, top_.injection_address_o * kLineBytes},
                    top_.injection_speculative_o != 0};
      std::memcpy(outputs.injection->line.data(), top_.injection_line_o.data(), kLineBytes);
    }
    watch_stages();
    set_clock(true);
    return outputs;
  }

  [[nodiscard]] RouterCounters counters() const {
    const EData* counts = top_.counts_o.data();
    return {counts[0], counts[1], counts[2], counts[3], counts[4],
            counts[5], counts[6], counts[7], counts[8]};
  }

  [[nodiscard]] const Stages& stages() const { return stages_; }
  [[nodiscard]] const Vvlink___024root& inside() const { return *top_.rootp; }

 private:
  struct Context : VerilatedContext {
    explicit Context(unsigned seed) {
      threads(1);
      traceEverOn(VM_TRACE);
      randReset(2);
      randSeed(static_cast<int>(seed % 1'000'000'000 + 1));
    }
  };

  // Without a packet or an outcome, their other wires keep their last values.
  void drive(const RouterInputs& inputs) {
    top_.packet_valid_i = inputs.packet.has_value();
    if (const auto& packet = inputs.packet) {
      top_.packet_op_i = static_cast<CData>(packet->op);
      top_.packet_link_i = packet->link;
      top_.packet_core_i = packet->target.core;
      top_.packet_endpoint_i = packet->target.endpoint;
      top_.packet_address_i = packet->target.address / kLineBytes;
      top_.packet_ring_lines_i = packet->ring_lines;
      top_.packet_ring_first_i = packet->ring_first;
      std::memcpy(top_.packet_line_i.data(), packet->line.data(), kLineBytes);
    }
    top_.outcome_valid_i = inputs.outcome.has_value();
    if (const auto& outcome = inputs.outcome) {
      top_.outcome_link_i = outcome->link;
      top_.outcome_accepted_i = outcome->accepted;
    }
    top_.injection_ready_i = inputs.network_ready;
  }

  void watch_stages() {
    const std::uint64_t token = inside().vlink__DOT__token;
    stages_ = {};
    if (token >> kTokenValidBit != 0) {
      stages_.read_link = field(token, kTokenLinkBit, Package::LinkBits);
      stages_.read_row = row_of(inside().vlink__DOT__mapper__DOT__read_row);
    }
    stages_.decides = inside().vlink__DOT__mapper__DOT__token_q >> kTokenValidBit != 0;
    stages_.hit = inside().vlink__DOT__mapper__DOT__demands != 0;
  }

  void set_clock(bool level) {
    // Verilator finds its context through the thread.
    Verilated::threadContextp(&context_);
    top_.clk_i = level;
    top_.eval();
#if VM_TRACE
    constexpr std::uint64_t kHalfCyclePicoseconds = 250;
    context_.timeInc(kHalfCyclePicoseconds);
    if (waveform_.isOpen()) waveform_.dump(context_.time());
#endif
  }

  void record(const std::string& path) {
#if VM_TRACE
    top_.trace(&waveform_, 99);
    waveform_.open(path.c_str());
    if (!waveform_.isOpen()) throw std::runtime_error("cannot write " + path);
#else
    throw std::invalid_argument("cannot write " + path + ": configure with -DMEMFERRY_WAVEFORMS=ON");
#endif
  }

  Context context_;
  Vvlink top_{&context_};
#if VM_TRACE
  VerilatedVcdC waveform_;
#endif
  Stages stages_;
};

Routers::Routers(const RouterSettings& settings, unsigned seed, std::uint64_t first_cycle)
    : twin_(fitted(settings)), rtl_(std::make_unique<Rtl>(fitted(settings), seed, first_cycle)) {
  twin_.skip(first_cycle);
}

Routers::~Routers() = default;

RouterOutputs Routers::step(const RouterInputs& inputs) {
  const RouterOutputs outputs = rtl_->step(inputs);
  compare(outputs, twin_.step(inputs));
  return outputs;
}

void Routers::skip_idle(std::uint64_t most) {
  const std::uint64_t cycles = std::min(most, twin_.idle_cycles());
  twin_.skip(cycles);
  for (std::uint64_t i = 0; i < cycles; ++i) compare(rtl_->step({}), {});
}

std::optional<Injection> Routers::await_injection(unsigned most) {
  for (unsigned i = 0; i < most; ++i) {
    if (const auto injection = step().injection) return injection;
  }
  return std::nullopt;
}

void Routers::compare(const RouterOutputs& rtl, const RouterOutputs& twin) const {
  const char* what = rtl.answer != twin.answer              ? "answers"
                     : rtl.injection != twin.injection      ? "injections"
                     : rtl_->counters() != twin_.counters() ? "counters"
                                                            : nullptr;
  if (!what) return;
  throw std::logic_error(std::string("the RTL's and the twin's ") + what + " differ in cycle " +
                         std::to_string(twin_.cycle() - 1));
}

const Stages& Routers::stages() const { return rtl_->stages(); }

Row Routers::link_table(unsigned link) const {
  const auto& inside = rtl_->inside();
  // Past 64 links, this is no longer an integer.
  const auto written =
      std::as_bytes(std::span(&inside.vlink__DOT__mapper__DOT__link_table__DOT__written_q, 1));
  if (field(std::to_integer<unsigned>(written[link / 8]), link % 8, 1) == 0) return {};
  return row_of(inside.vlink__DOT__mapper__DOT__link_table__DOT__words_q[link]);
}

#define ENDS_OF_CHAIN(chain)                                     \
  (rtl_->inside().vlink__DOT__##chain##__DOT__valid_o            \
       ? Ends{rtl_->inside().vlink__DOT__##chain##__DOT__slot_o, \
              rtl_->inside().vlink__DOT__##chain##__DOT__tail_q} \
       : Ends{})

Ends Routers::request_inputs() const { return ENDS_OF_CHAIN(consumers__DOT__input_list); }
Ends Routers::line_inputs() const { return ENDS_OF_CHAIN(producers__DOT__input_list); }
Ends Routers::line_outputs() const { return ENDS_OF_CHAIN(producers__DOT__output_list); }

Line numbered_line(std::uint64_t number) {
  Line line;
  for (std::size_t at = 0; at < kLineBytes; at += sizeof number) {
    number = number * 6364136223846793005U + 1442695040888963407U;
    std::memcpy(&line[at], &number, sizeof number);
  }
  return line;
}

}  // namespace memferry::vlink
