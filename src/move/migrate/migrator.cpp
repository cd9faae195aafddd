#include "move/migrate/migrator.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "base/process.hpp"
#include "memferry/topology/machine.hpp"
#include "memory/address_book.hpp"
#include "memory/pages.hpp"
#include "move/cpu/affinity.hpp"

namespace memferry::detail {
namespace {

using Cause = MigrationReport::Cause;

// Each move_pages and mremap interrupts the other CPUs, so pieces are large. They also bound how long
// cancelling takes, and how much memory a thread's copy needs.
constexpr std::uint64_t kLargestPiece = 16 * MiB, kPiecesPerThread = 4;

// A piece that stays among replaced ones splits their area, and a process may have only 65,530.
constexpr std::size_t kMostNotReplaced = 4096;

// Each splits an area at both ends, and a Replacement is an area itself.
constexpr std::size_t kAreasToBind = 2, kAreasToReplace = 3;

Cause cause_of(Fate fate) {
  if (fate == Fate::no_room) return Cause::no_room;
  if (fate == Fate::busy) return Cause::busy;
  if (fate == Fate::shared) return Cause::shared;
  return fate == Fate::cancelled ? Cause::cancelled : Cause::refused;
}

// In the order of Cause.
constexpr std::array<const char*, 5> kCauseTexts{
    "found it full (free memory there, or move less)",
    "stayed pinned by a device or a system call (try again once that has ended)",
    "lie in pages that another process maps too (try again once it has let go, or copy them)",
    "lie in pages that the kernel does not move (make them readable, or copy them)",
    "were left when it was cancelled"};

}  // namespace

std::uint64_t piece_size_for(std::uint64_t total, unsigned threads) noexcept {
  return std::clamp(round_down(total / threads / kPiecesPerThread, kHugePage), kHugePage, kLargestPiece);
}

Migrator::Migrator(std::vector<Range> ranges, const Place& place, const MigrateOptions& options)
    : ranges_(std::move(ranges)),
      place_(place),
      exclusive_(options.exclusive && only_node() == nullptr),
      threads_(std::min(options.threads == 0 ? kMostThreads : options.threads, Machine::current().threads())),
      stretches_(survey(ranges_, Detail::brief)),
      relocation_(place) {
  for (const Range range : ranges_) total_ += range.size();
  piece_size_ = piece_size_for(total_, threads_);
}

std::optional<Error> Migrator::run(const std::stop_token& stop, MigrationReport& report) {
  std::vector<std::shared_ptr<Whereabouts>> buffers;
  std::vector<std::thread> helpers;
  attempt([&] {
    if (stop.stop_requested()) return;
    for (const Range range : ranges_)
      std::ranges::move(AddressBook::shared().note_departure(pages_around(range), place_),
                        std::back_inserter(buffers));
    // The threads that this one starts run where it does.
    run_near(place_.cpus.size() >= threads_ ? place_.node : std::nullopt);
    prepare();
  });
  try {
    const std::size_t useful = std::min<std::size_t>({threads_, pieces_.size(), total_ / kHugePage + 1});
    helpers.reserve(useful);
    while (helpers.size() + 1 < useful)
      helpers.push_back(start_thread("memferry pages", [&] { work(stop); }));
  } catch (const std::exception&) {
    // Fewer threads do the same work.
  }
  work(stop);
  for (std::thread& helper : helpers) helper.join();
  attempt([&] { fill_in(report); });
  pieces_.clear();
  if (failure_) return failure_;
  if (!report.left.empty()) return error_for(report);
  for (const auto& buffer : buffers) buffer->place = &place_;
  return std::nullopt;
}

template <class Step>
void Migrator::attempt(Step step) noexcept {
  try {
    step();
  } catch (const Error& error) {
    if (!failed_.exchange(true)) failure_ = error;
  } catch (const std::bad_alloc&) {
    if (!failed_.exchange(true)) failure_ = Error::system(ENOMEM, "cannot go on migrating");
  }
}

void Migrator::prepare() {
  bool replacing = exclusive_ && total_ >= kHugePage && !any_pages_registered();
  if (replacing) {
    stretches_ = survey(ranges_, Detail::full);
    // A copy takes memory before the old pages are freed, and those that another process maps never are.
    std::uint64_t needed = 2 * threads_ * piece_size_;
    for (const auto& [bytes, area] : stretches_) needed += std::min(bytes.size(), area->shared_bytes);
    replacing = needed <= Machine::current().available_memory();
  }
  // A process with no area to spare can neither allocate nor start a thread. Pages move without one, too.
  std::size_t spare = only_node() == nullptr ? spare_areas() : 0;
  const auto afford = [&](std::size_t areas) {
    if (areas > spare) return false;
    spare -= areas;
    return true;
  };
  for (const Stretch& stretch : stretches_) {
    const PageRun pages = stretch.pages();
    split_huge_pages_at_ends(pages, place_);
    const bool whole_area = pages.bytes.size() == stretch.area->end - stretch.area->begin;
    // First, so that a page which is touched while the others move is not missed.
    if (const int code = whole_area || afford(kAreasToBind) ? prefer_place(pages.bytes, place_) : 0) {
      throw Error::system(code, "cannot bind a range to " + place_.name);
    }
    const bool large = stretch.bytes.size() >= kHugePage;
    cut_into_pieces(stretch, replacing && large && replaceable(*stretch.area) && afford(kAreasToReplace));
  }
}

void Migrator::cut_into_pieces(const Stretch& stretch, bool replacing) {
  const auto begin = reinterpret_cast<std::uintptr_t>(stretch.bytes.data()),
             end = begin + stretch.bytes.size();
  const auto add = [&](std::uintptr_t from, std::uintptr_t to, Replacement replacement) {
    if (from == to) return;
    pieces_.push_back(
        {{stretch.bytes.subspan(from - begin, to - from), stretch.area}, std::move(replacement)});
  };
  // Only whole huge pages are replaced, so no neighbour's bytes are, which the promise does not cover.
  const std::uintptr_t first = round_up(begin, kHugePage), last = round_down(end, kHugePage);
  if (replacing && first < last) {
    Replacement whole(*stretch.area, place_, last - first);
    add(begin, first, {});
    for (std::uintptr_t at = first, size = 0; at < last; at += size) {
      size = std::min(piece_size_, last - at);
      add(at, at + size, whole.cut(size));
    }
    add(last, end, {});
  } else {
    const std::uint64_t size = round_up(piece_size_, stretch.area->page_size);
    for (std::uintptr_t at = round_down(begin, size); at < end; at += size)
      add(std::max(at, begin), std::min(at + size, end), {});
  }
}

void Migrator::work(const std::stop_token& stop) noexcept {
  while (!stop.stop_requested() && !failed_) {
    const std::size_t index = next_piece_++;
    if (index >= pieces_.size()) return;
    attempt([&] { move(pieces_[index]); });
  }
}

void Migrator::move(Piece& piece) {
  const Range bytes = piece.stretch.bytes;
  const PageRun pages = piece.stretch.pages();
  const int node = relocation_.node();
  const bool could_replace = !piece.replacement.empty();
  if (Replacement fresh = std::move(piece.replacement);
      could_replace && !relocation_.full() && not_replaced_ < kMostNotReplaced &&
      worth_replacing(pages.bytes, node) && std::move(fresh).replace(pages.bytes, node)) {
    piece.outcomes = {{bytes, Fate::moved}};
    return;
  }
  const std::vector<Fate> fates = relocation_.move(pages, nodes_of_pages(pages, true));
  if (could_replace) ++not_replaced_;
  std::vector<Outcome> outcomes;
  const std::byte* from = bytes.data();
  for (std::size_t i = 0; i < fates.size(); ++i) {
    const bool last = i + 1 == fates.size();
    if (!last && fates[i + 1] == fates[i]) continue;
    const std::byte* to = last ? end_of(bytes) : pages.page(i + 1);
    outcomes.push_back({{std::exchange(from, to), to}, fates[i]});
  }
  piece.outcomes = std::move(outcomes);
}

void Migrator::fill_in(MigrationReport& report) const {
  const auto count = [&](const Outcome& outcome) {
    const auto [bytes, fate] = outcome;
    auto& left = report.left;
    if (fate == Fate::moved) {
      report.moved += bytes.size();
    } else if (fate == Fate::already_there) {
      report.already_there += bytes.size();
    } else if (fate == Fate::absent) {
      report.absent += bytes.size();
    } else if (!left.empty() && left.back().cause == cause_of(fate) &&
               end_of(left.back().bytes) == bytes.data()) {
      left.back().bytes = {left.back().bytes.data(), end_of(bytes)};
    } else {
      left.push_back({bytes, cause_of(fate)});
    }
  };
  const Fate not_begun = failed_ ? Fate::refused : Fate::cancelled;
  if (next_piece_ == 0 || pieces_.empty()) {
    for (const Range range : ranges_) count({range, not_begun});
    return;
  }
  for (const Piece& piece : pieces_) {
    if (piece.outcomes.empty()) count({piece.stretch.bytes, not_begun});
    std::ranges::for_each(piece.outcomes, count);
  }
}

Error Migrator::error_for(const MigrationReport& report) const {
  std::map<Cause, std::uint64_t> by_cause;
  for (const auto& [bytes, cause] : report.left) by_cause[cause] += bytes.size();
  std::string text = "the migration to " + place_.name + " moved " + format_size(report.moved) + " of " +
                     format_size(total_);
  for (const auto& [cause, size] : by_cause)
    text += "; " + format_size(size) + " " + kCauseTexts[static_cast<std::size_t>(cause)];
  if (by_cause.contains(Cause::cancelled)) return {ErrorKind::cancelled, text};
  if (by_cause.contains(Cause::no_room)) return {ErrorKind::out_of_memory, text, ENOMEM};
  return {ErrorKind::io, text, by_cause.contains(Cause::busy) ? EBUSY : EACCES};
}

}  // namespace memferry::detail
