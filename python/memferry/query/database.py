"""DuckDB connections, their errors, and text as SQL."""

import atexit
import ctypes
import dataclasses
import glob
import os
import secrets
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

import duckdb

from memferry.base import scratch_folder
from memferry.query.sources import Format
from memferry.query.table import FileTable

Connection = duckdb.DuckDBPyConnection

_Result = TypeVar("_Result")

_READERS = {Format.PARQUET: "read_parquet", Format.CSV: "read_csv", Format.JSON: "read_json"}

_MOST_REMEMBERED_FILES = 10_000


@dataclasses.dataclass
class _Database:
    connection: Connection
    # The Parquet files whose metadata DuckDB may have cached, each with what tells its version.
    versions: dict[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)


# Starting a database takes longer than many queries, so one is kept for the next.
_idle: list[_Database] = []


def _abandon_in_child() -> None:
    """Never use or close the parent's database: that would wait for threads that are gone."""
    while _idle:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_idle.pop()))


os.register_at_fork(after_in_child=_abandon_in_child)
atexit.register(_idle.clear)


class Lease:
    """A connection to a database that nobody else is using. DuckDB's errors leave it as Python's."""

    def __init__(self) -> None:
        try:
            self._database = _idle.pop()
        except IndexError:
            self._database = _Database(_start())
        self.connection = self._database.connection.cursor()
        self.reusable = True  # Clear it before a statement that may leave a table or a setting behind.
        self._limited = False

    def limit_memory(self, size: int) -> None:
        self._limited = True
        self.connection.execute(f"set memory_limit = '{size}B'")

    def cache_parquet_metadata(self, paths: list[str]) -> None:
        """Spare DuckDB reading each footer three times a query. Requires that it reads no other Parquet file.

        DuckDB would miss a file that was replaced by one of the same size and modification time.
        """
        known = self._database.versions
        for path in paths:
            status = os.stat(path)
            version = (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)
            if len(known) > _MOST_REMEMBERED_FILES or known.setdefault(path, version) != version:
                return
        self.connection.execute("set session parquet_metadata_cache = true")

    def __enter__(self) -> "Lease":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.connection.close()
        if error is None and self.reusable and not _idle:
            if self._limited:
                self._database.connection.execute("reset memory_limit")
            _idle.append(self._database)
        else:
            self._database.connection.close()
        if _was_ctrl_c(error):
            raise KeyboardInterrupt from None
        if isinstance(error, duckdb.Error):
            raise _as_builtin(error) from None


def interruptibly(connection: Connection, query: Callable[[], _Result]) -> _Result:
    """Run `query` on another thread, since DuckDB does not look for Ctrl-C during a long task."""
    outcome: Future[_Result] = Future()

    def run() -> None:
        if not outcome.set_running_or_notify_cancel():
            return
        try:
            outcome.set_result(query())
        except BaseException as error:
            outcome.set_exception(error)

    if threading.current_thread() is not threading.main_thread():
        return query()
    try:
        threading.Thread(target=run, name="memferry query").start()
        return outcome.result()
    finally:
        outcome.cancel()
        # Again and again, since an interrupt that comes before the query has begun is forgotten.
        while not outcome.done():
            connection.interrupt()
            wait([outcome], timeout=0.02)


def _start() -> Connection:
    return duckdb.connect(
        config={
            "temp_directory": os.path.join(scratch_folder(), f"memferry-{secrets.token_hex(8)}"),
            # Otherwise a misspelt table could name one of our own variables.
            "python_enable_replacements": False,
            "enable_external_file_cache": False,
        }
    )


def _was_ctrl_c(error: BaseException | None) -> bool:
    """DuckDB makes another error of one that it sees itself, or that strikes while it calls Python."""
    if isinstance(error, duckdb.Error):
        return "failed: KeyboardInterrupt" in str(error)
    return type(error) is RuntimeError and str(error) == "Query interrupted"


def _as_builtin(error: duckdb.Error) -> Exception:
    if isinstance(error, duckdb.OutOfMemoryException):
        return MemoryError(f"{str(error).splitlines()[0]}; give a larger budget")
    if isinstance(error, duckdb.InternalException):
        return ValueError(f"{str(error).splitlines()[0]} (a file's text may not be valid UTF-8)")
    return OSError(str(error)) if isinstance(error, duckdb.IOException) else ValueError(str(error))


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def has_own_reader(table: FileTable) -> bool:
    """Return whether DuckDB is to read `table` itself.

    Parquet and text are bound by decoding, which DuckDB does on all threads and straight into its vectors.
    But it cannot read from a cache.
    """
    return table.is_text or (table.format is Format.PARQUET and table.access.cache is None)


def own_reader(table: FileTable, *options: str) -> str:
    """Return the call of DuckDB's own reader for a table of Parquet or text."""
    # DuckDB's patterns have no way to spell a backslash, but one that matches nothing is taken as a path.
    paths = ", ".join(literal(path if "\\" in path else glob.escape(path)) for path in table.files)
    arguments = [f"[{paths}]", *options]
    if table.is_one_file:
        arguments.append("hive_partitioning = false")
    if table.format is Format.PARQUET and len(table.files) > 1:
        # Otherwise the first file's types hold, and a later file's fractions are rounded without a word.
        arguments.append("union_by_name = true")
    return f"{_READERS[table.format]}({', '.join(arguments)})"
