#include <algorithm>

#include "chip.hpp"
#include "memferry/base/error.hpp"

namespace memferry::vlink {

using sim::Thread;

CacheLine::CacheLine()
    : chip_(Thread::caller().chip.shared_from_this()), address_(chip_->memory.allocate(kLineBytes, true)) {
  chip_->system.add(*this);
}

CacheLine::~CacheLine() {
  chip_->cores.unselect(*this);
  chip_->system.remove(*this);
}

void CacheLine::write(std::span<const std::byte> bytes) {
  if (bytes.empty() || bytes.size() > kPayloadBytes) {
    throw Error::invalid("a line carries 1 to 62 bytes, not " + std::to_string(bytes.size()));
  }
  chip_->caller().store(address_);
  std::ranges::copy(bytes, bytes_.begin());
  bytes_[kPayloadBytes] = static_cast<std::byte>(bytes.size());
}

bool CacheLine::is_empty() const {
  chip_->caller().load(address_);
  return bytes_[kPayloadBytes] == std::byte{0};
}

std::size_t CacheLine::read(std::span<std::byte> into) {
  if (is_empty()) return 0;
  const auto count = static_cast<std::size_t>(bytes_[kPayloadBytes]);
  if (count > into.size()) {
    throw Error::invalid("the line holds " + std::to_string(count) + " bytes, and there is room for " +
                         std::to_string(into.size()));
  }
  Thread& self = *Thread::running();
  self.load(address_);
  std::copy_n(bytes_.begin(), count, into.begin());
  self.store(address_);
  bytes_[kPayloadBytes] = std::byte{0};
  return count;
}

Endpoint vl_open(std::string_view name, Access access, Sharing sharing) {
  Thread& self = Thread::caller();
  self.sync();
  return self.chip.system.open(self.process, name, access, sharing);
}

void vl_close(Endpoint endpoint) {
  Thread& self = Thread::caller();
  self.sync();
  self.chip.system.close(self.process, endpoint);
}

void vl_unlink(std::string_view name) {
  Thread& self = Thread::caller();
  self.sync();
  self.chip.system.unlink(self.process, name);
}

bool vl_select(CacheLine& line) { return sim::System::select(Thread::caller(), line); }

Status vl_push(Endpoint endpoint) {
  Thread& self = Thread::caller();
  return self.chip.system.push(self, endpoint);
}

Status vl_fetch(Endpoint endpoint) {
  Thread& self = Thread::caller();
  return self.chip.system.fetch(self, endpoint);
}

Status spamer_register(Endpoint endpoint, std::span<CacheLine> ring) {
  Thread& self = Thread::caller();
  return self.chip.system.enrol(self, endpoint, ring);
}

Status vl_withdraw(Endpoint endpoint) {
  Thread& self = Thread::caller();
  return self.chip.system.withdraw(self, endpoint);
}

void wait_until(std::string_view what, const std::function<bool()>& attempt) {
  Thread::caller().wait([what] { return std::string(what); }, attempt);
}

}  // namespace memferry::vlink
