#include "move/card/lane.hpp"

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "memferry/base/size.hpp"

namespace memferry::card {
namespace {

constexpr std::uint32_t kLaneEntries = 256;

// What a cancelled copy or a newcomer may have to wait for: about 4 ms of writes to Optane.
constexpr std::uint64_t kMostInFlight = 8 * MiB;

// Up to this, a memcpy costs less than pinning and the fence that unpinning needs.
constexpr std::uint64_t kStagedUpTo = 32 * KiB;

constexpr std::uint64_t kCardStage = 512 * KiB, kStagedPiece = kCardStage / 4;

const Region& host_end(const Transfer& transfer) {
  return transfer.dst.place->addressable ? transfer.dst : transfer.src;
}

Transfer part_of(const Transfer& transfer, std::uint64_t start, std::uint64_t size) {
  return {transfer.dst.borrow(start, size), transfer.src.borrow(start, size)};
}

}  // namespace

Lane::Lane(Session& session)
    : session_(session),
      stage_(session.pinned_buffer(kCardStage)),
      ring_(session, kLaneEntries),
      thread_(start_thread("memferry card", [this] { serve(); })) {}

Lane::~Lane() {
  closing_ = true;
  ++bell_;
  wake(bell_);
  thread_.join();
}

void Lane::submit(Batch batch, Completion done) {
  std::list<Work> one;
  one.push_back({std::move(batch), std::move(done)});
  const std::lock_guard lock(inbox_lock_);
  inbox_.splice(inbox_.end(), one);
  // Once the lock is free, the batch may end and this object with it.
  ++bell_;
  wake(bell_);
}

void Lane::serve() {
  while (true) {
    const std::uint32_t seen = bell_;
    if (closing_) return;
    std::unique_lock lock(inbox_lock_);
    works_.splice(works_.begin(), inbox_);
    lock.unlock();
    reap();
    feed();
    report_ended();
    if (bell_ == seen) flights_.empty() ? park(bell_, seen) : wait();
  }
}

void Lane::reap() {
  while (!broken_) {
    const auto status = ring_.reap();
    if (!status) return;
    land(*status == MFC_STATUS_OK ? std::nullopt : std::optional(ring_.error_for(*status)));
  }
}

void Lane::land(std::optional<Error> error) {
  const Flight& flight = flights_.front();
  const auto& [dst, src] = flight.part;
  if (flight.pinned_at) {
    session_.unpin(*flight.pinned_at);
    pinned_bytes_ -= dst.size;
  }
  Outcome& outcome = flight.work->outcome;
  if (error) {
    outcome.left.push_back(flight.part);
    if (!outcome.error) outcome.error = std::move(error);
  } else if (flight.stage != nullptr && dst.place->addressable) {
    std::memcpy(dst.address(), flight.stage, dst.size);
  }
  stage_used_ -= flight.stage_bytes;
  bytes_in_flight_ -= dst.size;
  --flight.work->flights;
  flights_.pop_front();
}

void Lane::feed() {
  for (auto at = works_.begin(); at != works_.end();) {
    Work& work = *at;
    auto& transfers = work.batch.transfers;
    if (!work.outcome.error) work.outcome.error = broken_;
    if (work.outcome.error || work.batch.stop.stop_requested()) {
      for (; work.next < transfers.size(); ++work.next, work.taken = 0) {
        const Transfer& whole = transfers[work.next];
        work.outcome.left.push_back(part_of(whole, work.taken, whole.dst.size - work.taken));
      }
    }
    const auto turn = at++;
    if (work.next == transfers.size()) continue;
    if (ring_.full() || bytes_in_flight_ >= kMostInFlight || !launch_next(work)) break;
    // To the back of the line.
    works_.splice(works_.end(), works_, turn);
    if (at == works_.end()) at = turn;
  }
  ring_.ring_bell();
}

bool Lane::launch_next(Work& work) {
  const Transfer& whole = work.batch.transfers[work.next];
  const Transfer rest = part_of(whole, work.taken, whole.dst.size - work.taken);
  const Region& host = host_end(rest);
  if (!host.place->addressable) {
    launch({&work, rest}, 0);
  } else if (const auto window = session_.pinned_near(host.address()).window_of(host)) {
    launch({&work, rest}, *window);
  } else {
    return work.staged || host.size <= kStagedUpTo ? launch_staged(work, rest) : launch_pinning(work, rest);
  }
  return true;
}

bool Lane::launch_pinning(Work& work, const Transfer& part) {
  if (pinned_bytes_ + part.dst.size > 2 * kPiece) return false;
  std::uint64_t window = 0;
  const int code = session_.pin(host_end(part), part.dst.place->addressable, window);
  const bool no_room = code == ENOMEM || code == ENOSPC;
  if (no_room && pinned_bytes_ != 0) return false;
  if (code == 0) {
    pinned_bytes_ += part.dst.size;
    launch({&work, part, window}, window);
    // The next one may take long to pin.
    ring_.ring_bell();
  } else if (no_room || code == EOPNOTSUPP) {
    work.staged = true;
  } else {
    work.outcome.error = Error::system(code, "cannot give host memory to " + session_.place().name);
  }
  return true;
}

bool Lane::launch_staged(Work& work, const Transfer& rest) {
  const Transfer part = part_of(rest, 0, std::min(rest.dst.size, kStagedPiece));
  const std::uint64_t size = round_up(part.dst.size, 64);
  const std::uint64_t skipped = stage_next_ + size > kCardStage ? kCardStage - stage_next_ : 0;
  if (stage_used_ + skipped + size > kCardStage) return false;
  const Region stage = stage_.region().borrow((stage_next_ + skipped) % kCardStage, part.dst.size);
  stage_next_ = stage.offset + size;
  stage_used_ += skipped + size;
  if (part.src.place->addressable) std::memcpy(stage.address(), part.src.address(), stage.size);
  launch({&work, part, std::nullopt, stage.address(), skipped + size},
         *session_.pinned_near(stage.address()).window_of(stage));
  return true;
}

void Lane::launch(Flight flight, std::uint64_t window) {
  Work& work = *flight.work;
  const auto& [dst, src] = flight.part;
  ring_.push(work.batch.operation == Operation::fill ? fill_descriptor(dst, work.batch.fill)
                                                     : copy_descriptor(dst, src, window));
  bytes_in_flight_ += dst.size;
  ++work.flights;
  if ((work.taken += dst.size) == work.batch.transfers[work.next].dst.size) {
    ++work.next;
    work.taken = 0;
    work.staged = false;
  }
  flight.ends_batch = work.next == work.batch.transfers.size();
  flights_.push_back(std::move(flight));
}

// Until a batch ends, or half the flights have landed and the other half keeps the card busy.
void Lane::wait() {
  const auto half = flights_.begin() + (std::ssize(flights_) - 1) / 2;
  const auto awaited = std::ranges::find_if(flights_.begin(), half, &Flight::ends_batch);
  try {
    ring_.wait(ring_.reaped() + 1 + (awaited - flights_.begin()));
  } catch (const Error& error) {
    broken_ = error;
    while (!flights_.empty()) land(error);
  }
}

void Lane::report_ended() {
  for (auto at = works_.begin(); at != works_.end();) {
    Work& work = *at;
    const bool ended = work.flights == 0 && work.next == work.batch.transfers.size();
    if (ended) work.done(std::move(work.outcome));
    at = ended ? works_.erase(at) : std::next(at);
  }
}

}  // namespace memferry::card
