"""The header of a safetensors file: eight bytes of length, then JSON that says where each tensor lies."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from memferry import _core
from memferry.memory import MOST_AXES

LARGEST_JSON = 100_000_000  # The format's limit for a header.

# The format's name: NumPy's name and the bits of an item. Items of less than a byte stay packed.
_DTYPES = {
    "BOOL": ("bool", 8),
    **{f"U{bits}": (f"uint{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"I{bits}": (f"int{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"F{bits}": (f"float{bits}", bits) for bits in (16, 32, 64)},
    "C64": ("complex64", 64),
    "BF16": ("bfloat16", 16),
    "F8_E4M3": ("float8_e4m3fn", 8),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 8),
    "F8_E5M2": ("float8_e5m2", 8),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 8),
    "F8_E8M0": ("float8_e8m0fnu", 8),
    "F6_E2M3": ("uint8", 6),
    "F6_E3M2": ("uint8", 6),
    "F4": ("uint8", 4),
}


class Stored(NamedTuple):
    """A tensor in a file."""

    file: _core.File
    offset: int  # From the start of the file.
    size: int
    dtype: str  # As NumPy or ml_dtypes names it.
    shape: tuple[int, ...]


def read_header(path: Path) -> dict[str, Stored]:
    """Return the tensors of a file in the order of their bytes, or raise ValueError saying what is wrong."""
    file = _core.File.open(path)
    try:
        text = _header_text(file)
        entries = parse_json(text)
        entries.pop("__metadata__", None)
        start = 8 + len(text)
        tensors = {name: _stored(name, entry, file, start) for name, entry in entries.items()}
        tensors = dict(sorted(tensors.items(), key=lambda pair: (pair[1].offset, pair[1].size)))
        _require_exact_cover(tensors, start, file.size())
    except ValueError as error:
        raise ValueError(f"cannot read {path} as a safetensors file: {error}") from None
    return tensors


def parse_json(text: bytes) -> dict[str, Any]:
    """Return a JSON object, or raise ValueError."""
    try:
        parsed = json.loads(text.decode(), object_pairs_hook=_without_repeats)
    except (UnicodeDecodeError, json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"its JSON is damaged ({error})") from None
    if not isinstance(parsed, dict):
        raise ValueError("its JSON is not an object")
    return parsed


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"it names {key!r} twice")
        members[key] = value
    return members


def _header_text(file: _core.File) -> bytes:
    size = file.size()
    if size < 8:
        raise ValueError(f"it has {size} bytes, too few for a header")
    first = _read(file, 0, 8)
    if first == b"version ":
        raise ValueError("it is a Git LFS pointer; fetch the weights with `git lfs pull`")
    length = int.from_bytes(first, "little")
    if length > LARGEST_JSON:
        raise ValueError(
            f"its header claims {length} bytes, and the format allows {LARGEST_JSON}; is it another format?"
        )
    if length > size - 8:
        raise ValueError(f"it is truncated: its header claims {length} bytes, and the file has {size}")
    return _read(file, 8, length)


def _read(file: _core.File, offset: int, size: int) -> bytes:
    """Read past the page cache, whose read-ahead would bring in part of the tensors too."""
    read = bytearray(size)
    _core.copy_regions([(_core.Region.of(read), file.region(offset, size))], "", None).wait()
    return bytes(read)


def _are_counts(values: object) -> bool:
    return isinstance(values, list) and all(type(value) is int and 0 <= value < 2**63 for value in values)


def _stored(name: str, entry: Any, file: _core.File, start: int) -> Stored:
    if not isinstance(entry, dict) or not entry.keys() >= {"dtype", "shape", "data_offsets"}:
        raise ValueError(f"{name!r} needs a dtype, a shape and data_offsets")
    kind, shape, offsets = entry["dtype"], entry["shape"], entry["data_offsets"]
    if not isinstance(kind, str) or kind not in _DTYPES:
        raise ValueError(f"{name!r} has the unknown dtype {kind!r:.40}; those known are {', '.join(_DTYPES)}")
    dtype, bits = _DTYPES[kind]
    # NumPy refuses even an empty array whose other axes multiply to too much.
    if not _are_counts(shape) or len(shape) > MOST_AXES or math.prod(filter(None, shape)) * bits >= 2**66:
        raise ValueError(f"{name!r} has the impossible shape {shape!r:.80}")
    if not _are_counts(offsets) or len(offsets) != 2 or offsets[0] > offsets[1]:
        raise ValueError(f"{name!r} has the impossible data_offsets {offsets!r:.80}")
    size, needed = offsets[1] - offsets[0], math.prod(shape) * bits
    if needed != 8 * size:
        amount = f"{needed} bits" if needed % 8 else f"{needed // 8} bytes"
        raise ValueError(
            f"{name!r} is {kind} of shape {shape}, which is {amount}, but its offsets span {size}"
        )
    if bits < 8:
        whole_rows = shape[-1] * bits % 8 == 0
        shape = [*shape[:-1], shape[-1] * bits // 8] if whole_rows else [size]
    return Stored(file, start + offsets[0], size, dtype, tuple(shape))


def _require_exact_cover(tensors: dict[str, Stored], start: int, file_size: int) -> None:
    """The format gives each byte after the header to exactly one tensor."""
    end, previous = start, ""
    for name, tensor in tensors.items():
        if tensor.offset + tensor.size > file_size:
            raise ValueError(
                f"it is truncated or its offsets lie: {name!r} ends at byte {tensor.offset + tensor.size}, "
                f"and the file has {file_size}"
            )
        if tensor.offset < end:
            raise ValueError(f"{name!r} overlaps {previous!r}")
        if tensor.offset > end:
            raise ValueError(f"{tensor.offset - end} bytes before {name!r} belong to no tensor")
        end, previous = tensor.offset + tensor.size, name
    if end != file_size:
        raise ValueError(f"its last {file_size - end} bytes belong to no tensor")
