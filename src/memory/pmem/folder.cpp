// fsdax. A buffer is a file that gets its name, if any, only once it is whole.
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <array>
#include <cerrno>
#include <cstdlib>

#include "base/whole_io.hpp"
#include "memferry/base/size.hpp"
#include "memory/pmem/directory.hpp"
#include "memory/pmem/media.hpp"
#include "memory/pmem/store.hpp"

namespace memferry::pmem {
namespace {

constexpr std::string_view kSuffix = ".pmem";

// The last bytes of a named buffer's file: a directory with its one record.
using Trailer = std::array<std::byte, 4096>;

bool disks_are_allowed() {
  const char* setting = std::getenv("MEMFERRY_PMEM_ON_DISK");
  return setting != nullptr && std::string_view(setting) == "1";
}

class Folder final : public Store {
 public:
  explicit Folder(const std::filesystem::path& at) : Store(at) {
    struct statfs system {};
    if (statfs(path.c_str(), &system) != 0) throw unusable(Error::system(errno, "cannot look at it").what());
    if (system.f_type == TMPFS_MAGIC || system.f_type == RAMFS_MAGIC) {
      throw unusable("that folder is in volatile memory; name one on a DAX file system");
    }
    place.capacity = system.f_blocks * system.f_frsize;
    // A file with a hole takes no room, so even a full folder can be asked.
    const Descriptor sample = new_file();
    if (ftruncate(sample.get(), static_cast<off_t>(page_size())) != 0) throw failed("cannot size a file");
    granularity = geometry_of(sample.get(), place).granularity;
  }

  void check() const override { (void)new_file(); }

  [[nodiscard]] Buffer allocate(std::uint64_t size) const override {
    const Descriptor file = new_file();
    take_blocks(file, round_up(size, page_size()));
    return map_file(file.get(), place, size);
  }

  [[nodiscard]] Buffer create(const std::string& name, std::uint64_t size,
                              const CreateOptions& options) const override {
    struct stat existing {};
    if (lstat(path_of(name).c_str(), &existing) == 0) throw taken(name);
    const Descriptor file = new_file();
    const std::uint64_t padded = round_up(std::max<std::uint64_t>(size, 1), page_size());
    take_blocks(file, padded + sizeof(Trailer));
    Buffer buffer = map_file(file.get(), place, size);
    initialise(buffer, options);

    const std::vector<std::byte> trailer = Directory{padded, {{"", options.note, {0, size}}}}.encode();
    if (whole_io(pwrite, file.get(), std::span(trailer), padded) != std::ssize(trailer) ||
        fsync(file.get()) != 0) {
      throw failed("cannot write '" + name + "'");
    }
    const std::string unnamed = "/proc/self/fd/" + std::to_string(file.get());
    if (linkat(AT_FDCWD, unnamed.c_str(), AT_FDCWD, path_of(name).c_str(), AT_SYMLINK_FOLLOW) != 0) {
      throw errno == EEXIST ? taken(name) : failed("cannot name '" + name + "'");
    }
    // The link changed the file's own count of links too.
    if (fsync(file.get()) != 0) throw failed("cannot write '" + name + "'");
    sync_names();
    return buffer;
  }

  [[nodiscard]] NamedBuffer open(const std::string& name) const override {
    const Descriptor file = open_named(name, O_RDWR);
    Record record = record_of(file, name);
    require_dax(file);
    // Its creator may have been killed before the name was durable.
    sync_names();
    return {map_file(file.get(), place, record.extent.size), std::move(record.note)};
  }

  [[nodiscard]] std::map<std::string, std::uint64_t> list() const override {
    std::map<std::string, std::uint64_t> sizes;
    std::error_code failure;
    for (const auto& entry : std::filesystem::directory_iterator(path, failure)) {
      std::string name = entry.path().filename();
      if (!name.ends_with(kSuffix)) continue;
      name.resize(name.size() - kSuffix.size());
      try {
        sizes.emplace(name, record_of(open_named(name, O_RDONLY), name).extent.size);
      } catch (const Error& error) {
        // A file that is gone, another's or damaged must not hide the rest. open() says what is wrong.
        const int code = error.system_code();
        if (code != 0 && code != ENOENT && code != EACCES) throw;
      }
    }
    if (failure) throw Error::system(failure.value(), "cannot list " + place.name);
    return sizes;
  }

  void remove(const std::string& name) const override {
    (void)record_of(open_named(name, O_RDONLY), name);
    if (unlink(path_of(name).c_str()) != 0) {
      throw errno == ENOENT ? missing(name) : failed("cannot remove '" + name + "'");
    }
    sync_names();
  }

 private:
  [[nodiscard]] std::string path_of(const std::string& name) const {
    return path / (name + std::string(kSuffix));
  }

  [[nodiscard]] Error failed(const std::string& action, int code = errno) const {
    Error error = Error::system(code, action + " at " + place.name);
    return code == ENOSPC || code == EDQUOT ? Error(ErrorKind::out_of_memory, error.what(), code) : error;
  }

  [[nodiscard]] Error not_ours(const std::string& name) const {
    return {ErrorKind::io,
            path_of(name) + " is damaged, or is not one of memferry's buffers; move it away or delete it"};
  }

  // Each file is asked, since DAX can be a flag of one file, and a folder can be unmounted.
  void require_dax(const Descriptor& file) const {
    struct statx status {};
    if (statx(file.get(), "", AT_EMPTY_PATH, 0, &status) != 0) throw failed("cannot look at a file");
    if ((status.stx_attributes & STATX_ATTR_DAX) != 0 || disks_are_allowed()) return;
    throw unusable(
        "that folder is not on persistent memory with DAX; mount it with -o dax, or set "
        "MEMFERRY_PMEM_ON_DISK=1 to accept a disk, which is as durable and much slower");
  }

  [[nodiscard]] Descriptor new_file() const {
    Descriptor file(::open(path.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0666));
    if (file.get() < 0) throw unusable(Error::system(errno, "cannot make a file there").what());
    require_dax(file);
    return file;
  }

  // With its blocks taken now, a full file system is an error here and not SIGBUS later.
  void take_blocks(const Descriptor& file, std::uint64_t size) const {
    const int code = posix_fallocate(file.get(), 0, static_cast<off_t>(size));
    if (code != 0) throw failed("cannot take " + format_size(size), code);
  }

  [[nodiscard]] Descriptor open_named(const std::string& name, int access) const {
    // A link could lead out of the folder, and a pipe could block.
    Descriptor file(::open(path_of(name).c_str(), access | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
    if (file.get() >= 0) return file;
    if (errno == ELOOP || errno == EISDIR || errno == ENXIO) throw not_ours(name);
    throw errno == ENOENT ? missing(name) : failed("cannot open '" + name + "'");
  }

  [[nodiscard]] Record record_of(const Descriptor& file, const std::string& name) const {
    struct stat status {};
    Trailer trailer{};
    if (fstat(file.get(), &status) != 0) throw failed("cannot look at '" + name + "'");
    const off_t padded = status.st_size - std::ssize(trailer);
    if (!S_ISREG(status.st_mode) || padded <= 0) throw not_ours(name);
    if (whole_io(pread, file.get(), std::span<std::byte>(trailer), padded) < 0)
      throw failed("cannot read '" + name + "'");
    std::optional<Directory> directory = Directory::decode(trailer, path_of(name));
    if (!directory || directory->records.size() != 1 || directory->records[0].extent.offset != 0 ||
        std::cmp_not_equal(directory->claimed, padded)) {
      throw not_ours(name);
    }
    return std::move(directory->records.front());
  }

  void sync_names() const {
    const Descriptor folder(::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    if (folder.get() < 0 || fsync(folder.get()) != 0) throw failed("cannot write the folder");
  }
};

}  // namespace

std::unique_ptr<Store> open_folder(const std::filesystem::path& path) {
  return std::make_unique<Folder>(path);
}

}  // namespace memferry::pmem
