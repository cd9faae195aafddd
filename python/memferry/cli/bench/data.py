"""The benches' files, each made once."""

import functools
import json
import math
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from memferry._core import format_size
from memferry.base import replacing
from memferry.cli import display
from memferry.cli.bench.race import Settings

ROW_ITEMS = 32768  # 256 KiB of float64.


def tpch(settings: Settings, table: str, extension: str) -> Path:
    """Return a TPC-H table as "parquet" or "arrow", the latter with a batch for each row group."""
    size = settings.scale * (1.4e9 if table == "lineitem" else 0.3e9)

    def generate(path: Path, advance: Callable[[float], None]) -> None:
        program = shutil.which("tpchgen-cli", path=sysconfig.get_path("scripts")) or shutil.which(
            "tpchgen-cli"
        )
        if program is None:
            raise ModuleNotFoundError("tpchgen-cli is missing")
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            arguments = ["parquet", "-s", str(settings.scale), "--tables", table, "--output-dir", folder]
            made = subprocess.run([program, *arguments], capture_output=True, text=True, check=False)
            if made.returncode:
                raise OSError(f"tpchgen-cli failed: {made.stderr}")
            Path(folder, f"{table}.parquet").rename(path)

    parquet = _once(settings, f"{table}.parquet", size / 5, generate)

    def convert(path: Path, advance: Callable[[float], None]) -> None:
        with pq.ParquetFile(parquet) as source, pa.ipc.new_file(path, source.schema_arrow) as writer:
            for group in range(source.num_row_groups):
                writer.write_table(source.read_row_group(group))
                advance((group + 1) / source.num_row_groups)

    return parquet if extension == "parquet" else _once(settings, f"{table}.arrow", size, convert)


def filter_and_sum(settings: Settings) -> Path:
    """Return the table of Fürst's query: two columns of 64-bit integers, `a` even over 0 to 99."""
    batches, rows = max(1, round(128 * settings.scale)), 1 << 17

    def generate(path: Path, advance: Callable[[float], None]) -> None:
        random = np.random.default_rng(0)
        with pa.ipc.new_file(path, pa.schema({"a": pa.int64(), "b": pa.int64()})) as writer:
            for batch in range(batches):
                writer.write_batch(pa.record_batch(list(random.integers(0, 100, (2, rows))), ["a", "b"]))
                advance((batch + 1) / batches)

    return _once(settings, "filter_and_sum.arrow", 16 * batches * rows, generate)


def six_columns(
    settings: Settings, name: str, batch_rows: int | None, compression: str | None, file_rows: int | None
) -> list[Path]:
    """Return the Arrow files of a table like that of filter_and_sum, with four more columns."""
    total = max(1, round(4_000_000 * settings.scale))

    def generate(start: int, path: Path, advance: Callable[[float], None]) -> None:
        values = np.random.default_rng(start).integers(0, 100, (6, min(file_rows or total, total - start)))
        table = pa.table(list(values), list("abcdef"))
        with pa.ipc.new_file(
            path, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)
        ) as writer:
            writer.write_table(table, batch_rows)

    return [
        _once(
            settings,
            f"{name}/{start:012}.arrow",
            48 * (file_rows or total),
            functools.partial(generate, start),
        )
        for start in range(0, total, file_rows or total)
    ]


def model(settings: Settings) -> Path:
    """Return a safetensors file of a transformer's layers in float16, 1 GiB for each unit of scale."""
    width = 1024 if settings.scale >= 0.1 else 256
    layer = {"attention": (width, 3 * width), "projection": (width, width), "norm": (width,)}
    layer |= {"up": (width, 4 * width), "up_bias": (4 * width,), "down": (4 * width, width)}
    layers = max(1, round(settings.scale * 2**30 / (24 * width**2)))
    header, size = {}, 0
    for number in range(layers):
        for name, shape in layer.items():
            offsets = [size, size := size + 2 * math.prod(shape)]
            header[f"layers.{number}.{name}"] = {"dtype": "F16", "shape": shape, "data_offsets": offsets}

    def generate(path: Path, advance: Callable[[float], None]) -> None:
        text, random = json.dumps(header).encode(), np.random.default_rng(0)
        text += b" " * (-len(text) % 8)
        with path.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for number in range(layers):
                file.write(random.bytes(size // layers))
                advance((number + 1) / layers)

    return _once(settings, "model.safetensors", size, generate)


def matrix(settings: Settings) -> Path:
    """Return a .npy file of 256 KiB rows, 1 GiB of them for each unit of scale."""
    rows = max(40, round(4096 * settings.scale))

    def generate(path: Path, advance: Callable[[float], None]) -> None:
        random = np.random.default_rng(0)
        with path.open("wb") as file:
            header = {"descr": "<f8", "fortran_order": False, "shape": (rows, ROW_ITEMS)}
            np.lib.format.write_array_header_1_0(file, header)
            for row in range(rows):
                file.write(random.random(ROW_ITEMS).data)
                advance((row + 1) / rows)

    return _once(settings, "matrix.npy", 8 * rows * ROW_ITEMS, generate)


def _once(
    settings: Settings, name: str, size: float, make: Callable[[Path, Callable[[float], None]], None]
) -> Path:
    """Return the file `name`, of about `size` bytes, which `make` writes if it is missing."""
    path = settings.data / f"scale-{settings.scale:g}" / name
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    if shutil.disk_usage(path.parent).free < size:
        raise OSError(f"{path} needs {format_size(int(size))} of disk; give --data or a smaller --scale")
    with display.progress() as bar, replacing(path) as temporary:
        task = bar.add_task(f"making {name}", total=None)
        make(temporary, lambda share: bar.update(task, total=1, completed=share))
    return path
