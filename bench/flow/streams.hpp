// The workloads in which small messages stream one way: incast, outcast, pipeline, firewall, FIR, chasing.
#pragma once

#include <numeric>
#include <random>

#include "flow/workload.hpp"

namespace bench::flow {

/// Eight sources send to one sink.
inline void incast(Workload& work, Size size) {
  constexpr std::uint64_t kSources = 8;
  const std::uint64_t each = size.of(60'000);
  work.set_count(kSources * each);
  const std::size_t sink = work.add_sum();
  for (std::uint64_t first = 0; first < work.count; first += each) {
    work.chain(
        {work.add_source(first, first + each, [](Message& it) { it.words[0] = scramble(it.id); }), sink});
  }
}

inline std::uint64_t scramble_times(std::uint64_t word, int times) noexcept {
  while (times-- > 0) word = scramble(word + 1);
  return word;
}

/// One source feeds replicas of a sink, each of which takes four times as long for a message.
inline void outcast(Workload& work, Size size) {
  work.set_count(size.of(200'000));
  const auto results = std::make_shared<std::vector<std::uint64_t>>(work.count);
  const auto consume = [&work, into = results->data()](Message* it) {
    into[it->id] += scramble_times(it->words[0], 32);
    work.latencies.arrive(it->id);
    return Sent{0};
  };
  work.chain({work.add_source(0, work.count, [](Message& it) { it.words[0] = scramble_times(it.id, 8); }),
              work.add({.name = "consume", .outputs = 0, .replicas = size.replicas}, consume)});
  work.stages.back().uses = [results](const Message& it, Footprint& data) { data.writes(*results, it.id); };
  work.answer = [results] { return std::accumulate(results->begin(), results->end(), std::uint64_t{0}); };
}

// A packet is its header: word 1 has the addresses, and word 2 the ports and the protocol.
inline void make_packet(Message& packet) noexcept {
  for (std::size_t word = 1; word < packet.words.size(); ++word)
    packet.words[word] = scramble(packet.id * 8 + word);
}

inline std::uint64_t checksum(const Message& packet) noexcept {
  std::uint64_t sum = 0;
  for (const std::uint64_t word : packet.words) sum += (word & 0xFFFFFFFF) + (word >> 32);
  while (sum >> 16 != 0) sum = (sum & 0xFFFF) + (sum >> 16);
  return ~sum & 0xFFFF;
}

/// Packets are made, checksummed, routed and counted. The middle stages have replicas.
inline void pipeline(Workload& work, Size size) {
  work.set_count(size.of(200'000));
  std::vector<std::uint16_t> table(1 << 16);
  std::ranges::generate(table, [at = 0]() mutable { return scramble(++at); });
  const auto route = [table](Message& packet) {
    const std::uint16_t network = table[packet.words[1] >> 48];
    packet.words[3] = table[network ^ (packet.words[1] >> 32 & 0xFFFF)];
    packet.words[0] = checksum(packet);
  };
  work.chain(
      {work.add_source(0, work.count, make_packet),
       work.add_map("checksum", size.replicas, [](Message& packet) { packet.words[0] = checksum(packet); }),
       work.add_map("route", size.replicas, route), work.add_sum()});
  work.stages[2].uses = [table](const Message& packet, Footprint& data) {
    data.reads(table, packet.words[1] >> 48);
    data.reads(table, table[packet.words[1] >> 48] ^ (packet.words[1] >> 32 & 0xFFFF));
  };
}

/// Packets are parted by protocol, and each kind is checked against rules of its own.
inline void firewall(Workload& work, Size size) {
  work.set_count(size.of(300'000));
  const auto rules = [&work](const char* name, std::uint64_t seed) {
    std::array<std::uint32_t, 32> denied{};
    std::ranges::generate(denied, [&] { return scramble(++seed) & 0xFF; });
    return work.add({.name = name}, [denied](Message* packet) -> Sent {
      packet->words[0] = checksum(*packet);
      return std::ranges::count(denied, static_cast<std::uint32_t>(packet->words[1] >> 56)) == 0 ? 1 : 0;
    });
  };
  const std::size_t source = work.add_source(0, work.count, make_packet);
  const std::size_t part = work.add({.name = "part", .outputs = 2}, [](Message* packet) {
    packet[1] = packet[0];
    return Sent{1} << (packet->words[2] & 1);
  });
  const std::size_t tcp = rules("tcp", 0), udp = rules("udp", 100), sum = work.add_sum();
  work.chain({source, part, tcp, sum});
  work.edges.push_back({part, udp, 1});
  work.chain({udp, sum});
}

/// A filter of 32 taps, a stage each. Word 1 is the delayed sample, and word 0 the sum so far.
inline void fir(Workload& work, Size size) {
  work.set_count(size.of(50'000));
  work.needs_order = true;
  std::vector stages{
      work.add_source(0, work.count, [](Message& it) { it.words[1] = scramble(it.id) >> 48; })};
  for (std::uint64_t tap = 1; tap <= 32; ++tap) {
    stages.push_back(work.add_map("tap", 1, [tap, held = std::uint64_t{0}](Message& it) mutable {
      it.words[0] += tap * it.words[1];
      std::swap(held, it.words[1]);
    }));
  }
  // A plain sum would not depend on the order.
  stages.push_back(work.add({.name = "digest", .outputs = 0}, [&work](Message* it) {
    work.sum = work.sum * 31 + it->words[0];
    work.latencies.arrive(it->id);
    return Sent{0};
  }));
  work.chain(stages);
  work.answer = [&work] { return work.sum; };
}

/// Each message names a buffer of links. Replicas of a filter chase them and pass a quarter of the messages
/// to four more stages, marked `* 0`, which chase on.
inline void chasing(Workload& work, Size size) {
  constexpr std::size_t kBuffers = 256, kLinks = 1024;
  static const std::vector<std::uint32_t> links = [] {
    std::vector<std::uint32_t> all(kBuffers * kLinks);
    std::iota(all.begin(), all.end(), 0);
    std::mt19937 random(1);
    for (auto at = all.begin(); at != all.end(); at += kLinks) std::shuffle(at, at + kLinks, random);
    return all;
  }();
  const auto chase = [next = links.data()](Message& it) {
    for (int hop = 0; hop < 64; ++hop) it.words[0] = next[it.words[0]];
  };
  work.set_count(size.of(60'000));
  std::vector stages{
      work.add_source(0, work.count,
                      [](Message& it) { it.words[0] = scramble(it.id) % (kBuffers * kLinks); }),
      work.add({.name = "filter", .replicas = size.replicas},
               [chase](Message* it) { return chase(*it), Sent{it->words[0] % 4 == 0}; })};
  for (int stage = 0; stage < 4; ++stage) stages.push_back(work.add_map("chase", 0, chase));
  for (const std::size_t stage : std::span(stages).subspan(1)) {
    work.stages[stage].uses = [](const Message& it, Footprint& data) {
      for (std::uint64_t hop = 0, at = it.words[0]; hop < 64; ++hop, at = links[at]) data.reads(links, at);
    };
  }
  stages.push_back(work.add_sum(0));
  work.chain(stages);
}

}  // namespace bench::flow
