#include <cstdio>
#include <new>

#include "c/boundary.hpp"
#include "memferry/base/error.hpp"
#include "memferry/base/size.hpp"

namespace memferry::c {
namespace {

memferry_status status_of(ErrorKind kind) noexcept {
  switch (kind) {
    case ErrorKind::invalid_argument:
      return MEMFERRY_INVALID_ARGUMENT;
    case ErrorKind::out_of_memory:
      return MEMFERRY_OUT_OF_MEMORY;
    case ErrorKind::unavailable:
      return MEMFERRY_UNAVAILABLE;
    case ErrorKind::cancelled:
      return MEMFERRY_CANCELLED;
    case ErrorKind::io:
      break;
  }
  return MEMFERRY_IO;
}

}  // namespace

memferry_status report(memferry_error* error) noexcept {
  const auto say = [error](memferry_status status, const char* message, int system_code = 0) {
    if (error != nullptr) {
      error->system_code = system_code;
      std::snprintf(error->message, sizeof error->message, "%s", message);
    }
    return status;
  };
  try {
    throw;
  } catch (const Error& failure) {
    return say(status_of(failure.kind()), failure.what(), failure.system_code());
  } catch (const std::bad_alloc&) {
    return say(MEMFERRY_OUT_OF_MEMORY, "the process is out of memory", ENOMEM);
  } catch (const std::exception& failure) {
    return say(MEMFERRY_IO, failure.what());
  }
}

}  // namespace memferry::c

const char* memferry_version() { return MEMFERRY_VERSION; }

memferry_status memferry_parse_size(const char* text, uint64_t* size, memferry_error* error) {
  return memferry::c::guarded(error, [&] { *size = memferry::parse_size(text); });
}
