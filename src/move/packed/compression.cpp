#include "move/packed/compression.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "memferry/move/device.hpp"
#include "memferry/topology/machine.hpp"
#include "move/packed/building.hpp"
#include "move/packed/bytes.hpp"
#include "move/packed/crossing.hpp"
#include "move/packed/workers.hpp"
#include "move/router.hpp"

namespace memferry::packed {
namespace {

// A smaller transfer has crossed before a kernel would have ended.
constexpr std::uint64_t kLeastCompressed = 1 * MiB;

bool is_compressible_hop(const Place& dst, const Place& src) noexcept {
  const Place& host_end = is_device(dst) ? src : dst;
  return (is_device(dst) || is_device(src)) && (host_end.addressable || is_packed(host_end));
}

}  // namespace

// One batch, which goes turn by turn as its contest says.
class Compression::Copy : public std::enable_shared_from_this<Copy> {
 public:
  Copy(Compression& owner, Batch work, Plainly plainly, Done done)
      : owner_(owner), work_(std::move(work)), plainly_(std::move(plainly)), done_(std::move(done)) {
    std::ranges::reverse(work_.transfers);
    ends_ = work_.transfers.front();
    const std::lock_guard lock(owner_.mutex_);
    hop_ = &owner_.hop(*ends_.dst.place, *ends_.src.place);
  }

  void next_turn() {
    if (work_.transfers.empty()) return done_(std::nullopt);
    std::unique_lock lock(owner_.mutex_);
    const Contest::Turn turn =
        hop_->contest.begin(detail::bytes_of(work_.transfers), hop_->kernel_built && *hop_->kernel_built);
    lock.unlock();
    Batch part = with(take_bytes(work_.transfers, turn.bytes));
    const auto self = shared_from_this();
    if (!turn.compressed)
      return plainly_(std::move(part), [self, turn](const Result& result) { self->ended(turn, result); });
    const Result refusal = attempt([&] {
      cross_compressed(std::move(part), plainly_, [self, turn](Outcome outcome, bool shrank) {
        self->crossed(turn, std::move(outcome), shrank);
      });
    });
    if (refusal) ended(turn, refusal);
  }

 private:
  [[nodiscard]] Batch with(std::vector<Transfer> transfers) const {
    return {.transfers = std::move(transfers), .stop = work_.stop, .hints = work_.hints};
  }

  void ended(const Contest::Turn& turn, const Result& result) {
    std::unique_lock lock(owner_.mutex_);
    result ? hop_->contest.abandon(turn) : hop_->contest.finish(turn);
    if (!hop_->kernel_built && hop_->contest.trial_is_due()) hop_->kernel_built = build_kernel_for(ends_);
    lock.unlock();
    result ? done_(result) : next_turn();
  }

  // Whatever stopped the compressed way, the plain one has its try, and gives the error if it is the data's.
  void crossed(const Contest::Turn& turn, Outcome outcome, bool shrank) {
    const Result& error = outcome.error;
    if (error ? error->kind() == ErrorKind::cancelled : shrank) return ended(turn, error);
    std::unique_lock lock(owner_.mutex_);
    hop_->contest.forfeit(
        turn, error ? std::string("compressing failed: ") + error->what() : "the last data did not shrink");
    lock.unlock();
    work_.transfers.insert(work_.transfers.end(), outcome.left.rbegin(), outcome.left.rend());
    next_turn();
  }

  Compression& owner_;
  Batch work_;  // Its transfers are those not yet taken, the first at the back.
  const Plainly plainly_;
  const Done done_;
  Transfer ends_;  // Any one of its transfers.
  Hop* hop_ = nullptr;
};

std::string_view Compression::why_never(const Place& dst, const Region& src, const Hints& hints) const {
  const double ratio =
      is_packed(*src.place) && src.handle != nullptr ? PackedBytes::of(src).ratio_for_devices() : 0;
  if (std::isinf(ratio)) return "devices decode only 842, and this has another codec";
  if (hints.compress) return *hints.compress ? "" : "a hint forbids compressing";
  if (hints.threads != 0) return "a copy with a limit on its threads is not timed";
  if (src.size < kLeastCompressed) return "it is too small to gain";
  if (ratio > kShrinks) return "it has not shrunk";
  if (!rules_.cpu_devices_have_links && device_info(is_device(dst) ? dst : *src.place).is_cpu) {
    return "the device is the host's own processor, with no link to spare";
  }
  return {};
}

Compression::Hop& Compression::hop(const Place& dst, const Place& src) {
  const double threads = Machine::current().threads();
  const double ceiling = is_packed(src) || is_packed(dst) ? std::numeric_limits<double>::infinity()
                         : is_device(dst)                 ? threads * rules_.encoding_ceiling
                                                          : threads * rules_.decoding_ceiling;
  const auto end = [](const Place& place) { return place.addressable ? &host_place() : &place; };
  return hops_.try_emplace({end(dst), end(src)}, rules_, ceiling).first->second;
}

bool Compression::takes(const Batch& work) const {
  const auto& [dst, src] = work.transfers.front();
  if (work.operation != Operation::copy || !is_compressible_hop(*dst.place, *src.place)) return false;
  return std::ranges::all_of(work.transfers, [&](const Transfer& transfer) {
    return why_never(*transfer.dst.place, transfer.src, work.hints).empty();
  });
}

void Compression::run(Batch work, Plainly plainly, Done done) {
  Plainly forbidding = [plainly = std::move(plainly)](Batch part, const Done& then) {
    part.hints.compress = false;
    plainly(std::move(part), then);
  };
  if (!work.hints.compress) {
    return std::make_shared<Copy>(*this, std::move(work), std::move(forbidding), std::move(done))
        ->next_turn();
  }
  cross_compressed(std::move(work), std::move(forbidding),
                   [done = std::move(done)](const Outcome& outcome, bool) { done(outcome.error); });
}

void Compression::explain(Plan& plan, const Place& dst, const Region& src, const Hints& hints) {
  if (plan.engines.empty() || !is_compressible_hop(dst, *src.place)) return;
  std::string why(why_never(dst, src, hints));
  if (why.empty() && hints.compress) {
    plan.compressed = true;
    why = "a hint asks for it";
  } else if (why.empty()) {
    const std::lock_guard lock(mutex_);
    const auto& [known, kernel_built] = hop(dst, *src.place);
    plan.compressed = known.compresses();
    if (plan.compressed) plan.speed = Speed{known.bandwidth(), plan.speed.value_or(Speed{}).latency};
    why = kernel_built && !*kernel_built ? "the kernel for a trial is being built" : known.why();
  }
  const char* plain = is_packed(*src.place) ? "; decoded on the host: "
                      : is_packed(dst)      ? "; encoded on the host: "
                                            : "; not compressed: ";
  const char* compressed = is_device(dst) ? "; crosses compressed, and is decoded on the device: "
                                          : "; is encoded on the device, and crosses compressed: ";
  plan.why += (plan.compressed ? compressed : plain) + why;
}

}  // namespace memferry::packed
