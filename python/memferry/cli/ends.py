"""The input and the output of a command that filters bytes, with gzip's care for files."""

import contextlib
import fcntl
import os
import select
import signal
import stat
import sys
from collections.abc import Callable, Iterator

from memferry.base import replacing

STANDARD = "-"


@contextlib.contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Let a signal that would kill the process at once remove the unfinished output first."""
    with contextlib.ExitStack() as exits:
        for ending in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(ending) is signal.SIG_DFL:
                signal.signal(ending, lambda number, _: sys.exit(128 + number))
                exits.callback(signal.signal, ending, signal.SIG_DFL)
        yield


@contextlib.contextmanager
def _saying(action: str) -> Iterator[None]:
    """Name the user's file in an error, which may have none, or a temporary one."""
    try:
        yield
    except OSError as error:
        if error.errno is None or isinstance(error, BrokenPipeError):
            raise
        raise OSError(f"cannot {action}: {error.strerror}") from None


class _End:
    """A descriptor with no buffer, so that nothing is left to flush after a failure."""

    def __init__(self, descriptor: int, name: str, event: int) -> None:
        self.descriptor = descriptor
        self.name = name
        self.size = 0
        self.status = os.fstat(descriptor)
        self._poll = select.poll()
        self._poll.register(descriptor, event)
        # A pipe's usual 64 KiB would be work for one thread. Anything else refuses this.
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, 1 << 20)

    def _wait(self) -> None:
        # A signal that comes just before a call that blocks is handled only after it.
        while not self._poll.poll(200):
            pass


class Input(_End):
    def __init__(self, descriptor: int, name: str) -> None:
        super().__init__(descriptor, name, select.POLLIN)
        self.on_read: Callable[[int], None] = lambda size: None

    def readinto(self, room: memoryview) -> int:
        with _saying(f"read {self.name}"):
            self._wait()
            return self._count(os.readv(self.descriptor, [room]))

    def read(self, size: int) -> bytes:
        with _saying(f"read {self.name}"):
            self._wait()
            self._count(len(data := os.read(self.descriptor, size)))
        return data

    def _count(self, size: int) -> int:
        self.size += size
        self.on_read(size)
        return size


class Output(_End):
    def __init__(self, descriptor: int, name: str) -> None:
        super().__init__(descriptor, name, select.POLLOUT)

    def write(self, data: memoryview) -> int:
        done = 0
        with _saying(f"write {self.name}"):
            while done < len(data):
                self._wait()
                done += os.write(self.descriptor, data[done:])
        self.size += done
        return done


@contextlib.contextmanager
def reading(path: str) -> Iterator[Input]:
    name = "standard input" if path == STANDARD else path
    with _saying(f"read {name}"):
        file = open(0 if path == STANDARD else path, "rb", 0, closefd=path != STANDARD)  # noqa: SIM115
    with file:
        yield Input(file.fileno(), name)


@contextlib.contextmanager
def writing(path: str, source: Input, force: bool) -> Iterator[Output]:
    """Give where to write. A file appears, or replaces another, only when it is whole and on the disk."""
    name = "standard output" if path == STANDARD else path
    with _saying(f"write {name}"):
        found = os.fstat(1) if path == STANDARD else os.stat(path) if os.path.exists(path) else None
    # A terminal or /dev/null may be both ends.
    holds_data = found is not None and (stat.S_ISREG(found.st_mode) or stat.S_ISBLK(found.st_mode))
    if found and holds_data and os.path.samestat(found, source.status):
        raise ValueError(f"{name} is the input too; name another OUT")
    if path in (STANDARD, "/dev/stdout"):
        yield Output(1, name)
        return
    if holds_data and not force and not _may_replace(path):
        raise FileExistsError(f"{path} exists; give --force to replace it")
    if found and not stat.S_ISREG(found.st_mode):
        with _saying(f"write {name}"):
            file = open(path, "wb", 0)  # noqa: SIM115
        with file:
            yield Output(file.fileno(), name)
        return
    with _new_file(path, source) as output:
        yield output
        if not found and not force and os.path.exists(path):
            raise FileExistsError(f"{path} has appeared meanwhile; give --force to replace it")


@contextlib.contextmanager
def _new_file(path: str, source: Input) -> Iterator[Output]:
    """It gets the mode and the times of a named input, and is private until then."""
    origin = source.status if source.descriptor != 0 and stat.S_ISREG(source.status.st_mode) else None
    mode = (
        origin.st_mode & 0o777 if origin else os.stat(path).st_mode & 0o777 if os.path.exists(path) else None
    )
    with replacing(path, keep_mode=False) as temporary:
        with _saying(f"write {path}"):
            descriptor = os.open(
                temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666 if mode is None else 0o600
            )
        try:
            yield Output(descriptor, path)
            with _saying(f"write {path}"):
                # Some file systems have none of these, and only some users may give a file away.
                with contextlib.suppress(OSError):
                    if origin:
                        os.utime(descriptor, ns=(origin.st_atime_ns, origin.st_mtime_ns))
                        os.fchown(descriptor, -1, origin.st_gid)
                with contextlib.suppress(OSError):
                    if mode is not None:
                        os.fchmod(descriptor, mode)
                os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _may_replace(path: str) -> bool:
    if not (os.isatty(0) and os.isatty(2)):
        return False
    print(f"memferry: {path} exists; replace it? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
