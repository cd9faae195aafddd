#include <dlfcn.h>
#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/mman.h>

#include <cerrno>

#include "memory/pmem/store.hpp"
#include "move/card/port.hpp"

namespace memferry::card {
namespace {

class DriverPort final : public Port {
 public:
  explicit DriverPort(pmem::Descriptor device) : device_(std::move(device)) {}

  int request(unsigned long code, void* argument) noexcept override {
    return ioctl(device_.get(), code, argument) == 0 ? 0 : errno;
  }

  int map(MappedRing& ring) noexcept override {
    ring.memory = map(ring.info.memory_offset, ring.info.memory_size);
    if (ring.memory != nullptr) ring.registers = map(ring.info.doorbell_offset, MFC_WINDOW_BYTES);
    return ring.registers != nullptr ? 0 : errno;
  }

  void unmap(const MappedRing& ring) noexcept override {
    if (ring.memory != nullptr) munmap(ring.memory, ring.info.memory_size);
    if (ring.registers != nullptr) munmap(ring.registers, MFC_WINDOW_BYTES);
  }

  void ring_bell(const MappedRing& ring, std::uint32_t submitted) noexcept override {
#if defined(__x86_64__)
    // The caller may have written the source with non-temporal stores.
    asm volatile("sfence" ::: "memory");
#else
    asm volatile("dmb osh" ::: "memory");
#endif
    *reinterpret_cast<volatile std::uint64_t*>(ring.registers + MFC_REG_DOORBELL) = submitted;
  }

 private:
  [[nodiscard]] std::byte* map(std::uint64_t offset, std::size_t size) const noexcept {
    void* at =
        mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, device_.get(), static_cast<off_t>(offset));
    return at == MAP_FAILED ? nullptr : static_cast<std::byte*>(at);
  }

  pmem::Descriptor device_;
};

}  // namespace

std::unique_ptr<Port> open_driver(const std::string& device) {
  pmem::Descriptor opened(open(device.c_str(), O_RDWR | O_CLOEXEC));
  if (opened.get() >= 0) return std::make_unique<DriverPort>(std::move(opened));
  const int code = errno;
  if (code == EBUSY) throw Error(ErrorKind::unavailable, "every address space of the card is in use", code);
  if (code != ENOENT) throw Error::system(code, "cannot open " + device);
  throw Error(
      ErrorKind::unavailable,
      "there is no " + device + "; fit a card and load mfcard.ko, or name card:sim for its simulator");
}

std::unique_ptr<Port> open_simulator(const std::string& file) {
  Dl_info own{};
  dladdr(reinterpret_cast<void*>(&open_driver), &own);
  const auto path = std::filesystem::path(own.dli_fname).replace_filename("libmemferry_card_in_process.so");
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library != nullptr ? dlsym(library, "memferry_card_in_process") : nullptr;
  if (entry == nullptr) {
    throw Error(ErrorKind::unavailable, "the simulator cannot be loaded (" + std::string(dlerror()) +
                                            "); install Verilator, and build memferry again");
  }
  return std::unique_ptr<Port>(reinterpret_cast<decltype(&memferry_card_in_process)>(entry)(file));
}

}  // namespace memferry::card
