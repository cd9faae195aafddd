#include <cstring>

#include "base/coarse_clock.hpp"
#include "flow/channel/meeting.hpp"
#include "flow/channel/segment.hpp"
#include "memferry/flow/named_channel.hpp"
#include "memferry/topology/machine.hpp"
#include "memory/pages.hpp"

namespace memferry {
namespace named {

// What both ends do.
struct End {
  End(std::string_view name, Role role, const NamedChannelOptions& options)
      : meeting(name, role, options.peer_user) {}

  void require_own_process() const {
    if (forks == detail::fork_count()) return;
    throw Error::invalid(meeting.title() + " was opened before a fork; open it by name in the child");
  }

  // Cheap enough for each message, because it asks the kernel only now and then.
  bool peer_is_gone() {
    const auto now = detail::coarse_now();
    if (!gone && now >= next_check) {
      next_check = now + kPeerCheck / 2;
      gone = meeting.peer_is_gone();
    }
    return gone;
  }

  template <class Ready>
  bool wait(Sleepers& sleepers, Ready ready, Deadline deadline) {
    while (true) {
      // What the peer did before it went still counts.
      const bool was_gone = peer_is_gone();
      if (ready()) return true;
      if (was_gone) throw meeting.lost_peer();
      const Deadline now = Clock::now();
      if (now >= deadline) return false;
      if (sleepers.wait(ready, std::min(deadline, now + kPeerCheck), std::exchange(streak, 0))) return true;
    }
  }

  Meeting meeting;
  std::uint32_t forks = detail::fork_count();
  std::chrono::nanoseconds next_check{};
  bool gone = false;
  std::uint64_t streak = 0;
  // This end's own count is exact, and the other is the last that it saw. The shared ones are not trusted.
  std::uint64_t sent = 0, received = 0;
};

}  // namespace named

using named::Record;

struct NamedSender::State : named::End {
  State(std::string_view name, const NamedChannelOptions& options)
      : End(name, named::Role::sender, options),
        memory(named::Segment::create(options.capacity, meeting.title())),
        segment(memory, true, meeting.title()) {}

  bool meet(Deadline deadline) {
    if (memory && meeting.give(memory, deadline)) memory = {};
    return !memory;
  }

  void look() {
    const std::uint64_t seen = segment.header().received.load(std::memory_order_acquire);
    if (seen < received || seen > sent) throw named::corrupt(meeting.title());
    received = seen;
  }

  bool make_room(std::uint64_t bytes, Deadline deadline) {
    const auto fits = [&] { return sent - received + bytes <= segment.capacity(); };
    return fits() || wait(
                         segment.header().sender, [&] { return look(), fits(); }, deadline);
  }

  void write(const NamedMessage& message, Record record) {
    std::byte* to = segment.at(sent);
    std::memcpy(to, &record, sizeof record);
    to += sizeof record;
    std::uint64_t skip = done, left = record.size;
    for (const std::span part : {std::as_bytes(std::span(message.label)), message.bytes}) {
      const std::uint64_t from = std::min(skip, part.size()), count = std::min(left, part.size() - from);
      to = std::copy_n(part.data() + from, count, to);
      skip -= from;
      left -= count;
    }
    done += record.size;
    sent += Record::footprint(record.size);
    ++streak;
    segment.header().sent.store(sent, std::memory_order_release);
    segment.header().receiver.notify();
  }

  named::Descriptor memory;  // Until the receiver has it.
  named::Segment segment;
  std::uint64_t done = 0;  // Of the message under way.
};

NamedSender::NamedSender(std::string_view name, const NamedChannelOptions& options)
    : state_(std::make_unique<State>(name, options)) {
  state_->meet(detail::kAtOnce);
}

NamedSender::NamedSender(NamedSender&&) noexcept = default;
NamedSender& NamedSender::operator=(NamedSender&&) noexcept = default;
NamedSender::~NamedSender() = default;

bool NamedSender::push(const NamedMessage& message, Deadline deadline) {
  if (state_) state_->done = 0;
  return resume(message, deadline);
}

bool NamedSender::resume(const NamedMessage& message, Deadline deadline) {
  if (!state_) throw Error::invalid("cannot push to a channel that is closed");
  State& state = *state_;
  state.require_own_process();
  const std::uint64_t total = message.label.size() + message.bytes.size(),
                      capacity = state.segment.capacity();
  if (message.label.size() > MiB) throw Error::invalid("a message's label has at most 1 MiB");
  if (state.done > total) throw Error::invalid("resume() needs the message that push() was given");
  if (!state.meet(deadline)) return false;
  if (state.peer_is_gone()) throw state.meeting.lost_peer();
  // With several pieces in the ring, both ends copy at once.
  const std::uint64_t piece = Record::footprint(total) <= capacity ? total : capacity / 4;
  while (true) {
    const auto size = static_cast<std::uint32_t>(std::min(piece, total - state.done));
    if (!state.make_room(Record::footprint(size), deadline)) return false;
    const bool last = state.done + size == total;
    state.write(message, {size, static_cast<std::uint32_t>(message.label.size()), state.done == 0, last});
    if (last) break;
    if (deadline != kNever && Clock::now() >= deadline) return false;
  }
  state.done = 0;
  return true;
}

bool NamedSender::close(Deadline deadline) {
  if (!state_) return true;
  state_->require_own_process();
  if (!state_->meet(deadline)) return false;
  const std::unique_ptr<State> state = std::move(state_);
  const bool gone = state->meeting.peer_is_gone();
  state->look();
  if (gone && state->received != state->sent) throw state->meeting.lost_peer();
  state->segment.header().closed.store(1, std::memory_order_release);
  state->segment.header().receiver.notify();
  return true;
}

struct NamedReceiver::State : named::End {
  using End::End;

  [[noreturn]] void fail() const { throw named::corrupt(meeting.title()); }

  // Whether there is a record, or the end.
  bool look() {
    const named::Header& header = segment->header();
    const std::uint32_t closed = header.closed.load(std::memory_order_acquire);
    const std::uint64_t seen = header.sent.load(std::memory_order_acquire);
    if (header.format.load(std::memory_order_relaxed) != named::Header::kFormat || closed > 1) fail();
    if (seen - received > segment->capacity() || seen % sizeof(Record) != 0) fail();
    sent = seen;
    drained = closed != 0 && sent == received;
    return drained || sent != received;
  }

  void free(std::uint64_t bytes) {
    received += bytes;
    ++streak;
    segment->header().received.store(received, std::memory_order_release);
    segment->header().sender.notify();
  }

  // Sets `front` if the next record ends a message.
  void read_record() {
    const std::byte* at = segment->at(received);
    const auto record = std::bit_cast<Record>(*reinterpret_cast<const volatile std::uint64_t*>(at));
    const std::uint64_t footprint = Record::footprint(record.size);
    if (footprint > sent - received || (!record.first && joined.empty())) fail();
    std::span whole(at + sizeof record, record.size);
    // A first piece also says that the sender gave up on the message before.
    if (record.first) joined.clear();
    const bool in_place = record.first && record.last;
    if (record.last && record.label_size > joined.size() + record.size) fail();
    if (!in_place) {
      joined.insert(joined.end(), whole.begin(), whole.end());
      whole = joined;
      free(footprint);
    }
    if (!record.last) return;
    held = in_place ? footprint : 0;
    front = {whole.subspan(record.label_size),
             {reinterpret_cast<const char*>(whole.data()), record.label_size}};
  }

  std::optional<named::Segment> segment;
  std::optional<NamedMessage> front;
  std::uint64_t held = 0;         // What `front` takes of the ring.
  std::vector<std::byte> joined;  // It grows as pieces come, so a corrupt size allocates nothing.
  bool drained = false;
};

NamedReceiver::NamedReceiver(std::string_view name, const NamedChannelOptions& options)
    : state_(std::make_unique<State>(name, named::Role::receiver, options)) {}

NamedReceiver::NamedReceiver(NamedReceiver&&) noexcept = default;
NamedReceiver& NamedReceiver::operator=(NamedReceiver&&) noexcept = default;
NamedReceiver::~NamedReceiver() = default;

std::optional<NamedMessage> NamedReceiver::peek(Deadline deadline) {
  State& state = *state_;
  state.require_own_process();
  if (!state.segment) {
    const named::Descriptor memory = state.meeting.take(deadline);
    if (!memory) return std::nullopt;
    state.segment.emplace(memory, false, state.meeting.title());
    // The policy of shared memory binds every process. Where it is refused, the ring works as it lies.
    std::ignore =
        prefer_place({state.segment->at(0), state.segment->capacity()}, Machine::current().find("local"));
  }
  named::Sleepers& sleepers = state.segment->header().receiver;
  for (bool looked = false; !state.front && !state.drained;) {
    if (state.sent != state.received) {
      state.read_record();
      continue;
    }
    // The pieces of a huge message may keep coming past the deadline.
    if (std::exchange(looked, true) && named::Sleepers::has_passed(deadline)) break;
    if (!state.wait(
            sleepers, [&] { return state.look(); }, deadline))
      break;
  }
  return state.front;
}

void NamedReceiver::release() {
  state_->require_own_process();
  if (!state_->front) return;
  state_->front.reset();
  state_->joined.clear();
  state_->free(state_->held);
}

std::optional<std::vector<std::byte>> NamedReceiver::pop(Deadline deadline) {
  const std::optional<NamedMessage> message = peek(deadline);
  if (!message) return std::nullopt;
  const bool is_joined = state_->held == 0 && message->label.empty();
  auto bytes =
      is_joined ? std::move(state_->joined) : std::vector(message->bytes.begin(), message->bytes.end());
  release();
  return bytes;
}

bool NamedReceiver::drained() const noexcept { return state_->drained; }

}  // namespace memferry
