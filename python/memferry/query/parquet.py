"""Parquet files, a row group at a time."""

import functools
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from memferry.query.open_file import OpenFile, PatchworkFile
from memferry.query.unit import Extent, Parts, Unit

# A parsed footer takes about so many times its stored size.
_FOOTER_GROWTH = 12


class ParquetReader:
    def __init__(self, stored: OpenFile) -> None:
        self._stored = stored
        self.schema, self._metadata, self._leaf_owners = stored.notes.recall(
            "footer", self._read_footer, lambda footer: _FOOTER_GROWTH * footer[1].serialized_size
        )
        self._row_groups = list(range(self._metadata.num_row_groups))

    def _read_footer(self) -> tuple[pa.Schema, pq.FileMetaData, list[str]]:
        opened = pq.ParquetFile(PatchworkFile(self._stored).open(), pre_buffer=False)
        schema = self._stored.notes.vetted(opened.schema_arrow)
        return schema, opened.metadata, [path[0] for path in opened.reader.column_paths]

    def count_rows(self, *, checked: bool) -> int:
        return sum(self._metadata.row_group(index).num_rows for index in self._row_groups)

    def skip_by_statistics(self, condition: "pa.compute.Expression", schema: pa.Schema) -> bool:
        """Leave out the row groups in which no row can meet `condition`. Say if there are any."""
        import pyarrow.dataset as ds

        fragment = ds.ParquetFileFormat().make_fragment(PatchworkFile(self._stored).open())
        self._row_groups = [group.id for group in fragment.subset(condition, schema).row_groups]
        return bool(len(self._row_groups) < self._metadata.num_row_groups)

    def units(self, columns: list[int], largest: int) -> Iterator[Unit]:
        names = {self.schema.field(column).name for column in columns}
        leaves = [leaf for leaf, owner in enumerate(self._leaf_owners) if owner in names]
        # A name may stand for several columns, which then all come.
        coming = [column for column, name in enumerate(self.schema.names) if name in names]
        wanted = [coming.index(column) for column in columns]
        for index in self._row_groups:
            group = self._metadata.row_group(index)
            extents = self._stored.joined(
                _extent_of(group.column(leaf), self._stored.size) for leaf in leaves
            )
            decode = functools.partial(self._decode, index, leaves, wanted)
            yield Unit(extents, decode, 1 / len(self._row_groups), decoded_size=None)

    def _decode(self, index: int, leaves: list[int], wanted: list[int], parts: Parts) -> list[pa.RecordBatch]:
        source = PatchworkFile(self._stored)
        with source.holding(parts):
            opened = pq.ParquetFile(source.open(), metadata=self._metadata, pre_buffer=False)
            table = opened.reader.read_row_group(index, column_indices=leaves, use_threads=False)
        if table.num_rows != self._metadata.row_group(index).num_rows:
            raise pa.ArrowInvalid(f"row group {index} has other rows than the footer says")
        return list(table.select(wanted).to_batches())


def _extent_of(chunk: pq.ColumnChunkMetaData, file_size: int) -> Extent:
    start = chunk.data_page_offset
    if chunk.has_dictionary_page and (start == 0 or 0 < chunk.dictionary_page_offset < start):
        start = chunk.dictionary_page_offset
    if min(start, chunk.total_compressed_size) < 0 or start + chunk.total_compressed_size > file_size:
        raise pa.ArrowInvalid(f"column {chunk.path_in_schema} lies outside the file")
    return start, chunk.total_compressed_size
