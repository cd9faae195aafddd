/// A queue of bytes in shared memory, from one process to another on the same machine.
///
///     NamedSender out("frames");              NamedReceiver in("frames");
///     out.push(bytes);                        while (auto message = in.pop()) use(*message);
///     out.close();
///
/// Either *end* may open first, and opening never waits; the first call waits for the other end, the *peer*.
/// A name has one sender and one receiver at a time, and each end has one peer in its life. No file holds
/// the name or the memory, so both go with the ends, however those go.
///
/// One thread at a time may call an end. A forked child cannot use its parent's ends, and opens its own.
/// Calls throw ErrorKind::io with EPIPE if the peer has gone without closing, which they notice within a
/// fifth of a second, and with EBADMSG if the shared memory is corrupt.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "memferry/base/park.hpp"
#include "memferry/base/size.hpp"

namespace memferry {

struct NamedChannelOptions {
  /// The bytes of the ring, rounded up to a power of two; at most 1 GiB. Only the sender's counts.
  std::uint64_t capacity = 4 * MiB;

  /// The id of the user that the peer runs as, if it is not this process's own. Nobody else is let in.
  std::optional<unsigned> peer_user;
};

struct NamedMessage {
  std::span<const std::byte> bytes;

  /// Text that travels with the bytes, at most 1 MiB. Python describes an array here.
  std::string_view label;
};

class NamedSender {
 public:
  /// `name` has 1 to 64 bytes. Throws with EADDRINUSE if it has a sender already.
  explicit NamedSender(std::string_view name, const NamedChannelOptions& options = {});
  NamedSender(NamedSender&&) noexcept;
  NamedSender& operator=(NamedSender&&) noexcept;
  ~NamedSender();

  /// Copies a message of any size in. One that is larger than the ring goes in pieces, as the receiver
  /// takes them. Returns false if `deadline` came first; the receiver then gets nothing of it.
  bool push(std::span<const std::byte> bytes, Deadline deadline = kNever) {
    return push({bytes, {}}, deadline);
  }
  bool push(const NamedMessage& message, Deadline deadline = kNever);

  /// Goes on with the message whose push last returned false, from where that stopped.
  bool resume(const NamedMessage& message, Deadline deadline = kNever);

  /// Tells the receiver that no more will come, and frees the name. The process may then exit at once.
  /// It waits only for a receiver to have opened, and returns false if none did by `deadline`.
  /// Throws if the receiver has gone and left messages unread.
  bool close(Deadline deadline = kNever);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

class NamedReceiver {
 public:
  /// `name` has 1 to 64 bytes. Throws with EADDRINUSE if it has a receiver already.
  explicit NamedReceiver(std::string_view name, const NamedChannelOptions& options = {});
  NamedReceiver(NamedReceiver&&) noexcept;
  NamedReceiver& operator=(NamedReceiver&&) noexcept;
  ~NamedReceiver();

  /// A copy of the next message's bytes. Nothing if the channel is drained or `deadline` came first.
  /// A sender's death is reported only after all the whole messages that it sent.
  std::optional<std::vector<std::byte>> pop(Deadline deadline = kNever);

  /// As pop, but the message stays where it lies, and is the next one again, until release().
  /// Its bytes are aligned to 8 if it has no label.
  [[nodiscard]] std::optional<NamedMessage> peek(Deadline deadline = kNever);
  void release();

  /// Whether a call found that the sender has closed and no message is left.
  [[nodiscard]] bool drained() const noexcept;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace memferry
