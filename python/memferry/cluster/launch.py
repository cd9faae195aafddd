"""The worker's side: one part's arguments are made ready, and the kernel runs on them."""

import dataclasses
import pickle
from typing import Any

import cloudpickle
import numpy as np
from dask.sizeof import sizeof
from distributed import get_worker

import memferry
from memferry.cluster.devices import HOST
from memferry.cluster.job import Key, Part
from memferry.cluster.kernels import InPlace, Kernel
from memferry.cluster.shared import open_array
from memferry.cluster.transfer import on_device, on_host
from memferry.cluster.transfer.ends import ALIGNMENT, Layout

_SMALL = 16 << 10  # The scheduler keeps its last thousand events.


@dataclasses.dataclass(frozen=True)
class Sent:
    """One of the task's dependencies, or an item of it."""

    position: int
    item: int | None = None
    is_piece: bool = False
    """Whether it is an earlier stage's result, which no kernel may change."""


@dataclasses.dataclass(frozen=True)
class Mapped:
    """Rows of a file that the worker can see."""

    path: str
    rows: slice | None


@dataclasses.dataclass(frozen=True)
class Blank:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fill: Any


Slot = Sent | Mapped | Blank | list[str]


@dataclasses.dataclass(frozen=True)
class Order:
    """One part's task. It travels as bytes, so that the scheduler need not import the user's code."""

    recipe: bytes
    """The pickled Kernel and constants."""
    part: Part
    size: tuple[int, ...]
    place: str
    in_place: bool
    """Whether the device is a CPU that is to use arrays in host memory."""
    slots: dict[Key, Slot]
    results: dict[Key, slice | None]
    """The arguments that are results, and which of their rows."""
    keep: bool
    topic: str
    key: str


@dataclasses.dataclass(frozen=True)
class Report:
    """What the client learns of a part before it fetches anything. It goes as one of Dask's events."""

    worker: str
    seconds: float
    layouts: list[Layout] | None
    """Those of the task's tuple of arrays; or None, if its value is another object."""
    is_tuple: bool
    enclosed: bytes | None
    """The task's value, pickled, if it is too small to be worth a transfer."""


def run_part(pickled: bytes, *sent: object) -> object:
    order: Order = pickle.loads(pickled)
    kernel: Kernel
    kernel, arguments = pickle.loads(order.recipe)
    for name, slot in order.slots.items():
        arguments[name] = _ready(slot, sent, order, written=name in order.results)
    try:
        value, seconds = kernel.run(arguments, order.part, order.place, order.size)
    except (SystemExit, KeyboardInterrupt) as error:  # Dask would close this worker for good, and the next.
        raise RuntimeError(f"the function raised {error!r}") from None
    except Exception as error:
        # One of pyopencl's cannot be pickled, and Dask would then send a bare Exception.
        if error.__suppress_context__:
            error.__context__ = None
        raise

    if order.results:
        value = tuple(_result(arguments[name], rows) for name, rows in order.results.items())
    is_tuple = len(order.results) > 1 if order.results else type(value) is tuple
    arrays = value if type(value) is tuple else (value,)
    layouts, small = None, False
    if order.results or (arrays and all(map(_has_plain_rows, arrays))):
        layouts = [Layout(array.shape, array.dtype) for array in arrays]
        small = sum(array.nbytes for array in arrays) <= _SMALL
        # Dask can spill host memory when it runs short, but knows nothing of a device's.
        value = tuple(map(on_host, arrays)) if order.keep or small else arrays
    enclosed = None
    if not order.keep and (small if layouts else sizeof(value) <= _SMALL):
        enclosed = cloudpickle.dumps(value)
        enclosed = enclosed if len(enclosed) <= 2 * _SMALL else None  # An object may hide its size.
    worker = get_worker()
    report = Report(worker.address, seconds, layouts, is_tuple, enclosed)
    worker.log_event(order.topic, (order.key, pickle.dumps(report)))
    return value


def _has_plain_rows(value: object) -> bool:
    return type(value) in (np.ndarray, np.memmap) and value.ndim > 0 and not value.dtype.hasobject  # type: ignore[attr-defined]


def _result(argument: Any, rows: slice | None) -> Any:
    array = argument.array if isinstance(argument, InPlace) else argument
    return array if rows is None else array[rows]


def _ready(slot: Slot, sent: tuple[Any, ...], order: Order, *, written: bool) -> object:
    place = order.place
    if isinstance(slot, list):
        return slot
    if isinstance(slot, Blank):
        return _blank(slot, place, order.in_place)
    if isinstance(slot, Mapped):
        value = open_array(slot.path)[... if slot.rows is None else slot.rows]
    else:
        value = sent[slot.position] if slot.item is None else sent[slot.position][slot.item]
        if order.in_place and not slot.is_piece and _is_as_it_arrived(value):
            return InPlace(value, written)
    if place != HOST:
        return on_device(value, place)
    if written:
        return np.array(on_host(value), order="C")
    # Other parts, and later stages, see the same bytes.
    view = on_host(value).view()
    view.setflags(write=False)
    return view


def _is_as_it_arrived(value: object) -> bool:
    """Dask may have spilled it since, and read it back to any address."""
    return isinstance(value, np.ndarray) and value.flags.carray and not value.ctypes.data % ALIGNMENT


def _blank(blank: Blank, place: str, in_place: bool) -> object:
    if in_place:
        filled = on_host(Layout(blank.shape, blank.dtype).allocate())
        filled[...] = blank.fill
        return InPlace(filled, written=True)
    zeroed = not any(np.full((), blank.fill, blank.dtype).tobytes())
    if zeroed and place != HOST:
        array = memferry.empty(blank.shape, blank.dtype, place=place)
        memferry.fill(array, 0).wait()
        return array
    array = np.zeros(blank.shape, blank.dtype) if zeroed else np.full(blank.shape, blank.fill, blank.dtype)
    return array if place == HOST else on_device(array, place)
