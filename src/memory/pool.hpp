#pragma once

#include <deque>
#include <mutex>
#include <span>

#include "base/brief_mutex.hpp"
#include "memferry/base/size.hpp"
#include "memferry/topology/place.hpp"
#include "memory/huge_page_cutter.hpp"

namespace memferry {

/// Keeps freed pages for reuse, since fresh ones cost a fault and a clearing each. Invariants:
///  - A miss frees as many idle bytes as it maps, so the pool never raises the peak of memory.
///  - Idle bytes never exceed the larger of kIdleFloor and the bytes in use.
class PagePool {
 public:
  static constexpr std::uint64_t kIdleFloor = 64 * MiB;

  struct Block {
    const Place* place;
    std::span<std::byte> pages;
    bool faulted = false;  ///< Whether all its pages are known to have been taken.
  };

  /// The process's pool.
  [[nodiscard]] static PagePool& shared();

  [[nodiscard]] Block take(const Place& place, std::size_t size);

  /// Pages that may lie elsewhere than at the block's place are not `reusable`, and are freed.
  void give_back(const Block& block, bool reusable) noexcept;

  /// Frees what is idle at `place`, to make room there.
  void free_idle(const Place& place) noexcept;

 private:
  void shrink_to(std::uint64_t idle_bytes) noexcept;
  void free(const Block& idle) noexcept;

  BriefMutex mutex_;        // Guards the rest.
  std::deque<Block> idle_;  // Oldest first.
  HugePageCutter cutter_;
  std::uint64_t idle_bytes_ = 0;
  std::uint64_t used_bytes_ = 0;
};

}  // namespace memferry
