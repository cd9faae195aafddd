"""842 beside LZ4, zstd and Blosc2, frames beside the bare libraries, and what each makes of a slow link."""

import functools
import importlib.util
import statistics
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from memferry.cli.bench import chart, codec_data, codec_stream
from memferry.cli.bench.program import run_program
from memferry.cli.bench.race import Case, Row, Settings

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CHUNK = 64 << 10
_IN_FRAMES = ("text", "decimals")
_ON_LINKS = {
    "memferry": "#d9480f",
    "memferry, lz4 and shuffle": "#f59f00",
    "memferry, auto": "#f783ac",
    "LZ4": "#4263eb",
    "zstd -1": "#2f9e44",
    "Blosc2": "#9c36b5",
}
_MEAN = "geometric mean without zeros"


def cases(settings: Settings) -> list[Case]:
    size = _CHUNK * min(max(1, round(128 * settings.scale)), 4096)
    seen: list[Row] = []

    def run(kind: str) -> list[Row]:
        items = codec_data.sample(kind, size)
        settings.data.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=settings.data) as file:
            items.tofile(file.name)
            rows = run_program(
                "codec",
                file=file.name,
                kind=kind,
                item_size=items.itemsize,
                blosc2=_blosc2_library(),
                frames=kind in _IN_FRAMES,
                # A sample takes milliseconds, so there can be more of them.
                rounds=3 * settings.rounds - 2,
            )
        seen.extend(rows)
        return rows

    return [
        *(functools.partial(run, kind) for kind in codec_data.KINDS),
        lambda: means(seen),
        *codec_stream.cases(settings),
    ]


def _blosc2_library() -> Path | None:
    package = importlib.util.find_spec("blosc2")
    return next(Path(str(package.origin)).parent.glob("lib*/libblosc2.so"), None) if package else None


def means(rows: list[Row]) -> list[Row]:
    """Return each contender's mean rates over the kinds of data. Zeros would swamp them."""
    rates: dict[tuple[str, str], list[float]] = {}
    for row in rows:
        kind, _, way = row.case.rpartition(", ")
        if row.unit == "MB/s" and kind in codec_data.KINDS and kind != "zeros":
            rates.setdefault((f"{_MEAN}, {way}", row.who), []).append(row.value)
    return [Row("codec", *key, statistics.geometric_mean(own), "MB/s", 0) for key, own in rates.items()]


def panels(rows: list[Row]) -> list[chart.Panel]:
    """Return the mean rates, the streams, and for each kind of data the effective bandwidth of a link.

    That is a model from the measured figures: a core packs, the link carries and a core unpacks, all at once,
    so the slowest of the three sets the pace.
    """
    figures = {(row.case, row.who, row.unit): row.value for row in rows}
    links = np.geomspace(10, 10_000, 61)

    def draw(kind: str, axes: "Axes") -> None:
        axes.loglog(links, links, ":", color="#868e96", label="not packed")
        for who, colour in _ON_LINKS.items():
            if share := figures.get((f"{kind}, encode", who, "% size")):
                slower_end = min(figures[f"{kind}, {way}", who, "MB/s"] for way in ("encode", "decode"))
                label = "memferry, 842" if who == "memferry" else who
                axes.loglog(links, np.minimum(links * 100 / share, slower_end), color=colour, label=label)
        axes.set(xlabel="link, MB/s", ylabel="effective MB/s")
        axes.set_title(f"codec: {kind}, modelled with a core at each end", loc="right", fontsize=10)
        axes.legend(fontsize=7, frameon=False, loc="lower right", ncols=2)
        axes.set_ylim(bottom=2)
        axes.spines[["top", "right"]].set_visible(False)

    others = [row for row in rows if row.case.startswith(_MEAN) or row.unit == "s"]
    return [*(functools.partial(draw, kind) for kind in codec_data.KINDS), *chart.bars(others)]
