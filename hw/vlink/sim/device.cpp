#include "device.hpp"

#include <algorithm>
#include <deque>

#include "chip.hpp"
#include "memferry/base/trace.hpp"

namespace memferry::vlink::sim {
namespace {

/// What is on its way over the interconnect, earliest first.
template <class T>
class Wire {
 public:
  void add(Cycle due, const T& item) {
    auto after = items_.end();
    while (after != items_.begin() && (after - 1)->first > due) --after;
    items_.insert(after, {due, item});
  }

  [[nodiscard]] Cycle next() const noexcept { return items_.empty() ? kNoCycle : items_.front().first; }

  std::optional<T> take_due(Cycle now) {
    return next() <= now ? std::optional(take(items_.begin())) : std::nullopt;
  }

  std::optional<T> take_of(std::uint16_t link) {
    const auto found = std::ranges::find(items_, link, [](const auto& item) { return item.second.link; });
    return found != items_.end() ? std::optional(take(found)) : std::nullopt;
  }

 private:
  using Items = std::deque<std::pair<Cycle, T>>;

  T take(const typename Items::iterator& at) {
    const T item = at->second;
    items_.erase(at);
    return item;
  }

  Items items_;
};

class RealDevice final : public Device, private Actor {
 public:
  explicit RealDevice(Chip& chip) : chip_(chip), router_(chip.parameters.router) {}

  Answer send(Thread& from, const Packet& packet) override {
    Answer answer = Answer::fault;
    const auto size = packet.op == Op::push ? Memory::Packet::line : Memory::Packet::header;
    calls_.add(cross(from.time, size), {&packet, &from, &answer});
    plan_turn();
    from.block();
    return answer;
  }

  // The router's clock may get a few cycles ahead here, and then stands until the rest has caught up.
  Answer command(const Packet& packet) override {
    skip_to(chip_.timeline.now);
    const auto hurry = [&](const std::optional<Packet>& sent) {
      if (const auto injection = injections_.take_of(packet.link)) land(*injection, chip_.timeline.now);
      return step({sent, outcomes_.take_of(packet.link)});
    };
    Answer answer = Answer::busy;
    while (answer == Answer::busy) answer = *hurry(packet);
    // The link's entries are free when its `close` returns.
    while (packet.op == Op::close && !is_drained(packet.link)) hurry(std::nullopt);
    plan_turn();
    return answer;
  }

 private:
  struct Call {
    const Packet* packet;
    Thread* from;
    Answer* answer;
  };

  bool take_turn() override {
    const Cycle now = chip_.timeline.now;
    while (const auto injection = injections_.take_due(now)) land(*injection, now);
    skip_to(now);
    if (router_.cycle() <= now) {
      const std::optional<Call> call = calls_.take_due(now);
      const auto answer = step({call ? std::optional(*call->packet) : std::nullopt, outcomes_.take_due(now)});
      if (call) {
        *call->answer = *answer;
        chip_.timeline.plan(*call->from, cross(now + 1, Memory::Packet::header));
      }
    }
    plan_turn();
    return false;
  }

  void skip_to(Cycle now) {
    if (now > router_.cycle()) router_.skip(std::min(now - router_.cycle(), router_.idle_cycles()));
  }

  std::optional<Answer> step(const RouterInputs& inputs) {
    const RouterOutputs outputs = router_.step(inputs);
    if (outputs.injection) injections_.add(cross(router_.cycle(), Memory::Packet::line), *outputs.injection);
    return outputs.answer;
  }

  void land(const Injection& injection, Cycle now) {
    const bool accepted = chip_.system.inject(injection);
    outcomes_.add(cross(now + chip_.parameters.l1.latency, Memory::Packet::header),
                  {injection.link, accepted});
    if (!trace::enabled()) return;
    chip_.record(
        "router, link " + std::to_string(injection.link),
        std::string(injection.speculative ? "speculation" : "injection") + (accepted ? "" : ", rejected"),
        now - std::min(now, chip_.parameters.router_latency), now);
  }

  void plan_turn() {
    const Cycle idle = router_.idle_cycles();
    const Cycle own = idle == Router::kForever ? kNoCycle : router_.cycle() + idle;
    const Cycle next_step = std::max(router_.cycle(), std::min({own, calls_.next(), outcomes_.next()}));
    chip_.timeline.plan(*this, std::min(next_step, injections_.next()));
  }

  [[nodiscard]] bool is_drained(unsigned link) const {
    const LinkStatus status = router_.status(link);
    return status.lines == 0 && status.requests == 0 && !status.injecting;
  }

  Cycle cross(Cycle at, Memory::Packet size) {
    return chip_.memory.send(at, size) + chip_.parameters.router_latency;
  }

  Chip& chip_;
  Router router_;
  Wire<Call> calls_;
  Wire<Injection> injections_;
  Wire<Outcome> outcomes_;
};

class IdealDevice final : public Device {
 public:
  explicit IdealDevice(Chip& chip) : chip_(chip) {}

  Answer send(Thread& from, const Packet& packet) override {
    const Answer answer = command(packet);
    ++from.time;
    return answer;
  }

  Answer command(const Packet& packet) override {
    if (packet.link >= links_.size()) links_.resize(packet.link + 1);
    Link& link = links_[packet.link];
    if (packet.op == Op::enrol) return Answer::full;
    if (packet.op == Op::push) link.lines.push_back(packet.line);
    if (packet.op == Op::fetch) link.requests.push_back(packet.target);
    if (packet.op == Op::close) link = {};
    if (packet.op == Op::withdraw) {
      std::erase_if(link.requests, [&](const Target& it) { return it.endpoint == packet.target.endpoint; });
    }
    for (; !link.lines.empty() && !link.requests.empty(); link.requests.pop_front()) {
      const Injection injection{packet.link, link.requests.front(), false, link.lines.front()};
      if (chip_.system.inject(injection)) link.lines.pop_front();
    }
    return Answer::accepted;
  }

 private:
  struct Link {
    std::deque<Line> lines;
    std::deque<Target> requests;
  };

  Chip& chip_;
  std::deque<Link> links_;
};

}  // namespace

std::unique_ptr<Device> Device::real(Chip& chip) { return std::make_unique<RealDevice>(chip); }
std::unique_ptr<Device> Device::ideal(Chip& chip) { return std::make_unique<IdealDevice>(chip); }

}  // namespace memferry::vlink::sim
