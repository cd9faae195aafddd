#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include <cstring>

#include "bindings.hpp"
#include "memferry/base/detail/fork.hpp"
#include "memferry/base/error.hpp"
#include "memferry/flow/named_channel.hpp"

namespace memferry::bindings {
namespace {

// A shorter copy costs less than giving up the GIL and taking it back.
constexpr std::size_t kCopyWithGil = 32 * KiB;

[[noreturn]] void raise_timeout(const char* message) {
  PyErr_SetString(PyExc_TimeoutError, message);
  throw nb::python_error();
}

// One end, which Python's threads use in turn. The GIL guards every field but the ends.
class ChannelEnd {
 public:
  ChannelEnd(std::string_view name, bool sends, std::uint64_t capacity, std::optional<unsigned> peer_user) {
    if (sends) {
      sender_.emplace(name, NamedChannelOptions{capacity, peer_user});
    } else {
      receiver_.emplace(name, NamedChannelOptions{capacity, peer_user});
    }
  }

  void push(nb::handle data, std::string_view label, std::optional<double> timeout) {
    Py_buffer buffer;
    if (PyObject_GetBuffer(data.ptr(), &buffer, PyBUF_SIMPLE) != 0) throw nb::python_error();
    const std::unique_ptr<Py_buffer, decltype(&PyBuffer_Release)> exported(&buffer, PyBuffer_Release);
    const NamedMessage message{{static_cast<const std::byte*>(buffer.buf), std::size_t(buffer.len)}, label};
    const Call call(*this, timeout);
    if (!sender_) throw Error::invalid("cannot push to a channel that was opened with mode 'r'");
    bool begun = false;
    const auto step = [&, &sender = *sender_](Deadline deadline) {
      return std::exchange(begun, true) ? sender.resume(message, deadline) : sender.push(message, deadline);
    };
    if (message.bytes.size() <= kCopyWithGil && step(Deadline{})) return;
    gave_up_ = true;
    if (!call.wait(step)) raise_timeout("the channel has no receiver, or no room");
    gave_up_ = false;
  }

  // Bytes, a label with a bytearray, or None once drained.
  nb::object pop(std::optional<double> timeout) {
    const Call call(*this, timeout);
    if (!receiver_) throw Error::invalid("cannot pop from a channel that was opened with mode 'w'");
    NamedReceiver& receiver = *receiver_;
    std::optional<NamedMessage> message;
    const auto step = [&](Deadline deadline) {
      return (message = receiver.peek(deadline)) || receiver.drained();
    };
    if (!step(Deadline{}) && !call.wait(step)) raise_timeout("the channel has no message");
    if (!message) return nb::none();

    const auto& [bytes, label] = *message;
    const bool plain = label.empty();
    const nb::object copy = nb::steal(
        (plain ? PyBytes_FromStringAndSize : PyByteArray_FromStringAndSize)(nullptr, std::ssize(bytes)));
    if (!copy.is_valid()) throw nb::python_error();
    char* to = plain ? PyBytes_AsString(copy.ptr()) : PyByteArray_AsString(copy.ptr());
    {
      std::optional<WithoutGil> unlocked;
      if (bytes.size() > kCopyWithGil) unlocked.emplace();
      std::memcpy(to, bytes.data(), bytes.size());
    }
    nb::object result = plain ? copy : nb::make_tuple(nb::bytes(label.data(), label.size()), copy);
    receiver.release();
    return result;
  }

  void close(std::optional<double> timeout) {
    if (sender_ && !dropped_) {
      const Call call(*this, timeout);
      const auto step = [&sender = *sender_](Deadline deadline) { return sender.close(deadline); };
      // A program that has stopped waiting for a receiver once does not want to wait again here.
      if (!step(Deadline{}) && !gave_up_ && !call.wait(step)) raise_timeout("the channel has no receiver");
    }
    drop();
  }

  // A call that is under way raises, and lets go of the end as it leaves.
  void drop() {
    dropped_ = true;
    if (busy_ != 0) return;
    sender_.reset();
    receiver_.reset();
  }

 private:
  class Call {
   public:
    Call(ChannelEnd& end, std::optional<double> timeout) : end_(end), limit_(deadline_of(timeout)) {
      // A thread that was busy at a fork is not in the child, where the end itself refuses the call.
      while (end.busy_ != 0 && end.forks_ == detail::fork_count()) {
        end.awaited_ = true;
        const auto is_free = [&](Deadline deadline) { return park(end.busy_, 1, deadline), end.busy_ == 0; };
        if (!wait(is_free)) raise_timeout("another thread is using the channel");
      }
      require_open();
      end.busy_.store(1, std::memory_order_relaxed);
    }
    Call(const Call&) = delete;
    ~Call() {
      end_.busy_.store(0, std::memory_order_relaxed);
      if (std::exchange(end_.awaited_, false)) wake(end_.busy_);
      if (end_.dropped_) end_.drop();
    }

    template <class Step>
    [[nodiscard]] bool wait(Step step) const {
      return wait_interruptibly([&](Deadline deadline) { return require_open(), step(deadline); }, limit_);
    }

   private:
    void require_open() const {
      if (end_.dropped_) throw Error::invalid("the channel is closed");
    }

    ChannelEnd& end_;
    Deadline limit_;
  };

  std::optional<NamedSender> sender_;
  std::optional<NamedReceiver> receiver_;
  ParkWord busy_{0};
  std::uint32_t forks_ = detail::fork_count();
  std::atomic<bool> dropped_{false};
  bool awaited_ = false, gave_up_ = false;
};

}  // namespace

void bind_channel(nb::module_& module) {
  nb::class_<ChannelEnd>(module, "ChannelEnd")
      .def(nb::init<std::string_view, bool, std::uint64_t, std::optional<unsigned>>(), "name"_a, "sends"_a,
           "capacity"_a, "peer_user"_a.none())
      .def("push", &ChannelEnd::push, "data"_a, "label"_a, "timeout"_a.none())
      .def("pop", &ChannelEnd::pop, "timeout"_a.none())
      .def("close", &ChannelEnd::close, "timeout"_a.none())
      .def("drop", &ChannelEnd::drop);
}

}  // namespace memferry::bindings
