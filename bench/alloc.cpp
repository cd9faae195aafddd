// Nanoseconds to allocate a block, write to each of its pages and free it.
#include <dlfcn.h>
#include <gnu/lib-names.h>
#include <mimalloc.h>
#include <numa.h>

#ifdef MEMFERRY_BENCH_JEMALLOC
#include <jemalloc/jemalloc.h>
#endif
#ifdef MEMFERRY_BENCH_MEMKIND
#include <memkind.h>
#endif

#include "harness.hpp"
#include "team.hpp"

namespace {

struct Pattern {
  const char* name;
  unsigned threads;
  bool swaps;  // Each thread frees what the other allocated.
};

// A sleeping barrier would take longer than the work between two of them.
class SpinBarrier {
 public:
  void meet(unsigned threads) {
    const std::uint64_t goal = (arrivals_.fetch_add(1) / threads + 1) * threads;
    for (unsigned spins = 0; arrivals_.load() < goal; ++spins) {
      if (spins > 2000) std::this_thread::yield();
    }
  }

 private:
  std::atomic<std::uint64_t> arrivals_{0};
};

struct NoScope {
  explicit NoScope(mf::Arena&) {}
};

class AllocationRace {
 public:
  AllocationRace(mf::Arena& arena, std::size_t size, Pattern pattern, double seconds)
      : arena_(arena),
        size_(size),
        pattern_(pattern),
        seconds_(seconds),
        team_(pattern.threads),
        batches_(pattern.threads,
                 std::vector<std::byte*>(std::clamp<std::size_t>(8 * mf::MiB / size, 1, 1000))) {}

  template <class Scope = NoScope, class Allocate, class Free>
  void enter(const char* who, Allocate allocate, Free release) {
    const auto seconds_for = [=, this](std::uint64_t batches) {
      return bench::timed([&] {
               team_.run([&](unsigned member) {
                 const Scope scope(arena_);
                 for (std::uint64_t i = 0; i < batches; ++i) cycle(member, allocate, release);
               });
             })
          .wall;
    };
    turns_.emplace_back([=, this] {
      // The first batches take pages that another contender's turn may have cost this one.
      seconds_for(2);
      std::uint64_t batches = 1;
      double took = seconds_for(batches);
      while (took < seconds_ / 2) {
        batches = static_cast<std::uint64_t>(static_cast<double>(batches) * std::min(seconds_ / took, 30.0));
        took = seconds_for(batches);
      }
      bench::require(!overlapped_, std::string(who) + " gave out one block twice");
      bench::print_sample(mf::format_size(size_) + ", " + pattern_.name, who, "ns",
                          1e9 * took / static_cast<double>(batches * batches_[0].size()));
    });
  }

  void run(std::uint64_t rounds) const { bench::take_turns(rounds, turns_); }

 private:
  template <class Allocate, class Free>
  void cycle(unsigned member, Allocate allocate, Free release) {
    const std::size_t size = size_;
    std::uint8_t mark = 0;
    for (std::byte*& block : batches_[member]) {
      block = static_cast<std::byte*>(allocate(size));
      if (block == nullptr) std::abort();
      for (std::size_t at = 0; at < size; at += 4096) block[at] = std::byte{mark};
      ++mark;
    }
    if (pattern_.swaps) barrier_.meet(pattern_.threads);
    mark = 0;
    for (std::byte* block : batches_[pattern_.swaps ? 1 - member : member]) {
      if (*block != std::byte{mark++}) overlapped_ = true;
      release(block, size);
    }
    if (pattern_.swaps) barrier_.meet(pattern_.threads);
  }

  mf::Arena& arena_;
  std::size_t size_;
  Pattern pattern_;
  double seconds_;
  bench::Team team_;
  std::vector<std::vector<std::byte*>> batches_;
  std::vector<std::function<void()>> turns_;
  std::atomic<bool> overlapped_{false};
  alignas(64) SpinBarrier barrier_;
};

void enter_all(AllocationRace& race, mf::Arena& arena) {
  using Size = std::size_t;
  race.enter(
      "memferry", [&arena](Size size) { return arena.allocate(size); },
      [](void* block, Size size) { mf::Arena::deallocate(block, size); });
  race.enter<mf::PlaceGuard>(
      "memferry, malloc in a guard", [](Size size) { return std::malloc(size); },
      [](void* block, Size) { std::free(block); });
  race.enter(
      "mimalloc", [](Size size) { return mi_malloc(size); }, [](void* block, Size) { mi_free(block); });
  // Other libraries of this program take the names malloc and __libc_malloc.
  void* glibc = dlopen(LIBC_SO, RTLD_NOW);
  const auto glibc_free = reinterpret_cast<void (*)(void*)>(dlsym(glibc, "free"));
  race.enter("glibc", reinterpret_cast<void* (*)(Size)>(dlsym(glibc, "malloc")),
             [=](void* block, Size) { glibc_free(block); });
  const auto node = static_cast<int>(*arena.places().front()->node);
  race.enter(
      "numa_alloc_onnode", [node](Size size) { return numa_alloc_onnode(size, node); },
      [](void* block, Size size) { numa_free(block, size); });
#ifdef MEMFERRY_BENCH_JEMALLOC
  race.enter(
      "jemalloc", [](Size size) { return mallocx(size, 0); },
      [](void* block, Size size) { sdallocx(block, size, 0); });
#endif
#ifdef MEMFERRY_BENCH_MEMKIND
  // The kind that binds its pages to the nodes with CPUs. The default kind places nothing.
  race.enter(
      "memkind", [](Size size) { return memkind_malloc(MEMKIND_REGULAR, size); },
      [](void* block, Size) { memkind_free(MEMKIND_REGULAR, block); });
#endif
}

void measure(const bench::Arguments& arguments) {
  mf::Arena arena("local");
  const double seconds = static_cast<double>(arguments.number("microseconds")) * 1e-6;
  for (const std::uint64_t size : arguments.numbers("size")) {
    for (const Pattern pattern :
         {Pattern{"1 thread", 1, false}, {"2 threads", 2, false}, {"freed by the other thread", 2, true}}) {
      AllocationRace race(arena, size, pattern, seconds);
      enter_all(race, arena);
      race.run(arguments.number("rounds"));
    }
  }
}

}  // namespace

int main(int count, char** words) { return bench::run(count, words, measure); }
