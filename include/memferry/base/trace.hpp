/// A timeline of copies against compute, in the Chrome JSON format that Perfetto opens.
/// A process records one trace at a time. Any thread may call any function.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

#include "memferry/base/park.hpp"

namespace memferry::trace {

/// Spans past this count are dropped, and the file says how many.
inline constexpr std::size_t kMaxSpans = 1'000'000;

/// Forgets earlier spans and starts recording.
void start();

/// Stops recording and writes the spans to `path`, replacing it only once they are all written.
void stop(const std::filesystem::path& path);

[[nodiscard]] bool enabled() noexcept;

/// Records a span if a trace is on. Spans that overlap on one track are drawn on lanes of their own.
void record(std::string_view track, std::string_view name, Deadline begin, Deadline end,
            std::uint64_t bytes = 0);

}  // namespace memferry::trace
