/// The contract between the Mover and whatever copies bytes. The Mover splits, orders and routes; an
/// engine only copies. tests/move/conformance.hpp holds every engine to this contract.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

#include "memferry/base/error.hpp"
#include "memferry/memory/region.hpp"
#include "memferry/move/layout.hpp"

namespace memferry {

/// Two regions of one size.
struct Transfer {
  Region dst, src;
};

enum class Operation {
  copy,      ///< No destination overlaps any other region of the batch.
  move,      ///< One transfer, whose ends may overlap, as with memmove.
  fill,      ///< Sets each destination to Batch::fill. The sources repeat the destinations.
  strided,   ///< Handles are arrays' first elements; offsets and sizes count the bytes of Batch::layout.
  prefault,  ///< Takes the pages of each destination, and keeps their bytes. The sources repeat them.
};

/// How a copy is shared among an engine's devices.
enum class Split {
  automatic,    ///< round_robin for a small batch, push_pull for a large one.
  round_robin,  ///< The whole batch on one device, the next batch on the next.
  push_pull,    ///< Half on the device nearest the source, half on the one nearest the destination.
  all,          ///< Evenly over every device.
};

/// Wishes about how a copy is done. They never change its result, and an engine ignores what it cannot use.
struct Hints {
  /// The most threads to copy with. 0: the planner's choice.
  unsigned threads = 0;

  Split split = Split::automatic;

  /// The NUMA nodes whose devices or CPUs should share the work. It overrides `split`.
  std::vector<unsigned> nodes;

  /// Whether the destination should end up in the CPU's cache. Unset: only if it is small.
  std::optional<bool> into_cpu_cache;

  /// The caller has other work, so it does only a tiny copy itself.
  bool background = false;

  /// Whether bytes cross a device's link compressed. Unset: only while that is measured to be faster.
  std::optional<bool> compress;
};

struct Speed {
  double bandwidth = 0;  ///< Bytes a second.
  double latency = 0;    ///< Seconds that the smallest batch or load takes.
};

struct Batch {
  Operation operation = Operation::copy;

  /// All between one pair of places, none empty, and none larger than Engine::piece_size() but for a move.
  /// The Mover keeps their bytes alive.
  std::vector<Transfer> transfers;

  std::byte fill{};
  std::shared_ptr<const Layout> layout;

  /// Once this is set, the engine should leave what it has not begun.
  std::stop_token stop;

  Hints hints;
};

struct Outcome {
  /// Transfers that are not known to be whole. The Mover routes them again.
  std::vector<Transfer> left;

  /// Why they are left, unless the batch was stopped.
  std::optional<Error> error;
};

using Completion = std::function<void(Outcome)>;

/// Any thread may call any member. An engine is destroyed only when it has no batch.
class Engine {
 public:
  virtual ~Engine() = default;

  /// The name that `engine=` takes and `memferry probe` prints, such as "cpu".
  [[nodiscard]] virtual std::string_view name() const noexcept = 0;

  /// How it works on this machine, and what a restriction here has cost it.
  [[nodiscard]] virtual std::string description() const = 0;

  /// Why it cannot run here and how to mend that, or nothing if it can.
  [[nodiscard]] virtual std::optional<std::string> why_unavailable() const { return std::nullopt; }

  /// Whether why_unavailable() loads a driver. The Mover then asks only when the engine is named.
  [[nodiscard]] virtual bool loads_driver() const noexcept { return false; }

  /// Whether it does `operation` from `src` to `dst` in one hop.
  [[nodiscard]] virtual bool serves(Operation operation, const Place& dst,
                                    const Place& src) const noexcept = 0;

  /// The largest transfer that it wants.
  [[nodiscard]] virtual std::uint64_t piece_size() const noexcept = 0;

  /// A guess at its speed, which the planner uses until it has a measurement.
  [[nodiscard]] virtual std::optional<Speed> nominal_speed() const noexcept { return std::nullopt; }

  /// Whether its copies keep cores from the program.
  [[nodiscard]] virtual bool takes_cores() const noexcept { return false; }

  /// Starts the batch and returns at once. Transfers may finish in any order. Calls `done` exactly once,
  /// on any thread, after its last access to either end and with no lock held, since `done` may submit.
  /// If it throws, it has started nothing and will not call `done`.
  virtual void submit(Batch batch, Completion done) = 0;
};

struct CpuEngineOptions {
  unsigned threads = 0;                 ///< 0: from the profile, or as many as the machine allows, up to 8.
  std::uint64_t non_temporal_from = 0;  ///< Batches this large bypass the CPU's cache. 0: from the profile.
};

/// "cpu": threads that copy between addressable places. They start with the first batch.
[[nodiscard]] std::shared_ptr<Engine> make_cpu_engine(CpuEngineOptions options = {});

struct FileEngineOptions {
  /// If false, or if io_uring is forbidden or MEMFERRY_IO_URING is 0, threads do the same job.
  bool io_uring = true;
};

/// "file": between files and addressable places. Cold ranges bypass the page cache; resident ones use it.
/// A finished write is visible to every reader of the file, but is durable only after fsync.
[[nodiscard]] std::shared_ptr<Engine> make_file_engine(FileEngineOptions options = {});

}  // namespace memferry
