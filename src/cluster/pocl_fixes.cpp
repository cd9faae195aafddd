// Preloaded into both halves of PoCL-Remote 7.1 behind memferry's relays. It changes only PoCL's own calls.

#include <dlfcn.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstring>
#include <ctime>

namespace {

bool is_in_pocl(const void* code) {
  Dl_info object{};
  if (dladdr(code, &object) == 0) return false;
  const char* name = basename(object.dli_fname);
  return std::strcmp(name, "pocld") == 0 || std::strstr(name, "libpocl") == name;
}

}  // namespace

// Under other names in C++, since glibc declares its own with attributes and, if fortified, with bodies.
int fixed_poll(pollfd* watched, nfds_t count, int milliseconds) __asm__("poll");
int fixed_setsockopt(int socket, int level, int option, const void* value,
                     socklen_t size) __asm__("setsockopt");

// The client polls a socket and a wake-up pipe, but the pipe's descriptor is never stored and stays 0. So it
// eats the program's input, spins once a pipe has ended, and hangs on a file or /dev/null. The pipe only
// calls for a reconnection, so it can be left out.
int fixed_poll(pollfd* watched, nfds_t count, int milliseconds) {
  if (count == 2 && watched[1].fd == STDIN_FILENO && is_in_pocl(__builtin_return_address(0)))
    watched[1].fd = -1;
  const timespec limit{.tv_sec = milliseconds / 1000, .tv_nsec = milliseconds % 1000 * 1'000'000L};
  return ppoll(watched, count, milliseconds < 0 ? nullptr : &limit, nullptr);
}

// PoCL drops a connection that takes no bytes for 10 s, loses those under way, and waits for ever for their
// answer. On a slow link a relay holds it back that long. The relays notice a dead peer themselves.
int fixed_setsockopt(int socket, int level, int option, const void* value, socklen_t size) {
  if (level == IPPROTO_TCP && option == TCP_USER_TIMEOUT && is_in_pocl(__builtin_return_address(0))) return 0;
  return static_cast<int>(syscall(SYS_setsockopt, socket, level, option, value, size));
}
