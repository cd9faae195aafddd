// Random work from several functions, one of them hostile, against a model that is two arrays of bytes.
// MEMFERRY_SEEDS says how many seeds to run.
#include <gtest/gtest.h>

#include <array>
#include <random>

#include "testbench.hpp"

namespace memferry::card_sim {
namespace {

constexpr unsigned kProcesses = 4, kCardPages = 2, kHostPages = 16;
constexpr std::uint64_t kHostSpan = kHostPages * kHostPage;

/// What a function can reach. Its pages are scattered among the others'.
struct Process {
  Testbench::Function* function;
  std::array<std::uint64_t, kCardPages> card_frames;
  std::array<std::uint64_t, kHostPages> host_frames;
  std::deque<mfc_descriptor> unfinished;

  [[nodiscard]] std::uint64_t on_card(std::uint64_t address) const {
    return card_frames.at(address / kPageBytes) * kPageBytes + address % kPageBytes;
  }

  [[nodiscard]] std::uint64_t on_host(std::uint64_t address) const {
    return host_frames.at(address / kHostPage) * kHostPage + address % kHostPage;
  }
};

class Trial {
 public:
  explicit Trial(std::uint64_t seed)
      : random_(seed), bench_(options(seed), kProcesses * kHostSpan, kProcesses * kCardPages) {
    std::vector<std::uint64_t> card_frames = shuffled(kProcesses * kCardPages);
    std::vector<std::uint64_t> host_frames = shuffled(kProcesses * kHostPages),
                               ids = shuffled(MFC_FUNCTIONS - 1);
    for (unsigned index = 0; index < kProcesses; ++index) {
      Process& process = processes_[index];
      std::copy_n(&card_frames[index * kCardPages], kCardPages, process.card_frames.begin());
      std::copy_n(&host_frames[index * kHostPages], kHostPages, process.host_frames.begin());
      const unsigned space = ids[kProcesses + index];
      for (unsigned page = 0; page < kSpaceBytes / kPageBytes; ++page) {
        bench_.map_card(space, page, process.card_frames[page % kCardPages],
                        page < kCardPages ? kBoth : kNone);
      }
      start(process, ids[index] + 1, space);
    }
    // The hostile process's frames hold one value, so that any other there was stolen.
    for (const std::uint64_t frame : hostile_.card_frames)
      std::memset(&bench_.memory[frame * kPageBytes], 0, kPageBytes);
    for (const std::uint64_t frame : hostile_.host_frames)
      std::memset(&bench_.host[frame * kHostPage], 0, kHostPage);
    host_ = bench_.host;
    memory_ = bench_.memory;
    bench_.on_completion = [this](Testbench::Function& function) { check_completion(function); };
  }

  void run(unsigned steps) {
    for (unsigned step = 0; step < steps && !testing::Test::HasFailure(); ++step) {
      Process& process = processes_[below(kProcesses)];
      if (&process == &hostile_) {
        misbehave();
      } else {
        for (std::uint64_t count = below(10) == 0 ? 30 : 1; count != 0; --count) submit(process);
      }
      if (below(4) == 0) bench_.card->run(below(400));
    }
    bench_.stop(*hostile_.function);
    for (const Process& process : std::span(processes_).subspan(1)) bench_.drain(*process.function);
    EXPECT_FALSE(bench_.card->run(1000));
    EXPECT_TRUE(bench_.host == host_);
    EXPECT_TRUE(bench_.memory == memory_);
  }

 private:
  static Options options(std::uint64_t seed) {
    const std::array memories{kIdeal, kDram, kOptane};
    const std::array stalls{15U, 50U, 0U, 1U};
    return {seed % 2 ? kPcie : kIdeal, memories[seed % 3], {}, stalls[seed / 2 % 4], seed};
  }

  std::uint64_t below(std::uint64_t limit) { return random_() % limit; }

  std::vector<std::uint64_t> shuffled(std::size_t count) {
    std::vector<std::uint64_t> numbers(count);
    for (std::size_t index = 0; index < count; ++index) {
      numbers[index] = index;
      std::swap(numbers[index], numbers[below(index + 1)]);
    }
    return numbers;
  }

  void start(Process& process, unsigned id, unsigned space) {
    process.function = &bench_.start(id, space, below(8), kHostPages);
    for (unsigned page = 0; page < kHostPages; ++page) {
      bench_.map_host(*process.function, page, process.host_frames[page], kBoth);
    }
  }

  /// Ranges crowd around the border of two card pages and the edges of lines, so that they often meet.
  mfc_descriptor valid_work() {
    const std::array<std::uint64_t, 5> longest{3, 70, 600, 4200, 14'000};
    const auto rounded = [&](std::uint64_t value) { return below(3) ? value : value >> 6 << 6; };
    const std::uint64_t length = std::max<std::uint64_t>(1, rounded(below(longest[below(longest.size())])));
    const auto address = [&](bool on_host) {
      return rounded(below(kHostSpan - length + 1)) + (on_host ? 0 : kPageBytes - kHostSpan / 2);
    };
    const std::array ops{MFC_OP_TO_CARD, MFC_OP_FROM_CARD, MFC_OP_MOVE, MFC_OP_FILL};
    const unsigned op = ops[below(ops.size())];
    mfc_descriptor work = descriptor(op, address(op == MFC_OP_FROM_CARD), 0, length);
    work.source = op == MFC_OP_FILL ? random_() : address(op == MFC_OP_TO_CARD);
    if (op == MFC_OP_MOVE && below(2)) work.source = work.destination + below(2 * length) - length;
    work.interrupt = below(8) == 0;
    work.cookie = random_();
    return work;
  }

  void submit(Process& process) {
    const mfc_descriptor work = valid_work();
    process.unfinished.push_back(work);
    bench_.submit(*process.function, work);
  }

  void misbehave() {
    Testbench::Function& function = *hostile_.function;
    switch (below(12)) {
      case 0:
        bench_.stop(function);
        return start(hostile_, function.id, function.space);
      case 1:
        return bench_.write_register(function, MFC_REG_DOORBELL,
                                     below(4) ? random_() : function.submitted + below(4));
      case 2:
        for (unsigned offset = MFC_REG_ARM; offset <= MFC_REG_STOP; offset += 8) {
          const Testbench::Function& victim = *processes_[1].function;
          const std::uint64_t entry =
              MFC_PUT(MMU_SPACE, function.space) | MFC_PUT(MMU_FRAME, below(8)) | kBoth;
          bench_.write_register(function, offset, offset == MFC_REG_MMU ? entry : victim.id);
        }
        return;
      default:
        mfc_descriptor work = valid_work();
        if (below(8) == 0) work.opcode = below(256);
        for (__u64* field : {&work.destination, &work.source, &work.length}) {
          if (below(4) == 0) *field ^= std::uint64_t{1} << below(below(2) ? 64 : 29);
        }
        if (work.opcode == MFC_OP_FILL) work.source = 0;
        // It pays no heed to whether its ring is full.
        bench_.queue(function, work);
        bench_.write_register(function, MFC_REG_DOORBELL, function.submitted);
    }
  }

  static bool overlap(const mfc_descriptor& one, const mfc_descriptor& other) {
    return (one.opcode == MFC_OP_FROM_CARD) == (other.opcode == MFC_OP_FROM_CARD) &&
           one.destination < other.destination + other.length &&
           other.destination < one.destination + one.length;
  }

  /// Does the completed work in the model. Its bytes must be in place now, unless later work may have passed.
  void check_completion(const Testbench::Function& function) {
    const auto owner = std::ranges::find(processes_, &function, &Process::function);
    ASSERT_NE(owner, processes_.end()) << "a completion came after its function's fence";
    if (&*owner == &hostile_) return;
    const mfc_descriptor work = owner->unfinished.at(0);
    owner->unfinished.pop_front();
    ASSERT_EQ(function.statuses.back(), MFC_STATUS_OK);
    Bytes bytes(work.length);
    for (std::uint64_t at = 0; at < work.length; ++at) {
      bytes[at] = work.opcode == MFC_OP_FILL      ? work.source >> (work.destination + at) % 8 * 8
                  : work.opcode == MFC_OP_TO_CARD ? host_[owner->on_host(work.source + at)]
                                                  : memory_[owner->on_card(work.source + at)];
    }
    const bool to_host = work.opcode == MFC_OP_FROM_CARD;
    bool in_place = true;
    for (std::uint64_t at = 0; at < work.length; ++at) {
      const std::uint64_t to =
          to_host ? owner->on_host(work.destination + at) : owner->on_card(work.destination + at);
      (to_host ? host_ : memory_)[to] = bytes[at];
      in_place &= (to_host ? bench_.host : bench_.memory)[to] == bytes[at];
    }
    ASSERT_TRUE(in_place ||
                std::ranges::any_of(owner->unfinished, [&](auto& later) { return overlap(work, later); }))
        << "opcode " << +work.opcode << " of " << work.length << " bytes from " << work.source << " to "
        << work.destination << ", at cycle " << bench_.card->cycle();
  }

  std::mt19937_64 random_;
  Testbench bench_;
  std::array<Process, kProcesses> processes_{};
  Process& hostile_ = processes_[0];
  Bytes host_, memory_;
};

std::uint64_t seeds() {
  const char* given = std::getenv("MEMFERRY_SEEDS");
  return given ? std::stoull(given) : 6;
}

class CardRtlRandom : public testing::TestWithParam<std::uint64_t> {};

TEST_P(CardRtlRandom, AgreesWithTheModelBesideAHostileNeighbour) { Trial(GetParam()).run(100); }

INSTANTIATE_TEST_SUITE_P(Seeds, CardRtlRandom, testing::Range<std::uint64_t>(0, seeds()));

}  // namespace
}  // namespace memferry::card_sim
