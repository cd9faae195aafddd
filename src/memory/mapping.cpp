#include "memory/mapping.hpp"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <fstream>
#include <map>
#include <mutex>
#include <vector>

#include "base/process.hpp"
#include "memferry/base/error.hpp"
#include "memory/areas.hpp"
#include "memory/pages.hpp"
#include "memory/pmem/media.hpp"

namespace memferry {
namespace {

// A mapping that cannot be looked at must not pass for plain memory.
void require_descriptors(int code) {
  if (code == EMFILE || code == ENFILE)
    throw Error::system(code, "cannot look at a mapped file (see ulimit -n)");
}

// struct procmap_query of Linux 6.11, which the headers that we build with may lack.
struct AreaQuery {
  std::uint64_t size = sizeof(AreaQuery), query_flags = 0, address = 0;
  std::uint64_t begin = 0, end = 0, flags = 0, page_size = 0, offset = 0, inode = 0;
  std::uint32_t major = 0, minor = 0, name_size = 0, build_id_size = 0;
  std::uint64_t name_address = 0, build_id_address = 0;
};

// Far faster than reading the list. Nothing if the kernel cannot be asked.
std::optional<Area> query_area(std::uintptr_t address) {
  constexpr std::uint64_t kReadable = 0x1, kWritable = 0x2, kShared = 0x8;
  std::array<char, PATH_MAX> name;
  name[0] = '\0';
  AreaQuery query{.address = address,
                  .name_size = name.size(),
                  .name_address = reinterpret_cast<std::uintptr_t>(name.data())};
  const int maps = open("/proc/self/maps", O_RDONLY | O_CLOEXEC);
  if (maps < 0) require_descriptors(errno);
  const int result = ioctl(maps, _IOWR('f', 17, AreaQuery), &query);
  close(maps);
  if (result != 0) return std::nullopt;
  return Area{query.begin,
              query.end,
              query.offset,
              query.inode,
              query.major,
              query.minor,
              (query.flags & kWritable) != 0,
              (query.flags & kShared) != 0,
              name.data(),
              (query.flags & kReadable) != 0};
}

// The area of a file that holds all of `bytes`.
std::optional<Area> file_area_of(std::span<const std::byte> bytes) {
  const auto first = reinterpret_cast<std::uintptr_t>(bytes.data());
  if (auto area = query_area(first)) {
    if (area->inode == 0) return std::nullopt;
    if (area->end >= first + bytes.size()) return area;
  }
  std::ifstream maps("/proc/self/maps");
  if (!maps) require_descriptors(errno);
  std::optional<Area> found;
  for (std::string line; std::getline(maps, line);) {
    // Most lines end before the address, and their second number alone says so.
    if (std::strtoull(line.c_str() + line.find('-') + 1, nullptr, 16) <= first) continue;
    const auto area = parse_area(line);
    if (!area || area->inode == 0 || (found ? !found->continued_by(*area) : area->begin > first)) break;
    if (!found) found = area;
    found->end = area->end;
    if (found->end >= first + bytes.size()) return found;
  }
  return std::nullopt;
}

std::shared_ptr<File> open_if_behind(const Area& area, const std::filesystem::path& path,
                                     File::Access access) {
  struct stat status {};
  if (stat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode) || status.st_ino != area.inode) return {};
  const int descriptor = open(path.c_str(), (access == File::Access::read ? O_RDONLY : O_RDWR) | O_CLOEXEC);
  if (descriptor < 0) {
    require_descriptors(errno);
    return {};
  }
  auto file = std::make_shared<File>(descriptor, area.path, access);
  // On btrfs and overlayfs, stat and the maps give different devices. So compare our mapping with theirs.
  const auto ours = file->mapped().empty() ? std::nullopt : file_area_of(file->mapped());
  // An emptied file cannot be mapped, but must still be reported as cut short.
  const bool same = ours ? ours->same_file(area) : status.st_size == 0 && path == area.path;
  return same ? file : nullptr;
}

std::shared_ptr<File> open_behind(const Area& area, File::Access access) {
  if (auto file = open_if_behind(area, area.path, access)) return file;
  std::error_code failure;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", failure)) {
    if (auto file = open_if_behind(area, entry.path(), access)) return file;
  }
  require_descriptors(failure.value());
  return {};
}

// All who look at one file share its two descriptors and its mapping. Its inode stays its own meanwhile.
class OpenFiles {
 public:
  std::shared_ptr<File> behind(const Area& area, File::Access access) {
    const std::tuple key(area.major, area.minor, area.inode, access);
    std::unique_lock lock(mutex_);
    const auto known = files_.find(key);
    std::shared_ptr<File> file = known != files_.end() ? known->second.lock() : nullptr;
    lock.unlock();
    if (file && file->size() == file->mapped().size()) return file;
    file = open_behind(area, access);
    lock.lock();
    std::erase_if(files_, [](const auto& one) { return one.second.expired(); });
    files_[key] = file;
    return file;
  }

 private:
  std::mutex mutex_;
  std::map<std::tuple<unsigned, unsigned, std::uint64_t, File::Access>, std::weak_ptr<File>> files_;
};

PerProcess<OpenFiles> open_files;

}  // namespace

std::optional<FileMapping> FileMapping::find(std::span<const std::byte> bytes, File::Access access) {
  if (bytes.empty() || pmem::mapping_at(bytes.data())) return std::nullopt;
  const auto area = file_area_of(bytes);
  if (!area || (access == File::Access::read_write && !area->writable)) return std::nullopt;
  FileMapping mapping;
  mapping.file_ = open_files.get().behind(*area, area->shared ? access : File::Access::read);
  if (!mapping.file_) return std::nullopt;
  mapping.address_of_byte_zero_ = area->begin - area->offset;
  mapping.shared_ = area->shared;
  return mapping;
}

Extent FileMapping::extent_of(std::span<const std::byte> bytes) const noexcept {
  return {reinterpret_cast<std::uintptr_t>(bytes.data()) - address_of_byte_zero_, bytes.size()};
}

bool FileMapping::file_holds(std::span<const std::byte> bytes) const {
  if (shared_) return true;
  // A page that is swapped, or present and not a file's, is a private copy.
  return all_pages(bytes, [](std::uint64_t state) {
    return (state & (kPagePresent | kPageSwapped)) == 0 || (state & kPageOfFile) != 0;
  });
}

}  // namespace memferry
