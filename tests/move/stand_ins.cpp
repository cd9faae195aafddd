#include <mutex>
#include <thread>

#include "memferry/memory/file.hpp"
#include "move/conformance.hpp"
#include "support/files.hpp"

namespace memferry::testing {
namespace {

// The handle of a region in the vault. Its bytes are kept inverted, so any use as a pointer shows.
struct Locker {
  std::uint64_t padding = 0;
  Bytes inverted;
};

// The sanitizers check both ranges in memcpy, and would make the loop a fifth of these tests' time.
[[gnu::no_sanitize("address", "thread", "undefined")]] void invert(const std::byte* from, std::uint64_t size,
                                                                   std::byte* to) {
  if (size != 0) std::memcpy(to, from, size);
  using Word [[gnu::aligned(1), gnu::may_alias]] = std::uint64_t;
  for (; size >= sizeof(Word); size -= sizeof(Word), to += sizeof(Word))
    *reinterpret_cast<Word*>(to) ^= ~Word{};
  for (; size != 0; --size, ++to) *to = ~*to;
}

class Vault final : public PlaceKind {
 public:
  const Place& find(std::string_view /*argument*/) override { return place_; }

  Buffer allocate(const Place& place, std::uint64_t size, BufferOptions /*options*/) override {
    auto locker = std::make_shared<Locker>(Locker{.inverted = Bytes(size)});
    return {Region{&place, locker.get(), 0, size, true, locker}, nullptr};
  }

 private:
  Place place_{.name = "vault:0", .kind = "vault", .capacity = GiB};
};

std::byte* in_locker(const Region& region) {
  return static_cast<Locker*>(region.handle)->inverted.data() + region.offset;
}

// Runs each batch on a thread of its own, which is joined when the engine goes.
class Threads {
 public:
  void run(std::function<void()> work) {
    const std::lock_guard lock(mutex_);
    threads_.emplace_back(std::move(work));
  }

 private:
  std::mutex mutex_;
  std::vector<std::jthread> threads_;
};

class VaultEngine final : public Engine {
 public:
  [[nodiscard]] std::string_view name() const noexcept override { return "vault"; }
  [[nodiscard]] std::string description() const override { return "a stand-in for a device"; }
  [[nodiscard]] std::uint64_t piece_size() const noexcept override { return 300'000; }

  [[nodiscard]] bool serves(Operation operation, const Place& dst, const Place& src) const noexcept override {
    return operation == Operation::copy &&
           ((dst.addressable && src.kind == "vault") || (dst.kind == "vault" && src.addressable));
  }

  void submit(Batch batch, Completion done) override {
    threads_.run([this, batch = std::move(batch), done = std::move(done)] {
      Outcome outcome;
      // Backwards, since the Mover may not count on an order.
      for (auto next = batch.transfers.rbegin(); next != batch.transfers.rend(); ++next) {
        const auto& [dst, src] = *next;
        EXPECT_TRUE(dst.size != 0 && dst.size <= piece_size());
        if (batch.stop.stop_requested()) {
          outcome.left.push_back(*next);
        } else if (dst.place->addressable) {
          invert(in_locker(src), src.size, dst.address());
        } else {
          invert(src.address(), src.size, in_locker(dst));
        }
      }
      done(std::move(outcome));
    });
  }

 private:
  Threads threads_;
};

class Wrapper : public Engine {
 public:
  explicit Wrapper(std::shared_ptr<Engine> inner) : inner_(std::move(inner)) {}
  [[nodiscard]] std::string_view name() const noexcept override { return inner_->name(); }
  [[nodiscard]] std::string description() const override { return inner_->description(); }
  [[nodiscard]] std::uint64_t piece_size() const noexcept override { return inner_->piece_size(); }
  [[nodiscard]] bool serves(Operation operation, const Place& dst, const Place& src) const noexcept override {
    return inner_->serves(operation, dst, src);
  }

 protected:
  std::shared_ptr<Engine> inner_;
};

class Failing final : public Wrapper {
 public:
  Failing(std::uint64_t good_bytes, std::shared_ptr<Engine> inner)
      : Wrapper(std::move(inner)), good_bytes_(good_bytes) {}

  void submit(Batch batch, Completion done) override {
    std::vector<Transfer> left;
    std::erase_if(batch.transfers, [&](const Transfer& transfer) {
      if ((bytes_ += transfer.dst.size) <= good_bytes_) return false;
      if (transfer.dst.place->addressable && batch.operation == Operation::copy) {
        std::memset(transfer.dst.address(), 0xEE, transfer.dst.size);
      }
      left.push_back(transfer);
      return true;
    });
    const Completion report = [left, done](Outcome outcome) {
      outcome.left.insert(outcome.left.end(), left.begin(), left.end());
      if (!left.empty()) outcome.error = Error(ErrorKind::io, "the stand-in broke");
      done(std::move(outcome));
    };
    batch.transfers.empty() ? report({}) : inner_->submit(std::move(batch), report);
  }

 private:
  const std::uint64_t good_bytes_;
  std::atomic<std::uint64_t> bytes_{0};
};

class Held final : public Wrapper {
 public:
  Held(const Event& open, std::shared_ptr<Engine> inner) : Wrapper(std::move(inner)), open_(open) {}

  void submit(Batch batch, Completion done) override {
    threads_.run([this, batch = std::move(batch), done = std::move(done)]() mutable {
      open_.wait();
      inner_->submit(std::move(batch), std::move(done));
    });
  }

 private:
  const Event& open_;
  Threads threads_;
};

}  // namespace

Site host_site() {
  return {[](const Bytes& bytes) {
            // Not from the pool, so that AddressSanitizer sees an access just outside.
            auto owner = std::make_shared<Bytes>(bytes);
            return Region::of(std::span(*owner), owner);
          },
          [](const Region& region) { return Bytes(region.address(), region.address() + region.size); }};
}

Site file_site(bool cold) {
  return {[cold](const Bytes& bytes) {
            const TempDir dir;
            const auto file = File::open(dir.write("data", bytes), File::Access::read_write);
            if (cold) evict(file->descriptor());
            return file->region({0, bytes.size()});
          },
          [](const Region& region) {
            const auto bytes = File::of(region)->mapped().subspan(region.offset, region.size);
            return Bytes(bytes.begin(), bytes.end());
          }};
}

Site vault_site() {
  [[maybe_unused]] static const bool registered =
      (register_place_kind("vault", std::make_unique<Vault>()), true);
  return {[](const Bytes& bytes) {
            Region region = Buffer("vault", bytes.size()).region();
            invert(bytes.data(), bytes.size(), in_locker(region));
            return region;
          },
          [](const Region& region) {
            Bytes bytes(region.size);
            invert(in_locker(region), region.size, bytes.data());
            return bytes;
          }};
}

std::shared_ptr<Engine> make_vault_engine() { return std::make_shared<VaultEngine>(); }

std::shared_ptr<Engine> failing_after(std::uint64_t good_bytes, std::shared_ptr<Engine> engine) {
  return std::make_shared<Failing>(good_bytes, std::move(engine));
}

std::shared_ptr<Engine> held_until(const Event& open, std::shared_ptr<Engine> engine) {
  return std::make_shared<Held>(open, std::move(engine));
}

}  // namespace memferry::testing
