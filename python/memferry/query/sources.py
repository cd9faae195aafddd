"""Which files a table is made of, in what format, and what their paths say of their rows."""

import contextlib
import datetime
import enum
import errno
import glob
import os
import re
import urllib.parse
from collections.abc import Sequence
from pathlib import PurePath

import pyarrow as pa

from memferry.base import StrPath
from memferry.query.open_file import OpenFile

Source = StrPath | Sequence[StrPath]


class Format(enum.Enum):
    ARROW_FILE = "Arrow IPC file"
    ARROW_STREAM = "Arrow IPC stream"
    PARQUET = "Parquet"
    CSV = "CSV"
    JSON = "JSON"


_BY_FIRST_BYTES = {b"ARROW1": Format.ARROW_FILE, b"\xff" * 4: Format.ARROW_STREAM, b"PAR1": Format.PARQUET}
_BY_EXTENSION = {
    **dict.fromkeys([".arrow", ".feather", ".ipc"], Format.ARROW_FILE),
    ".arrows": Format.ARROW_STREAM,
    **dict.fromkeys([".parquet", ".pq"], Format.PARQUET),
    **dict.fromkeys([".csv", ".tsv", ".txt"], Format.CSV),
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], Format.JSON),
}
_HINTS = {
    b"FEA1": "is Feather version 1; save it again as version 2",
    b"PARE": "is encrypted Parquet, which memferry does not read",
    b"\x93NUMPY": "is a NumPy array, not a table; use memferry.stream",
}


def format_by_name(path: StrPath) -> Format | None:
    """Return the format that the extension stands for, looking past that of a compressor."""
    name = re.sub(r"\.(gz|zst)$", "", os.fspath(path).lower())
    return _BY_EXTENSION.get(PurePath(name).suffix)


def format_of(stored: OpenFile) -> Format:
    """Tell Arrow and Parquet by their first bytes, and text by its extension."""
    path = stored.path
    start = stored.notes.recall("start", lambda: stored.read(0, min(8, stored.size)).to_pybytes())
    if not start:
        raise ValueError(f"{path} is empty")
    for magic, found in _BY_FIRST_BYTES.items():
        if start.startswith(magic):
            return found
    for magic, hint in _HINTS.items():
        if start.startswith(magic):
            raise ValueError(f"{path} {hint}")
    named = format_by_name(path)
    if named is Format.JSON and _is_json_by_columns(stored):
        raise ValueError(
            f"{path} is one object of columns, as pandas saves by default, and not rows; save it with "
            'to_json(orient="records", lines=True), or query read_json(PATH) for the one object'
        )
    if named is Format.CSV or named is Format.JSON:
        return named
    if stored.size > 12 and stored.read(8, 4).to_pybytes() == b"DUCK":
        raise ValueError(f"{path} is a DuckDB database; begin the SQL with: attach 'PATH' as db (read_only);")
    raise ValueError(
        f"{path} does not start like an Arrow or Parquet file, and is not named .csv, .tsv or .json"
    )


def _is_json_by_columns(stored: OpenFile) -> bool:
    """Return whether the file is like {"a":{"0":1,"1":2}}, on one line that has no end."""
    start = stored.read(0, min(4096, stored.size)).to_pybytes()
    is_alike = re.match(rb'\{"[^"]*":\{"\d+":', start) is not None and b"\n" not in start
    return is_alike and stored.read(stored.size - 2, 2).to_pybytes() == b"}}"


def find_files(source: Source) -> list[str]:
    """Return the files of a path, a glob, a folder or a list of those."""
    entries = [source] if isinstance(source, str | os.PathLike) else source
    files = [file for entry in entries for file in _expand(os.path.expanduser(entry))]
    if not files:
        raise ValueError("a table needs at least one file")
    return files


def _expand(path: str) -> list[str]:
    if os.path.isdir(path):
        files = _walk(path)
    elif os.path.lexists(path) or not glob.has_magic(path):
        return [path]
    else:
        files = [match for match in sorted(glob.glob(path, recursive=True)) if not os.path.isdir(match)]
    if not files:
        raise FileNotFoundError(errno.ENOENT, f"no files are found at {path}")
    return files


def _walk(folder: str) -> list[str]:
    """Return the files below `folder`, but for those that writers add beside the data, such as _SUCCESS."""
    files = []
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if "=" in entry.name or not entry.name.startswith((".", "_")):
            files += _walk(entry.path) if entry.is_dir() else [entry.path]
    return files


def partitions(files: list[str]) -> dict[str, pa.Array]:
    """Return a column, with a row for each file, for each key=value folder that all their paths have."""
    if "=" not in files[0]:
        return {}
    pairs = [
        dict(part.split("=", 1) for part in PurePath(file).parent.parts if "=" in part[1:]) for file in files
    ]
    keys = [key for key in pairs[0] if all(key in others for others in pairs)]
    return {urllib.parse.unquote(key): _typed([values[key] for values in pairs]) for key in keys}


def _typed(raw: list[str]) -> pa.Array:
    """Type a partition's values as DuckDB does: integers, dates, timestamps, or else text."""
    texts = [
        None if text in ("__HIVE_DEFAULT_PARTITION__", "NULL") else urllib.parse.unquote(text) for text in raw
    ]
    for pattern, parse, kind in (
        (r"0|-?[1-9][0-9]*", int, pa.int64()),
        (r"\d{4}-\d\d-\d\d", datetime.date.fromisoformat, pa.date32()),
        (r"\d{4}-\d\d-\d\d[ T]\d\d:[0-9:.]+", datetime.datetime.fromisoformat, pa.timestamp("us")),
    ):
        if any(texts) and all(text is None or re.fullmatch(pattern, text) for text in texts):
            with contextlib.suppress(ValueError, OverflowError):
                return pa.array([text and parse(text) for text in texts], kind)
    return pa.array(texts, pa.string())
