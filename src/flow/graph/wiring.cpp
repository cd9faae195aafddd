#include "memferry/flow/detail/graph_core.hpp"

namespace memferry::detail {
namespace {

template <class T>
void append(std::vector<T>& to, const std::vector<T>& more) {
  to.insert(to.end(), more.begin(), more.end());
}

}  // namespace

Definition::~Definition() = default;

Wiring::Wiring() = default;
Wiring::Wiring(const Wiring&) = default;
Wiring::Wiring(Wiring&&) noexcept = default;
Wiring& Wiring::operator=(const Wiring&) = default;
Wiring& Wiring::operator=(Wiring&&) noexcept = default;
Wiring::~Wiring() = default;

Wiring::Wiring(std::shared_ptr<Definition> kernel, unsigned input, unsigned output)
    : heads{{kernel.get(), input}}, tails{{kernel.get(), output}} {
  kernels.push_back(std::move(kernel));
}

void Wiring::then(const Wiring& next) {
  for (const End& from : tails) {
    for (const End& to : next.heads) wires.push_back({from, to});
  }
  absorb(next);
  tails = next.tails;
}

void Wiring::beside(const Wiring& other) {
  absorb(other);
  append(heads, other.heads);
  append(tails, other.tails);
}

void Wiring::broadcast(Copy copy) noexcept {
  for (End& head : heads) head.copy = copy;
}

void Wiring::group() {
  auto& members = groups.emplace_back();
  for (const auto& kernel : kernels) members.push_back(kernel.get());
}

void Wiring::absorb(const Wiring& other) {
  append(kernels, other.kernels);
  append(wires, other.wires);
  append(groups, other.groups);
}

}  // namespace memferry::detail
