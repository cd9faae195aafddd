/// Reads a kernel's ports from its signature, and calls it.
#pragma once

#include <optional>
#include <ranges>
#include <tuple>
#include <utility>

#include "memferry/base/error.hpp"
#include "memferry/flow/out.hpp"

namespace memferry::detail {

template <class... Ts>
struct List {
  static constexpr std::size_t kSize = sizeof...(Ts);
};

template <class T>
inline constexpr bool kIsOut = false;
template <class T>
inline constexpr bool kIsOut<Out<T>> = true;

template <class T>
inline constexpr bool kIsOptional = false;
template <class T>
inline constexpr bool kIsOptional<std::optional<T>> = true;

template <class Result>
struct Returned : std::type_identity<List<Result>> {};
template <>
struct Returned<void> : std::type_identity<List<>> {};
template <class T>
struct Returned<std::optional<T>> : std::type_identity<List<T>> {};

// Sorts parameters into messages and ports.
template <class Messages, class Ports, class... Rest>
struct Sorted {
  using Parameters = Messages;
  using Outs = Ports;
};
template <class... Messages, class... Ports, class T, class... Rest>
struct Sorted<List<Messages...>, List<Ports...>, Out<T>&, Rest...>
    : Sorted<List<Messages...>, List<Ports..., T>, Rest...> {};
template <class... Messages, class... Ports, class Next, class... Rest>
struct Sorted<List<Messages...>, List<Ports...>, Next, Rest...>
    : Sorted<List<Messages..., Next>, List<Ports...>, Rest...> {
  static_assert(!kIsOut<std::remove_cvref_t<Next>>, "memferry: a kernel takes a port as Out<T>&");
  static_assert(sizeof...(Ports) == 0, "memferry: a kernel's messages come before its Out<T>& ports");
};

template <class R, class... Args>
struct Signature : Sorted<List<>, List<>, Args...> {
  using Result = std::remove_cvref_t<R>;
  using All = List<Args...>;
  static constexpr bool kTakesPorts = Signature::Outs::kSize != 0;
  using Outputs = std::conditional_t<kTakesPorts, typename Signature::Outs, typename Returned<Result>::type>;
  static_assert(!kTakesPorts || std::is_void_v<R>,
                "memferry: a kernel either returns its message or takes Out<T>& ports, not both");
};

template <class R, class... Args>
Signature<R, Args...> signature_of(R (*)(Args...));
template <class R, class Class, class... Args>
Signature<R, Args...> signature_of(R (Class::*)(Args...));
template <class R, class Class, class... Args>
Signature<R, Args...> signature_of(R (Class::*)(Args...) const);

template <class F>
concept Function = std::is_function_v<std::remove_pointer_t<F>>;
template <class F>
concept HasOneCall = requires {
  signature_of(&F::operator());
};
template <class F>
concept HasStart = requires {
  signature_of(&F::at_start);
};
template <class F>
concept HasEnd = requires {
  signature_of(&F::at_end);
};

template <class F>
auto call_signature() {
  if constexpr (Function<F>) {
    return decltype(signature_of(F())){};
  } else if constexpr (HasOneCall<F>) {
    return decltype(signature_of(&F::operator())){};
  } else {
    static_assert(HasOneCall<F>,
                  "memferry: a kernel has one signature; name its parameters' types, not auto");
    return Signature<void, int>{};
  }
}
template <class F>
using CallOf = decltype(call_signature<F>());

template <class F>
struct StartOf : Signature<void> {};
template <HasStart F>
struct StartOf<F> : decltype(signature_of(&F::at_start)) {};

template <class F>
struct EndOf : Signature<void> {};
template <HasEnd F>
struct EndOf<F> : decltype(signature_of(&F::at_end)) {};

template <class One, class Other>
struct SamePorts : std::conditional<One::kSize == 0, Other, One> {
  static_assert(One::kSize == 0 || Other::kSize == 0 || std::is_same_v<One, Other>,
                "memferry: at_start and at_end send the same types as their kernel, or nothing");
};

template <class F>
struct PortsOf {
  using Call = CallOf<F>;
  using Parameters = typename Call::Parameters;
  using Hooks = typename SamePorts<typename StartOf<F>::Outputs, typename EndOf<F>::Outputs>::type;
  using Outputs = typename SamePorts<typename Call::Outputs, Hooks>::type;
  static_assert(Parameters::kSize != 0 || Call::kTakesPorts || kIsOptional<typename Call::Result>,
                "memferry: a source returns std::optional<T>, empty at its end, or takes Out<T>& ports");
};

template <class F, class... Parameters, class... Outputs>
class BodyOf<F, List<Parameters...>, List<Outputs...>> final : public Body {
 public:
  template <class Code>
  BodyOf(std::in_place_t, Code&& code) : Body(&fire_once), code_(std::forward<Code>(code)) {}

  static Definition::Types input_types() { return {&kMessageType<std::remove_cvref_t<Parameters>>...}; }
  static Definition::Types output_types() { return {&kMessageType<Outputs>...}; }

  Outlet& outlet(std::size_t port) noexcept override {
    Outlet* found = nullptr;
    std::apply([&](auto&... outs) { ((found = port-- == 0 ? &outs.outlet_ : found), ...); }, outs_);
    return *found;
  }

  void at_start() override {
    if constexpr (HasStart<F>) call<StartOf<F>>([this](auto&... outs) { return code_.at_start(outs...); });
  }
  void at_end() override {
    if constexpr (HasEnd<F>) call<EndOf<F>>([this](auto&... outs) { return code_.at_end(outs...); });
  }

 private:
  using Call = CallOf<F>;

  // A failure must not pass through the kernel that pushed, which might catch it.
  static void fire_once(Callee& body, [[maybe_unused]] void* input) noexcept {
    auto& self = static_cast<BodyOf&>(body);
    try {
      if constexpr (sizeof...(Parameters) == 1) {
        self.template call<Call>(self.code_, message<Parameters>(input)...);
      } else if constexpr (sizeof...(Parameters) > 1) {
        self.call_with_each(static_cast<void**>(input), std::index_sequence_for<Parameters...>());
      } else if constexpr (kIsOptional<typename Call::Result>) {
        while (auto next = self.code_()) std::get<0>(self.outs_).push(std::move(*next));
      } else {
        self.template call<Call>(self.code_);
      }
    } catch (...) {
      self.fail();
    }
  }

  template <class Parameter>
  static Parameter&& message(void* at) noexcept {
    return static_cast<Parameter&&>(*static_cast<std::remove_cvref_t<Parameter>*>(at));
  }

  template <std::size_t... kPort>
  void call_with_each(void** messages, std::index_sequence<kPort...>) {
    call<Call>(code_, message<Parameters>(messages[kPort])...);
  }

  template <class Form, class Code, class... Messages>
  void call(Code&& code, Messages&&... messages) {
    if constexpr (Form::kTakesPorts) {
      std::apply([&](auto&... outs) { code(std::forward<Messages>(messages)..., outs...); }, outs_);
    } else if constexpr (std::is_void_v<typename Form::Result>) {
      code(std::forward<Messages>(messages)...);
    } else if constexpr (kIsOptional<typename Form::Result>) {
      if (auto result = code(std::forward<Messages>(messages)...))
        std::get<0>(outs_).push(std::move(*result));
    } else {
      std::get<0>(outs_).push(code(std::forward<Messages>(messages)...));
    }
  }

  std::tuple<Out<Outputs>...> outs_;
  F code_;
};

template <class F>
class DefinitionOf final : public Definition {
 public:
  using Made = BodyOf<F, typename PortsOf<F>::Parameters, typename PortsOf<F>::Outputs>;

  explicit DefinitionOf(F&& code)
      : Definition(Made::input_types(), Made::output_types()), code_(std::move(code)) {
    has_start = HasStart<F>;
  }

  /// Apart from the rest, since some types claim to be copyable and then fail to compile.
  void allow_copies() {
    if constexpr (std::is_copy_constructible_v<F>) {
      copy_ = [](const F& code) -> Body* { return new Made(std::in_place, code); };
      copyable = true;
    }
  }

  std::unique_ptr<Body> make_body(bool last) override {
    return std::unique_ptr<Body>(last ? new Made(std::in_place, std::move(code_)) : copy_(code_));
  }

 private:
  F code_;
  Body* (*copy_)(const F&) = nullptr;
};

/// A source of a range's items. `Range` is a reference if the range is the caller's, which is then copied
/// from.
template <class Range>
struct Items {
  using Item = std::ranges::range_value_t<Range>;

  void operator()(Out<Item>& out) {
    for (auto&& item : range) {
      if constexpr (requires { item.is_writable(); }) {
        if (item.is_writable()) {
          throw Error::invalid(
              "a stream with write_back cannot be a source, since it writes a tile back "
              "before later kernels have it; write the results in a sink");
        }
      }
      if constexpr (std::is_reference_v<Range> || std::ranges::view<Range>) {
        out.push(Item(std::forward<decltype(item)>(item)));
      } else {
        out.push(Item(std::move(item)));
      }
    }
  }

  Range range;
};

template <class State, class Step, class End, class = typename CallOf<Step>::All,
          class = typename CallOf<End>::All>
struct Stateful {
  static_assert(sizeof(State) == 0, "memferry: both functions of a stateful kernel take its State& first");
};
template <class State, class Step, class End, class Seen, class... Parameters, class... Ports>
struct Stateful<State, Step, End, List<State&, Parameters...>, List<Seen&, Ports...>> {
  auto operator()(Parameters... parameters) { return step(state, std::forward<Parameters>(parameters)...); }
  auto at_end(Ports... ports) { return end(state, ports...); }

  State state;
  Step step;
  End end;
};

}  // namespace memferry::detail
