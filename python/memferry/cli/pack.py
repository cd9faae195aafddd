"""`memferry pack` and `memferry unpack`."""

import contextlib
import dataclasses
import os
import signal
import stat
import sys
from collections.abc import Callable, Iterator
from typing import BinaryIO

from memferry import _core, codec
from memferry.base import replacing
from memferry.codec.files import BLOCK, PipeReader
from memferry.codec.frames import new_writer

SUFFIX = ".mfz"
STANDARD = "-"


@dataclasses.dataclass(frozen=True)
class Manner:
    threads: int | None
    force: bool
    quiet: bool


def check_options(codec_name: str, chunk_size: str) -> None:
    new_writer(codec_name, 0, 0, chunk_size, 1)


def pack(
    source: str, target: str | None, codec_name: str, shuffle: int, chunk_size: str, how: Manner
) -> None:
    if target is None:
        if source.endswith(SUFFIX) and not how.force:
            raise ValueError(
                f"{source} already ends in {SUFFIX}; name OUT, or give --force, to pack it again"
            )
        target = STANDARD if source == STANDARD else source + SUFFIX
    if target == STANDARD and os.isatty(1) and not how.force:
        raise ValueError("a frame is not written to a terminal; name OUT, or give --force")
    with _transfer(source, target, how) as (reader, writer, report):
        frame = codec.open(
            writer, "wb", codec_name, shuffle=shuffle, chunk_size=chunk_size, threads=how.threads
        )  # type: ignore[call-overload]
        block = memoryview(bytearray(_block_size(how)))
        with frame:
            while size := reader.readinto(block):  # type: ignore[attr-defined]
                frame.write(block[:size])
                report(frame.tell())


def unpack(source: str, target: str | None, how: Manner) -> None:
    if target is None:
        if source != STANDARD and os.path.splitext(source)[1] != SUFFIX:
            raise ValueError(f"{source} does not end in {SUFFIX}; name OUT too")
        target = source.removesuffix(SUFFIX)
    if source == STANDARD and os.isatty(0) and not how.force:
        raise ValueError("a frame is not read from a terminal; name IN, or give --force")
    with _transfer(source, target, how) as (reader, writer, report):
        block = memoryview(bytearray(_block_size(how)))
        with PipeReader(reader, how.threads, _name(source, "input")) as frame:
            while size := frame.readinto(block):
                writer.write(block[:size])
                report(frame.stored_size)


def _block_size(how: Manner) -> int:
    return BLOCK * min(how.threads or _core.machine().threads, 4)


def _name(path: str, standard: str) -> str:
    return f"standard {standard}" if path == STANDARD else path


@contextlib.contextmanager
def _saying(action: str) -> Iterator[None]:
    """Name the user's file in an error, which may have none, or a temporary one."""
    try:
        yield
    except OSError as error:
        if error.errno is None or isinstance(error, BrokenPipeError | codec.FrameError):
            raise
        raise OSError(f"cannot {action}: {error.strerror}") from None


class _Output:
    """A descriptor with no buffer, so that nothing is left to flush after a failure."""

    def __init__(self, descriptor: int, name: str) -> None:
        self._descriptor = descriptor
        self._name = name
        self.size = 0

    def write(self, data: memoryview) -> int:
        with _saying(f"write {self._name}"):
            done = 0
            while done < len(data):
                done += os.write(self._descriptor, data[done:])
        self.size += done
        return done


@contextlib.contextmanager
def _transfer(
    source: str, target: str, how: Manner
) -> Iterator[tuple[BinaryIO, _Output, Callable[[int], None]]]:
    """Give both ends, and a function that shows how much has been read."""
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) is signal.SIG_DFL:
            signal.signal(ending, lambda number, _: sys.exit(128 + number))
    shown = not how.quiet and sys.stderr.isatty() and not (target == STANDARD and os.isatty(1))
    with _saying(f"read {_name(source, 'input')}"), open(0 if source == STANDARD else source, "rb") as reader:
        origin = os.fstat(reader.fileno())
        regular = stat.S_ISREG(origin.st_mode)
        with (
            _output(target, origin, how.force, inherit=regular and source != STANDARD) as writer,
            _progress(_name(source, "input"), origin.st_size if regular else None, shown) as advance,
        ):
            done = 0

            def report(size: int) -> None:
                nonlocal done
                advance(done := size)

            yield reader, writer, report
    if shown:
        before = origin.st_size if regular else done
        sizes = f"{_core.format_size(before)} to {_core.format_size(writer.size)}"
        share = f" ({writer.size / before:.1%})" if 0 < writer.size < before else ""
        print(f"{_name(source, 'input')}: {sizes}{share}", file=sys.stderr)


@contextlib.contextmanager
def _output(target: str, origin: os.stat_result, force: bool, inherit: bool) -> Iterator[_Output]:
    """Give where to write. A file appears only when it is whole and on the disk."""
    name = _name(target, "output")
    with _saying(f"write {name}"):
        found = None
        with contextlib.suppress(FileNotFoundError):
            found = os.stat(1 if target == STANDARD else target)
    if found and stat.S_ISREG(found.st_mode) and os.path.samestat(found, origin):
        raise ValueError(f"{name} is the input too; name another OUT")
    if target == STANDARD:
        yield _Output(1, name)
        return
    # As /dev/null, a named pipe, and /dev/stdout even when the shell has sent it to a file.
    direct = found and (
        not stat.S_ISREG(found.st_mode) or os.path.samestat(found, _standard_output() or origin)
    )
    if found and (not direct or stat.S_ISBLK(found.st_mode)) and not force and not _may_replace(target):
        raise FileExistsError(f"{target} exists; give --force to replace it")
    with contextlib.ExitStack() as exits:
        with _saying(f"write {name}"):
            if direct:
                descriptor = os.open(target, os.O_WRONLY | os.O_APPEND * stat.S_ISREG(found.st_mode))  # type: ignore[union-attr]
            else:
                # It is never more open to others than its input is.
                mode = stat.S_IMODE(origin.st_mode) & 0o777 if inherit else 0o666
                temporary = exits.enter_context(replacing(target))
                descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        exits.callback(os.close, descriptor)
        yield _Output(descriptor, name)
        if direct:
            return
        if not found and not force and os.path.exists(target):
            raise FileExistsError(f"{target} has appeared meanwhile; give --force to replace it")
        with _saying(f"write {name}"):
            if inherit:
                os.utime(descriptor, ns=(origin.st_atime_ns, origin.st_mtime_ns))
            os.fsync(descriptor)
            own = os.dup(descriptor)
            try:
                exits.close()
                # Some file systems have no modes.
                with contextlib.suppress(PermissionError):
                    if inherit:
                        os.fchmod(own, mode)
            finally:
                os.close(own)


def _standard_output() -> os.stat_result | None:
    with contextlib.suppress(OSError):
        return os.fstat(1)
    return None


def _may_replace(target: str) -> bool:
    if not (os.isatty(0) and sys.stderr.isatty()):
        return False
    print(f"memferry: {target} exists; replace it? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


@contextlib.contextmanager
def _progress(name: str, total: int | None, shown: bool) -> Iterator[Callable[[int], None]]:
    if not shown:
        yield lambda done: None
        return
    from rich.progress import DownloadColumn, TransferSpeedColumn

    from memferry.cli.display import progress

    with progress(DownloadColumn(binary_units=True), TransferSpeedColumn()) as bar:
        task = bar.add_task(name, total=total)
        yield lambda done: bar.update(task, completed=done)
