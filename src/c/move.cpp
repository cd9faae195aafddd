#include "c/boundary.hpp"
#include "memferry/move/mover.hpp"

using namespace memferry;
using namespace memferry::c;

struct memferry_ticket : Ticket {};

memferry_status memferry_copy(const memferry_buffer* dst, const memferry_buffer* src, const char* engine,
                              const memferry_ticket* after, memferry_ticket** ticket, memferry_error* error) {
  return guarded(error, [&] {
    const CopyOptions options{.engine = engine == nullptr ? "" : engine, .after = after};
    *ticket = new memferry_ticket{copy(dst->region, src->region, options)};
  });
}

memferry_status memferry_ticket_wait(const memferry_ticket* ticket, double timeout, memferry_error* error) {
  return guarded(error, [&] { return in_time(ticket->wait(deadline_after(timeout))); });
}

void memferry_ticket_cancel(const memferry_ticket* ticket) { ticket->cancel(); }
void memferry_ticket_release(memferry_ticket* ticket) { delete ticket; }
