#pragma once

#include <exception>
#include <memory>
#include <string>

namespace memferry {

enum class ErrorKind {
  invalid_argument,  ///< The caller asked for something that cannot be done.
  io,                ///< The system or a device failed; see Error::system_code().
  out_of_memory,     ///< A place has no room.
  unavailable,       ///< A place or engine that was asked for by name is missing here.
  cancelled,         ///< The work was cancelled before it ended.
};

/// What memferry throws, apart from std::bad_alloc. Its message names the cause and the way out.
class Error : public std::exception {
 public:
  Error(ErrorKind kind, const std::string& message, int system_code = 0)
      : message_(std::make_shared<const std::string>(message)), kind_(kind), system_code_(system_code) {}

  // With no move, an Error always has its message.
  Error(const Error&) = default;
  Error& operator=(const Error&) = default;

  [[nodiscard]] static Error invalid(const std::string& message);

  /// "`action`: <the system's text for `code`>", such as "cannot open x.npy: Permission denied".
  [[nodiscard]] static Error system(int code, const std::string& action);

  [[nodiscard]] const char* what() const noexcept override { return message_->c_str(); }
  [[nodiscard]] ErrorKind kind() const noexcept { return kind_; }

  /// The errno value behind this error, or 0.
  [[nodiscard]] int system_code() const noexcept { return system_code_; }

 private:
  // Shared, so a copy cannot throw. ThreadSanitizer cannot see how std::runtime_error shares its own.
  std::shared_ptr<const std::string> message_;
  ErrorKind kind_;
  int system_code_;
};

}  // namespace memferry
