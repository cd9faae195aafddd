// Stand-ins for a machine with several memories, and for a copy that takes its time.
#pragma once

#include <mutex>
#include <numeric>

#include "memferry/memferry.hpp"
#include "memferry/topology/machine.hpp"
#include "support/files.hpp"

namespace memferry::testing {

/// "tier:near" and "tier:far": heap memory that claims ten and one times some bandwidth.
/// Its buffers are exact, so that AddressSanitizer sees an access just outside.
class Tiers final : public PlaceKind {
 public:
  static const Place& near() { return named("tier:near"); }
  static const Place& far() { return named("tier:far"); }

  const Place& find(std::string_view argument) override { return argument == "far" ? far_ : near_; }

  Buffer allocate(const Place& place, std::uint64_t size, BufferOptions /*options*/) override {
    const std::shared_ptr<std::byte> bytes(static_cast<std::byte*>(operator new(size, kLine)),
                                           [](std::byte* gone) { operator delete(gone, kLine); });
    return {Region{&place, bytes.get(), 0, size, true, bytes}, bytes.get()};
  }

 private:
  static constexpr std::align_val_t kLine{64};

  static const Place& named(std::string_view name) {
    [[maybe_unused]] static const bool registered =
        (register_place_kind("tier", std::make_unique<Tiers>()), true);
    return find_place(name);
  }

  static Place make(const std::string& name, std::uint64_t bandwidth) {
    const auto cpus = Machine::current().cpus();
    return {name, "tier", true, GiB, std::nullopt, {cpus.begin(), cpus.end()}, bandwidth};
  }

  Place near_ = make("tier:near", 10'000 * GiB), far_ = make("tier:far", 1'000 * GiB);
};

inline Buffer buffer_of(const Place& place, const Bytes& bytes) {
  Buffer buffer(place, bytes.size());
  std::copy_n(bytes.data(), bytes.size(), buffer.data());
  return buffer;
}

/// An engine that copies only when it is told to, on the thread that tells it, or when it is cancelled.
class Gate final : public Engine {
 public:
  [[nodiscard]] std::string_view name() const noexcept override { return "gate"; }
  [[nodiscard]] std::string description() const override { return "copies on demand"; }
  [[nodiscard]] std::uint64_t piece_size() const noexcept override { return GiB; }
  [[nodiscard]] bool serves(Operation operation, const Place& dst, const Place& src) const noexcept override {
    return operation == Operation::copy && dst.addressable && src.addressable;
  }

  void submit(Batch batch, Completion done) override {
    auto waiting = std::make_shared<Waiting>();
    waiting->batch = std::move(batch);
    waiting->done = std::move(done);
    waiting->on_stop.emplace(waiting->batch.stop,
                             [one = waiting.get()] { one->end({one->batch.transfers}); });
    const std::lock_guard lock(mutex_);
    all_.push_back(std::move(waiting));
  }

  [[nodiscard]] std::size_t batches() {
    const std::lock_guard lock(mutex_);
    return all_.size();
  }

  /// Ends every batch so far: well, or with `error`.
  void open(const std::optional<Error>& error = std::nullopt) {
    std::unique_lock lock(mutex_);
    const auto all = all_;
    lock.unlock();
    for (const auto& one : all) {
      if (one->ended) continue;
      for (const auto& [dst, src] : one->batch.transfers)
        std::memcpy(dst.address(), src.address(), error ? 1 : dst.size);
      one->end(error ? Outcome{one->batch.transfers, error} : Outcome{});
    }
  }

 private:
  struct Waiting {
    Batch batch;
    Completion done;
    std::atomic<bool> ended{false};
    std::optional<std::stop_callback<std::function<void()>>> on_stop;

    void end(Outcome outcome) {
      if (!ended.exchange(true)) std::exchange(done, nullptr)(std::move(outcome));
    }
  };

  std::mutex mutex_;
  std::vector<std::shared_ptr<Waiting>> all_;
};

}  // namespace memferry::testing
