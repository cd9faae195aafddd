#include "topology/text.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>

namespace memferry::topology {
namespace {

constexpr std::string_view kWhiteSpace = " \t\n";

}  // namespace

std::string read_text(const std::filesystem::path& path) {
  // Arenas ask from inside malloc, where a stream could wait for ever for the locale's lock.
  std::string text;
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return text;
  std::array<char, 4096> piece{};
  for (ssize_t size = 0; (size = read(file, piece.data(), piece.size())) > 0;)
    text.append(piece.data(), size);
  close(file);
  return text;
}

std::vector<std::string_view> split(std::string_view text, std::string_view separators) {
  std::vector<std::string_view> pieces;
  for (std::size_t begin = 0; begin < text.size();) {
    const std::size_t end = std::min(text.find_first_of(separators, begin), text.size());
    if (end > begin) pieces.push_back(text.substr(begin, end - begin));
    begin = end + 1;
  }
  return pieces;
}

std::optional<std::uint64_t> to_number(std::string_view text) {
  const auto words = split(text, kWhiteSpace);
  if (words.size() != 1) return std::nullopt;
  const char* end = words[0].data() + words[0].size();
  std::uint64_t number = 0;
  const auto [rest, failure] = std::from_chars(words[0].data(), end, number);
  if (failure != std::errc{} || rest != end) return std::nullopt;
  return number;
}

std::optional<std::uint64_t> number_after(std::string_view key, std::string_view text) {
  const auto words = split(text, kWhiteSpace);
  auto word = std::ranges::find(words, key);
  if (word == words.end() || ++word == words.end()) return std::nullopt;
  return to_number(*word);
}

}  // namespace memferry::topology
