#include <utility>

#include "c/boundary.hpp"
#include "memferry/flow/named_channel.hpp"

using namespace memferry;
using namespace memferry::c;

struct memferry_sender : NamedSender {
  using NamedSender::NamedSender;
};

struct memferry_receiver : NamedReceiver {
  using NamedReceiver::NamedReceiver;
  bool holds_message = false;
};

memferry_status memferry_sender_open(const char* name, uint64_t capacity, memferry_sender** sender,
                                     memferry_error* error) {
  return guarded(error, [&] {
    NamedChannelOptions options;
    if (capacity != 0) options.capacity = capacity;
    *sender = new memferry_sender(name, options);
  });
}

memferry_status memferry_sender_push(memferry_sender* sender, const void* data, size_t size, double timeout,
                                     memferry_error* error) {
  return guarded(error, [&] { return in_time(sender->push(span_at(data, size), deadline_after(timeout))); });
}

memferry_status memferry_sender_close(memferry_sender* sender, double timeout, memferry_error* error) {
  return guarded(error, [&] { return in_time(sender->close(deadline_after(timeout))); });
}

void memferry_sender_release(memferry_sender* sender) { delete sender; }

memferry_status memferry_receiver_open(const char* name, memferry_receiver** receiver,
                                       memferry_error* error) {
  return guarded(error, [&] { *receiver = new memferry_receiver(name); });
}

memferry_status memferry_receiver_pop(memferry_receiver* receiver, double timeout, const void** data,
                                      size_t* size, memferry_error* error) {
  return guarded(error, [&] {
    if (std::exchange(receiver->holds_message, false)) receiver->release();
    const std::optional<NamedMessage> message = receiver->peek(deadline_after(timeout));
    if (!message) return receiver->drained() ? MEMFERRY_END : MEMFERRY_TIMEOUT;
    receiver->holds_message = true;
    *data = message->bytes.data();
    *size = message->bytes.size();
    return MEMFERRY_OK;
  });
}

void memferry_receiver_release(memferry_receiver* receiver) {
  // A sender that closes would take the last message for unread.
  if (receiver != nullptr && receiver->holds_message) guarded(nullptr, [&] { receiver->release(); });
  delete receiver;
}
