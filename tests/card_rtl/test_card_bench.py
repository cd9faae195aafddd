"""The card's generated files, and its bench."""

import runpy
import sys
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from memferry.cli.bench import Settings, card
from memferry.cli.bench.program import program_path


def test_the_generated_files_are_fresh(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["generate.py", "--check"])
    runpy.run_path(str(Path(__file__).parents[2] / "hw/card/generate.py"), run_name="__main__")


@pytest.mark.skipif(not program_path("card").exists(), reason="needs Verilator")
def test_the_bench_draws_each_experiment_and_says_where_its_figures_come_from(folder):
    rows = [row for case in card.cases(Settings(folder, 0.001, 1)) for row in case()]
    assert all((row.origin == "rtl") == row.case.startswith("rtl, ") for row in rows)
    timed = {row.who.split()[0]: row.origin for row in rows if row.unit == "cpu s"}
    assert timed == {"memferry": "model", "memferry,": "model", "memcpy": "hardware", "libpmem2": "hardware"}
    submitting = {row.unit: row.value for row in rows if row.case.endswith("submitting 1 MiB")}
    assert submitting == {"descriptors": 1, "allocations": 0}
    assert [row.value for row in rows if row.unit == "cycles"] == [1]
    axes_labels = set()
    for draw in card.panels(rows):
        draw(axes := Figure().add_subplot())
        axes_labels.add((axes.get_xlabel(), axes.get_ylabel(), len(axes.lines)))
    assert axes_labels >= {
        ("size", "GiB/s", 2),
        ("size", "ns", 2),
        ("threads", "GiB/s", 2),
        ("threads", "ns", 2),
    }
