// Times migrate beside one call of move_pages. The limit is a threaded memcpy to a new address, with its page
// faults and the freeing of the old pages. Arguments: rounds, size, from, to, threads.
// On one node no page can move, so it times only the copy and remap that exclusive migration is made of.
#include <numaif.h>
#include <sys/mman.h>
#include <sys/prctl.h>

#include <atomic>
#include <cstring>

#include "harness.hpp"
#include "memory/pages.hpp"
#include "move/migrate/migrator.hpp"
#include "team.hpp"

namespace {

using Bytes = std::span<std::byte>;

// Takes the old pages, and gives those that hold their bytes afterwards.
using Way = std::function<Bytes(Bytes)>;

class Contest {
 public:
  explicit Contest(const bench::Arguments& arguments)
      : from_(mf::find_place(arguments.text("from"))),
        to_(mf::find_place(arguments.text("to"))),
        size_(mf::round_up(arguments.number("size"), mf::kHugePage)),
        threads_(static_cast<unsigned>(arguments.number("threads"))) {}

  void run(std::uint64_t rounds, bool huge) {
    const std::string route = &from_ == &to_ ? "one node, so no page can move: copy and remap only"
                                             : from_.name + " to " + to_.name;
    const std::string name =
        route + ", " + mf::format_size(size_) + (huge ? " in huge pages" : " in small pages");
    std::vector<std::function<void()>> turns;
    const auto enter = [&](const char* who, const Way& way) {
      turns.emplace_back([=, this] { sample(name, who, way, huge); });
    };
    if (&from_ == &to_) {
      enter("memferry", [this](Bytes old) { return copy_and_remap(old); });
    } else {
      enter("memferry", [this](Bytes old) { return migrate(old, true); });
      enter("memferry, not exclusive", [this](Bytes old) { return migrate(old, false); });
      enter("move_pages", [this](Bytes old) { return with_move_pages(old); });
    }
    enter("limit", [this](Bytes old) { return copy_to_new_address(old); });
    bench::take_turns(rounds, turns);
  }

 private:
  void sample(const std::string& name, const char* who, const Way& way, bool huge) {
    Bytes bytes = fresh_pages(from_, huge);
    const auto word = [&](std::size_t at) -> auto& { return reinterpret_cast<std::uint64_t&>(bytes[at]); };
    for (std::size_t at = 0; at < size_; at += 8) word(at) = at;
    const bench::Times times = bench::timed([&] { bytes = way(bytes); });
    bool whole = true;
    for (std::size_t at = 0; at < size_; at += 8) whole &= word(at) == at;
    bench::require(whole, std::string(who) + " changed the bytes");
    bench::require(mf::where(bytes)[to_.name] >= size_ - size_ / 100,
                   std::string(who) + " left pages behind");
    mf::unmap_pages(bytes);
    bench::print_sample(name, who, "GB/s", static_cast<double>(size_) / times.wall / 1e9);
    bench::print_times(name, who, times);
  }

  // Small pages come as they do where huge ones must be asked for, and nobody did.
  [[nodiscard]] Bytes fresh_pages(const mf::Place& place, bool huge) const {
    if (huge) return mf::map_pages(place, size_);
    const Bytes pages = mf::map_aligned(size_, PROT_READ | PROT_WRITE, 0);
    bench::require(!pages.empty() && mf::prefer_place(pages, place) == 0,
                   "cannot map pages at " + place.name);
    prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
    (void)mf::populate_for_writing(pages);
    prctl(PR_SET_THP_DISABLE, 0, 0, 0, 0);
    return pages;
  }

  [[nodiscard]] Bytes migrate(Bytes bytes, bool exclusive) const {
    mf::migrate(bytes, to_.name, {exclusive, threads_}).wait();
    return bytes;
  }

  [[nodiscard]] Bytes with_move_pages(Bytes bytes) const {
    std::vector<void*> pages(size_ / mf::page_size());
    for (std::size_t i = 0; i < pages.size(); ++i) pages[i] = &bytes[i * mf::page_size()];
    std::vector<int> nodes(pages.size(), static_cast<int>(to_.node.value_or(0))), statuses(pages.size());
    move_pages(0, pages.size(), pages.data(), nodes.data(), statuses.data(), MPOL_MF_MOVE);
    return bytes;
  }

  // Calls `step` with the number of each piece, on all threads.
  void share(std::size_t pieces, const std::function<void(std::size_t)>& step) const {
    std::atomic<std::size_t> next = 0;
    bench::Team(threads_).run([&](unsigned) {
      if (to_.cpus.size() >= threads_) bench::run_near(to_);
      for (std::size_t piece = next++; piece < pieces; piece = next++) step(piece);
    });
  }

  [[nodiscard]] Bytes piece_of(Bytes bytes, std::size_t piece) const {
    return bytes.subspan(piece * piece_size_, std::min(piece_size_, size_ - piece * piece_size_));
  }

  [[nodiscard]] Bytes copy_to_new_address(Bytes old) const {
    const Bytes fresh = fresh_pages(to_, true);
    share(piece_count_, [&](std::size_t piece) {
      const Bytes source = piece_of(old, piece);
      for (std::size_t at = 0; at < source.size(); at += mf::kHugePage)
        std::memcpy(&piece_of(fresh, piece)[at], &source[at], mf::kHugePage);
      madvise(source.data(), source.size(), MADV_DONTNEED);
    });
    mf::unmap_pages(old);
    return fresh;
  }

  [[nodiscard]] Bytes copy_and_remap(Bytes bytes) const {
    const mf::Area area = mf::areas_of(bytes, mf::Detail::full).front();
    mf::detail::Replacement whole(area, to_, size_);
    bench::require(!whole.empty(), "cannot map the new pages");
    std::vector<mf::detail::Replacement> pieces(piece_count_);
    for (std::size_t piece = 0; piece < piece_count_; ++piece)
      pieces[piece] = whole.cut(piece_of(bytes, piece).size());
    share(piece_count_, [&](std::size_t piece) {
      const Bytes old = piece_of(bytes, piece);
      const int node = static_cast<int>(to_.node.value_or(0));
      bench::require(
          mf::detail::worth_replacing(old, node + 1) && std::move(pieces[piece]).replace(old, node),
          "cannot remap");
    });
    return bytes;
  }

  const mf::Place &from_, &to_;
  std::uint64_t size_;
  unsigned threads_;
  std::uint64_t piece_size_ = mf::detail::piece_size_for(size_, threads_);
  std::size_t piece_count_ = (size_ + piece_size_ - 1) / piece_size_;
};

void measure(const bench::Arguments& arguments) {
  Contest contest(arguments);
  for (const bool huge : {true, false}) contest.run(arguments.number("rounds"), huge);
}

}  // namespace

int main(int count, char** words) { return bench::run(count, words, measure); }
