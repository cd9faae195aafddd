#include "move/router.hpp"

#include <algorithm>
#include <utility>

#include "memferry/base/size.hpp"
#include "memferry/base/trace.hpp"
#include "memferry/memory/where.hpp"
#include "move/relay.hpp"

namespace memferry::detail {
namespace {

// The size that a route is judged for when none is given.
constexpr std::uint64_t kLargeCopy = 64 * MiB;

// From this size, a transfer's time is its bytes' time.
constexpr std::uint64_t kWatchedTransfer = 256 * KiB;

std::pair<const Place*, const Place*> places_of(const Transfer& transfer) {
  return {transfer.dst.place, transfer.src.place};
}

// The work's settings, for other transfers.
Batch like(const Batch& work, std::vector<Transfer> transfers) {
  return {work.operation, std::move(transfers), work.fill, work.layout, work.stop, work.hints};
}

// Cuts fall on multiples of `piece` in the file or device, whose transfers must be aligned.
std::vector<Transfer> split(std::vector<Transfer> transfers, std::uint64_t piece) {
  const auto fits = [&](const Transfer& transfer) { return transfer.dst.size <= piece; };
  if (std::ranges::all_of(transfers, fits)) return transfers;
  std::vector<Transfer> pieces;
  for (const Transfer& whole : transfers) {
    const std::uint64_t origin = whole.src.place->addressable ? whole.dst.offset : whole.src.offset;
    for (std::uint64_t at = 0, size = 0; at < whole.dst.size; at += size) {
      size = fits(whole) ? whole.dst.size : std::min(piece - (origin + at) % piece, whole.dst.size - at);
      pieces.push_back({whole.dst.borrow(at, size), whole.src.borrow(at, size)});
    }
  }
  return pieces;
}

Completion traced(const Engine& engine, const Batch& batch, Completion done) {
  if (!trace::enabled()) return done;
  const std::uint64_t bytes = bytes_of(batch.transfers);
  const auto [dst, src] = places_of(batch.transfers.front());
  return [track = "copy: " + std::string(engine.name()), name = src->name + " to " + dst->name, bytes,
          begin = Clock::now(), done = std::move(done)](Outcome outcome) {
    trace::record(track, name, begin, Clock::now(), bytes);
    done(std::move(outcome));
  };
}

}  // namespace

void join_neighbours(std::vector<Transfer>& transfers) {
  const auto continues = [](const Region& first, const Region& next) {
    return (first.place->addressable || first.handle == next.handle) &&
           position_of(first) + first.size == position_of(next);
  };
  auto last = transfers.begin();
  for (auto next = last + 1; next != transfers.end(); ++next) {
    if (continues(last->dst, next->dst) && continues(last->src, next->src)) {
      last->src.size = last->dst.size += next->dst.size;
    } else if (++last != next) {
      *last = std::move(*next);
    }
  }
  transfers.erase(last + 1, transfers.end());
}

Error cancelled_error() { return {ErrorKind::cancelled, "the copy was cancelled"}; }

Router::Router(std::vector<std::shared_ptr<Engine>> engines, Profile profile, packed::ContestRules rules)
    : engines_(std::move(engines)), planner_(engines_, std::move(profile)), compression_(std::move(rules)) {
  if (engines_.size() > available_.size()) throw Error::invalid("a Mover takes at most 64 engines");
  for (std::size_t i = 0; i < engines_.size(); ++i) {
    available_[i] = engines_[i]->loads_driver() || !engines_[i]->why_unavailable();
  }
}

Router::~Router() {
  std::unique_lock lock(mutex_);
  idle_.wait(lock, [&] { return jobs_ == 0; });
}

void Router::job_began() {
  const std::lock_guard lock(mutex_);
  ++jobs_;
}

void Router::job_ended() {
  // Under the lock, since the destructor may run as soon as that is free.
  const std::lock_guard lock(mutex_);
  if (--jobs_ == 0) idle_.notify();
}

EngineSet Router::choose(std::string_view name) const {
  if (name.empty()) return available_;
  std::string names;
  for (std::size_t i = 0; i < engines_.size(); ++i) {
    names += (i == 0 ? "" : ", ") + std::string(engines_[i]->name());
    if (engines_[i]->name() != name) continue;
    const bool lacks_driver = engines_[i]->loads_driver() && engines_[i]->why_unavailable();
    if (available_[i] && !lacks_driver) return EngineSet().set(i);
    throw Error(ErrorKind::unavailable,
                "the " + std::string(name) + " engine cannot run here: " +
                    engines_[i]->why_unavailable().value_or("it was missing at start"));
  }
  throw Error(ErrorKind::unavailable, "no engine is named '" + std::string(name) + "'; there are " + names);
}

EngineSet Router::able(Operation operation, const Place& dst, const Place& src, EngineSet allowed) const {
  for (std::size_t i = 0; i < engines_.size(); ++i) {
    if (allowed[i] && !engines_[i]->serves(operation, dst, src)) allowed.reset(i);
  }
  return allowed;
}

std::vector<std::size_t> Router::route(Operation operation, const Place& dst, const Place& src,
                                       EngineSet allowed) const {
  const auto hop = [&](Operation what, const Place& to, const Place& from) -> std::optional<std::size_t> {
    const EngineSet engines = able(what, to, from, allowed);
    if (engines.none()) return std::nullopt;
    return planner_.pick(engines, to, from, kLargeCopy);
  };
  if (const auto engine = hop(operation, dst, src)) return {*engine};
  const auto out = hop(Operation::copy, dst, host_place());
  if (!out || operation == Operation::strided || operation == Operation::prefault) return {};
  if (operation == Operation::fill) return {*out};
  if (const auto in = hop(Operation::copy, host_place(), src)) return {*in, *out};
  return {};
}

Plan Router::plan(const Place& dst, const Region& src, const Hints& hints) const {
  Plan plan = plain_plan(dst, *src.place, src.size);
  compression_.explain(plan, dst, src, hints);
  return plan;
}

Plan Router::plain_plan(const Place& dst, const Place& src, std::uint64_t bytes) const {
  Plan plan;
  if (const EngineSet engines = able(Operation::copy, dst, src, available_); engines.any()) {
    const EngineLink link{planner_.pick(engines, dst, src, bytes, &plan.why), &dst, &src};
    plan.engines = {std::string(engines_[link.engine]->name())};
    plan.hints = planner_.complete(link, bytes, {});
    plan.speed = planner_.speed(link);
    return plan;
  }
  for (const std::size_t engine : route(Operation::copy, dst, src, available_)) {
    plan.engines.emplace_back(engines_[engine]->name());
  }
  plan.why = plan.engines.empty() ? "no engine reaches both" : "no engine does it in one hop";
  return plan;
}

Advice Router::advise(const Place& dst, const Place& src) const {
  const auto engines = route(Operation::copy, dst, src, available_);
  if (engines.empty()) return {.why = "no engine copies from " + src.name + " to " + dst.name};
  return planner_.advise({engines.front(), &dst, &src});
}

void Router::require_routes(const Batch& work, EngineSet allowed) const {
  std::pair<const Place*, const Place*> checked;
  for (const Transfer& transfer : work.transfers) {
    if (std::exchange(checked, places_of(transfer)) == places_of(transfer)) continue;
    const auto [dst, src] = checked;
    if (!route(work.operation, *dst, *src, allowed).empty()) continue;
    const bool another_could = !route(work.operation, *dst, *src, available_).empty();
    throw Error(ErrorKind::unavailable,
                (another_could ? "the engine asked for cannot do" : "no engine can do") +
                    (" this copy from " + src->name) + " to " + dst->name +
                    (another_could ? "; leave the choice to memferry" : ""));
  }
}

void Router::run(Batch work, EngineSet allowed, const Done& done) noexcept {
  auto& transfers = work.transfers;
  if (transfers.empty()) return done(std::nullopt);
  const auto differ = [](const Transfer& one, const Transfer& other) {
    return places_of(one) != places_of(other);
  };
  const auto others = std::partition(transfers.begin() + 1, transfers.end(), [&](const Transfer& transfer) {
    return !differ(transfer, transfers.front());
  });
  if (others == transfers.end()) return run_between_two_places(std::move(work), allowed, done);
  Batch rest = like(work, {others, transfers.end()});
  transfers.erase(others, transfers.end());
  const Done both = join(2, done);
  run_between_two_places(std::move(work), allowed, both);
  run(std::move(rest), allowed, both);
}

// NOLINTNEXTLINE(bugprone-exception-escape): a relay always has an owner, so shared_from_this cannot throw.
void Router::run_between_two_places(Batch work, EngineSet allowed, const Done& done) noexcept {
  if (work.stop.stop_requested()) return done(cancelled_error());
  const auto [dst, src] = places_of(work.transfers.front());
  try {
    // A caller who names an engine gets that engine's own way, unless they ask for more.
    if ((allowed == available_ || work.hints.compress) && compression_.takes(work)) {
      const auto plainly = [this, allowed](Batch part, const Done& then) {
        run(std::move(part), allowed, then);
      };
      compression_.run(std::move(work), plainly, done);
    } else if (const EngineSet engines = able(work.operation, *dst, *src, allowed); engines.any()) {
      // A small transfer is not worth a system call, and a strided one's regions are not its addresses.
      const Transfer& first = work.transfers.front();
      const bool look_up = first.dst.size >= kWatchedTransfer && work.operation != Operation::strided;
      const Place &to = look_up ? place_of(first.dst) : *dst, &from = look_up ? place_of(first.src) : *src;
      const EngineLink link{planner_.pick(engines, to, from, bytes_of(work.transfers)), &to, &from};
      submit(link, std::move(work), allowed, done);
    } else {
      relay(*this, std::move(work), allowed, done);
    }
  } catch (const Error& error) {
    done(error);
  } catch (const std::bad_alloc&) {
    done(Error::system(ENOMEM, "cannot start a copy"));
  }
}

void Router::submit(const EngineLink& link, Batch work, EngineSet allowed, const Done& done) {
  Engine& engine = *engines_[link.engine];
  if (work.operation == Operation::copy) join_neighbours(work.transfers);
  if (work.operation != Operation::move)
    work.transfers = split(std::move(work.transfers), engine.piece_size());
  allowed.reset(link.engine);
  Completion completion = [this, settings = like(work, {}), allowed, done](Outcome outcome) {
    if (outcome.left.empty()) return done(std::nullopt);
    const auto [dst, src] = places_of(outcome.left.front());
    // A move that stopped halfway has overwritten part of its source.
    if (!outcome.error || settings.operation == Operation::move ||
        route(settings.operation, *dst, *src, allowed).empty()) {
      return done(outcome.error.value_or(cancelled_error()));
    }
    run(like(settings, std::move(outcome.left)), allowed, done);
  };
  completion = traced(engine, work, std::move(completion));
  const std::uint64_t bytes = bytes_of(work.transfers);
  // Other batches would show their overhead or their caller's limit, not the link's bandwidth.
  const bool watched = work.operation == Operation::copy && work.hints.threads == 0 &&
                       bytes >= work.transfers.size() * kWatchedTransfer;
  work.hints = planner_.complete(link, bytes, std::move(work.hints));
  if (watched) {
    completion = [this, link, bytes, then = std::move(completion)](Outcome outcome) {
      planner_.ended(link, bytes - bytes_of(outcome.left), Clock::now());
      then(std::move(outcome));
    };
    planner_.began(link, Clock::now());
  }
  // The job can end before submit returns, and the engine must outlive the call.
  job_began();
  const std::unique_ptr<Router, void (*)(Router*)> submitting(this, [](Router* self) { self->job_ended(); });
  try {
    engine.submit(std::move(work), std::move(completion));
  } catch (...) {
    if (watched) planner_.ended(link, 0, Clock::now());
    throw;
  }
}

}  // namespace memferry::detail
