// sources: src/codec/842/[!r]*.cpp
// libraries: libhwy
// seeds: tests/codec/842/[!c]*.842
// The reference is left out: it only judges, and instrumented it would take most of the time.
#include <hwy/targets.h>

#include <cstdio>
#include <cstdlib>

#include "codec/842_trial.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const std::vector<std::int64_t> targets = hwy::SupportedAndGeneratedTargets();
  hwy::SetSupportedTargetsForTest(targets[size % targets.size()]);
  if (const char* failure = memferry::testing::try_842(std::as_bytes(std::span(data, size)))) {
    std::fprintf(stderr, "%s\n", failure);
    std::abort();
  }
  return 0;
}
