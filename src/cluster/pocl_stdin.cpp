// Preloaded into the programs of `memferry run-opencl`, to keep PoCL-Remote 7.1 off their standard input.
//
// Its reader threads poll a socket and a wake-up pipe, but the pipe's descriptor is never stored and stays 0.
// So they eat the program's input, spin once a pipe has ended, and hang on a file or /dev/null. The pipe only
// calls for a reconnection, which the relay never allows, so it can be left out.

#include <dlfcn.h>
#include <poll.h>
#include <unistd.h>

#include <cstring>
#include <ctime>

namespace {

bool is_in_pocl_remote(const void* code) {
  Dl_info object{};
  return dladdr(code, &object) != 0 && std::strstr(object.dli_fname, "libpocl-devices-remote") != nullptr;
}

}  // namespace

// Under another name in C++, since glibc declares `poll` with attributes and, if fortified, a body.
int guarded_poll(pollfd* watched, nfds_t count, int milliseconds) __asm__("poll");

int guarded_poll(pollfd* watched, nfds_t count, int milliseconds) {
  if (count == 2 && watched[1].fd == STDIN_FILENO && is_in_pocl_remote(__builtin_return_address(0))) {
    watched[1].fd = -1;  // The kernel passes over it, and so do we from now on.
  }
  const timespec limit{.tv_sec = milliseconds / 1000, .tv_nsec = milliseconds % 1000 * 1'000'000L};
  return ppoll(watched, count, milliseconds < 0 ? nullptr : &limit, nullptr);
}
