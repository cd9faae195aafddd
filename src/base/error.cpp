#include "memferry/base/error.hpp"

#include <cerrno>
#include <system_error>

namespace memferry {

Error Error::invalid(const std::string& message) { return {ErrorKind::invalid_argument, message}; }

Error Error::system(int code, const std::string& action) {
  const ErrorKind kind = code == ENOMEM ? ErrorKind::out_of_memory : ErrorKind::io;
  return {kind, action + ": " + std::generic_category().message(code), code};
}

}  // namespace memferry
