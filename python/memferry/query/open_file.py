"""One open file of a table, and every way in which its bytes are reached."""

import contextlib
import copy
import dataclasses
import errno
import mmap
import os
from collections.abc import Callable, Iterable, Iterator, Mapping

import pyarrow as pa

from memferry import _core
from memferry._core import Route
from memferry.base import naming
from memferry.cache.entries import Cache
from memferry.query.notes import Notes
from memferry.query.quota import Quota
from memferry.query.unit import Extent, Parts, merged

# From this size, a range that may not be needed is left in the mapping.
MAP_FROM = 256 << 10


@dataclasses.dataclass
class Access:
    """How one query reads its files."""

    cache: Cache | None = None
    copy: bool = False  # Whether batches must not be views of a file's mapping.
    plan_only: bool = False  # Whether its units will never run, so that planning must leave no trace.

    def __post_init__(self) -> None:
        if not isinstance(self.cache, Cache | None):
            raise TypeError(
                f"cache takes a memferry.Cache, such as Cache('fast', '4GiB'), not {self.cache!r}"
            )
        if self.cache is not None:
            _core.require_visible(self.cache._core)
        self.quota = Quota(0 if self.cache is None else self.cache.capacity)


class OpenFile:
    """Any thread may call any method."""

    def __init__(self, path: str, access: Access) -> None:
        self.path, self.access = path, access
        self.file = _core.File.open(path)
        self._bytes = pa.py_buffer(self.file.mapped())
        self.size: int = self._bytes.size or os.fstat(self.file.descriptor).st_size
        self.notes = Notes(self.file, self.size)
        self.is_held = False

    def holding(self, data: pa.Buffer) -> "OpenFile":
        """Return this file with all its bytes at hand in `data`, so that it reads nothing."""
        held = copy.copy(self)
        held._bytes, held.is_held = data, True
        return held

    def in_place(self, extents: list[Extent]) -> bool:
        """Return whether `extents` are to be used through mapping(), with no fetch."""
        if self.is_held:
            return True
        # A cache judges for itself whether resident bytes are worth a copy.
        if self.access.copy or self.access.cache is not None or not extents:
            return False
        return all(self.file.resident(*extent) for extent in extents)

    def mapping(self) -> pa.Buffer:
        """Return all the bytes, where they lie."""
        self.require_uncut()
        return self._bytes

    def require_uncut(self) -> None:
        """Raise OSError where touching the mapping would be SIGBUS. Call it before each batch from there."""
        if not self.is_held:
            self.file.require_size(self.size)

    @property
    def is_mapped(self) -> bool:
        return bool(self._bytes.size == self.size)

    def joined(self, extents: Iterable[Extent]) -> list[Extent]:
        """Return the ranges to fetch for `extents`. A cache gets them apart, for any later mix of columns."""
        return merged(extents) if self.access.cache is None else merged(extents, gap=-1)

    def fetch(
        self, extents: list[Extent], cold: Route = Route.direct, blocks: Mapping[Extent, Extent] | None = None
    ) -> _core.Fetch:
        if self.access.cache is None:
            return _core.Fetch(self.file, extents, cold)
        around = [blocks.get(extent, extent) for extent in extents] if blocks else extents
        asked = [(block, self.access.quota.admits(self.path, block)) for block in around]
        return _core.Fetch(self.file, extents, cold, self.access.cache._core, asked)

    def wait(self, fetch: _core.Fetch) -> list[pa.Buffer]:
        """Return the bytes of each extent of `fetch`."""
        parts = fetch.wait()
        if self.access.copy:
            mapped = (route in (Route.resident, Route.page_cache) for route in fetch.routes)
            parts = [_copy_of(part) if is_view else part for part, is_view in zip(parts, mapped, strict=True)]
        return [pa.py_buffer(part) for part in parts]

    def read_soon(self, extents: list[Extent]) -> None:
        """Start on ranges that read() will be asked for."""
        pages = [self._pages_of(*extent) for extent in extents]
        if cached := [block for block in pages if self.access.quota.admits(self.path, block)]:
            self.fetch(cached)
        for block in sorted(set(pages) - set(cached)):
            self.file.warm(*block)

    def read(self, offset: int, size: int) -> pa.Buffer:
        """Return a range that does not change with the file, and wait for it. It is meant for metadata."""
        if self.is_held:
            return self._bytes.slice(offset, size)
        if self.access.cache is not None and size:
            fetch = self.fetch([(offset, size)], blocks={(offset, size): self._pages_of(offset, size)})
            if fetch.routes != [Route.resident]:
                return self.wait(fetch)[0]
        data = b""
        while len(data) < size:
            with naming(self.path):
                more = os.pread(self.file.descriptor, size - len(data), offset + len(data))
            if not more:
                raise OSError(errno.EIO, f"{self.path} was cut short: it ends before byte {offset + size}")
            data += more
        return pa.py_buffer(data)

    def map_if_large(self, offset: int, size: int) -> pa.Buffer:
        """Return a range without taking memory for a large one, which is in the cache or in the mapping."""
        may_map = not self.access.copy and size >= MAP_FROM and offset + size <= self._bytes.size
        if self.access.cache is not None and size and not self.is_held:
            return self.wait(self.fetch([(offset, size)], Route.page_cache if may_map else Route.direct))[0]
        return self.mapping().slice(offset, size) if may_map else self.read(offset, size)

    def _pages_of(self, offset: int, size: int) -> Extent:
        start = offset - offset % mmap.PAGESIZE
        end = offset + size + -(offset + size) % mmap.PAGESIZE
        return start, max(offset + size, min(end, self.size)) - start


def _copy_of(part: _core.Memory) -> _core.Memory:
    duplicate = _core.allocate("local", len(part), False)
    _core.copy(duplicate, part, "", None).wait()
    return duplicate


class PatchworkFile:
    """A file as pyarrow reads it. For one thread at a time.

    pyarrow does not show where things lie in a file, but it does ask for exactly those bytes. So `serving`
    can note each request, and answer it with fetched bytes or with a stand-in.
    """

    closed = False

    def __init__(self, stored: OpenFile) -> None:
        self._stored = stored
        self._serve: Callable[[int, int], pa.Buffer] | None = None
        self._position = 0

    def open(self) -> pa.NativeFile:
        return pa.PythonFile(self, mode="r")

    @contextlib.contextmanager
    def serving(self, serve: Callable[[int, int], pa.Buffer]) -> Iterator[None]:
        """Answer the block's reads with `serve`. Kept longer, it could form a cycle through pyarrow's C++."""
        self._serve = serve
        try:
            yield
        finally:
            self._serve = None

    def holding(self, parts: Parts) -> contextlib.AbstractContextManager[None]:
        """Serve from `parts`, and by a plain read what they lack."""
        return self.serving(lambda offset, size: parts.find(offset, size) or self._stored.read(offset, size))

    def read_buffer(self, size: int) -> pa.Buffer:
        offset = min(self._position, self._stored.size)
        # Never more than the file has, so no length in its metadata can force a large allocation.
        size = max(0, min(size, self._stored.size - offset))
        self._position = offset + size
        return (self._serve or self._stored.read)(offset, size)

    read = read_buffer

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> None:
        self._position = max(0, offset + (self._stored.size if whence == os.SEEK_END else 0))

    def tell(self) -> int:
        return self._position

    def close(self) -> None:
        """Do nothing: the file closes with its last user."""
