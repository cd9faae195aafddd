#pragma once

#include <deque>
#include <functional>
#include <mutex>
#include <vector>

#include "move/device/backend.hpp"

namespace memferry::device {

/// The pinned memory that one direction of a device's link is staged through. It lends *stages* of any size
/// up to kChunk, cut from chunks that it pins only when those it has are full. So it pins about what was ever
/// in flight at once, and never more than its limit. Any thread may call any member.
class StageRing {
 public:
  static constexpr std::uint64_t kChunk = 2 * MiB;

  struct Stage {
    Region bytes;  ///< Page-aligned. It may be smaller than was wished for.
    std::size_t chunk = 0;
    std::uint64_t units = 0;  ///< A bit for each part of the chunk that it takes.
  };

  /// Work that goes through stages. The ring calls all but dismiss() under its lock.
  class Client {
   public:
    virtual ~Client() = default;

    /// The size of its next stage, or 0 if it wants no more.
    [[nodiscard]] virtual std::uint64_t wish() = 0;

    /// It waits for a stage rather than make the ring larger than this.
    [[nodiscard]] virtual std::uint64_t budget() const noexcept = 0;

    /// Assigns its next bytes to `stage`, and returns what starts them on their way. That must lead to
    /// give_back().
    [[nodiscard]] virtual std::function<void()> claim(const Stage& stage) = 0;

    /// It gets no more stages: since it wished for none, or with an error since none could be pinned.
    virtual void dismiss(const Result& error) = 0;
  };

  StageRing(std::function<Region(std::uint64_t)> pin, std::uint64_t limit);

  /// Clients are served in order, but an `urgent` one goes first.
  void enrol(std::shared_ptr<Client> client, bool urgent);

  /// Follow it with serve().
  void give_back(const Stage& stage) noexcept;

  /// Hands out stages while there are clients and room.
  void serve() noexcept;

  [[nodiscard]] bool idle() const;

  /// Unpins the chunks, unless one is in use.
  void trim();

 private:
  struct Chunk {
    Region bytes;
    std::uint64_t taken = 0;
  };

  // These require mutex_.
  [[nodiscard]] std::optional<Stage> cut(std::uint64_t wish);
  [[nodiscard]] bool may_grow_for(const Client& client) const noexcept;
  [[nodiscard]] Result grow(std::unique_lock<std::mutex>& lock);

  const std::function<Region(std::uint64_t)> pin_;
  const std::uint64_t limit_;
  mutable std::mutex mutex_;  // Guards the rest.
  std::vector<Chunk> chunks_;
  std::deque<std::shared_ptr<Client>> clients_;
  std::size_t lent_ = 0;
  bool growing_ = false;
  bool refused_ = false;  // Whether pinning has failed since the ring was last idle.
};

}  // namespace memferry::device
