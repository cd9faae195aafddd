#include "memferry/move/mover.hpp"

#include <algorithm>
#include <utility>

#include "memferry/move/card.hpp"
#include "memferry/move/device.hpp"
#include "memferry/move/dsa.hpp"
#include "memferry/move/packed.hpp"
#include "memory/mapping.hpp"
#include "memory/pages.hpp"
#include "memory/pmem/media.hpp"
#include "move/cpu/kernels.hpp"
#include "move/durable.hpp"
#include "move/relay.hpp"

namespace memferry {
namespace {

// Below this, reading the process's memory map costs more than direct I/O could gain.
constexpr std::uint64_t kRecogniseFrom = 8 * MiB;

std::vector<std::shared_ptr<Engine>> every_engine() {
  const auto dsa = make_dsa_engine(), cpu = make_cpu_engine(), file = make_file_engine(),
             packed = make_packed_engine();
  const DeviceEngineOptions staging{{cpu, file, packed}};
  return {dsa, cpu, file, make_cuda_engine(staging), make_opencl_engine(staging), packed, make_card_engine()};
}

struct SharedMover {
  Mover mover{every_engine(), Profile::stored()};
};

PerProcess<SharedMover> shared_mover;

void require_writable(bool writable) {
  if (!writable) throw Error::invalid("the destination is read-only");
}

void check(const Region& dst, const Region& src) {
  if (dst.place == nullptr || src.place == nullptr) throw Error::invalid("a region has no place");
  require_writable(dst.writable);
  if (dst.size != src.size) {
    throw Error::invalid("the destination has " + std::to_string(dst.size) + " bytes and the source " +
                         std::to_string(src.size) + "; they must match");
  }
}

void check(const ArrayView& dst, const ArrayView& src) {
  require_writable(dst.writable);
  for (const ArrayView* array : {&dst, &src}) {
    const bool rows_fit =
        array->rows.empty() || (!array->shape.empty() && array->rows.size() == array->shape[0]);
    if (array->strides.size() != array->shape.size() || !rows_fit) {
      throw Error::invalid("an array needs a stride for each axis, and a row number for each row or none");
    }
  }
  if (dst.shape != src.shape || dst.item_size != src.item_size) {
    throw Error::invalid("the destination and the source must have the same shape and item size");
  }
}

bool overlap(const Region& one, const Region& other) {
  const File* file = File::of(one);
  const File* other_file = File::of(other);
  const bool one_space = (one.place->addressable && other.place->addressable) ||
                         (one.place == other.place && one.handle == other.handle) ||
                         (file != nullptr && other_file != nullptr && file->same_as(*other_file));
  const std::uint64_t start = detail::position_of(one), other_start = detail::position_of(other);
  return one_space && start < other_start + other.size && other_start < start + one.size;
}

// The caller must not be kept waiting for a disk.
bool on_disk(const std::byte* dst) {
  const auto mapping = pmem::mapping_at(dst);
  return mapping && mapping->granularity == Granularity::page;
}

bool runs_inline(const std::byte* dst, std::uint64_t bytes, const CopyOptions& options) {
  const std::uint64_t limit =
      options.hints.background ? detail::kBackgroundCopyLimit : detail::kInlineCopyLimit;
  return bytes <= limit && options.engine.empty() && options.after == nullptr &&
         !(detail::may_be_persistent(dst) && on_disk(dst));
}

// The ticket for bytes that the caller has written itself.
Ticket written_inline(const Region& dst) {
  if (detail::may_be_persistent(dst.address())) {
    pmem::Flusher flusher;
    flusher.add({dst.address(), dst.size});
    flusher.finish();
  }
  return {};
}

bool worth_recognising(const Region& region) {
  if (region.size < kRecogniseFrom || region.place != &host_place()) return false;
  return !page_in_memory(region.address() + region.size / 2) ||
         !page_in_memory(region.address() + region.size - 1);
}

// The same bytes as a range of the file that is mapped there, or else `region` itself.
// What a private mapping holds can be judged only when it is `settled`: no earlier copy is still writing to
// it.
Region as_file(const Region& region, File::Access access, bool always, bool settled) {
  if (!region.place->addressable || !(always || worth_recognising(region))) return region;
  const std::span bytes(region.address(), region.size);
  std::optional<FileMapping> mapping;
  try {
    mapping = FileMapping::find(bytes, access);
  } catch (const Error&) {
    // With no descriptor to spare, it is copied as memory.
  }
  if (!mapping || !(access == File::Access::read && settled ? mapping->file_holds(bytes) : mapping->shared()))
    return region;
  // A write would silently lengthen a file that was cut short.
  mapping->file().require_size(mapping->extent_of(bytes).end());
  return mapping->file().region(mapping->extent_of(bytes));
}

Region whole(const ArrayView& array) {
  return {&host_place(), array.data, 0, array.size_bytes(), array.writable, array.owner};
}

}  // namespace

Mover::Mover(std::vector<std::shared_ptr<Engine>> engines, Profile profile)
    : router_(std::make_unique<detail::Router>(std::move(engines), std::move(profile))) {}

Mover::~Mover() = default;

Mover& Mover::shared() { return shared_mover.get().mover; }

std::span<const std::shared_ptr<Engine>> Mover::engines() const noexcept { return router_->engines(); }

Plan Mover::plan(const Place& dst, const Place& src, std::uint64_t bytes) const {
  return plan(dst, {.place = &src, .size = bytes});
}

Plan Mover::plan(const Place& dst, const Region& src, const Hints& hints) const {
  if (src.place == nullptr) throw Error::invalid("a region has no place");
  return router_->plan(dst, src, hints);
}

Advice Mover::advise(const Place& dst, const Place& src) const { return router_->advise(dst, src); }

Ticket Mover::copy(const Region& dst, const Region& src, const CopyOptions& options) {
  check(dst, src);
  if (dst.place->addressable && src.place->addressable && runs_inline(dst.address(), dst.size, options)) {
    if (dst.size != 0) std::memmove(dst.address(), src.address(), dst.size);
    return written_inline(dst);
  }
  Transfer transfer{dst, src};
  if (!overlap(dst, src)) {
    const bool settled = options.after == nullptr || options.after->done();
    const detail::EngineSet allowed = router_->choose(options.engine);
    const bool only_as_file = router_->route(Operation::copy, *dst.place, *src.place, allowed).empty();
    if (!router_->route(Operation::copy, host_place(), file_place(), allowed).empty()) {
      transfer = {as_file(dst, File::Access::read_write, only_as_file, settled),
                  as_file(src, File::Access::read, only_as_file, settled)};
    }
  }
  const Operation operation = overlap(transfer.dst, transfer.src) ? Operation::move : Operation::copy;
  return start({operation, {transfer}}, {dst.owner, src.owner}, options);
}

Ticket Mover::copy(std::vector<Transfer> transfers, const CopyOptions& options) {
  for (const Transfer& transfer : transfers) check(transfer.dst, transfer.src);
  return start({.transfers = std::move(transfers)}, {}, options);
}

Ticket Mover::copy(const ArrayView& dst, const ArrayView& src, const CopyOptions& options) {
  check(dst, src);
  Layout layout = Layout::between(dst, src);
  if (layout.axes.empty() || dst.size_bytes() == 0) return copy(whole(dst), whole(src), options);
  if (overlap(Region::of(dst.hull()), Region::of(src.hull()))) {
    const Buffer buffer(host_place(), src.size_bytes());
    const ArrayView between{buffer.data(), src.item_size,
                            src.shape,     ArrayView::packed_strides(src.shape, src.item_size),
                            true,          buffer.region().owner};
    // The caller's ticket answers for both steps, so only it waits for a source that is lent.
    ArrayView source = src;
    source.owner = between.owner;
    const Ticket first = copy(between, source, options);
    Batch second{Operation::strided, {{whole(dst), whole(between)}}};
    second.layout = std::make_shared<Layout>(Layout::between(dst, between));
    return start(std::move(second), {src.owner}, {options.engine, &first, options.hints});
  }
  const std::byte* first = dst.rows.empty() ? dst.data : dst.data + layout.offsets_of(0).dst;
  if (runs_inline(first, dst.size_bytes(), options)) {
    copy_strided(layout, dst.data, src.data, {0, dst.size_bytes()});
    if (detail::may_be_persistent(first)) detail::persist_strided(layout, dst.data);
    return {};
  }
  Batch work{Operation::strided, {{whole(dst), whole(src)}}};
  work.layout = std::make_shared<Layout>(std::move(layout));
  return start(std::move(work), {}, options);
}

Ticket Mover::fill(const Region& dst, std::byte value, const CopyOptions& options) {
  check(dst, dst);
  if (dst.place->addressable && runs_inline(dst.address(), dst.size, options)) {
    std::fill_n(dst.address(), dst.size, value);
    return written_inline(dst);
  }
  return start({Operation::fill, {{dst, dst}}, value}, {}, options);
}

Ticket Mover::prefault(const Region& dst, const CopyOptions& options) {
  check(dst, dst);
  Batch work{Operation::prefault, {{dst, dst}}};
  if (router_->route(work.operation, *dst.place, *dst.place, router_->choose(options.engine)).empty()) {
    work.transfers.clear();
  }
  return start(std::move(work), {}, options);
}

Ticket Mover::start(Batch work, std::vector<std::shared_ptr<const void>> owners, const CopyOptions& options) {
  const detail::EngineSet allowed = router_->choose(options.engine);
  std::erase_if(work.transfers, [](const Transfer& transfer) { return transfer.dst.size == 0; });
  router_->require_routes(work, allowed);
  for (Transfer& transfer : work.transfers) {
    for (Region* region : {&transfer.dst, &transfer.src}) {
      // A batch mostly alternates between two owners.
      auto owner = std::exchange(region->owner, nullptr);
      const auto recent = std::span(owners).last(std::min<std::size_t>(2, owners.size()));
      const auto same = [&](const auto& kept) {
        return !kept.owner_before(owner) && !owner.owner_before(kept);
      };
      if (std::ranges::none_of(recent, same)) owners.push_back(std::move(owner));
    }
  }
  auto job = std::make_shared<detail::Job>(std::move(owners));
  work.hints = options.hints;
  work.stop = job->stop().get_token();
  detail::Router* router = router_.get();
  const detail::Done finish = detail::once_durable(work, [job, router](const detail::Result& result) {
    job->finish(result);
    router->job_ended();
  });
  router->job_began();
  if (options.after == nullptr) {
    router->run(std::move(work), allowed, finish);
  } else {
    options.after->on_done([=, work = std::move(work)](const detail::Result& before) mutable {
      before ? finish(before) : router->run(std::move(work), allowed, finish);
    });
  }
  return Ticket(std::move(job));
}

}  // namespace memferry
