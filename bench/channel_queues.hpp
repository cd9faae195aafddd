// The contenders of the channel bench in one process. Each thread makes a Producer or a Consumer of the
// queue, whose calls wait.
#pragma once

#include <span>

#include "harness.hpp"

#ifdef MEMFERRY_BENCH_LOCKFREE
#include <boost/lockfree/queue.hpp>
#include <boost/lockfree/spsc_queue.hpp>
#endif
#ifdef MEMFERRY_BENCH_READERWRITERQUEUE
#include <readerwriterqueue/readerwriterqueue.h>
#endif
#ifdef MEMFERRY_BENCH_CONCURRENTQUEUE
#include <concurrentqueue/concurrentqueue.h>
#endif
#ifdef MEMFERRY_BENCH_ATOMIC_QUEUE
#include <atomic_queue/atomic_queue.h>
#endif
#ifdef MEMFERRY_BENCH_TBB
#include <oneapi/tbb/concurrent_queue.h>
#endif
#ifdef MEMFERRY_BENCH_ZMQ
#include <zmq.h>
#endif

namespace bench {

using Number = std::uint64_t;

inline constexpr std::size_t kQueueCapacity = 8192;

/// How queues that cannot wait are made to: by spinning, and by yielding in case threads outnumber cores.
template <class Attempt>
auto retry(Attempt attempt) {
  for (unsigned tries = 0;; ++tries) {
    if (const auto result = attempt()) return result;
    tries < 64 ? mf::relax() : std::this_thread::yield();
  }
}

/// For a queue that keeps nothing for each thread.
template <class Queue>
struct SharedByAll {  // NOLINT(bugprone-crtp-constructor-accessibility): it only names types.
  using Producer = Queue&;
  using Consumer = Queue&;
};

template <mf::ChannelKind kKind>
struct Ours : SharedByAll<Ours<kKind>> {
  void push(Number number) { channel.push(number); }
  Number pop() { return channel.pop().value_or(0); }
  void push_batch(std::span<const Number> numbers) { channel.push_batch(numbers); }
  std::size_t pop_batch(std::span<Number> into) { return channel.pop_batch(into); }

  mf::Channel<Number, kKind> channel{kQueueCapacity};
};

/// The limit of a round trip: one word on a line of its own, which holds one message.
struct BareLine : SharedByAll<BareLine> {
  void push(Number number) { word.store(number, std::memory_order_release); }
  Number pop() {
    return last = retry([this] {
             const Number seen = word.load(std::memory_order_acquire);
             return seen == last ? 0 : seen;
           });
  }

  alignas(128) std::atomic<Number> word{0};
  alignas(128) Number last = 0;
};

#ifdef MEMFERRY_BENCH_LOCKFREE
template <class Queue>
struct Boost : SharedByAll<Boost<Queue>> {
  void push(Number number) {
    retry([&] { return queue.push(number); });
  }
  Number pop() {
    Number number = 0;
    retry([&] { return queue.pop(number); });
    return number;
  }

  Queue queue;
};

using BoostMany = Boost<boost::lockfree::queue<Number, boost::lockfree::capacity<kQueueCapacity>>>;

struct BoostOne : Boost<boost::lockfree::spsc_queue<Number, boost::lockfree::capacity<kQueueCapacity - 1>>> {
  using Producer = BoostOne&;
  using Consumer = BoostOne&;

  void push_batch(std::span<const Number> numbers) {
    while (!numbers.empty()) {
      numbers = numbers.subspan(retry([&] { return queue.push(numbers.data(), numbers.size()); }));
    }
  }
  std::size_t pop_batch(std::span<Number> into) {
    return retry([&] { return queue.pop(into.data(), into.size()); });
  }
};
#endif

#ifdef MEMFERRY_BENCH_READERWRITERQUEUE
struct MoodycamelOne : SharedByAll<MoodycamelOne> {
  void push(Number number) {
    retry([&] { return queue.try_enqueue(number); });
  }
  Number pop() {
    Number number = 0;
    retry([&] { return queue.try_dequeue(number); });
    return number;
  }

  moodycamel::ReaderWriterQueue<Number> queue{kQueueCapacity};
};
#endif

#ifdef MEMFERRY_BENCH_CONCURRENTQUEUE
// Each producer has the whole capacity, since one that shared it could be left with none.
struct MoodycamelMany {
  struct Traits : moodycamel::ConcurrentQueueDefaultTraits {
    static const std::size_t MAX_SUBQUEUE_SIZE = kQueueCapacity;
  };
  using Queue = moodycamel::ConcurrentQueue<Number, Traits>;

  struct Producer {
    explicit Producer(MoodycamelMany& shared) : queue(shared.queue), token(queue) {}
    void push(Number number) {
      retry([&] { return queue.enqueue(token, number); });
    }
    void push_batch(std::span<const Number> numbers) {
      retry([&] { return queue.enqueue_bulk(token, numbers.data(), numbers.size()); });
    }
    Queue& queue;
    moodycamel::ProducerToken token;
  };

  struct Consumer {
    explicit Consumer(MoodycamelMany& shared) : queue(shared.queue), token(queue) {}
    Number pop() {
      Number number = 0;
      retry([&] { return queue.try_dequeue(token, number); });
      return number;
    }
    std::size_t pop_batch(std::span<Number> into) {
      return retry([&] { return queue.try_dequeue_bulk(token, into.data(), into.size()); });
    }
    Queue& queue;
    moodycamel::ConsumerToken token;
  };

  Queue queue{kQueueCapacity};
};
#endif

#ifdef MEMFERRY_BENCH_ATOMIC_QUEUE
/// Its own push and pop are its fastest calls, but they never yield, so they need a core for each thread.
template <bool kOneToOne, bool kOnlySpins>
struct AtomicQueue : SharedByAll<AtomicQueue<kOneToOne, kOnlySpins>> {
  void push(Number number) {
    if constexpr (kOnlySpins) return queue.push(number);
    retry([&] { return queue.try_push(number); });
  }
  Number pop() {
    if constexpr (kOnlySpins) return queue.pop();
    Number number = 0;
    retry([&] { return queue.try_pop(number); });
    return number;
  }

  atomic_queue::AtomicQueue<Number, kQueueCapacity, 0, !kOneToOne, !kOneToOne, false, kOneToOne> queue;
};
#endif

#ifdef MEMFERRY_BENCH_TBB
struct Tbb : SharedByAll<Tbb> {
  Tbb() { queue.set_capacity(kQueueCapacity); }
  void push(Number number) { queue.push(number); }
  Number pop() {
    Number number = 0;
    queue.pop(number);
    return number;
  }

  tbb::concurrent_bounded_queue<Number> queue;
};
#endif

#ifdef MEMFERRY_BENCH_ZMQ
using ZmqHandle = std::unique_ptr<void, int (*)(void*)>;

/// A PULL socket binds, and a PUSH socket connects.
inline ZmqHandle zmq_open(const ZmqHandle& context, int type, const std::string& address, int capacity) {
  ZmqHandle socket(zmq_socket(context.get(), type), zmq_close);
  zmq_setsockopt(socket.get(), type == ZMQ_PULL ? ZMQ_RCVHWM : ZMQ_SNDHWM, &capacity, sizeof capacity);
  require((type == ZMQ_PULL ? zmq_bind : zmq_connect)(socket.get(), address.c_str()) == 0,
          "ZeroMQ cannot open " + address);
  return socket;
}

/// It has one consumer, because it deals messages out in advance instead of sharing a queue.
struct ZmqInproc {
  struct Producer {
    explicit Producer(ZmqInproc& shared)
        : socket(zmq_open(shared.context, ZMQ_PUSH, "inproc://numbers", kQueueCapacity)) {}
    void push(Number number) const { zmq_send(socket.get(), &number, sizeof number, 0); }
    ZmqHandle socket;
  };
  using Consumer = ZmqInproc&;

  [[nodiscard]] Number pop() const {
    Number number = 0;
    zmq_recv(socket.get(), &number, sizeof number, 0);
    return number;
  }

  ZmqHandle context{zmq_ctx_new(), zmq_ctx_term};
  ZmqHandle socket = zmq_open(context, ZMQ_PULL, "inproc://numbers", kQueueCapacity);
};
#endif

}  // namespace bench
