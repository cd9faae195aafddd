"""Reads ahead for the scans of a join. DuckDB asks for each only when it is due, so the disk would rest."""

import contextlib
import threading
from collections.abc import Iterator, Sequence

import pyarrow as pa

from memferry.query.pipeline import Allowance, Pipeline
from memferry.query.table import FileTable

ExpectedScan = tuple[FileTable, tuple[int, ...]]  # A table, and its columns.

# For a whole query, since each unit may hold a file open.
_MOST_UNITS = 32


class _HeadStart:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline: Pipeline | None = pipeline
        self._lock = threading.Lock()
        self._is_wanted = False  # The lock alone is not fair, and would keep the engine waiting.

    def extend(self) -> bool:
        with self._lock:
            if self._is_wanted or self._pipeline is None:
                return False
            try:
                return self._pipeline.extend()
            except Exception:
                # If the scan does come, it starts afresh and meets the error itself.
                self._pipeline.close()
                self._pipeline = None
                return False

    def take(self) -> Pipeline | None:
        self._is_wanted = True
        with self._lock:
            pipeline, self._pipeline = self._pipeline, None
            return pipeline


class HeadStarts:
    """Scans that begin on a thread of their own, until the engine takes them over on any of its threads."""

    def __init__(self, allowance: Allowance) -> None:
        self.allowance = allowance
        self._begun: dict[ExpectedScan, _HeadStart] = {}
        self._is_closing = False
        self._thread: threading.Thread | None = None

    def begin(self, scans: Sequence[ExpectedScan]) -> None:
        """Begin `scans` in their order, as far as the spare budget goes."""
        for table, columns in scans:
            jobs = table.jobs(columns, self.allowance.largest_unit)
            self._begun[table, columns] = _HeadStart(Pipeline(jobs, self.allowance))
        if scans:
            self._thread = threading.Thread(target=self._run, name="memferry head start")
            with contextlib.suppress(RuntimeError):  # No thread is to be had.
                self._thread.start()

    def take(self, table: FileTable, columns: Sequence[int]) -> Iterator[pa.RecordBatch] | None:
        """Return the batches of a scan, if just that one was expected and nobody has it yet."""
        begun = self._begun.get((table, tuple(columns)))
        pipeline = begun.take() if begun else None
        return pipeline.batches() if pipeline else None

    def close(self) -> None:
        self._is_closing = True
        for begun in self._begun.values():
            if pipeline := begun.take():
                pipeline.close()
        if self._thread and self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        units = 0
        for begun in self._begun.values():
            while units < _MOST_UNITS and not self._is_closing and begun.extend():
                units += 1
