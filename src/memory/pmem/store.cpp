#include "memory/pmem/store.hpp"

#include <mntent.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <array>
#include <cerrno>
#include <set>

#include "memferry/topology/machine.hpp"
#include "memory/address_book.hpp"
#include "memory/pages.hpp"
#include "memory/pmem/directory.hpp"

namespace memferry {
namespace pmem {
namespace {

namespace fs = std::filesystem;

// `device` is its folder in sysfs. DAX devices on other buses are volatile, as for HBM or CXL's DRAM.
bool is_persistent_dax(const fs::path& device) {
  std::error_code failure;
  return fs::canonical(device / "subsystem", failure).filename() == "dax" &&
         fs::canonical(device, failure).string().find("/ndbus") != std::string::npos;
}

Error no_store(std::string_view path, const std::string& why) {
  std::string known;
  for (const std::string& name : persistent_places()) known += (known.empty() ? "" : ", ") + name;
  return {ErrorKind::unavailable, "no place pmem:" + std::string(path) + ", since " + why +
                                      "; this machine has " +
                                      (known.empty() ? "no DAX mount and no persistent DAX device" : known)};
}

std::unique_ptr<Store> open_store(const fs::path& path) {
  struct stat status {};
  if (stat(path.c_str(), &status) != 0) throw no_store(path.native(), "that path cannot be found");
  if (S_ISDIR(status.st_mode)) return open_folder(path);
  const std::string number =
      std::to_string(major(status.st_rdev)) + ":" + std::to_string(minor(status.st_rdev));
  if (S_ISCHR(status.st_mode) && is_persistent_dax("/sys/dev/char/" + number)) return open_device(path);
  throw no_store(path.native(), "that is neither a folder nor a DAX device of persistent memory");
}

// A list that only grows needs no lock, so a forked child has the same places as its parent.
struct Known {
  std::unique_ptr<Store> store;
  Known* next;
};

std::atomic<Known*> newest_known{nullptr};

const Store* store_among(const Known* from, const std::string& name) {
  while (from != nullptr && from->store->place.name != name) from = from->next;
  return from != nullptr ? from->store.get() : nullptr;
}

const Store& find_store(std::string_view argument) {
  if (argument.find('\0') != argument.npos) throw Error::invalid("a place's name cannot hold a zero byte");
  std::error_code failure;
  const fs::path path = fs::canonical(argument, failure);
  if (failure) throw no_store(argument, "that path cannot be found");
  return store_named("pmem:" + path.string(), [&] { return open_store(path); });
}

class PersistentKind final : public PlaceKind {
 public:
  const Place& find(std::string_view argument) override {
    if (argument.find_first_not_of("0123456789") != argument.npos) return find_store(argument).place;
    try {
      return Machine::current().find(argument.empty() ? "pmem" : "pmem:" + std::string(argument));
    } catch (const Error& error) {
      std::string message = error.what();
      for (const std::string& name : persistent_places()) message += "; there is also " + name;
      throw Error(error.kind(), message);
    }
  }

  Buffer allocate(const Place& place, std::uint64_t size, BufferOptions options) override {
    const Store* store = known_store(place.name);
    if (store == nullptr) throw Error::invalid(place.name + " did not come from find_place");
    Buffer buffer = store->allocate(size);
    // The room is taken already, so a failure here costs only speed.
    if (options.prefault) (void)populate_for_writing(buffer.span());
    return buffer;
  }
};

const Store& store_at(std::string_view name) {
  if (name.starts_with('/') || name.starts_with('.')) {
    throw Error(ErrorKind::unavailable, "a path is not a place's name; write pmem:" + std::string(name));
  }
  const Place& place = find_place(name);
  if (const Store* store = known_store(place.name)) return *store;
  throw Error(
      ErrorKind::unavailable,
      place.name + " keeps nothing across a restart; name a folder or a device, as in pmem:/mnt/pmem");
}

NamedBuffer listed(NamedBuffer buffer) {
  if (buffer.size() != 0 && buffer.data() != nullptr)
    AddressBook::shared().add(buffer.data(), buffer.region());
  return buffer;
}

}  // namespace

const Store* known_store(const std::string& name) { return store_among(newest_known.load(), name); }

const Store& store_named(const std::string& name, const std::function<std::unique_ptr<Store>()>& open) {
  if (const Store* known = known_store(name)) {
    known->check();
    return *known;
  }
  auto fresh = std::make_unique<Known>(Known{open(), newest_known.load()});
  do {
    if (const Store* known = store_among(fresh->next, name)) return *known;
  } while (!newest_known.compare_exchange_weak(fresh->next, fresh.get()));
  return *fresh.release()->store;
}

std::string checked_name(std::string_view name) {
  if (name.empty() || name.size() > kLongestName || name.find_first_of({"/\0", 2}) != name.npos) {
    throw Error::invalid("a buffer's name must have 1 to " + std::to_string(kLongestName) +
                         " bytes, with no '/' and no zero byte");
  }
  return std::string(name);
}

Error Store::missing(const std::string& name) const {
  return {ErrorKind::io, place.name + " has no buffer named '" + name + "'; create it first", ENOENT};
}

Error Store::taken(const std::string& name) const {
  return {ErrorKind::io, place.name + " already has '" + name + "'; open it, or remove it first", EEXIST};
}

Error Store::unusable(const std::string& why) const {
  return {ErrorKind::unavailable, "cannot use " + place.name + ": " + why};
}

void Store::initialise(const Buffer& buffer, const CreateOptions& options) {
  if (!options.init) return;
  options.init(buffer);
  persist(buffer.span());
}

std::unique_ptr<PlaceKind> make_place_kind() { return std::make_unique<PersistentKind>(); }

}  // namespace pmem

std::vector<std::string> persistent_places() {
  std::set<std::string> names;
  if (FILE* mounts = setmntent("/proc/self/mounts", "re")) {
    std::array<char, 8192> text{};
    for (mntent mount{}; getmntent_r(mounts, &mount, text.data(), text.size()) != nullptr;) {
      const std::string options = "," + std::string(mount.mnt_opts) + ",";
      if (options.find(",dax,") != options.npos || options.find(",dax=always,") != options.npos) {
        names.insert("pmem:" + std::string(mount.mnt_dir));
      }
    }
    endmntent(mounts);
  }
  std::error_code failure;
  for (const auto& device : std::filesystem::directory_iterator("/sys/bus/dax/devices", failure)) {
    // One that the kernel uses as a node has no file.
    const auto file = "/dev" / device.path().filename();
    if (pmem::is_persistent_dax(device) && exists(file, failure)) names.insert("pmem:" + file.string());
  }
  return {names.begin(), names.end()};
}

PersistentStore::PersistentStore(std::string_view place) : store_(&pmem::store_at(place)) {}

const Place& PersistentStore::place() const noexcept { return store_->place; }

Granularity PersistentStore::granularity() const noexcept { return store_->granularity; }

NamedBuffer PersistentStore::create(std::string_view name, std::uint64_t size,
                                    const CreateOptions& options) const {
  if (options.note.size() > pmem::kLongestNote) {
    throw Error::invalid("a buffer's note can have " + std::to_string(pmem::kLongestNote) + " bytes, not " +
                         std::to_string(options.note.size()));
  }
  if (size > place().capacity) {
    throw Error(ErrorKind::out_of_memory, "cannot take " + format_size(size) + " of " + place().name +
                                              ", which holds " + format_size(place().capacity));
  }
  return pmem::listed({store_->create(pmem::checked_name(name), size, options), options.note});
}

NamedBuffer PersistentStore::open(std::string_view name) const {
  return pmem::listed(store_->open(pmem::checked_name(name)));
}

std::map<std::string, std::uint64_t> PersistentStore::list() const { return store_->list(); }

void PersistentStore::remove(std::string_view name) const { store_->remove(pmem::checked_name(name)); }

}  // namespace memferry
