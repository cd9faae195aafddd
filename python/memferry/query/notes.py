"""What scans have learnt about each version of a file, so that a repeat need not learn it again.

Notes say where things lie and what was checked. They never hold a file's values, mapping or descriptor.
"""

import time
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import pyarrow as pa

from memferry import _core

_Fact = TypeVar("_Fact")

_MOST_BYTES = 32 << 20
_BYTES_PER_NOTE = 256

# A long write stamps the file only as it begins, so a file that was stamped just now may still be changing.
_SETTLED_NS = 2_000_000_000

_by_version: dict[Hashable, dict[Hashable, Any]] = {}
_bytes = 0


def forget_all() -> None:
    global _bytes  # noqa: PLW0603
    _bytes = 0
    for facts in list(_by_version.values()):
        facts.clear()
    _by_version.clear()


class Notes:
    """The notes on an open file of `size` bytes. Any thread may use them, and any may be lost at any time."""

    def __init__(self, file: _core.File, size: int) -> None:
        self._file = file
        version = file.version()
        self.kept = version is not None and version[2] == size and time.time_ns() - version[4] > _SETTLED_NS
        self._version = version if self.kept else None

    def get(self, key: Hashable) -> Any:
        facts = _by_version.get(self._version)
        return facts.get(key) if facts else None

    def put(self, key: Hashable, fact: object, size: int = 0) -> None:
        """Note a fact that takes about `size` bytes."""
        global _bytes  # noqa: PLW0603
        size += _BYTES_PER_NOTE
        if not self.kept or size > _MOST_BYTES // 2:
            return
        if _bytes + size > _MOST_BYTES:
            forget_all()
        _bytes += size
        _by_version.setdefault(self._version, {})[key] = fact

    def recall(
        self, key: Hashable, learn: Callable[[], _Fact], size_of: Callable[[_Fact], int] = lambda _: 0
    ) -> _Fact:
        """Return the fact under `key`, from `learn` if there is none."""
        fact: _Fact | None = self.get(key)
        if fact is None:
            fact = learn()
            if self.kept:
                self.put(key, fact, size_of(fact))
        return fact

    def vetted(self, schema: pa.Schema) -> pa.Schema:
        """Return the schema, and keep no notes if it depends on which extension types are registered."""
        if self.kept and b"ARROW:extension:name" in schema.serialize().to_pybytes():
            self.kept, self._version = False, None
        return schema

    def hold_now(self) -> bool:
        """Return whether the file is still as it was when opened. Ask after reading the bytes in question."""
        return self._file.version() == self._version
