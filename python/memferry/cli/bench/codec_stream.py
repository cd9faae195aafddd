"""A loop over a cold packed array, beside the same over the raw one. It is part of `bench codec`."""

import dataclasses
import functools
import tempfile
from pathlib import Path

import numpy as np

import memferry
from memferry.cli.bench import codec_data
from memferry.cli.bench.race import Answer, Case, Row, Settings, evict, race


def cases(settings: Settings) -> list[Case]:
    return [functools.partial(_race, settings, *pair) for pair in (("keys", "842"), ("decimals", "auto"))]


def _race(settings: Settings, kind: str, codec: str) -> list[Row]:
    piece = codec_data.sample(kind, (64 << 10) * min(max(1, round(4096 * settings.scale)), 256))
    items = np.broadcast_to(piece, (max(1, round(16 * settings.scale)), len(piece)))
    settings.data.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=settings.data) as folder:
        raw, packed = Path(folder, "a.npy"), Path(folder, "a.npy.mfz")
        np.lib.format.open_memmap(raw, "w+", items.dtype, (items.size,)).reshape(items.shape)[:] = items
        memferry.codec.save(packed, np.load(raw, mmap_mode="r"), codec)
        in_memory = memferry.codec.Frame(np.fromfile(packed, np.uint8))

        def total(source: object) -> Answer:
            return [sum(int(tile.sum()) for tile in memferry.stream(source))]

        def read_alone() -> None:
            sum(map(len, memferry.stream(np.memmap(packed, mode="r"))))

        case = f"sum of cold {kind}, packed by {codec}"
        contenders = {
            "memferry": lambda: total(packed),
            "raw .npy": lambda: total(raw),
            "memferry, the disk alone": read_alone,
            "memferry, with no disk": lambda: total(in_memory),
        }
        rows = race("codec", case, contenders, settings.rounds, lambda: evict([raw, packed]))
    seconds = {row.who: row for row in rows if row.unit == "s"}
    decoding = seconds["memferry, with no disk"]
    slower = max(decoding, seconds["memferry, the disk alone"], key=lambda row: row.value)
    # The packed array never waits longer for the disk, so it wins where the raw one outlasts decoding.
    even = dataclasses.replace(
        decoding,
        case=f"{case}: it wins on a disk slower than",
        who="memferry",
        value=items.nbytes / decoding.value / 1e6,
        unit="MB/s",
    )
    return [*rows, dataclasses.replace(slower, who="limit"), even]
