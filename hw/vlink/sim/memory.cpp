#include "memory.hpp"

#include <algorithm>
#include <bit>

#include "memferry/base/error.hpp"
#include "memferry/base/size.hpp"

namespace memferry::vlink::sim {

Tags::Way& Tags::victim_for(LineNumber line) noexcept {
  const std::span<Way> set = set_of(line);
  Way* oldest = set.data();
  for (Way& way : set) {
    if (way.used < oldest->used) oldest = &way;
  }
  return *oldest;
}

Memory::Memory(const Parameters& parameters, Stats& stats, Listener listener)
    : parameters_(parameters),
      stats_(stats),
      listener_(std::move(listener)),
      private_(parameters.cores, Tags(parameters.l1)),
      made_pushable_(parameters.cores),
      shared_(parameters.llc) {}

Address Memory::allocate(std::uint64_t bytes, bool warm) {
  if (bytes > parameters_.dram.size - allocated_) {
    throw Error(ErrorKind::out_of_memory, "the model's " + format_size(parameters_.dram.size) +
                                              " have no room for " + format_size(bytes) +
                                              "; raise dram.size");
  }
  const Address first = allocated_;
  allocated_ = std::min(first + round_up(bytes, kLineBytes), parameters_.dram.size);
  directory_.resize(allocated_ / kLineBytes / kLinesInPage + 1);
  for (Address at = first; warm && at < std::min(allocated_, first + parameters_.llc.size);
       at += kLineBytes) {
    Tags::Way& way = shared_.victim_for(at / kLineBytes) = {.line = at / kLineBytes};
    shared_.use(way);
  }
  return first;
}

Memory::Entry& Memory::entry(LineNumber line) {
  std::unique_ptr<Entry[]>& page = directory_[line / kLinesInPage];
  if (!page) page = std::make_unique<Entry[]>(kLinesInPage);
  return page[line % kLinesInPage];
}

Cycle Memory::send(Cycle at, Packet packet) noexcept {
  const Cycle cycles = packet == Packet::line ? kLineBytes / parameters_.bus.width : 1;
  stats_.bus_cycles += cycles;
  return bus_.book(at, cycles) - 1;
}

Cycle Memory::use(unsigned core, LineNumber line, bool to_write) noexcept {
  Tags::Way& way = *private_[core].find(line);
  private_[core].use(way);
  if (to_write) way.dirty = way.written = true;
  return way.ready;
}

Memory::Lookup Memory::look_up(unsigned core, LineNumber line, bool to_write, Cycle at) {
  Entry& state = entry(line);
  const Cycle arrival = cross(at + parameters_.l1.latency, Packet::header);
  const Cycle done = std::max(arrival, state.free_at) + parameters_.llc.latency;
  const bool is_contended = state.queued++ != 0 || (state.sharers & ~bit(core)) != 0;
  // Only further readers of a shared line need not wait for each other.
  if (is_contended && (to_write || state.is_owned)) {
    state.free_at = done + 2 * parameters_.bus.latency + parameters_.l1.latency;
  }
  state.is_owned = to_write || !is_contended;
  return {done, is_contended};
}

Cycle Memory::fill(unsigned core, LineNumber line, bool to_write, Cycle looked_up) {
  Tags& cache = private_[core];
  Tags::Way* way = cache.find(line);
  const bool has_data = way != nullptr;
  stats_.upgrades += has_data ? 1 : 0;
  if (!has_data) evict(core, *(way = &cache.victim_for(line)), looked_up);

  Entry& state = entry(line);
  const std::uint64_t others = state.sharers & ~bit(core);
  const Tags::Way* peer = others != 0 ? private_[std::countr_zero(others)].find(line) : nullptr;
  const bool migrates = peer != nullptr && peer->written && parameters_.llc_migrates != 0;
  const Cycle ready = serve_miss(core, line, to_write || migrates, has_data, looked_up);
  *way = {
      .line = line, .ready = ready, .exclusive = state.sharers == bit(core), .dirty = to_write || migrates};
  cache.use(*way);
  if (--state.queued == 0) state.is_owned = way->exclusive;
  if (way->exclusive) state.free_at = std::max(state.free_at, ready);
  return ready;
}

Cycle Memory::serve_miss(unsigned core, LineNumber line, bool to_write, bool has_data, Cycle looked_up) {
  Entry& state = entry(line);
  const std::uint64_t others = state.sharers & ~bit(core);

  // An owner supplies the data, and so does a sharer if the last level has dropped the line.
  const auto first = static_cast<unsigned>(std::countr_zero(others));
  const bool from_peer =
      !has_data && others != 0 && (private_[first].find(line)->exclusive || shared_.find(line) == nullptr);
  Cycle done = from_peer  ? snoop(first, line, to_write, true, looked_up)
               : has_data ? cross(looked_up, Packet::header)
                          : cross(read_shared(line, looked_up), Packet::line);
  if (to_write) {
    for (std::uint64_t rest = from_peer ? others & (others - 1) : others; rest != 0; rest &= rest - 1) {
      done = std::max(done, snoop(std::countr_zero(rest), line, true, false, looked_up));
    }
  }
  state.sharers = (to_write ? 0 : others) | bit(core);
  return done;
}

// Returns when the answer reaches the core that asked.
Cycle Memory::snoop(unsigned core, LineNumber line, bool invalidates, bool supplies, Cycle at) {
  Tags::Way& way = *private_[core].find(line);
  const Cycle arrival = std::max(cross(at, Packet::header), way.ready);
  ++stats_.snoops;
  if (invalidates || way.pushable) listener_(core, line);
  if (invalidates) {
    ++stats_.invalidations;
    way = {};
  } else {
    fill_shared(line, arrival).dirty |= way.dirty;
    way.exclusive = way.dirty = way.written = way.pushable = false;
  }
  return cross(arrival + parameters_.l1.latency, supplies ? Packet::line : Packet::header);
}

Cycle Memory::read_shared(LineNumber line, Cycle at) {
  const bool hit = shared_.find(line) != nullptr;
  Tags::Way& way = fill_shared(line, at);
  if (!hit) {
    ++stats_.memory_lines;
    way.ready = dram_.book(at, parameters_.dram.line) + parameters_.dram.latency;
  }
  return std::max(at, way.ready);
}

Tags::Way& Memory::fill_shared(LineNumber line, Cycle at) {
  Tags::Way* way = shared_.find(line);
  if (way == nullptr) {
    way = &shared_.victim_for(line);
    if (way->dirty) {
      ++stats_.memory_lines;
      dram_.book(at, parameters_.dram.line);
    }
    *way = {.line = line};
  }
  shared_.use(*way);
  return *way;
}

void Memory::evict(unsigned core, Tags::Way& way, Cycle at) {
  if (way.line == Tags::kNoLine) return;
  if (way.dirty) fill_shared(way.line, cross(at, Packet::line)).dirty = true;
  listener_(core, way.line);
  entry(way.line).sharers &= ~bit(core);
  way = {};
}

void Memory::evict_all(unsigned core, Cycle at) {
  for (Tags::Way& way : private_[core].all()) evict(core, way, at);
}

bool Memory::is_pushable(unsigned core, LineNumber line) noexcept {
  const Tags::Way* way = private_[core].find(line);
  return way != nullptr && way->pushable;
}

void Memory::set_pushable(unsigned core, LineNumber line, bool pushable) {
  Tags::Way* way = private_[core].find(line);
  if (way == nullptr) return;
  way->pushable = pushable && way->exclusive;
  std::vector<LineNumber>& marked = made_pushable_[core];
  if (pushable && std::ranges::find(marked, line) == marked.end()) marked.push_back(line);
}

void Memory::clear_pushable(unsigned core) noexcept {
  for (const LineNumber line : made_pushable_[core]) {
    if (Tags::Way* way = private_[core].find(line)) way->pushable = false;
  }
  made_pushable_[core].clear();
}

}  // namespace memferry::vlink::sim
