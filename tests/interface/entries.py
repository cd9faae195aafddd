"""One line of a list of promised names."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Entry:
    """`items` are parameters, fields or enumerators. A later version may add some past the first `needed`."""

    head: str
    items: tuple[str, ...] = ()
    tail: str = ""
    needed: int = 0

    def __str__(self) -> str:
        return self._line(len(self.items))

    def earlier_forms(self) -> set[str]:
        """Return the lines whose promise this entry keeps."""
        return {self._line(count) for count in range(self.needed, len(self.items) + 1)}

    def _line(self, count: int) -> str:
        return self.head + ", ".join(self.items[:count]) + self.tail


def signature(head: str, parameters: list[tuple[str, bool]], tail: str = "") -> Entry:
    """Return the entry of a call. Each parameter comes with whether a caller must give it."""
    needed = max((count for count, (_, must) in enumerate(parameters, 1) if must), default=0)
    return Entry(f"{head}(", tuple(text for text, _ in parameters), f"){tail}", needed)


def broken(promised: list[str], entries: list[Entry]) -> list[str]:
    kept = {line for entry in entries for line in entry.earlier_forms()}
    return [line for line in promised if line not in kept]
