// A simulated thread: the time that its instructions take, and how it waits.
//
// Each memory operation first lets everything earlier happen, and returns without another switch. So what the
// caller then does to the real data happens in the order of simulated time.
#pragma once

#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "load_store_unit.hpp"
#include "memferry/vlink/instructions.hpp"
#include "tasks/context.hpp"

namespace memferry::vlink::sim {

class Cores;

/// What a thread does on the side whenever it waits.
class Chore {
 public:
  virtual ~Chore() = default;

  /// Returns false once there is no more to do.
  virtual bool advance() = 0;

  /// What the thread still waits for before it may end, or nothing.
  [[nodiscard]] virtual std::string owed() const { return {}; }
};

class Thread final : public Actor {
 public:
  /// Says what a wait is for, as in "a message on jobs from master".
  using Reason = std::function<std::string()>;

  Thread(Chip& of, ThreadOptions options, std::function<void()> work);

  /// Null outside a model's thread.
  [[nodiscard]] static Thread* running() noexcept;

  /// For a call from the program. Throws outside a model's thread, and ErrorKind::cancelled if it must stop.
  static Thread& caller();

  /// With the basic blocks that it has run since it was last charged.
  [[nodiscard]] Cycle now() const noexcept;

  /// Lets all that is earlier happen. The thread may be preempted here.
  void sync();
  void compute(Cycle cycles);

  // Each takes a cycle for a line. A load waits for its data, a store only for room in the store buffer.
  void load(Address at, std::uint64_t bytes = 1);
  void store(Address at, std::uint64_t bytes = 1);
  void prefetch(Address at, bool to_write);
  void load_early(Address at);

  /// The same for a word that other threads race for. `word` is the host's copy of it.
  template <class T>
  [[nodiscard]] T load_word(Address at, const T& word) {
    T value;
    std::memcpy(&value, locate_word(at, &word), sizeof value);
    return value;
  }
  template <class T>
  void store_word(Address at, T& word, const T& value) {
    static_assert(sizeof(T) <= sizeof(std::uint64_t));
    LoadStoreUnit::Store store{at / kLineBytes, &word, 0, sizeof(T)};
    std::memcpy(&store.value, &value, sizeof(T));
    issue(store);
  }

  /// Waits until the store buffer is empty and the core has the line alone.
  void own(Address at);
  void read_modify_write(Address at);

  /// Polls until `attempt` returns true. While none of the lines that the last attempt read can have changed,
  /// it skips the looks, which would only hit the cache. If the model stops it throws, unless `reason` is
  /// empty.
  template <class Attempt>
  void wait(const Reason& reason, Attempt attempt) {
    Wait waiting(*this, reason);
    while (!attempt()) waiting.pass_time();
  }

  /// The attempt under way asked a device, so the next one must follow whatever the caches hold.
  void look_again() noexcept { has_news_ = true; }

  /// A pause in a loop of the caller's own that began `since`. Returns the time to pass next.
  Cycle relax(Cycle since);

  /// Stands still, on its core, until someone plans its turn.
  void block();

  /// Ends its skipping of looks.
  void tell(Cycle at);

  void add_chore(const std::shared_ptr<Chore>& chore);
  void drop_chores() noexcept { chores_.clear(); }

  Chip& chip;
  const std::string name;
  const unsigned core, process;
  Cycle time = 0;
  CacheLine* selected = nullptr;
  const ParkWord* parked_on = nullptr;
  ParkWord has_ended{0};

 private:
  friend class Cores;

  class Wait {
   public:
    Wait(Thread& thread, const Reason& reason) noexcept;
    Wait(const Wait&) = delete;
    ~Wait();
    void pass_time();

   private:
    Thread& thread_;
    const Reason& reason_;
    const bool outermost_;
    Cycle began_ = kNoCycle, spinning_since_ = kNoCycle;
  };

  // The Itanium ABI's exceptions in flight, which belong to a stack.
  struct Exceptions {
    void* caught;
    unsigned uncaught;
  };

  bool take_turn() override { return true; }
  [[noreturn]] static void enter();
  void run() noexcept;
  void finish_chores();
  void do_chores();
  void catch_up();
  void disturb();
  void wait_until(Cycle at);
  Cycle obtain(LineNumber line, bool to_write);
  const void* locate_word(Address at, const void* word);
  void issue(const LoadStoreUnit::Store& store);
  void wait_for_stores(std::size_t left);
  void watch(LineNumber line);

  std::function<void()> work_;
  std::unique_ptr<tasks::Context> context_;
  Exceptions exceptions_{};

  LoadStoreUnit& unit_;

  unsigned waits_ = 0;              // Nested, as for a lock within an attempt.
  const Reason* reason_ = nullptr;  // Set once the outermost wait's first attempt has failed.
  std::vector<LineNumber> watched_;
  bool has_news_ = false, is_skipping_ = false;
  std::vector<std::weak_ptr<Chore>> chores_;
};

/// A word of simulated memory.
template <class T>
class Word {
 public:
  explicit Word(Address at, T value = {}) noexcept : at_(at), value_(value) {}

  [[nodiscard]] T load() const { return Thread::running()->load_word(at_, value_); }

  /// Begins a load that an out-of-order core would, because its address depends on no miss under way.
  void load_early() const { Thread::running()->load_early(at_); }

  void store(T value) { Thread::running()->store_word(at_, value_, value); }
  T exchange(T value) { return Thread::running()->read_modify_write(at_), std::exchange(value_, value); }

  /// On failure `expected` becomes what was there.
  bool compare_exchange(T& expected, T value) {
    Thread::running()->read_modify_write(at_);
    if (value_ != expected) return expected = value_, false;
    return value_ = value, true;
  }

 private:
  Address at_;
  T value_;
};

}  // namespace memferry::vlink::sim
