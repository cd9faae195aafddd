// Seeded tests, once for each predictor. MEMFERRY_SEEDS says how many seeds to run.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <random>
#include <vector>

#include "routers.hpp"

namespace memferry::vlink {
namespace {

class Dice {
 public:
  explicit Dice(unsigned seed) : engine_(seed) {}

  unsigned below(std::size_t bound) { return engine_() % bound; }
  bool percent(unsigned chance) { return below(100) < chance; }
  unsigned one_of(std::initializer_list<unsigned> values) { return values.begin()[below(values.size())]; }

  /// Leaves room for a ring below the end of the RTL's addresses.
  std::uint64_t address() { return engine_() % (kRtlSizes.addresses - kMaxRingLines) * kLineBytes; }

 private:
  std::mt19937_64 engine_;
};

RouterSettings random_settings(Predictor predictor, Dice& dice) {
  const auto up_to = [&](unsigned most) { return std::min(most, dice.one_of({3, 8, 21, most, most})); };
  RouterSettings settings{.producer_entries = up_to(kRtlSizes.lines),
                          .consumer_entries = up_to(kRtlSizes.requests),
                          .speculation_entries = up_to(kRtlSizes.registrations),
                          .predictor = predictor,
                          .max_delay = dice.one_of({40, 300})};
  if (dice.percent(50)) return settings;
  for (unsigned* cycles : {&settings.zeta, &settings.tau, &settings.delta, &settings.retry, &settings.step}) {
    *cycles = dice.one_of({0, 1, 7, 60, 0xffff});
  }
  for (unsigned* small : {&settings.alpha, &settings.beta, &settings.haste, &settings.patience}) {
    *small = dice.one_of({0, 1, 2, 4, 15});
  }
  return settings;
}

/// Carries outcomes back, late and out of order, and is not always ready.
class Network {
 public:
  explicit Network(Dice& dice) : dice_(dice) { change(); }

  void change() {
    latency_ = dice_.one_of({1, 1, 4, 30});
    ready_percent_ = dice_.one_of({100, 100, 70, 15});
  }

  void carry(Outcome outcome, std::uint64_t now) {
    late_.push_back({now + 1 + dice_.below(latency_), outcome});
  }

  RouterInputs inputs(std::uint64_t now) {
    RouterInputs inputs{.network_ready = dice_.percent(ready_percent_)};
    const auto due = std::ranges::find_if(late_, [&](const Late& late) { return late.due <= now; });
    if (due == late_.end()) return inputs;
    inputs.outcome = due->outcome;
    late_.erase(due);
    return inputs;
  }

  [[nodiscard]] bool empty() const { return late_.empty(); }

 private:
  struct Late {
    std::uint64_t due;
    Outcome outcome;
  };

  Dice& dice_;
  std::vector<Late> late_;
  unsigned latency_ = 1;
  unsigned ready_percent_ = 100;
};

/// Producers and consumers that keep the rules, and know from the answers alone what each injection must be.
class Users {
 public:
  Users(Predictor predictor, unsigned seed)
      : dice_(seed),
        settings_(random_settings(predictor, dice_)),
        most_links_(std::min({settings_.producer_entries, settings_.consumer_entries, kRtlSizes.links})),
        routers_(settings_, seed),
        queues_(std::min<unsigned>(most_links_, dice_.one_of({1, 3, 10, 40}))) {}

  void run(unsigned cycles) {
    network_.change();
    const unsigned pushes = dice_.one_of({10, 45, 85});
    accept_percent_ = dice_.one_of({20, 60, 95});
    for (unsigned i = 0; i < cycles; ++i) {
      const auto link = static_cast<std::uint16_t>(dice_.below(queues_.size()));
      step(queues_[link].open && dice_.percent(pushes) ? push_of(link, next_number_++) : other_packet(link));
    }
  }

  /// With caches that accept everything, each line that is left must arrive and each entry must come free.
  void finish() {
    accept_percent_ = 100;
    for (std::uint16_t link = 0; link < most_links_; ++link) {
      if (link >= queues_.size() || !queues_[link].open) continue;
      const Queue& queue = queues_[link];
      for (std::uint16_t endpoint = 0; endpoint < kEndpoints; ++endpoint)
        insist({Op::withdraw, link, {0, endpoint}});
      for (unsigned i = 0; !queue.lines.empty(); ++i) {
        ASSERT_LT(i, 20'000) << "link " << link << " is stuck";
        step(Packet{Op::fetch, link, {0, 0, dice_.address()}});
      }
      insist({Op::close, link});
    }
    while (routers_.twin().idle_cycles() != Router::kForever || !network_.empty()) step(std::nullopt);
    const RouterCounters& counters = routers_.twin().counters();
    EXPECT_EQ(counters.demand_accepted + counters.speculation_accepted, delivered_);
    EXPECT_EQ(counters.discarded, pushed_ - delivered_);
    for (std::uint16_t link = 0; link < most_links_; ++link) {
      ASSERT_EQ(routers_.send({Op::open, link}), Answer::accepted);
    }
  }

  [[nodiscard]] const RouterCounters& counters() const { return routers_.twin().counters(); }

 private:
  static constexpr unsigned kEndpoints = 3;

  struct Endpoint {
    std::deque<Target> requests;
    std::optional<Packet> ring;  // Its `ring_first` follows the next line to fill.
    bool leaving = false;
  };

  struct Queue {
    bool open = false;
    std::deque<Line> lines;
    std::array<Endpoint, kEndpoints> endpoints;
  };

  std::optional<Packet> other_packet(std::uint16_t link) {
    const Queue& queue = queues_[link];
    if (!queue.open) return Packet{Op::open, link};
    const Target target{static_cast<std::uint16_t>(dice_.below(kRtlSizes.cores)),
                        static_cast<std::uint16_t>(dice_.below(kEndpoints)), dice_.address()};
    const Endpoint& endpoint = queue.endpoints[target.endpoint];
    if (dice_.below(150) == 0) return Packet{Op::close, link};
    if (endpoint.leaving || dice_.percent(5)) return Packet{Op::withdraw, link, target};
    if (!endpoint.ring && dice_.percent(10)) {
      const auto lines = static_cast<std::uint8_t>(dice_.one_of({1, 2, 5, kMaxRingLines}));
      return Packet{Op::enrol, link, target, lines, static_cast<std::uint8_t>(dice_.below(lines))};
    }
    if (dice_.percent(link % 2 == 0 ? 60 : 4)) return Packet{Op::fetch, link, target};
    return std::nullopt;
  }

  void insist(const Packet& packet) {
    for (unsigned i = 0; step(packet) != Answer::accepted; ++i) ASSERT_LT(i, 2000) << "never accepted";
  }

  std::optional<Answer> step(const std::optional<Packet>& packet) {
    RouterInputs inputs = network_.inputs(routers_.twin().cycle());
    inputs.packet = packet;
    const RouterOutputs outputs = routers_.step(inputs);
    if (outputs.injection) receive(*outputs.injection);
    if (packet) note(*packet, *outputs.answer);
    return outputs.answer;
  }

  void note(const Packet& packet, Answer answer) {
    ASSERT_NE(answer, Answer::fault);
    Queue& queue = queues_[packet.link];
    Endpoint& endpoint = queue.endpoints[packet.target.endpoint];
    if (packet.op == Op::withdraw) endpoint.leaving = true;
    if (answer != Answer::accepted) return;
    switch (packet.op) {
      case Op::push:
        queue.lines.push_back(packet.line);
        ++pushed_;
        break;
      case Op::fetch:
        endpoint.requests.push_back(packet.target);
        break;
      case Op::enrol:
        endpoint.ring = packet;
        break;
      case Op::withdraw:
        endpoint = {};
        break;
      case Op::open:
        queue = {.open = true};
        break;
      case Op::close:
        queue.open = false;
        break;
    }
  }

  void receive(const Injection& injection) {
    const bool accepted = dice_.percent(accept_percent_);
    network_.carry({injection.link, accepted}, routers_.twin().cycle() - 1);
    Queue& queue = queues_[injection.link];
    ASSERT_TRUE(!queue.lines.empty() && injection.line == queue.lines.front())
        << "lost, doubled or reordered";
    if (accepted) queue.lines.pop_front();
    delivered_ += accepted;

    Endpoint& endpoint = queue.endpoints.at(injection.target.endpoint);
    if (injection.speculative) {
      ASSERT_TRUE(endpoint.ring) << "pushed to an endpoint that is not registered";
      Target expected = endpoint.ring->target;
      expected.address += endpoint.ring->ring_first * kLineBytes;
      ASSERT_TRUE(injection.target == expected) << "not the ring's next line";
      endpoint.ring->ring_first = (endpoint.ring->ring_first + accepted) % endpoint.ring->ring_lines;
    } else {
      ASSERT_TRUE(!endpoint.requests.empty() && injection.target == endpoint.requests.front())
          << "not the endpoint's oldest request";
      endpoint.requests.pop_front();
    }
  }

  Dice dice_;
  RouterSettings settings_;
  std::uint16_t most_links_;
  Routers routers_;
  std::vector<Queue> queues_;
  Network network_{dice_};
  unsigned accept_percent_ = 100;
  std::uint64_t next_number_ = 0, pushed_ = 0, delivered_ = 0;
};

/// Any operation at any time, allowed or not.
Packet wild_packet(Dice& dice, unsigned links, unsigned push_weight) {
  const unsigned roll = dice.below(push_weight + 60);
  const Op op = roll < 1    ? Op::close
                : roll < 12 ? Op::open
                : roll < 18 ? Op::withdraw
                : roll < 28 ? Op::enrol
                : roll < 60 ? Op::fetch
                            : Op::push;
  const auto link = static_cast<std::uint16_t>(kRtlSizes.links - 1 - dice.below(links));
  // Odd links mostly go without requests, so that they speculate.
  if (op == Op::fetch && link % 2 != 0 && dice.percent(90)) return push_of(link, dice.address());
  return {op,
          link,
          {static_cast<std::uint16_t>(dice.below(kRtlSizes.cores)),
           static_cast<std::uint16_t>(dice.one_of({0, 1, kRtlSizes.endpoints / 2, kRtlSizes.endpoints - 1})),
           dice.address()},
          static_cast<std::uint8_t>(dice.one_of({0, 1, 3, 3, kMaxRingLines})),
          static_cast<std::uint8_t>(dice.one_of({0, 0, 2, kMaxRingLines - 1})),
          numbered_line(dice.address())};
}

class VlinkRtlRandom : public testing::TestWithParam<Predictor> {
 protected:
  static std::vector<unsigned> seeds() {
    const char* given = std::getenv("MEMFERRY_SEEDS");
    std::vector<unsigned> seeds(given ? std::strtoul(given, nullptr, 10) : 8);
    for (unsigned i = 0; i < seeds.size(); ++i) seeds[i] = 4 * i + static_cast<unsigned>(GetParam());
    return seeds;
  }

  void add(const RouterCounters& counters) {
    rarest_[0] += counters.refused_pushes;
    rarest_[1] += counters.refused_fetches;
    rarest_[2] += counters.demand_rejected;
    rarest_[3] += counters.speculation_accepted;
    rarest_[4] += counters.speculation_rejected;
    rarest_[5] += counters.discarded;
  }

  void TearDown() override {
    if (HasFailure()) return;
    EXPECT_GE(std::ranges::min(rarest_), 50) << "the seeds hardly reach some event";
  }

 private:
  std::array<std::uint64_t, 6> rarest_{};
};

TEST_P(VlinkRtlRandom, TheTwinEqualsTheRtlWhateverArrives) {
  for (const unsigned seed : seeds()) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    // The RTL's clock wraps during some runs.
    Routers routers(random_settings(GetParam(), dice), seed, dice.percent(50) ? 0 : (1ULL << 32) - 1500);
    Network network(dice);
    const unsigned links = std::min(dice.one_of({1, 2, 6, 20, kRtlSizes.links}), kRtlSizes.links);
    for (unsigned phase = 0; phase < 8; ++phase) {
      network.change();
      const unsigned load = dice.one_of({2, 30, 100, 100});
      const unsigned push_weight = dice.one_of({5, 40, 200});
      const unsigned accept_percent = dice.one_of({5, 50, 90});
      for (unsigned i = 0; i < 500; ++i) {
        if (load < 100 && network.empty()) routers.skip_idle(dice.below(8));
        const std::uint64_t now = routers.twin().cycle();
        RouterInputs inputs = network.inputs(now);
        if (dice.percent(load)) inputs.packet = wild_packet(dice, links, push_weight);
        const auto injection = routers.step(inputs).injection;
        if (injection) network.carry({injection->link, dice.percent(accept_percent)}, now);
      }
    }
    add(routers.twin().counters());
  }
}

TEST_P(VlinkRtlRandom, NoLineIsLostDoubledOrReordered) {
  for (const unsigned seed : seeds()) {
    SCOPED_TRACE(seed);
    Users users(GetParam(), seed);
    for (unsigned phase = 0; phase < 6 && !HasFailure(); ++phase) users.run(500);
    if (!HasFailure()) users.finish();
    if (HasFailure()) return;
    add(users.counters());
  }
}

INSTANTIATE_TEST_SUITE_P(Predictors, VlinkRtlRandom,
                         testing::Values(Predictor::zero_delay, Predictor::adaptive, Predictor::tuned,
                                         Predictor::paced));

}  // namespace
}  // namespace memferry::vlink
