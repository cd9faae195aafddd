"""A named channel from one process to another, through shared memory."""

import ast
import functools
import os
from collections.abc import Iterator
from typing import Any, Literal, NoReturn, Self

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from memferry import _core
from memferry.base import Size, at_least, to_bytes
from memferry.npy import description_of

Message = bytes | NDArray[Any]


class Channel:
    """One end of a queue of bytes and NumPy arrays. Nothing is pickled.

    One process opens `name` with mode "w" and one with "r", in either order. Opening never waits. The
    sender's `capacity` is the size of the ring; larger messages go in pieces. The peer must run as this user,
    or as the one whose id is `peer_user`. If it dies, calls raise BrokenPipeError. Threads may share an end.

    >>> with Channel("example", "r") as receiver:
    ...     with Channel("example", "w") as sender:
    ...         sender.push(b"hello")
    ...         sender.push(np.arange(3))
    ...     list(receiver)
    [b'hello', array([0, 1, 2])]
    """

    def __init__(
        self, name: str, mode: Literal["r", "w"], *, capacity: Size = "4MiB", peer_user: int | None = None
    ) -> None:
        if mode not in ("r", "w"):
            raise ValueError(f"a channel's mode is 'r' to receive or 'w' to send, not {mode!r}")
        if peer_user is not None and at_least(0, peer_user, "peer_user") >= 2**32:
            raise ValueError(f"peer_user must be a user id, not {peer_user}")
        self.name = name
        self.mode = mode
        self._process = os.getpid()
        self._end = _core.ChannelEnd(name, mode == "w", to_bytes(capacity, "capacity"), peer_user)

    def push(self, message: Message | bytearray | memoryview, timeout: float | None = None) -> None:
        """Send a copy of `message`, waiting for a receiver and for room.

        After `timeout` seconds it raises TimeoutError, and the receiver gets nothing of the message.
        """
        if type(message) is bytes:
            self._end.push(message, "", timeout)
        elif isinstance(message, np.ndarray | np.generic):
            if type(message) is not np.ndarray and isinstance(message, np.ma.MaskedArray):
                raise ValueError("a channel would lose an array's mask; push its data and its mask")
            array = np.asarray(message, order="C")
            self._end.push(array, _label(array.dtype, array.shape), timeout)
        elif isinstance(message, bytes | bytearray | memoryview):
            self._end.push(message if memoryview(message).c_contiguous else bytes(message), "", timeout)
        else:
            raise TypeError(f"a channel carries bytes or NumPy arrays, not {type(message).__name__}")

    def pop(self, timeout: float | None = None) -> Message | None:
        """Return the next message, or None once the sender has closed and none is left.

        After `timeout` seconds it raises TimeoutError. An array is writable, and is the caller's own.
        """
        message = self._end.pop(timeout)
        if not isinstance(message, tuple):
            return message
        label, data = message
        try:
            dtype, shape = _layout(label)
            array: NDArray[Any] = np.ndarray(shape, dtype, data)
            if array.nbytes != len(data):
                raise ValueError("its size differs")
        except (ValueError, TypeError, SyntaxError, LookupError, RecursionError) as error:
            raise OSError(f"channel {self.name!r} gave a message that is not the array it claims") from error
        return array

    def close(self, timeout: float | None = None) -> None:
        """Free this end. A sender's receiver still gets all that was pushed, and then None.

        A sender waits for a receiver to have opened, unless its last push gave up on that.
        """
        if os.getpid() == self._process:
            self._end.close(timeout)

    def __iter__(self) -> Iterator[Message]:
        while (message := self.pop()) is not None:
            yield message

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        # After a failure, the receiver must not take what it got for the whole.
        try:
            if failure is None:
                self.close()
        finally:
            self._end.drop()

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"an end cannot go to another process; pass the name {self.name!r} and open it there")

    def __repr__(self) -> str:
        return f"Channel({self.name!r}, {self.mode!r})"


@functools.lru_cache(256)
def _label(dtype: np.dtype[Any], shape: tuple[int, ...]) -> str:
    """Describe an array in the terms of a .npy header."""
    if dtype.hasobject or npy.descr_to_dtype(description := description_of(dtype)) != dtype:
        raise ValueError(f"an array of {dtype} cannot be sent as plain bytes; convert it with astype")
    return repr((description, shape))


@functools.lru_cache(256)
def _layout(label: bytes) -> tuple[np.dtype[Any], tuple[int, ...]]:
    description, shape = ast.literal_eval(label.decode())
    dtype = npy.descr_to_dtype(description)
    if dtype.hasobject:
        raise ValueError("it holds pointers")
    return dtype, shape
