#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "flow/channel/descriptor.hpp"
#include "memferry/base/error.hpp"
#include "memferry/base/park.hpp"

namespace memferry::named {

enum class Role { sender, receiver };

/// The longest that an end sleeps without looking for its peer.
inline constexpr std::chrono::milliseconds kPeerCheck{100};

/// A task cannot be woken from another process, so it frees its worker for a moment and looks again.
void nap_in_task(Deadline deadline);

/// How the two ends of a name find each other, and learn of each other's death.
///
/// Each end listens on an abstract Unix socket, which the kernel frees with the process. The sender connects
/// to the receiver's and passes the memory; that *link* stays open and silent. A receiver connects to the
/// sender's only to *knock*, which wakes a sender that came first. Such sockets have no permissions, so
/// each end checks the user at the other side of every connection.
class Meeting {
 public:
  Meeting(std::string_view name, Role role, std::optional<unsigned> peer_user);

  /// The sender's part. Returns false if `deadline` came first.
  bool give(const Descriptor& memory, Deadline deadline);

  /// The receiver's part. It is empty if `deadline` came first.
  Descriptor take(Deadline deadline);

  /// Requires that the ends have met.
  [[nodiscard]] bool peer_is_gone() const;

  [[nodiscard]] Error lost_peer() const;

  /// "channel 'name'"
  [[nodiscard]] const std::string& title() const noexcept { return title_; }

 private:
  // Not inlined, because a task may change threads between tries, and so the address of errno.
  [[gnu::noinline]] bool try_give(const Descriptor& memory);
  [[gnu::noinline]] Descriptor try_take();
  [[noreturn]] void fail_to_pass() const;
  [[nodiscard]] Descriptor new_socket() const;
  [[nodiscard]] Descriptor connect_to_peer() const;
  [[nodiscard]] Descriptor accept_peer() const;
  [[nodiscard]] bool is_peer(const Descriptor& connection) const;
  void stop_listening() const;

  std::string title_, peer_address_;
  Role role_;
  unsigned peer_user_;
  Descriptor listener_, link_, knock_;
};

}  // namespace memferry::named
