#include "memferry/base/size.hpp"

#include <unistd.h>

#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <optional>

#include "memferry/base/error.hpp"

namespace memferry {
namespace {

std::optional<double> unit_factor(std::string_view text) {
  std::string unit;
  for (const unsigned char letter : text) {
    if (letter != ' ') unit += static_cast<char>(std::tolower(letter));
  }
  if (unit.empty() || unit == "b") return 1;
  const std::size_t index = std::string_view("kmgt").find(unit.front());
  if (index == std::string_view::npos) return std::nullopt;
  const std::string_view rest = std::string_view(unit).substr(1);
  if (rest == "b") return std::pow(1000, index + 1);
  if (rest.empty() || rest == "i" || rest == "ib") return std::pow(1024, index + 1);
  return std::nullopt;
}

}  // namespace

std::uint64_t parse_size(std::string_view text) {
  const char* end = text.data() + text.size();
  const char* begin = text.data() + std::min(text.find_first_not_of(' '), text.size());
  double number = 0;
  const auto [unit, failure] = std::from_chars(begin, end, number);
  const auto factor = unit_factor({unit, end});
  if (failure != std::errc{} || !factor || !(number >= 0 && number * *factor < 0x1p63)) {
    throw Error::invalid("'" + std::string(text) + "' is not a size; write it like 4096, 256MiB or 1.5GB");
  }
  return static_cast<std::uint64_t>(std::llround(number * *factor));
}

std::string format_size(std::uint64_t bytes) {
  constexpr std::array kUnits{" B", " KiB", " MiB", " GiB", " TiB", " PiB", " EiB"};
  auto value = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; value >= 1023.95; ++unit) value /= 1024;
  const auto tenths = std::llround(value * 10);
  const std::string fraction = tenths % 10 == 0 ? "" : "." + std::to_string(tenths % 10);
  return std::to_string(tenths / 10) + fraction + kUnits.at(unit);
}

std::size_t page_size() noexcept { return static_cast<std::size_t>(getpagesize()); }

}  // namespace memferry
