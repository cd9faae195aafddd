"""Frames as files, which may be pipes."""

import builtins
import contextlib
import io
import os
import threading
import warnings
from typing import Any, BinaryIO, Literal, overload

import numpy as np
from numpy.lib import format as npy

from memferry import _core
from memferry.base import Size, StrPath, naming, replacing
from memferry.codec import arrays
from memferry.codec.frames import CHUNK_SIZE, Frame, new_writer, on_threads
from memferry.memory import Array
from memferry.npy import LONGEST_NPY_HEADER, describe

# Enough to keep the threads busy.
BLOCK = 4 << 20


@overload
def open(  # noqa: A001
    file: StrPath | BinaryIO, mode: Literal["rb"] = "rb", *, threads: int | None = None
) -> BinaryIO: ...


@overload
def open(  # noqa: A001
    file: StrPath | BinaryIO,
    mode: Literal["wb"],
    codec: str = "auto",
    *,
    shuffle: bool | int = False,
    chunk_size: Size = CHUNK_SIZE,
    threads: int | None = None,
) -> BinaryIO: ...


def open(  # noqa: A001
    file: StrPath | BinaryIO,
    mode: str = "rb",
    codec: str = "auto",
    *,
    shuffle: bool | int = False,
    chunk_size: Size = CHUNK_SIZE,
    threads: int | None = None,
) -> Any:
    """Return a binary file of the plain bytes of the frame in `file`: a path, or a file that stays open.

    "rb" can seek if `file` is the path of a regular file. "wb" takes the options of `compress`. A path is
    replaced only when the frame is closed, and not if its `with` block raises. If what is written is a
    `.npy` file, the frame describes its array.
    """
    if mode == "wb":
        return Writer(file, codec, shuffle, chunk_size, threads)
    if mode != "rb":
        raise ValueError(f'mode is "rb" or "wb", not {mode!r}; for text, wrap it in io.TextIOWrapper')
    if isinstance(file, str | os.PathLike) and _is_regular(file):
        return io.BufferedReader(_SeekableReader(Frame(file, threads=threads)), BLOCK // 16)
    return io.BufferedReader(PipeReader(file, threads), BLOCK)


def save(
    file: StrPath | BinaryIO,
    array: object,
    codec: str = "auto",
    *,
    shuffle: bool | int = False,
    chunk_size: Size = CHUNK_SIZE,
    threads: int | None = None,
) -> None:
    """Write `array` as a packed `.npy` file, in bounded memory. The options are those of `compress`."""
    plain = arrays.plain_array(array)
    describe(plain.dtype, plain.shape, False, 0)
    with Writer(file, codec, shuffle, chunk_size, threads) as writer, warnings.catch_warnings():
        # That is about NumPy before 1.17.
        warnings.filterwarnings("ignore", "Stored array in format")
        npy.write_array(writer, plain, allow_pickle=False)


def load(file: StrPath | BinaryIO, *, threads: int | None = None) -> Array:
    """Return the whole array of a frame, or its bytes if it describes none. `Frame` reads parts."""
    if isinstance(file, str | os.PathLike) and _is_regular(file):
        return np.asarray(Frame(file, threads=threads))
    plain, block = bytearray(), memoryview(bytearray(BLOCK))
    with PipeReader(file, threads) as reader:
        while size := reader.readinto(block):
            plain += block[:size]
    if (info := reader.array) is None:
        return np.frombuffer(plain, np.uint8)
    order: Literal["C", "F"] = "F" if info.fortran_order else "C"
    return np.ndarray(info.shape, arrays.dtype_of(info, reader.name), plain, info.offset, order=order)


def _is_regular(path: StrPath) -> bool:
    """Return whether `path` is a file, or nothing yet; not a pipe or a device."""
    path = os.path.expanduser(path)
    return os.path.isfile(path) or not os.path.exists(path)


class _SeekableReader(io.RawIOBase):
    def __init__(self, frame: Frame) -> None:
        self._frame: Frame | None = frame
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        assert self._frame is not None
        position = offset + (0, self._position, self._frame.plain_size)[whence]
        if position < 0:
            raise ValueError(f"cannot seek to {position}, which is before the start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        assert self._frame is not None
        # A read that stops where a chunk does leaves none to be decoded twice.
        room = memoryview(buffer).cast("B")
        extra = (self._position + len(room)) % self._frame.chunk_size
        size = self._frame.readinto(room[: len(room) - extra] if extra < len(room) else room, self._position)
        self._position += size
        return size

    def readall(self) -> bytes:
        assert self._frame is not None
        rest = self._frame.read(self._position)
        self._position += len(rest)
        return rest

    def close(self) -> None:
        self._frame = None
        super().close()


class PipeReader(io.RawIOBase):
    """Reads a frame from first byte to last. `array` is set once it has given them all."""

    _own: BinaryIO | None = None

    def __init__(self, file: StrPath | BinaryIO, threads: int | None) -> None:
        parallel = on_threads(threads)
        if isinstance(file, str | os.PathLike):
            file = self._own = builtins.open(os.path.expanduser(file), "rb")  # noqa: SIM115
        given = getattr(file, "name", None)
        self.name = given if isinstance(given, str) else "the frame"
        self.array: _core.ArrayInfo | None = None
        # It takes what a pipe has, so that a slow writer's first chunks are not held up.
        self._read = getattr(file, "read1", file.read)
        self._native = _core.FrameReader(parallel, os.fsencode(self.name))

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (size := self._native.read(buffer)) and len(buffer):
            with naming(self.name if self._own else None):
                stored = self._read(BLOCK)
            if not stored:
                self.array = self._native.finish()
                break
            self._native.feed(stored)
        return size

    def close(self) -> None:
        if self._own is not None:
            self._own.close()
        super().close()


class Writer(io.BufferedIOBase):
    def __init__(
        self, file: StrPath | BinaryIO, codec: str, shuffle: bool | int, chunk_size: Size, threads: int | None
    ) -> None:
        self._lock = threading.RLock()
        self._exits = contextlib.ExitStack()
        self._failed = True
        self._start = lambda item_size: new_writer(codec, shuffle, item_size, chunk_size, threads)
        self._start(1)  # Bad options are refused before there is a file.
        self._native: _core.FrameWriter | None = None
        self._array: _core.ArrayInfo | None = None
        self._held = bytearray()
        self._size = 0
        self._path: str | None = None
        if isinstance(file, str | os.PathLike):
            path: StrPath = os.path.expanduser(file)
            self._path = os.fspath(path)
            with contextlib.ExitStack() as exits:
                if _is_regular(path):
                    path = exits.enter_context(replacing(path))
                file = exits.enter_context(builtins.open(path, "wb"))
                self._exits = exits.pop_all()
        self._file = file
        self._failed = False

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, data: Any) -> int:
        array = arrays.plain_array(data)
        with self._lock:
            if self.closed or self._failed:
                raise ValueError("this frame is closed, or an earlier write to it failed")
            self._failed = True
            with naming(self._path):
                for piece in arrays.pieces(array):
                    self._add(piece.data)
            self._size += array.nbytes
            self._failed = False
        return array.nbytes

    def close(self) -> None:
        """End the frame. After a failed write it stays unfinished, so that no reader takes it for whole."""
        with self._lock:
            if self.closed:
                return
            if self._failed:
                self._abandon()
                raise ValueError("this frame is incomplete, since a write to it failed")
            try:
                with naming(self._path), self._exits:
                    writer = self._writer()
                    whole = self._array is not None and arrays.end_of(self._array) <= self._size
                    self._put(writer.finish(self._held, self._array if whole else None))
            finally:
                super().close()

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        self.close() if kind is None else self._abandon()

    def __del__(self) -> None:
        if hasattr(self, "_failed"):  # Ctrl-C may have stopped its constructor.
            self._abandon() if self._failed else self.close()

    def _abandon(self) -> None:
        with self._lock:
            self._failed = True
            super().close()
            with contextlib.suppress(OSError), self._exits:
                raise OSError

    def _add(self, piece: memoryview) -> None:
        # The first bytes wait until it is known whether they are a .npy header, and short ones for company.
        if len(piece) >= BLOCK and not self._held:
            self._put(self._writer(piece).write(piece))
            return
        self._held += piece
        if len(self._held) >= BLOCK:
            self._put(self._writer().write(self._held))
            self._held.clear()

    def _writer(self, start: memoryview | None = None) -> _core.FrameWriter:
        if self._native is None:
            self._array = arrays.npy_array(bytes((start or self._held)[:LONGEST_NPY_HEADER]))
            self._native = self._start(self._array.item_size or 1 if self._array else 0)
        return self._native

    def _put(self, stored: bytes) -> None:
        rest = memoryview(stored)
        while rest:
            # An unbuffered file may take only some, and a simple stand-in may not say how many.
            count = self._file.write(rest)
            if count is None and isinstance(self._file, io.RawIOBase):
                raise BlockingIOError("cannot write a frame to a file that does not block")
            rest = rest[len(rest) if count is None else count :]
