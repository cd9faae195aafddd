// A ring under a test-and-test-and-set lock, which shares a line with the ring's two counts.
#include <algorithm>
#include <deque>

#include "chip.hpp"

namespace memferry::vlink::sim {
namespace {

class LockedQueue final : public SharedTransport {
 public:
  LockedQueue(Chip& chip, std::size_t unit, std::size_t capacity)
      : unit_(unit),
        capacity_(capacity),
        header_(chip.memory.allocate(kLineBytes, true)),
        slots_(chip.memory.allocate(unit * capacity, true)) {}

 private:
  bool try_put(std::span<const std::byte> unit) override {
    if (count_.load() == capacity_) return false;
    lock();
    const std::size_t count = count_.load();
    if (count != capacity_) {
      Thread::running()->store(slot(first_.load() + count), unit_);
      bytes_.insert(bytes_.end(), unit.begin(), unit.end());
      count_.store(count + 1);
    }
    locked_.store(false);
    return count != capacity_;
  }

  bool try_take(std::span<std::byte> unit) override {
    if (count_.load() == 0) return false;
    lock();
    const std::size_t count = count_.load();
    if (count != 0) {
      const std::size_t first = first_.load();
      Thread::running()->load(slot(first), unit_);
      const auto end = bytes_.begin() + static_cast<std::ptrdiff_t>(unit_);
      std::copy(bytes_.begin(), end, unit.begin());
      bytes_.erase(bytes_.begin(), end);
      first_.store(first + 1);
      count_.store(count - 1);
    }
    locked_.store(false);
    return count != 0;
  }

  void lock() {
    while (locked_.exchange(true)) Thread::running()->wait({}, [this] { return !locked_.load(); });
  }

  [[nodiscard]] Address slot(std::size_t number) const noexcept {
    return slots_ + number % capacity_ * unit_;
  }

  const std::size_t unit_, capacity_;
  const Address header_, slots_;
  Word<bool> locked_{header_};
  Word<std::size_t> first_{header_}, count_{header_};
  std::deque<std::byte> bytes_;
};

}  // namespace

std::unique_ptr<Transport> make_locked(Chip& chip, std::size_t unit, const QueueOptions& options) {
  return std::make_unique<LockedQueue>(chip, unit, options.capacity);
}

}  // namespace memferry::vlink::sim
