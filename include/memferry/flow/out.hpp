#pragma once

#include <memory>

#include "memferry/flow/detail/graph_core.hpp"

namespace memferry {

namespace detail {
template <class, class, class>
class BodyOf;
}

/// An output port. A kernel takes it by reference, and may use it until it returns.
template <class T>
class Out {
 public:
  Out() = default;
  Out(const Out&) = delete;

  /// Waits while the consumer is too far behind. Throws ErrorKind::cancelled once the graph has stopped;
  /// let that pass.
  void push(T&& message) { outlet_.push(std::addressof(message)); }
  void push(const T& message) { push(T(message)); }

 private:
  template <class, class, class>
  friend class detail::BodyOf;
  detail::Outlet outlet_;
};

}  // namespace memferry
