#include "memferry/memory/region.hpp"

#include "memferry/base/error.hpp"

namespace memferry {

const Place& host_place() {
  static const auto* const place = new Place{.name = "host", .kind = "host", .addressable = true};
  return *place;
}

Region Region::slice(std::uint64_t start, std::uint64_t length) const {
  if (start > size || length > size - start) {
    throw Error::invalid(std::to_string(length) + " bytes from byte " + std::to_string(start) +
                         " reach outside a region of " + std::to_string(size));
  }
  Region part = borrow(start, length);
  part.owner = owner;
  return part;
}

}  // namespace memferry
