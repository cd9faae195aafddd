"""Tables and progress bars."""

import re
import sys
from collections.abc import Collection, Iterable, Sequence

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text


def _plain(value: object) -> Text:
    """Return `value` as text that neither Rich nor the terminal takes for a command."""
    return Text(re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], str(value)))


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], right: Collection[int] = ()
) -> None:
    """Print a table whose columns numbered in `right` are aligned to the right. No value is cut short."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, header in enumerate(headers):
        table.add_column(_plain(header), justify="right" if index in right else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(_plain, row))
    Console(width=None if sys.stdout.isatty() else 1_000_000).print(table)


def progress(*more_columns: ProgressColumn, animated: bool = True) -> Progress:
    """Return a bar that shows on a terminal only. Without `animated`, no thread competes with a timing."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        *more_columns,
        TimeElapsedColumn(),
        console=Console(stderr=True),
        auto_refresh=animated,
        transient=True,
        redirect_stdout=False,
        disable=not sys.stderr.isatty(),
    )
