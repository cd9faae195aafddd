#include <bit>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <vector>

#include "memferry/base/error.hpp"
#include "memferry/base/size.hpp"
#include "parameters.hpp"
#include "thesis_conf.hpp"

namespace memferry::vlink {
namespace {

using sim::in_quotes;
using sim::Parameters;

constexpr std::uint64_t kLongestLatency = 10'000, kLongestFile = MiB;

/// Calls `visit(name, field, least, most)` for each setting.
template <class Visit>
void for_each_setting(Parameters& it, Visit visit) {
  visit("cores", it.cores, 2, 64);
  visit("megahertz", it.megahertz, 1, 100'000);
  visit("l1.size", it.l1.size, KiB, 4 * MiB);
  visit("l1.ways", it.l1.ways, 1, 64);
  visit("l1.latency", it.l1.latency, 0, kLongestLatency);
  visit("llc.size", it.llc.size, KiB, 256 * MiB);
  visit("llc.ways", it.llc.ways, 1, 64);
  visit("llc.latency", it.llc.latency, 0, kLongestLatency);
  visit("l1.next_line", it.fetches_next_line, 0, 1);
  visit("llc.migrates", it.llc_migrates, 0, 1);
  visit("dram.size", it.dram.size, MiB, 1024 * GiB);
  visit("dram.latency", it.dram.latency, 0, kLongestLatency);
  visit("dram.line", it.dram.line, 1, 100);
  visit("bus.latency", it.bus.latency, 0, kLongestLatency);
  visit("bus.width", it.bus.width, 8, kLineBytes);
  visit("core.block", it.core.block, 0, kLongestLatency);
  visit("core.call", it.core.call, 0, kLongestLatency);
  visit("core.graph", it.core.graph, 0, 1'000'000);
  visit("core.atomic", it.core.atomic, 1, kLongestLatency);
  visit("core.pause", it.core.pause, 1, kLongestLatency);
  visit("core.stores", it.core.stores, 1, 256);
  visit("core.misses", it.core.misses, 1, 256);
  visit("os.spin", it.os.spin, 0, 1'000'000);
  visit("os.switch", it.os.context_switch, 1, 1'000'000);
  visit("os.slice", it.os.slice, 100, 1'000'000'000);
  visit("library.ring_lines", it.library.ring_lines, 1, kMaxRingLines);
  visit("library.fetch_ahead", it.library.fetch_ahead, 0, 1);
  visit("noise.preempt", it.noise.preempt, 0, UINT32_MAX);
  visit("noise.evict", it.noise.evict, 0, UINT32_MAX);
  visit("noise.seed", it.noise.seed, 0, UINT32_MAX);
  visit("router.latency", it.router_latency, 0, kLongestLatency);
  visit("router.links", it.router.links, 1, 1 << 16);
  visit("router.producer_entries", it.router.producer_entries, 1, 1 << 20);
  visit("router.consumer_entries", it.router.consumer_entries, 1, 1 << 20);
  visit("router.speculation_entries", it.router.speculation_entries, 0, 1 << 16);
  visit("router.max_delay", it.router.max_delay, 0, 0xffff);
  visit("tuned.zeta", it.router.zeta, 0, 0xffff);
  visit("tuned.tau", it.router.tau, 0, 0xffff);
  visit("tuned.delta", it.router.delta, 0, 0xffff);
  visit("tuned.alpha", it.router.alpha, 0, 15);
  visit("tuned.beta", it.router.beta, 0, 15);
  visit("paced.retry", it.router.retry, 0, 0xffff);
  visit("paced.step", it.router.step, 0, 0xffff);
  visit("paced.haste", it.router.haste, 0, 15);
  visit("paced.patience", it.router.patience, 0, 15);
}

struct Setting {
  std::string_view name;
  std::uint64_t preset, least, most;
};

const Setting& setting_named(std::string_view name) {
  static const std::vector<Setting> settings = [] {
    std::vector<Setting> all;
    Parameters blank{};
    for_each_setting(blank,
                     [&](const char* each, std::uint64_t preset, std::uint64_t least, std::uint64_t most) {
                       all.push_back({each, preset, least, most});
                     });
    return all;
  }();
  std::string names;
  for (const Setting& setting : settings) {
    if (setting.name == name) return setting;
  }
  for (const Setting& setting : settings) names.append(names.empty() ? "" : ", ").append(setting.name);
  throw Error::invalid("the model has no setting " + in_quotes(name) + "; it has " + names);
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kBlanks = " \t\r";
  text.remove_prefix(std::min(text.find_first_not_of(kBlanks), text.size()));
  return text.substr(0, text.find_last_not_of(kBlanks) + 1);
}

void check_cache(const std::string& name, const Parameters::Level& cache) {
  const std::uint64_t set = cache.ways * kLineBytes;
  if (cache.size % set == 0 && std::has_single_bit(cache.size / set)) return;
  throw Error::invalid(name + ".size of " + format_size(cache.size) + " is not a power of two times " + name +
                       ".ways, " + std::to_string(cache.ways) + ", lines of 64 bytes");
}

}  // namespace

Config::Config() { apply(sim::kThesisConf, "thesis.conf"); }

Config Config::read(const std::filesystem::path& file) {
  const std::unique_ptr<FILE, int (*)(FILE*)> stream(std::fopen(file.c_str(), "rb"), std::fclose);
  if (!stream) throw Error::system(errno, "cannot open " + file.string());
  std::string text(kLongestFile + 1, '\0');
  text.resize(std::fread(text.data(), 1, text.size(), stream.get()));
  if (std::ferror(stream.get()) != 0) throw Error::system(errno, "cannot read " + file.string());
  if (text.size() > kLongestFile || text.find('\0') != text.npos) {
    throw Error::invalid(file.string() + " is no list of settings, which is UTF-8 text of at most 1 MiB");
  }
  Config config;
  config.apply(text, file.string());
  return config;
}

void Config::apply(std::string_view text, const std::string& source) {
  if (constexpr std::string_view kMark = "\xEF\xBB\xBF"; text.starts_with(kMark))
    text.remove_prefix(kMark.size());
  for (unsigned number = 1; !text.empty(); ++number) {
    std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    line = trimmed(line.substr(0, line.find('#')));
    if (line.empty()) continue;
    try {
      const std::size_t equals = line.find('=');
      if (equals == line.npos) throw Error::invalid("write a setting as name = value");
      set(trimmed(line.substr(0, equals)), trimmed(line.substr(equals + 1)));
    } catch (const Error& error) {
      throw Error::invalid(source + ", line " + std::to_string(number) + ": " + error.what());
    }
  }
}

Config& Config::set(std::string_view name, std::uint64_t value) {
  const Setting& setting = setting_named(name);
  if (value < setting.least || value > setting.most) {
    throw Error::invalid(std::string(name) + " cannot be " + std::to_string(value) + "; give " +
                         std::to_string(setting.least) + " to " + std::to_string(setting.most));
  }
  values_[std::string(name)] = value;
  return *this;
}

Config& Config::set(std::string_view name, std::string_view value) {
  setting_named(name);
  std::optional<std::uint64_t> number;
  try {
    // A size may have a fraction, which a count must not lose.
    if (value.find('.') == value.npos || value.ends_with('B')) number = parse_size(value);
  } catch (const Error&) {
  }
  if (!number) {
    throw Error::invalid(std::string(name) + " cannot be " + in_quotes(value) +
                         "; give a whole number, or a size such as 32 KiB");
  }
  return set(name, *number);
}

std::uint64_t Config::get(std::string_view name) const {
  const auto found = values_.find(name);
  return found != values_.end() ? found->second : setting_named(name).preset;
}

Parameters Parameters::of(const Config& config) {
  Parameters it{};
  for_each_setting(it, [&]<class Field>(const char* name, Field& field, std::uint64_t, std::uint64_t) {
    field = static_cast<Field>(config.get(name));
  });
  check_cache("l1", it.l1);
  check_cache("llc", it.llc);
  if (!std::has_single_bit(it.bus.width)) throw Error::invalid("bus.width must be 8, 16, 32 or 64 bytes");
  if (it.library.ring_lines * kLineBytes > it.l1.size) {
    throw Error::invalid("library.ring_lines must fit in l1.size, since only a cached line can be filled");
  }
  if (it.os.slice < 500 + 8 * it.router_latency) {
    throw Error::invalid(
        "os.slice must be at least 500 plus 8 times router.latency, or no line would arrive within it");
  }
  if (it.noise.preempt != 0 && it.noise.preempt < 8) {
    throw Error::invalid("noise.preempt must be 0 or at least 8, or no push would follow its select");
  }
  if (it.noise.evict != 0 && it.noise.evict < 8) {
    throw Error::invalid("noise.evict must be 0 or at least 8, or no line would stay to be filled");
  }
  return it;
}

}  // namespace memferry::vlink
