/// Virtual-Link as a program sees it: queues opened by name, and the instructions that move lines through
/// them. Only a thread of a Model may call these. channel.hpp is the library on top.
///
///     producer: line.write(bytes);
///               wait_until("room", [&] { return vl_select(line), vl_push(out) == Status::done; });
///     consumer: wait_until("a line", [&] {
///                 if (line.read(into) != 0) return true;
///                 if (!vl_select(line) && line.is_empty()) vl_fetch(in);
///                 return false;
///               });
///
/// A line is *pushable* while the routing device may fill it. It stops being so when it leaves its core's
/// cache, when another core uses it, and at a context switch. The device then keeps the data.
///
/// An instruction *faults*, by throwing an Error, if the caller's process has not opened the endpoint for it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string_view>

namespace memferry::vlink {

namespace sim {
struct Chip;
class System;
}  // namespace sim

/// What a line carries. Its other two bytes are control: how many of these are valid, and a spare.
inline constexpr std::size_t kPayloadBytes = 62;

/// A cache line of an endpoint's buffer. It is empty at first.
class CacheLine {
 public:
  CacheLine();
  CacheLine(const CacheLine&) = delete;
  ~CacheLine();

  /// Fills it. Throws unless there are 1 to kPayloadBytes.
  void write(std::span<const std::byte> bytes);

  /// Copies out what it holds, empties it and returns the count, which is 0 if it was empty.
  /// Throws if `into` is too short.
  std::size_t read(std::span<std::byte> into);

  [[nodiscard]] bool is_empty() const;

 private:
  friend class sim::System;
  std::shared_ptr<sim::Chip> chip_;
  std::uint64_t address_;
  std::array<std::byte, kPayloadBytes + 2> bytes_{};
  bool registered_ = false;
};

enum class Access { push, fetch };
enum class Sharing { this_process, any_process };

/// A device address in the process that opened it.
enum class Endpoint : std::uint64_t {};

/// Maps an endpoint of the queue `name`, and makes the queue with that `sharing` if there is none.
/// Throws if it is another process's own, or the device has no room for another queue.
[[nodiscard]] Endpoint vl_open(std::string_view name, Access access, Sharing sharing = Sharing::this_process);

/// Unmaps it. No line is filled for it afterwards, and what was on its way goes to other consumers.
void vl_close(Endpoint endpoint);

/// Frees the name. The queue goes, with any lines in it, when its last endpoint is closed.
void vl_unlink(std::string_view name);

enum class Status {
  done,
  not_selected,  ///< No vl_select came before, or a context switch came between.
  refused,       ///< The device has no room, or is busy. Nothing changed.
};

/// Brings `line` into this core's cache for writing, and latches it for the next of the three instructions
/// below. Returns whether it is pushable.
bool vl_select(CacheLine& line);

/// Hands the selected line to the queue, and empties it.
Status vl_push(Endpoint endpoint);

/// Makes the selected line pushable, and asks for the queue's next line there.
Status vl_fetch(Endpoint endpoint);

/// SPAMeR: makes the lines of `ring` pushable, and lets the device fill them unasked and in turn, each when
/// it is empty, beginning with the selected one. They must have been made together, as in one array.
Status spamer_register(Endpoint endpoint, std::span<CacheLine> ring);

/// Takes back the endpoint's requests and registrations.
Status vl_withdraw(Endpoint endpoint);

/// Polls until `attempt` returns true, and gives way to other threads of the core. An attempt should depend
/// only on lines and instructions. `what` is for the report of a deadlock.
void wait_until(std::string_view what, const std::function<bool()>& attempt);

}  // namespace memferry::vlink
