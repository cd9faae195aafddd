// The workloads that share out a data set: search, and triangle count, degree and betweenness centrality.
#pragma once

#include <atomic>
#include <cstring>
#include <numeric>
#include <random>
#include <string>

#include "flow/workload.hpp"

namespace bench::flow {

/// Counts a word in chunks of a text, which lies in memory.
inline void search(Workload& work, Size size) {
  constexpr std::size_t kChunk = 4096, kChunks = 2048;
  static constexpr std::string_view kWord = "ferry";
  static const std::string text = [] {
    std::string letters(kChunks * kChunk + kWord.size(), ' ');
    std::mt19937 random(1);
    for (char& letter : letters) letter = static_cast<char>('a' + random() % 26);
    for (int planted = 0; planted < 500; ++planted)
      kWord.copy(&letters[random() % (kChunks * kChunk)], kWord.size());
    return letters;
  }();
  const auto find = [](Message* chunk) {
    const auto part = std::string_view(text).substr(chunk->id % kChunks * kChunk, kChunk + kWord.size() - 1);
    for (std::size_t at = 0; (at = part.find(kWord, at)) != part.npos; ++at) ++chunk->words[0];
    return Sent{chunk->words[0] != 0};
  };
  work.set_count(size.of(24'000));
  work.chain({work.add_source(0, work.count, [](Message&) {}),
              work.add({.name = "find", .replicas = size.replicas}, find), work.add_sum(0)});
  work.stages[1].uses = [](const Message& chunk, Footprint& data) {
    data.reads(text, chunk.id % kChunks * kChunk, kChunk);
  };
}

/// A random undirected graph in which low vertices have many more edges. Each list is sorted.
class Network {
 public:
  Network(std::uint32_t vertices, unsigned edges_each) : lists_(vertices) {
    std::mt19937_64 random(1);
    for (std::uint32_t from = 0; from < vertices; ++from) {
      for (unsigned edge = 0; edge < edges_each; ++edge) {
        const auto to = static_cast<std::uint32_t>(random() % (random() % vertices + 1));
        if (to == from) continue;
        lists_[from].push_back(to);
        lists_[to].push_back(from);
      }
    }
    for (auto& list : lists_) {
      std::ranges::sort(list);
      list.erase(std::unique(list.begin(), list.end()), list.end());
    }
  }

  [[nodiscard]] std::size_t size() const noexcept { return lists_.size(); }
  [[nodiscard]] std::span<const std::uint32_t> operator[](std::size_t vertex) const { return lists_[vertex]; }

  void read(std::size_t vertex, Footprint& data) const {
    data.reads(lists_[vertex], 0, lists_[vertex].size());
  }

  static const Network& large() {
    static const Network network(1 << 15, 8);
    return network;
  }

 private:
  std::vector<std::vector<std::uint32_t>> lists_;
};

inline std::size_t add_vertices(Workload& work, const Network& network) {
  return work.add_source(0, work.count, [&network](Message& it) { it.words[1] = it.id % network.size(); });
}

/// Counts each triangle at its lowest vertex: one stage finds a vertex's higher neighbours, and replicas
/// intersect their lists.
inline void tc(Workload& work, Size size) {
  const Network& network = Network::large();
  const auto find_higher = [&network](Message& it) {
    const auto list = network[it.words[1]];
    it.words[2] = std::ranges::upper_bound(list, it.words[1]) - list.begin();
  };
  const auto intersect = [&network](Message& it) {
    for (auto higher = network[it.words[1]].subspan(it.words[2]); !higher.empty();) {
      const auto theirs = network[higher.front()];
      higher = higher.subspan(1);
      for (auto one = higher.begin(), other = theirs.begin(); one != higher.end() && other != theirs.end();) {
        const std::uint32_t left = *one, right = *other;
        it.words[0] += left == right ? 1 : 0;
        one += left <= right ? 1 : 0;
        other += right <= left ? 1 : 0;
      }
    }
  };
  work.set_count(size.of(network.size()));
  work.chain({add_vertices(work, network), work.add_map("find higher", 1, find_higher),
              work.add_map("intersect", size.replicas, intersect), work.add_sum()});
  work.stages[1].uses = [&network](const Message& it, Footprint& data) { network.read(it.words[1], data); };
  work.stages[2].uses = [&network](const Message& it, Footprint& data) {
    network.read(it.words[1], data);
    for (const std::uint32_t higher : network[it.words[1]].subspan(it.words[2])) network.read(higher, data);
  };
}

/// Replicas add each vertex's edges to the degrees of its neighbours.
inline void dc(Workload& work, Size size) {
  const Network& network = Network::large();
  const auto degrees = std::make_shared<std::vector<std::atomic<std::uint32_t>>>(network.size());
  const auto count = [&work, &network, of = degrees->data()](Message* it) {
    for (const std::uint32_t to : network[it->words[1]]) of[to].fetch_add(1, std::memory_order_relaxed);
    work.latencies.arrive(it->id);
    return Sent{0};
  };
  work.set_count(size.of(4 * network.size()));
  work.chain({add_vertices(work, network),
              work.add({.name = "count", .outputs = 0, .replicas = size.replicas}, count)});
  work.stages[1].uses = [&network, degrees](const Message& it, Footprint& data) {
    network.read(it.words[1], data);
    for (const std::uint32_t to : network[it.words[1]]) data.writes(*degrees, to);
  };
  work.answer = [degrees] {
    return std::accumulate(degrees->begin(), degrees->end(), std::uint64_t{0},
                           [](std::uint64_t sum, const auto& degree) { return sum * 31 + degree; });
  };
}

inline constexpr std::uint32_t kBcVertices = 512;
using Dependencies = std::array<float, kBcVertices>;

/// Brandes's algorithm for one source: how much its shortest paths depend on each vertex.
inline void find_dependencies(const Network& network, std::uint32_t source, Dependencies& dependency) {
  std::array<std::uint32_t, kBcVertices> order{source}, distance{};
  std::array<float, kBcVertices> paths{};
  distance[source] = 1;
  paths[source] = 1;
  std::size_t reached = 1;
  for (std::size_t at = 0; at < reached; ++at) {
    const std::uint32_t from = order[at];
    for (const std::uint32_t to : network[from]) {
      if (distance[to] == 0) distance[order[reached++] = to] = distance[from] + 1;
      if (distance[to] == distance[from] + 1) paths[to] += paths[from];
    }
  }
  while (--reached > 0) {
    const std::uint32_t from = order[reached];
    for (const std::uint32_t to : network[from]) {
      if (distance[to] == distance[from] + 1)
        dependency[from] += paths[from] / paths[to] * (1 + dependency[to]);
    }
  }
}

/// Replicas work from one source vertex each, and a sink adds up their results.
inline void bc(Workload& work, Size size) {
  static const Network network(kBcVertices, 4);
  work.set_count(size.of(2 * kBcVertices));
  const auto rows = std::make_shared<std::vector<Dependencies>>(work.count);
  const auto centrality = std::make_shared<std::array<std::uint64_t, kBcVertices>>();
  const auto explore = [rows](Message& it) { find_dependencies(network, it.words[1], (*rows)[it.id]); };
  // In fixed point, so that the order does not matter.
  const auto add_up = [&work, rows, &total = *centrality](Message* it) {
    for (std::size_t at = 0; at < kBcVertices; ++at)
      total[at] += static_cast<std::int32_t>((*rows)[it->id][at] * 1024);
    work.latencies.arrive(it->id);
    return Sent{0};
  };
  work.chain({add_vertices(work, network), work.add_map("explore", size.replicas, explore),
              work.add({.name = "add up", .outputs = 0}, add_up)});
  work.stages[1].uses = [rows](const Message& it, Footprint& data) {
    for (std::size_t vertex = 0; vertex < kBcVertices; ++vertex) network.read(vertex, data);
    data.writes(*rows, it.id);
  };
  work.stages[2].uses = [rows](const Message& it, Footprint& data) { data.reads(*rows, it.id); };
  work.answer = [centrality] {
    return std::accumulate(centrality->begin(), centrality->end(), std::uint64_t{0},
                           [](std::uint64_t sum, std::uint64_t each) { return sum * 31 + each; });
  };
}

}  // namespace bench::flow
