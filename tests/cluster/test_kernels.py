"""OpenCL C and loopy on the workers, the four workloads, and the manual. Each kernel is slow to build."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from support import place_or_skip

import memferry as mf
from memferry.cluster import Job, inout, kernels, out, rows
from memferry.cluster.workloads import search

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs/cluster.md").read_text()
SOURCE = """
kernel void unused() {}
kernel void slope(global const float *x, long part_before, global float *y, global int *places,
                  int part_start, global float *most, uchar factor) {
  const long i = get_global_id(0), at = i + part_before;
  y[i] += at ? SIGN factor * (x[at] - x[at - 1]) : 0;
  places[i] = part_start + i;
  if (i == 0) *most = max(*most, x[at]);
}
"""
X = -(np.arange(1, 9, dtype="f4") ** 2)
SLOPE = (X - 2 * np.diff(X, prepend=X[0])).tolist()


@pytest.fixture(autouse=True)
def needs_opencl():
    place_or_skip("cl")


def slope(x=X, **changes):
    named = {"most": out((), reduce=np.maximum), "factor": 2, "entry": "slope", "parts": 1, **changes}
    return Job(SOURCE, rows(x, halo=1), inout(X), out(dtype="i4"), build_options="-D SIGN=-", **named)


def test_a_kernel_gets_halos_places_and_constants_and_is_built_once(cluster):
    def builds():
        return cluster.client.run(lambda: kernels._built.cache_info().misses)

    before = builds()
    y, places, most = cluster.run(slope(parts=4))
    assert y.tolist() == SLOPE
    assert (places.tolist(), most) == (list(range(8)), -1)
    cluster.run(slope(parts=4, factor=3))
    assert {count - before[worker] for worker, count in builds().items()} == {1}


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_a_kernel_changes_no_stage_or_file_that_it_is_given(mixed, folder, device):
    np.save(folder / "x.npy", X)
    kept = mixed.run(Job(np.copy, X, parts=2), keep=True)
    for source in (inout(kept), inout(folder / "x.npy", shared=True)):
        arguments = rows(X, halo=1), source, out(dtype="i4"), out((), reduce=np.maximum), 2
        job = Job(SOURCE, *arguments, entry="slope", build_options="-D SIGN=-", device=device, parts=2)
        y, places, most = mixed.run(job)
        assert (y.tolist(), places.tolist(), most) == (SLOPE, list(range(8)), -1)
    assert kept.to_numpy().tolist() == np.load(folder / "x.npy").tolist() == X.tolist()


def test_parts_are_cut_into_whole_work_groups(cluster):
    assert cluster.run(slope(local_size=2, parts=3))[0].tolist() == SLOPE


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (slope(X.astype("f8")), r"`float\* x` cannot take an array of float64"),
        (slope(X.astype("i4")), "cannot take an array of int32"),
        (slope(X.astype(">f4")), "cannot take an array of >f4"),
        (slope(factor=256), "`uchar factor` cannot take 256"),
        (slope(factor=1.5), "cannot take 1.5"),
        (slope(most="most.npy"), "needs an array"),
        (slope(devise="gpu"), "'devise' is one too many"),
        (slope(y=out()), "y is given twice"),
        (slope(local_size=3), "no multiple of local_size"),
        (slope(size=lambda part: (1, 1, 1, 1)), "one to three"),
        (Job("kernel void k(global int *y) {\n  y[0] = oops;\n}", out(1, "i4")), r"2:10.*identifier 'oops'"),
    ],
)
def test_bad_kernels_and_arguments(cluster, job, message):
    with pytest.raises(ValueError, match=message):
        cluster.run(job)


def test_a_job_for_a_missing_device_says_what_there_is(cluster):
    if any(device.kind == "gpu" for device in cluster.devices()):
        pytest.skip("this machine has a GPU")
    with pytest.raises(ValueError, match=r"needs an OpenCL GPU, but the cluster has only .*\(CPU\)"):
        cluster.run(slope(device="gpu"))
    assert cluster.run(slope(device="prefer-gpu"))[2] == -1


def test_a_part_too_large_for_the_device_is_not_sent(cluster):
    with pytest.raises(MemoryError, match="part 0 needs 4 TiB.*give more parts"):
        cluster.run(Job(SOURCE, out(1 << 40, "f4", reduce=np.add), parts=2))


@pytest.mark.filterwarnings("ignore:::loopy", "ignore::loopy.diagnostic.LoopyWarning")
def test_the_manuals_loopy_kernel(cluster):
    (block,) = re.findall(r"```py\n(import loopy.*?)```", MANUAL, re.DOTALL)
    points = np.random.default_rng(0).random((100, 3), "f4")
    names = {"cluster": cluster, "points": points, "out": out, "Job": lambda *a, **k: Job(*a, **k, parts=1)}
    exec(block, names)
    np.testing.assert_allclose(names["lengths"], np.linalg.norm(points, axis=1), rtol=1e-6)


def test_the_manual_runs_from_top_to_bottom(cluster, folder, monkeypatch):
    connect = mf.cluster.connect
    monkeypatch.setattr(mf.cluster, "connect", lambda: connect(cluster.client))
    monkeypatch.chdir(folder)
    exec("\n".join(re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)), {"__name__": "__main__"})
    assert cluster.client.status == "running"


def test_the_four_workloads(cluster, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example", "0.512", cluster.address])
    runpy.run_path(ROOT / "examples/cluster_workloads.py")
    assert re.findall(r"(\w+): correct", capsys.readouterr().out) == [
        "matmul",
        "query",
        "search",
        "downscale",
    ]


@pytest.mark.parametrize(("text", "matches"), [(b"aaaaaaa", 5), (b"aa", 0), (b"", 0)])
def test_the_search_counts_matches_that_cross_parts(cluster, text, matches):
    job = search.job(np.frombuffer(text, "u1"), np.frombuffer(b"aaa", "u1"), parts=4)
    assert cluster.run(job).sum() == matches
