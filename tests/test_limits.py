"""Input past a limit of docs/limits.md is refused before anything is written, and input at one works."""

import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import memferry as mf


def nested(depth):
    dtype = np.dtype("u1")
    for _ in range(depth):
        dtype = np.dtype([("a", dtype, 1)])
    return dtype


def wide(fields):
    return np.dtype([(f"{index:0100}", "u1") for index in range(fields)])


def through_a_frame(array):
    return np.asarray(mf.codec.Frame(mf.codec.compress(array)))


def through_a_packed_file(array):
    mf.codec.save("a.mfz", array)
    return mf.codec.load("a.mfz")


def through_a_store(array):
    store = mf.PersistentStore(f"pmem:{os.getcwd()}")
    store.create("a", array.shape, array.dtype)
    return store.open("a")


def through_a_channel(array):
    name = f"limits-{os.getpid()}"
    with mf.Channel(name, "r") as receiver, mf.Channel(name, "w") as sender:
        sender.push(array)
        return receiver.pop()


def through_a_npy_file(array):
    with open("a.npy", "wb") as file:
        np.lib.format.write_array(file, array, (2, 0))
    return next(iter(mf.stream("a.npy")))


def lists_in_parquet(depth):
    column = pa.array([1])
    for _ in range(depth):
        column = pa.ListArray.from_arrays([0, 1], column)
    pq.write_table(pa.table({"a": column}), "t.parquet", store_schema=False)
    return "t.parquet"


def query_text(name, text):
    Path(name).write_text(text)
    return mf.sql(f"from '{name}'")


def run_graph(kernel):
    graph = mf.Graph()
    graph += range(3) >> kernel >> print
    graph.run()


@pytest.fixture(autouse=True)
def in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("MEMFERRY_PMEM_ON_DISK", "1")


@pytest.mark.parametrize("trip", [through_a_frame, through_a_packed_file, through_a_store, through_a_channel])
def test_a_dtype_that_is_taken_can_be_read_back(trip):
    for dtype, words in ((nested(65), "64 deep"), (wide(4500), "500000 bytes")):
        with pytest.raises(ValueError, match=words):
            trip(np.zeros(1, dtype))
    assert not os.listdir()
    assert trip(np.zeros(1, nested(64))).dtype == nested(64)


@pytest.mark.parametrize("trip", [through_a_packed_file, through_a_channel, through_a_npy_file])
def test_an_array_may_have_thousands_of_fields(trip):
    assert trip(np.zeros(1, wide(4300))).dtype == wide(4300)


def test_sql_may_nest_as_deep_as_duckdb_allows():
    mf.sql("select 1 as a", output="t.arrow")
    assert mf.sql(f"select a{'+1' * 599} as n from 't.arrow'").to_pylist() == [{"n": 600}]


def test_lists_may_nest_as_deep_as_pyarrow_allows():
    assert len(mf.sql(f"from '{lists_in_parquet(62)}'")) == len(mf.scan(lists_in_parquet(49)).read_all()) == 1


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: mf.empty((1,) * 65, place="packed"), ValueError, "at most 64 axes"),
        (lambda: mf.empty(2**50, "u1"), MemoryError, "which holds"),
        (lambda: mf.Cache("fast", 2**50), MemoryError, "does not fit"),
        (lambda: through_a_npy_file(np.zeros(1, wide(4700))), ValueError, "more than 524288 bytes"),
        (lambda: mf.sql("select " + "+".join("1" * 1001)), ValueError, "limit of 1000"),
        (lambda: query_text("t.json", '{"a":' * 200 + "1" + "}" * 200), ValueError, "depth of 128"),
        (lambda: query_text("t.csv", "a\n" + "x" * 2_000_001 + "\n"), ValueError, "2000000 bytes"),
        (lambda: mf.sql(f"from '{lists_in_parquet(63)}'"), ValueError, "Recursion level"),
        (lambda: mf.scan(lists_in_parquet(50)).read_all(), ValueError, "limit is 100"),
        (lambda: mf.Cache("fast", 2**63), ValueError, "not a size"),
        (lambda: mf.codec.compress(b"a", chunk_size=2**23 + 8), ValueError, "to 8 MiB"),
        (lambda: mf.codec.compress(b"a", shuffle=256), ValueError, "up to 255"),
        (lambda: mf.PersistentStore(f"pmem:{os.getcwd()}").create("a" * 201, 1), ValueError, "200 bytes"),
        (lambda: through_a_store(np.zeros(1, wide(30))), ValueError, "3000 bytes"),
        (lambda: mf.Channel("a" * 65, "r"), ValueError, "64 bytes"),
        (lambda: mf.Channel("a", "w", capacity="2GiB"), ValueError, "to 1 GiB"),
        (lambda: run_graph(mf.kernel(abs) * 1025), ValueError, "0 to 1024"),
        (lambda: run_graph(mf.kernel(abs).capacity(2**30 + 1)), ValueError, r"2\^30"),
        (lambda: mf.kernel(abs).input(1024), ValueError, "0 to 1023"),
    ],
)
def test_past_a_limit_the_error_names_it(call, error, words):
    with pytest.raises(error, match=words):
        call()
