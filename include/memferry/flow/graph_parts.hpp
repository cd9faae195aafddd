/// The three parts that decide how a Graph runs. Each can be replaced through RunOptions, and none can
/// change what the kernels compute.
///
///     Partitioner  which kernels belong together, and on which cores they start
///     Allocator    which queue joins two kernels, and where it lies
///     Schedule     whether a message is queued for its consumer's worker or followed by its producer's
#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "memferry/flow/link.hpp"

namespace memferry {

/// A graph without its code. Producers come before their consumers, feedback aside.
struct GraphShape {
  struct Node {
    std::string name;
    unsigned replicas;              ///< At least 1.
    std::optional<unsigned> group;  ///< The same for kernels of one memferry::group.
  };
  struct Edge {
    std::size_t from, to, message_bytes;
  };
  std::vector<Node> kernels;
  std::vector<Edge> edges;
};

class Partitioner {
 public:
  struct Share {
    unsigned group;               ///< Messages between kernels of one group should stay on their core.
    std::vector<unsigned> cores;  ///< Where each replica's worker starts.
  };

  virtual ~Partitioner() = default;

  /// A Share for each kernel, with cores counted from 0 and below `cores`.
  [[nodiscard]] virtual std::vector<Share> partition(const GraphShape& shape, unsigned cores) const = 0;

  /// Gives each core a run of neighbouring kernels, keeps a group on one, and spreads a kernel's replicas.
  [[nodiscard]] static const Partitioner& standard() noexcept;
};

class Allocator {
 public:
  struct Request {
    const MessageType& type;
    std::size_t capacity;  ///< The most messages that the link will hold.
    std::size_t initial;   ///< How many to have room for at first, if the link can grow.
    unsigned producer_core, consumer_core;
  };

  virtual ~Allocator() = default;

  /// Called from any worker, when the first message has to wait between two replicas.
  [[nodiscard]] virtual std::unique_ptr<Link> make_link(const Request& request) const = 0;

  /// Makes Channels, which grow by chunks and lie near their consumers.
  [[nodiscard]] static const Allocator& standard() noexcept;
};

class Schedule {
 public:
  /// Where small messages come from one source, a graph times two ways by turns and keeps to the faster.
  enum class Trial { none, spread, one_core };

  /// What is known of an edge at this moment.
  struct Edge {
    /// The time that a message takes on each side, with the kernels that run there by following it.
    std::chrono::nanoseconds upstream, downstream;
    unsigned producers, consumers;  ///< Replicas.
    unsigned cores;                 ///< Executor::cores().
    bool core_at_hand;              ///< A core is idle, or the consumer has one.
    bool on_demand;                 ///< The consumer is `* 0`.
    bool grouped;                   ///< Both ends are in one group.
    bool in_cycle;
    Trial trial;  ///< The way to run now.
  };

  virtual ~Schedule() = default;

  /// Whether the producer's worker should run an idle consumer itself, instead of waking the consumer's.
  /// Any worker may ask, and does so again at least every 1024 messages.
  [[nodiscard]] virtual bool follows(const Edge& edge) const noexcept = 0;

  /// Whether a producer whose queue is full runs a consumer that is waiting for a core.
  /// If not, a worker with nothing to do also polls for some microseconds before it sleeps.
  [[nodiscard]] virtual bool helps() const noexcept = 0;

  /// Each replica has a worker that polls its queues. No kernel ever runs inside another's push.
  [[nodiscard]] static const Schedule& polling() noexcept;

  /// A worker follows each message through the graph. Only replicas are given to other cores.
  [[nodiscard]] static const Schedule& one_shot() noexcept;

  /// Workers and queues, but a producer helps when a queue is full, and follows into `* 0` and in a group.
  [[nodiscard]] static const Schedule& mixed() noexcept;

  /// As mixed(), but it follows wherever the measured work would not pay for another core, or none is free,
  /// and it heeds the trials.
  [[nodiscard]] static const Schedule& adaptive() noexcept;
};

}  // namespace memferry
