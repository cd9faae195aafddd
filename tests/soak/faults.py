"""The faults: how each is turned on, how its strikes are counted, and which errors it excuses."""

import collections
import contextlib
import mmap
import os
import re
import resource
import signal
import threading

import psutil

import memferry as mf

# saboteur.cpp strikes with these, and counts them in this order.
INJECTED = [
    "short read",
    "short write",
    "failed read",
    "failed write",
    "refused memory",
    "refused thread",
    "io_uring forbidden",
    "mbind forbidden",
]
ODDS_SIZE = 8 * (2 * len(INJECTED) + 1)
KILLS = ["killed peer", "killed writer", "killed command", "killed worker"]
# A round draws from the first. The second hold for the whole life of a confined process.
ARMED = [*INJECTED[:-2], "full disk", "memory limit", "signals", "Ctrl-C", "fork", *KILLS]
STANDING = INJECTED[-2:]

# An error must be of the kind that its fault calls for, and name the cause. Other faults excuse none.
_NAMES_A_FILE = r"(?s)^(?=.*/soak-).*"
_NO_SPACE = ((OSError, MemoryError), _NAMES_A_FILE + "No space left on device")
_EXCUSES = {
    "failed read": (OSError, _NAMES_A_FILE + "Input/output error"),
    "failed write": _NO_SPACE,
    "full disk": _NO_SPACE,
    "refused memory": (MemoryError, ""),
    "refused thread": ((OSError, MemoryError), "cannot start a thread"),
    "memory limit": ((OSError, MemoryError), ""),
    "Ctrl-C": (KeyboardInterrupt, ""),
}


class Faults:
    """Those of one runner and its children."""

    def __init__(self, folder, small_disk):
        with (folder / "odds").open("r+b") as file:
            self._odds = memoryview(mmap.mmap(file.fileno(), ODDS_SIZE)).cast("Q")
        self._small_disk = small_disk
        self._seen = collections.Counter()
        self._before = collections.Counter()
        self._interruptible = False
        self.chosen = []
        signal.signal(signal.SIGUSR1, lambda *_: None)
        signal.signal(signal.SIGINT, self._interrupt)

    def strikes(self):
        injected = dict(zip(INJECTED, self._odds[len(INJECTED) :], strict=False))
        return self._seen + collections.Counter(injected)

    def count(self, fault):
        self._seen[fault] += 1

    def excuses(self, error):
        """Return whether a fault that has struck in this round accounts for `error`."""
        # These two strike in the kernel, so only their errors show that they did.
        unseen = [fault for fault in ("full disk", "memory limit") if fault in self.chosen]
        for fault in [*(self.strikes() - self._before), *unseen]:
            kind, words = _EXCUSES.get(fault, ((), ""))
            if isinstance(error, kind) and re.search(words, str(error)):
                if isinstance(error, mf.codec.FrameError):  # It would send the user to look for damage.
                    return False
                if fault in unseen:
                    self.count(fault)
                return True
        return False

    def choose(self, chosen):
        self.chosen = chosen
        self._before = self.strikes()

    @contextlib.contextmanager
    def armed(self, rng):
        self._odds[-1] = rng.getrandbits(63)
        with contextlib.ExitStack() as stack:
            if "full disk" in self.chosen:
                stack.enter_context(self._full_disk(rng.choice([0, 4096, 1 << 16, 1 << 20, 3 << 20])))
            if "signals" in self.chosen:
                stack.enter_context(_meanwhile(0.002, self._signal_every_thread, again=True))
            if "Ctrl-C" in self.chosen:
                stack.enter_context(
                    _meanwhile(rng.expovariate(30), lambda: os.kill(os.getpid(), signal.SIGINT))
                )
            for index, fault in enumerate(INJECTED):
                if fault in self.chosen:
                    self._odds[index] = rng.choice([2, 5, 20, 80])
                    stack.callback(self._odds.__setitem__, index, 0)
            if "memory limit" in self.chosen:
                stack.enter_context(_memory_limit(rng.choice([2, 6, 12, 24]) << 20))
            yield

    def interruptibly(self, act):
        """Let Ctrl-C reach `act`, and not the soak's own code."""
        try:
            self._interruptible = True
            act()
        finally:
            self._interruptible = False

    def _interrupt(self, *_):
        if self._interruptible:
            self._interruptible = False
            self.count("Ctrl-C")
            raise KeyboardInterrupt

    def _signal_every_thread(self):
        # Given a thread's id, kill() prefers that thread.
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(thread), signal.SIGUSR1)
                self.count("signals")

    @contextlib.contextmanager
    def _full_disk(self, room):
        status = os.statvfs(self._small_disk)
        ballast = self._small_disk / "ballast"
        with ballast.open("wb") as file:
            os.posix_fallocate(file.fileno(), 0, status.f_bavail * status.f_frsize - room)
        try:
            yield
        finally:
            ballast.unlink()


@contextlib.contextmanager
def _memory_limit(room):
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


@contextlib.contextmanager
def _meanwhile(delay, action, again=False):
    ended = threading.Event()

    def run():
        while not ended.wait(delay):
            action()
            if not again:
                return

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
