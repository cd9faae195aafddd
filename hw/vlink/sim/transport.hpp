// One kind of queue, as the algorithm that moves *units* of a fixed size. message_queue.hpp adds the rest.
#pragma once

#include <memory>
#include <span>

#include "memferry/vlink/channel.hpp"
#include "parameters.hpp"

namespace memferry::vlink::sim {

/// One end. A call makes one attempt, and runs in a thread of the model.
class Port {
 public:
  virtual ~Port() = default;
  virtual bool try_put(std::span<const std::byte> unit) = 0;
  virtual bool try_take(std::span<std::byte> unit) = 0;

  /// No more is brought to this consumer. Returns whether try_take() may still find what was.
  virtual bool stop() { return false; }
};

class Transport {
 public:
  virtual ~Transport() = default;
  virtual std::unique_ptr<Port> open(Access access) = 0;
};

/// A queue whose ends keep nothing of their own.
class SharedTransport : public Transport, protected Port {
 public:
  std::unique_ptr<Port> open(Access /*access*/) final {
    return std::make_unique<End>(static_cast<Port&>(*this));
  }

 private:
  struct End final : Port {
    explicit End(Port& of) noexcept : queue(of) {}
    bool try_put(std::span<const std::byte> unit) override { return queue.try_put(unit); }
    bool try_take(std::span<std::byte> unit) override { return queue.try_take(unit); }
    Port& queue;
  };
};

/// `options.capacity` counts units.
using MakeTransport = std::unique_ptr<Transport>(Chip& chip, std::size_t unit, const QueueOptions& options);
MakeTransport make_lock_free, make_locked, make_own_channel, make_caf, make_virtual_link;

struct QueueKind {
  enum class Home { memory, caf, router, ideal_router };

  std::string_view name;
  MakeTransport* make;
  std::size_t largest_unit;
  Home home;
  std::optional<Predictor> predictor;
};

}  // namespace memferry::vlink::sim
