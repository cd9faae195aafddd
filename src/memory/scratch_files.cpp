#include "memory/scratch_files.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <map>
#include <mutex>

#include "base/process.hpp"
#include "memferry/base/error.hpp"
#include "memferry/memory/file.hpp"
#include "memory/pages.hpp"

namespace memferry {
namespace {

struct Folders {
  std::mutex mutex;
  std::map<std::string, Place> places;  // Guarded by mutex.
};

struct MappedFile {
  std::shared_ptr<File> file;
  std::span<std::byte> pages;
  ~MappedFile() { unmap_pages(pages); }
};

class ScratchFiles final : public PlaceKind {
 public:
  const Place& find(std::string_view argument) override {
    const char* temporary = std::getenv("TMPDIR");
    if (argument.empty()) argument = temporary != nullptr ? temporary : "/var/tmp";
    std::error_code failure;
    const auto folder = std::filesystem::canonical(argument, failure);
    if (failure || !std::filesystem::is_directory(folder, failure)) {
      throw Error(ErrorKind::unavailable,
                  "no place file:" + std::string(argument) + ", since that is no folder");
    }
    const std::string name = "file:" + folder.string();
    const Place place{
        .name = name, .kind = "file", .capacity = std::filesystem::space(folder, failure).capacity};
    Folders& folders = folders_.get();
    const std::lock_guard lock(folders.mutex);
    return folders.places.try_emplace(name, place).first->second;
  }

  Buffer allocate(const Place& place, std::uint64_t size, BufferOptions /*options*/) override {
    const std::string action = "cannot take " + format_size(size) + " of " + place.name;
    std::string path = place.name.substr(place.kind.size() + 1) + "/memferry-XXXXXX";
    const int descriptor = mkostemp(path.data(), O_CLOEXEC);
    if (descriptor < 0) throw Error::system(errno, action);
    unlink(path.c_str());
    auto owner = std::make_shared<MappedFile>();
    owner->file = std::make_shared<File>(descriptor, place.name, File::Access::read_write);
    // With its blocks taken now, a full disk is an error here and not SIGBUS later.
    if (const int code = posix_fallocate(descriptor, 0, static_cast<off_t>(size)); code != 0) {
      throw Error(ErrorKind::out_of_memory, Error::system(code, action).what(), code);
    }
    void* mapped = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (mapped == MAP_FAILED) throw Error::system(errno, action);
    owner->pages = {static_cast<std::byte*>(mapped), size};
    return {Region{&place, owner->file.get(), 0, size, true, owner}, owner->pages.data()};
  }

 private:
  PerProcess<Folders> folders_;
};

}  // namespace

std::unique_ptr<PlaceKind> make_scratch_files() { return std::make_unique<ScratchFiles>(); }

}  // namespace memferry
