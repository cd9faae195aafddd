// Runs QEMU with the simulated card as a PCI device, and exits with its status.
//
//     qemu_card qemu-system-x86_64 ARGUMENT...
//
// It answers QEMU's x-pci-proxy-dev, so the guest's memory must be shared. That device is one function and
// delivers no interrupt without KVM. So the card has no SR-IOV here, and offers an MSI that never comes.
#include <linux/pci_regs.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <vector>

#include "memferry/base/error.hpp"
#include "memferry_card_interface.h"
#include "running_card.hpp"

namespace memferry::card_host {
namespace {

constexpr std::size_t kMostRegions = 8;
constexpr std::uint32_t kBarBytes = MFC_FUNCTIONS * MFC_WINDOW_BYTES;

enum class Command : std::int32_t {
  memory_map,
  reply,
  config_write,
  config_read,
  bar_write,
  bar_read,
  interrupt_descriptors,
  reset
};

struct Header {
  Command command;
  std::uint64_t size;
};

struct MemoryMap {
  std::array<std::uint64_t, kMostRegions> addresses, sizes, file_offsets;
};

struct ConfigAccess {
  std::uint32_t offset, value, size;
};

struct BarAccess {
  std::uint64_t address, value;
  std::uint32_t size;
};

struct Message {
  Header header{};
  union {
    MemoryMap map;
    ConfigAccess config;
    BarAccess bar;
  };
  std::vector<int> descriptors;
};

class ConfigSpace {
 public:
  ConfigSpace() {
    constexpr std::uint32_t kMsi = 0x40, kOtherMemoryController = 0x0580;
    define(PCI_VENDOR_ID, MFC_VENDOR_ID | MFC_DEVICE_ID << 16, 0);
    define(PCI_COMMAND, PCI_STATUS_CAP_LIST << 16,
           PCI_COMMAND_MEMORY | PCI_COMMAND_MASTER | PCI_COMMAND_INTX_DISABLE);
    define(PCI_CLASS_REVISION, kOtherMemoryController << 16, 0);
    define(PCI_BASE_ADDRESS_0, 0, -kBarBytes);
    define(PCI_CAPABILITY_LIST, kMsi, 0);
    define(kMsi, PCI_CAP_ID_MSI, PCI_MSI_FLAGS_ENABLE << 16);
    define(kMsi + PCI_MSI_ADDRESS_LO, 0, ~3U);
    define(kMsi + PCI_MSI_DATA_32, 0, 0xffff);
  }

  [[nodiscard]] std::uint32_t read(std::uint32_t offset) const {
    return offset / 4 < words_.size() ? words_[offset / 4] >> offset % 4 * 8 : 0;
  }

  void write(const ConfigAccess& access) {
    const std::uint32_t word = access.offset / 4, shift = access.offset % 4 * 8;
    if (word >= words_.size()) return;
    const std::uint32_t changed = writable_[word] & mask_of(access) << shift;
    words_[word] = (words_[word] & ~changed) | (access.value << shift & changed);
  }

  [[nodiscard]] static std::uint32_t mask_of(const ConfigAccess& access) {
    return access.size >= 4 ? ~0U : (1U << 8 * access.size) - 1;
  }

 private:
  void define(std::uint32_t offset, std::uint32_t value, std::uint32_t writable) {
    words_[offset / 4] = value;
    writable_[offset / 4] = writable;
  }

  std::array<std::uint32_t, PCI_CFG_SPACE_SIZE / 4> words_{}, writable_{};
};

class PciCard final : card_sim::Host {
 public:
  std::uint64_t answer(const Message& message) {
    switch (message.header.command) {
      case Command::memory_map:
        map_guest(message.map, message.descriptors);
        return 0;
      case Command::config_write: {
        const auto paused = card_.pause();
        config_.write(message.config);
        return 0;
      }
      case Command::config_read:
        return config_.read(message.config.offset) & ConfigSpace::mask_of(message.config);
      case Command::bar_write:
        card_.write(message.bar.address % kBarBytes, message.bar.value, message.bar.size);
        return 0;
      case Command::bar_read:
        return card_.read(message.bar.address % kBarBytes & ~7U) >> message.bar.address % 8 * 8;
      default:
        return 0;
    }
  }

 private:
  struct GuestMemory {
    std::uint64_t address;
    std::span<std::byte> bytes;
  };

  void map_guest(const MemoryMap& map, const std::vector<int>& descriptors) {
    const auto paused = card_.pause();
    for (const GuestMemory& region : regions_) munmap(region.bytes.data(), region.bytes.size());
    regions_.clear();
    for (std::size_t i = 0; i < descriptors.size(); ++i) {
      void* at = mmap(nullptr, map.sizes[i], PROT_READ | PROT_WRITE, MAP_SHARED, descriptors[i],
                      static_cast<off_t>(map.file_offsets[i]));
      if (at == MAP_FAILED) throw Error::system(errno, "cannot map the guest's memory");
      regions_.push_back({map.addresses[i], {static_cast<std::byte*>(at), map.sizes[i]}});
    }
  }

  [[nodiscard]] std::byte* find(std::uint64_t address) const {
    if ((config_.read(PCI_COMMAND) & PCI_COMMAND_MASTER) == 0) return nullptr;
    for (const GuestMemory& region : regions_) {
      if (address - region.address < region.bytes.size()) return &region.bytes[address - region.address];
    }
    return nullptr;
  }

  bool read(std::uint64_t address, std::span<std::byte> bytes) override {
    const std::byte* from = find(address);
    if (from != nullptr) std::memcpy(bytes.data(), from, bytes.size());
    return from != nullptr;
  }

  void write(std::uint64_t address, std::span<const std::byte> bytes) override {
    std::byte* to = find(address);
    if (to == nullptr) return;
    std::uint64_t word = 0;
    const bool may_complete = bytes.size() == sizeof word && address % sizeof word == 0;
    std::memcpy(may_complete ? &word : static_cast<void*>(to), bytes.data(), bytes.size());
    if (may_complete) std::atomic_ref(*reinterpret_cast<std::uint64_t*>(to)).store(word);
  }

  ConfigSpace config_;
  std::vector<GuestMemory> regions_;
  RunningCard card_{*this, ""};
};

// Returns false once QEMU has gone.
bool receive(int socket, Message& message) {
  alignas(cmsghdr) std::array<char, CMSG_SPACE(kMostRegions * sizeof(int))> control{};
  iovec into{&message.header, sizeof message.header};
  msghdr received{
      .msg_iov = &into, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
  if (recvmsg(socket, &received, MSG_WAITALL) != sizeof message.header) return false;
  const cmsghdr* rights = CMSG_FIRSTHDR(&received);
  const int* descriptors = rights != nullptr ? reinterpret_cast<const int*>(CMSG_DATA(rights)) : nullptr;
  const std::size_t count = rights != nullptr ? (rights->cmsg_len - CMSG_LEN(0)) / sizeof(int) : 0;
  message.descriptors.assign(descriptors, descriptors + count);
  const std::size_t size = message.header.size;
  if (size > sizeof message.map) throw Error::invalid("this QEMU's proxy device has another protocol");
  return size == 0 || recv(socket, &message.map, size, MSG_WAITALL) == static_cast<ssize_t>(size);
}

void serve(int socket) {
  PciCard card;
  for (Message message; receive(socket, message);) {
    const struct {
      Header header;
      std::uint64_t value;
    } reply{{Command::reply, sizeof reply.value}, card.answer(message)};
    for (const int descriptor : message.descriptors) close(descriptor);
    const Command command = message.header.command;
    if (command == Command::memory_map || command == Command::interrupt_descriptors) continue;
    if (send(socket, &reply, sizeof reply, MSG_NOSIGNAL) < 0) return;
  }
}

int run(std::vector<char*> command) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) != 0)
    throw Error::system(errno, "cannot make a socket");
  std::string option = "-device", device = "x-pci-proxy-dev,id=card,fd=" + std::to_string(ends[1]);
  command.insert(command.end(), {option.data(), device.data(), nullptr});
  const pid_t qemu = fork();
  if (qemu < 0) throw Error::system(errno, "cannot start QEMU");
  close(ends[qemu == 0 ? 0 : 1]);
  if (qemu == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    execvp(command[0], command.data());
    throw Error::system(errno, "cannot run " + std::string(command[0]));
  }
  serve(ends[0]);
  int status = 0;
  waitpid(qemu, &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

}  // namespace
}  // namespace memferry::card_host

int main(int count, char** words) {
  try {
    if (count > 1) return memferry::card_host::run({words + 1, words + count});
    std::fprintf(stderr, "usage: %s QEMU [ARGUMENT...]\n", words[0]);
    return 2;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
