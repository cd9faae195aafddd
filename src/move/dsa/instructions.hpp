// The x86 instructions that go with the device. Each is compiled for itself alone and used only where
// cpu_has() it, which on other CPUs is never.
#pragma once

#include <cstdint>
#include <cstdlib>

#if defined(__x86_64__)
#include <cpuid.h>
#include <x86intrin.h>
#endif

namespace memferry::dsa {

/// Bits of ECX in CPUID leaf 7.
enum class Feature : unsigned { waitpkg = 5, movdir64b = 28, enqcmd = 29 };

#if defined(__x86_64__)

inline bool cpu_has(Feature feature) noexcept {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0 &&
         (ecx >> static_cast<unsigned>(feature) & 1) != 0;
}

// Neither store waits for earlier ones, such as those to a batch's list or a record, hence the fences.
[[gnu::target("enqcmd")]] inline bool run_enqcmd(void* portal, const void* descriptor) noexcept {
  _mm_sfence();
  return _enqcmd(portal, descriptor) == 0;
}

[[gnu::target("movdir64b")]] inline void run_movdir64b(void* portal, const void* descriptor) noexcept {
  _mm_sfence();
  _movdir64b(portal, descriptor);
}

/// Rests the core until `status` is written, for a few microseconds at most.
[[gnu::target("waitpkg")]] inline void run_umwait(const volatile std::uint8_t& status) noexcept {
  constexpr unsigned kLightSleep = 1;  // C0.1, the quicker to wake.
  constexpr std::uint64_t kCycles = 10'000;
  _umonitor(const_cast<std::uint8_t*>(&status));
  if (__atomic_load_n(&status, __ATOMIC_RELAXED) == 0) _umwait(kLightSleep, __rdtsc() + kCycles);
}

#else

inline bool cpu_has(Feature /*feature*/) noexcept { return false; }
inline bool run_enqcmd(void* /*portal*/, const void* /*descriptor*/) noexcept { std::abort(); }
inline void run_movdir64b(void* /*portal*/, const void* /*descriptor*/) noexcept { std::abort(); }
inline void run_umwait(const volatile std::uint8_t& /*status*/) noexcept { std::abort(); }

#endif

}  // namespace memferry::dsa
