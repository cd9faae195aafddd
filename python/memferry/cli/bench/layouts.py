"""One query on the same rows, laid out as different writers do."""

import functools

from memferry.cli.bench import data
from memferry.cli.bench.queries import FILTER_AND_SUM
from memferry.cli.bench.query import beside_duckdb, make_cold
from memferry.cli.bench.race import Case, Settings, race, warm

# The rows in a batch (None for all), the compression, and the rows in a file.
_LAYOUTS = {
    "LZ4": (65536, "lz4", None),
    "one batch": (None, None, None),
    "96 KiB batches": (2048, None, None),
    "750 KiB files": (None, None, 16000),
}


def cases(settings: Settings) -> list[Case]:
    found: list[Case] = []
    for name, layout in _LAYOUTS.items():
        files = data.six_columns(settings, name, *layout)
        contenders = beside_duckdb(FILTER_AND_SUM.sql, {"t": files[0].parent if len(files) > 1 else files[0]})
        for state, before in (("cold", make_cold), ("warm", warm)):
            scene = functools.partial(before, files)
            found.append(
                functools.partial(race, "layouts", f"{name}, {state}", contenders, settings.rounds, scene)
            )
    return found
