#include "move/card/ring.hpp"

#include <bit>
#include <cerrno>

namespace memferry::card {
namespace {

// About two round trips to the card, in which a small copy ends.
constexpr std::chrono::microseconds kSpinForCard{10};

constexpr std::chrono::microseconds kTaskNap{50};

const char* fault_text(std::uint32_t status) noexcept {
  switch (status) {
    case MFC_STATUS_BAD_RANGE:
      return "a range leaves its address space";
    case MFC_STATUS_CARD_FAULT:
      return "its memory there is freed or read-only";
    case MFC_STATUS_HOST_FAULT:
      return "the host memory is not pinned for that";
    case MFC_STATUS_BUS_ERROR:
      return "its memory or its link failed";
    default:
      return "its ring was overwritten";
  }
}

}  // namespace

Ring::Ring(Session& session, std::uint32_t entries) : session_(session), mapped_{{.entries = entries}} {
  const std::string& name = session.place().name;
  int code = session.port().request(MFCARD_OPEN_RING, &mapped_.info);
  if (code == EINVAL) {
    throw Error::invalid("a ring's entries must be a power of two from 2 to " +
                         std::to_string(MFCARD_LARGEST_RING) + ", not " + std::to_string(entries));
  }
  if (code == EBUSY) {
    throw Error(ErrorKind::unavailable,
                "all " + std::to_string(session.info().rings) + " rings of " + name +
                    " are in use; drop a CardQueue, or let threads share one",
                code);
  }
  if (code == 0 && (code = session.port().map(mapped_)) != 0) close();
  if (code != 0) throw Error::system(code, "cannot open a ring of " + name);
}

Ring::~Ring() {
  if (!session_.inherited()) close();
}

void Ring::close() noexcept {
  session_.port().unmap(mapped_);
  (void)session_.port().request(MFCARD_CLOSE_RING, &mapped_.info);
}

void Ring::push(const mfc_descriptor& descriptor) noexcept {
  reinterpret_cast<mfc_descriptor*>(mapped_.memory)[submitted_++ & (entries() - 1)] = descriptor;
}

void Ring::ring_bell() noexcept {
  if (std::exchange(rung_, submitted_) != submitted_) session_.port().ring_bell(mapped_, submitted_);
}

std::optional<std::uint32_t> Ring::status_of(std::uint64_t number) const noexcept {
  auto* slots = reinterpret_cast<std::uint64_t*>(mapped_.memory + entries() * sizeof(mfc_descriptor));
  const auto completion = std::bit_cast<mfc_completion>(
      std::atomic_ref(slots[(number - 1) & (entries() - 1)]).load(std::memory_order_acquire));
  if (completion.count != static_cast<std::uint32_t>(number)) return std::nullopt;
  return completion.status;
}

std::optional<std::uint32_t> Ring::reap() noexcept {
  const auto status = reaped_ != submitted_ ? status_of(reaped_ + 1) : std::nullopt;
  if (status) ++reaped_;
  return status;
}

void Ring::wait(std::uint64_t number) {
  const auto pending = [&] { return number > reaped_ && !status_of(number); };
  for (const Deadline until = Clock::now() + kSpinForCard; pending() && Clock::now() < until;) relax();
  while (pending()) {
    // A sleep in the driver would hold up a task's worker, so a task asks only whether the card still works.
    const bool in_task = detail::has_thread_parker();
    if (in_task) park(ParkWord{0}, 0, Clock::now() + kTaskNap);
    mfcard_wait request{mapped_.info.number, static_cast<std::uint32_t>(in_task ? reaped_ : number)};
    const int code = session_.port().request(MFCARD_WAIT, &request);
    if (code != 0 && code != EINTR) throw Error::system(code, session_.place().name + " has stopped");
  }
}

Error Ring::error_for(std::uint32_t status) const {
  return {ErrorKind::io, session_.place().name + " could not finish a copy, since " + fault_text(status),
          status == MFC_STATUS_BUS_ERROR ? EIO : EFAULT};
}

mfc_descriptor copy_descriptor(const Region& dst, const Region& src, std::uint64_t window) noexcept {
  const bool from_host = src.place->addressable, to_host = dst.place->addressable;
  return {.opcode = static_cast<std::uint8_t>(from_host ? MFC_OP_TO_CARD
                                              : to_host ? MFC_OP_FROM_CARD
                                                        : MFC_OP_MOVE),
          .destination = to_host ? window : dst.offset,
          .source = from_host ? window : src.offset,
          .length = dst.size};
}

mfc_descriptor fill_descriptor(const Region& dst, std::byte value) noexcept {
  return {.opcode = MFC_OP_FILL,
          .destination = dst.offset,
          .source = std::to_integer<std::uint64_t>(value) * 0x0101'0101'0101'0101,
          .length = dst.size};
}

}  // namespace memferry::card
