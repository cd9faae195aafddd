// devdax. The device starts with two copies of a directory, and buffers follow.
//
// The kernel's byte-range locks say what is in use, so no process keeps a list that a fork or a crash
// could spoil. Each lock belongs to an open file description, which a mapping keeps alive. Invariants:
//  - The directory is read or written, and a buffer's lock is taken, only under the lock on byte 0.
//  - Every mapped buffer has a shared lock on its pages. Pages with no record and no lock are free.
//  - Nothing is written past Directory::claimed, which moves only over zeros.
#include <fcntl.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>

#include "memferry/base/size.hpp"
#include "memory/pmem/directory.hpp"
#include "memory/pmem/media.hpp"
#include "memory/pmem/store.hpp"

namespace memferry::pmem {
namespace {

constexpr std::uint64_t kCopySize = 1 * MiB, kHeadSize = 2 * kCopySize;

// A buffer takes at least one page, so that it has something to lock.
Extent whole_pages(Extent extent) {
  return {extent.offset, round_up(std::max<std::uint64_t>(extent.size, 1), page_size())};
}

bool all_zero(std::span<const std::byte> bytes) {
  return bytes.empty() ||
         (bytes[0] == std::byte{} && std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0);
}

// Returns the lock that stands in the way, for F_OFD_GETLK.
std::optional<Extent> lock_range(const Descriptor& device, int command, short type, Extent range) {
  struct flock request {};
  request.l_type = type;
  request.l_start = static_cast<off_t>(range.offset);
  request.l_len = static_cast<off_t>(range.size);
  while (fcntl(device.get(), command, &request) != 0) {
    if (errno != EINTR) throw Error::system(errno, "cannot lock part of a DAX device");
  }
  if (command != F_OFD_GETLK || request.l_type == F_UNLCK) return std::nullopt;
  // A length of 0 reaches to the end.
  const off_t length = request.l_len != 0 ? request.l_len : INT64_MAX - request.l_start;
  return Extent{static_cast<std::uint64_t>(request.l_start), static_cast<std::uint64_t>(length)};
}

class Device final : public Store {
 public:
  explicit Device(const std::filesystem::path& at)
      : Store(at), geometry_(geometry_of(reopen().get(), place)) {
    if (geometry_.size <= kHeadSize) throw unusable("the device has no more than " + format_size(kHeadSize));
    place.capacity = geometry_.size - kHeadSize;
    granularity = geometry_.granularity;
    check();
  }

  void check() const override { const Session session(*this); }

  [[nodiscard]] Buffer allocate(std::uint64_t size) const override {
    Session session(*this);
    const Reserved reserved = reserve(session, size, likely_free_);
    likely_free_ = whole_pages(reserved.extent).end();
    return reserved.buffer;
  }

  [[nodiscard]] Buffer create(const std::string& name, std::uint64_t size,
                              const CreateOptions& options) const override {
    std::optional<Session> session(*this);
    if (session->has(name)) throw taken(name);
    const Reserved reserved = reserve(*session, size, kHeadSize);
    // Filling it may take long, and `init` may use this device.
    session.reset();
    std::ranges::fill(reserved.used_before, std::byte{});
    persist(reserved.used_before);
    initialise(reserved.buffer, options);

    session.emplace(*this);
    if (session->has(name)) throw taken(name);
    session->directory.records.push_back({name, options.note, reserved.extent});
    session->commit();
    return reserved.buffer;
  }

  [[nodiscard]] NamedBuffer open(const std::string& name) const override {
    Session session(*this);
    const Record& record = *session.find(name);
    return {map_and_lock(record.extent), record.note};
  }

  [[nodiscard]] std::map<std::string, std::uint64_t> list() const override {
    const Session session(*this);
    std::map<std::string, std::uint64_t> sizes;
    for (const Record& record : session.directory.records) sizes.emplace(record.name, record.extent.size);
    return sizes;
  }

  void remove(const std::string& name) const override {
    Session session(*this);
    session.directory.records.erase(session.find(name));
    session.commit();
  }

 private:
  // Unlocks by hand, since a child that is forked meanwhile shares the open file description.
  struct DirectoryLock {
    explicit DirectoryLock(Descriptor opened) : device(std::move(opened)) {
      lock_range(device, F_OFD_SETLKW, F_WRLCK, {0, 1});
    }
    ~DirectoryLock() {
      struct flock all {};
      all.l_type = F_UNLCK;
      fcntl(device.get(), F_OFD_SETLK, &all);
    }
    const Descriptor device;
  };

  // The directory, locked and read.
  class Session {
   public:
    explicit Session(const Device& device)
        : lock(device.reopen()),
          device_(device),
          head_(map_extent(lock.device.get(), device.place, device.geometry_, {0, kHeadSize})) {
      const std::array copies{read(0), read(1)};
      if (const auto& sound = copies[0] ? copies[0] : copies[1]) {
        directory = *sound;
        spare_ = copies[0] ? 1 : 0;
        // Its writer may have been killed before it flushed.
        persist(copy(1 - spare_).first(directory.encode().size()));
      } else if (is_blank()) {
        blank_ = true;
      } else if (Directory::is_marked(copy(0)) || Directory::is_marked(copy(1))) {
        throw device.unusable("both copies of its directory are damaged, or it has shrunk" +
                              device.how_to_erase());
      } else {
        throw device.foreign_data(0);
      }
    }

    [[nodiscard]] std::span<std::byte> copy(int number) const {
      return head_.span().subspan(number * kCopySize, kCopySize);
    }

    [[nodiscard]] bool has(const std::string& name) const {
      return std::ranges::count(directory.records, name, &Record::name) != 0;
    }

    [[nodiscard]] std::vector<Record>::iterator find(const std::string& name) {
      const auto record = std::ranges::find(directory.records, name, &Record::name);
      if (record == directory.records.end()) throw device_.missing(name);
      return record;
    }

    // The copy that was read is overwritten last, so a crash leaves it or the new one whole.
    void commit() {
      const std::vector<std::byte> bytes = directory.encode();
      if (bytes.size() > kCopySize) {
        throw Error(ErrorKind::out_of_memory,
                    "the directory of " + device_.place.name + " is full; remove some named buffers");
      }
      if (std::exchange(blank_, false)) write(0, empty().encode());
      write(spare_, bytes);
      write(1 - spare_, bytes);
    }

    const DirectoryLock lock;
    Directory directory = empty();

   private:
    static Directory empty() { return {.claimed = kHeadSize}; }

    [[nodiscard]] std::optional<Directory> read(int number) const {
      std::optional<Directory> found = Directory::decode(copy(number), device_.place.name);
      const auto misplaced = [](const Record& record) { return record.extent.offset < kHeadSize; };
      const bool fits = found && found->claimed >= kHeadSize && found->claimed <= device_.geometry_.size &&
                        std::ranges::none_of(found->records, misplaced);
      return fits ? found : std::nullopt;
    }

    void write(int number, std::span<const std::byte> bytes) const {
      std::ranges::copy(bytes, copy(number).begin());
      persist(copy(number).first(bytes.size()));
    }

    // Zeros, but for any part of the first write, which a crash may have torn.
    [[nodiscard]] bool is_blank() const {
      const std::vector<std::byte> first = empty().encode();
      const auto ours = [](std::byte found, std::byte meant) {
        return found == meant || found == std::byte{};
      };
      return std::ranges::equal(copy(0).first(first.size()), first, ours) &&
             all_zero(head_.span().subspan(first.size()));
    }

    const Device& device_;
    const Buffer head_;
    int spare_ = 1;
    bool blank_ = false;
  };

  struct Reserved {
    Extent extent;
    Buffer buffer;
    std::span<std::byte> used_before;  // The rest is zeros.
  };

  [[nodiscard]] Descriptor reopen() const {
    Descriptor device(::open(path.c_str(), O_RDWR | O_CLOEXEC));
    if (device.get() < 0) throw unusable(Error::system(errno, "cannot open it to read and write").what());
    return device;
  }

  [[nodiscard]] std::string how_to_erase() const {
    return "; to erase the device, run daxio --zero " + path.string();
  }

  [[nodiscard]] Error foreign_data(std::uint64_t from) const {
    return unusable("it holds data that is not memferry's" +
                    (from == 0 ? "" : ", past its first " + format_size(from)) + how_to_erase());
  }

  // Requires a Session.
  [[nodiscard]] Buffer map_and_lock(Extent extent) const {
    const Descriptor device = reopen();
    lock_range(device, F_OFD_SETLK, F_RDLCK, whole_pages(extent));
    return map_extent(device.get(), place, geometry_, extent,
                      [this, extent] { likely_free_ = extent.offset; });
  }

  [[nodiscard]] std::optional<std::uint64_t> first_gap(const Session& session, std::uint64_t size,
                                                       std::uint64_t from) const {
    std::vector<Extent> named;
    named.reserve(session.directory.records.size());
    for (const Record& record : session.directory.records) named.push_back(whole_pages(record.extent));
    std::ranges::sort(named, {}, &Extent::offset);
    auto next = named.begin();
    for (Extent gap = whole_pages({from, size}); gap.end() <= geometry_.size;) {
      while (next != named.end() && next->end() <= gap.offset) ++next;
      const bool meets_name = next != named.end() && next->offset < gap.end();
      const auto obstacle = meets_name ? *next : lock_range(session.lock.device, F_OFD_GETLK, F_WRLCK, gap);
      if (!obstacle) return gap.offset;
      gap.offset = round_up(obstacle->end(), page_size());
    }
    return std::nullopt;
  }

  [[nodiscard]] Reserved reserve(Session& session, std::uint64_t size, std::uint64_t try_from) const {
    std::optional<std::uint64_t> offset =
        first_gap(session, size, std::min(try_from, session.directory.claimed));
    if (!offset) offset = first_gap(session, size, kHeadSize);
    if (!offset) {
      throw Error(ErrorKind::out_of_memory, "cannot take " + format_size(size) + " of " + place.name +
                                                ": no free range is that long; drop or remove some buffers");
    }
    const Extent pages = whole_pages({*offset, size});
    const Buffer buffer = map_and_lock({*offset, size});
    const std::span bytes(buffer.data(), pages.size);
    std::uint64_t& claimed = session.directory.claimed;
    const std::uint64_t used = std::clamp(claimed, pages.offset, pages.end()) - pages.offset;
    if (!all_zero(bytes.subspan(used))) throw foreign_data(claimed);
    if (pages.end() > claimed) {
      claimed = pages.end();
      session.commit();
    }
    return {{*offset, size}, buffer, bytes.first(used)};
  }

  const Geometry geometry_;

  // Where this process last freed or took pages. It saves walking over every live buffer's lock.
  mutable std::atomic<std::uint64_t> likely_free_{kHeadSize};
};

}  // namespace

std::unique_ptr<Store> open_device(const std::filesystem::path& path) {
  return std::make_unique<Device>(path);
}

}  // namespace memferry::pmem
