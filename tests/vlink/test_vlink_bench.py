"""`memferry bench vlink`, and the example, as an architect would use them."""

import collections
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from memferry.cli.bench import vlink
from memferry.cli.bench.program import run_program
from memferry.cli.bench.race import Row

ROOT = Path(__file__).parent.parent.parent


def bench(*arguments):
    command = [sys.executable, "-m", "memferry", "bench", *map(str, arguments), "--scale", "0.01", "--json"]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_every_workload_gives_its_answer_as_threads_and_as_a_graph():
    # The program compares the answers.
    common = {"replicas": 2, "per_mille": 1}
    parts = [
        {"case": f"{name} {run}", "workload": name, "run": run, "who": who, **common}
        for name in vlink.WORKLOADS
        for run, who in (("threads", "spamer-paced"), ("graph", "channel"))
    ]
    assert len([row for row in run_program("vlink", parts) if row.unit == "µs" and row.value]) == len(parts)


def test_a_sweep_changes_the_machine_of_a_file(folder):
    (folder / "slow.conf").write_text("megahertz = 1000\n")
    choice = ["--only", "^ping-pong", "--queue", "virtual-link", "--set", "router.latency=10,110"]
    rows = json.loads(bench("vlink", "--machine", folder / "slow.conf", *choice).stdout)
    times = {row["case"]: row["value"] for row in rows if row["unit"] == "µs"}
    # 100 round trips, each of four crossings that are 100 ns longer.
    longer = times["ping-pong, router.latency=110"] - times["ping-pong, router.latency=10"]
    assert longer == pytest.approx(40, rel=0.05) and {row["origin"] for row in rows} == {"model"}


def test_a_trace_has_each_message(folder):
    assert bench("vlink", "--only", "^ping-pong$", "--trace", folder / "t.json").returncode == 0
    events = json.loads((folder / "t.json").read_text())["traceEvents"]
    spans = collections.Counter((one["cat"], one["name"].split()[0]) for one in events if one["ph"] == "X")
    assert spans["ping 0, input 0", "message"] == spans["pong 1, input 0", "message"] == 100
    assert spans["router, link 0", "injection"] == 100


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["vlink", "--set", "cores=65"], "cores cannot be 65"),
        (["vlink", "--set", "cores"], "NAME=VALUE"),
        (["vlink", "--queue", "ring"], "no queue 'ring'"),
        (["vlink", "--trace", "t.json"], "a trace shows one run"),
        (["flow", "--set", "cores=4"], "`bench vlink` alone"),
    ],
)
def test_bad_options_get_one_line(arguments, cause):
    result = bench(*arguments)
    assert result.returncode and not result.stdout
    assert cause in result.stderr and result.stderr.count("\n") == 1


def test_the_summary_is_a_geometric_mean_of_all_eight():
    rows = [
        Row("vlink", name, who, time, "µs", 0)
        for name in vlink.THESIS
        for who, time in (("lock-free", 256 if name == "halo" else 1), ("virtual-link", 1))
    ]
    gains = {(row.who, row.unit): row.value for row in vlink.summary(rows)}
    assert gains["virtual-link", "x lock-free"] == pytest.approx(2)
    assert not vlink.summary(rows[2:])


@pytest.mark.skipif(not (ROOT / "build/release/examples/what_if").exists(), reason="needs the release build")
def test_the_example_gives_one_answer_on_every_queue():
    shown = subprocess.check_output(ROOT / "build/release/examples/what_if", text=True).splitlines()
    assert [line.split()[0] for line in shown[1:]] == list(vlink.QUEUES)
    assert all(" 134100 steps" in line for line in shown)


@pytest.mark.skipif(not Path(sys.prefix, "include/memferry/vlink").exists(), reason="needs `make setup`")
def test_the_manuals_program_builds_against_the_installed_files(folder):
    program = (ROOT / "docs/vlink.md").read_text().split("```cpp\n")[1].split("```")[0]
    (folder / "main.cpp").write_text(program)
    script = "c++ -std=c++20 main.cpp $(pkg-config --cflags --libs memferry-vlink) && ./a.out"
    environment = {**os.environ, "PKG_CONFIG_PATH": f"{sys.prefix}/lib/pkgconfig"}
    shown = subprocess.check_output(script, shell=True, cwd=folder, env=environment, text=True)
    assert shown.startswith("499500 in ")
