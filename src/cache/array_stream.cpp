#include "memferry/cache/array_stream.hpp"

#include <sched.h>

#include <algorithm>
#include <deque>
#include <exception>
#include <utility>

#include "base/process.hpp"
#include "cache/pacer.hpp"
#include "cache/schedule.hpp"
#include "memferry/base/trace.hpp"
#include "memferry/cache/detail/lookahead.hpp"
#include "memferry/topology/machine.hpp"

namespace memferry {
namespace {

std::vector<TileSource> make_sources(std::vector<StreamedArray> arrays, const StreamOptions& options) {
  if (arrays.empty()) throw Error::invalid("a stream needs an array");
  std::vector<ArrayView> views;
  std::vector<std::optional<PackedSource>> packed(arrays.size());
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    if (auto* one = std::get_if<PackedArray>(&arrays[i])) packed[i].emplace(std::move(*one), options);
    views.push_back(packed[i] ? packed[i]->outline() : std::get<ArrayView>(std::move(arrays[i])));
  }
  for (const ArrayView& array : views) {
    if (array.shape.empty() || array.strides.size() != array.shape.size() || !array.rows.empty()) {
      throw Error::invalid("a streamed array needs at least one axis, a stride for each, and no row numbers");
    }
    if (array.shape[0] != views[0].shape[0]) {
      throw Error::invalid("arrays in step need the same number of rows, but have " +
                           std::to_string(views[0].shape[0]) + " and " + std::to_string(array.shape[0]));
    }
  }
  if (options.write_back && std::ranges::none_of(views, &ArrayView::writable)) {
    throw Error::invalid("write_back needs a writable array, but this one is read-only");
  }
  std::vector<TileSource> sources;
  sources.reserve(arrays.size());
  for (std::size_t i = 0; i < views.size(); ++i)
    sources.emplace_back(std::move(views[i]), options, std::move(packed[i]));
  for (const TileSource& written : sources) {
    const auto aliased = [&](const TileSource& other) { return written.aliases(other); };
    if (written.writes_back() && std::ranges::any_of(sources, aliased)) {
      throw Error::invalid(
          "two arrays overlap in one file and one is written back; stream it once, with a halo");
    }
  }
  return sources;
}

// A loop that is kept near its fast memory has only those cores to share with the copies.
unsigned cores_of_this_thread() {
  cpu_set_t allowed;
  const bool known = sched_getaffinity(0, sizeof(allowed), &allowed) == 0;
  return std::min<unsigned>(Machine::current().threads(), known ? CPU_COUNT(&allowed) : UINT32_MAX);
}

// A stream paces itself only when it was sent to another memory and its threads were left open.
std::optional<detail::Pacer> make_pacer(const std::vector<TileSource>& sources,
                                        const StreamOptions& options) {
  const auto copied =
      std::ranges::find_if(sources, [](const TileSource& one) { return one.must_copy() || one.may_copy(); });
  if (copied == sources.end() || options.copy_threads != 0) return std::nullopt;
  const std::optional<Advice>& advice = copied->advice();
  if (!advice) return std::nullopt;
  const bool may_stand_back = std::ranges::any_of(sources, &TileSource::may_copy);
  return detail::Pacer(*advice, {may_stand_back, cores_of_this_thread()});
}

}  // namespace

// A load passes from ahead_ to current_ to stores_. Invariants:
//  - Together they hold at most TileSchedule::slots() loads, counting one for the consumer's previous tile.
//  - A store starts only when every load that reads its rows as a halo has ended.
//  - On a device a load stays in stores_ until the kernels queued on it have ended, even if nothing is
//  written.
class ArrayStream::Pipeline {
 public:
  Pipeline(std::vector<StreamedArray> arrays, StreamOptions options)
      : sources_(make_sources(std::move(arrays), options)),
        fixed_threads_(options.copy_threads),
        pacer_(make_pacer(sources_, options)),
        schedule_(sources_, std::move(options)),
        lookahead_(schedule_.load_bytes(), schedule_.slots() - 1) {
    start_loads();
  }

  ~Pipeline() {
    try {
      // A forked child must not write what its parent is still changing.
      if (forks_ == detail::fork_count()) close(kNever);
    } catch (...) {
      // A destructor has nobody to tell.
    }
  }

  bool prepare(Deadline deadline) {
    if (forks_ != detail::fork_count())
      throw Error::invalid("this stream was made before a fork; make a new one in the child");
    if (!closing_) {
      try {
        if (!advance(deadline)) return false;
        if (current_) return true;
      } catch (...) {
        error_ = std::current_exception();
      }
    }
    return close(deadline);
  }

  std::optional<Step> next() {
    (void)prepare(kNever);
    if (!current_) return std::nullopt;
    const Rows interior{cursor_, std::min(cursor_ + schedule_.tile_rows(), current_->interior.stop)};
    const Rows rows = schedule_.with_halo(interior);
    Step step{interior, interior.start - rows.start, {}};
    for (const TileSource::Loaded& loaded : current_->arrays) {
      step.tiles.push_back(rows_of(loaded.tile, current_->relative(rows)));
      if (loaded.on_device.place == nullptr) continue;
      Region& bytes =
          step.on_device.emplace_back(TileSource::rows_on_device(loaded, current_->relative(rows)));
      bytes.owner = loaded.tile.owner;
      bytes.writable = loaded.tile.writable;
    }
    cursor_ = interior.stop;
    handed_out_ = true;
    if (trace::enabled()) computing_since_ = Clock::now();
    return step;
  }

  bool close(Deadline deadline) {
    if (forks_ != detail::fork_count()) return true;
    if (!std::exchange(closing_, true)) {
      for (const Load& load : ahead_) {
        for (const TileSource::Loaded& loaded : load.arrays) {
          for (const Ticket& earlier : loaded.earlier) earlier.cancel();
          loaded.ticket.cancel();
        }
      }
    }
    for (; !ahead_.empty(); ahead_.pop_front()) {
      for (const TileSource::Loaded& loaded : ahead_.front().arrays) {
        try {
          if (!loaded.ticket.wait(deadline)) return false;
        } catch (const Error&) {
          // Nobody will see this tile.
        }
      }
    }
    keeping_first_error([&] { store_current(); });
    while (!stores_.empty()) {
      bool timed_out = false;
      keeping_first_error([&] { timed_out = !finish_oldest_store(deadline); });
      if (timed_out) return false;
    }
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
    return true;
  }

  [[nodiscard]] std::uint64_t size() const noexcept { return schedule_.step_count(); }

  [[nodiscard]] StreamStats stats() const noexcept {
    StreamStats stats = stats_;
    stats.tile_rows = schedule_.tile_rows();
    stats.depth = lookahead_.depth();
    return stats;
  }

  [[nodiscard]] unsigned compute_threads() const noexcept {
    const unsigned copying = copies_memory_ ? copy_threads().value_or(0) : 0;
    return cores_ - std::min(cores_ - 1, copying);
  }

  [[nodiscard]] std::string explain() const {
    std::string text;
    for (const TileSource& source : sources_)
      text += (text.empty() ? "" : "\n") + source.explain(copy_threads());
    const std::string finding = pacer_ ? pacer_->finding() : "";
    return finding.empty() ? text : text + "\n" + finding;
  }

 private:
  [[nodiscard]] std::optional<unsigned> copy_threads() const noexcept {
    return pacer_ ? pacer_->threads() : fixed_threads_;
  }

  struct Load {
    Rows interior, rows;
    std::vector<TileSource::Loaded> arrays;

    [[nodiscard]] Rows relative(Rows some) const { return {some.start - rows.start, some.stop - rows.start}; }
    [[nodiscard]] bool done() const {
      return std::ranges::all_of(arrays, [](const auto& loaded) { return loaded.ticket.done(); });
    }
    [[nodiscard]] bool wait(Deadline deadline) const {
      return std::ranges::all_of(arrays, [&](const auto& loaded) { return loaded.ticket.wait(deadline); });
    }
  };

  // Makes current_ hold the next step, or nothing at the end. It resumes where a deadline stopped it.
  bool advance(Deadline deadline) {
    if (computing_since_)
      trace::record("compute", "tile", *std::exchange(computing_since_, {}), Clock::now());
    if (current_ && (!handed_out_ || cursor_ < current_->interior.stop)) return true;
    if (!std::exchange(observed_, true) && !ahead_.empty()) {
      const bool ready = ahead_.front().done();
      stats_.stalls += ready ? 0 : 1;
      lookahead_.observe(ready, ahead_.back().done());
    }
    while (!stores_.empty() && (stores_.front().done() || stores_in_loads() > most_stores())) {
      if (!finish_oldest_store(deadline)) return false;
    }
    if (current_) {
      const std::size_t readers = schedule_.loads_before_store();
      while (ahead_.size() < readers && next_load_ < schedule_.load_count()) start_load();
      for (std::size_t i = 0; i < std::min(readers, ahead_.size()); ++i) {
        if (!ahead_[i].wait(deadline)) return false;
      }
      store_current();
    }
    start_loads();
    if (ahead_.empty()) return true;
    if (!ahead_.front().wait(deadline)) return false;
    for (std::size_t i = 0; i < sources_.size(); ++i) sources_[i].check_still_there(ahead_.front().arrays[i]);
    current_ = std::move(ahead_.front());
    ahead_.pop_front();
    cursor_ = current_->interior.start;
    observed_ = false;
    if (pacer_) {
      const std::uint64_t bytes = current_->arrays.front().part.size_bytes();
      pacer_->observe(bytes, Clock::now(), ahead_.size() + 1);
    }
    return true;
  }

  [[nodiscard]] std::size_t stores_in_loads() const {
    const auto per_load = static_cast<std::size_t>(std::ranges::count_if(sources_, &TileSource::stores));
    return stores_.empty() ? 0 : (stores_.size() + per_load - 1) / per_load;
  }

  // Stores that may stay under way beside that of the current tile: half the budget, if the loads leave it.
  [[nodiscard]] std::size_t most_stores() const {
    const auto loads = std::max<std::size_t>({1, ahead_.size(), schedule_.loads_before_store()});
    const std::size_t spare = schedule_.slots() - std::min<std::size_t>(schedule_.slots(), loads + 1);
    return std::min<std::size_t>({spare, schedule_.slots() / 2, lookahead_.most_useful()});
  }

  void start_loads() {
    const std::size_t room =
        schedule_.slots() - std::clamp<std::size_t>(stores_in_loads(), 1, schedule_.slots() - 1);
    while (ahead_.size() < std::min(room, lookahead_.depth()) && next_load_ < schedule_.load_count())
      start_load();
  }

  void start_load() {
    Load load{schedule_.load(next_load_), schedule_.with_halo(schedule_.load(next_load_)), {}};
    const StreamStats before = stats_;
    for (const TileSource& source : sources_) {
      ArrayView part = schedule_.select(source.array(), load.rows);
      load.arrays.push_back(source.is_packed() ? source.decode(std::move(part), load.rows, stats_)
                                               : source.load(std::move(part), copy_threads(), stats_));
      load.arrays.back().first_row = load.rows.start;
    }
    copies_memory_ = stats_.bytes_copied != before.bytes_copied;
    ahead_.push_back(std::move(load));
    ++next_load_;
  }

  void store_current() {
    const std::optional<Load> load = std::exchange(current_, std::nullopt);
    if (!std::exchange(handed_out_, false) || !load) return;
    for (std::size_t i = 0; i < sources_.size(); ++i) {
      if (!sources_[i].stores()) continue;
      stores_.push_back(
          sources_[i].store(load->arrays[i], load->relative(load->interior), copy_threads().value_or(0)));
    }
  }

  bool finish_oldest_store(Deadline deadline) {
    try {
      if (!stores_.front().wait(deadline)) return false;
    } catch (const Error&) {
      stores_.pop_front();
      throw;
    }
    stores_.pop_front();
    return true;
  }

  template <class Action>
  void keeping_first_error(Action action) {
    try {
      action();
    } catch (const Error&) {
      if (!error_) error_ = std::current_exception();
    }
  }

  const std::vector<TileSource> sources_;
  const unsigned cores_ = cores_of_this_thread();
  const unsigned fixed_threads_;
  std::optional<detail::Pacer> pacer_;
  const TileSchedule schedule_;
  const std::uint32_t forks_ = detail::fork_count();
  detail::Lookahead lookahead_;
  StreamStats stats_;

  std::uint64_t next_load_ = 0;
  std::deque<Load> ahead_;
  std::optional<Load> current_;
  std::uint64_t cursor_ = 0;    // The first row of current_ that is not yet handed out.
  bool handed_out_ = false;     // Whether the consumer has had any of current_.
  bool observed_ = false;       // Whether lookahead_ has heard of this advance.
  bool copies_memory_ = false;  // Whether the newest load takes a copy from memory.
  std::deque<Ticket> stores_;

  bool closing_ = false;
  std::exception_ptr error_;
  std::optional<Deadline> computing_since_;
};

ArrayStream::ArrayStream(std::vector<ArrayView> arrays, StreamOptions options)
    : ArrayStream(of(std::vector<StreamedArray>(std::make_move_iterator(arrays.begin()),
                                                std::make_move_iterator(arrays.end())),
                     std::move(options))) {}
ArrayStream::ArrayStream(std::unique_ptr<Pipeline> pipeline) noexcept : pipeline_(std::move(pipeline)) {}
ArrayStream ArrayStream::of(std::vector<StreamedArray> arrays, StreamOptions options) {
  return ArrayStream(std::make_unique<Pipeline>(std::move(arrays), std::move(options)));
}
ArrayStream::ArrayStream(ArrayStream&&) noexcept = default;
ArrayStream& ArrayStream::operator=(ArrayStream&&) noexcept = default;
ArrayStream::~ArrayStream() = default;

std::optional<Step> ArrayStream::next() { return pipeline_->next(); }
bool ArrayStream::prepare(Deadline deadline) { return pipeline_->prepare(deadline); }
bool ArrayStream::close(Deadline deadline) { return pipeline_->close(deadline); }
std::uint64_t ArrayStream::size() const noexcept { return pipeline_->size(); }
unsigned ArrayStream::compute_threads() const noexcept { return pipeline_->compute_threads(); }
std::string ArrayStream::explain() const { return pipeline_->explain(); }
StreamStats ArrayStream::stats() const noexcept { return pipeline_->stats(); }

}  // namespace memferry
