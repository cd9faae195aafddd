#include "move/packed/legs.hpp"

#include <algorithm>
#include <cstring>

#include "codec/chunks.hpp"
#include "memferry/codec/842.hpp"
#include "move/device/driver.hpp"
#include "move/device/watcher.hpp"
#include "move/packed/building.hpp"
#include "move/packed/fetch.hpp"
#include "move/packed/kernels.hpp"
#include "move/packed/store.hpp"

namespace memferry::packed {
namespace {

constexpr std::uint64_t kLegChunk = kDefaultChunkSize, kLegStep = kChunksAtOnce * kLegChunk;

using framing::count_of;

template <class T>
Region region_of(std::vector<T>& items) {
  return Region::of(std::as_writable_bytes(std::span(items)));
}

// A callback that goes on with `next` after a success. Any error ends in `done`.
Done then(const Done& done, std::function<void()> next) {
  return [done, next = std::move(next)](const Result& result) {
    if (const Result error = result ? result : attempt(next)) done(error);
  };
}

// One launch, on a queue of its own: a leg has too few chunks to fill a large GPU, so several run at once.
struct Launch {
  // Call it on a worker.
  void prepare(const Leg& leg) {
    const device::Busy busy;
    kernel = kernel_for(leg.transfer);
    queue = leg.device->context().make_queue();
  }

  std::shared_ptr<const device::Kernel> kernel;
  std::unique_ptr<device::Queue> queue;
};

Error failed_chunk(std::uint64_t number, const std::string& source, std::string_view fault) {
  return framing::damaged(source,
                          "chunk " + std::to_string(number) + " does not decode, as " + std::string(fault));
}

// Stored chunks on their way to a device, which decodes them.
struct Delivery {
  std::shared_ptr<Leg> leg;
  std::string source;
  std::vector<StoredChunk> chunks;
  std::vector<DecodeTask> tasks;
  std::vector<u32> verdicts;
  std::vector<Transfer> uploads;
  Buffer memory;  // On the device. It holds the next four.
  Region input, task_table, verdict_table, scratch;
  Launch launch;

  // `wanted` counts in plain bytes, in which each chunk but the last has `chunk_size`.
  void lay_out(Extent wanted, std::uint64_t chunk_size) {
    std::uint64_t input_size = 0, scratch_size = 0;
    for (const auto& [number, packing, stored] : chunks) {
      const Extent plain{number * chunk_size, packing.plain_size};
      const std::uint64_t begin = std::max(plain.offset, wanted.offset),
                          end = std::min(plain.end(), wanted.end());
      tasks.push_back({.to = begin - wanted.offset,
                       .from = static_cast<u32>(input_size),
                       .stored_size = packing.stored_size,
                       .plain_size = packing.plain_size,
                       .skip = static_cast<u32>(begin - plain.offset),
                       .take = static_cast<u32>(end - begin),
                       .item_size = packing.shuffle,
                       .scratch = static_cast<u32>(scratch_size),
                       .raw = packing.method == Method::raw});
      input_size += round_up(stored.size, 8);
      if (packing.shuffle > 1) scratch_size += plain.size;
    }
    verdicts.resize(tasks.size());
    const std::uint64_t verdicts_at = input_size + region_of(tasks).size;
    const std::uint64_t scratch_at = round_up(verdicts_at + region_of(verdicts).size, 8);
    // Of few sizes, so that the pool has one. The scratch is never empty, since it is an argument.
    memory = leg->device->allocate(round_up(scratch_at + scratch_size + 1, MiB));
    input = memory.region().borrow(0, input_size);
    task_table = memory.region().borrow(input_size, region_of(tasks).size);
    verdict_table = memory.region().borrow(verdicts_at, region_of(verdicts).size);
    scratch = memory.region().borrow(scratch_at, scratch_size + 1);
    for (std::size_t i = 0; i < chunks.size(); ++i) {
      uploads.push_back({input.borrow(tasks[i].from, chunks[i].stored.size), Region::of(chunks[i].bytes())});
    }
    uploads.push_back({task_table, region_of(tasks)});
    leg->crossed = verdicts_at;
    launch.prepare(*leg);
  }

  void enqueue() const {
    // So that a launch which does nothing cannot pass for a good one.
    launch.queue->fill(verdict_table, std::byte{0xFF});
    launch.queue->launch(*launch.kernel, {tasks.size(), kLanes},
                         {input, task_table, leg->transfer.dst, scratch, verdict_table});
  }

  void judge() const {
    for (std::size_t i = 0; i < verdicts.size(); ++i) {
      if (verdicts[i] != DECODED) throw failed_chunk(chunks[i].number, source, describe_verdict(verdicts[i]));
    }
  }
};

void deliver(const std::shared_ptr<Delivery>& delivery, const Done& done) {
  const Done judge = then(done, [=] {
    delivery->judge();
    done(std::nullopt);
  });
  const Done fetch_verdicts = then(done, [=] {
    delivery->leg->cross({{region_of(delivery->verdicts), delivery->verdict_table}}, judge);
  });
  const Done run = then(done, [=] {
    device::run_on(
        *delivery->launch.queue, [&] { delivery->enqueue(); }, fetch_verdicts);
  });
  delivery->leg->cross(std::move(delivery->uploads), run);
}

// Checks all that the device does not: a raw chunk's bytes, and that an 842 stream is the one the index
// means.
void make_fit_for_device(StoredChunk& chunk, const PackedBytes& bytes) {
  if (devices_decode(chunk.packing)) {
    if (chunk.packing.matches(chunk.bytes())) return;
    throw failed_chunk(chunk.number, bytes.name(), "it fails its checksum");
  }
  const Buffer plain(host_place(), chunk.packing.plain_size);
  const Decoding decoding{chunk.packing, chunk.bytes(), plain.span(), chunk.number};
  decode({&decoding, 1}, bytes.name());
  chunk.packing = {.plain_size = chunk.packing.plain_size, .stored_size = chunk.packing.plain_size};
  chunk.stored = plain.region();
}

// Plain bytes of a device, which encodes them.
struct Collection {
  std::shared_ptr<Leg> leg;
  std::vector<Encoded> table;  // The total, and then each chunk.
  Buffer memory;               // On the device. It holds the next three.
  Region scratch, output, device_table;
  Buffer stored;
  Launch launch;

  void lay_out() {
    const std::uint64_t room = round_up(leg->transfer.src.size, kLegChunk);
    table.resize(1 + room / kLegChunk);
    memory = leg->device->allocate(round_up(2 * room + region_of(table).size, MiB));
    scratch = memory.region().borrow(0, room);
    output = memory.region().borrow(room, room);
    device_table = memory.region().borrow(2 * room, region_of(table).size);
    launch.prepare(*leg);
  }

  void enqueue() const {
    const Region& plain = leg->transfer.src;
    launch.queue->fill(device_table, std::byte{0});
    launch.queue->launch(
        *launch.kernel, {table.size() - 1, kLanes},
        {plain, static_cast<u32>(plain.size), u32{kLegChunk}, scratch, output, device_table});
  }

  [[nodiscard]] Error impossible_result() const {
    return {ErrorKind::io, "the 842 encoder on " + leg->device->place().name + " gave an impossible result"};
  }

  [[nodiscard]] Transfer download() {
    const std::uint64_t total = table.front().size;
    const auto fits = [&](const Encoded& chunk) { return std::uint64_t{chunk.at} + chunk.size <= total; };
    if (total == 0 || total > output.size || !std::all_of(table.begin() + 1, table.end(), fits)) {
      throw impossible_result();
    }
    stored = Buffer(host_place(), round_up(total, MiB));
    leg->crossed = total + device_table.size;
    return {stored.region().borrow(0, total), output.borrow(0, total)};
  }

  void store_step(std::size_t step) const {
    const Region& dst = leg->transfer.dst;
    for (std::uint64_t at = step * kLegStep; at < std::min(dst.size, (step + 1) * kLegStep);
         at += kLegChunk) {
      const auto plain_size = static_cast<u32>(std::min(kLegChunk, dst.size - at));
      const Encoded& chunk = table[1 + at / kLegChunk];
      const std::span bytes = stored.span().subspan(chunk.at, chunk.size);
      const Method method = chunk.size == plain_size ? Method::raw : Method::ibm842;
      const Packing packing{method, 0, plain_size, chunk.size, framing::checksum_of(method, bytes)};
      if (!framing::is_possible(packing)) throw impossible_result();
      Store::of(dst).write_encoded(dst.borrow(at, plain_size), packing, bytes);
    }
  }

  void decode_step(std::size_t step) const {
    const Region& dst = leg->transfer.dst;
    std::vector<Chunk842> streams;
    for (std::uint64_t at = step * kLegStep; at < std::min(dst.size, (step + 1) * kLegStep);
         at += kLegChunk) {
      const std::span plain(dst.address() + at, std::min(kLegChunk, dst.size - at));
      const Encoded& chunk = table[1 + at / kLegChunk];
      if (chunk.size == plain.size()) {
        std::memcpy(plain.data(), stored.data() + chunk.at, chunk.size);
      } else {
        streams.push_back({plain, stored.span().subspan(chunk.at, chunk.size)});
      }
    }
    decode842(streams);
    for (const Chunk842& stream : streams) {
      if (stream.size == stream.out.size()) continue;
      throw failed_chunk(
          (stream.out.data() - dst.address()) / kLegChunk, "a copy from " + leg->device->place().name,
          stream.fault == Fault842::none ? describe_verdict(TOO_SHORT) : describe(stream.fault));
    }
  }
};

}  // namespace

void send_packed(const std::shared_ptr<Leg>& leg, const Done& done) {
  const PackedBytes& bytes = PackedBytes::of(leg->transfer.src);
  const Extent wanted{leg->transfer.src.offset, leg->transfer.src.size};
  const auto delivery = std::make_shared<Delivery>(Delivery{leg, bytes.name()});
  const auto prepare = [&bytes, wanted, delivery](std::vector<StoredChunk> chunks) {
    delivery->chunks = std::move(chunks);
    for (StoredChunk& chunk : delivery->chunks) make_fit_for_device(chunk, bytes);
    delivery->lay_out(wanted, bytes.chunk_size());
  };
  fetch(leg->errand, bytes, {wanted}, prepare, then(done, [=] { deliver(delivery, done); }));
}

void encode_and_send(const std::shared_ptr<Leg>& leg, const Done& done) {
  const std::span<const std::byte> plain(leg->transfer.src.address(), leg->transfer.src.size);
  const Buffer stored(host_place(), plain.size());
  const auto delivery = std::make_shared<Delivery>(Delivery{leg, "a copy to " + leg->device->place().name});
  delivery->chunks.resize(count_of(plain.size(), kLegChunk));
  const auto encode_step = [=](std::size_t step) {
    const std::uint64_t at = step * kLegStep, size = std::min(kLegStep, plain.size() - at);
    std::vector<Packing> packings(count_of(size, kLegChunk));
    codec_for(plain.subspan(at, size))
        .encode(stored.span().subspan(at, size), plain.subspan(at, size), kLegChunk, packings);
    for (std::uint64_t number = at / kLegChunk; const Packing& packing : packings) {
      delivery->chunks[number] = {number, packing,
                                  stored.region().slice(number * kLegChunk, packing.stored_size)};
      ++number;
    }
  };
  const auto lay_out = [=] { delivery->lay_out({0, plain.size()}, kLegChunk); };
  const Done send = then(done, [=] { deliver(delivery, done); });
  leg->errand.share(count_of(plain.size(), kLegStep), leg->threads, encode_step,
                    then(done, [=] { leg->errand.post(lay_out, send); }));
}

void receive_encoded(const std::shared_ptr<Leg>& leg, const Done& done) {
  const auto collection = std::make_shared<Collection>(Collection{leg});
  const auto unload_step = [collection,
                            stays_packed = is_packed(*leg->transfer.dst.place)](std::size_t step) {
    stays_packed ? collection->store_step(step) : collection->decode_step(step);
  };
  const Done unload = then(done, [=] {
    leg->errand.share(count_of(leg->transfer.dst.size, kLegStep), leg->threads, unload_step, done);
  });
  const Done fetch_chunks = then(done, [=] { leg->cross({collection->download()}, unload); });
  const Done fetch_table = then(done, [=] {
    leg->cross({{region_of(collection->table), collection->device_table}}, fetch_chunks);
  });
  const Done run = then(done, [=] {
    device::run_on(
        *collection->launch.queue, [&] { collection->enqueue(); }, fetch_table);
  });
  leg->errand.post([collection] { collection->lay_out(); }, run);
}

}  // namespace memferry::packed
