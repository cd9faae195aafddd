"""The bare 842 stream, as Linux and IBM's NX unit read and write it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

from memferry import _core
from memferry.base import Size, to_limit
from memferry.codec.arrays import contiguous, plain_array

# Less than this takes a fraction of a second.
_QUICK = 64 << 20


def encode842(data: object) -> bytes:
    """Return `data` as one 842 stream. It has a CRC but no length, so keep the length beside it.

    >>> decode842(encode842(b"ferry" * 3), max_size=15)
    b'ferryferryferry'
    """
    plain = contiguous(data)
    return _interruptibly(lambda: _core.encode842(plain), plain_array(plain).nbytes)


def decode842(stream: object, max_size: Size) -> bytes:
    """Return the bytes of an 842 stream. Raises ValueError if it is damaged or holds more than `max_size`."""
    stored, limit = contiguous(stream), to_limit(max_size, "max_size")
    most = min(limit, 400 * plain_array(stored).nbytes)
    return _interruptibly(lambda: _core.decode842(stored, limit), most)


def _interruptibly(work: Callable[[], bytes], size: int) -> bytes:
    """A stream cannot be worked on in slices, so a long one gets a thread that Ctrl-C leaves behind."""
    if size < _QUICK:
        return work()
    result: Future[bytes] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, name="mf-842", daemon=True).start()
    return result.result()
