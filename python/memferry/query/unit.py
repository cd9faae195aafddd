"""What the format readers share: the unit of prefetching, and the file object that pyarrow reads."""

import bisect
import contextlib
import dataclasses
import errno
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

import pyarrow as pa

from memferry import _core

Extent = tuple[int, int]  # An offset and a size.

_MAP_FROM = 256 << 10
_NOTHING = pa.allocate_buffer(0)


@dataclasses.dataclass(frozen=True)
class OpenFile:
    file: _core.File
    path: str
    copy: bool = False  # Whether batches must not be views of the file's mapping.


class Parts:
    """The fetched bytes of some extents, which ascend."""

    def __init__(self, extents: list[Extent], buffers: list[pa.Buffer]) -> None:
        self._starts = [offset for offset, _ in extents]
        self._buffers = buffers

    def find(self, offset: int, size: int) -> pa.Buffer | None:
        index = bisect.bisect_right(self._starts, offset) - 1
        if index < 0 or offset + size > self._starts[index] + self._buffers[index].size:
            return None
        return self._buffers[index].slice(offset - self._starts[index], size)

    def read(self, offset: int, size: int) -> pa.Buffer:
        """Return a range that is empty, or within one of the extents."""
        return self.find(offset, size) if size else _NOTHING


@dataclasses.dataclass
class Unit:
    """Byte ranges of a file that are fetched together, and how they become batches."""

    extents: list[Extent]
    decode: Callable[[Parts], Iterable[pa.RecordBatch]]  # Runs on any thread.
    share: float  # Roughly how much of the file's units this one is.
    decoded_size: int | None = 0  # The memory that decoding takes; None if only decoding tells.
    resident_size: int = 0  # Bytes that it uses where they lie, beside its extents.

    @classmethod
    def holding(cls, batch: pa.RecordBatch, share: float) -> "Unit":
        """Return a unit for a batch that is already in memory."""
        return cls([], lambda _: [batch], share, batch.get_total_buffer_size())

    @property
    def size(self) -> int:
        return sum(size for _, size in self.extents)

    @property
    def stored_size(self) -> int:
        return self.size + self.resident_size


class Reader(Protocol):
    """One open file."""

    schema: pa.Schema

    def count_rows(self, *, checked: bool) -> int | None:
        """Return the rows that the metadata states, or None if it does not, or they cannot be `checked`."""

    def units(self, columns: list[int], largest: int) -> Iterator[Unit]:
        """Plan the reading of `columns`, which ascend, in units of at most `largest` bytes if it can."""


@contextlib.contextmanager
def blaming(path: str) -> Iterator[None]:
    """Name the file in pyarrow's complaints about it."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError, OverflowError) as error:
        # pyarrow raises OSError for damage too, but then with no errno.
        if isinstance(error, OSError) and error.errno is not None:
            raise
        if isinstance(error, MemoryError):
            raise MemoryError(f"{path} is damaged, or needs more memory than there is: {error}") from None
        cause = "cannot be read" if isinstance(error, NotImplementedError) else "is truncated or damaged"
        raise ValueError(f"{path} {cause}: {str(error).strip()}") from None


class PatchworkFile:
    """A file as pyarrow reads it. For one thread at a time.

    pyarrow does not show where things lie in a file, but it does ask for exactly those bytes. So `serving`
    can note each request, and answer it with fetched bytes or with a stand-in.
    """

    closed = False

    def __init__(self, opened: OpenFile) -> None:
        self.file, self.path, self.copy = opened.file, opened.path, opened.copy
        self.size = os.fstat(self.file.descriptor).st_size
        self.mapped = pa.py_buffer(self.file.mapped())
        self._serve: Callable[[int, int], pa.Buffer] | None = None
        self._position = 0

    def open(self) -> pa.NativeFile:
        return pa.PythonFile(self, mode="r")

    @contextlib.contextmanager
    def serving(self, serve: Callable[[int, int], pa.Buffer]) -> Iterator[None]:
        """Answer the block's reads with `serve`. Kept longer, it could form a cycle through pyarrow's C++."""
        self._serve = serve
        try:
            yield
        finally:
            self._serve = None

    def holding(self, parts: Parts) -> contextlib.AbstractContextManager[None]:
        """Serve from `parts`, and by a plain read what they lack."""
        return self.serving(lambda offset, size: parts.find(offset, size) or self.read_now(offset, size))

    def map_if_large(self, offset: int, size: int) -> pa.Buffer:
        """Leave a large range in the file's mapping, where only the pages that are used get read."""
        if self.copy or size < _MAP_FROM or offset + size > self.mapped.size:
            return self.read_now(offset, size)
        self.file.require_size(offset + size)
        return self.mapped.slice(offset, size)

    def read_now(self, offset: int, size: int) -> pa.Buffer:
        data = os.pread(self.file.descriptor, size, offset)
        # One call reads at most 2 GiB.
        while len(data) < size:
            more = os.pread(self.file.descriptor, size - len(data), offset + len(data))
            if not more:
                raise OSError(errno.EIO, f"{self.path} was cut short: it ends before byte {offset + size}")
            data += more
        return pa.py_buffer(data)

    def read_buffer(self, size: int) -> pa.Buffer:
        offset = min(self._position, self.size)
        # Never more than the file has, so no length in its metadata can force a large allocation.
        size = max(0, min(size, self.size - offset))
        self._position = offset + size
        return (self._serve or self.read_now)(offset, size)

    read = read_buffer

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> None:
        self._position = max(0, offset + (self.size if whence == os.SEEK_END else 0))

    def tell(self) -> int:
        return self._position

    def close(self) -> None:
        """Do nothing: the file closes with its last user."""


def merged(extents: list[Extent]) -> list[Extent]:
    """Return `extents` in order, with those joined that overlap or are only padding apart.

    >>> merged([(500, 10), (0, 100), (104, 8), (50, 0)])
    [(0, 112), (500, 10)]
    """
    result: list[Extent] = []
    for offset, size in sorted(extents):
        if result and offset <= sum(result[-1]) + 64:
            result[-1] = (result[-1][0], max(sum(result[-1]), offset + size) - result[-1][0])
        elif size:
            result.append((offset, size))
    return result
