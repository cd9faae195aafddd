#pragma once

#include <gtest/gtest.h>

#include "memferry/base/error.hpp"
#include "memferry/vlink/channel.hpp"

namespace vl = memferry::vlink;

/// Whether `work` throws an Error whose message has `part` in it.
inline testing::AssertionResult fails_with(std::string_view part, const std::function<void()>& work) {
  try {
    work();
  } catch (const memferry::Error& error) {
    if (std::string_view(error.what()).find(part) != std::string_view::npos)
      return testing::AssertionSuccess();
    return testing::AssertionFailure() << "it said: " << error.what();
  }
  return testing::AssertionFailure() << "it did not throw";
}

/// Runs `work` alone on `core`, and returns the cycles that it took.
inline std::uint64_t cycles_of(vl::Model& model, unsigned core, const std::function<void()>& work) {
  const std::uint64_t before = model.stats().cycles;
  model.spawn({.core = core}, work);
  model.run();
  return model.stats().cycles - before;
}

inline vl::Config few_cores(unsigned cores) {
  return vl::Config().set("cores", cores).set("llc.size", "64KiB");
}
