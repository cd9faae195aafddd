"""What the format readers share: the unit of prefetching."""

import bisect
import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

import pyarrow as pa

Extent = tuple[int, int]  # An offset and a size.

Finish = Callable[[pa.RecordBatch], pa.RecordBatch]  # Makes a file's batch fit its table.
Fit = tuple[list[int], Finish]  # The columns to read of a file, which ascend, and what follows.

_NOTHING = pa.allocate_buffer(0)


class Parts:
    """The fetched bytes of some extents, which ascend."""

    def __init__(self, extents: list[Extent], buffers: list[pa.Buffer]) -> None:
        self._starts = [offset for offset, _ in extents]
        self._buffers = buffers

    def find(self, offset: int, size: int) -> pa.Buffer | None:
        """Return a range, or None if some of it is missing. One that spans extents is a copy."""
        index = bisect.bisect_right(self._starts, offset) - 1
        pieces = []
        while 0 <= index < len(self._starts):
            start, buffer = offset - self._starts[index], self._buffers[index]
            if not 0 <= start <= buffer.size:
                break
            pieces.append(buffer.slice(start, min(size, buffer.size - start)))
            offset, size, index = offset + pieces[-1].size, size - pieces[-1].size, index + 1
            if size == 0:
                return pieces[0] if len(pieces) == 1 else pa.py_buffer(b"".join(pieces))
        return None

    def read(self, offset: int, size: int) -> pa.Buffer:
        """Return a range that is empty, or within the extents."""
        return self.find(offset, size) if size else _NOTHING


NO_PARTS = Parts([], [])  # What a unit gets whose bytes are used in place.


@dataclasses.dataclass
class Unit:
    """Byte ranges of a file that are fetched together, and how they become batches."""

    extents: list[Extent]
    decode: Callable[[Parts], Iterable[pa.RecordBatch]]  # Runs on any thread.
    share: float  # Roughly how much of the file's units this one is.
    decoded_size: int | None = 0  # The memory that decoding takes; None if only decoding tells.
    resident_size: int = 0  # Bytes that it uses where they lie, beside its extents.
    group_size: int = 0  # If it is several compressed batches, the memory that they are expected to take.

    # For an extent that depends on the budget or on other columns, a range around it that does not.
    # A cache keeps that range, so that the next query finds it.
    blocks: dict[Extent, Extent] = dataclasses.field(default_factory=dict)

    whole_because: str = ""  # Why it reads columns that are not needed, if it does.
    is_streamed: bool = False  # Whether its reader reads the extents itself. Only plans have such units.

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


def merged(extents: Iterable[Extent], gap: int = 64) -> list[Extent]:
    """Return `extents` in order, with those joined that are at most `gap` apart; -1 joins only overlaps.

    >>> merged([(500, 10), (0, 100), (104, 8), (50, 0)])
    [(0, 112), (500, 10)]
    """
    result: list[Extent] = []
    for offset, size in sorted(extents):
        if not size:
            continue
        if result and offset <= sum(result[-1]) + gap:
            result[-1] = (result[-1][0], max(sum(result[-1]), offset + size) - result[-1][0])
        else:
            result.append((offset, size))
    return result


def power_of_two(most: int) -> int:
    """Return the largest power of two up to `most`, or 1. Runs of such lengths nest in one another.

    >>> power_of_two(100)
    64
    """
    return 1 << max(0, most.bit_length() - 1)
