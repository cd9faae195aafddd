#include "memferry/move/card.hpp"
#include "move/card/lane.hpp"
#include "move/card/places.hpp"

namespace memferry {
namespace card {
namespace {

class CardEngine final : public Engine {
 public:
  ~CardEngine() override {
    // Their threads stayed with the parent.
    for (auto& [session, lane] : lanes_) {
      if (session->inherited()) std::ignore = lane.release();
    }
  }

  [[nodiscard]] std::string_view name() const noexcept override { return "card"; }
  [[nodiscard]] std::string description() const override { return describe_cards(); }
  [[nodiscard]] std::optional<std::string> why_unavailable() const override { return why_no_card(); }
  [[nodiscard]] bool loads_driver() const noexcept override { return true; }
  [[nodiscard]] std::uint64_t piece_size() const noexcept override { return Lane::kPiece; }

  [[nodiscard]] bool serves(Operation operation, const Place& dst, const Place& src) const noexcept override {
    if (operation == Operation::strided || operation == Operation::prefault) return false;
    return is_card(dst) ? &src == &dst || src.addressable : is_card(src) && dst.addressable;
  }

  void submit(Batch batch, Completion done) override {
    Session* session = nullptr;
    for (const auto& [dst, src] : batch.transfers) {
      if (is_card(*dst.place)) session = &Session::of(dst);
      if (is_card(*src.place)) session = &Session::of(src);
    }
    std::unique_lock lock(mutex_);
    std::unique_ptr<Lane>& lane = lanes_[session];
    if (!lane) lane = std::make_unique<Lane>(*session);
    lock.unlock();
    lane->submit(std::move(batch), std::move(done));
  }

 private:
  std::mutex mutex_;
  std::map<Session*, std::unique_ptr<Lane>> lanes_;  // Guarded by mutex_.
};

}  // namespace
}  // namespace card

std::shared_ptr<Engine> make_card_engine() { return std::make_shared<card::CardEngine>(); }

}  // namespace memferry
