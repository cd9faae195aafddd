/// A value that is read often and changed seldom, with a copy on each node.
///
///     Replicated<Index> index(build_index());
///     const auto local = index.read();                   // in each task
///     index.update([](Index& next) { next.add(key); });
#pragma once

#include <concepts>
#include <memory>
#include <mutex>

#include "memferry/tasks/detail/homes.hpp"
#include "memferry/tasks/mutex.hpp"

namespace memferry {

struct ReplicatedOptions {
  /// The nodes that get a copy. Empty: each that is "local" to some CPU of this process.
  std::vector<std::string> places;
  WhenFull when_full = WhenFull::fail;
};

namespace detail {

/// A Replicated without its type.
class Replicas {
 public:
  using Copy = std::shared_ptr<const void>;

  explicit Replicas(const ReplicatedOptions& options);
  ~Replicas();

  [[nodiscard]] Copy nearest() const;

  /// Calls `make` for each node, on its CPUs if there are several, and then shows all the copies at once.
  void publish(const std::function<Copy(const Home&)>& make);

  [[nodiscard]] std::vector<const Place*> places() const;

 private:
  struct Slot;
  std::vector<Home> homes_;
  std::vector<Slot> by_cpu_;
};

}  // namespace detail

/// Any thread or task may call any member.
///
/// Each copy lies at its node. So does what it allocates, if T takes a std::pmr allocator or
/// PlaceGuard::available(); otherwise only pages that are new when the copy is made there do.
template <std::copy_constructible T>
class Replicated {
 public:
  /// Throws ErrorKind::unavailable for a missing place, and std::bad_alloc if a node is full.
  explicit Replicated(const T& value, const ReplicatedOptions& options = {}) : replicas_(options) {
    copy_everywhere(value);
  }

  /// The copy nearest to the caller's CPU. It never changes, and lives as long as the pointer does, whatever
  /// happens to this object. The call touches only memory that is this CPU's own.
  [[nodiscard]] std::shared_ptr<const T> read() const {
    return std::static_pointer_cast<const T>(replicas_.nearest());
  }

  /// Calls `change` on a copy of the value, which then becomes the value on all nodes at one moment.
  /// Updates take turns, and wait for no reader's pointer. If anything throws, the value stays as it was.
  /// `change` must not update or assign this object.
  template <std::invocable<T&> Change>
  void update(Change&& change) {
    const std::lock_guard lock(updating_);
    T next(*read());
    std::invoke(change, next);
    copy_everywhere(next);
  }

  /// As update(), to `value`.
  void assign(const T& value) {
    const std::lock_guard lock(updating_);
    copy_everywhere(value);
  }

  /// Where the copies lie.
  [[nodiscard]] std::vector<const Place*> places() const { return replicas_.places(); }

 private:
  void copy_everywhere(const T& value) {
    replicas_.publish([&](const detail::Home& home) {
      return home.within([&] { return std::allocate_shared<T>(home.allocator(), value); });
    });
  }

  detail::Replicas replicas_;
  Mutex updating_;
};

}  // namespace memferry
