#include "flow/channel/meeting.hpp"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>

namespace memferry::named {
namespace {

constexpr std::size_t kLongestName = 64;

// Calls bind or connect. A leading zero byte makes an address abstract.
bool at_address(decltype(&connect) call, const Descriptor& socket, const std::string& text) {
  sockaddr_un address{.sun_family = AF_UNIX};
  const std::size_t length = text.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  const auto size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length);
  return call(socket.number(), reinterpret_cast<const sockaddr*>(&address), size) == 0;
}

// May return early.
void wait_for_input(const Descriptor& socket, Deadline deadline) {
  if (detail::has_thread_parker()) return nap_in_task(deadline);
  const auto left = std::clamp<Clock::duration>(deadline - Clock::now(), {}, kPeerCheck);
  const timespec timeout{.tv_nsec = std::chrono::nanoseconds(left).count()};
  pollfd watched{socket.number(), POLLIN};
  ppoll(&watched, 1, &timeout, nullptr);
}

bool has_hung_up(const Descriptor& connection) {
  // A hang-up is reported unasked.
  pollfd watched{connection.number(), 0};
  return poll(&watched, 1, 0) > 0;
}

// One byte, with room for one descriptor beside it.
struct Parcel {
  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{.msg_iov = &data, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};

  bool send(const Descriptor& link, int descriptor) {
    cmsghdr* rights = CMSG_FIRSTHDR(&header);
    rights->cmsg_len = CMSG_LEN(sizeof descriptor);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(rights), &descriptor, sizeof descriptor);
    return sendmsg(link.number(), &header, MSG_NOSIGNAL) == 1;
  }

  // Returns the descriptor, or sets errno.
  int receive(const Descriptor& link) {
    const ssize_t count = recvmsg(link.number(), &header, MSG_CMSG_CLOEXEC);
    if (count < 0) return -1;
    const cmsghdr* rights = CMSG_FIRSTHDR(&header);
    int descriptor = -1;
    if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
      std::memcpy(&descriptor, CMSG_DATA(rights), sizeof descriptor);
    } else {
      errno = (header.msg_flags & MSG_CTRUNC) != 0 ? EMFILE : EPIPE;
    }
    return descriptor;
  }
};

}  // namespace

void nap_in_task(Deadline deadline) {
  const ParkWord never_changes{0};
  park(never_changes, 0, std::min(deadline, Clock::now() + std::chrono::milliseconds(1)));
}

Meeting::Meeting(std::string_view name, Role role, std::optional<unsigned> peer_user)
    : title_("channel '" + std::string(name) + "'"), role_(role), peer_user_(peer_user.value_or(geteuid())) {
  if (name.empty() || name.size() > kLongestName || name.find('\0') != name.npos) {
    throw Error::invalid("a channel's name has 1 to 64 bytes, none of them zero");
  }
  const bool sends = role == Role::sender;
  const std::string own = std::to_string(geteuid()), peer = std::to_string(peer_user_);
  const std::string stem =
      "memferry/" + (sends ? own + "/" + peer : peer + "/" + own) + "/" + std::string(name);
  peer_address_ = stem + (sends ? "/r" : "/w");
  listener_ = new_socket();
  // With a backlog of 0, one connection may wait, so a second sender is not let in behind the first.
  if (!at_address(bind, listener_, stem + (sends ? "/w" : "/r")) || listen(listener_.number(), 0) != 0) {
    if (errno != EADDRINUSE) throw Error::system(errno, "cannot open " + title_);
    throw Error(
        ErrorKind::io,
        title_ + " has a " + (sends ? "sender" : "receiver") + " already; close it or take another name",
        EADDRINUSE);
  }
  if (!sends) knock_ = connect_to_peer();
}

Descriptor Meeting::new_socket() const {
  Descriptor made([] { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0); });
  if (!made) throw Error::system(errno, "cannot open " + title_);
  return made;
}

bool Meeting::is_peer(const Descriptor& connection) const {
  ucred other{};
  socklen_t size = sizeof other;
  return getsockopt(connection.number(), SOL_SOCKET, SO_PEERCRED, &other, &size) == 0 &&
         other.uid == peer_user_;
}

Descriptor Meeting::connect_to_peer() const {
  Descriptor connection = new_socket();
  if (!at_address(connect, connection, peer_address_)) {
    if (errno == ECONNREFUSED || errno == EAGAIN) return {};
    throw Error::system(errno, "cannot open " + title_);
  }
  if (is_peer(connection)) return connection;
  throw Error(ErrorKind::io, "another user holds the other end of " + title_ + "; take another name", EACCES);
}

Descriptor Meeting::accept_peer() const {
  Descriptor connection(
      [this] { return accept4(listener_.number(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK); });
  if (!connection && errno != EAGAIN) throw Error::system(errno, "cannot open " + title_);
  return connection && is_peer(connection) ? std::move(connection) : Descriptor();
}

// The name stays taken, but later comers are refused, and wait for the next end to take it.
void Meeting::stop_listening() const {
  shutdown(listener_.number(), SHUT_RDWR);
  const Descriptor slipped_in([this] { return accept4(listener_.number(), nullptr, nullptr, SOCK_CLOEXEC); });
}

bool Meeting::try_give(const Descriptor& memory) {
  if (!knock_) knock_ = accept_peer();
  Descriptor link = connect_to_peer();
  if (!link && knock_) throw lost_peer();
  if (!link) return false;
  if (!Parcel().send(link, memory.number())) fail_to_pass();
  link_ = std::move(link);
  stop_listening();
  return true;
}

Descriptor Meeting::try_take() {
  if (!link_) {
    // A sender that was knocked on links before it hangs up, unless it dies first.
    const bool sender_left = knock_ && has_hung_up(knock_);
    link_ = accept_peer();
    if (!link_ && sender_left) throw lost_peer();
    if (!link_) return {};
    stop_listening();
  }
  Descriptor memory([this] { return Parcel().receive(link_); });
  if (!memory && errno != EAGAIN) fail_to_pass();
  return memory;
}

void Meeting::fail_to_pass() const {
  if (errno == EPIPE || errno == ECONNRESET) throw lost_peer();
  throw Error::system(errno, "cannot open " + title_);
}

bool Meeting::give(const Descriptor& memory, Deadline deadline) {
  while (!try_give(memory)) {
    if (Clock::now() >= deadline) return false;
    wait_for_input(listener_, deadline);
  }
  return true;
}

Descriptor Meeting::take(Deadline deadline) {
  while (true) {
    if (Descriptor memory = try_take(); memory || Clock::now() >= deadline) return memory;
    wait_for_input(link_ ? link_ : listener_, deadline);
  }
}

bool Meeting::peer_is_gone() const { return has_hung_up(link_); }

Error Meeting::lost_peer() const {
  return {ErrorKind::io,
          role_ == Role::sender
              ? "the receiver of " + title_ + " has gone; open the channel again for a new one"
              : "the sender of " + title_ + " has gone without closing it",
          EPIPE};
}

}  // namespace memferry::named
