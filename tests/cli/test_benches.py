"""The parts of `bench` and `probe --measure` that a run on this machine would not reach."""

import dataclasses
import itertools
import mmap
import random
from types import SimpleNamespace

import pytest
from matplotlib.figure import Figure

import memferry as mf
from memferry import _core
from memferry.cli import measure
from memferry.cli.bench import Settings, codec, kernels, places, report, stencil, tiers
from memferry.cli.bench.program import run_program
from memferry.cli.bench.race import Row


def rows_of(case, unit, values):
    return [Row("b", case, who, value, unit, 0) for who, value in values.items()]


def lines_of(panels):
    """Return the points of each line of each panel."""
    drawn = {}
    for draw in panels:
        draw(axes := Figure().add_subplot())
        lines = {line.get_label(): dict(line.get_xydata().tolist()) for line in axes.lines}
        drawn[axes.get_title("right"), axes.get_xlabel()] = lines
    return drawn


@pytest.mark.parametrize(
    ("unit", "values", "standing"),
    [
        ("ns", {"memferry": 20, "one": 50, "other": 90, "limit": 10}, "2.50x, 50% of limit"),
        ("GB/s", {"memferry": 20, "one": 5, "other": 10, "limit": 25}, "2.00x, 80% of limit"),
        ("% hits", {"memferry": 60, "one": 40, "other": 0}, "1.50x"),
        ("s", {"memferry": 2, "memferry, tuned": 1, "one": 3}, "1.50x"),
        ("s", {"memferry": 2}, ""),
        ("GB/s", {"Add": 2}, ""),
    ],
)
def test_a_standing_follows_its_unit(unit, values, standing, capsys):
    assert report.standing(rows_of("c", unit, values)) == standing
    report.print_rows(rows_of("c", unit, values))
    shown = capsys.readouterr().out
    assert all(who in shown for who in values) and f" {unit} " in shown


def test_the_stencils_panels_are_times_by_workers_and_speedups_by_iterations():
    who = ["memferry", "memferry, 1 worker and 1 copying", "in place, 1 worker", "in place, 2 workers"]
    rows = rows_of("x, 1 iteration", "s", dict(zip(who, [2, 4, 12, 8], strict=True)))
    rows += rows_of("x, 20 iterations", "s", dict(zip(who, [5, 10, 40, 15], strict=True)))
    assert lines_of(stencil.panels(rows)) == {
        ("b: x, in place", "workers"): {"1 iteration": {1: 12, 2: 8}, "20 iterations": {1: 40, 2: 15}},
        ("b: x", "iterations per tile"): {
            "memferry": {1: 4, 20: 3},
            who[1]: {1: 2, 20: 1.5},
            f"{who[1]}; over 1 worker in place": {1: 3, 20: 4},
        },
    }


def test_a_packed_link_runs_at_the_pace_of_its_slowest_stage():
    rows = rows_of("text, encode", "MB/s", {"memferry": 900, "LZ4": 300})
    rows += rows_of("text, encode", "% size", {"memferry": 50, "LZ4": 25})
    rows += rows_of("text, decode", "MB/s", {"memferry": 800, "LZ4": 2000})
    lines = lines_of(codec.panels(rows))["codec: text, modelled with a core at each end", "link, MB/s"]
    ends = {who: (points[10], points[10_000]) for who, points in lines.items()}
    assert ends == {"not packed": (10, 10_000), "memferry, 842": (20, 800), "LZ4": (40, 300)}


def test_the_codecs_mean_leaves_out_zeros_and_frames():
    rates = {"zeros": 1e6, "text": 100, "keys": 400, "text in an lz4 frame": 1}
    rows = [Row("codec", f"{kind}, decode", "memferry", rate, "MB/s", 0) for kind, rate in rates.items()]
    assert [row.value for row in codec.means(rows)] == pytest.approx([200])


def test_tiers_draws_every_kind_of_case(folder):
    rows = [row for case in tiers.cases(Settings(folder, 0.001, 1)) for row in case()]
    drawn = lines_of(tiers.panels(rows))
    assert {x for _, x in drawn} >= {"threads", "list size", "piece", "submitters", "its threads"}
    local = _core.find_place("local")
    assert {f"Add, {local}", "Add, file"} <= set(drawn["tiers: STREAM", "threads"])
    reads = drawn[f"tiers: file to {_core.find_place('fast')}, file engine", "piece"]
    assert {"memferry", "memferry, batch of 32", "pread"} <= set(reads)
    assert set(reads["memferry"]) == {4 << 10, 64 << 10, 1 << 20}


@pytest.mark.parametrize("slow", ["local", "file"])
def test_every_stencil_contender_agrees_with_a_plain_loop(folder, slow):
    # The program compares them. Here tiles may be shorter than their halos, or than their workers are many.
    draw = random.Random(0)
    runs = [
        stencil._Run(
            f"case {number}",
            tile=8 * draw.choice([1, 2, 7, 100, 257, 600]),
            iterations=draw.randint(1, 20),
            method=method,
            workers=draw.randint(1, 5),
            copy_threads=draw.randint(0, 2),
        )
        for number, method in enumerate(["in place", "scratchpad"] * 12)
    ]
    where = {"slow": f"file:{folder}" if slow == "file" else slow, "fast": "local"}
    parts = map(dataclasses.asdict, runs)
    rows = run_program("stencil", parts, **where, size="4KiB", budget="4MiB", rounds=1, loader=True)
    assert [row.case for row in rows if row.unit == "s"] == [run.case for run in runs]


def test_a_programs_error_is_passed_on():
    with pytest.raises(OSError, match="the copy bench failed: give one argument size="):
        run_program("copy", rounds=1)


@pytest.fixture
def xeon_max(monkeypatch):
    """Two sockets of four quadrants, each with DDR and HBM."""
    nodes = [
        SimpleNamespace(
            name=f"{kind}:{node}",
            kind=kind,
            node=node,
            cpus=list(range(node % 8 * 12, node % 8 * 12 + 12)),
            capacity=(64 if kind == "dram" else 16) * 2**30 - node * 2**20,
            bandwidth=None,
            latency_ns=None,
        )
        for node, kind in enumerate(["dram"] * 8 + ["hbm"] * 8)
    ]

    def distance(one, other):
        apart = 0 if one.cpus == other.cpus else 2 if one.node % 8 // 4 == other.node % 8 // 4 else 11
        return 10 + apart + (0 if one.kind == other.kind else 3)

    monkeypatch.setattr(mf, "machine", lambda: SimpleNamespace(places=nodes, distance=distance))
    monkeypatch.setattr(_core, "why_no_placement", lambda: None)
    monkeypatch.setattr(places, "meanings", lambda _: nodes[7:])
    return nodes


def test_a_tiered_machine_is_benched_between_its_nodes(xeon_max, folder):
    def names():
        return [place.name for place in places.slowest_and_fastest(Settings(folder, 1, 1))]

    assert names() == ["dram:4", "hbm:8"]
    xeon_max[1].name, xeon_max[1].kind = "cxl:1", "cxl"
    assert names() == ["cxl:1", "hbm:8"]


def test_like_pairs_of_nodes_are_timed_once(xeon_max):
    groups = measure._by_likeness(itertools.product(xeon_max, xeon_max))
    # Two kinds at each end, in one quadrant, one socket or two.
    assert len(groups) == 2 * 2 * 3 and sum(map(len, groups)) == 16 * 16


def test_the_profile_takes_the_cheapest_way_that_is_nearly_the_best(monkeypatch):
    speeds = {"1 threads": 5, "2 threads": 9.6, "4 threads": 10, "page": mmap.PAGESIZE / 2000}
    speeds |= {"round robin": 30, "push-pull": 58, "all devices": 60}
    monkeypatch.setattr(_core, "engines_serving", lambda *_: ["cpu", "dsa"])
    monkeypatch.setattr(places, "threads_near", lambda _: 4)
    monkeypatch.setattr(
        kernels,
        "copy",
        lambda *given: [Row("", one.case, "", speeds[one.case], "GB/s", 0) for one in given[-1]],
    )
    local = _core.find_place("local")
    values = {name.replace("{}.{}.", ""): value for name, value in measure._time_copies(local, local).items()}
    assert values == pytest.approx(
        {"copy.cpu.bandwidth": 9.6e9, "copy.cpu.latency": 2e-6, "copy.cpu.threads": 2}
        | {"copy.dsa.bandwidth": 58e9, "copy.dsa.latency": 2e-6, "copy.dsa.threads": 0, "copy.dsa.split": 2}
    )


def test_the_profile_has_no_files_where_none_can_be_made(folder, monkeypatch, capsys):
    monkeypatch.setattr(kernels, "working_set", lambda *_: 4 << 20)
    monkeypatch.setenv("TMPDIR", str(folder / "absent"))
    names = set(measure.measure_profile())
    assert "cpu.threads" in names and not any("file" in name for name in names)
    assert "files are not measured" in capsys.readouterr().err
