"""What all layers share: sizes, tracing, and files that appear whole or not at all."""

import contextlib
import operator
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from memferry import _core

StrPath = str | os.PathLike[str]
Size = int | str


def to_bytes(size: Size, name: str) -> int:
    """Return a positive count of bytes from a number or from text such as "256MiB".

    >>> to_bytes("1.5KiB", "budget")
    1536
    """
    count = _core.parse_size(str(size))
    if count == 0:
        raise ValueError(f"{name} must be more than 0 bytes")
    return count


def to_limit(size: Size, name: str) -> int:
    """As `to_bytes`, for a limit that may be 0.

    >>> to_limit("1KiB", "max_size"), to_limit(0, "max_size")
    (1024, 0)
    """
    return _core.parse_size(size) if isinstance(size, str) else at_least(0, size, name)


def at_least(least: int, count: int, name: str) -> int:
    """Return `count` as an int, or raise ValueError if it is below `least`."""
    if operator.index(count) < least:
        raise ValueError(f"{name} must be at least {least}, not {count}")
    return min(operator.index(count), 2**62)


@contextlib.contextmanager
def trace(path: StrPath) -> Iterator[None]:
    """Record copies against compute during the block, and write a timeline that Perfetto opens."""
    _core.trace_start()
    try:
        yield
    finally:
        _core.trace_stop(path)


def scratch_folder() -> str:
    """Return where large temporary files go: not /tmp unless TMPDIR says so, since that may be memory."""
    return _core.find_place("file").name.removeprefix("file:")


@contextlib.contextmanager
def naming(path: StrPath | None) -> Iterator[None]:
    """Put `path` in an error of the system that names no file, as that of a read or a write does not."""
    try:
        yield
    except OSError as error:
        if path and error.errno and error.filename is None and os.fspath(path) not in str(error):
            error.filename = os.fspath(path)
        raise


@contextlib.contextmanager
def replacing(path: StrPath, *, keep_mode: bool = True) -> Iterator[Path]:
    """Give a temporary path that takes the place of `path` if the block ends well, and is removed if not."""
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    if target.exists() and not target.is_file():
        raise ValueError(f"cannot write {path}: it is not a regular file")
    temporary = target.with_name(f".{secrets.token_hex(6)}{target.suffix}")
    try:
        yield temporary
        if keep_mode and target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
