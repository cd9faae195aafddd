#pragma once

#include <mutex>

#include "base/condition.hpp"
#include "memferry/move/engine.hpp"
#include "move/job.hpp"
#include "move/packed/compression.hpp"
#include "move/parts.hpp"
#include "move/planner.hpp"

namespace memferry::detail {

/// Takes work of any size between any places to engines, and again to others when one fails.
class Router {
 public:
  Router(std::vector<std::shared_ptr<Engine>> engines, Profile profile, packed::ContestRules rules = {});

  /// Waits until each job that began has ended.
  ~Router();

  [[nodiscard]] std::span<const std::shared_ptr<Engine>> engines() const noexcept { return engines_; }

  /// The engine of that name, or all that can run if it is empty. Throws ErrorKind::unavailable.
  [[nodiscard]] EngineSet choose(std::string_view name) const;

  /// The indexes of the engines on the way: one, two with staging between them, or none.
  [[nodiscard]] std::vector<std::size_t> route(Operation operation, const Place& dst, const Place& src,
                                               EngineSet allowed) const;

  /// `src` may have only a place and a size.
  [[nodiscard]] Plan plan(const Place& dst, const Region& src, const Hints& hints) const;
  [[nodiscard]] Advice advise(const Place& dst, const Place& src) const;

  /// Throws ErrorKind::unavailable unless every transfer of `work` has a route.
  void require_routes(const Batch& work, EngineSet allowed) const;

  /// Does `work`, then calls `done` once. Requires routes.
  void run(Batch work, EngineSet allowed, const Done& done) noexcept;

  void job_began();
  void job_ended();

 private:
  /// Those of `allowed` that do it in one hop.
  [[nodiscard]] EngineSet able(Operation operation, const Place& dst, const Place& src,
                               EngineSet allowed) const;

  [[nodiscard]] Plan plain_plan(const Place& dst, const Place& src, std::uint64_t bytes) const;
  void run_between_two_places(Batch work, EngineSet allowed, const Done& done) noexcept;
  void submit(const EngineLink& link, Batch work, EngineSet allowed, const Done& done);

  std::vector<std::shared_ptr<Engine>> engines_;
  EngineSet available_;
  Planner planner_;
  mutable packed::Compression compression_;
  std::mutex mutex_;
  Condition idle_;
  std::size_t jobs_ = 0;  // Guarded by mutex_.
};

/// Transfers that continue each other at both ends become one. Requires at least one.
void join_neighbours(std::vector<Transfer>& transfers);

[[nodiscard]] Error cancelled_error();

}  // namespace memferry::detail
