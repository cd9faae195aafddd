#include "load_store_unit.hpp"

#include <algorithm>
#include <cstring>

namespace memferry::vlink::sim {
namespace {

void make_visible(LoadStoreUnit::Store& store) noexcept {
  if (store.word != nullptr) std::memcpy(std::exchange(store.word, nullptr), &store.value, store.bytes);
}

}  // namespace

LoadStoreUnit::LoadStoreUnit(unsigned core, const Parameters& parameters, Memory& memory, Timeline& timeline)
    : core_(core),
      parameters_(parameters),
      memory_(memory),
      timeline_(timeline),
      miss_ends_(parameters.core.misses) {}

Cycle LoadStoreUnit::request(LineNumber line, bool to_write, bool is_guess) {
  const Cycle now = timeline_.now;
  complete_due_misses();
  if (memory_.holds(core_, line, to_write)) return now;
  for (const Miss& miss : misses_) {
    if (miss.line == line) return miss.due;
  }
  if (has_room_for_miss_at() > now) return has_room_for_miss_at();

  const auto [looked_up, is_contended] = memory_.look_up(core_, line, to_write, now);
  const Cycle due = is_contended ? looked_up + parameters_.bus.latency : now;
  Cycle& end = miss_ends_[std::exchange(oldest_miss_, (oldest_miss_ + 1) % miss_ends_.size())];
  if (due <= now) {
    end = memory_.fill(core_, line, to_write, looked_up);
  } else {
    end = due + parameters_.l1.latency + parameters_.bus.latency;
    misses_.push_back({line, to_write, looked_up, due});
    timeline_.plan(*this, due);
  }
  if (parameters_.fetches_next_line != 0 && !is_guess) request(line + 1, to_write, true);
  return std::max(due, now);
}

void LoadStoreUnit::complete_due_misses() {
  if (misses_.empty()) return;
  std::erase_if(misses_, [this](const Miss& miss) {
    if (miss.due > timeline_.now) return false;
    memory_.fill(core_, miss.line, miss.to_write, miss.looked_up);
    return true;
  });
}

void LoadStoreUnit::store(const Store& store) {
  stores_.push_back(store);
  // It asks for its line while it waits for the stores before it.
  stores_.size() == 1 ? drain() : static_cast<void>(request(store.line, true));
}

void LoadStoreUnit::drain() {
  while (!stores_.empty()) {
    Store& oldest = stores_.front();
    const Cycle next_try = stored_at_ > timeline_.now ? stored_at_ : request(oldest.line, true);
    if (next_try > timeline_.now) {
      if (stores_.size() == 1) request(oldest.line, true);
      return timeline_.plan(*this, next_try);
    }
    stored_at_ = std::max(timeline_.now, memory_.use(core_, oldest.line, true)) + 1;
    make_visible(oldest);
    stores_.pop_front();
    if (waiter_ != nullptr && stores_.size() <= awaited_)
      timeline_.plan(*std::exchange(waiter_, nullptr), timeline_.now);
  }
}

bool LoadStoreUnit::take_turn() {
  complete_due_misses();
  drain();
  for (const Miss& miss : misses_) timeline_.plan(*this, miss.due);
  return false;
}

void LoadStoreUnit::tell_when_left(std::size_t count, Actor& waiter) noexcept {
  waiter_ = &waiter;
  awaited_ = count;
}

const std::uint64_t* LoadStoreUnit::forward(const void* word) const noexcept {
  for (auto store = stores_.rbegin(); store != stores_.rend(); ++store) {
    if (store->word == word) return &store->value;
  }
  return nullptr;
}

void LoadStoreUnit::publish() noexcept {
  for (Store& store : stores_) make_visible(store);
}

}  // namespace memferry::vlink::sim
