/// What `memferry probe --measure` learnt about this machine: numbers by name, such as
/// "cpu.non_temporal_from". Whoever reads one supplies the default for an unmeasured machine.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <string_view>

namespace memferry {

struct Profile {
  /// The version of the file that save() writes.
  static constexpr int kVersion = 1;

  std::map<std::string, double, std::less<>> values;

  /// $MEMFERRY_PROFILE, or memferry/profile-<host name>.json in the user's cache folder.
  [[nodiscard]] static std::filesystem::path default_path();

  /// The profile at default_path(), read once. A profile only tunes, so a missing or damaged one is empty.
  [[nodiscard]] static const Profile& stored();

  /// Throws if the file is missing, damaged or of a later version.
  [[nodiscard]] static Profile load(const std::filesystem::path& path);

  void save(const std::filesystem::path& path) const;

  [[nodiscard]] double get(std::string_view name, double fallback) const;
};

}  // namespace memferry
