"""Arrays in persistent memory that keep their names across a restart."""

import ast
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from memferry import _core
from memferry.device.array import DeviceArray
from memferry.memory import as_array, plain_layout, require_plain
from memferry.npy import description_of

# Starts a note that gives an array's dtype and shape, as the header of a .npy file does.
_NUMPY = b"numpy "


class PersistentStore:
    """The named arrays of a place such as "pmem:/mnt/pmem". Any thread or process may use them.

    They are NumPy arrays, or at a card such as "card:0" DeviceArrays.
    """

    def __init__(self, place: str | _core.Place) -> None:
        self._store = _core.PersistentStore(str(place))

    @property
    def place(self) -> _core.Place:
        return self._store.place

    @property
    def granularity(self) -> str:
        """What is written back to make a store durable: "byte" (nothing), "cache_line" or "page"."""
        return self._store.granularity

    def create(
        self,
        name: str,
        shape: int | Sequence[int],
        dtype: npt.DTypeLike = float,
        *,
        init: Callable[[Any], object] | None = None,
    ) -> Any:
        """Return a new array of zeros, or raise FileExistsError. After a crash it is whole or absent.

        `init` writes the first contents, which are durable before the name exists. If it returns a
        ticket, that is waited for. If it raises, nothing is created.
        """
        lengths, item = plain_layout(shape, dtype)
        size = math.prod(lengths) * item.itemsize
        if size < 2**63:
            np.broadcast_to(np.empty((), item), lengths)  # NumPy refuses some shapes that hold no bytes.
        note = _NUMPY + repr((description_of(item), lengths)).encode()

        def write_first(memory: _core.Memory | _core.Region) -> None:
            array = _array_in(memory, lengths, item)
            if init and isinstance(started := init(array), _core.Ticket):
                started.wait()
            for ticket in array._copies.under_way() if isinstance(array, DeviceArray) else ():
                ticket.wait()

        memory = self._store.create(_encoded(name), min(size, 2**63), note, write_first if init else None)
        return _array_in(memory, lengths, item)

    def open(self, name: str) -> Any:
        """Return the array as it was created, or raise FileNotFoundError. One from C++ comes as bytes."""
        memory, note = self._store.open(_encoded(name))
        if not note.startswith(_NUMPY):
            size = memory.size if isinstance(memory, _core.Region) else len(memory)
            return _array_in(memory, (size,), np.dtype(np.uint8))
        try:
            descr, lengths = ast.literal_eval(note.removeprefix(_NUMPY).decode())
            item = np.lib.format.descr_to_dtype(descr)
            require_plain(np.empty(0, item))
            return _array_in(memory, lengths, item)
        except (SyntaxError, TypeError, ValueError) as error:
            raise ValueError(f"the note of {name!r} at {self.place} describes no array: {error}") from None

    def list(self) -> dict[str, int]:
        """Return the size of each array in bytes."""
        return {os.fsdecode(name): size for name, size in self._store.list().items()}

    def remove(self, name: str) -> None:
        """Free the name at once, and the bytes when no process has them open."""
        self._store.remove(_encoded(name))

    def share(self, name: str, mode: int) -> None:
        """At a card, set who may open the array, as with a file: 0o640 lets the owner's group read it."""
        if not 0 <= mode <= 0o666:
            raise ValueError("a mode has only read and write bits, as in 0o640")
        _core.share_on_card(self.place, _encoded(name), mode)

    def __repr__(self) -> str:
        return f"PersistentStore({self.place.name!r})"


def persist(data: object) -> None:
    """Return once the program's own stores to `data` are durable. A copy's ticket does this by itself."""
    _core.persist(as_array(data))


def _array_in(memory: _core.Memory | _core.Region, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    if isinstance(memory, _core.Region):
        return DeviceArray(memory, shape, dtype)
    return np.ndarray(shape, dtype, memory)


def _encoded(name: str) -> bytes:
    if not isinstance(name, str):
        raise TypeError(f"a name must be a str, not {type(name).__name__}")
    return os.fsencode(name)
