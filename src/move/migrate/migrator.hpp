#pragma once

#include <stop_token>

#include "memferry/move/migrate.hpp"
#include "move/migrate/replacement.hpp"
#include "move/migrate/survey.hpp"

namespace memferry::detail {

/// The bytes that a thread moves at a time, of `total`.
[[nodiscard]] std::uint64_t piece_size_for(std::uint64_t total, unsigned threads) noexcept;

/// Does one migration: cuts it into pieces, and shares those among threads.
class Migrator {
 public:
  /// Throws for ranges that cannot be migrated, of which there must be at least one.
  Migrator(std::vector<Range> ranges, const Place& place, const MigrateOptions& options);

  /// Returns once all is done, with the error for the ticket. Call it once.
  [[nodiscard]] std::optional<Error> run(const std::stop_token& stop, MigrationReport& report);

 private:
  /// Bytes that fared alike.
  struct Outcome {
    Range bytes;
    Fate fate;
  };

  struct Piece {
    Stretch stretch;
    Replacement replacement;
    std::vector<Outcome> outcomes;  // Empty until it is done.
  };

  void prepare();
  void cut_into_pieces(const Stretch& stretch, bool replacing);
  void work(const std::stop_token& stop) noexcept;
  void move(Piece& piece);
  template <class Step>
  void attempt(Step step) noexcept;
  void fill_in(MigrationReport& report) const;
  [[nodiscard]] Error error_for(const MigrationReport& report) const;

  std::vector<Range> ranges_;
  const Place& place_;
  bool exclusive_;
  unsigned threads_;
  std::uint64_t total_ = 0, piece_size_ = 0;
  std::vector<Stretch> stretches_;
  std::vector<Piece> pieces_;
  Relocation relocation_;
  std::atomic<std::size_t> next_piece_{0}, not_replaced_{0};
  std::atomic<bool> failed_{false};
  std::optional<Error> failure_;  // Written by whoever sets failed_.
};

}  // namespace memferry::detail
