#include "memferry/memory/place_guard.hpp"

#include <utility>

namespace memferry::detail {

void* exchange_guard(void* next) noexcept {
  thread_local void* innermost = nullptr;
  return std::exchange(innermost, next);
}

}  // namespace memferry::detail
