import csv
import io
import json
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import write_arrow

from memferry.cli import main
from memferry.cli.bench import NAMES

COMMAND = [sys.executable, "-m", "memferry"]


def memferry(*arguments, status=0):
    result = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, check=False)
    assert result.returncode == status, result.stderr
    if status:
        assert result.stdout == "" and result.stderr.count("\n") == 1
        return result.stderr
    # The gpu bench names the devices that it lacks.
    assert all(line.startswith("memferry: not measured") for line in result.stderr.splitlines())
    return result.stdout


@pytest.fixture
def table(folder):
    data = pa.table({"n": [1, 2, None], "text": ["[red]a,b", "é\x1b[2J", None]})
    return f"t={write_arrow(folder / 'a=b c.arrow', data)}"


@pytest.fixture
def buffered(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)


def test_query_prints_each_format(table):
    shown = memferry("query", "from t", "--table", table).splitlines()
    assert [line.split() for line in shown[2:]] == [["1", "[red]a,b"], ["2", r"é\x1b[2J"], ["NULL", "NULL"]]
    assert memferry("query", "from t limit 1", "-t", table, "--format", "csv") == 'n,text\n1,"[red]a,b"\n'
    twice = memferry("query", "select sum(n) as n from t", "-t", table, "-t", table, "--format", "json")
    assert json.loads(twice) == [{"n": 6}]


def test_csv_can_be_made_safe_for_a_spreadsheet(folder):
    escaped = {
        "=1+1": "'=1+1",
        "+a": "'+a",
        "-a": "'-a",
        ' "@a': "' \"@a",
        "\uff1da": "'\uff1da",
        "a;=b\t+c\n-d": "a;'=b\t'+c\n'-d",
        "a=b-c": "a=b-c",
    }
    path = write_arrow(folder / "t.arrow", pa.table({"=name": list(escaped)}))
    sql = f"select *, -1.5 as n, -2 as n, '=e'::enum('=e') as e, '@b'::blob as b, null as z from '{path}'"
    rows = list(csv.reader(io.StringIO(memferry("query", sql, "--format", "csv", "--escape-formulas"))))
    assert rows[0] == ["'=name", "n", "n_1", "e", "b", "z"]
    assert rows[1:] == [[text, "-1.5", "-2", "'=e", "'@b", ""] for text in escaped.values()]


def test_query_writes_output_and_a_trace(table, folder):
    assert (
        memferry("query", "from t", "-t", table, "-o", folder / "o.parquet", "--trace", folder / "t.json")
        == ""
    )
    assert pq.read_table(folder / "o.parquet")["n"].to_pylist() == [1, 2, None]
    assert "decode" in {
        event.get("cat") for event in json.loads((folder / "t.json").read_text())["traceEvents"]
    }


def test_explain_shows_columns_bytes_and_route(table):
    shown = memferry("query", "select max(n) from t", "-t", table, "--explain")
    assert "columns  n\n" in shown and "(25 bytes)" in shown and "  why  " in shown


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["query", "from 'absent.arrow'"], 1, "cannot open absent.arrow: No such file"),
        (["query", "select nn from (select 1 as n)"], 1, '"nn" not found'),
        (["query", "select 1", "-o", "a.xlsx"], 1, "end it in .parquet"),
        (["query", "select 1", "--table", "t"], 2, "NAME=PATH"),
        (["query", "select 1", "--escape-formulas"], 2, "needs --format csv"),
        (["query", "select 1", "--budget", "much"], 2, "not a size"),
        (["bench", "qeury"], 2, "there are query"),
        (["qeury"], 2, "No such command"),
    ],
)
def test_an_error_is_one_line(arguments, status, words):
    assert words in memferry(*arguments, status=status)


@pytest.mark.parametrize(
    "arguments",
    [
        ["--version"],
        ["query", "select 1"],
        ["query", "from range(100000)", "--format", "csv"],
        ["pack", __file__, "-"],
        ["unpack", Path(__file__).parent.parent / "codec/frames/v1-lz4.mfz", "-"],
    ],
)
def test_a_closed_pipe_ends_it_by_sigpipe_in_silence(arguments, folder, buffered):
    read_end, write_end = os.pipe()
    os.close(read_end)
    with open(write_end, "wb") as pipe:
        settings = {**os.environ, "TMPDIR": str(folder)}
        ended = subprocess.run(
            [*COMMAND, *arguments], stdout=pipe, stderr=subprocess.PIPE, env=settings, check=False
        )
    assert (ended.returncode, ended.stderr, os.listdir(folder)) == (-signal.SIGPIPE, b"", [])


def test_a_full_standard_output_is_one_line(buffered):
    with open("/dev/full", "wb") as full:
        ended = subprocess.run([*COMMAND, "--version"], stdout=full, stderr=subprocess.PIPE, check=False)
    assert (ended.returncode, ended.stderr) == (1, b"memferry: No space left on device\n")


def test_a_terminated_query_leaves_no_file(folder):
    long = "from range(10000000000) where range < 10000 or hash(range) = 1"
    with subprocess.Popen([*COMMAND, "query", long, "-o", folder / "out.csv"]) as process:
        while not os.listdir(folder) and process.poll() is None:
            time.sleep(0.01)
        process.terminate()
    assert (process.returncode, os.listdir(folder)) == (128 + signal.SIGTERM, [])


def test_a_terminal_gets_a_progress_bar(table):
    ours, theirs = pty.openpty()
    command, env = [*COMMAND, "query", "from t", "-t", table], {**os.environ, "TERM": "xterm"}
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=theirs, check=True, env=env)
    assert b"querying" in os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)


def test_probe_reports_and_stores_a_profile(folder, monkeypatch):
    monkeypatch.setenv("MEMFERRY_PROFILE", str(folder / "profile.json"))
    assert "not measured" in memferry("probe")
    measured = json.loads(memferry("probe", "--measure", "--json"))
    values, local = measured["profile"]["values"], measured["names"]["local"]
    assert values["cpu.threads"] >= values[f"copy.cpu.{local}.{local}.threads"] >= 1
    copies = [f"copy.cpu.{local}.{local}", f"copy.file.file.{local}", f"copy.file.{local}.file"]
    for link in [*copies, f"read.{local}.{local}", f"read.{local}.file"]:
        assert values[f"{link}.bandwidth"] > 1 > values[f"{link}.latency"] > 0
    assert measured["names"]["local"] in [place["name"] for place in measured["places"]]
    assert ["file"] in [route["engines"] for route in measured["routes"]]
    for device in measured["devices"]:
        assert device["model"] and device["place"] in [route["to"] for route in measured["routes"]]
    for engine, kind in (("cuda", "gpu:0"), ("opencl", "cl:0")):
        state = next(one for one in measured["engines"] if one["name"] == engine)
        assert bool(state["why_unavailable"]) != (kind in [device["place"] for device in measured["devices"]])
    (folder / "profile.json").write_text('{"version": 1, "values": {"cpu.non_temporal_from": 3145728}}')
    monkeypatch.setenv("MEMFERRY_IO_URING", "0")
    shown = memferry("probe")
    assert "stores from 3 MiB" in shown and "threads with pread and pwrite, since MEMFERRY_IO_URING" in shown
    (folder / "profile.json").write_text("{")
    assert "is damaged" in memferry("probe")


@pytest.mark.timeout(900)
def test_bench_and_demo_run_on_small_data(folder):
    small = ["--data", folder, "--scale", "0.01", "--rounds", "1"]
    names = [name for name in NAMES if name != "cluster"]  # Dask runs only in tests/cluster.
    rows = json.loads(memferry("bench", *names, "--json", "--plot", folder / "all.svg", *small))
    assert {tuple(row) for row in rows} == {("bench", "case", "who", "value", "unit", "spread", "origin")}
    cases = {(row["bench"], row["case"]) for row in rows}
    assert {bench for bench, _ in cases} == set(names)
    timed, with_cpu = (
        {(r["bench"], r["case"], r["who"]) for r in rows if r["unit"] == u} for u in ("s", "cpu s")
    )
    assert {row for row in timed if row[2] != "limit"} <= with_cpu
    read = {r["who"]: r["value"] for r in rows if (r["case"], r["unit"]) == ("Q6, cold", "MB read")}
    assert read["limit"] == pytest.approx(3.13, rel=0.05)  # 60,175 rows of 52 bytes.
    assert "<svg" in (folder / "all.svg").read_text()
    assert "All answers agree" in memferry("demo", *small)
    assert (folder / "demo.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("said", "shown"),
    [("", "out of memory"), ("std::bad_alloc", "out of memory"), ("dram:0 is full", "dram:0 is full")],
)
def test_a_lack_of_memory_is_told_in_words(monkeypatch, capsys, said, shown):
    def fail(**_):
        raise MemoryError(said)

    monkeypatch.setattr(main, "app", fail)
    assert main._run() == 1
    assert capsys.readouterr().err == f"memferry: {shown}\n"
