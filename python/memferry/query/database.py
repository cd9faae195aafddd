"""DuckDB connections, their errors, and text as SQL."""

import atexit
import ctypes
import glob
import os
import secrets

import duckdb

from memferry import _core
from memferry.query.sources import Format
from memferry.query.table import FileTable

Connection = duckdb.DuckDBPyConnection

_READERS = {Format.PARQUET: "read_parquet", Format.CSV: "read_csv", Format.JSON: "read_json"}

# Starting a database takes longer than many queries, so one is kept for the next.
_idle: list[Connection] = []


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
            self._database = _start()
        self.connection = self._database.cursor()
        self.reusable = True  # Clear it before a statement that may leave a table or a setting behind.
        self._limited = False

    def limit_memory(self, size: int) -> None:
        self._limited = True
        self.connection.execute(f"set memory_limit = '{size}B'")

    def __enter__(self) -> "Lease":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.connection.close()
        if error is None and self.reusable and not _idle:
            if self._limited:
                self._database.execute("reset memory_limit")
            _idle.append(self._database)
        else:
            self._database.close()
        if isinstance(error, duckdb.Error):
            raise _as_builtin(error) from None


def scratch_folder() -> str:
    """Return where large temporary files go: not /tmp unless TMPDIR says so, since that may be memory."""
    return _core.find_place("file").name.removeprefix("file:")


def _start() -> Connection:
    return duckdb.connect(
        config={
            "temp_directory": os.path.join(scratch_folder(), f"memferry-{secrets.token_hex(8)}"),
            # Otherwise a misspelt table could name one of our own variables.
            "python_enable_replacements": False,
            "enable_external_file_cache": False,
        }
    )


def _as_builtin(error: duckdb.Error) -> Exception:
    if isinstance(error, duckdb.OutOfMemoryException):
        return MemoryError(f"{str(error).splitlines()[0]}; give a larger budget")
    return OSError(str(error)) if isinstance(error, duckdb.IOException) else ValueError(str(error))


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def own_reader(table: FileTable) -> str | None:
    """Return the call of DuckDB's own reader for `table`, if that is the faster route.

    Parquet and text are bound by decoding, which DuckDB does on all threads and straight into its vectors.
    """
    if table.format not in _READERS:
        return None
    paths = ", ".join(literal(glob.escape(os.path.abspath(path))) for path in table.files)
    return f"{_READERS[table.format]}([{paths}]{', hive_partitioning = false' if table.is_one_file else ''})"
