#include "memferry/base/trace.hpp"

#include <algorithm>
#include <map>
#include <mutex>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "base/process.hpp"
#include "base/replace_file.hpp"

namespace memferry::trace {
namespace {

using nlohmann::json;

struct Span {
  std::string track, name;
  Deadline begin, end;
  std::uint64_t bytes;
};

struct Recording {
  std::vector<Span> spans;
  std::size_t dropped = 0;
};

struct Recorder {
  std::atomic<bool> on{false};
  std::mutex mutex;
  Recording recording;  // Guarded by mutex.
};

PerProcess<Recorder> recorder;

Recording switch_to(bool on) {
  Recorder& self = recorder.get();
  const std::lock_guard lock(self.mutex);
  self.on = on;
  return std::exchange(self.recording, {});
}

double microseconds(Clock::duration time) { return std::chrono::duration<double, std::micro>(time).count(); }

// Perfetto needs the spans of one thread to nest, so those that overlap get a lane each.
json to_events(std::vector<Span> spans) {
  struct Lane {
    int id;
    Deadline busy_until;
  };
  std::ranges::stable_sort(spans, {}, &Span::begin);
  std::map<std::string, std::vector<Lane>> tracks;
  int lane_count = 0;
  json events = json::array();
  for (const Span& span : spans) {
    std::vector<Lane>& lanes = tracks[span.track];
    auto lane = std::ranges::find_if(lanes, [&](const Lane& one) { return one.busy_until <= span.begin; });
    if (lane == lanes.end()) {
      lane = lanes.insert(lane, {.id = ++lane_count});
      events.push_back({{"ph", "M"},
                        {"name", "thread_name"},
                        {"pid", 1},
                        {"tid", lane->id},
                        {"args", {{"name", span.track}}}});
    }
    lane->busy_until = span.end;
    events.push_back({{"ph", "X"},
                      {"name", span.name},
                      {"cat", span.track},
                      {"pid", 1},
                      {"tid", lane->id},
                      {"ts", microseconds(span.begin - spans.front().begin)},
                      {"dur", microseconds(span.end - span.begin)},
                      {"args", {{"bytes", span.bytes}}}});
  }
  return events;
}

}  // namespace

void start() { switch_to(true); }

void stop(const std::filesystem::path& path) {
  Recording recording = switch_to(false);
  const json document = {{"traceEvents", to_events(std::move(recording.spans))},
                         {"otherData", {{"dropped_spans", recording.dropped}}}};
  replace_file(path, document.dump(-1, ' ', false, json::error_handler_t::replace));
}

bool enabled() noexcept { return recorder.get().on.load(std::memory_order_relaxed); }

void record(std::string_view track, std::string_view name, Deadline begin, Deadline end,
            std::uint64_t bytes) {
  if (!enabled()) return;
  Recorder& self = recorder.get();
  const std::lock_guard lock(self.mutex);
  if (self.recording.spans.size() == kMaxSpans) {
    ++self.recording.dropped;
    return;
  }
  self.recording.spans.push_back({std::string(track), std::string(name), begin, end, bytes});
}

}  // namespace memferry::trace
