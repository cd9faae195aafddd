/// Kernels, and the chains that `>>` makes of them.
///
/// A *kernel* is a lambda, function or function object, whose signature gives its ports:
///
///     std::optional<T> ()           a source, called until it returns nothing
///     void (Out<T>&...)             a source, called once
///     U (T), std::optional<U> (T)   one message out for each one in, or at most one
///     void (T, Out<U>&...)          any number, on any of the ports
///     void (T)                      a sink
///     ... (A, B, ...)               several inputs: it takes one message from each, and ends with the first
///
/// A range, such as a Stream, is a source too. A function object may also have at_start() and at_end(),
/// which return a message or take its ports in the same way. A *replica* is one running copy of a kernel;
/// it is never called twice at once, so its state needs no lock.
#pragma once

#include <string_view>

#include "memferry/flow/detail/kernel_body.hpp"

namespace memferry {

/// Kernels that are joined, taking `In` and sending `Sent`. Either is void where there is no port.
template <class In, class Sent>
struct [[nodiscard("a chain does nothing until it is added to a Graph with +=")]] Chain {
  using Input = In;
  using Output = Sent;
  detail::Wiring wiring;
};

namespace detail {

struct SeveralPorts;

template <class Ports>
struct OnlyPort : std::conditional<Ports::kSize == 0, void, SeveralPorts> {};
template <class T>
struct OnlyPort<List<T>> : std::remove_cvref<T> {};

template <std::size_t kPort, class... Ts>
auto port_at(List<Ts...>) {
  static_assert(kPort < sizeof...(Ts), "memferry: the kernel has no such port; ports count from 0");
  return std::remove_cvref<std::tuple_element_t<std::min(kPort, sizeof...(Ts)), std::tuple<Ts..., int>>>();
}

template <class F>
inline constexpr bool kIsItems = false;
template <class Range>
inline constexpr bool kIsItems<Items<Range>> = true;

template <class T>
using CodeOf = std::conditional_t<std::ranges::input_range<T>, Items<T>, std::decay_t<T>>;

}  // namespace detail

/// A name for one kernel, by which several chains can reach it. Copies name the same kernel, whereas a bare
/// lambda makes a new kernel each time that it is mentioned.
template <class F>
class Kernel {
  using Inputs = typename detail::PortsOf<F>::Parameters;
  using Outputs = typename detail::PortsOf<F>::Outputs;

 public:
  using Input = typename detail::OnlyPort<Inputs>::type;
  using Output = typename detail::OnlyPort<Outputs>::type;

  /// `name` is for errors, drawings and traces. A range that is an lvalue must outlive the run.
  template <class Code, std::enable_if_t<!std::is_same_v<std::remove_cvref_t<Code>, Kernel>, int> = 0>
  explicit Kernel(Code&& code, std::string_view name = {})
      : definition_(new detail::DefinitionOf<F>(make_code(std::forward<Code>(code)))) {
    definition_->name = name;
  }

  /// `count` replicas, each a copy, among which the messages are shared. With 0 there is one, which has
  /// so little to do that its producers should run it.
  Kernel operator*(std::int64_t count) const {
    static_assert(!detail::kIsItems<F>,
                  "memferry: replicas cannot share a range; replicate the kernel after it");
    static_cast<detail::DefinitionOf<F>&>(*definition_).allow_copies();
    definition_->replicas = count;
    return *this;
  }

  /// Makes the replicas send what one replica would, in the same order.
  Kernel ordered() const {
    static_assert(Inputs::kSize != 0 && Outputs::kSize != 0,
                  "memferry: only a kernel with inputs and outputs can be ordered");
    definition_->ordered = true;
    return *this;
  }

  /// Sends messages whose `key(message)` is equal to the same replica, in order. The key needs a std::hash.
  /// Several workers may call `key` at once.
  template <class Key>
  Kernel by_key(Key key) const {
    static_assert(Inputs::kSize == 1, "memferry: only a kernel with one input can be split by key");
    if constexpr (Inputs::kSize == 1) {
      definition_->hash_key = [key = std::move(key)](const void* message) {
        const auto& value = std::invoke(key, *static_cast<const Input*>(message));
        return std::hash<std::remove_cvref_t<decltype(value)>>()(value);
      };
    }
    return *this;
  }

  /// Lets `messages` wait in each queue into this kernel, or lets the queue grow by chunks to `grow_to`.
  /// By default a queue holds about a millisecond of work, between 4 and 1024 messages.
  Kernel capacity(std::int64_t messages, std::optional<std::int64_t> grow_to = std::nullopt) const {
    definition_->capacity = messages;
    definition_->grow_to = grow_to;
    return *this;
  }

  /// The kernel with one of its several inputs, or outputs, chosen for `>>`.
  template <std::size_t kPort>
  Chain<typename decltype(detail::port_at<kPort>(Inputs()))::type, Output> input() const {
    return {{definition_, kPort, 0}};
  }
  template <std::size_t kPort>
  Chain<Input, typename decltype(detail::port_at<kPort>(Outputs()))::type> output() const {
    return {{definition_, 0, kPort}};
  }

  Chain<Input, Output> chain() const { return {{definition_, 0, 0}}; }

 private:
  template <class Code>
  static F make_code(Code&& code) {
    if constexpr (std::ranges::input_range<Code>) {
      return F{std::forward<Code>(code)};
    } else {
      return std::forward<Code>(code);
    }
  }

  std::shared_ptr<detail::Definition> definition_;
};

template <class Code>
Kernel(Code&&, std::string_view = {}) -> Kernel<detail::CodeOf<Code>>;
template <class F>
Kernel(Kernel<F>) -> Kernel<F>;

/// A kernel that calls `step(state, ...)` for each message, and `end(state, ...)` after the last.
/// Either may send, as any kernel does. Each replica has its own copy of `state`.
template <class State, class Step, class End>
[[nodiscard]] auto stateful(State state, Step step, End end, std::string_view name = {}) {
  return Kernel(detail::Stateful<State, Step, End>{std::move(state), std::move(step), std::move(end)}, name);
}

namespace detail {

template <class T>
inline constexpr bool kIsKernel = false;
template <class F>
inline constexpr bool kIsKernel<Kernel<F>> = true;

template <class T>
inline constexpr bool kIsChain = false;
template <class In, class Sent>
inline constexpr bool kIsChain<Chain<In, Sent>> = true;

// The operators are global so that they apply to bare lambdas, and must capture no other type's.
// The language has no trait for that, but GCC and Clang each name lambdas in a way of their own.
template <class T>
consteval bool is_lambda() {
  const std::string_view name = __PRETTY_FUNCTION__;
  return (name.find("<lambda(") != name.npos && name.ends_with(")>]")) ||
         (name.find("(lambda at ") != name.npos && name.ends_with(")]"));
}

template <class T>
concept Lambda = std::is_class_v<std::remove_cvref_t<T>> && is_lambda<std::remove_cvref_t<T>>();
template <class T>
concept Declared = kIsKernel<std::remove_cvref_t<T>> || kIsChain<std::remove_cvref_t<T>>;
template <class T>
concept MarksAGraph = Declared<T> || Lambda<T>;
template <class T>
concept Operand =
    MarksAGraph<T> || Function<std::decay_t<T>> || HasOneCall<std::decay_t<T>> || std::ranges::input_range<T>;

template <class T>
auto chain_of(T&& part) {
  if constexpr (kIsChain<std::remove_cvref_t<T>>) {
    return std::forward<T>(part);
  } else if constexpr (kIsKernel<std::remove_cvref_t<T>>) {
    return part.chain();
  } else {
    return Kernel<CodeOf<T>>(std::forward<T>(part)).chain();
  }
}

template <class Sent, class Taken>
constexpr void check_edge() {
  if constexpr (std::is_void_v<Sent>) {
    static_assert(!std::is_void_v<Sent>, "memferry: the kernel on the left of >> sends nothing");
  } else if constexpr (std::is_void_v<Taken>) {
    static_assert(!std::is_void_v<Taken>, "memferry: the kernel on the right of >> takes nothing");
  } else if constexpr (std::is_same_v<Sent, SeveralPorts>) {
    static_assert(!std::is_same_v<Sent, SeveralPorts>,
                  "memferry: the kernel on the left of >> has several outputs; choose one with output<N>()");
  } else if constexpr (std::is_same_v<Taken, SeveralPorts>) {
    static_assert(!std::is_same_v<Taken, SeveralPorts>,
                  "memferry: the kernel on the right of >> has several inputs; choose one with input<N>()");
  } else {
    static_assert(std::is_same_v<Sent, Taken>,
                  "memferry: the type sent on the left of >> is not the type taken on its right");
  }
}

template <class First, class... Rest>
struct CommonPort : std::conditional<(std::is_same_v<First, Rest> && ...), First, void> {};

template <class First, class... Rest>
Wiring side_by_side(First&& first, const Rest&... rest) {
  (first.wiring.beside(rest.wiring), ...);
  return std::move(first.wiring);
}

template <class Part>
using ChainOf = decltype(chain_of(std::declval<Part>()));

}  // namespace detail

/// Fan-out: `source >> broadcast(a, b >> c)` gives each branch a copy of every message. The port may also
/// be joined to further broadcasts. If all branches send one type, the chain can go on, with all of it.
template <detail::Operand... Branches>
auto broadcast(Branches&&... branches) {
  using In = typename detail::CommonPort<typename detail::ChainOf<Branches>::Input...>::type;
  using Sent = typename detail::CommonPort<typename detail::ChainOf<Branches>::Output...>::type;
  Chain<In, Sent> all{detail::side_by_side(detail::chain_of(std::forward<Branches>(branches))...)};
  if constexpr (std::is_void_v<In> || std::is_same_v<In, detail::SeveralPorts>) {
    static_assert(sizeof...(Branches) == 0,
                  "memferry: each branch of a broadcast takes one and the same type");
  } else if constexpr (!std::is_copy_constructible_v<In>) {
    static_assert(sizeof...(Branches) == 0,
                  "memferry: a broadcast copies its messages; send a std::shared_ptr to one that cannot be");
  } else {
    all.wiring.broadcast([](void* to, const void* from) { ::new (to) In(*static_cast<const In*>(from)); });
  }
  return all;
}

/// Fan-in: `merge(a, b) >> sink` gives the sink the messages of both, each one's in order.
/// Joining several chains to one Kernel does the same.
template <detail::Operand... Branches>
auto merge(Branches&&... branches) {
  using Sent = typename detail::CommonPort<typename detail::ChainOf<Branches>::Output...>::type;
  static_assert(!std::is_void_v<Sent>, "memferry: each branch of a merge sends one and the same type");
  return Chain<void, Sent>{detail::side_by_side(detail::chain_of(std::forward<Branches>(branches))...)};
}

/// A hint that the traffic inside `chain` is heavy, so that its messages should stay on one core.
template <class In, class Sent>
Chain<In, Sent> group(Chain<In, Sent> chain) {
  chain.wiring.group();
  return chain;
}

inline namespace graph_operators {

template <detail::Operand Left, detail::Operand Right>
requires(detail::MarksAGraph<Left> || detail::MarksAGraph<Right>) auto operator>>(Left&& left,
                                                                                  Right&& right) {
  auto first = detail::chain_of(std::forward<Left>(left));
  const auto second = detail::chain_of(std::forward<Right>(right));
  detail::check_edge<typename decltype(first)::Output, typename decltype(second)::Input>();
  first.wiring.then(second.wiring);
  return Chain<typename decltype(first)::Input, typename decltype(second)::Output>{std::move(first.wiring)};
}

/// As Kernel::operator*.
template <detail::Lambda F>
[[nodiscard]] auto operator*(F&& code, std::int64_t count) {
  return Kernel<std::decay_t<F>>(std::forward<F>(code)) * count;
}

}  // namespace graph_operators
}  // namespace memferry

// A namespace with operators of its own hides these from two bare lambdas; repeat this line inside it.
using memferry::graph_operators::operator>>, memferry::graph_operators::operator*;
