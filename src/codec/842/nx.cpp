#include "codec/842/nx.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "codec/842/format.hpp"
#include "codec/842/nx_header.hpp"
#include "codec/842/tuned.hpp"
#include "memferry/base/size.hpp"

namespace memferry::x842 {
namespace {

using cryptodev::Direction;

constexpr std::size_t kNxAlignment = 128;
// No unit on pSeries takes more. Others take less, which only their output shows.
constexpr std::size_t kNxLimit = 64 * KiB;

class LinuxCalls final : public cryptodev::Calls {
 public:
  int open(const char* path, int flags) override { return ::open(path, flags); }
  int ioctl(int descriptor, unsigned long request, void* argument) override {
    return ::ioctl(descriptor, request, argument);
  }
  int close(int descriptor) override { return ::close(descriptor); }
};

cryptodev::Calls& linux_calls() {
  // Never destroyed, since threads may use it while the process exits.
  static auto& calls = *new LinuxCalls;
  return calls;
}

void run_on_cpu(Direction direction, std::span<Chunk842> chunks) {
  direction == Direction::encode ? tuned::encode(chunks) : tuned::decode(chunks);
}

}  // namespace

class NxOrCpu::Session {
 public:
  explicit Session(cryptodev::Calls& calls)
      : calls_(calls), descriptor_(calls.open("/dev/crypto", O_RDWR | O_CLOEXEC)) {}
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;

  ~Session() {
    if (id_) calls_.ioctl(descriptor_, cryptodev::kClose, &*id_);
    if (descriptor_ >= 0) calls_.close(descriptor_);
  }

  // The kernel may offer its software codec instead, which is slower than ours.
  bool reach_hardware() {
    cryptodev::Session session{};
    session.compression = cryptodev::k842;
    if (descriptor_ < 0 || calls_.ioctl(descriptor_, cryptodev::kOpen, &session) != 0) return false;
    id_ = session.id;
    cryptodev::SessionFacts facts{};
    facts.id = session.id;
    return calls_.ioctl(descriptor_, cryptodev::kAsk, &facts) == 0 &&
           std::strcmp(facts.compression.driver, "842-nx") == 0;
  }

  // Takes at most kMostChunks.
  void run(Direction direction, std::span<Chunk842> chunks) {
    std::vector<Chunk842*> offered;
    for (Chunk842& chunk : chunks) {
      chunk.fault = Fault842::no_room;
      if (suits(chunk)) offered.push_back(&chunk);
    }
    if (!offered.empty()) submit(direction, offered);
    for (Chunk842& chunk : chunks) {
      if (chunk.fault != Fault842::none) run_on_cpu(direction, {&chunk, 1});
    }
  }

 private:
  [[nodiscard]] bool suits(const Chunk842& chunk) const {
    return !chunk.in.empty() && chunk.in.size() % kWord == 0 && chunk.in.size() <= limit_ &&
           chunk.out.size() >= kWord && !has_nx_header(chunk.in);
  }

  // Clears the fault of each chunk that the unit completes.
  void submit(Direction direction, std::span<Chunk842* const> chunks) {
    std::array<std::uint32_t, cryptodev::kMostChunks> in_sizes{}, out_sizes{};
    std::array<std::int32_t, cryptodev::kMostChunks> results{};
    for (std::size_t i = 0; i < chunks.size(); ++i) {
      in_sizes[i] = static_cast<std::uint32_t>(chunks[i]->in.size());
      out_sizes[i] = static_cast<std::uint32_t>(std::min(limit_, round_down(chunks[i]->out.size(), kWord)));
    }
    // The kernel copies a chunk that crosses a page, and none does if strides are powers of two.
    const std::size_t stride = std::bit_ceil(
        std::max<std::size_t>({kNxAlignment, std::ranges::max(in_sizes), std::ranges::max(out_sizes)}));
    const std::size_t size = stride * chunks.size();
    staging_.resize(std::max(staging_.size(), 2 * size + stride));
    std::byte* const in = staging_.data() + -reinterpret_cast<std::uintptr_t>(staging_.data()) % stride;
    std::byte* const out = in + size;
    for (std::size_t i = 0; i < chunks.size(); ++i) std::ranges::copy(chunks[i]->in, in + i * stride);

    cryptodev::Work work{.id = *id_,
                         .direction = direction,
                         .in_size = static_cast<std::uint32_t>(size),
                         .out_size = static_cast<std::uint32_t>(size),
                         .in = in,
                         .out = out,
                         .count = static_cast<std::uint32_t>(chunks.size()),
                         .in_sizes = in_sizes.data(),
                         .out_sizes = out_sizes.data(),
                         .results = results.data()};
    if (calls_.ioctl(descriptor_, cryptodev::kRun, &work) != 0) return;
    for (std::size_t i = 0; i < chunks.size(); ++i) {
      if (results[i] == 0) deliver(direction, {out + i * stride, out_sizes[i]}, *chunks[i]);
    }
  }

  void deliver(Direction direction, std::span<const std::byte> output, Chunk842& chunk) {
    if (direction == Direction::encode && has_nx_header(output)) {
      // The input or the room was over this unit's limit. Only a lone group is a stream of all the input.
      const auto header = read_nx_header(output);
      if (!header) return;
      if (header->groups.size() > 1) {
        limit_ = std::min(limit_, header->groups.front().plain_size);
        return;
      }
      output = header->groups.front().stream;
    }
    const std::size_t size = direction == Direction::encode ? round_up(output.size(), kWord) : output.size();
    if (size > chunk.out.size()) return;
    std::ranges::fill(std::ranges::copy(output, chunk.out.data()).out, chunk.out.data() + size, std::byte{0});
    chunk.size = size;
    chunk.fault = Fault842::none;
  }

  cryptodev::Calls& calls_;
  int descriptor_;
  std::optional<std::uint32_t> id_;
  std::size_t limit_ = kNxLimit;
  std::vector<std::byte> staging_;
};

NxOrCpu::NxOrCpu() : NxOrCpu(linux_calls()) {}

NxOrCpu::NxOrCpu(cryptodev::Calls& calls) : calls_(calls) {
  if (auto session = borrow()) idle_.push_back(std::move(session));
  present_ = !idle_.empty();
}

NxOrCpu::~NxOrCpu() = default;

std::unique_ptr<NxOrCpu::Session> NxOrCpu::borrow() {
  if (const std::scoped_lock lock(mutex_); !idle_.empty()) {
    auto session = std::move(idle_.back());
    idle_.pop_back();
    return session;
  }
  auto session = std::make_unique<Session>(calls_);
  return session->reach_hardware() ? std::move(session) : nullptr;
}

void NxOrCpu::run(Direction direction, std::span<Chunk842> chunks) {
  auto session = present_ ? borrow() : nullptr;
  if (!session) return run_on_cpu(direction, chunks);
  for (std::size_t at = 0; at < chunks.size(); at += cryptodev::kMostChunks) {
    session->run(direction, chunks.subspan(at, std::min(cryptodev::kMostChunks, chunks.size() - at)));
  }
  const std::scoped_lock lock(mutex_);
  idle_.push_back(std::move(session));
}

}  // namespace memferry::x842
