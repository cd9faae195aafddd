// The suite that every engine must pass. An engine joins with one line:
//
//     INSTANTIATE_TEST_SUITE_P(Dsa, Conformance, Values(Subject{make_dsa_engine, host_site()}));
#pragma once

#include <functional>

#include "memferry/move/mover.hpp"
#include "support/support.hpp"

namespace memferry::testing {

/// A way to put bytes at a place and to look at them, without the engine under test.
struct Site {
  std::function<Region(const Bytes&)> store;
  std::function<Bytes(const Region&)> load;
};

/// An engine that copies between host memory and `site`, in both directions.
struct Subject {
  std::function<std::shared_ptr<Engine>()> make_engine;
  Site site;
  std::string (*why_absent)() = nullptr;  ///< For hardware that may be missing. Empty if it is there.
  std::uint64_t shrink = 1;  ///< Divides the large sizes, for an engine as slow as a simulation. At most 16.
};

class Conformance : public ::testing::TestWithParam<Subject> {
 protected:
  void SetUp() override {
    const std::string why = GetParam().why_absent != nullptr ? GetParam().why_absent() : "";
    if (!why.empty()) GTEST_SKIP() << why;
  }

  static int scaled(std::uint64_t size) { return static_cast<int>(size / GetParam().shrink); }
};

Site host_site();
Site file_site(bool cold);

/// A place that has no pointers, and the engine that reaches it.
Site vault_site();
std::shared_ptr<Engine> make_vault_engine();

/// `engine`, but once `good_bytes` have gone by, it spoils the rest of each batch and reports a failure.
std::shared_ptr<Engine> failing_after(std::uint64_t good_bytes, std::shared_ptr<Engine> engine);

/// `engine`, but it starts nothing until `open` is set. Set it before the Mover is destroyed.
std::shared_ptr<Engine> held_until(const Event& open, std::shared_ptr<Engine> engine);

}  // namespace memferry::testing
