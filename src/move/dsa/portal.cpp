#include "move/dsa/portal.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <vector>

#include "base/fork_gate.hpp"
#include "memferry/base/error.hpp"
#include "move/dsa/instructions.hpp"

namespace memferry::dsa {
namespace {

constexpr std::size_t kPortalBytes = 4096;

// Each try is a round trip to the device. After these few, it is cheaper to sleep.
constexpr int kEnqcmdTries = 8;

class SystemWriter final : public PortalWriter {
 public:
  [[nodiscard]] bool has_enqcmd() const noexcept override { return cpu_has(Feature::enqcmd); }
  [[nodiscard]] bool has_movdir64b() const noexcept override { return cpu_has(Feature::movdir64b); }
  bool enqcmd(void* portal, const void* descriptor) noexcept override {
    return run_enqcmd(portal, descriptor);
  }
  void movdir64b(void* portal, const void* descriptor) noexcept override {
    run_movdir64b(portal, descriptor);
  }
  ssize_t write(int file, const void* descriptors, std::size_t bytes) noexcept override {
    return ::write(file, descriptors, bytes);
  }
  void close(int file) noexcept override { ::close(file); }
};

// A child closes these at once. Only a file's last close drains the device and frees a dedicated queue,
// so a child that kept them would take both from its parent.
struct OpenFiles {
  std::mutex mutex;
  std::vector<int> files;
};
OpenFiles& open_files = *new OpenFiles;

void close_in_child() {
  for (const int file : open_files.files) close(file);
  open_files.files.clear();
  open_files.mutex.unlock();
}

[[maybe_unused]] const int kCloseInChild =
    lock_across_fork([] { open_files.mutex.lock(); }, [] { open_files.mutex.unlock(); }, close_in_child);

Error cannot_open(int code, const std::filesystem::path& folder) {
  std::string reason = Error::system(code, "cannot open its file in " + folder.string()).what();
  if (code == EACCES) reason += "; let this user read and write it, with chown or a udev rule";
  if (code == ENOENT || code == EPERM) reason += "; pass it into the container with --device";
  if (code == EBUSY) reason += "; a dedicated queue serves one process, so add another or make it shared";
  if (code == ENODEV || code == EINVAL || code == EOPNOTSUPP) reason += "; boot with intel_iommu=on,sm_on";
  return {ErrorKind::unavailable, reason, code};
}

int open_queue(const std::filesystem::path& path) {
  const std::lock_guard lock(open_files.mutex);
  open_files.files.reserve(open_files.files.size() + 1);
  const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (const int code = errno; file < 0) throw cannot_open(code, path.parent_path());
  open_files.files.push_back(file);
  return file;
}

}  // namespace

PortalWriter& PortalWriter::system() noexcept {
  // Never destroyed, since copies may be in flight at exit.
  static PortalWriter& writer = *new SystemWriter;  // NOLINT(bugprone-unhandled-exception-at-new)
  return writer;
}

Portal::Portal(const std::filesystem::path& path, bool dedicated, PortalWriter& writer)
    : writer_(writer), dedicated_(dedicated), file_(open_queue(path)) {
  // Without CAP_SYS_RAWIO the driver refuses this with EPERM (INTEL-SA-01084), and offers write() instead.
  void* page = mmap(nullptr, kPortalBytes, PROT_WRITE, MAP_SHARED | MAP_POPULATE, file_, 0);
  if (page == MAP_FAILED) return;
  if (dedicated ? writer.has_movdir64b() : writer.has_enqcmd()) {
    page_ = static_cast<Descriptor*>(page);
  } else {
    munmap(page, kPortalBytes);
  }
}

Portal::~Portal() {
  // A mapping would keep the file open.
  if (page_ != nullptr) munmap(page_, kPortalBytes);
  const std::lock_guard lock(open_files.mutex);
  std::erase(open_files.files, file_);
  writer_.close(file_);
}

std::string_view Portal::method() const noexcept {
  if (page_ == nullptr) return "write()";
  return dedicated_ ? "MOVDIR64B" : "ENQCMD";
}

Portal::Receipt Portal::submit(std::span<const Descriptor> descriptors) noexcept {
  return page_ == nullptr ? write(descriptors) : store(descriptors);
}

Portal::Receipt Portal::store(std::span<const Descriptor> descriptors) noexcept {
  for (std::size_t taken = 0; taken < descriptors.size(); ++taken) {
    // Stores to one address wait for each other, and any line of the page will do.
    void* line = page_ + stores_++ % (kPortalBytes / sizeof(Descriptor));
    if (dedicated_) {
      writer_.movdir64b(line, &descriptors[taken]);
      continue;
    }
    for (int tries = 1; !writer_.enqcmd(line, &descriptors[taken]); ++tries) {
      if (tries == kEnqcmdTries) return {taken, EAGAIN};
      relax();
    }
  }
  return {descriptors.size()};
}

// A short count hides the error that cut it short, which the next call then gives.
Portal::Receipt Portal::write(std::span<const Descriptor> descriptors) noexcept {
  for (std::size_t taken = 0; taken < descriptors.size();) {
    const auto rest = descriptors.subspan(taken);
    const ssize_t bytes = writer_.write(file_, rest.data(), rest.size_bytes());
    if (bytes <= 0) return {taken, bytes == 0 || errno == EINTR ? EAGAIN : errno};
    taken += static_cast<std::size_t>(bytes) / sizeof(Descriptor);
  }
  return {descriptors.size()};
}

}  // namespace memferry::dsa
