#include "flow/graph/port.hpp"
#include "flow/graph/run.hpp"
#include "memferry/base/trace.hpp"

namespace memferry::flow {
namespace {

// What a consumer is taken to need until it has been timed, where it could work beside another.
constexpr auto kPresumedCost = std::chrono::microseconds(100);

// A message that takes this long goes to an idle replica if there is one. Shorter ones go in runs.
constexpr auto kWorthOwnReplica = std::chrono::microseconds(5), kLongestRun = std::chrono::microseconds(30);

// Producers that do next to nothing but feed one consumer are faster in turns than side by side.
constexpr Duration kNextToNothing{120}, kLongestPause{10'000}, kLongestStandBack{160'000};

// About what a queue adds to each side. Counted as work, it would make queueing look worth while.
constexpr Duration kQueueingCost{50};

Duration without_queueing(Duration time) { return std::max(time - kQueueingCost, Duration(1)); }

std::size_t replica_for(std::size_t hash, std::size_t replicas) {
  // std::hash leaves an integer as it is.
  return (hash * 0x9E3779B97F4A7C15 >> 32) * replicas >> 32;
}

}  // namespace

Branch::Branch(Replica& producer, const Plan::Edge& of, const Schedule::Edge& facts, std::vector<Lane*> to)
    : edge(of),
      lanes(std::move(to)),
      producer_(producer),
      facts_(facts),
      current_(of.route == Plan::Route::any ? producer.index % lanes.size() : 0) {
  const Plan::Node& consumer = lanes[0]->consumer.node;
  merges_ =
      !facts.in_cycle && consumer.inputs.size() == 1 && (facts.producers > 1 || consumer.edges_in.size() > 1);
  const bool has_siblings = lanes.size() > 1 || (producer.node.edges_out.size() > 1 && !facts.in_cycle);
  if (has_siblings) facts_.downstream = kPresumedCost;
}

bool Branch::deliver(void* message) {
  return (usual_ != nullptr && usual_->consumer.take_directly(*usual_, message)) || route(message);
}

[[gnu::noinline]] bool Branch::route(void* message) {
  if (lanes.size() == 1 || edge.route == Plan::Route::any) return deliver_to_one_of(lanes, message);
  if (edge.route == Plan::Route::by_key) {
    current_ = replica_for(lanes[0]->consumer.node.definition->hash_key(message), lanes.size());
    return deliver_to_one_of({&lanes[current_], 1}, message);
  }
  const std::size_t turn = std::exchange(current_, current_ + 1 == lanes.size() ? 0 : current_ + 1);
  return deliver_to_one_of({&lanes[turn], 1}, message);
}

bool Branch::deliver_to_one_of(std::span<Lane* const> choice, void* message) {
  Lane* lane = choice[choice.size() == 1 ? 0 : current_];
  if (lane->closed.load(std::memory_order_relaxed)) [[unlikely]] {
    throw Error::invalid(
        in_quotes(producer_.node.name) + " sent a message back to " + in_quotes(lane->consumer.node.name) +
        " after their cycle had ended; at_end may send only out of a cycle, or forwards in it");
  }
  if (lane != usual_ && may_follow(*lane) && lane->consumer.take_directly(*lane, message)) return true;
  if (follow_ && choice.size() > 1) {
    for (std::size_t at = 0; at < choice.size(); ++at) {
      if (!choice[at]->nestable || !choice[at]->consumer.take_directly(*choice[at], message)) continue;
      usual_ = choice[current_ = at];
      return true;
    }
  }
  lane = with_room(choice);
  if (lane == nullptr) lane = wait_for_room(choice);
  if (lane == nullptr) return false;
  lane->push(message);
  queued_ = true;
  // A collector hears of a message by its tag.
  if (lane->consumer.node.role == Plan::Role::collector && edge.input + 1 < lane->consumer.inlets.size()) {
    return false;
  }
  lane->consumer.announce(follower(*lane));
  if (merges_ && may_follow(*lane) && facts_.upstream < kNextToNothing) stand_back();
  return false;
}

// Turns grow longer while producers keep meeting, since each change of turn moves the consumer's state.
void Branch::stand_back() {
  Executor& executor = producer_.run.executor;
  const bool again = executor.now() - stood_back_ < kLongestStandBack * 4;
  stand_back_ = again ? std::min(stand_back_ * 2, kLongestStandBack) : kLongestPause;
  for (Duration stood{}; stood < stand_back_; stood += kLongestPause) executor.pause(kLongestPause);
  producer_.stalled += stand_back_;
  stood_back_ = executor.now();
}

Lane* Branch::with_room(std::span<Lane* const> choice) noexcept {
  if (choice.size() == 1) return choice[0]->has_room() ? choice[0] : nullptr;
  const auto find = [&](std::size_t from, auto suits) -> Lane* {
    for (std::size_t at = from; at < from + choice.size(); ++at) {
      const std::size_t index = at < choice.size() ? at : at - choice.size();
      if (!suits(*choice[index])) continue;
      current_ = index;
      return choice[index];
    }
    return nullptr;
  };
  const auto has_room = [](Lane& lane) { return lane.has_room(); };
  if (facts_.downstream < kWorthOwnReplica) {
    if ((run_ += facts_.downstream) < kLongestRun) return find(current_, has_room);
    run_ = {};
  }
  Lane* idle = find(current_ + 1, [](Lane& lane) { return lane.consumer.is_idle() && lane.has_room(); });
  return idle != nullptr ? idle : find(current_ + 1, has_room);
}

// Returns null if the message is to be dropped, as when the consumer has ended.
Lane* Branch::wait_for_room(std::span<Lane* const> choice) {
  Run& run = producer_.run;
  const Deadline began = run.executor.now();
  bool slept = false;
  Lane* lane = nullptr;
  while (lane == nullptr && !choice[0]->consumer.has_ended() && producer_.may_send()) {
    const auto help = [](Lane* full) { return full->nestable && full->consumer.help(*full); };
    if (!run.helps || !producer_.may_borrow() || std::ranges::none_of(choice, help)) {
      sleep_until_room(choice, run.executor.now());
      slept = true;
    }
    lane = with_room(choice);
  }
  const Duration time = run.executor.now() - began;
  producer_.stalled += time;
  if (lane == nullptr || !lane->soft) return lane;
  // Were one window longer, the other replicas would run dry while the producer helped with it.
  const std::uint64_t window = lane->better_window(time, slept);
  for (Lane* each : choice) {
    if (each->soft && each->window != window) each->set_window(window);
  }
  return lane;
}

void Branch::sleep_until_room(std::span<Lane* const> choice, Deadline since) {
  for (Lane* lane : choice) lane->producer_waits.store(true);
  if (std::ranges::none_of(choice, &Lane::has_room) && !choice[0]->consumer.has_ended()) {
    producer_.run.sleep(choice[0]->room_bell);
  }
  for (Lane* lane : choice) lane->producer_waits.store(false, std::memory_order_relaxed);
  const Deadline now = producer_.run.executor.now();
  blocked += now - since;
  if (producer_.run.tracing) {
    trace::record("blocked", producer_.node.name + " on " + lanes[0]->consumer.node.name, since, now);
  }
}

void Branch::decide(Duration period) {
  const Run& run = producer_.run;
  const Replica& consumer = lanes[current_]->consumer;
  const bool was_followed = follow_ && !queued_;
  if (const auto cost = consumer.cost(); cost && queued_) {
    facts_.downstream = lanes.size() == 1 ? without_queueing(*cost) : *cost;
    measured_ = true;
  }
  if (was_followed) facts_.downstream = std::min(facts_.downstream, period);
  facts_.upstream = was_followed ? period - facts_.downstream : without_queueing(period);
  facts_.cores = run.executor.cores();
  facts_.core_at_hand = (!follow_ && queued_ && !consumer.is_idle()) || run.executor.has_idle_core();
  facts_.trial = producer_.piece.way.load(std::memory_order_relaxed);
  queued_ = false;

  follow_ = producer_.may_borrow() && run.schedule.follows(facts_);
  const bool routed = lanes.size() > 1 && edge.route != Plan::Route::any;
  usual_ = !routed && may_follow(*lanes[current_]) ? lanes[current_] : nullptr;
  if (lanes[0]->streams.load(std::memory_order_relaxed) != follow_) return;
  for (Lane* lane : lanes) lane->streams.store(!follow_, std::memory_order_relaxed);
}

void Branch::sample(Duration time) noexcept {
  facts_.downstream = std::exchange(measured_, true) ? (facts_.downstream * 3 + time) / 4 : time;
}

Replica* Branch::fuse(detail::Outlet& outlet) noexcept {
  // Over a feedback edge, the consumer would be held by one that it holds.
  const bool may = producer_.may_borrow() && !edge.is_feedback();
  return may && usual_->consumer.lend_to(producer_, outlet) ? &usual_->consumer : nullptr;
}

void Branch::close() {
  for (Lane* lane : lanes) {
    if (lane->close()) lane->consumer.announce(follower(*lane));
  }
}

}  // namespace memferry::flow
