// sources: src/codec/*.cpp src/codec/842/[!r]*.cpp
// libraries: libhwy liblz4 libxxhash libzstd
// seeds: tests/codec/frames/*.mfz
#include <cstdio>
#include <cstdlib>

#include "codec/frame_trial.hpp"

// Each input is tried as it is, with its seals repaired, and with its index repaired too.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const auto input = std::as_bytes(std::span(data, size));
  for (int repairs = 0; repairs < 3; ++repairs) {
    std::vector<std::byte> frame(input.begin(), input.end());
    if (repairs != 0) memferry::testing::reseal(frame, repairs == 2);
    if (const char* failure = memferry::testing::try_frame(frame)) {
      std::fprintf(stderr, "%s\n", failure);
      std::abort();
    }
  }
  return 0;
}
