// Times memferry::copy beside glibc's memcpy, in turns, and prints a line for each sample:
//     size who seconds process_cpu_seconds caller_cpu_seconds
// Usage: bench_copy ROUNDS SIZE...
#include <cstdio>
#include <cstring>
#include <ctime>
#include <numeric>

#include "memferry/memferry.hpp"

namespace mf = memferry;

namespace {

double seconds_on(clockid_t clock) {
  timespec now{};
  clock_gettime(clock, &now);
  return static_cast<double>(now.tv_sec) + static_cast<double>(now.tv_nsec) * 1e-9;
}

using Bytes = std::span<std::byte>;

// Not inlined, so that the compiler can neither know the size nor drop a repeated copy.
[[gnu::noinline]] void with_memcpy(Bytes dst, Bytes src) {
  std::memcpy(dst.data(), src.data(), dst.size());
  asm volatile("" ::: "memory");
}

[[gnu::noinline]] void with_memferry(Bytes dst, Bytes src) {
  mf::copy(dst, src).wait();
  asm volatile("" ::: "memory");
}

void sample(const char* who, void (*copy)(Bytes, Bytes), Bytes dst, Bytes src) {
  const std::uint64_t repeats = std::clamp<std::uint64_t>(512 * mf::MiB / dst.size(), 1, 2'000'000);
  const double wall = seconds_on(CLOCK_MONOTONIC), process = seconds_on(CLOCK_PROCESS_CPUTIME_ID);
  const double caller = seconds_on(CLOCK_THREAD_CPUTIME_ID);
  for (std::uint64_t i = 0; i < repeats; ++i) copy(dst, src);
  const auto each = [&](clockid_t clock, double start) {
    return (seconds_on(clock) - start) / static_cast<double>(repeats);
  };
  std::printf("%zu %s %.6e %.6e %.6e\n", dst.size(), who, each(CLOCK_MONOTONIC, wall),
              each(CLOCK_PROCESS_CPUTIME_ID, process), each(CLOCK_THREAD_CPUTIME_ID, caller));
}

void measure(std::uint64_t size, std::uint64_t rounds) {
  const mf::Buffer dst("local", size, {.prefault = true}), src("local", size);
  for (std::uint64_t i = 0; i < size; ++i) src.data()[i] = std::byte(i * 2654435761U >> 13);
  std::memset(dst.data(), 0, size);
  with_memferry(dst.span(), src.span());
  if (std::memcmp(dst.data(), src.data(), size) != 0)
    throw mf::Error::invalid("the copy differs from its source");
  for (std::uint64_t round = 0; round < rounds; ++round) {
    sample("memferry", with_memferry, dst.span(), src.span());
    sample("memcpy", with_memcpy, dst.span(), src.span());
  }
}

}  // namespace

int main(int count, char** arguments) {
  try {
    for (int i = 2; i < count; ++i) measure(mf::parse_size(arguments[i]), mf::parse_size(arguments[1]));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
