#pragma once

#include <filesystem>
#include <string_view>

namespace memferry {

/// Writes `text` under a temporary name and renames it to `path`, so a failure leaves the old file.
void replace_file(const std::filesystem::path& path, std::string_view text);

}  // namespace memferry
