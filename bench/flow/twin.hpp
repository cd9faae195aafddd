// A second process that takes the same turns at the same time.
#pragma once

#include <sys/socket.h>
#include <sys/wait.h>

#include "harness.hpp"

namespace bench::flow {

class Twin {
 public:
  /// Forks, so make it before any thread.
  Twin() {
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()) != 0 || (child_ = fork()) < 0) {
      throw mf::Error::system(errno, "cannot start a second process");
    }
    socket_ = ends[is_first() ? 0 : 1];
    close(ends[is_first() ? 1 : 0]);
  }
  Twin(const Twin&) = delete;
  ~Twin() {
    close(socket_);
    if (is_first()) waitpid(child_, nullptr, 0);
  }

  [[nodiscard]] bool is_first() const noexcept { return child_ != 0; }

  /// Waits until the other has called it too, and returns what that one gave.
  [[nodiscard]] Times meet(Times own) const {
    Times other{};
    require(send(socket_, &own, sizeof own, MSG_NOSIGNAL) > 0 && recv(socket_, &other, sizeof other, 0) > 0,
            "the other process has ended");
    return other;
  }

 private:
  pid_t child_;
  int socket_;
};

}  // namespace bench::flow
