#include "message_queue.hpp"

#include <algorithm>
#include <cstring>

#include "memferry/base/error.hpp"
#include "memferry/base/size.hpp"
#include "memferry/base/trace.hpp"

namespace memferry::vlink {
namespace sim {
namespace {

constexpr std::size_t kMostPieces = 8, kPointerBytes = 8, kLargestMessage = GiB, kMostHeld = 1 << 24;
constexpr unsigned kMostEnds = 1024;

QueueOptions checked_options(std::size_t message_bytes, QueueOptions options) {
  const auto check = [&](const char* what, std::size_t value, std::size_t least, std::size_t most) {
    if (value >= least && value <= most) return;
    throw Error::invalid("the " + std::string(what) + " of " + in_quotes(options.name) + " cannot be " +
                         std::to_string(value) + "; give " + std::to_string(least) + " to " +
                         std::to_string(most));
  };
  check("message size", message_bytes, 1, kLargestMessage);
  check("producers", options.producers, 1, kMostEnds);
  check("consumers", options.consumers, 1, kMostEnds);
  check("capacity", options.capacity, 1, kMostHeld);
  check("backlog", options.backlog, 0, kMostHeld);
  return options;
}

// The pieces of two producers would mix, and those for two consumers would part.
bool goes_by_pointer(std::size_t bytes, std::size_t largest_unit, const QueueOptions& options) {
  const bool in_pieces = options.producers == 1 && options.consumers == 1;
  return (bytes - 1) / largest_unit >= (in_pieces ? kMostPieces : 1);
}

QueueOptions in_units(QueueOptions options, std::size_t units) {
  options.capacity *= units;
  return options;
}

class InUse {
 public:
  explicit InUse(bool& flag) noexcept : flag_(flag) { flag = true; }
  InUse(const InUse&) = delete;
  ~InUse() { flag_ = false; }

 private:
  bool& flag_;
};

}  // namespace

MessageQueue::MessageQueue(std::shared_ptr<Chip> chip, std::size_t message_bytes, QueueOptions options,
                           bool ends_move)
    : chip_(std::move(chip)),
      message_bytes_(message_bytes),
      options_(checked_options(message_bytes, std::move(options))),
      ends_move_(ends_move),
      by_pointer_(goes_by_pointer(message_bytes, chip_->kind.largest_unit, options_)),
      unit_(by_pointer_ ? kPointerBytes : std::min(message_bytes, chip_->kind.largest_unit)),
      units_(by_pointer_ ? 1 : (message_bytes + unit_ - 1) / unit_),
      backlog_units_(chip_->kind.home == QueueKind::Home::memory ? 0 : options_.backlog * units_),
      transport_(chip_->kind.make(*chip_, unit_, in_units(options_, units_))),
      is_drained_(chip_->memory.allocate(kLineBytes, true)),
      reason_for_room_(
          [this] { return "room in " + in_quotes(options_.name) + " from " + names_of(Access::fetch); }),
      reason_for_message_([this] {
        if (closed_ == options_.producers) {
          return "the end of " + in_quotes(options_.name) + ", whose last messages are with " +
                 names_of(Access::fetch);
        }
        return "a message on " + in_quotes(options_.name) + " from " + names_of(Access::push);
      }) {}

std::string MessageQueue::names_of(Access access) const {
  std::string names;
  const bool pushes = access == Access::push;
  const std::deque<End>& ends = pushes ? producers_ : consumers_;
  for (const End& end : ends) {
    if (end.has_closed && end.unsent.empty()) continue;
    names += (names.empty() ? "" : " or ") + in_quotes(end.thread->name);
    if (end.thread->has_ended != 0) names += ", which has ended";
  }
  if (ends.size() < (pushes ? options_.producers : options_.consumers)) {
    names += std::string(names.empty() ? "" : " or ") + "a thread that has not opened it";
  }
  return names.empty() ? "nobody" : names;
}

MessageQueue::End& MessageQueue::end_of(Thread& self, Access access) {
  const bool pushes = access == Access::push;
  std::deque<End>& ends = pushes ? producers_ : consumers_;
  const unsigned most = pushes ? options_.producers : options_.consumers;
  for (End& end : ends) {
    const bool takes_over = most == 1 && (ends_move_ || end.thread->has_ended != 0);
    if (end.thread == &self || takes_over) return end.thread = &self, end;
  }
  if (ends.size() == most) {
    throw Error::invalid(in_quotes(options_.name) + " has its " + std::to_string(most) +
                         (pushes ? " producers" : " consumers") + ", so " + in_quotes(self.name) +
                         " cannot be one");
  }
  End& end = ends.emplace_back(*this, transport_->open(access));
  end.thread = &self;
  return end;
}

void MessageQueue::check_size(std::size_t bytes) const {
  if (bytes == message_bytes_) return;
  throw Error::invalid("a message on " + in_quotes(options_.name) + " has " + std::to_string(message_bytes_) +
                       " bytes, not " + std::to_string(bytes));
}

void MessageQueue::push(std::span<const std::byte> message) {
  Thread& self = chip_->caller();
  check_size(message.size());
  End& end = end_of(self, Access::push);
  if (end.has_closed) throw Error::invalid(in_quotes(self.name) + " has closed " + in_quotes(options_.name));
  if (trace::enabled()) departures_.emplace(Bytes(message.begin(), message.end()), self.now());
  self.compute(chip_->parameters.core.call);
  ++sent_;

  const std::uint64_t box = by_pointer_ ? fill_box(end, message) : 0;
  const std::span<const std::byte> carried = by_pointer_ ? std::as_bytes(std::span(&box, 1)) : message;
  for (std::size_t at = 0; at < carried.size(); at += unit_) {
    std::memcpy(end.unsent.emplace_back(unit_).data(), &carried[at], std::min(unit_, carried.size() - at));
  }
  self.wait(reason_for_room_, [&] { return flush(end) || end.unsent.size() <= backlog_units_; });
  if (end.unsent.empty()) return;
  store_backlog(end);
  self.add_chore({shared_from_this(), &end});
}

std::uint64_t MessageQueue::fill_box(End& producer, std::span<const std::byte> message) {
  if (!producer.boxes.empty() && !boxes_[producer.boxes.front()].is_full.load()) {
    producer.boxes.push_back(producer.boxes.front());
    producer.boxes.pop_front();
  } else {
    const Address address = chip_->memory.allocate(kPointerBytes + message_bytes_, true);
    producer.boxes.push_back(boxes_.size());
    boxes_.push_back({address, Word<bool>(address)});
  }
  Box& box = boxes_[producer.boxes.back()];
  box.is_full.store(true);
  Thread::running()->store(box.address + kPointerBytes, message_bytes_);
  box.bytes.assign(message.begin(), message.end());
  return producer.boxes.back();
}

// Returns whether all has gone.
bool MessageQueue::flush(End& producer) {
  Thread& self = *Thread::running();
  if (producer.is_in_use) return self.look_again(), false;
  const InUse in_use(producer.is_in_use);
  for (; !producer.unsent.empty(); producer.unsent.pop_front()) {
    const bool was_stored = producer.loaded < producer.stored;
    if (was_stored) self.load(backlog_slot(producer, producer.loaded), unit_);
    if (!producer.port->try_put(producer.unsent.front())) return false;
    producer.loaded += was_stored ? 1 : 0;
    chip_->cores.note_progress();
  }
  producer.stored = producer.loaded = 0;
  return true;
}

void MessageQueue::store_backlog(End& producer) {
  if (!producer.backlog) producer.backlog = chip_->memory.allocate(backlog_units_ * unit_, true);
  while (producer.stored - producer.loaded < producer.unsent.size()) {
    Thread::running()->store(backlog_slot(producer, producer.stored++), unit_);
  }
}

Address MessageQueue::backlog_slot(const End& producer, std::uint64_t number) const noexcept {
  return *producer.backlog + number % backlog_units_ * unit_;
}

// Returns whether a whole message has arrived.
bool MessageQueue::gather(End& consumer) {
  if (consumer.is_in_use) return Thread::running()->look_again(), false;
  const InUse in_use(consumer.is_in_use);
  consumer.arrived.resize(units_ * unit_);
  for (; consumer.units_arrived < units_; ++consumer.units_arrived) {
    if (consumer.has_closed && !consumer.has_leftovers) return false;
    if (!consumer.port->try_take({&consumer.arrived[consumer.units_arrived * unit_], unit_})) return false;
    chip_->cores.note_progress();
  }
  return true;
}

void MessageQueue::poll() { gather(end_of(*Thread::running(), Access::fetch)); }

bool MessageQueue::pop(std::span<std::byte> into) {
  Thread& self = chip_->caller();
  check_size(into.size());
  End& end = end_of(self, Access::fetch);
  self.compute(chip_->parameters.core.call);
  bool has_message = false;
  self.wait(reason_for_message_,
            [&] { return (has_message = gather(end)) || end.has_closed || is_drained_.load(); });
  if (!has_message) return false;
  unpack(end, into);
  ++chip_->stats.messages;
  if (trace::enabled()) trace_arrival(into);
  if (++received_ == sent_ && closed_ == options_.producers) is_drained_.store(true);
  return true;
}

void MessageQueue::unpack(End& consumer, std::span<std::byte> into) {
  if (by_pointer_) {
    std::uint64_t number = 0;
    std::memcpy(&number, consumer.arrived.data(), kPointerBytes);
    Box& box = boxes_[number];
    Thread::running()->load(box.address + kPointerBytes, message_bytes_);
    std::ranges::copy(box.bytes, into.begin());
    box.is_full.store(false);
  } else {
    std::copy_n(consumer.arrived.begin(), message_bytes_, into.begin());
  }
  consumer.units_arrived = 0;
}

// Of equal messages, the one that left first is taken to have come first.
void MessageQueue::trace_arrival(std::span<const std::byte> message) {
  const Bytes bytes(message.begin(), message.end());
  const auto found = departures_.lower_bound(bytes);
  if (found == departures_.end() || found->first != bytes) return;
  chip_->record(options_.name, "message " + std::to_string(received_), found->second, chip_->now(),
                bytes.size());
  departures_.erase(found);
}

void MessageQueue::close() {
  End& end = end_of(chip_->caller(), Access::push);
  if (std::exchange(end.has_closed, true)) return;
  if (++closed_ == options_.producers && received_ == sent_) is_drained_.store(true);
}

void MessageQueue::leave() {
  End& end = end_of(chip_->caller(), Access::fetch);
  if (end.has_closed) return;
  end.has_leftovers = end.port->stop();
  end.has_closed = true;
}

}  // namespace sim

Queue::Queue(Model& model, std::size_t message_bytes, const QueueOptions& options)
    : queue_(std::make_shared<sim::MessageQueue>(model.chip_, message_bytes, options)) {}

void Queue::open(Access access) { queue_->open(access); }
void Queue::push(std::span<const std::byte> message) { queue_->push(message); }
bool Queue::pop(std::span<std::byte> into) { return queue_->pop(into); }
void Queue::close() { queue_->close(); }
void Queue::leave() { queue_->leave(); }

}  // namespace memferry::vlink
