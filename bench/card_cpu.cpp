// The CPU time that a thread pays to write bytes through the card, beside memcpy and libpmem2.
// Arguments: rounds, place, total, size (of one copy; several), and peers, the place that they write to.
#include <libpmem2.h>

#include <bit>
#include <cstring>

#include "harness.hpp"

namespace {

thread_local std::uint64_t allocations = 0;

// libpmem2 gives its memcpy only for a mapping, and chooses it by that mapping's granularity.
pmem2_memcpy_fn flushing_memcpy() {
  setenv("PMEM2_FORCE_GRANULARITY", "CACHE_LINE", 1);
  pmem2_config* config = nullptr;
  pmem2_source* source = nullptr;
  pmem2_map* map = nullptr;
  FILE* file = std::tmpfile();
  bench::require(
      file != nullptr && ftruncate(fileno(file), 2 * mf::MiB) == 0 && pmem2_config_new(&config) == 0 &&
          pmem2_config_set_required_store_granularity(config, PMEM2_GRANULARITY_PAGE) == 0 &&
          pmem2_source_from_fd(&source, fileno(file)) == 0 && pmem2_map_new(&map, config, source) == 0,
      "libpmem2 cannot map a temporary file");
  return pmem2_get_memcpy_fn(map);
}

void measure(const bench::Arguments& arguments) {
  const std::uint64_t total = arguments.number("total");
  const mf::Place& card = mf::find_place(arguments.text("place"));
  const mf::Buffer there(card, total), src = mf::pinned_buffer(card, total);
  const mf::Buffer near(arguments.text("peers"), total, {.prefault = true});
  for (std::uint64_t i = 0; i < total; ++i) src.data()[i] = std::byte(i * 2654435761U >> 13);
  const pmem2_memcpy_fn pmem2_memcpy = flushing_memcpy();

  for (const std::uint64_t size : arguments.numbers("size")) {
    const std::uint64_t count = total / size;
    const std::string what = mf::format_size(total) + " in copies of " + mf::format_size(size);
    mf::CardQueue queue(card, std::bit_ceil(std::clamp<std::uint64_t>(count, 2, 32768)));
    const auto each = [&](const auto& copy) {
      for (std::uint64_t at = 0; at + size <= total; at += size) copy(at);
    };
    const auto submit = [&] {
      std::uint64_t last = 0;
      each([&](auto at) {
        last = queue.copy(there.region().borrow(at, size), src.region().borrow(at, size));
      });
      return last;
    };

    const std::uint64_t before = allocations, descriptors = submit(), allocated = allocations - before;
    queue.wait();
    mf::copy(near, there).wait();
    bench::require(std::memcmp(near.data(), src.data(), count * size) == 0, "the card's bytes differ");
    const auto per_copy = [&](const char* unit, std::uint64_t sum) {
      bench::print_sample("submitting " + mf::format_size(size), "memferry", unit,
                          static_cast<double>(sum) / static_cast<double>(count));
    };
    per_copy("descriptors", descriptors);
    per_copy("allocations", allocated);

    const auto turn = [&](const std::string& who, const std::function<void()>& work) {
      return [=, name = "caller's CPU, " + what] {
        bench::print_sample(name, who, "cpu s", bench::timed(work).caller);
      };
    };
    const std::string to = " to " + near.place().name;
    bench::take_turns(
        arguments.number("rounds"),
        {turn("memferry", [&] { queue.wait(submit()); }),
         turn("memferry, by the engine",
              [&] {
                std::vector<mf::Transfer> batch;
                batch.reserve(count);
                // Backwards, or the Mover would join them into one.
                each([&](auto at) {
                  const std::uint64_t from = (count - 1) * size - at;
                  batch.push_back({there.region().borrow(from, size), src.region().borrow(from, size)});
                });
                mf::Mover::shared().copy(std::move(batch)).wait();
              }),
         turn("memcpy" + to,
              [&] { each([&](auto at) { std::memcpy(near.data() + at, src.data() + at, size); }); }),
         turn("libpmem2" + to,
              [&] { each([&](auto at) { pmem2_memcpy(near.data() + at, src.data() + at, size, 0); }); })});
  }
}

}  // namespace

void* operator new(std::size_t size) {
  ++allocations;
  if (void* memory = std::malloc(size)) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*size*/) noexcept { std::free(memory); }

int main(int count, char** words) { return bench::run(count, words, measure); }
