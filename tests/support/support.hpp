// What the C++ tests share.
#pragma once

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "memferry/base/error.hpp"

namespace memferry::testing {

using Bytes = std::vector<std::byte>;

/// A folder that is removed with its contents. It lies in the build tree, since /tmp may be tmpfs.
class TempDir {
 public:
  TempDir() {
    std::string pattern = std::filesystem::current_path() / "scratch-XXXXXX";
    path_ = mkdtemp(pattern.data());
  }
  TempDir(const TempDir&) = delete;
  ~TempDir() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  /// Writes a file, and any folders above it.
  std::filesystem::path write(const std::string& name, std::string_view text) const {
    auto file = path_ / name;
    std::filesystem::create_directories(file.parent_path());
    std::ofstream(file, std::ios::binary) << text;
    return file;
  }

  std::filesystem::path write(const std::string& name, std::span<const std::byte> bytes) const {
    return write(name, std::string_view(reinterpret_cast<const char*>(bytes.data()), bytes.size()));
  }

 private:
  std::filesystem::path path_;
};

/// SplitMix64, with no calls and no checks, since sanitized builds would spend most of their time here.
__attribute__((no_sanitize("address", "thread", "undefined"))) inline void fill_randomly(
    std::uint64_t* words, std::size_t count, std::uint64_t state) {
  for (std::size_t i = 0; i < count; ++i) {
    std::uint64_t word = state += 0x9e3779b97f4a7c15;
    word = (word ^ (word >> 30)) * 0xbf58476d1ce4e5b9;
    word = (word ^ (word >> 27)) * 0x94d049bb133111eb;
    words[i] = word ^ (word >> 31);
  }
}

inline Bytes random_bytes(std::size_t size, std::uint64_t seed) {
  Bytes bytes(size + 8);
  fill_randomly(reinterpret_cast<std::uint64_t*>(bytes.data()), size / 8 + 1, seed);
  bytes.resize(size);
  return bytes;
}

inline Bytes read_file(const std::filesystem::path& path) {
  Bytes bytes(std::filesystem::file_size(path));
  std::ifstream(path, std::ios::binary).read(reinterpret_cast<char*>(bytes.data()), std::ssize(bytes));
  return bytes;
}

/// Compares without printing megabytes.
inline ::testing::AssertionResult same_bytes(std::span<const std::byte> got,
                                             std::span<const std::byte> want) {
  if (got.size() != want.size()) {
    return ::testing::AssertionFailure() << got.size() << " bytes, not " << want.size();
  }
  if (got.empty() || std::memcmp(got.data(), want.data(), got.size()) == 0)
    return ::testing::AssertionSuccess();
  const auto at = std::mismatch(got.begin(), got.end(), want.begin()).first - got.begin();
  return ::testing::AssertionFailure() << "byte " << at << " of " << got.size() << " differs";
}

/// Unoptimized, std::ranges would fill and count byte by byte.
inline void set_all(std::span<std::byte> bytes, std::byte value) {
  std::fill_n(bytes.data(), bytes.size(), value);
}

inline bool all_are(std::span<const std::byte> bytes, std::byte value) {
  return bytes.empty() ||
         (bytes[0] == value && std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0);
}

/// Whether `action` throws an Error of `kind` whose message holds `words`.
template <class Action>
::testing::AssertionResult fails(ErrorKind kind, std::string_view words, Action&& action) {
  try {
    action();
  } catch (const Error& error) {
    if (error.kind() == kind && std::string_view(error.what()).find(words) != std::string_view::npos) {
      return ::testing::AssertionSuccess();
    }
    return ::testing::AssertionFailure() << "kind " << static_cast<int>(error.kind()) << ": " << error.what();
  }
  return ::testing::AssertionFailure() << "nothing was thrown";
}

/// Whether `check` returns true in a forked child.
template <class Check>
bool holds_in_child(Check check) {
  const pid_t child = fork();
  if (child == 0) _exit(check() ? 0 : 1);
  int status = 0;
  return waitpid(child, &status, 0) == child && status == 0;
}

}  // namespace memferry::testing
