/// The machine that a Model simulates, as named numbers. docs/vlink.md lists them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>

namespace memferry::vlink {

class Config {
 public:
  /// The machine of the thesis: hw/vlink/sim/thesis.conf, as it was when the library was built.
  Config();

  /// That machine, changed by the file's `name = value` lines. A `#` begins a comment.
  /// Throws for a file that cannot be read, and for a bad line with its number.
  [[nodiscard]] static Config read(const std::filesystem::path& file);

  /// Each throws for a name that is no setting, and a value outside its range. A Model refuses values that do
  /// not go together. Text is a count, or a size such as "32 KiB".
  Config& set(std::string_view name, std::uint64_t value);
  Config& set(std::string_view name, std::string_view value);
  [[nodiscard]] std::uint64_t get(std::string_view name) const;

 private:
  void apply(std::string_view text, const std::string& source);

  std::map<std::string, std::uint64_t, std::less<>> values_;
};

}  // namespace memferry::vlink
