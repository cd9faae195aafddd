// Michael and Scott's queue over a lock-free stack of free nodes, with the loads, compare-and-swaps and
// layout of boost::lockfree::queue.
#include <algorithm>
#include <deque>

#include "chip.hpp"
#include "memferry/base/size.hpp"

namespace memferry::vlink::sim {
namespace {

class LockFreeQueue final : public SharedTransport {
 public:
  LockFreeQueue(Chip& chip, std::size_t unit, const QueueOptions& options)
      : memory_(chip.memory),
        unit_(unit),
        node_bytes_(round_up(sizeof(Pointer) + unit, kLineBytes)),
        grows_(options.grows),
        prepared_(options.capacity + 1),
        pool_(memory_.allocate(prepared_ * node_bytes_, true)),
        head_(memory_.allocate(kLineBytes, true), {0, 0}),
        tail_(memory_.allocate(kLineBytes, true), {0, 0}),
        free_(memory_.allocate(kLineBytes, true), {1, 0}) {}

 private:
  static constexpr std::uint32_t kNull = UINT32_MAX;

  /// The tag tells a node from itself after it has been freed and used again.
  struct Pointer {
    std::uint32_t node, tag;
    [[nodiscard]] Pointer to(std::uint32_t other) const noexcept { return {other, tag + 1}; }
    bool operator==(const Pointer&) const = default;
  };
  struct Node {
    Address address;
    Word<Pointer> next;
    Word<std::uint32_t> next_free;  // In the same word.
    std::vector<std::byte> bytes;
  };

  bool try_put(std::span<const std::byte> unit) override {
    tail_.load_early();
    const std::uint32_t fresh = take_free_node();
    if (fresh == kNull) return false;
    Node& filled = node(fresh);
    Thread::running()->store(filled.address + sizeof(Pointer), unit_);
    filled.bytes.assign(unit.begin(), unit.end());
    filled.next.store(filled.next.load().to(kNull));
    while (true) {
      Pointer tail = tail_.load();
      Word<Pointer>& link = node(tail.node).next;
      Pointer next = link.load();
      if (tail != tail_.load()) continue;
      if (next.node != kNull) {
        tail_.compare_exchange(tail, tail.to(next.node));
      } else if (link.compare_exchange(next, next.to(fresh))) {
        tail_.compare_exchange(tail, tail.to(fresh));
        return true;
      }
    }
  }

  bool try_take(std::span<std::byte> unit) override {
    while (true) {
      tail_.load_early();
      Pointer head = head_.load();
      node(head.node).next.load_early();
      Pointer tail = tail_.load();
      const Pointer next = node(head.node).next.load();
      if (head != head_.load()) continue;
      if (head.node == tail.node) {
        if (next.node == kNull) return false;
        tail_.compare_exchange(tail, tail.to(next.node));
      } else if (next.node != kNull) {
        free_.load_early();
        Thread::running()->load(node(next.node).address + sizeof(Pointer), unit_);
        std::ranges::copy(node(next.node).bytes, unit.begin());
        if (head_.compare_exchange(head, head.to(next.node))) return free_node(head.node), true;
      }
    }
  }

  std::uint32_t take_free_node() {
    for (Pointer top = free_.load(); top.node != kNull;) {
      if (free_.compare_exchange(top, top.to(node(top.node).next_free.load()))) return top.node;
    }
    if (!grows_) return kNull;
    node(prepared_ - 1);
    add_node(memory_.allocate(node_bytes_, false));
    return nodes_.size() - 1;
  }

  void free_node(std::uint32_t freed) {
    Pointer top = free_.load();
    do node(freed).next_free.store(top.node);
    while (!free_.compare_exchange(top, {freed, top.tag}));
  }

  // The prepared nodes are free and linked in order. The host makes each when it is first needed.
  Node& node(std::size_t number) {
    while (nodes_.size() <= number) add_node(pool_ + nodes_.size() * node_bytes_);
    return nodes_[number];
  }

  void add_node(Address at) {
    const std::uint32_t after = nodes_.size() + 1 < prepared_ ? nodes_.size() + 1 : kNull;
    nodes_.push_back({at, Word<Pointer>(at, {kNull, 0}), Word<std::uint32_t>(at, after)});
  }

  Memory& memory_;
  const std::size_t unit_, node_bytes_;
  const bool grows_;
  const std::size_t prepared_;
  const Address pool_;
  Word<Pointer> head_, tail_, free_;
  std::deque<Node> nodes_;
};

}  // namespace

std::unique_ptr<Transport> make_lock_free(Chip& chip, std::size_t unit, const QueueOptions& options) {
  return std::make_unique<LockFreeQueue>(chip, unit, options);
}

}  // namespace memferry::vlink::sim
