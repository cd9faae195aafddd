// The offload card's RTL, in cycles at 250 MHz. Each part after a "--" is an experiment.
#include "Vcard_mmu.h"
#include "experiments.hpp"
#include "harness.hpp"

namespace {

namespace sim = mf::card_sim;

sim::Options options_of(const bench::Arguments& part) {
  const std::string memory = part.text("memory");
  if (memory == "ideal") return {};
  bench::require(memory == "DRAM" || memory == "Optane", "memory is ideal, DRAM or Optane");
  return {sim::kPcie, memory == "DRAM" ? sim::kDram : sim::kOptane};
}

sim::Traffic traffic_of(const bench::Arguments& part) {
  return {part.number("to_card") ? MFC_OP_TO_CARD : MFC_OP_FROM_CARD,
          part.number("size"),
          part.number("count"),
          static_cast<unsigned>(part.number("functions")),
          part.number("host_offset"),
          part.number("card_offset")};
}

/// Gives the MMU, in its default sizes, a request every cycle, and finds how many cycles later the answers
/// come.
void translate(const std::string& name) {
  constexpr unsigned kPageBits = 34, kPages = 64, kFrames = 16;
  constexpr std::ptrdiff_t kRequests = 1000, kLongestDelay = 8;
  VerilatedContext context;
  context.threads(1);
  Vcard_mmu mmu(&context);
  const auto tick = [&] {
    for (const bool level : {false, true}) {
      mmu.clk_i = level;
      mmu.eval();
    }
  };
  const auto frame_of = [](std::uint64_t space, std::uint64_t page) {
    return (space * 5 + page * 3) % kFrames;
  };
  mmu.set_i = 1;
  for (unsigned entry = 0; entry < MFC_SPACES * kPages; ++entry) {
    const unsigned space = entry / kPages, page = entry % kPages;
    mmu.set_word_i = MFC_PUT(MMU_SPACE, space) | MFC_PUT(MMU_PAGE, page) |
                     MFC_PUT(MMU_FRAME, frame_of(space, page)) | sim::kRead;
    tick();
  }
  mmu.set_i = mmu.write_i = 0;
  mmu.valid_i = 1;

  std::mt19937_64 random(1);
  std::vector<std::uint64_t> expected, seen;
  for (std::ptrdiff_t cycle = 0; cycle < kRequests + kLongestDelay; ++cycle) {
    const std::uint64_t space = random() % MFC_SPACES, page = random() % kPages,
                        offset = random() >> (64 - kPageBits);
    mmu.space_i = space;
    VL_SET_WQ(mmu.address_i, page << kPageBits | offset);
    mmu.eval();
    expected.push_back(frame_of(space, page) << kPageBits | offset);
    seen.push_back(VL_SET_QW(mmu.address_o) % (std::uint64_t{kFrames} << kPageBits));
    tick();
  }
  const auto answers = std::ranges::search(seen, std::span(expected).first(kRequests));
  bench::require(!answers.empty(), "the MMU does not answer a request every cycle");
  bench::print_sample(name, "memferry", "cycles", static_cast<double>(answers.begin() - seen.begin()));
}

void run(const bench::Arguments& arguments) {
  for (const bench::Arguments& part : arguments.parts()) {
    const std::string name = part.text("case"), measure = part.text("measure");
    if (measure == "throughput") {
      bench::print_sample(name, "memferry", "GiB/s",
                          sim::bytes_per_second(options_of(part), traffic_of(part)) / (1 << 30));
    } else if (measure == "latency") {
      const auto cycles = static_cast<double>(sim::cycles_for(options_of(part), traffic_of(part)));
      bench::print_sample(name, "memferry", "ns", cycles * 1e9 / sim::kClockHz);
    } else if (measure == "shares") {
      const std::vector<std::uint64_t> sizes = part.numbers("sizes");
      const auto [least, most] =
          std::ranges::minmax(sim::shares(options_of(part), sizes, part.number("each")));
      bench::print_sample(name, "memferry", "% off an equal share", 100 * std::max(1 - least, most - 1));
    } else {
      bench::require(measure == "translation", "measure is throughput, latency, shares or translation");
      translate(name);
    }
  }
}

}  // namespace

int main(int count, char** words) { return bench::run(count, words, run); }
