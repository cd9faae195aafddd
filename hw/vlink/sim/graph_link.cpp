// A Graph's links as modelled queues.
#include "memferry/base/error.hpp"
#include "message_queue.hpp"

namespace memferry::vlink::sim {
namespace {

/// An idle worker polls its inputs, as it would on the machine.
class Polling final : public Chore {
 public:
  explicit Polling(std::shared_ptr<MessageQueue> of) noexcept : queue(std::move(of)) {}

  bool advance() override {
    if (consumer != Thread::running()) return false;
    try {
      queue->poll();
      return true;
    } catch (const Error&) {
      // A parked worker cannot throw. It will meet the failure at its next message.
      return false;
    }
  }

  const std::shared_ptr<MessageQueue> queue;
  const Thread* consumer = nullptr;
};

class ModelLink final : public Link {
 public:
  ModelLink(const std::shared_ptr<Chip>& chip, const Allocator::Request& request)
      : chip_(*chip),
        request_(request),
        polling_(std::make_shared<Polling>(std::make_shared<MessageQueue>(
            chip, request.type.size,
            QueueOptions{.name = "core " + std::to_string(request.producer_core) + " to " +
                                 std::to_string(request.consumer_core),
                         .capacity = request.capacity,
                         .backlog = request.capacity},
            true))) {
    if (request.type.plain) return;
    objects_ = Allocator::standard().make_link(request);
    stand_in_.resize(request.type.size);
  }

  void push(void* message) override {
    on_core(request_.producer_core, [&](Thread& self) {
      self.compute(chip_.parameters.core.graph);
      if (objects_) objects_->push(message);
      polling_->queue->push(bytes_of(message));
    });
    ++held_;
  }

  bool try_pop(void* into) override {
    const bool has_message = held_ != 0;
    on_core(request_.consumer_core, [&](Thread& self) {
      if (std::exchange(polling_->consumer, &self) != &self) self.add_chore(polling_);
      if (!has_message) return polling_->queue->poll();
      polling_->queue->pop(bytes_of(into));
      self.compute(chip_.parameters.core.graph);
    });
    if (!has_message) return false;
    --held_;
    return !objects_ || objects_->try_pop(into);
  }

 private:
  // An object that is more than its bytes waits on the host, while as many bytes make the trip.
  std::span<std::byte> bytes_of(void* message) {
    return objects_ ? std::span(stand_in_) : std::span(static_cast<std::byte*>(message), request_.type.size);
  }

  // The caller of Graph::run moves messages when it enlarges a link, and it is no thread of the model.
  template <class Work>
  void on_core(unsigned core, const Work& work) {
    if (Thread* self = chip_.own_thread()) return work(*self);
    std::exception_ptr failure;
    const Thread& helper = chip_.cores.spawn({.core = core}, [&] {
      try {
        work(*Thread::running());
      } catch (...) {
        failure = std::current_exception();
      }
      Thread::running()->drop_chores();
    });
    while (helper.has_ended == 0) chip_.cores.run_while(helper.has_ended, 0);
    if (failure) std::rethrow_exception(failure);
  }

  Chip& chip_;
  const Allocator::Request request_;
  const std::shared_ptr<Polling> polling_;
  std::unique_ptr<Link> objects_;
  std::vector<std::byte> stand_in_;
  std::size_t held_ = 0;
};

class LinkAllocator final : public Allocator {
 public:
  explicit LinkAllocator(std::shared_ptr<Chip> chip) noexcept : chip_(std::move(chip)) {}

  [[nodiscard]] std::unique_ptr<Link> make_link(const Request& request) const override {
    return std::make_unique<ModelLink>(chip_, request);
  }

 private:
  std::shared_ptr<Chip> chip_;
};

}  // namespace

std::unique_ptr<Allocator> make_link_allocator(std::shared_ptr<Chip> chip) {
  return std::make_unique<LinkAllocator>(std::move(chip));
}

}  // namespace memferry::vlink::sim
