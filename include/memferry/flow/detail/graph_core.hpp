/// Kernels and their wiring with the types erased, which is all that the runtime sees.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "memferry/flow/link.hpp"

namespace memferry::flow {
class Port;
class Replica;
}  // namespace memferry::flow

namespace memferry::detail {

/// What a push can call: the body of a kernel, or the runtime's way to one.
struct Callee {};

/// Runs a kernel once. `input` is the message, or an array of pointers to them if there are several.
/// The kernel may move from a message; the caller destroys it.
using Fire = void (*)(Callee& body, void* input) noexcept;

/// The part of an output port that every push touches.
struct Outlet {
  void push(void* message) {
    if (++sent < fused_until.load(std::memory_order_relaxed)) [[likely]] {
      call(*callee, message);
    } else {
      send(message);
    }
  }
  void send(void* message);

  std::uint64_t sent = 0;

  /// Below this count a push is a plain call of `callee`. Any thread may zero it to get attention.
  std::atomic<std::uint64_t> fused_until{0};
  void (*call)(Callee& callee, void* message) = nullptr;
  Callee* callee = nullptr;
  flow::Port* port = nullptr;
};

/// One replica's copy of a kernel's code and state.
class alignas(kApart) Body : public Callee {
 public:
  explicit Body(Fire how) noexcept : fire(how) {}
  Body(const Body&) = delete;
  virtual ~Body() = default;

  virtual Outlet& outlet(std::size_t port) noexcept = 0;
  virtual void at_start() {}
  virtual void at_end() {}

  /// Stops the graph with the exception that is being handled.
  void fail() noexcept;

  const Fire fire;
  flow::Replica* replica = nullptr;
};

/// A kernel as it was declared.
class Definition {
 public:
  using Types = std::vector<const MessageType*>;

  Definition(Types in, Types out) noexcept : inputs(std::move(in)), outputs(std::move(out)) {}
  virtual ~Definition();

  /// The `last` body takes the code; those before it copy it, which needs `copyable`.
  [[nodiscard]] virtual std::unique_ptr<Body> make_body(bool last) = 0;

  const Types inputs, outputs;
  std::string name;
  std::int64_t replicas = 1;
  std::optional<std::int64_t> capacity, grow_to;
  std::function<std::size_t(const void* message)> hash_key;
  bool ordered = false, copyable = false, has_start = false, used = false;
};

/// Part of a graph. `>>` joins its heads to what comes before, and its tails to what comes after.
class Wiring {
 public:
  using Copy = void (*)(void* to, const void* from);

  struct End {
    Definition* kernel;
    unsigned port;
    Copy copy = nullptr;  ///< Set on the heads of a broadcast.
  };
  struct Wire {
    End from, to;
  };

  Wiring();
  Wiring(std::shared_ptr<Definition> kernel, unsigned input, unsigned output);
  Wiring(const Wiring&);
  Wiring(Wiring&&) noexcept;
  Wiring& operator=(const Wiring&);
  Wiring& operator=(Wiring&&) noexcept;
  ~Wiring();

  void then(const Wiring& next);
  void beside(const Wiring& other);
  void broadcast(Copy copy) noexcept;
  void group();

  std::vector<std::shared_ptr<Definition>> kernels;  ///< Each as often as it was mentioned.
  std::vector<End> heads, tails;
  std::vector<Wire> wires;
  std::vector<std::vector<Definition*>> groups;

 private:
  void absorb(const Wiring& other);
};

}  // namespace memferry::detail
