// The thesis's experiments, in cycles of the RTL. Each checks the bytes that it moved.
#pragma once

#include "testbench.hpp"

namespace memferry::card_sim {

/// Equal copies that follow each other in memory.
struct Traffic {
  unsigned op;  ///< MFC_OP_TO_CARD or MFC_OP_FROM_CARD.
  std::size_t size;
  std::size_t count = 1;  ///< For each function.
  unsigned functions = 1;
  std::size_t host_offset = 0, card_offset = 0;
};

inline Testbench testbench_for(const Options& options, std::size_t bytes) {
  return {options, (bytes / kHostPage + 1) * kHostPage, bytes / kPageBytes + 1};
}

/// The cycles from the first doorbell to the last completion, while the functions keep their rings full.
inline std::uint64_t cycles_for(const Options& options, const Traffic& traffic) {
  const std::size_t each = traffic.size * traffic.count, total = each * traffic.functions;
  Testbench bench = testbench_for(options, total + std::max(traffic.host_offset, traffic.card_offset));
  std::vector<Testbench::Function*> functions;
  for (unsigned id = 1; id <= traffic.functions; ++id) functions.push_back(&bench.start_open(id, 8));
  Bytes host = bench.host, memory = bench.memory;
  const bool to_card = traffic.op == MFC_OP_TO_CARD;
  const std::size_t to = to_card ? traffic.card_offset : traffic.host_offset;
  const std::size_t from = to_card ? traffic.host_offset : traffic.card_offset;
  std::memcpy(&(to_card ? memory : host)[to], &(to_card ? host : memory)[from], total);

  const std::uint64_t start = bench.card->cycle();
  for (std::size_t at = 0; at < each; at += traffic.size) {
    for (auto* function : functions) {
      const std::size_t own = (function->id - 1) * each + at;
      bench.submit(*function, descriptor(traffic.op, to + own, from + own, traffic.size));
    }
  }
  for (const auto* function : functions) bench.drain(*function);
  if (bench.host != host || bench.memory != memory) throw std::logic_error("the card copied wrong bytes");
  return bench.card->cycle() - start;
}

inline double bytes_per_second(const Options& options, const Traffic& traffic) {
  const auto bytes = static_cast<double>(traffic.size * traffic.count * traffic.functions);
  return bytes * kClockHz / static_cast<double>(cycles_for(options, traffic));
}

/// Has a function for each of `sizes` read `each` bytes in copies of that size. Returns what each has
/// received when the first is done, as a multiple of an equal share.
inline std::vector<double> shares(const Options& options, const std::vector<std::size_t>& sizes,
                                  std::size_t each) {
  Testbench bench = testbench_for(options, each * sizes.size());
  std::vector<Testbench::Function*> functions;
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    auto* function = functions.emplace_back(&bench.start_open(index + 1, 12));
    for (std::size_t at = 0; at < each; at += sizes[index]) {
      const std::size_t own = index * each + at;
      bench.queue(*function, descriptor(MFC_OP_FROM_CARD, own, own, std::min(sizes[index], each - at)));
    }
  }
  std::vector<std::size_t> received(sizes.size());
  std::size_t total = 0, most = 0;
  bench.on_data = [&](std::size_t at, std::size_t bytes) {
    most = std::max(most, received[at / each] += bytes);
    total += bytes;
  };
  for (const auto* function : functions)
    bench.write_register(*function, MFC_REG_DOORBELL, function->submitted);
  bench.run_until([&] { return most == each; });

  std::vector<double> result;
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    if (std::memcmp(&bench.host[index * each], &bench.memory[index * each], received[index]) != 0) {
      throw std::logic_error("the card copied wrong bytes");
    }
    result.push_back(static_cast<double>(received[index] * sizes.size()) / static_cast<double>(total));
  }
  return result;
}

}  // namespace memferry::card_sim
