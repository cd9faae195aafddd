"""An array in compressed memory."""

import math
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt

from memferry import _core
from memferry._core import Place, Region
from memferry.device.array import Copies
from memferry.device.ends import End
from memferry.npy import describe


class PackedArray:
    """An array at the place "packed", from `empty`. It starts as zeros, and `copy` reads and writes it.

    >>> import memferry as mf
    >>> keys = mf.empty(100_000, "i8", place="packed")
    >>> mf.copy(keys, np.arange(100_000) // 10).wait()
    True
    >>> keys[28:32].to_numpy(), keys.stored_size < keys.nbytes // 5
    (array([2, 2, 3, 3]), True)
    """

    __slots__ = ("__weakref__", "_copies", "_dtype", "_region", "_shape")

    def __init__(
        self, region: Region, shape: tuple[int, ...], dtype: np.dtype[Any], copies: Copies | None = None
    ) -> None:
        self._region, self._shape, self._dtype = region, shape, dtype
        self._copies = copies or Copies()

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def nbytes(self) -> int:
        """Its plain bytes."""
        return self._region.size

    @property
    def stored_size(self) -> int:
        """The bytes that hold it now: those of each chunk that it touches."""
        return _core.stored_size(self._region)

    @property
    def place(self) -> Place:
        return self._region.place

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("a 0-dimensional array has no length")
        return self._shape[0]

    def __getitem__(self, rows: int | slice) -> "PackedArray":
        """Return a view of one row or of a run of rows."""
        if isinstance(rows, slice) and rows.step in (None, 1):
            chosen = range(len(self))[rows]
            first, shape = chosen.start, (len(chosen), *self._shape[1:])
        elif isinstance(rows, int | np.integer) and not isinstance(rows, bool):
            if not -len(self) <= rows < len(self):
                raise IndexError(f"there is no row {rows} in an array of {len(self)}")
            first, shape = int(rows) % len(self), self._shape[1:]
        else:
            raise TypeError("a PackedArray takes a row or a slice with no step; for more, use to_numpy()")
        item = self._dtype.itemsize
        region = self._region.slice(first * math.prod(self._shape[1:]) * item, math.prod(shape) * item)
        return PackedArray(region, shape, self._dtype, self._copies)

    def to_numpy(self) -> npt.NDArray[Any]:
        """Return a decoded copy, made after the copies that are under way."""
        self._copies.wait()
        plain = Region.allocate(_core.find_place("local"), self.nbytes)
        _core.copy_regions([(plain, self._region)]).wait()
        return np.ndarray(self._shape, self._dtype, plain.memory())

    def to_frame(self) -> bytes:
        """Return a frame of it, as `codec.compress` does, but from the chunks as they are stored."""
        return _core.frame_of(*self._settled())

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> npt.NDArray[Any]:
        if copy is False:
            raise ValueError("an array at packed has no memory to share; decode it first, with to_numpy()")
        return np.asarray(self.to_numpy(), dtype)

    def __reduce__(self) -> NoReturn:
        raise TypeError("an array at packed cannot leave this process; use to_frame()")

    def __repr__(self) -> str:
        return f"<PackedArray {self._shape} {self._dtype} in {_core.format_size(self.stored_size)}>"

    def _settled(self) -> tuple[Region, _core.ArrayInfo]:
        """Return its bytes and what they hold, once the copies under way have ended."""
        self._copies.wait()
        return self._region, describe(self._dtype, self._shape, False, 0)

    def _outline(self) -> npt.NDArray[Any]:
        """Return an array with this shape and dtype that takes no memory."""
        return np.broadcast_to(np.empty((), self._dtype), self._shape)

    def _end(self) -> End:
        return End(self._shape, self._dtype, self._region, True, hold_later_work=self._copies.add)
