"""Checks that a batch points only at its own bytes. The engines trust that, and crash if it is false."""

import numpy as np
import pyarrow as pa

from memferry import _core
from memferry.query.notes import Notes

_OFFSET_WIDTHS = {pa.string().id: 4, pa.binary().id: 4, pa.large_string().id: 8, pa.large_binary().id: 8}
VIEWS = (pa.string_view(), pa.binary_view())


def offset_width(kind: pa.DataType) -> int:
    """Return the bytes of an offset of text or binary, or else 0. An extension type may have no hash."""
    return _OFFSET_WIDTHS.get(kind.id, 0)


def is_fixed_width(kind: pa.DataType) -> bool:
    types = pa.types
    return bool(types.is_primitive(kind) or types.is_decimal(kind) or types.is_fixed_size_binary(kind))


class BoundsChecker:
    """Raises pyarrow.ArrowInvalid for damage, in `columns` of one file. It ignores values and UTF-8."""

    def __init__(self, notes: Notes, columns: list[int]) -> None:
        self._notes, self._columns = notes, columns
        self._with_pointers: list[int] | None = None
        self._dictionaries: dict[tuple[object, ...], pa.Array] = {}

    def check(self, batch: pa.RecordBatch, index: int) -> pa.RecordBatch:
        """Check the batch that is number `index` in the file, unless these same bytes have been checked."""
        batch.validate()
        if self._with_pointers is None:
            self._with_pointers = [i for i, kind in enumerate(batch.schema.types) if not is_fixed_width(kind)]
        for position in self._with_pointers:
            key = ("sound", index, self._columns[position])
            if not (self._notes.get(key) and self._notes.hold_now()):
                self.check_array(batch.column(position))
                self._notes.put(key, True)
        return batch

    def check_array(self, array: pa.Array) -> pa.Array:
        array.validate()
        # pyarrow's full check is several times slower, so it is only for doubts and rare types.
        if not self._is_sound(array):
            array.validate(full=True)
        return array

    def _is_sound(self, array: pa.Array) -> bool:
        kind = array.type
        if isinstance(kind, pa.BaseExtensionType):
            return self._is_sound(array.storage)
        if is_fixed_width(kind) or pa.types.is_null(kind) or len(array) == 0:
            return True
        if pa.types.is_struct(kind):
            return all(self._is_sound(array.field(i)) for i in range(kind.num_fields))
        if pa.types.is_fixed_size_list(kind):
            return self._is_sound(array.values)
        if pa.types.is_list(kind) or pa.types.is_map(kind) or pa.types.is_large_list(kind):
            width = 8 if pa.types.is_large_list(kind) else 4
            return _offsets_ascend(array, width, len(array.values)) and self._is_sound(array.values)
        if pa.types.is_dictionary(kind):
            return _indices_fit(array) and self._dictionary_is_sound(array.dictionary)
        if kind in VIEWS:
            _, views, *data = array.buffers()
            own = views.slice(16 * array.offset, 16 * len(array))
            return _core.views_in_bounds(own, [buffer.size if buffer else 0 for buffer in data])
        if offset_width(kind):
            text = array.buffers()[2]
            return _offsets_ascend(array, offset_width(kind), text.size if text else 0)
        return False

    def _dictionary_is_sound(self, dictionary: pa.Array) -> bool:
        key = (len(dictionary), *(buffer and buffer.address for buffer in dictionary.buffers()))
        if key not in self._dictionaries:
            if not self._is_sound(dictionary):
                return False
            if len(self._dictionaries) > 64:
                self._dictionaries.clear()
            # Keeping it keeps its addresses from meaning another.
            self._dictionaries[key] = dictionary
        return True


def _offsets_ascend(array: pa.Array, width: int, limit: int) -> bool:
    offsets = array.buffers()[1].slice(width * array.offset, width * (len(array) + 1))
    return _core.offsets_in_bounds(offsets, width, limit)


def _indices_fit(array: pa.DictionaryArray) -> bool:
    width = array.type.index_type.byte_width
    # Seen as unsigned, a negative index is too large.
    indices = np.frombuffer(array.buffers()[1], f"u{width}", len(array), width * array.offset)
    return int(indices.max()) < min(len(array.dictionary), 2 ** (8 * width - 1))
