#pragma once

#include <atomic>
#include <list>
#include <mutex>
#include <optional>

#include "base/process.hpp"
#include "cache/references.hpp"
#include "cache/source.hpp"
#include "memferry/cache/cache.hpp"

namespace memferry::detail {

class Shard;

/// One copied range, from its first access until the cache and every entry have let go of it.
/// It is never freed while its Shard lives, only reused, because Guesses may still name it.
class alignas(64) Block : public BlockHead {
 public:
  enum class Phase : std::uint8_t {
    starting,  ///< It has room but no copy yet. Whoever moves it on from here must see that it ends.
    copying,
    ready,
    dropped,  ///< Its copy failed or is out of date.
  };

  /// What is set before the block becomes findable and does not change.
  struct Contents {
    std::shared_ptr<Shard> shard;
    Key key;
    const Place* source_place = nullptr;
    std::shared_ptr<const void> owner;  ///< Of the source, unless that is a file.
    std::optional<File::Version> version;

    std::uint64_t memory = 0;   ///< What to allocate.
    std::uint64_t charge = 0;   ///< What that counts against the capacity. See recharge().
    std::uint64_t lead = 0;     ///< Where the bytes asked for begin in that memory.
    std::uint64_t read_at = 0;  ///< Where those of `read` begin.
    Hints hints;
  };

  explicit Block(Count::Word* first_stripe) noexcept : BlockHead(first_stripe), references_(first_stripe) {}

  /// Begins a life with two references, the cache's and the caller's. `read` is what to copy.
  void open(Contents contents, Region read);

  // These require the shard's lock, and that no Pin ends while it is held.

  /// A new reference, or one that is already counted: the cache's or, after open(), the caller's.
  [[nodiscard]] Pin retain() noexcept {
    references_.trunk().fetch_add(1, std::memory_order_relaxed);
    return adopt();
  }
  [[nodiscard]] Pin adopt() noexcept { return {this, &references_.trunk()}; }

  [[nodiscard]] References& references() noexcept { return references_; }
  [[nodiscard]] std::uint64_t hits() const noexcept { return references_.hits(); }
  [[nodiscard]] bool in_use() const noexcept { return references_.in_use() || !ended(); }
  [[nodiscard]] bool hide_if_unused() noexcept { return ended() && references_.hide_if_unused(); }

  /// What packed bytes take is known only as they are written.
  void recharge(std::uint64_t charge) noexcept { life_->contents.charge = charge; }

  /// Tells the entries that the copy has ended, and returns whether they get it. Clears an `error` that
  /// only says that the block was dropped.
  bool publish(std::optional<Error>& error) noexcept;

  // The rest require a reference.

  [[nodiscard]] const Contents& contents() const noexcept { return life_->contents; }

  /// Allocates and starts the copy, unless another thread gets there first. Rethrows a policy's exception.
  void start();

  /// Makes entries give the source from now on, and asks a copy in flight to stop.
  void drop() noexcept;
  void drop_if_copying() noexcept;

  /// Whether the copy has ended by `deadline`.
  bool settle(Deadline deadline);

  [[nodiscard]] bool ready() const noexcept {
    return phase_.load(std::memory_order_acquire) == Phase::ready && !inherited();
  }
  [[nodiscard]] bool ended() const noexcept { return life_->ended.is_set() || inherited(); }

  /// Requires ready(). The bytes are null where the CPU cannot see them.
  [[nodiscard]] const std::byte* bytes() const noexcept { return bytes_; }
  [[nodiscard]] const Region& memory() const noexcept { return life_->buffer.region(); }

  /// Requires ended() and not ready().
  [[nodiscard]] Error why_dropped() const;

  /// Counts the block as late, once, if its copy has not ended.
  void note_wanted() noexcept;

  /// Where it stands in the order of eviction. Guarded by the shard's lock.
  struct Standing {
    bool listed = false, kept = false, charged = false;
    std::list<Block*>::iterator position;
    std::uint64_t seen_at = 0, seen_hits = 0;
  };
  [[nodiscard]] Standing& standing() noexcept { return standing_; }

 private:
  friend class Pin;

  struct Life {
    Life(Contents fixed, Region source) : contents(std::move(fixed)), read(std::move(source)) {}

    Contents contents;
    const Deadline opened = Clock::now();
    Region read;  // Until the copy ends. This and the next four belong to whoever left Phase::starting.
    Buffer buffer;
    Ticket faulting, ticket;
    std::optional<Error> error;
    std::atomic<bool> has_ticket{false}, late{false}, rescued{false};
    Event ended;
  };

  [[nodiscard]] bool inherited() const noexcept { return forks != fork_count(); }
  [[nodiscard]] bool leave_start(Phase next) noexcept;
  [[nodiscard]] bool packs() const noexcept;
  [[nodiscard]] Ticket begin_copy();
  void cancel_tickets() noexcept;
  void stop_copy(Phase before) noexcept;
  void end(std::optional<Error> error) noexcept;
  void close() noexcept;

  std::atomic<Phase> phase_{Phase::dropped};

  References references_;

  const std::byte* bytes_ = nullptr;
  std::unique_ptr<Life> life_;
  Standing standing_;
};

inline Block* Pin::operator->() const noexcept { return static_cast<Block*>(block_); }
inline Block& Pin::operator*() const noexcept { return *operator->(); }

/// The plain bytes of a packed copy, which the first to ask for them decodes.
class Unpacked {
 public:
  [[nodiscard]] const std::byte* bytes_of(const Region& copy, Mover& mover);

 private:
  std::mutex mutex_;
  Buffer plain_;  // Guarded by mutex_.
};

/// The source of an Entry that did not come to its block by address, has no block, or has a packed one.
struct Origin {
  std::shared_ptr<const void> owner;
  const std::byte* visible;
  std::shared_ptr<File> file;
  std::uint64_t end_in_file;
  const Place* place;
  std::optional<Error> why_no_block;
  std::shared_ptr<Unpacked> unpacked;  ///< For a packed block.
};

}  // namespace memferry::detail
