"""The cluster bench, and the network that it lays."""

import json
import subprocess
import sys

import psutil
import pytest
from clusters import eventually

from memferry.cli.bench.cluster import model
from memferry.cli.bench.network import Network
from memferry.cli.bench.race import Row

BENCH = [sys.executable, "-m", "memferry", "bench", "cluster", "--json"]


@pytest.fixture
def shaped():
    with Network() as laid:
        if laid.why_unshaped:
            pytest.skip(laid.why_unshaped)
        yield laid


def test_the_bench_runs_each_sort_of_case(shaped, folder):
    only = "^(decimals to a worker|decimals from a worker), 100 M|^search on 1 worker, (un|100 M)|^client"
    options = ["--only", only, "--data", folder, "--scale", "0.1", "--rounds", "1"]
    done = subprocess.run([*BENCH, *options], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    rows = {(row["case"], row["who"], row["unit"]): row for row in json.loads(done.stdout)}
    assert len({case for case, _, _ in rows}) == 7
    case = "decimals to a worker, 100 Mbit/s"
    assert {who for name, who, _ in rows if name == case} >= {"memferry", "Dask", "Dask, lz4", "limit"}
    assert rows[case, "Dask", "MB/s"]["value"] < 14  # The link holds it back.
    assert rows["search on 1 worker, 100 Mbit/s", "memferry", "s by the model"]["origin"] == "model"


def test_the_model_scales_the_work_to_the_size_of_the_job():
    measured = [
        Row("cluster", f"query on 1 worker, {link}", "uncompressed", value, unit, 0)
        for link, seconds, size in (("unshaped", 40, 10), ("slow", 0, 1))
        for value, unit in ((seconds, "s"), (size, "MB on the link"))
    ]
    (predicted,) = model.rows(measured, {"unshaped": None, "slow": 1e6 * 1514 / 1448})
    assert predicted.value == pytest.approx(model.seconds(link=8, work=4, parts=4))


def test_hosts_have_no_way_out_and_this_one_gains_no_link(shaped):
    before = psutil.net_if_stats().keys()
    host = shaped.add_host()
    with host.start("cat", "/proc/net/route", stdout=subprocess.PIPE, text=True) as reading:
        routes = [line.split()[:3] for line in reading.stdout.readlines()[1:]]
    assert routes == [["eth0", "0000000A", "00000000"]]
    assert psutil.net_if_stats().keys() == before


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_killed_network_leaves_no_process(shaped):
    code = """
from memferry.cli.bench.network import Network
network = Network()
network.add_host().start("sh", "-c", "echo; exec sleep 999")
input()
"""
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as owner:
        owner.stdout.readline()
        children = psutil.Process(owner.pid).children()
        assert len(children) == 3
        owner.kill()
        assert owner.stdout.read() == b""  # It ends when the sleep does, which shares it.
    eventually(lambda: all(map(has_ended, children)))


def test_without_namespaces_hosts_are_loopback(folder, monkeypatch):
    (folder / "unshare").write_text("#!/bin/sh\necho 'Operation not permitted' >&2; exit 1")
    (folder / "unshare").chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=":")
    with Network() as laid:
        assert "Operation not permitted" in laid.why_unshaped
        assert laid.add_host().address == "127.0.0.1"
        with pytest.raises(OSError, match="not permitted"):
            laid.shape(1e8)
