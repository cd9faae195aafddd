#include <algorithm>
#include <cstring>
#include <utility>

#include "memferry/topology/machine.hpp"
#include "move/packed/fetch.hpp"
#include "move/packed/store.hpp"
#include "move/packed/workers.hpp"

namespace memferry {
namespace packed {
namespace {

// The plain bytes of a run. From a file, that makes a read long enough for a disk even if it has shrunk well.
constexpr std::uint64_t kRunInMemory = 512 * KiB, kRunInFile = 4 * MiB;

// Runs beyond one for each thread, which keep a disk busy while the others are decoded.
constexpr unsigned kReadsAhead = 4;

// Transfers that lie in a few neighbouring chunks, in order. One thread does them, so each chunk is decoded
// or encoded once, however many of them touch it.
using Run = std::vector<Transfer>;

const Region& packed_end(const Transfer& transfer) {
  return is_packed(*transfer.dst.place) ? transfer.dst : transfer.src;
}

// A chunk that one transfer wants whole is decoded in place. Any other is decoded aside and dealt out.
void unpack(std::span<const Transfer> run, const std::vector<StoredChunk>& chunks) {
  const PackedBytes& bytes = PackedBytes::of(run.front().src);
  const auto end_of = [](const Transfer& transfer) { return transfer.src.offset + transfer.src.size; };
  std::vector<Decoding> in_place;
  Buffer aside;
  for (const StoredChunk& chunk : chunks) {
    const Extent plain{chunk.number * bytes.chunk_size(), chunk.packing.plain_size};
    while (end_of(run.front()) <= plain.offset) run = run.subspan(1);
    Decoding decoding{chunk.packing, chunk.bytes(), {}, chunk.number};
    const auto& [dst, src] = run.front();
    const bool alone = run.size() == 1 || run[1].src.offset >= plain.end();
    if (alone && src.offset <= plain.offset && plain.end() <= end_of(run.front())) {
      decoding.plain = {dst.address() + (plain.offset - src.offset), plain.size};
      in_place.push_back(decoding);
      continue;
    }
    if (aside.size() == 0) aside = Buffer(host_place(), bytes.chunk_size());
    decoding.plain = aside.span().first(plain.size);
    decode({&decoding, 1}, bytes.name());
    for (const Transfer& part : run) {
      if (part.src.offset >= plain.end()) break;
      const std::uint64_t begin = std::max(part.src.offset, plain.offset),
                          end = std::min(end_of(part), plain.end());
      if (begin >= end) continue;
      std::memcpy(part.dst.address() + (begin - part.src.offset), &decoding.plain[begin - plain.offset],
                  end - begin);
    }
  }
  decode(in_place, bytes.name());
}

// A batch, which a few carriers work through, each with one run at a time.
class Packer : public std::enable_shared_from_this<Packer> {
 public:
  Packer(Batch batch, Completion done) : batch_(std::move(batch)), done_(std::move(done)) {
    std::ranges::sort(batch_.transfers, std::greater{}, [](const Transfer& transfer) {
      return std::pair(packed_end(transfer).handle, packed_end(transfer).offset);
    });
    std::uint64_t bytes = 0;
    for (const Transfer& transfer : batch_.transfers) bytes += transfer.dst.size;
    const bool from_file = packed_end(batch_.transfers.front()).place != &packed_place();
    const unsigned threads = batch_.hints.threads == 0 ? Machine::current().threads() : batch_.hints.threads;
    const unsigned wanted = threads + (from_file && batch_.hints.threads == 0 ? kReadsAhead : 0);
    run_size_ = std::clamp(bytes / wanted, kRunInMemory, from_file ? kRunInFile : kRunInMemory);
    carriers_ = std::min<std::uint64_t>(wanted, bytes / run_size_ + batch_.transfers.size());
  }

  void start() {
    for (std::size_t count = carriers_; count != 0; --count) carry({}, std::nullopt);
  }

 private:
  // Cuts the transfers at a multiple of the chunk size. Requires mutex_.
  Run take() {
    auto& transfers = batch_.transfers;
    if (transfers.empty()) return {};
    const Region first = packed_end(transfers.back());
    const std::uint64_t chunk = PackedBytes::of(first).chunk_size();
    const std::uint64_t end = first.offset / chunk * chunk + round_up(run_size_, chunk);
    Run run, rests;
    for (; !transfers.empty(); transfers.pop_back()) {
      const auto& [dst, src] = transfers.back();
      const Region& next = packed_end(transfers.back());
      if (next.handle != first.handle || next.offset >= end) break;
      const std::uint64_t size = std::min(next.size, end - next.offset), rest = next.size - size;
      run.push_back({dst.borrow(0, size), src.borrow(0, size)});
      if (rest != 0) rests.push_back({dst.borrow(size, rest), src.borrow(size, rest)});
    }
    transfers.insert(transfers.end(), rests.begin(), rests.end());
    return run;
  }

  void carry(const Run& last, const Result& result) {
    std::unique_lock lock(mutex_);
    if (result) outcome_.left.insert(outcome_.left.end(), last.begin(), last.end());
    if (!outcome_.error) outcome_.error = result;
    const bool stopped = outcome_.error || batch_.stop.stop_requested();
    const auto run = std::make_shared<const Run>(stopped ? Run() : take());
    if (run->empty() && --carriers_ == 0) {
      outcome_.left.insert(outcome_.left.end(), batch_.transfers.begin(), batch_.transfers.end());
      lock.unlock();
      return std::exchange(done_, nullptr)(std::move(outcome_));
    }
    lock.unlock();
    if (run->empty()) return;
    const Done next = [self = shared_from_this(), run](const Result& ended) { self->carry(*run, ended); };
    const auto& [dst, src] = run->front();
    if (is_packed(*dst.place)) return errand_.post([run] { Store::of(run->front().dst).write(*run); }, next);
    std::vector<Extent> wanted;
    for (const Transfer& transfer : *run) wanted.push_back({transfer.src.offset, transfer.src.size});
    const auto use = [run](const std::vector<StoredChunk>& chunks) { unpack(*run, chunks); };
    fetch(errand_, PackedBytes::of(src), std::move(wanted), use, next);
  }

  const Errand errand_;
  std::uint64_t run_size_ = 0;

  std::mutex mutex_;  // Guards the rest.
  Batch batch_;       // Its transfers are those not yet taken, the first at the back.
  Completion done_;
  std::size_t carriers_ = 0;
  Outcome outcome_;
};

class PackedEngine final : public Engine {
 public:
  [[nodiscard]] std::string_view name() const noexcept override { return "packed"; }

  [[nodiscard]] std::string description() const override {
    return std::to_string(Machine::current().threads()) + " threads; writes 842 in chunks of " +
           format_size(kDefaultChunkSize) + ", and reads frames of any codec";
  }

  [[nodiscard]] bool serves(Operation operation, const Place& dst, const Place& src) const noexcept override {
    return operation == Operation::copy &&
           ((dst.addressable && is_packed(src)) || (dst.name == "packed" && src.addressable));
  }

  // It makes its own cuts, which must fall between chunks.
  [[nodiscard]] std::uint64_t piece_size() const noexcept override { return 1024 * GiB; }

  [[nodiscard]] bool takes_cores() const noexcept override { return true; }

  void submit(Batch batch, Completion done) override {
    std::make_shared<Packer>(std::move(batch), std::move(done))->start();
  }
};

}  // namespace
}  // namespace packed

std::shared_ptr<Engine> make_packed_engine() { return std::make_shared<packed::PackedEngine>(); }

}  // namespace memferry
