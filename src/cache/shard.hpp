#pragma once

#include <deque>
#include <map>
#include <mutex>

#include "base/brief_mutex.hpp"
#include "cache/eviction.hpp"
#include "cache/lookaside.hpp"
#include "cache/pacer.hpp"
#include "cache/passed_over.hpp"
#include "cache/range_index.hpp"
#include "memferry/move/packed.hpp"

namespace memferry::detail {

/// What a cache's shards share.
struct Commons {
  Commons(CacheOptions settings, std::uint64_t bytes) : options(std::move(settings)), capacity(bytes) {}

  const CacheOptions options;
  const std::uint64_t capacity;
  std::atomic<std::uint64_t> taken{0};
};

/// The part of a Cache at one place, with a lock of its own. Any thread may call any member. Invariants:
///  - A listed block is in index_ and eviction_, and has a reference from them.
///  - A block whose copy may be reading its source is listed, so invalidate() finds it.
///  - A ready block that an entry holds is listed, for the same reason, until the cache closes.
///  - Each block's charge is in held_ and Commons::taken until its memory is about to be freed.
///  - No Pin ends under the lock, since a block's end takes it.
class Shard : public std::enable_shared_from_this<Shard> {
 public:
  Shard(const Place& place, std::shared_ptr<Commons> commons) : place_(place), commons_(std::move(commons)) {}

  [[nodiscard]] const Place& place() const noexcept { return place_; }
  [[nodiscard]] const std::shared_ptr<Commons>& commons() const noexcept { return commons_; }
  [[nodiscard]] const CacheOptions& options() const noexcept { return commons_->options; }
  [[nodiscard]] Mover& mover() const {
    return options().mover != nullptr ? *options().mover : Mover::shared();
  }

  /// Whether its blocks are charged what they turn out to take when compressed.
  [[nodiscard]] bool packs() const noexcept { return is_packed(place_) && !options().allocator; }

  [[nodiscard]] std::uint64_t held() const noexcept { return held_.load(std::memory_order_relaxed); }

  [[nodiscard]] const Guesses& guesses() const noexcept { return lookaside_; }

  /// The block that holds `key`. It counts a hit.
  [[nodiscard]] Pin find(const Key& key);

  /// Whether a block holds `key`, counting nothing.
  [[nodiscard]] bool has(const Key& key);

  /// Drops a block that was found and proved out of date, and every other of that version of its file.
  void discard(Block& block);

  struct Decision {
    std::optional<unsigned> threads;  ///< Nothing: stand back.
    bool by_trial = false;
  };

  /// How to copy `key` from `from`, for an access that found no block.
  [[nodiscard]] Decision decide(const Place& from, const Key& key);
  [[nodiscard]] std::string explain(const Place& from);

  enum class Admission { added, already_there, no_room };

  /// Makes room, and lists a new block for the caller to start.
  [[nodiscard]] Admission add(const Block::Contents& contents, const Region& read, Pin& added);

  /// Evicts about `bytes`, for another shard's sake.
  void shed(std::uint64_t bytes);

  /// Drops the blocks that overlap any of `keys`, or all if that is empty, and waits for their copies.
  void invalidate(const std::vector<Key>& keys);
  void flush();
  void close();

  void add_to(CacheStats& stats);
  void count_no_room() noexcept { no_room_.fetch_add(1, std::memory_order_relaxed); }
  void count_late() noexcept { late_.fetch_add(1, std::memory_order_relaxed); }

  // For Block. grow() evicts until the block may take `charge`, or throws ErrorKind::out_of_memory.
  void grow(Block& block, std::uint64_t charge);
  void shrink(Block& block, std::uint64_t charge) noexcept;
  void end_copy(Block& block, std::optional<Error> error) noexcept;
  void reuse(Block& block, std::uint64_t charge) noexcept;

 private:
  struct Pace {
    Advice advice;
    std::optional<Pacer> pacer;
  };

  template <class Choose, class Stop>
  void withdraw(Choose choose, Stop stop);

  // These require mutex_.
  [[nodiscard]] Pace& pace_from(const Place& from);
  [[nodiscard]] std::uint64_t room() const noexcept;
  [[nodiscard]] bool take(std::uint64_t bytes) noexcept;
  [[nodiscard]] bool take_evicting(std::uint64_t bytes, std::vector<Pin>& victims);
  void give_back(std::uint64_t bytes) noexcept;
  bool evict_one(std::vector<Pin>& victims);
  [[nodiscard]] Pin unlist(Block& block) noexcept;
  void guess_next_time(const Key& key, Block& block);

  Lookaside lookaside_;
  const Place& place_;
  const std::shared_ptr<Commons> commons_;
  std::atomic<std::uint64_t> held_{0}, false_hits_{0}, no_room_{0}, late_{0};

  BriefMutex mutex_;  // Guards the rest.
  RangeIndex<Block*> index_;
  Eviction eviction_;
  std::deque<References::Table> reference_tables_;
  std::deque<Block> blocks_;
  std::vector<Block*> unused_;
  std::map<const Place*, Pace> paces_;
  PassedOver passed_over_;
  CacheStats stats_;  // Its hits are those of blocks that are gone.
};

}  // namespace memferry::detail
