#include "topology/text.hpp"

#include <algorithm>
#include <charconv>
#include <fstream>
#include <sstream>

namespace memferry::topology {
namespace {

constexpr std::string_view kWhiteSpace = " \t\n";

}  // namespace

std::string read_text(const std::filesystem::path& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return std::move(text).str();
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
