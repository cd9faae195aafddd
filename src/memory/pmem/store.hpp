#pragma once

#include <unistd.h>

#include <filesystem>
#include <utility>

#include "memferry/base/error.hpp"
#include "memferry/memory/persistent.hpp"

namespace memferry::pmem {

/// A folder, a device or a card. The members are those of PersistentStore, which checks their arguments.
/// A Store must outlive its buffers.
class Store {
 public:
  virtual ~Store() = default;

  /// Throws ErrorKind::unavailable if what is mounted or stored there can no longer serve.
  virtual void check() const = 0;

  /// Bytes with no name, which are free again once they are unmapped or the process dies.
  [[nodiscard]] virtual Buffer allocate(std::uint64_t size) const = 0;

  [[nodiscard]] virtual Buffer create(const std::string& name, std::uint64_t size,
                                      const CreateOptions& options) const = 0;
  [[nodiscard]] virtual NamedBuffer open(const std::string& name) const = 0;
  [[nodiscard]] virtual std::map<std::string, std::uint64_t> list() const = 0;
  virtual void remove(const std::string& name) const = 0;

  const std::filesystem::path path;
  Place place;
  Granularity granularity = Granularity::page;

 protected:
  explicit Store(const std::filesystem::path& at)
      : path(at), place{.name = "pmem:" + at.string(), .kind = "pmem", .addressable = true} {}

  [[nodiscard]] Error missing(const std::string& name) const;
  [[nodiscard]] Error taken(const std::string& name) const;
  [[nodiscard]] Error unusable(const std::string& why) const;

  /// Calls `options.init`, and makes what it wrote durable.
  static void initialise(const Buffer& buffer, const CreateOptions& options);
};

/// Each throws ErrorKind::unavailable if `path` cannot serve, and changes nothing there.
[[nodiscard]] std::unique_ptr<Store> open_folder(const std::filesystem::path& path);
[[nodiscard]] std::unique_ptr<Store> open_device(const std::filesystem::path& path);

/// The store whose place has that name, or null. Stores are never destroyed, and a forked child has them too.
[[nodiscard]] const Store* known_store(const std::string& name);

/// The same after Store::check(), or else what `open` gives, which is known from then on.
[[nodiscard]] const Store& store_named(const std::string& name,
                                       const std::function<std::unique_ptr<Store>()>& open);

/// Throws unless a buffer can have that name.
[[nodiscard]] std::string checked_name(std::string_view name);

/// The places "pmem:/path". It leaves "pmem" and "pmem:3", which are nodes, to the Machine.
[[nodiscard]] std::unique_ptr<PlaceKind> make_place_kind();

/// Closes a descriptor, which may be negative.
class Descriptor {
 public:
  explicit Descriptor(int number) noexcept : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }
  [[nodiscard]] int get() const noexcept { return number_; }

 private:
  int number_;
};

}  // namespace memferry::pmem
