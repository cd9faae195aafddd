// The contenders of the channel bench between processes. A link is made before a fork. Each process then
// opens its side, 0 or 1, and sends to the other and receives from it, into memory of its own.
#pragma once

#include <array>
#include <cstring>

#include "channel_queues.hpp"

namespace bench {

inline std::string link_name(pid_t parent, int side) {
  return "memferry-bench-" + std::to_string(parent) + "-" + std::to_string(side);
}

class OurLink {
 public:
  void open(int side) {
    in_.emplace(link_name(parent_, side));
    out_.emplace(link_name(parent_, 1 - side));
  }
  void send(std::span<const std::byte> message) { out_->push(message); }
  std::span<const std::byte> receive(std::span<std::byte> room) {
    const std::span bytes = in_->peek().value().bytes;
    std::memcpy(room.data(), bytes.data(), std::min(room.size(), bytes.size()));
    in_->release();
    return room;
  }

 private:
  pid_t parent_ = getpid();
  std::optional<mf::NamedReceiver> in_;
  std::optional<mf::NamedSender> out_;
};

/// As large as a user may make a pipe, and read through a buffer.
class PipeLink {
 public:
  PipeLink() {
    for (auto& ends : pipes_) {
      require(pipe(ends.data()) == 0, "cannot make a pipe");
      fcntl(ends[0], F_SETPIPE_SZ, 1 << 20);
    }
  }
  PipeLink(const PipeLink&) = delete;
  ~PipeLink() {
    close(in_);
    close(out_);
  }

  void open(int side) {
    in_ = pipes_[side][0];
    out_ = pipes_[1 - side][1];
    close(pipes_[side][1]);
    close(pipes_[1 - side][0]);
  }
  void send(std::span<const std::byte> message) const {
    if (write(out_, message.data(), message.size()) != std::ssize(message)) broke();
  }
  std::span<const std::byte> receive(std::span<std::byte> room) {
    if (room.size() > unread_.size()) {
      const std::span into = room.size() > buffer_.size() ? room : buffer_;
      std::size_t have = std::ranges::copy(unread_, into.begin()).out - into.begin();
      while (have < room.size()) {
        const ssize_t count = read(in_, into.data() + have, into.size() - have);
        if (count <= 0) broke();
        have += count;
      }
      unread_ = into.first(have);
    }
    return std::exchange(unread_, unread_.subspan(room.size())).first(room.size());
  }

 private:
  [[noreturn]] static void broke() { throw mf::Error::invalid("the pipe broke"); }

  std::array<std::array<int, 2>, 2> pipes_{};
  int in_ = -1, out_ = -1;
  std::vector<std::byte> buffer_ = std::vector<std::byte>(64 << 10);
  std::span<std::byte> unread_;
};

#ifdef MEMFERRY_BENCH_ZMQ
class ZmqLink {
 public:
  ZmqLink() { zmq_msg_init(&message_); }
  ZmqLink(const ZmqLink&) = delete;
  ~ZmqLink() { zmq_msg_close(&message_); }

  void open(int side) {
    constexpr int kDefaultCapacity = 1000;
    context_.reset(zmq_ctx_new());
    in_ = zmq_open(context_, ZMQ_PULL, "ipc://@" + link_name(parent_, side), kDefaultCapacity);
    out_ = zmq_open(context_, ZMQ_PUSH, "ipc://@" + link_name(parent_, 1 - side), kDefaultCapacity);
  }
  void send(std::span<const std::byte> message) { zmq_send(out_.get(), message.data(), message.size(), 0); }
  std::span<const std::byte> receive(std::span<std::byte> /*room*/) {
    zmq_msg_recv(&message_, in_.get(), 0);
    return {static_cast<const std::byte*>(zmq_msg_data(&message_)), zmq_msg_size(&message_)};
  }

 private:
  pid_t parent_ = getpid();
  ZmqHandle context_{nullptr, zmq_ctx_term}, in_{nullptr, zmq_close}, out_{nullptr, zmq_close};
  zmq_msg_t message_{};
};
#endif

}  // namespace bench
