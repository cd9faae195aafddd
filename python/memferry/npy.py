"""The `.npy` format: its files, and its description of a dtype."""

import os
from typing import Any

import numpy as np
import numpy.typing as npt

from memferry import _core
from memferry.base import StrPath, naming

LONGEST_NPY_HEADER = 1 << 19
_LONGEST_DTYPE = 500_000  # With any shape, it fits in such a header.
_DEEPEST_DTYPE = 64  # Python's parser, which reads a description, gives up at 100.


def description_of(dtype: np.dtype[Any]) -> Any:
    """Return `dtype` as a `.npy` header has it. Raises ValueError for one that could not be read back."""
    level = [dtype]
    for _ in range(_DEEPEST_DTYPE + 1):
        level = [one.base[name] for one in level for name in one.base.names or ()]
    if level:
        raise ValueError(f"a dtype's fields may nest {_DEEPEST_DTYPE} deep at most; flatten them")
    description = np.lib.format.dtype_to_descr(np.lib.format.drop_metadata(dtype))
    if len(repr(description).encode()) > _LONGEST_DTYPE:
        raise ValueError(f"a dtype's fields may take {_LONGEST_DTYPE} bytes at most to describe; use fewer")
    return description


def describe(
    dtype: np.dtype[Any], shape: tuple[int, ...], fortran_order: bool, offset: int
) -> _core.ArrayInfo:
    # It refuses fields that overlap or are out of order, with a ValueError that says so.
    descr = description_of(dtype)
    text = descr if isinstance(descr, str) else repr(descr)
    return _core.ArrayInfo(text.encode(), dtype.itemsize, shape, fortran_order, offset)


def map_npy(path: StrPath, write: bool) -> npt.NDArray[Any]:
    """Map a `.npy` file, or raise an error that says what is wrong with it."""
    path = os.path.expanduser(path)
    size = _core.File.open(path).size()
    try:
        # Mode "r+" would lengthen a truncated file with zeros, so "r" checks it first.
        with naming(path):
            for mode in ("r", "r+") if write else ("r",):
                array: npt.NDArray[Any] = np.lib.format.open_memmap(
                    path, mode, max_header_size=LONGEST_NPY_HEADER
                )
        return array
    except (OSError, MemoryError):
        raise
    except Exception as error:  # NumPy's header parser lets several kinds through.
        cause = "it is empty" if size == 0 else error
        if "mmap length" in str(error):
            cause = f"it is truncated: its header promises more than its {size} bytes"
        if "max_header_size" in str(error):
            cause = f"its header has more than {LONGEST_NPY_HEADER} bytes"
        raise ValueError(f"cannot read {path} as a .npy file: {cause}") from None
