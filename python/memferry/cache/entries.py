"""The cache: copies of slow arrays in fast memory, made in the background and shared."""

import os
import weakref
from collections.abc import Callable, Generator
from typing import Any

import numpy as np

from memferry import _core
from memferry._core import Place, Ticket
from memferry.base import Size, to_bytes
from memferry.device.array import DeviceArray, on_card, require_ascending
from memferry.memory import Array, array_over, as_array, empty, is_device, require_plain
from memferry.npy import map_npy
from memferry.packed import PackedArray

Placement = Callable[[Array], str | Place | None]
Copier = Callable[[Any, Array], Ticket | None]
Allocator = Callable[[Place, int], object]


class Cache:
    """Keeps copies of arrays at `place`, in at most `capacity` bytes. Any thread may use it.

    A source is any array or buffer, a memory map, or the path of a `.npy` file. The cache keeps a cached
    source alive. It stands back, and entries give the source, when a copy would not pay; `copy` forbids that.
    On a device, entries give DeviceArrays and never the source. Nor do they give a source that is on a card.

    The policies get bytes as uint8 arrays, and must not call this cache. What they raise leaves `access`.
    placement(source): the place for its copy, or None for no copy.
    copier(dst, src): copies, and returns None, or starts to and returns the ticket.
    allocator(place, size): returns a writable buffer of at least that size, or raises MemoryError.

    >>> column = np.arange(1000)
    >>> cache = Cache("fast", capacity="1MiB", copy=True)
    >>> int(cache.access(column).wait().sum())
    499500
    >>> cache.access(column[10:13]).now(), cache.stats.hits
    (array([10, 11, 12]), 1)
    """

    def __init__(
        self,
        place: str | Place = "fast",
        capacity: Size | None = None,
        *,
        copy: bool = False,
        placement: Placement | None = None,
        copier: Copier | None = None,
        allocator: Allocator | None = None,
    ) -> None:
        given = {"placement": placement, "copier": copier, "allocator": allocator}
        for name, policy in given.items():
            if policy is not None and not callable(policy):
                raise TypeError(f"{name} must be a function, not {type(policy).__name__}")
        self._on_device = is_device(place)
        if allocator is not None and is_device(place):
            raise ValueError(
                f"a cache at {place} takes no allocator, since it must know when its memory is free"
            )
        if capacity is None:
            capacity = min(_core.find_place(str(place)).capacity, _core.machine().memory) // 4
        self._policies = policies = _Policies(given, is_device(place))
        self._has_policies = any(policy is not None for policy in given.values())
        self._core = _core.Cache(
            str(place),
            to_bytes(capacity, "capacity"),
            copy,
            None if placement is None else _weakly(policies.place),
            None if copier is None else _weakly(policies.copy),
            None if allocator is None else _weakly(policies.allocate),
        )

    def access(self, source: object) -> "Entry":
        """Start to copy `source`, or share the block that holds it. It does not wait for the copy."""
        if on_card(source):
            return self._card_entry(self._core.access(source._settled()), source)
        array = _as_source(source)
        if self._on_device:
            require_ascending(array.shape, array.strides)
        return self._entry(self._core.access(array), array)

    def peek(self, source: object) -> "Entry | None":
        """As `access`, but start no copy: None unless a block holds `source`."""
        if on_card(source):
            found = self._core.peek(source._settled())
            return None if found is None else self._card_entry(found, source)
        array = _as_source(source)
        entry = self._core.peek(array)
        return None if entry is None else self._entry(entry, array)

    def invalidate(self, source: object) -> None:
        """Drop every block that overlaps `source`. Call it after changing a source."""
        self._core.invalidate(source._region if on_card(source) else _as_source(source))

    def flush(self) -> None:
        """Drop the blocks that no entry or array uses, and so let go of their sources."""
        self._core.flush()

    def clear(self) -> None:
        """Invalidate everything."""
        self._core.clear()

    def explain(self, source: object) -> str:
        """Say what `access` would do with `source`, and why."""
        return self._core.explain(source._region if on_card(source) else _as_source(source))

    @property
    def place(self) -> Place:
        """The place that the cache's name means to this thread."""
        return self._core.place

    @property
    def capacity(self) -> int:
        return self._core.capacity

    @property
    def stats(self) -> _core.CacheStats:
        """Counts of hits, misses, late copies and evictions, and the bytes copied and held."""
        return self._core.stats()

    def _entry(self, core: _core.Entry, source: Array) -> "Entry":
        if self._on_device:
            # A cache that closes cancels its copies, and this entry cannot give the source instead.
            return _DeviceEntry(core, source, self, self.place)
        # A waiter may have to run the policies for a thread that stalled.
        return Entry(core, source, self if self._has_policies else None)

    def _card_entry(self, core: _core.Entry, source: DeviceArray) -> "Entry":
        return _CardEntry(core, source._outline(), self, self.place)

    def __repr__(self) -> str:
        held, capacity = map(_core.format_size, (self.stats.bytes_held, self.capacity))
        return f"<Cache at {self.place}, {held} of {capacity}>"


class Entry:
    """One access to a cache. Its arrays are read-only, shaped like the source, and keep their bytes alive.

    Once its range is invalidated it gives the source, so it never gives values from before a change.
    """

    __slots__ = ("_cache", "_core", "_source")

    def __init__(self, core: _core.Entry, source: Array, cache: Cache | None) -> None:
        self._cache = cache
        self._core = core
        # A view of its own, since the caller may reshape theirs in place.
        self._source = source.view()

    def wait(self, timeout: float | None = None) -> Any:
        """Sleep until the copy ends, or for `timeout` seconds, and return `now()`.

        On a device, it raises the reason if the copy has ended and there is none.
        """
        self._core.wait(timeout)
        return self.now()

    def now(self) -> Any:
        """Return the copy if it is ready, and else the source, or on a device None. It never waits."""
        source = self._source
        if source.size == 0:
            return np.broadcast_to(source, source.shape)
        axes = zip(source.shape, source.strides, strict=True)
        first = 0 if source.flags.forc else sum(-step * (length - 1) for length, step in axes if step < 0)
        return np.ndarray(source.shape, source.dtype, self._core.now(), first, source.strides)

    def packed(self) -> PackedArray:
        """Wait for the copy in a cache at "packed", and return it undecoded, for `copy` and `stream`.

        It raises the reason if there is no copy.
        """
        source = self._source
        if not source.flags.c_contiguous:
            raise ValueError("only a C-contiguous source has a PackedArray; use wait()")
        if source.size == 0:
            return PackedArray(
                _core.Region.allocate(_core.find_place("packed"), 0), source.shape, source.dtype
            )
        self._core.wait(None)
        copy = self._core.wait_for_copy()
        if copy.place.kind != "packed":
            raise ValueError(f"the copy is at {copy.place}, and so is not packed; use wait()")
        return PackedArray(copy, source.shape, source.dtype)

    def done(self) -> bool:
        """Whether `wait` would return at once."""
        return self._core.done()

    @property
    def place(self) -> Place:
        """Where the array of `now()` lies: the cache's place, or the source's."""
        return self._core.place

    @property
    def why_not_copied(self) -> str | None:
        """Why it gives the source, or None if it has its copy or may yet get one."""
        return self._core.why_not_copied()

    def __await__(self) -> Generator[Any, None, Any]:
        import asyncio

        return asyncio.to_thread(self.wait).__await__()


class _DeviceEntry(Entry):
    """A kernel could not read the source, so this gives the copy or nothing."""

    __slots__ = ("_device",)

    def __init__(self, core: _core.Entry, source: Array, cache: Cache | None, device: Place) -> None:
        super().__init__(core, source, cache)
        self._device = device

    def wait(self, timeout: float | None = None) -> Any:
        if not self._core.wait(timeout):
            return None
        return self._over(self._core.wait_for_copy()) if self._source.size else self.now()

    def now(self) -> Any:
        if self._source.size == 0:
            return empty(self._source.shape, self._source.dtype, place=self._device)
        copy = self._core.copy()
        return None if copy is None else self._over(copy)

    def _over(self, copy: _core.Region) -> Any:
        return DeviceArray(copy, self._source.shape, self._source.dtype, self._source.strides)


class _CardEntry(_DeviceEntry):
    """The CPU could not read the source, so this too gives the copy or nothing."""

    __slots__ = ()

    def _over(self, copy: _core.Region) -> Any:
        if copy.place.kind == "packed":
            return PackedArray(copy, self._source.shape, self._source.dtype).to_numpy()
        return array_over(copy, self._source.shape, self._source.dtype)


class _Policies:
    """A user's policies, as the core calls them."""

    def __init__(self, given: dict[str, Any], on_device: bool) -> None:
        self._given = given
        self._on_device = on_device

    def place(self, source: _core.Memory) -> str | None:
        place = self._given["placement"](np.frombuffer(source, np.uint8))
        if place is not None and is_device(place) != self._on_device:
            side = "on a device" if self._on_device else "in host memory"
            raise ValueError(f"the placement gave {place}, but this cache's copies must lie {side}")
        return None if place is None else str(place)

    def copy(self, dst: _core.Memory, src: _core.Memory) -> Ticket | None:
        on_device = isinstance(dst, _core.Region)
        to = array_over(dst, (dst.size,), np.dtype(np.uint8)) if on_device else np.frombuffer(dst, np.uint8)
        ticket = self._given["copier"](to, np.frombuffer(src, np.uint8))
        if ticket is None or isinstance(ticket, Ticket):
            return ticket
        raise TypeError(f"a copier must return a Ticket or None, not {type(ticket).__name__}")

    def allocate(self, place: Place, size: int) -> Array | None:
        try:
            memory = as_array(self._given["allocator"](place, size))
        except MemoryError:
            return None
        require_plain(memory)
        if not memory.flags.forc:
            raise ValueError("an allocator must return memory with no gaps")
        return memory


def _weakly(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap it for the core, whose references the garbage collector cannot see and must not close a cycle."""
    reference: Any = weakref.WeakMethod(method)

    def call(*arguments: object) -> object:
        return reference()(*arguments)

    return call


def _as_source(source: object) -> Array:
    array = as_array(map_npy(source, write=False) if isinstance(source, str | os.PathLike) else source)
    require_plain(array)
    return array
