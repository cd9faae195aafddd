#include "move/file/plan.hpp"

#include <algorithm>

#include "memferry/base/size.hpp"

namespace memferry::file_engine {
namespace {

constexpr std::uint64_t kLargestCall = 4 * MiB;
constexpr std::uint64_t kLargestBounce = 512 * KiB;

// A call costs about as much as reading this many bytes that nobody wants.
constexpr std::uint64_t kLargestGap = 8 * KiB;

// Shorter reads are cheaper merged with their neighbours and copied out.
constexpr std::uint64_t kOwnCallFrom = 32 * KiB;

// Below this, copying a misaligned range is cheaper than two more calls for its edges.
constexpr std::uint64_t kEdgeCallsFrom = 64 * KiB;

// Shorter writes are cheaper through the page cache.
constexpr std::uint64_t kDirectWriteFrom = 512 * KiB;

struct Range {
  File* file;
  Part part;
};

// The page cache's largest unit: a huge page, of at most 2048 small ones.
std::uint64_t largest_folio() { return page_size() * std::min<std::uint64_t>(page_size() / 8, 2048); }

// The part of a write that may pass the page cache. A store beside it could dirty a folio that reaches into
// it, whose stale bytes would then replace the new ones. So its outer pages go through the page cache first,
// where they fence off any later folio.
Extent within_fences(Extent written) {
  const auto fence = [](std::uint64_t edge) { return edge % largest_folio() == 0 ? 0 : 1; };
  const std::uint64_t begin = round_up(written.offset + fence(written.offset), page_size());
  return {begin, std::max(begin, round_down(written.end() - fence(written.end()), page_size())) - begin};
}

Part within(const Part& part, std::uint64_t begin, std::uint64_t end) {
  return {part.memory + (begin - part.extent.offset), {begin, end - begin}};
}

class Planner {
 public:
  Planner(bool writes, bool resident) : writes_(writes), resident_(resident) {}

  /// `run` is the range with its neighbours.
  void add(const Range& range, Extent run) {
    file_ = range.file;
    direct_ = !resident_ && file_->direct();
    // Direct and buffered writes must not share a page, so writes align to pages.
    alignment_ = !direct_ ? 1 : writes_ ? page_size() : file_->direct()->offset_alignment;
    const Part& part = range.part;
    const Extent allowed = writes_ ? within_fences(run) : run;
    const std::uint64_t begin =
        std::min(round_up(std::max(part.extent.offset, allowed.offset), alignment_), part.extent.end());
    const std::uint64_t end = round_down(std::min(part.extent.end(), allowed.end()), alignment_);
    const Part middle = within(part, begin, std::max(begin, end));
    const Part head = within(part, part.extent.offset, begin);
    const Part tail = within(part, middle.extent.end(), part.extent.end());
    const bool memory_aligned =
        !direct_ || reinterpret_cast<std::uintptr_t>(middle.memory) % file_->direct()->memory_alignment == 0;
    if (writes_) {
      if (!direct_ || middle.extent.size < kDirectWriteFrom) return add_in_place(part, false);
      add_in_place(head, false);
      memory_aligned ? add_in_place(middle, true) : add_bounced(middle);
      add_in_place(tail, false);
    } else {
      const bool has_edges = middle.extent != part.extent;
      if (!memory_aligned || middle.extent.size < (has_edges ? kEdgeCallsFrom : kOwnCallFrom)) {
        return add_bounced(part);
      }
      add_bounced(head);
      add_in_place(middle, direct_);
      add_bounced(tail);
    }
  }

  std::vector<Call> finish() && {
    // The two kinds of write take turns (see CallQueue), so each kind goes together.
    if (writes_) std::ranges::stable_sort(calls_, {}, &Call::direct);
    return std::move(calls_);
  }

 private:
  Call* last_call(bool bounces, bool direct) {
    if (calls_.empty()) return nullptr;
    Call& last = calls_.back();
    return last.file == file_ && last.bounces == bounces && last.direct == direct ? &last : nullptr;
  }

  void add_in_place(const Part& part, bool direct) {
    if (part.extent.size == 0) return;
    Call* last = last_call(false, direct);
    if (last != nullptr && last->extent.end() == part.extent.offset &&
        last->parts[0].memory + last->extent.size == part.memory &&
        last->extent.size + part.extent.size <= kLargestCall) {
      last->extent.size += part.extent.size;
      last->parts[0].extent = last->extent;
    } else {
      calls_.push_back({file_, writes_, direct, part.extent, false, {part}});
    }
  }

  void add_bounced(const Part& whole) {
    for (std::uint64_t at = whole.extent.offset, stop = 0; at < whole.extent.end(); at = stop) {
      const std::uint64_t begin = round_down(at, alignment_);
      stop = std::min(whole.extent.end(), begin + kLargestBounce);
      const std::uint64_t end = round_up(stop, alignment_);
      Call* last = writes_ ? nullptr : last_call(true, direct_);
      if (last != nullptr && begin >= last->extent.offset && begin <= last->extent.end() + kLargestGap &&
          end - last->extent.offset <= kLargestBounce) {
        last->extent.size = std::max(last->extent.end(), end) - last->extent.offset;
        last->parts.push_back(within(whole, at, stop));
      } else {
        calls_.push_back({file_, writes_, direct_, {begin, end - begin}, true, {within(whole, at, stop)}});
      }
    }
  }

  const bool writes_, resident_;
  std::vector<Call> calls_;

  // Of the range being added.
  File* file_ = nullptr;
  bool direct_ = false;
  std::uint64_t alignment_ = 1;
};

bool seem_resident(const std::vector<Range>& ranges) {
  for (std::size_t i = 0; i < ranges.size(); i += ranges.size() / 8 + 1) {
    if (!ranges[i].file->resident(ranges[i].part.extent)) return false;
  }
  return true;
}

}  // namespace

std::vector<Call> plan(const std::vector<Transfer>& transfers) {
  const bool writes = transfers.front().src.place->addressable;
  std::vector<Range> ranges;
  ranges.reserve(transfers.size());
  for (const Transfer& transfer : transfers) {
    const Region& stored = writes ? transfer.dst : transfer.src;
    const Region& memory = writes ? transfer.src : transfer.dst;
    ranges.push_back({static_cast<File*>(stored.handle), {memory.address(), {stored.offset, stored.size}}});
  }
  std::ranges::sort(ranges, {},
                    [](const Range& range) { return std::pair(range.file, range.part.extent.offset); });
  Planner planner(writes, seem_resident(ranges));
  for (auto next = ranges.begin(), first = next; first != ranges.end();) {
    Extent run{first->part.extent.offset, 0};
    for (; next != ranges.end() && next->file == first->file && next->part.extent.offset == run.end(); ++next)
      run.size += next->part.extent.size;
    for (; first != next; ++first) planner.add(*first, run);
  }
  return std::move(planner).finish();
}

}  // namespace memferry::file_engine
