"""Finds the chosen tensors in a file, or in the shards of a folder."""

import difflib
from collections.abc import Callable, Collection, Iterable
from pathlib import Path, PurePosixPath

from memferry import _core
from memferry.base import naming
from memferry.tensors.header import LARGEST_JSON, Stored, parse_json, read_header

Names = str | Iterable[str] | Callable[[str], object] | None

_INDEX = ".safetensors.index.json"


def find_tensors(path: Path, names: Names) -> dict[str, Stored]:
    """Return the tensors that `names` chooses. With an index, only their shards are opened."""
    named_index = path if path.suffix == ".json" else None
    index = _index_in(path) if path.is_dir() else named_index
    if index is not None:
        return _by_index(index, names)
    tensors = _merged(path) if path.is_dir() else read_header(path)
    return {name: tensors[name] for name in _choose(tensors, names, path)}


def _choose(present: Collection[str], names: Names, path: Path) -> list[str]:
    if names is None or callable(names):
        return list(filter(names, present) if names else present)
    chosen = [names] if isinstance(names, str) else list(dict.fromkeys(names))
    for name in chosen:
        if name not in present:
            near = difflib.get_close_matches(str(name), present, 1)
            hint = f"; did you mean {near[0]!r}?" if near else ""
            raise ValueError(f"{path} has no tensor named {name!r}{hint}")
    return chosen


def _visible(folder: Path, suffix: str) -> list[Path]:
    return sorted(path for path in folder.glob(f"*{suffix}") if not path.name.startswith("."))


def _index_in(folder: Path) -> Path | None:
    indexes = _visible(folder, _INDEX)
    if len(indexes) > 1:
        found = ", ".join(index.name for index in indexes)
        raise ValueError(f"{folder} has several indexes ({found}); give the path of one")
    return indexes[0] if indexes else None


def _merged(folder: Path) -> dict[str, Stored]:
    paths = _visible(folder, ".safetensors")
    if not paths:
        raise FileNotFoundError(f"{folder} has no *.safetensors file and no *{_INDEX}")
    tensors: dict[str, Stored] = {}
    homes: dict[str, Path] = {}
    for path in paths:
        for name, tensor in read_header(path).items():
            if homes.setdefault(name, path) != path:
                raise ValueError(f"both {homes[name]} and {path} have {name!r}; give the path of one")
            tensors[name] = tensor
    return tensors


def _by_index(index: Path, names: Names) -> dict[str, Stored]:
    shards = _weight_map(index)
    chosen = _choose(shards, names, index)
    headers = {
        shard: read_header(index.parent / shard) for shard in sorted({shards[name] for name in chosen})
    }
    for name in chosen:
        if name not in headers[shards[name]]:
            raise ValueError(f"{index} puts {name!r} in {shards[name]}, which has no such tensor")
    return {name: headers[shards[name]][name] for name in chosen}


def _weight_map(index: Path) -> dict[str, str]:
    try:
        if _core.File.open(index).size() > LARGEST_JSON:
            raise ValueError(f"it has more than {LARGEST_JSON} bytes")
        with naming(index):
            shards = parse_json(index.read_bytes()).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
            raise ValueError("it needs a weight_map from the names of tensors to those of files")
        for shard in set(shards.values()):
            # By the name alone, since a model hub's cache links each file to a folder of blobs.
            name = PurePosixPath(shard)
            if name.is_absolute() or ".." in name.parts or not name.parts or "\0" in shard:
                raise ValueError(f"the shard {shard!r} is not a file inside {index.parent}")
    except ValueError as error:
        raise ValueError(f"cannot read {index} as an index of shards: {error}") from None
    return shards
