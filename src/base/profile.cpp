#include "memferry/base/profile.hpp"

#include <sys/utsname.h>

#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>

#include "base/process.hpp"
#include "base/replace_file.hpp"
#include "memferry/base/error.hpp"

namespace memferry {
namespace {

std::filesystem::path from_environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

struct StoredProfile : Profile {
  StoredProfile() {
    try {
      values = load(default_path()).values;
    } catch (const Error&) {
      // The defaults are sound; `memferry probe` reports what is wrong with the file.
    }
  }
};

PerProcess<StoredProfile> stored_profile;

}  // namespace

std::filesystem::path Profile::default_path() {
  if (auto chosen = from_environment("MEMFERRY_PROFILE"); !chosen.empty()) return chosen;
  auto cache = from_environment("XDG_CACHE_HOME");
  if (cache.empty()) cache = from_environment("HOME") / ".cache";
  // Cluster nodes often share a home folder.
  utsname system{};
  uname(&system);
  return cache / "memferry" / ("profile-" + std::string(system.nodename) + ".json");
}

const Profile& Profile::stored() { return stored_profile.get(); }

Profile Profile::load(const std::filesystem::path& path) {
  std::ifstream in(path);
  if (!in) throw Error::system(errno, "cannot read the profile " + path.string());
  const std::string way_out = "; run `memferry probe --measure` to make a new one";
  Profile profile;
  int version = 0;
  try {
    const auto document = nlohmann::json::parse(in);
    version = document.at("version").get<int>();
    if (version <= kVersion) document.at("values").get_to(profile.values);
  } catch (const std::exception& error) {
    throw Error::invalid("the profile " + path.string() + " is damaged (" + error.what() + ")" + way_out);
  }
  if (version > kVersion) {
    throw Error::invalid("the profile " + path.string() + " comes from a later memferry" + way_out);
  }
  return profile;
}

void Profile::save(const std::filesystem::path& path) const {
  std::error_code reported_by_the_write;
  std::filesystem::create_directories(path.parent_path(), reported_by_the_write);
  replace_file(path, nlohmann::json{{"version", kVersion}, {"values", values}}.dump(2) + "\n");
}

double Profile::get(std::string_view name, double fallback) const {
  const auto found = values.find(name);
  return found != values.end() && found->second > 0 && found->second < 0x1p62 ? found->second : fallback;
}

}  // namespace memferry
