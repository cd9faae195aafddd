#include "move/card/session.hpp"

#include <algorithm>
#include <cerrno>

#include "memferry/base/error.hpp"
#include "memferry/base/size.hpp"

namespace memferry::card {
namespace {

// Persistent memory writes blocks of this size, so neighbours share none.
constexpr std::uint64_t kMediaBlock = 256;

}  // namespace

// A page that buffers share. It goes back to the driver with the last of those.
struct Session::Chunk {
  Buffer pages;
  std::map<std::uint64_t, std::uint64_t> free;  // Sizes by offset. No two touch.
};

struct Session::Share {
  Share(Session& in, std::shared_ptr<Chunk> of, Extent part)
      : session(in), chunk(std::move(of)), extent(part) {}
  Share(const Share&) = delete;

  ~Share() {
    if (session.inherited()) return;
    const std::lock_guard lock(session.chunks_mutex_);
    auto& free = chunk->free;
    if (const auto after = free.extract(extent.end())) extent.size += after.mapped();
    const auto at = free.emplace(extent.offset, extent.size).first;
    if (at == free.begin() || std::prev(at)->first + std::prev(at)->second != extent.offset) return;
    std::prev(at)->second += extent.size;
    free.erase(at);
  }

  Session& session;
  std::shared_ptr<Chunk> chunk;
  Extent extent;
};

struct Session::PinnedOwner {
  PinnedOwner(Session& in, Buffer memory) : session(in), buffer(std::move(memory)) {
    if (const int code = session.pin(buffer.region(), true, window)) {
      const char* advice = code == ENOSPC ? "; the driver's window_mib is the limit" : "; see ulimit -l";
      throw Error(
          ErrorKind::out_of_memory,
          Error::system(code, "cannot pin " + format_size(buffer.size()) + " for " + session.place_.name)
                  .what() +
              std::string(advice),
          code);
    }
    const std::lock_guard lock(session.pinned_lock_);
    session.pinned_[buffer.data()] = {buffer.data(), buffer.size(), window};
  }
  PinnedOwner(const PinnedOwner&) = delete;

  ~PinnedOwner() {
    if (session.inherited()) return;
    std::unique_lock lock(session.pinned_lock_);
    session.pinned_.erase(buffer.data());
    ++session.pinned_version_;
    lock.unlock();
    session.unpin(window);
  }

  Session& session;
  Buffer buffer;
  std::uint64_t window = 0;
};

Session::Session(const Place& place, std::unique_ptr<Port> port)
    : place_(place), port_(std::move(port)), page_size_(info().page_size) {}

Session& Session::of(const Region& region) {
  auto& session = *static_cast<Session*>(region.handle);
  if (!session.inherited()) return session;
  throw Error::invalid("this buffer at " + region.place->name +
                       " is from before a fork, and only the parent can use it; share it by name");
}

mfcard_info Session::info() const {
  mfcard_info info{};
  if (const int code = port_->request(MFCARD_INFO, &info)) throw Error::system(code, "cannot use the card");
  if (info.version == MFCARD_INTERFACE_VERSION) return info;
  throw Error(ErrorKind::unavailable, "the card's driver has interface " + std::to_string(info.version) +
                                          "; load the mfcard.ko of this release");
}

std::shared_ptr<Session::Share> Session::take_from(const std::shared_ptr<Chunk>& chunk, std::uint64_t size) {
  const auto found = std::ranges::find_if(chunk->free, [&](const auto& run) { return run.second >= size; });
  if (found == chunk->free.end()) return nullptr;
  auto share = std::make_shared<Share>(*this, chunk, Extent{found->first, size});
  auto rest = chunk->free.extract(found);
  rest.key() += size;
  if ((rest.mapped() -= size) != 0) chunk->free.insert(std::move(rest));
  return share;
}

Buffer Session::allocate(std::uint64_t size) {
  // A small buffer in its last page would keep all of them.
  if (size >= page_size_) return allocate_pages(size, 0);
  const std::uint64_t rounded = round_up(size, kMediaBlock);
  std::shared_ptr<Share> share;
  std::unique_lock lock(chunks_mutex_);
  std::erase_if(chunks_, [](const auto& chunk) { return chunk.expired(); });
  for (auto at = chunks_.begin(); !share && at != chunks_.end(); ++at) {
    if (const auto chunk = at->lock()) share = take_from(chunk, rounded);
  }
  if (!share) {
    // A scrub can take seconds.
    lock.unlock();
    const auto chunk = std::make_shared<Chunk>(Chunk{allocate_pages(page_size_, 0), {{0, page_size_}}});
    lock.lock();
    chunks_.push_back(chunk);
    share = take_from(chunk, rounded);
  }
  lock.unlock();
  Region region = share->chunk->pages.region().borrow(share->extent.offset, size);
  region.owner = std::move(share);
  return {std::move(region), nullptr};
}

Buffer Session::allocate_pages(std::uint64_t size, std::uint32_t flags) {
  mfcard_memory memory{.size = std::max<std::uint64_t>(size, 1), .flags = flags};
  const int code = port_->request(MFCARD_ALLOCATE, &memory);
  memory.size = size;
  if (code == 0) return adopt(memory);
  const std::string action = "cannot take " + format_size(size) + " of " + place_.name;
  if (code != ENOMEM) throw Error::system(code, action);
  throw Error(ErrorKind::out_of_memory,
              action + ", which has " + format_size(info().free_bytes) + " free, in pages of " +
                  format_size(page_size_),
              code);
}

Buffer Session::adopt(const mfcard_memory& memory) {
  const auto release = [freed = memory](Session* session) mutable {
    if (!session->inherited()) (void)session->port_->request(MFCARD_FREE, &freed);
  };
  const bool writable = (memory.flags & MFCARD_WRITABLE) != 0;
  return {{&place_, this, memory.address, memory.size, writable, std::shared_ptr<Session>(this, release)},
          nullptr};
}

Buffer Session::pinned_buffer(std::uint64_t size) {
  if (size == 0) return {"local", 0};
  auto owner = std::make_shared<PinnedOwner>(*this, Buffer("local", size));
  Region region = owner->buffer.region();
  std::byte* data = region.address();
  region.owner = std::move(owner);
  return {std::move(region), data};
}

Pinned Session::pinned_near(const std::byte* address) {
  const std::lock_guard lock(pinned_lock_);
  const auto after = pinned_.upper_bound(address);
  return after == pinned_.begin() ? Pinned{} : std::prev(after)->second;
}

int Session::pin(const Region& region, bool writable, std::uint64_t& window) noexcept {
  mfcard_pin pin{.address = reinterpret_cast<std::uintptr_t>(region.address()),
                 .size = region.size,
                 .flags = writable ? MFCARD_WRITABLE : 0};
  const int code = port_->request(MFCARD_PIN, &pin);
  window = pin.window;
  return code;
}

void Session::unpin(std::uint64_t window) noexcept {
  mfcard_pin pin{.window = window};
  (void)port_->request(MFCARD_UNPIN, &pin);
}

}  // namespace memferry::card
