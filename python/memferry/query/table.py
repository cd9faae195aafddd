"""A table of Arrow or Parquet files, read as batches of just the wanted columns."""

import collections
import copy
import difflib
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence

import pyarrow as pa

from memferry import _core
from memferry._core import Route
from memferry.query import pipeline, sources
from memferry.query.bounds import OFFSET_WIDTHS, VIEWS, BoundsChecker
from memferry.query.ipc_file import IpcFileReader
from memferry.query.ipc_stream import IpcStreamReader
from memferry.query.pipeline import Allowance, Job
from memferry.query.sources import Format, Source
from memferry.query.unit import OpenFile, Parts, Reader, Unit, blaming

# The rows in a batch that has no column of the files.
_BLANK_ROWS = 1 << 20

# One of many files is read whole up to this size: finding its columns would take longer.
_SMALL_FILE = 1 << 20

_Finish = Callable[[pa.RecordBatch], pa.RecordBatch]


class FileTable:
    """The first file gives the format and the schema; key=value folders add columns after its own.

    Each pass opens the files afresh, one at a time.
    """

    def __init__(self, source: Source) -> None:
        self._copy = False
        self.files = sources.find_files(source)
        self.format = sources.format_of(_core.File.open(self.files[0]), self.files[0])
        # As in pyarrow, the folders above a file that is named alone mean nothing.
        self.is_one_file = isinstance(source, str | os.PathLike) and self.files == [
            os.path.expanduser(source)
        ]

    def isolated(self) -> "FileTable":
        """Return this table, giving batches that are not views of its files' mappings."""
        twin = copy.copy(self)
        twin._copy = True
        return twin

    @property
    def is_text(self) -> bool:
        return self.format in (Format.CSV, Format.JSON)

    @functools.cached_property
    def stored_schema(self) -> pa.Schema:
        return _open(self.files[0]).schema

    @functools.cached_property
    def partitions(self) -> dict[str, pa.Array]:
        """The columns that come from folder names, each with a row for each file."""
        found = {} if self.is_one_file else sources.partitions(self.files)
        return {key: values for key, values in found.items() if key not in self.stored_schema.names}

    @functools.cached_property
    def schema(self) -> pa.Schema:
        extra = [pa.field(key, values.type) for key, values in self.partitions.items()]
        return pa.schema([*self.stored_schema, *extra], self.stored_schema.metadata)

    def count_rows(self) -> int | None:
        """Return the rows for the engine's planner, or None if the metadata does not say."""
        total = 0
        for path in self.files:
            with blaming(path):
                rows = _open(path).count_rows(checked=False)
            if rows is None:
                return None
            total += rows
        return total

    def batches(
        self,
        columns: Sequence[int],
        allowance: Allowance,
        files: Sequence[int] | None = None,
        skip: Callable[[Reader], None] | None = None,
    ) -> Iterator[pa.RecordBatch]:
        """Give the rows of `files`, by default all. `skip` may tell a file's reader what to leave out."""
        return pipeline.run(self.jobs(columns, allowance.largest_unit, files, skip), allowance)

    def jobs(
        self,
        columns: Sequence[int],
        largest: int,
        files: Sequence[int] | None = None,
        skip: Callable[[Reader], None] | None = None,
        *,
        leave_marks: bool = True,
    ) -> Iterator[Job]:
        """Plan the reading, from the files' metadata alone."""
        chosen = range(len(self.files)) if files is None else files
        cold: Route | None = None
        for number in chosen:
            opened = OpenFile(_core.File.open(self.files[number]), self.files[number], self._copy)
            size = len(opened.file.mapped())
            if len(chosen) > 1 and 0 < size <= min(largest, _SMALL_FILE) and self.format is Format.ARROW_FILE:
                units: Iterable[Unit] = [self._small_file(opened, number, columns, size)]
                finish: _Finish = _unchanged
            else:
                units, finish = self._plan(opened, number, columns, largest, skip)
                cold = None
            with blaming(opened.path):
                for unit in units:
                    if cold is None and unit.extents:
                        cold = pipeline.route_for_cold_bytes(
                            opened.file, unit, len(chosen), leave_marks=leave_marks
                        )
                    yield Job(opened, unit, cold or Route.direct, finish)

    def _plan(
        self,
        opened: OpenFile,
        number: int,
        columns: Sequence[int],
        largest: int,
        skip: Callable[[Reader], None] | None,
    ) -> tuple[Iterable[Unit], _Finish]:
        reader = _reader_of(opened)
        if skip:
            skip(reader)
        stored, finish = self._fit(number, columns, reader.schema)
        with blaming(opened.path):
            rows = None if stored else reader.count_rows(checked=True)
        return reader.units(stored or [0], largest) if rows is None else _blank_units(rows), finish

    def _small_file(self, opened: OpenFile, number: int, columns: Sequence[int], size: int) -> Unit:
        if opened.copy or not opened.file.resident(0, size):
            return Unit(
                [(0, size)], lambda parts: self._read_whole(number, columns, parts.read(0, size)), share=1
            )

        def in_place(_: Parts) -> Iterator[pa.RecordBatch]:
            opened.file.require_size(size)
            return self._read_whole(number, columns, pa.py_buffer(opened.file.mapped()))

        return Unit([], in_place, share=1, resident_size=size)

    def _read_whole(self, number: int, columns: Sequence[int], data: pa.Buffer) -> Iterator[pa.RecordBatch]:
        try:
            reader = pa.ipc.open_file(data)
        except pa.ArrowInvalid:
            # It is damaged or in another format. The usual way reads it, or says what is wrong.
            return self.batches(columns, Allowance(), [number])
        stored, finish = self._fit(number, columns, reader.schema)
        checker, batches = BoundsChecker(), map(reader.get_batch, range(reader.num_record_batches))
        return (finish(checker.check(batch.select(stored or [0]))) for batch in batches)

    def _fit(self, number: int, columns: Sequence[int], found: pa.Schema) -> tuple[list[int], _Finish]:
        """Return which columns to read of file `number`, and what turns a batch of those into `columns`."""
        positions = self._positions(columns, found, self.files[number])
        stored = sorted(set(positions.values()))
        schema = select(self.schema, columns)
        if not columns:
            return stored, lambda batch: batch.select([])
        if [positions.get(column) for column in columns] == stored and select(found, stored).equals(schema):
            return stored, _unchanged

        def column_of(batch: pa.RecordBatch, column: int, field: pa.Field) -> pa.Array:
            if column not in positions:
                return pa.repeat(self.partitions[field.name][number], batch.num_rows)
            array = batch.column(stored.index(positions[column]))
            return array if array.type == field.type else array.cast(field.type)

        def finish(batch: pa.RecordBatch) -> pa.RecordBatch:
            arrays = [column_of(batch, column, field) for column, field in zip(columns, schema, strict=True)]
            return pa.RecordBatch.from_arrays(arrays, schema=schema)

        return stored, finish

    def _positions(self, columns: Sequence[int], found: pa.Schema, path: str) -> dict[int, int]:
        """Return where each wanted column of the first file is in the file at `path`."""
        wanted = [column for column in columns if column < len(self.stored_schema)]
        if found.equals(self.stored_schema):
            return {column: column for column in wanted}
        positions = {}
        for column in wanted:
            field = self.stored_schema.field(column)
            positions[column] = found.get_field_index(field.name)
            if positions[column] < 0:
                raise ValueError(f"{path} has no column {field.name!r}, though {self.files[0]} has")
            kind = found.field(positions[column]).type
            if not _holds(field.type, kind):
                raise ValueError(
                    f"column {field.name!r} is {kind} in {path}, but {field.type} in {self.files[0]}"
                )
        return positions


def _unchanged(batch: pa.RecordBatch) -> pa.RecordBatch:
    return batch


def _blank_units(rows: int) -> Iterator[Unit]:
    """Give units that read nothing and hold `rows` rows."""
    for start in range(0, rows, _BLANK_ROWS):
        batch = pa.RecordBatch.from_arrays([pa.nulls(min(_BLANK_ROWS, rows - start))], ["rows"])
        yield Unit.holding(batch, batch.num_rows / rows)


def select(schema: pa.Schema, columns: Sequence[int]) -> pa.Schema:
    return pa.schema([schema.field(column) for column in columns], schema.metadata)


def column_numbers(schema: pa.Schema, names: Sequence[str] | None) -> list[int]:
    """Return the positions of `names`, or of all columns. A wrong name raises ValueError."""
    if names is None:
        return list(range(len(schema)))
    names = [names] if isinstance(names, str) else names
    counts = collections.Counter(schema.names)
    for name in names:
        if counts[name] > 1:
            raise ValueError(f"{counts[name]} columns are named {name!r}; scan all columns to get them")
        if counts[name] == 0:
            close = difflib.get_close_matches(str(name), schema.names, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"there are {', '.join(schema.names[:30])}"
            raise ValueError(f"no column is named {name!r}; {hint}")
    return [schema.get_field_index(name) for name in names]


def _holds(wanted: pa.DataType, found: pa.DataType) -> bool:
    """Return whether values of the type `found` keep their meaning as `wanted`."""
    if wanted == found or pa.types.is_null(found):
        return True
    if pa.types.is_dictionary(wanted) and pa.types.is_dictionary(found):
        return _holds(wanted.value_type, found.value_type)
    # A cast between these raises if a value does not fit.
    if all(kind in OFFSET_WIDTHS or kind in VIEWS for kind in (wanted, found)):
        return True
    return bool(pa.types.is_integer(found) and (pa.types.is_integer(wanted) or pa.types.is_floating(wanted)))


def _open(path: str) -> Reader:
    return _reader_of(OpenFile(_core.File.open(path), path))


def _reader_of(opened: OpenFile) -> Reader:
    found = sources.format_of(opened.file, opened.path)
    with blaming(opened.path):
        if found is Format.ARROW_FILE:
            return IpcFileReader(opened)
        if found is Format.ARROW_STREAM:
            return IpcStreamReader(opened)
        if found is Format.PARQUET:
            from memferry.query.parquet import ParquetReader

            return ParquetReader(opened)
    raise ValueError(f"{opened.path} is {found.value}, unlike the first file; name the files with a glob")
