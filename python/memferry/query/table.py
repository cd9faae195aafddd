"""A table of Arrow or Parquet files, read as batches of just the wanted columns."""

import collections
import contextlib
import copy
import dataclasses
import difflib
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence

import pyarrow as pa

from memferry.query import routes, small_file, sources
from memferry.query.bounds import VIEWS, offset_width
from memferry.query.formats import reader_of
from memferry.query.ipc_file import IpcFileReader
from memferry.query.open_file import Access, OpenFile
from memferry.query.pipeline import Allowance, Job, Pipeline
from memferry.query.sources import Format, Source
from memferry.query.unit import Finish, Fit, Reader, Unit, blaming

# The rows in a batch that has no column of the files.
_BLANK_ROWS = 1 << 20


class FileTable:
    """The first file gives the format and the schema; key=value folders add columns after its own.

    A pass opens the files one at a time.
    """

    def __init__(self, source: Source, access: Access, scans: int = 0) -> None:
        """`scans` is how many passes are about to begin, if that is known."""
        self.access = access
        self._is_read_again = scans > 1
        self.files = sources.find_files(source)
        first = OpenFile(self.files[0], access)
        self.format = sources.format_of(first)
        # It stays open until a pass takes it, since opening it is much of a short query.
        self._first: list[tuple[OpenFile, Reader]] = []
        if scans and self.format is Format.ARROW_FILE:
            self._first.append((first, reader_of(first)))
        # As in pyarrow, the folders above a file that is named alone mean nothing.
        self.is_one_file = isinstance(source, str | os.PathLike) and self.files == [
            os.path.expanduser(source)
        ]

    def for_new_pass(self, *, isolated: bool = False) -> "FileTable":
        """Return this table with a new quota. If `isolated`, no batch is a view of a file's mapping."""
        twin = copy.copy(self)
        twin.access = dataclasses.replace(self.access, copy=isolated or self.access.copy)
        return twin

    @property
    def is_text(self) -> bool:
        return self.format in (Format.CSV, Format.JSON)

    @functools.cached_property
    def stored_schema(self) -> pa.Schema:
        return self.reader(0).schema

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
        for number, path in enumerate(self.files):
            with blaming(path):
                rows = self.reader(number).count_rows(checked=False)
            if rows is None:
                return None
            total += rows
        return total

    def batches(
        self,
        columns: Sequence[int],
        allowance: Allowance,
        files: Sequence[int] | None = None,
        skip: Callable[[Reader], object] | None = None,
    ) -> Iterator[pa.RecordBatch]:
        """Give the rows of `files`, by default all. `skip` may tell a file's reader what to leave out."""
        return Pipeline(self.jobs(columns, allowance.largest_unit, files, skip), allowance).batches()

    def jobs(
        self,
        columns: Sequence[int],
        largest: int,
        files: Sequence[int] | None = None,
        skip: Callable[[Reader], object] | None = None,
    ) -> Iterator[Job]:
        """Plan the reading, from the files' metadata alone."""
        chosen = range(len(self.files)) if files is None else files
        fit = self._fitter(columns)
        cold: routes.Choice | None = None
        for number in chosen:
            stored, reader = self._take(number)
            if self._has_many_arrow_files and 0 < stored.size <= min(largest, small_file.MOST_BYTES):
                unit = small_file.unit(stored, functools.partial(fit, number), compressed=self._is_compressed)
                units: Iterable[Unit] = [unit]
                finish: Finish = _unchanged
            else:
                reader = reader or reader_of(stored)
                if skip:
                    skip(reader)
                positions, finish = fit(number, reader.schema)
                with blaming(stored.path):
                    rows = None if positions else reader.count_rows(checked=True)
                    units = reader.units(positions or [0], largest) if rows is None else _blank_units(rows)
                cold = None
            with blaming(stored.path):
                for unit in units:
                    if cold is None and unit.extents and not unit.is_streamed:
                        cold = routes.choose(stored, unit, len(chosen), again=self._is_read_again)
                        yield Job(stored, unit, cold, finish, cold.marks)
                    else:
                        yield Job(stored, unit, cold, finish)

    def _take(self, number: int) -> tuple[OpenFile, Reader | None]:
        if number == 0:
            with contextlib.suppress(IndexError):
                return self._first.pop()
        return OpenFile(self.files[number], self.access), None

    @property
    def _has_many_arrow_files(self) -> bool:
        return len(self.files) > 1 and self.format is Format.ARROW_FILE

    @functools.cached_property
    def _is_compressed(self) -> bool:
        """Whether the first file is, which the others are taken to be too."""
        reader = self.reader(0)
        with blaming(self.files[0]):
            return isinstance(reader, IpcFileReader) and reader.is_compressed()

    def reader(self, number: int) -> Reader:
        """Return one for a look at the metadata, before any pass."""
        kept = self._first[:] if number == 0 else None
        return kept[0][1] if kept else reader_of(OpenFile(self.files[number], self.access))

    def _fitter(self, columns: Sequence[int]) -> Callable[[int, pa.Schema], Fit]:
        """Return _fit for `columns`, with one answer for all files that are like the first."""
        from_files = all(column < len(self.stored_schema) for column in columns)
        usual = self._fit(0, columns, self.stored_schema) if from_files else None
        return lambda number, found: (
            usual if usual and found.equals(self.stored_schema) else self._fit(number, columns, found)
        )

    def _fit(self, number: int, columns: Sequence[int], found: pa.Schema) -> Fit:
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
    if all(offset_width(kind) or kind in VIEWS for kind in (wanted, found)):
        return True
    return bool(pa.types.is_integer(found) and (pa.types.is_integer(wanted) or pa.types.is_floating(wanted)))
