// Channels beside other queues, between threads and between processes. Times are for one message or one trip.
// Arguments: rounds, microseconds (of a sample), and any number of only=WORDS to choose cases by name.
#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <numeric>

#include "channel_links.hpp"
#include "team.hpp"

namespace {

using namespace bench;
using enum mf::ChannelKind;

struct Sample {
  Times times;
  std::vector<double> trips;  // Seconds of single round trips, from a pass of their own.
};

/// Passes `count` messages, and throws unless they all came.
using Contender = std::function<Sample(std::uint64_t count)>;
using Contenders = std::vector<std::pair<std::string, Contender>>;

struct Crowd {
  unsigned producers = 1, consumers = 1;
  unsigned cores = mf::Machine::current().threads();
  std::size_t batch = 0;

  [[nodiscard]] bool has_a_core_each() const { return producers + consumers <= cores; }
};

// Every count is a multiple of this, and so of each batch.
constexpr std::uint64_t kBatch = 64;

/// Keeps the calling thread on `count` of the process's CPUs.
void pin(std::size_t first, std::size_t count) {
  const std::span chosen = mf::Machine::current().cpus().subspan(first, count);
  run_near({.cpus = {chosen.begin(), chosen.end()}});
}

/// Runs `work(member, start)` on each thread of the crowd. The time counts from when all have called start().
Times together(const Crowd& crowd, const std::function<void(unsigned, const std::function<void()>&)>& work) {
  const unsigned size = crowd.producers + crowd.consumers;
  Times begun{};
  const auto meters = [] {
    return Times{seconds_on(CLOCK_MONOTONIC), seconds_on(CLOCK_PROCESS_CPUTIME_ID), 0};
  };
  std::barrier start(size, [&]() noexcept { begun = meters(); });
  Team team(size);
  team.run([&](unsigned member) {
    crowd.has_a_core_each() ? pin(member, 1) : pin(0, crowd.cores);
    work(member, [&] { start.arrive_and_wait(); });
  });
  const Times ended = meters();
  pin(0, mf::Machine::current().cpus().size());
  return {ended.wall - begun.wall, ended.process - begun.process, 0};
}

// Messages are the numbers from 1 up. `share` counts in batches. Each queue's calls are inlined, as in a
// program with one queue; here the compiler would run out of its allowance for that.
template <class Producer>
[[gnu::noinline, gnu::flatten]] void produce(Producer& producer, mf::Rows share, bool batched) {
  Number next = share.start * kBatch + 1;
  const Number end = share.stop * kBatch + 1;
  if constexpr (requires { &Producer::push_batch; }) {
    for (std::array<Number, kBatch> batch{}; batched && next != end; next += kBatch) {
      std::iota(batch.begin(), batch.end(), next);
      producer.push_batch(batch);
    }
  }
  for (; next != end; ++next) producer.push(next);
}

template <class Consumer>
[[gnu::noinline, gnu::flatten]] Number consume(Consumer& consumer, mf::Rows share, bool batched) {
  Number sum = 0, left = share.count() * kBatch;
  if constexpr (requires { &Consumer::pop_batch; }) {
    for (std::array<Number, kBatch> batch{}; batched && left != 0;) {
      const std::size_t count = consumer.pop_batch(std::span(batch).first(std::min(left, kBatch)));
      sum = std::accumulate(batch.begin(), batch.begin() + count, sum);
      left -= count;
    }
  }
  for (; left != 0; --left) sum += consumer.pop();
  return sum;
}

template <class Queue>
Contender stream(const Crowd& crowd) {
  return [crowd](std::uint64_t count) {
    const auto queue = std::make_unique<Queue>();
    std::atomic<Number> sum = 0;
    const Times times = together(crowd, [&](unsigned member, const auto& start) {
      if (member < crowd.consumers) {
        typename Queue::Consumer consumer(*queue);
        start();
        sum += consume(consumer, even_share(member, crowd.consumers, count / kBatch), crowd.batch != 0);
      } else {
        typename Queue::Producer producer(*queue);
        start();
        produce(producer, even_share(member - crowd.consumers, crowd.producers, count / kBatch),
                crowd.batch != 0);
      }
    });
    require(sum == count / 2 * (count + 1), "messages were lost or doubled");
    return Sample{times};
  };
}

/// Makes `count` trips for the mean, and as many again with a clock around each.
template <class Trip>
Sample time_trips(std::uint64_t count, Trip trip) {
  Number wrong = 0;
  Sample sample{timed([&] {
                  for (Number number = 1; number <= count; ++number) wrong += trip(number) != number;
                }),
                std::vector<double>(count)};
  for (Number at = 0; at < count; ++at) {
    const mf::Deadline start = mf::Clock::now();
    wrong += trip(count + 1 + at) != count + 1 + at;
    sample.trips[at] = std::chrono::duration<double>(mf::Clock::now() - start).count();
  }
  require(wrong == 0, "a reply was wrong");
  return sample;
}

template <class Queue>
Sample round_trips(std::uint64_t count) {
  const std::array queues{std::make_unique<Queue>(), std::make_unique<Queue>()};
  Sample sample;
  together({}, [&](unsigned member, const auto& start) {
    typename Queue::Producer out(*queues[member]);
    typename Queue::Consumer in(*queues[1 - member]);
    start();
    if (member == 0) {
      sample = time_trips(count, [&](Number number) { return out.push(number), in.pop(); });
    } else {
      for (Number left = 2 * count; left != 0; --left) out.push(in.pop());
    }
  });
  return sample;
}

Contenders streams(const Crowd& crowd) {
  const bool one_in = crowd.producers == 1, one_out = crowd.consumers == 1;
  [[maybe_unused]] const bool one = one_in && one_out;
  const auto ours = one_in ? (one_out ? stream<Ours<one_to_one>> : stream<Ours<one_to_many>>)
                           : (one_out ? stream<Ours<many_to_one>> : stream<Ours<many_to_many>>);
  Contenders all{{"memferry", ours(crowd)}};
#ifdef MEMFERRY_BENCH_LOCKFREE
  all.emplace_back("Boost.Lockfree", (one ? stream<BoostOne> : stream<BoostMany>)(crowd));
#endif
#ifdef MEMFERRY_BENCH_READERWRITERQUEUE
  if (one) all.emplace_back("ReaderWriterQueue", stream<MoodycamelOne>(crowd));
#endif
#ifdef MEMFERRY_BENCH_CONCURRENTQUEUE
  all.emplace_back("ConcurrentQueue", stream<MoodycamelMany>(crowd));
#endif
#ifdef MEMFERRY_BENCH_ATOMIC_QUEUE
  const auto spinning = one ? stream<AtomicQueue<true, true>> : stream<AtomicQueue<false, true>>;
  const auto yielding = one ? stream<AtomicQueue<true, false>> : stream<AtomicQueue<false, false>>;
  all.emplace_back("atomic_queue", (crowd.has_a_core_each() ? spinning : yielding)(crowd));
#endif
#ifdef MEMFERRY_BENCH_TBB
  all.emplace_back("oneTBB", stream<Tbb>(crowd));
#endif
#ifdef MEMFERRY_BENCH_ZMQ
  if (one_out) all.emplace_back("ZeroMQ inproc", stream<ZmqInproc>(crowd));
#endif
  return all;
}

Contenders trips() {
  Contenders all{{"memferry", round_trips<Ours<one_to_one>>}, {"limit", round_trips<BareLine>}};
#ifdef MEMFERRY_BENCH_LOCKFREE
  all.emplace_back("Boost.Lockfree", round_trips<BoostOne>);
#endif
#ifdef MEMFERRY_BENCH_READERWRITERQUEUE
  all.emplace_back("ReaderWriterQueue", round_trips<MoodycamelOne>);
#endif
#ifdef MEMFERRY_BENCH_CONCURRENTQUEUE
  all.emplace_back("ConcurrentQueue", round_trips<MoodycamelMany>);
#endif
#ifdef MEMFERRY_BENCH_ATOMIC_QUEUE
  if (Crowd().has_a_core_each()) all.emplace_back("atomic_queue", round_trips<AtomicQueue<true, true>>);
#endif
#ifdef MEMFERRY_BENCH_TBB
  all.emplace_back("oneTBB", round_trips<Tbb>);
#endif
#ifdef MEMFERRY_BENCH_ZMQ
  all.emplace_back("ZeroMQ inproc", round_trips<ZmqInproc>);
#endif
  return all;
}

constexpr std::uint64_t kSmall = 64, kBurst = 1 << 20;

/// One thread makes a queue, fills it with a burst, empties it and destroys it.
template <class Make, class Push, class Pop>
Contender bursts(Make make, Push push, Pop pop) {
  return [=](std::uint64_t count) {
    return Sample{timed([&] {
      for (std::uint64_t left = count; left != 0; left -= std::min(left, kBurst)) {
        const auto queue = make();
        const Number last = std::min(left, kBurst);
        for (Number number = 1; number <= last; ++number) push(*queue, number);
        Number sum = 0;
        for (Number number = 0; pop(*queue, number);) sum += number;
        require(sum == last / 2 * (last + 1), "messages were lost or doubled");
      }
    })};
  };
}

Contenders growing() {
  const auto ours = [](std::size_t first) {
    return bursts([=] { return std::make_unique<mf::Channel<Number>>(first, mf::ChannelOptions{kBurst}); },
                  [](auto& queue, Number number) { queue.push(number); },
                  [](auto& queue, Number& number) { return (number = queue.try_pop().value_or(0)) != 0; });
  };
  Contenders all{{"memferry", ours(kSmall)}, {"memferry, full size at once", ours(kBurst)}};
  [[maybe_unused]] const auto push = [](auto& queue, Number number) { queue.push(number); };
#ifdef MEMFERRY_BENCH_LOCKFREE
  all.emplace_back("Boost.Lockfree",
                   bursts([] { return std::make_unique<boost::lockfree::queue<Number>>(kSmall); }, push,
                          [](auto& queue, Number& number) { return queue.pop(number); }));
#endif
#ifdef MEMFERRY_BENCH_READERWRITERQUEUE
  all.emplace_back("ReaderWriterQueue",
                   bursts([] { return std::make_unique<moodycamel::ReaderWriterQueue<Number>>(kSmall); },
                          [](auto& queue, Number number) { queue.enqueue(number); },
                          [](auto& queue, Number& number) { return queue.try_dequeue(number); }));
#endif
#ifdef MEMFERRY_BENCH_TBB
  all.emplace_back("oneTBB", bursts([] { return std::make_unique<tbb::concurrent_queue<Number>>(); }, push,
                                    [](auto& queue, Number& number) { return queue.try_pop(number); }));
#endif
  return all;
}

/// A message with a number at each end.
class Letter {
 public:
  explicit Letter(std::size_t size) : words_(size / sizeof(Number)) {}

  template <class Link>
  void send(Link& link, Number number) {
    words_.front() = words_.back() = number;
    link.send(std::as_bytes(std::span(words_)));
  }

  /// The number, or 0 if the two differ.
  template <class Link>
  Number receive(Link& link) {
    const std::span bytes = link.receive(std::as_writable_bytes(std::span(words_)));
    Number front = 0;
    std::memcpy(&front, bytes.data(), sizeof front);
    return std::memcmp(&front, bytes.last(sizeof front).data(), sizeof front) == 0 ? front : 0;
  }

 private:
  std::vector<Number> words_;
};

/// A child sends a stream, or answers each message. A first pass, not timed, connects and warms the link.
template <class Link>
Contender with_child(std::size_t size, bool answers) {
  return [=](std::uint64_t count) {
    const std::uint64_t warm = answers ? count : std::min(count, 8 * mf::MiB / size);
    Link link;
    Letter letter(size);
    const pid_t child = fork();
    require(child >= 0, "cannot fork");
    if (child == 0) prctl(PR_SET_PDEATHSIG, SIGKILL);
    link.open(child == 0 ? 1 : 0);
    // Each request is a count to send, or a number to send back. The parent ends the child.
    while (child == 0) {  // NOLINT(bugprone-infinite-loop)
      const Number request = letter.receive(link);
      for (Number number = answers ? request : 1; number <= request; ++number) letter.send(link, number);
    }
    const auto ask = [&](Number request) {
      letter.send(link, request);
      if (answers) return letter.receive(link);
      Number right = 0;
      for (Number number = 1; number <= request; ++number) right += letter.receive(link) == number;
      return right;
    };
    clockid_t childs_cpu{};
    require(ask(warm) == warm && clock_getcpuclockid(child, &childs_cpu) == 0, "the child did not answer");
    const double before = seconds_on(childs_cpu);
    Sample sample = answers ? time_trips(count, ask)
                            : Sample{timed([&] { require(ask(count) == count, "messages were lost"); })};
    // Trips are made twice.
    sample.times.process += (seconds_on(childs_cpu) - before) / (answers ? 2 : 1);
    kill(child, SIGKILL);
    waitpid(child, nullptr, 0);
    return sample;
  };
}

Contenders links(std::size_t size, bool answers) {
  Contenders all{{"memferry", with_child<OurLink>(size, answers)},
                 {"pipe", with_child<PipeLink>(size, answers)}};
#ifdef MEMFERRY_BENCH_ZMQ
  all.emplace_back("ZeroMQ ipc", with_child<ZmqLink>(size, answers));
#endif
  return all;
}

void print(const std::string& name, const std::string& who, Sample sample, std::uint64_t count) {
  print_times(name, who, sample.times, count);
  if (sample.trips.empty()) return;
  std::ranges::sort(sample.trips);
  print_sample(name, who, "ns p50", sample.trips[count / 2] * 1e9);
  print_sample(name, who, "ns p99", sample.trips[count * 99 / 100] * 1e9);
}

/// Contenders differ a hundredfold, so each gets the count that fills a sample's time.
void race(const Arguments& arguments, const std::string& name, const Contenders& contenders,
          std::uint64_t least = kBatch) {
  const std::vector<std::string> only = arguments.texts("only");
  const auto is_named = [&](const std::string& words) { return name.find(words) != name.npos; };
  if (!only.empty() && std::ranges::none_of(only, is_named)) return;
  const double seconds = static_cast<double>(arguments.number("microseconds")) * 1e-6;
  std::vector<std::function<void()>> turns;
  for (const auto& entry : contenders) {
    std::uint64_t count = least;
    // A slow run or two may be a hiccup.
    for (int long_runs = 0; long_runs < 3;) {
      const double took = entry.second(count).times.wall;
      long_runs = took < seconds / 2 ? 0 : long_runs + 1;
      if (long_runs == 0) count *= static_cast<std::uint64_t>(std::clamp(seconds / took, 2.0, 64.0));
    }
    turns.emplace_back([&, count] { print(name, entry.first, entry.second(count), count); });
  }
  take_turns(arguments.number("rounds"), turns);
}

void measure(const Arguments& arguments) {
  const unsigned cores = Crowd().cores, some = std::max(2U, cores - 1), half = std::max(2U, cores / 2);
  for (const Crowd& crowd : {Crowd{},
                             {.batch = kBatch},
                             {.cores = 1},
                             {some, 1},
                             {1, some},
                             {half, half},
                             {half, half, cores, kBatch},
                             {4 * half, 4 * half}}) {
    std::string name = std::to_string(crowd.producers) + ":" + std::to_string(crowd.consumers);
    if (crowd.batch != 0) name += ", batches of " + std::to_string(crowd.batch);
    if (!crowd.has_a_core_each())
      name += " on " + std::to_string(crowd.cores) + (crowd.cores == 1 ? " core" : " cores");
    race(arguments, name, streams(crowd));
  }
  race(arguments, "round trip", trips());
  race(arguments, "growing from 64 messages", growing(),
       std::min(kBurst, arguments.number("microseconds") * kBatch));
  for (const std::size_t size : {64 * std::uint64_t{1}, 4 * mf::KiB, mf::MiB}) {
    race(arguments, "processes, " + mf::format_size(size), links(size, false), 4);
  }
  race(arguments, "processes, round trip", links(64, true));
}

}  // namespace

int main(int count, char** words) { return bench::run(count, words, measure); }
