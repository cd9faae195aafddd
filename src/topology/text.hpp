// Reading the small text files of /proc and /sys.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace memferry::topology {

/// Empty if the file cannot be read: kernels and containers differ in which files they have.
[[nodiscard]] std::string read_text(const std::filesystem::path& path);

/// The non-empty pieces of `text` between any of the `separators`.
[[nodiscard]] std::vector<std::string_view> split(std::string_view text, std::string_view separators);

/// Nothing unless `text` is digits with only white space around them, so "max" and "-1" give nothing.
[[nodiscard]] std::optional<std::uint64_t> to_number(std::string_view text);

/// The number after the word `key`, in a file such as meminfo or memory.stat.
[[nodiscard]] std::optional<std::uint64_t> number_after(std::string_view key, std::string_view text);

}  // namespace memferry::topology
