// The RTL forwards every result, so its pipeline acts as if each token did all of its work in stage 2. The
// twin does just that, on ordinary queues, and delays only what stage 3 shows to the rest of the device.
#include "router.hpp"

#include <algorithm>
#include <deque>
#include <memferry/base/error.hpp>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "state.hpp"

namespace memferry::vlink {

using namespace twin;

namespace {

[[noreturn]] void refuse(const std::string& message) { throw Error(ErrorKind::invalid_argument, message); }

const RouterSettings& checked(const RouterSettings& settings) {
  const auto check = [](const char* name, unsigned value, unsigned least, unsigned most) {
    if (value >= least && value <= most) return;
    refuse(std::string("the router's ") + name + " is " + std::to_string(value) + "; give " +
           std::to_string(least) + " to " + std::to_string(most));
  };
  check("links", settings.links, 1, 1U << 16);
  check("producer_entries", settings.producer_entries, 1, 1U << 30);
  check("consumer_entries", settings.consumer_entries, 1, 1U << 30);
  check("speculation_entries", settings.speculation_entries, 0, 1U << 16);
  check("predictor", static_cast<unsigned>(settings.predictor), 0, static_cast<unsigned>(Predictor::paced));
  check("max_delay", settings.max_delay, 0, 0xffff);
  check("zeta", settings.zeta, 0, 0xffff);
  check("tau", settings.tau, 0, 0xffff);
  check("delta", settings.delta, 0, 0xffff);
  check("alpha", settings.alpha, 0, 15);
  check("beta", settings.beta, 0, 15);
  check("retry", settings.retry, 0, 0xffff);
  check("step", settings.step, 0, 0xffff);
  check("haste", settings.haste, 0, 15);
  check("patience", settings.patience, 0, 15);
  return settings;
}

template <class T>
T take_front(std::deque<T>& queue) {
  const T front = queue.front();
  queue.pop_front();
  return front;
}

}  // namespace

class Router::Device {
 public:
  explicit Device(const RouterSettings& settings)
      : settings_(checked(settings)),
        links_(settings.links),
        line_quota_(settings.producer_entries, settings.links),
        request_quota_(settings.consumer_entries, settings.links),
        registrations_(settings.speculation_entries) {}

  // Each part must see the state from before this cycle, so readers come before writers.
  RouterOutputs step(const RouterInputs& inputs) {
    const auto& [packet, outcome, network_ready] = inputs;
    if (outcome && (outcome->link >= links_.size() || !links_[outcome->link].awaits_outcome)) {
      refuse("link " + std::to_string(outcome->link) + " got an outcome but awaits none");
    }
    RouterOutputs outputs;
    Verdict verdict;
    if (packet) verdict = judge(*packet);
    send(network_ready, outputs.injection);

    const std::optional<Token> next = choose_token();
    if (stage3_) commit(*stage3_);
    stage3_ = stage2_ ? std::optional(decide(*stage2_)) : std::nullopt;
    stage2_ = next;

    if (cycle_ == next_due_) ring_timers();
    if (outcome) receive(*outcome);
    if (packet) outputs.answer = carry_out(*packet, verdict);
    ++cycle_;
    return outputs;
  }

  [[nodiscard]] std::uint64_t idle_cycles() const {
    if (stage2_ || stage3_ || sweep_ || waiting_kinds() != 0 || !sending_.empty()) return 0;
    return next_due_ == kForever ? kForever : next_due_ - cycle_;
  }

  void skip(std::uint64_t cycles) {
    if (cycles > idle_cycles()) refuse("cannot skip cycles in which the router has work");
    cycle_ += cycles;
  }

  [[nodiscard]] std::uint64_t cycle() const { return cycle_; }
  [[nodiscard]] const RouterCounters& counters() const { return counters_; }

  [[nodiscard]] LinkStatus status(unsigned id) const {
    const Link& link = links_.at(id);
    return {link.open, link.injecting, line_quota_.held(id), request_quota_.held(id),
            static_cast<unsigned>(link.registrations.size())};
  }

 private:
  struct Verdict {
    Answer answer = Answer::accepted;
    unsigned free_registration = 0;
    bool was_injecting = false;
  };

  [[nodiscard]] Verdict judge(const Packet& packet) const {
    const unsigned id = packet.link;
    if (id >= links_.size() || links_[id].open == (packet.op == Op::open)) return {Answer::fault};
    const auto room = [](bool has_room) { return has_room ? Answer::accepted : Answer::full; };
    switch (packet.op) {
      case Op::push:
        return {room(line_quota_.admits(id))};
      case Op::fetch:
        return {room(request_quota_.admits(id))};
      case Op::enrol: {
        if (packet.ring_first >= packet.ring_lines) return {Answer::fault};
        const auto free = std::ranges::find_if(
            registrations_, [](const Registration& entry) { return !entry.valid && !entry.injecting; });
        return {room(free != registrations_.end()), static_cast<unsigned>(free - registrations_.begin())};
      }
      case Op::open:
        if (line_quota_.held(id) != 0 || request_quota_.held(id) != 0) return {Answer::busy};
        return {room(line_quota_.has_spare() && request_quota_.has_spare())};
      case Op::withdraw:
      case Op::close:
        return {sweep_ ? Answer::busy : Answer::accepted, 0, links_[id].injects_to(packet.target.endpoint)};
    }
    return {Answer::fault};
  }

  Answer carry_out(const Packet& packet, const Verdict& verdict) {
    if (verdict.answer != Answer::accepted) {
      counters_.refused_pushes += packet.op == Op::push;
      counters_.refused_fetches += packet.op == Op::fetch;
      return verdict.answer;
    }
    const std::uint16_t id = packet.link;
    Link& link = links_[id];
    switch (packet.op) {
      case Op::push:
        ++counters_.pushes;
        line_quota_.take(id);
        link.lines.push_back(packet.line);
        arrivals(Kind::line).push_back(id);
        break;
      case Op::fetch:
        ++counters_.fetches;
        request_quota_.take(id);
        link.requests.push_back({packet.target});
        arrivals(Kind::request).push_back(id);
        break;
      case Op::enrol: {
        const unsigned index = verdict.free_registration;
        registrations_[index] = {.valid = true,
                                 .link = id,
                                 .base = packet.target,
                                 .lines = packet.ring_lines,
                                 .offset = packet.ring_first};
        link.registrations.insert(std::ranges::lower_bound(link.registrations, index), index);
        awake_.insert(index);
        break;
      }
      case Op::withdraw:
        withdraw(id, packet.target.endpoint);
        if (verdict.was_injecting || link.injects_to(packet.target.endpoint)) return Answer::busy;
        break;
      case Op::open:
        link.open = true;
        line_quota_.open();
        request_quota_.open();
        break;
      case Op::close:
        link.open = false;
        line_quota_.close(id);
        request_quota_.close(id);
        withdraw(id, std::nullopt);
        break;
    }
    return Answer::accepted;
  }

  /// Without an endpoint, withdraws all.
  void withdraw(std::uint16_t id, std::optional<std::uint16_t> endpoint) {
    Link& link = links_[id];
    const auto matches = [&](const Target& target) { return !endpoint || target.endpoint == *endpoint; };
    for (Request& request : link.requests) request.withdrawn |= matches(request.target);
    std::erase_if(link.registrations, [&](unsigned index) {
      Registration& entry = registrations_[index];
      if (!matches(entry.base)) return false;
      entry.valid = entry.timing = false;
      awake_.erase(index);
      return true;
    });
    ring_timers();
    sweep_ = id;
  }

  void receive(const Outcome& outcome) {
    Link& link = links_[outcome.link];
    link.awaits_outcome = false;
    link.accepted = outcome.accepted;
    arrivals(Kind::outcome).push_back(outcome.link);
    if (!link.injected_registration) {
      ++(outcome.accepted ? counters_.demand_accepted : counters_.demand_rejected);
      return;
    }
    ++(outcome.accepted ? counters_.speculation_accepted : counters_.speculation_rejected);
    Registration& entry = registrations_[*link.injected_registration];
    entry.injecting = false;
    entry.history.learn(settings_, static_cast<std::uint32_t>(cycle_), outcome.accepted);
    if (outcome.accepted && ++entry.offset == entry.lines) entry.offset = 0;
  }

  void send(bool network_ready, std::optional<Injection>& leaving) {
    if (offering_ && network_ready) {
      leaving = take_front(sending_);
      links_[leaving->link].awaits_outcome = true;
      offering_ = false;
    }
    if (offering_ || committed_ == 0) return;
    --committed_;
    offering_ = true;
  }

  std::deque<std::uint16_t>& arrivals(Kind kind) { return arrivals_[static_cast<unsigned>(kind)]; }

  /// A bit for each Kind.
  [[nodiscard]] unsigned waiting_kinds() const {
    unsigned kinds = awake_.empty() ? 0 : 1U << static_cast<unsigned>(Kind::look);
    for (unsigned kind = 0; kind < arrivals_.size(); ++kind)
      kinds |= arrivals_[kind].empty() ? 0 : 1U << kind;
    return kinds;
  }

  /// Stage 1.
  std::optional<Token> choose_token() {
    if (stage3_ && stage3_->again) return Token{Kind::look, stage3_->link};
    if (sweep_) return Token{Kind::look, *std::exchange(sweep_, std::nullopt)};
    const unsigned waiting = waiting_kinds();
    if (waiting == 0) return std::nullopt;
    do {
      last_kind_ = (last_kind_ + 1) % kKinds;
    } while ((waiting >> last_kind_ & 1) == 0);
    const auto kind = static_cast<Kind>(last_kind_);
    if (kind != Kind::look) return Token{kind, take_front(arrivals(kind))};
    auto next = awake_.upper_bound(last_awake_);
    if (next == awake_.end()) next = awake_.begin();
    last_awake_ = *next;
    awake_.erase(next);
    return Token{Kind::look, registrations_[last_awake_].link};
  }

  /// Stage 2.
  Decision decide(const Token& token) {
    Link& link = links_[token.link];
    Decision decision{token.link};
    link.listed_requests += token.kind == Kind::request;
    link.listed_lines += token.kind == Kind::line;
    if (token.kind == Kind::outcome) {
      link.injecting = false;
      decision.frees_line = link.accepted;
      link.listed_lines += !link.accepted;
    }
    if (!link.open && link.listed_lines != 0) {
      decision.again = true;
      if (!decision.frees_line) {
        decision.frees_line = true;
        --link.listed_lines;
        decision.discards = true;
      }
    }
    if (decision.frees_line) link.lines.pop_front();

    const bool can_inject = link.open && link.listed_lines != 0 && !link.injecting;
    if (link.listed_requests == 0) {
      if (can_inject) speculate(link, decision);
    } else if (can_inject || link.requests.front().withdrawn) {
      const Request request = take_front(link.requests);
      --link.listed_requests;
      decision.frees_request = true;
      decision.again |= request.withdrawn;
      if (!request.withdrawn) inject(link, request.target, std::nullopt, decision);
    }
    return decision;
  }

  void speculate(Link& link, Decision& decision) {
    unsigned candidates = 0;
    unsigned chosen = 0;
    for (const unsigned index : link.registrations) {
      if (registrations_[index].timing) continue;
      if (candidates++ == 0 || (chosen <= link.turn && index > link.turn)) chosen = index;
    }
    if (candidates == 0) return;
    link.turn = chosen;
    Registration& entry = registrations_[chosen];
    const unsigned wait = entry.ripe ? 0 : entry.history.wait(settings_, static_cast<std::uint32_t>(cycle_));
    if (wait != 0) {
      entry.timing = true;
      entry.due = cycle_ + wait;
      next_due_ = std::min(next_due_, entry.due);
      timers_.push_back(chosen);
      decision.again = candidates > 1;
      return;
    }
    entry.ripe = false;
    entry.injecting = true;
    Target target = entry.base;
    target.address += entry.offset * kLineBytes;
    inject(link, target, chosen, decision);
  }

  void inject(Link& link, const Target& target, std::optional<unsigned> registration, Decision& decision) {
    --link.listed_lines;
    link.injecting = decision.injects = true;
    link.injected_endpoint = target.endpoint;
    link.injected_registration = registration;
    sending_.push_back({decision.link, target, registration.has_value(), link.lines.front()});
  }

  /// Stage 3.
  void commit(const Decision& decision) {
    const bool open = links_[decision.link].open;
    if (decision.frees_line) line_quota_.release(decision.link, open);
    if (decision.frees_request) request_quota_.release(decision.link, open);
    committed_ += decision.injects;
    counters_.discarded += decision.discards;
  }

  /// Also forgets the timers of withdrawn registrations.
  void ring_timers() {
    next_due_ = kForever;
    std::erase_if(timers_, [&](unsigned index) {
      Registration& entry = registrations_[index];
      if (entry.timing && entry.due == cycle_) {
        entry.timing = false;
        entry.ripe = true;
        awake_.insert(index);
      }
      if (entry.timing) next_due_ = std::min(next_due_, entry.due);
      return !entry.timing;
    });
  }

  RouterSettings settings_;
  RouterCounters counters_;
  std::uint64_t cycle_ = 0;
  std::vector<Link> links_;
  Quota line_quota_, request_quota_;

  std::vector<Registration> registrations_;
  std::vector<unsigned> timers_;
  std::uint64_t next_due_ = kForever;
  std::set<unsigned> awake_;  // Registrations that want their link looked at.
  unsigned last_awake_ = 0;

  std::array<std::deque<std::uint16_t>, kKinds - 1> arrivals_;
  std::optional<std::uint16_t> sweep_;  // A link that may have withdrawn requests or lines to discard.
  unsigned last_kind_ = 0;
  std::optional<Token> stage2_;
  std::optional<Decision> stage3_;

  std::deque<Injection> sending_;
  unsigned committed_ = 0;  // How many of those have passed stage 3 and are not yet on offer.
  bool offering_ = false;
};

Router::Router(const RouterSettings& settings) : device_(std::make_unique<Device>(settings)) {}
Router::Router(Router&&) noexcept = default;
Router& Router::operator=(Router&&) noexcept = default;
Router::~Router() = default;

RouterOutputs Router::step(const RouterInputs& inputs) { return device_->step(inputs); }
std::uint64_t Router::idle_cycles() const noexcept { return device_->idle_cycles(); }
void Router::skip(std::uint64_t cycles) { device_->skip(cycles); }
std::uint64_t Router::cycle() const noexcept { return device_->cycle(); }
const RouterCounters& Router::counters() const noexcept { return device_->counters(); }
LinkStatus Router::status(unsigned link) const { return device_->status(link); }

}  // namespace memferry::vlink
