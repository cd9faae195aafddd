// The library's enqueue and dequeue over the instructions of Virtual-Link and SPAMeR.
#include "chip.hpp"

namespace memferry::vlink::sim {
namespace {

class LinkPort final : public Port {
 public:
  LinkPort(Chip& chip, std::string_view name, Access access)
      : chip_(chip),
        process_(Thread::running()->process),
        speculates_(access == Access::fetch && chip.kind.predictor),
        lines_(speculates_ ? chip.parameters.library.ring_lines : 1),
        endpoint_(chip.system.open(process_, name, access, Sharing::any_process)) {}
  LinkPort(const LinkPort&) = delete;
  ~LinkPort() override { close(); }

  bool try_put(std::span<const std::byte> unit) override {
    lines_[0].write(unit);
    vl_select(lines_[0]);
    return vl_push(*endpoint_) == Status::done;
  }

  bool try_take(std::span<std::byte> unit) override {
    if (lines_[next_].read(unit) == 0) {
      if (endpoint_) ask_unless_pushable();
      return false;
    }
    if (speculates_) {
      next_ = (next_ + 1) % lines_.size();
    } else {
      has_asked_ = false;
      if (endpoint_ && chip_.parameters.library.fetch_ahead != 0) ask_unless_pushable();
    }
    return true;
  }

  bool stop() override {
    Thread::running()->sync();
    return close(), true;
  }

 private:
  // Lines are filled in turn, so if the next is empty and not pushable, none is being filled.
  void ask_unless_pushable() {
    CacheLine& line = lines_[next_];
    if (vl_select(line) || !line.is_empty()) return;
    // What it asked before a context switch or an eviction may still be in the device.
    if (has_asked_ && vl_withdraw(*endpoint_) != Status::done) return;
    const Status status = speculates_ ? spamer_register(*endpoint_, lines_) : vl_fetch(*endpoint_);
    has_asked_ = status == Status::done;
    // With no entry left for a registration, it asks for each line.
    if (status == Status::refused) speculates_ = false;
  }

  void close() {
    if (endpoint_) chip_.system.close(process_, *std::exchange(endpoint_, std::nullopt));
  }

  Chip& chip_;
  const unsigned process_;
  bool speculates_, has_asked_ = false;
  std::vector<CacheLine> lines_;
  std::size_t next_ = 0;
  std::optional<Endpoint> endpoint_;
};

class LinkTransport final : public Transport {
 public:
  // No program writes such a name by chance.
  explicit LinkTransport(Chip& chip) : chip_(chip), name_('\0' + std::to_string(chip.queues_made++)) {
    chip.system.create(name_, std::nullopt);
  }
  LinkTransport(const LinkTransport&) = delete;
  ~LinkTransport() override { chip_.system.unlink(0, name_); }

  std::unique_ptr<Port> open(Access access) override {
    return std::make_unique<LinkPort>(chip_, name_, access);
  }

 private:
  Chip& chip_;
  const std::string name_;
};

}  // namespace

std::unique_ptr<Transport> make_virtual_link(Chip& chip, std::size_t /*unit*/,
                                             const QueueOptions& /*options*/) {
  return std::make_unique<LinkTransport>(chip);
}

}  // namespace memferry::vlink::sim
