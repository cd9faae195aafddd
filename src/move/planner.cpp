#include "move/planner.hpp"

#include <sched.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <utility>

#include "memferry/base/size.hpp"
#include "memferry/topology/machine.hpp"

namespace memferry::detail {
namespace {

using namespace std::chrono_literals;

// Cores that copy cannot compute, so an engine that takes none wins until it is this much slower.
constexpr double kPriceOfCores = 2;

// A sample of fewer bytes is mostly noise.
constexpr std::uint64_t kSampleBytes = 32 * MiB;

// An engine that was seen to be slow gets no more work, so only forgetting lets it show that it recovered.
constexpr auto kMemorySpan = 10s;

// Below this, a second device costs more to start than it saves.
constexpr std::uint64_t kSplitFrom = 2 * MiB;

// A copy must make reading at least this much better to be worth its traffic.
constexpr double kWorthwhileBandwidth = 1.1, kWorthwhileLatency = 1.25;

std::string name_in_profile(const Place& place) { return place.kind == "file" ? place.kind : place.name; }

std::string formatted(const char* format, double number) {
  std::array<char, 64> text{};
  std::snprintf(text.data(), text.size(), format, number);
  return text.data();
}

// How loads from the calling thread fare at `place`.
std::optional<Speed> measured_reads(const Profile& profile, const Place& place) {
  const std::string name = "read." + Machine::current().find("local").name + "." + name_in_profile(place);
  const Speed speed{profile.get(name + ".bandwidth", 0), profile.get(name + ".latency", 0)};
  return speed.bandwidth > 0 ? std::optional(speed) : std::nullopt;
}

// Firmware's figures hold for the nearest CPUs only.
std::optional<Speed> claimed_reads(const Place& place) {
  const auto cpu = static_cast<unsigned>(sched_getcpu());
  if (!place.bandwidth || !std::ranges::binary_search(place.cpus, cpu)) return std::nullopt;
  return Speed{static_cast<double>(*place.bandwidth),
               static_cast<double>(place.latency_ns.value_or(0)) / 1e9};
}

Advice compare_reads(const EngineLink& link, const Speed& there, const Speed& here,
                     const std::string& witness) {
  const bool wider = there.bandwidth >= kWorthwhileBandwidth * here.bandwidth;
  const bool nearer = there.latency > 0 && here.latency >= kWorthwhileLatency * there.latency &&
                      kWorthwhileBandwidth * there.bandwidth >= here.bandwidth;
  const auto reads = [&](const Place& place, const Speed& speed) {
    const std::string latency = speed.latency > 0 ? formatted(" and %.0f ns", speed.latency * 1e9) : "";
    return place.name + " reads at " + gigabytes(speed.bandwidth) + latency;
  };
  return {.prefetch = wider || nearer,
          .why = reads(*link.dst, there) + ", and " + reads(*link.src, here) + ", by " + witness};
}

Advice judge_places(const Profile& profile, const EngineLink& link) {
  const Place &dst = *link.dst, &src = *link.src;
  if (!src.addressable) return {.prefetch = true, .why = "loads from " + src.name + " would stall"};
  if (!dst.addressable) return {.prefetch = true, .why = "the bytes are wanted at " + dst.name};
  if (&dst == &src) return {.why = "the bytes are already at " + dst.name};
  if (const auto there = measured_reads(profile, dst), here = measured_reads(profile, src); there && here) {
    return compare_reads(link, *there, *here, "the profile");
  }
  if (const auto there = claimed_reads(dst), here = claimed_reads(src); there && here) {
    return compare_reads(link, *there, *here, "firmware");
  }
  if (&src == &Machine::current().find("fast")) return {.why = src.name + " is this thread's fastest memory"};
  return {.prefetch = true, .why = dst.name + " is taken to be faster, since nothing is measured"};
}

}  // namespace

std::string gigabytes(double bandwidth) { return formatted("%.1f GB/s", bandwidth / 1e9); }

Planner::Planner(std::span<const std::shared_ptr<Engine>> engines, Profile profile)
    : engines_(engines), profile_(std::move(profile)) {}

bool Planner::Knowledge::seen_lately() const {
  return seen_bandwidth > 0 && Clock::now() - seen_at < kMemorySpan;
}

std::optional<Speed> Planner::Knowledge::speed() const {
  if (!seen_lately()) return expected;
  return Speed{seen_bandwidth, expected.value_or(Speed{}).latency};
}

Planner::Knowledge& Planner::about(const EngineLink& link) const {
  const auto [entry, fresh] = links_.try_emplace(link);
  Knowledge& known = entry->second;
  if (!fresh) return known;
  const Engine& engine = *engines_[link.engine];
  const std::string name = "copy." + std::string(engine.name()) + "." + name_in_profile(*link.src) + "." +
                           name_in_profile(*link.dst);
  const Speed measured{profile_.get(name + ".bandwidth", 0), profile_.get(name + ".latency", 0)};
  known.measured = measured.bandwidth > 0;
  known.expected = known.measured ? measured : engine.nominal_speed();
  const auto whole = [&](const char* field, unsigned most) {
    return static_cast<unsigned>(std::clamp<double>(profile_.get(name + field, 0), 0, most));
  };
  known.threads = whole(".threads", Machine::current().threads());
  known.split = static_cast<Split>(whole(".split", static_cast<unsigned>(Split::all)));
  return known;
}

Planner::Knowledge Planner::recall(const EngineLink& link) const {
  const std::lock_guard lock(mutex_);
  return about(link);
}

std::optional<Speed> Planner::speed(const EngineLink& link) const { return recall(link).speed(); }

std::size_t Planner::pick(EngineSet able, const Place& dst, const Place& src, std::uint64_t bytes,
                          std::string* why) const {
  std::optional<std::size_t> best;
  double least_cost = 0;
  std::string figures;
  for (std::size_t engine = 0; engine < engines_.size(); ++engine) {
    if (!able[engine]) continue;
    if (able.count() == 1 && why == nullptr) return engine;
    const Knowledge known = recall({engine, &dst, &src});
    const auto speed = known.speed();
    const bool takes_cores = engines_[engine]->takes_cores();
    if (why != nullptr) {
      const char* witness = known.seen_lately() ? " as seen"
                            : known.measured    ? " as measured"
                                                : " at a guess";
      figures += (best ? "; " : "") + std::string(engines_[engine]->name()) + ": " +
                 (speed ? gigabytes(speed->bandwidth) + witness : "not measured") +
                 (takes_cores ? ", on the program's cores" : "");
    }
    // Without a figure, an engine keeps its rank: it wins if it is first, and loses if it is not.
    if (!speed && best) continue;
    const double seconds = speed ? speed->latency + static_cast<double>(bytes) / speed->bandwidth : 0;
    const double cost = takes_cores ? kPriceOfCores * seconds : seconds;
    if (best && cost >= least_cost) continue;
    best = engine;
    least_cost = cost;
  }
  if (why != nullptr) {
    *why =
        (able.count() == 1 ? "the only engine for it (" : "the cheapest in time and cores (") + figures + ")";
  }
  return best.value_or(0);
}

Hints Planner::complete(const EngineLink& link, std::uint64_t bytes, Hints wishes) const {
  const Knowledge known = recall(link);
  if (!engines_[link.engine]->takes_cores()) {
    if (wishes.split == Split::automatic && bytes >= kSplitFrom) wishes.split = known.split;
    return wishes;
  }
  if (wishes.threads == 0) wishes.threads = known.threads;
  // The reader will be near the destination, and may find the bytes in a cache that they share.
  if (wishes.nodes.empty() && link.dst->node && Machine::current().places().size() > 1) {
    wishes.nodes = {*link.dst->node};
  }
  return wishes;
}

Advice Planner::advise(const EngineLink& link) const {
  Advice advice = judge_places(profile_, link);
  if (!engines_[link.engine]->takes_cores()) return advice;
  // Two computing threads for each that copies did best in Perarnau et al., CLUSTER 2016.
  const unsigned share = std::max(1U, Machine::current().threads() / 3);
  const unsigned saturating = recall(link).threads;
  advice.copy_threads = saturating == 0 ? share : std::min(share, saturating);
  return advice;
}

void Planner::began(const EngineLink& link, Deadline now) {
  const std::lock_guard lock(mutex_);
  about(link).meter.began(now);
}

void Planner::ended(const EngineLink& link, std::uint64_t bytes, Deadline now) {
  const std::lock_guard lock(mutex_);
  Knowledge& known = about(link);
  const auto sample = known.meter.ended(bytes, now, kSampleBytes);
  if (!sample) return;
  known.seen_bandwidth =
      known.seen_lately() ? (3 * known.seen_bandwidth + sample->bandwidth) / 4 : sample->bandwidth;
  known.seen_at = now;
}

}  // namespace memferry::detail
