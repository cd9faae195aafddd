"""Frames in memory, and any part of a frame."""

import functools
import math
import os
from typing import Any

import numpy as np
import numpy.typing as npt

from memferry import _core
from memferry.base import Size, StrPath, at_least, naming, to_bytes, to_limit
from memferry.codec import arrays
from memferry.memory import Array
from memferry.npy import describe

CHUNK_SIZE = "64KiB"
_WINDOW = 4 << 20


def on_threads(threads: int | None) -> _core.Parallel:
    return _core.on_threads(0 if threads is None else min(at_least(1, threads, "threads"), 2**16))


def new_writer(
    codec: str, shuffle: bool | int, item_size: int, chunk_size: Size, threads: int | None
) -> _core.FrameWriter:
    """Return a writer for items of `item_size` bytes, which is 0 if the data is not known to be an array."""
    if not isinstance(codec, str):
        raise TypeError(f'codec is a name such as "842" or "zstd:9", not {codec!r}')
    if shuffle is True and not item_size:
        raise ValueError("shuffle=True needs an array; for bytes, give the width of their numbers")
    width = min(at_least(0, shuffle, "shuffle"), 2**31)
    if shuffle is True or (codec == "auto" and not shuffle and item_size > 1):
        width = item_size if item_size <= 255 else 0
    if (chunk_bytes := to_bytes(chunk_size, "chunk_size")) >= 2**32:
        raise ValueError(f"a chunk cannot have {chunk_bytes} bytes; give at most 8 MiB")
    return _core.FrameWriter(codec, width, chunk_bytes, on_threads(threads))


def compress(
    data: object,
    codec: str = "842",
    *,
    shuffle: bool | int = False,
    chunk_size: Size = CHUNK_SIZE,
    threads: int | None = None,
) -> bytes:
    """Return `data` as a frame. That of a NumPy array also has its dtype, shape and order; see `Frame`.

    codec: "842", "lz4", "zstd", "raw" or "auto"; with a level, as in "zstd:9".
    shuffle: regroup the bytes of numbers, so that they pack better: True for an array's, or their width.
    chunk_size: the least that a read decodes.
    threads: by default, one for each core. The result is the same with any number.

    >>> decompress(compress(b"ferry" * 3, "lz4"))
    b'ferryferryferry'
    """
    array = arrays.plain_array(data)
    info = None
    if hasattr(data, "__array__"):
        info = describe(array.dtype, array.shape, array.flags.fnc, 0)
    item_size = array.itemsize if info or array.itemsize > 1 else 0
    writer = new_writer(codec, shuffle, item_size, chunk_size, threads)
    if array.flags.forc:
        return writer.finish(array, info)
    return b"".join([*map(writer.write, arrays.pieces(array)), writer.finish(b"", info)])


def decompress(frame: object, *, max_size: Size | None = None, threads: int | None = None) -> bytes:
    """Return the bytes that `frame` holds. Raises ValueError if they are more than `max_size`."""
    opened = _core.Frame(arrays.contiguous(frame))
    if max_size is not None and opened.plain_size > to_limit(max_size, "max_size"):
        raise ValueError(
            f"the frame holds {opened.plain_size} bytes, which is more than max_size, {max_size}"
        )
    return opened.read(0, opened.plain_size, on_threads(threads))


def is_frame_file(path: StrPath) -> bool:
    file = _core.File.open(os.path.expanduser(path))
    with naming(path), open(file.descriptor, "rb", closefd=False) as start:
        return _core.Frame.recognizes(start.read(8))


class Frame:
    """A frame in a file or in memory. Reading a part decodes only its chunks, and any thread may read.

    It is indexed as the array that it holds, or else as one of bytes, and `mf.stream` takes it.

    >>> frame = Frame(compress(np.arange(12).reshape(4, 3)))
    >>> frame.shape, frame[2].tolist(), frame.read(8, 1)
    ((4, 3), [6, 7, 8], b'\\x01')
    """

    def __init__(self, source: object, *, threads: int | None = None) -> None:
        self._parallel = on_threads(threads)
        if isinstance(source, str | os.PathLike):
            self._native = _core.Frame.open(os.path.expanduser(source))
        else:
            self._native = _core.Frame(arrays.contiguous(source))
        self._info = self._native.array or _core.ArrayInfo(b"|u1", 1, [self.plain_size], False, 0)

    @property
    def plain_size(self) -> int:
        """The bytes that it holds. Those of a `.npy` file include the header."""
        return self._native.plain_size

    @property
    def stored_size(self) -> int:
        """The bytes that it takes."""
        return self._native.stored_size

    @property
    def chunk_size(self) -> int:
        return self._native.chunk_size

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        return arrays.dtype_of(self._info, self._native.name)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._info.shape)

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        """Return `size` plain bytes from `offset`, or fewer at the end; by default, all the rest."""
        offset = min(at_least(0, offset, "offset"), self.plain_size)
        rest = self.plain_size - offset
        size = rest if size is None else min(at_least(0, size, "size"), rest)
        return self._native.read(offset, size, self._parallel)

    def readinto(self, buffer: object, offset: int = 0) -> int:
        """Fill `buffer` with the plain bytes from `offset`, or with fewer at the end. Return their number."""
        offset = min(at_least(0, offset, "offset"), self.plain_size)
        room = arrays.writable_bytes(buffer)[: self.plain_size - offset]
        self._native.read_into(room, offset, self._parallel)
        return len(room)

    def check(self) -> None:
        """Decode all of it and keep nothing. Raises FrameError if any of it is damaged."""
        self._native.check(self._parallel)

    def __len__(self) -> int:
        return len(self._outline())

    def __repr__(self) -> str:
        sizes = f"{_core.format_size(self.plain_size)} in {_core.format_size(self.stored_size)}"
        return f"<memferry Frame of {self._info.dtype.decode(errors='replace')} {self.shape}: {sizes}>"

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a packed array has no memory to share; decode it first, with frame[...]")
        return np.asarray(self._whole(), dtype)

    def __getitem__(self, index: Any) -> Any:
        """Return what NumPy would, as a new array. It decodes the rows that the first index names."""
        first, *others = index if isinstance(index, tuple) and index else (index,)
        if isinstance(first, slice) and self.shape:
            wanted = range(*first.indices(len(self)))
            if wanted.step == 1:
                return self._rows(wanted.start, wanted.start + len(wanted))[:, *others]
            return self._gather(np.arange(wanted.start, wanted.stop, wanted.step))[:, *others]
        numbers = np.asarray(None if isinstance(index, tuple) and not index else first)
        if numbers.dtype == bool and numbers.ndim == 1 and numbers.shape == self.shape[:1]:
            numbers = np.flatnonzero(numbers)
        if numbers.dtype.kind not in "iu" or not self.shape:
            return self._whole()[index]
        for row in (int(numbers.min()), int(numbers.max())) if numbers.size else ():
            if not -len(self) <= row < len(self):
                raise IndexError(f"there is no row {row}, as the array has {len(self)}")
        rows = self._gather(numbers.ravel().astype(np.int64) % max(len(self), 1))
        return rows[np.arange(numbers.size).reshape(numbers.shape)[()], *others]

    def _outline(self) -> Array:
        """Return an array with this shape and dtype that takes no memory."""
        self._native.vouch(self._info.offset, min(self._info.item_size, self._nbytes()), self._parallel)
        return np.broadcast_to(np.empty(self.shape if 0 in self.shape else (), self.dtype), self.shape)

    def _nbytes(self) -> int:
        return arrays.end_of(self._info) - self._info.offset

    def _decoded(self, shape: tuple[int, ...], start: int) -> Array:
        """Return the array of that shape which lies `start` bytes into this one."""
        offset = self._info.offset + start
        self._native.vouch(offset, math.prod(shape) * self.dtype.itemsize, self._parallel)
        array = np.empty(shape, self.dtype, "F" if self._info.fortran_order else "C")
        self._native.read_into(array, offset, self._parallel)
        return array

    def _whole(self) -> Array:
        return self._decoded(self.shape, 0)

    def _rows(self, start: int, stop: int) -> Array:
        length, *row = self.shape
        item, count, columns = self.dtype.itemsize, stop - start, math.prod(row)
        if not self._info.fortran_order or count * columns * item == 0 or count == length:
            return self._decoded((count, *row), start * columns * item)
        # Short columns share chunks, so those are read whole and many at a time.
        step = max(1, _WINDOW // (length * item))
        if (length - count) * item > self.chunk_size:
            parts = [self._decoded((count, 1), (c * length + start) * item) for c in range(columns)]
        else:
            parts = [
                self._decoded((length, min(step, columns - c)), c * length * item)[start:stop].copy("F")
                for c in range(0, columns, step)
            ]
        joined = np.empty((count, columns), self.dtype, "F")
        return np.concatenate(parts, axis=1, out=joined).reshape((count, *row), order="F")

    def _gather(self, numbers: Array) -> Array:
        if not len(numbers):
            return self._rows(0, 0)
        row_size = max(1, self._nbytes() // len(self))
        step = self.dtype.itemsize if self._info.fortran_order else row_size
        order = np.argsort(numbers, kind="stable")
        rising = numbers[order]
        # Rows that lie within a chunk of one another are read together, a window at most.
        apart = np.diff(rising) > self.chunk_size // max(step, 1) + 1
        cuts = np.flatnonzero(apart | (np.diff(rising // max(1, _WINDOW // row_size)) != 0)) + 1
        result = None
        for places, rows in zip(np.split(order, cuts), np.split(rising, cuts), strict=True):
            part = self._rows(int(rows[0]), int(rows[-1]) + 1)
            if result is None:
                result = np.empty((len(numbers), *self.shape[1:]), self.dtype)
            result[places] = part[rows - rows[0]]
        assert result is not None
        return result
