// What the driver does with bad input, and with processes that die.
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/time.h>

#include "guest/card_fixture.hpp"
#include "move/card/ring.hpp"

namespace memferry::testing {
namespace {

// The errno of a request, or 0.
template <class Request>
int answer(unsigned long code, Request request) {
  return card::Session::at(find_place("card")).port().request(code, &request);
}

std::uint32_t status_after(card::Ring& ring, const mfc_descriptor& descriptor) {
  ring.push(descriptor);
  ring.ring_bell();
  ring.wait(ring.submitted());
  return ring.reap().value_or(~0U);
}

TEST_F(GuestCard, BadDescriptorsFaultAndReachNoOtherProcess) {
  in_new_process([] {
    const Bytes bytes = random_bytes(4096, 1);
    const Region ours = card_holding(card(), bytes);
    const Buffer pinned = pinned_buffer(card(), bytes.size());
    std::ranges::copy(bytes, pinned.data());
    const std::uint64_t window = card::Session::at(card()).pinned_near(pinned.data()).window;
    in_new_process([&] {
      card::Session& session = card::Session::at(card());
      card::Ring ring(session, 2);
      const auto status = [&](std::uint8_t opcode, std::uint64_t dst, std::uint64_t src, std::uint64_t size) {
        return status_after(ring, {.opcode = opcode, .destination = dst, .source = src, .length = size});
      };
      EXPECT_EQ(status(MFC_OP_FILL, ours.offset, 0, 4096), MFC_STATUS_CARD_FAULT);
      const Buffer own(card(), 4096);
      const std::uint64_t at = own.region().offset;
      EXPECT_EQ(status(MFC_OP_FROM_CARD, window, at, 4096), MFC_STATUS_HOST_FAULT);
      EXPECT_EQ(status(MFC_OP_TO_CARD, at, window, 4096), MFC_STATUS_HOST_FAULT);
      EXPECT_EQ(status(MFC_OP_FILL, at, 0, 0), MFC_STATUS_BAD_RANGE);
      EXPECT_EQ(status(MFC_OP_FILL, -4096, 0, 8192), MFC_STATUS_BAD_RANGE);
      EXPECT_EQ(status(99, at, at, 1), MFC_STATUS_BAD_DESCRIPTOR);

      std::uint64_t lent = 0;
      ASSERT_EQ(session.pin(Region::of(std::span(bytes)), false, lent), 0);
      EXPECT_EQ(status(MFC_OP_FROM_CARD, lent, at, 4096), MFC_STATUS_HOST_FAULT);
      EXPECT_EQ(status(MFC_OP_TO_CARD, at, lent, 4096), MFC_STATUS_OK);
      session.unpin(lent);
      EXPECT_EQ(status(MFC_OP_TO_CARD, at, lent, 4096), MFC_STATUS_HOST_FAULT);

      card::MappedRing wild{{.entries = 4}};
      ASSERT_EQ(session.port().request(MFCARD_OPEN_RING, &wild.info), 0);
      ASSERT_EQ(session.port().map(wild), 0);
      session.port().ring_bell(wild, 5);
      EXPECT_EQ(answer(MFCARD_WAIT, mfcard_wait{wild.info.number, 1}), 0);
      EXPECT_EQ(reinterpret_cast<mfc_completion*>(wild.memory + 4 * sizeof(mfc_descriptor))->status,
                MFC_STATUS_BAD_DOORBELL);
      EXPECT_EQ(answer(MFCARD_CLOSE_RING, wild.info), EBUSY);
      EXPECT_EQ(status(MFC_OP_FILL, at, 0, 4096), MFC_STATUS_OK);
    });
    EXPECT_TRUE(same_bytes(pinned.span(), bytes));
    EXPECT_TRUE(same_bytes(bytes_on_card(ours), bytes));
  });
}

TEST_F(GuestCard, BadRequestsGetAnErrno) {
  in_new_process([] {
    card::Port& port = card::Session::at(card()).port();
    EXPECT_EQ(answer(_IOW(MFCARD_IOCTL_TYPE, 99, int), 0), ENOTTY);
    EXPECT_EQ(answer(_IOW(MFCARD_IOCTL_TYPE, _IOC_NR(MFCARD_PIN), int), 0), ENOTTY);
    EXPECT_EQ(port.request(MFCARD_PIN, nullptr), EFAULT);
    EXPECT_EQ(port.request(MFCARD_INFO, nullptr), EFAULT);
    EXPECT_EQ(answer(MFCARD_ALLOCATE, mfcard_memory{}), EINVAL);
    EXPECT_EQ(answer(MFCARD_ALLOCATE, mfcard_memory{.size = ~0ULL}), ENOMEM);
    EXPECT_EQ(answer(MFCARD_ALLOCATE, mfcard_memory{.size = 1, .flags = 8}), EINVAL);
    EXPECT_EQ(answer(MFCARD_FREE, mfcard_memory{}), EINVAL);
    EXPECT_EQ(answer(MFCARD_PIN, mfcard_pin{.address = 4096}), EINVAL);
    EXPECT_EQ(answer(MFCARD_PIN, mfcard_pin{.address = ~0ULL, .size = 2}), EINVAL);
    EXPECT_EQ(answer(MFCARD_PIN, mfcard_pin{.address = 4096, .size = 1}), EFAULT);
    EXPECT_EQ(answer(MFCARD_PIN, mfcard_pin{.size = 1ULL << 50}), ENOSPC);
    EXPECT_EQ(answer(MFCARD_UNPIN, mfcard_pin{}), EINVAL);
    EXPECT_EQ(answer(MFCARD_OPEN_RING, mfcard_ring{.entries = 1U << 20}), EINVAL);
    EXPECT_EQ(answer(MFCARD_CLOSE_RING, mfcard_ring{}), EINVAL);
    EXPECT_EQ(answer(MFCARD_WAIT, mfcard_wait{}), EINVAL);
    mfcard_name name{.name = "unmapped"};
    EXPECT_EQ(answer(MFCARD_PUBLISH, name), EINVAL);
    std::ranges::fill(name.name, 'x');
    EXPECT_EQ(answer(MFCARD_OPEN, name), ENAMETOOLONG);

    // A ring belongs to one session, and a session to one process.
    card::MappedRing ring{{.entries = 2}};
    ASSERT_EQ(port.request(MFCARD_OPEN_RING, &ring.info), 0);
    EXPECT_EQ(card::open_driver("/dev/mfcard0")->map(ring), EINVAL);
    EXPECT_TRUE(holds_in_child(
        [&] { return port.map(ring) == EPERM && port.request(MFCARD_CLOSE_RING, &ring) == EPERM; }));
    ring.info.memory_size *= 2;
    EXPECT_EQ(port.map(ring), EINVAL);
    EXPECT_EQ(answer(MFCARD_CLOSE_RING, ring.info), 0);
  });
}

TEST_F(GuestCard, RingsRunOutAndComeBack) {
  in_new_process([] {
    card::Port& port = card::Session::at(card()).port();
    mfcard_ring ring{.entries = 2};
    while (port.request(MFCARD_OPEN_RING, &ring) == 0) {
    }
    ASSERT_EQ(ring.number, MFC_FUNCTIONS - 1);
    EXPECT_TRUE(fails(ErrorKind::unavailable, "all 511 rings", [] { CardQueue{card()}; }));
    ASSERT_EQ(port.request(MFCARD_CLOSE_RING, &ring), 0);
    const Bytes bytes = random_bytes(100, 1);
    EXPECT_TRUE(same_bytes(bytes_on_card(card_holding(card(), bytes)), bytes));
  });
}

TEST_F(GuestCard, TakesEverythingBackFromAProcessThatIsKilled) {
  in_new_process([] {
    const mfcard_info before = card::Session::at(card()).info();
    const std::uint64_t pinned = pinned_pages();
    std::array<int, 2> gate{};
    ASSERT_EQ(pipe(gate.data()), 0);
    const pid_t victim = start_child([&] {
      const Buffer there(card(), MiB), host = pinned_buffer(card(), MiB);
      CardQueue queue(card());
      queue.wait(queue.fill(there.region().slice(0, 4096), std::byte{0x5e}));
      // Its own child outlives it, and has the device open.
      start_child([&] {
        close(gate[1]);
        char nothing = 0;
        std::ignore = read(gate[0], &nothing, 1);
      });
      for (int i = 0; i < 1000; ++i) queue.copy(host.region(), there.region());
      kill(getpid(), SIGKILL);
    });
    int status = 0;
    waitpid(victim, &status, 0);
    EXPECT_EQ(status, SIGKILL);
    const mfcard_info after = card::Session::at(card()).info();
    EXPECT_EQ(after.free_bytes, before.free_bytes);
    EXPECT_EQ(after.free_rings, before.free_rings);
    EXPECT_EQ(pinned_pages(), pinned);
    close(gate[1]);

    // It gets the same frame, and the same pages may be anyone's now.
    const Bytes untouched(4 * MiB);
    EXPECT_TRUE(same_bytes(bytes_on_card(Buffer(card(), 4096).region()), Bytes(4096)));
    EXPECT_TRUE(same_bytes(untouched, Bytes(untouched.size())));
  });
}

TEST_F(GuestCard, ASignalEndsAWaitAndAKillEndsAScrub) {
  in_new_process([] {
    const mfcard_info before = card::Session::at(card()).info();
    const pid_t victim = start_child([&] {
      mfcard_ring ring{.entries = 2};
      const itimerval often{{0, 20'000}, {0, 20'000}}, never{};
      if (card::Session::at(card()).port().request(MFCARD_OPEN_RING, &ring) != 0) return;
      signal(SIGALRM, [](int) {});
      setitimer(ITIMER_REAL, &often, nullptr);
      if (answer(MFCARD_WAIT, mfcard_wait{ring.number, 1}) != EINTR) return;
      setitimer(ITIMER_REAL, &never, nullptr);
      (void)answer(MFCARD_ALLOCATE, mfcard_memory{.size = before.free_bytes});
    });
    int status = 0;
    while (free_on(card()) != 0 && waitpid(victim, &status, WNOHANG) == 0) usleep(1000);
    ASSERT_EQ(free_on(card()), 0U);
    kill(victim, SIGKILL);
    waitpid(victim, &status, 0);
    EXPECT_EQ(status, SIGKILL);
    EXPECT_EQ(free_on(card()), before.free_bytes);
    EXPECT_EQ(card::Session::at(card()).info().free_rings, before.free_rings);
  });
}

}  // namespace
}  // namespace memferry::testing
