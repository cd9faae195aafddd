import gc
import os
import random
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from polars.testing import assert_frame_equal
from support import counting_reads, evict, resident_bytes, run_python, write_arrow
from tables import every_type, numbers

import memferry as mf
from memferry.query import pipeline
from memferry.query.open_file import Access
from memferry.query.table import FileTable

TYPES = every_type(30_000)
NUMBERS = numbers(500_000)

# Name a folder of files from apache/arrow-testing to check those too.
SAMPLES = sorted(Path(os.environ.get("ARROW_TEST_FILES", "/nonexistent")).glob("generated_*"))


@pytest.mark.parametrize("budget", [None, "256KiB"])
@pytest.mark.parametrize("rows", [None, 700, 300])
@pytest.mark.parametrize("compression", [None, "lz4", "zstd"])
@pytest.mark.parametrize("stream", [False, True])
def test_every_type_by_every_route(folder, stream, compression, rows, budget):
    path = write_arrow(folder / "t", TYPES, rows=rows, stream=stream, compression=compression)
    for _ in ("direct", "into the page cache", "resident"):
        assert pa.table(mf.scan(path, budget=budget)).equals(TYPES, check_metadata=True)
    path.read_bytes()
    assert pa.table(mf.scan(path, budget=budget)).equals(TYPES)
    evict([path])
    some = random.Random(rows).choices(TYPES.column_names, k=6)
    assert mf.scan(path, some, budget=budget).read_all().equals(TYPES.select(some))
    assert mf.scan(path, ["bool", "string"]).read_all().equals(TYPES.select(["bool", "string"]))
    assert mf.scan(path, []).read_all().shape == (30_000, 0)


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.name)
def test_reads_arrows_own_samples_as_pyarrow_does(path):
    theirs = (pa.ipc.open_stream if path.suffix == ".stream" else pa.ipc.open_file)(path).read_all()
    assert mf.scan(path).read_all().equals(theirs, check_metadata=True)


def test_parquet_reads_as_in_pyarrow(folder):
    table = TYPES.drop_columns(["sparse", "dense", "runs", "list view", "pairs"]).append_column(
        "struct.n", TYPES["id"]
    )
    pq.write_table(table, folder / "no extension", row_group_size=7000)
    theirs = pq.ParquetFile(folder / "no extension").read()
    evict([folder / "no extension"])
    assert mf.scan(folder / "no extension").read_all().equals(theirs)
    assert (
        mf.scan(folder / "no extension", ["struct.n", "map"])
        .read_all()
        .equals(theirs.select(["struct.n", "map"]))
    )


@pytest.mark.parametrize("how", [{"rows": 700}, {}, {"stream": True}])
def test_copies_do_not_change_with_the_file(folder, how):
    table = TYPES.append_column("many", TYPES["string"].dictionary_encode())
    path = write_arrow(folder / "t", table, **how)
    path.read_bytes()
    copies = [mf.scan(path).read_all(), pa.table(mf.scan(path, copy=True, budget="256KiB"))]
    frames = [mf.scan_polars(write_arrow(folder / "n", NUMBERS, **how)).collect() for _ in range(2)]
    (folder / "n").read_bytes()
    frames += [mf.scan_polars(folder / "n", budget=budget).collect() for budget in (None, "64MiB")]
    for file in folder.iterdir():
        file.write_bytes(bytes(file.stat().st_size))
    assert all(copy.equals(table) for copy in copies)
    assert all(frame.equals(pl.DataFrame(NUMBERS)) for frame in frames)


def test_statistics_skip_no_nan(folder):
    pq.write_table(pa.table({"x": [1.0, np.nan]}), folder / "t")
    for condition in (pc.field("x") != 1, pc.field("x").is_nan(), ~(pc.field("x") == 1)):
        assert mf.scan(folder / "t", filter=condition).read_all().num_rows == 1


def test_a_stream_may_change_its_dictionaries(folder):
    batches = [pa.record_batch([pa.array([word] * 90_000).dictionary_encode()], ["w"]) for word in "abc"]
    path = write_arrow(folder / "t", pa.Table.from_batches(batches), stream=True)
    assert [batch["w"][-1].as_py() for batch in mf.scan(path)] == ["a", "b", "c"]


@pytest.mark.parametrize(
    "how",
    [
        {"rows": 50_000},
        {},
        {"rows": 50_000, "stream": True},
        {"rows": 50_000, "compression": "lz4"},
        "parquet",
    ],
)
def test_reads_only_the_wanted_columns_and_leaves_the_page_cache_alone(folder, how):
    path = folder / "t"
    if how == "parquet":
        pq.write_table(NUMBERS, path, row_group_size=50_000, use_dictionary=False)
    else:
        write_arrow(path, NUMBERS, **how)
    mf.scan(path).read_all()  # Loads the libraries' own code.
    evict([path])
    with counting_reads() as read:
        assert mf.scan(path, ["g", "c"], budget="16MiB").read_all().equals(NUMBERS.select(["g", "c"]))
    assert 8_000_000 <= read.bytes < 1.05 * 8_000_000
    assert resident_bytes(path) < 300_000


def test_a_repeat_warms_the_page_cache_with_just_its_columns(folder):
    path = write_arrow(folder / "t", NUMBERS, rows=50_000)
    mf.scan(path, ["h"]).read_all()
    reads = []
    for _ in range(3):
        with counting_reads() as read:
            mf.scan(path, ["b"]).read_all()
        reads.append(round(read.bytes / 4e6))
    assert reads == [1, 1, 0]
    assert resident_bytes(path) < 4_400_000


def test_a_filter_skips_row_groups_and_may_use_other_columns(folder):
    pq.write_table(NUMBERS, folder / "t", row_group_size=50_000, use_dictionary=False)
    condition = (pc.field("a") >= 120_000) & (pc.field("a") < 130_000)
    scan = mf.scan(folder / "t", ["b"], filter=condition)
    scan.read_all()
    evict([folder / "t"])
    with counting_reads() as read:
        assert scan.read_all().equals(NUMBERS.filter(condition).select(["b"]))
    assert read.bytes < 1_000_000


@pytest.fixture
def hive(folder):
    for year, city, value in [
        (2023, "S%C3%A3o%20Paulo", 1),
        (2024, "__HIVE_DEFAULT_PARTITION__", 2),
        (2024, "Oslo", 3),
    ]:
        write_arrow(folder / f"year={year}" / f"city={city}" / "part", pa.table({"v": [value, value]}))
    (folder / "_SUCCESS").touch()
    return folder


def test_folder_names_become_columns_and_skip_files(hive):
    assert mf.scan(hive).read_all().take([0, 2, 4]).to_pydict() == {
        "v": [1, 3, 2],
        "year": [2023, 2024, 2024],
        "city": ["São Paulo", "Oslo", None],
    }
    (hive / "year=2024" / "city=Oslo" / "part").write_text("never opened")
    assert mf.scan(hive, ["v"], filter=pc.field("year") < 2024).read_all()["v"].to_pylist() == [1, 1]
    assert mf.scan_polars(hive).filter(pl.col("year") < 2024).select("v").collect()["v"].to_list() == [1, 1]
    query = "select sum(v)::int as v, count(*) as n from t where city is null or year < 2024"
    assert mf.sql(query, {"t": hive}).to_pylist() == [{"v": 6, "n": 4}]


def test_many_small_files_keep_their_order_whatever_their_format(folder):
    for i in range(30):
        write_arrow(folder / f"{i:02}", TYPES.drop(["dense"]).slice(100 * i, 100), rows=60, stream=i % 7 == 5)
    for _ in range(3):
        assert mf.scan(folder, ["view", "id"]).read_all().equals(TYPES.slice(0, 3000).select(["view", "id"]))
    assert mf.sql("select count(*) as n from t", {"t": folder}).to_pylist() == [{"n": 3000}]
    os.truncate(folder / "20", 5000)
    with pytest.raises(ValueError, match="20 is truncated"):
        mf.scan(folder).read_all()


@pytest.mark.parametrize("first", [None, "zstd"])
def test_small_files_that_expand_are_not_decoded_all_at_once(folder, first):
    table = pa.table({"a": np.zeros(1 << 20)})
    for i in range(12):
        write_arrow(
            folder / f"{i:02}",
            table if i or first else table[:9],
            rows=1 << 17,
            cold=False,
            compression="zstd" if i else first,
        )
    idle = pa.total_allocated_bytes()
    assert max(pa.total_allocated_bytes() - idle for _ in mf.scan(folder, budget="8MiB")) < 20 << 20


def test_files_are_matched_by_column_name(folder):
    write_arrow(folder / "1.arrow", pa.table({"a": [1], "s": ["x"]}))
    write_arrow(folder / "2.arrow", pa.table({"s": pa.array(["y"], pa.string_view()), "z": [0], "a": [None]}))
    assert mf.scan(folder / "*.arrow").read_all().to_pydict() == {"a": [1, None], "s": ["x", "y"]}
    other = write_arrow(folder / "3.arrow", pa.table({"a": ["1"]}))
    with pytest.raises(ValueError, match="'a' is string in .*3.arrow, but int64 in .*1.arrow"):
        mf.scan([folder / "1.arrow", other], ["a"]).read_all()
    with pytest.raises(ValueError, match="3.arrow has no column 's'"):
        mf.scan(folder, ["s"]).read_all()


def test_text_is_read_by_duckdb(folder):
    (folder / "t.csv").write_bytes(b"\xef\xbb\xbfa;b\r\n1;x\r\n2;y\r\n")
    assert mf.scan(folder / "t.csv", ["b"], filter=pc.field("a") > 1).read_all().to_pydict() == {"b": ["y"]}
    assert mf.scan_polars(folder / "t.csv").select(pl.col("a").sum()).collect().item() == 3


def test_wrong_columns_and_filters_are_named(folder):
    path = write_arrow(folder / "t", pa.table({"price": [1]}))
    with pytest.raises(ValueError, match="no column is named 'prise'; did you mean 'price'"):
        mf.scan(path, ["prise"])
    with pytest.raises(ValueError, match="filter does not fit.*prise"):
        mf.scan(path, filter=pc.field("prise") > 1)


def test_each_consumer_gets_all_rows(folder):
    scan = mf.scan(write_arrow(folder / "t", NUMBERS, rows=50_000), ["a"])
    assert duckdb.connect().execute("select count(*) from scan x join scan y using (a)").fetchall() == [
        (500_000,)
    ]
    assert pl.DataFrame(scan).height == 500_000


@pytest.mark.parametrize("file_format", ["arrow", "parquet"])
@pytest.mark.parametrize(
    "query",
    [
        lambda t: t,
        lambda t: t.select(pl.len()),
        lambda t: t.filter(pl.col("a") > 400_000).select("c", "b"),
        lambda t: t.filter(pl.col("b") > 0.5).select(pl.len()),
        lambda t: t.head(60_000).filter(pl.col("b") > 0.5),
        lambda t: t.filter(pl.col("b") > 0.5).head(60_000),
        lambda t: t.filter(pl.col("a") < 0),
        lambda t: t.join(t, on="a").select("b", "c_right").sort("b"),
    ],
)
def test_polars_queries_equal_those_in_memory(folder, query, file_format):
    if file_format == "arrow":
        write_arrow(folder / "t", NUMBERS, rows=50_000)
    else:
        pq.write_table(NUMBERS, folder / "t", use_dictionary=False)
    assert_frame_equal(query(mf.scan_polars(folder / "t")).collect(), query(pl.LazyFrame(NUMBERS)).collect())


@pytest.mark.parametrize("how", [{}, {"compression": "lz4"}, {"stream": True}])
def test_no_descriptor_outlives_a_scan(folder, how):
    path = write_arrow(folder / "t", TYPES.select(["id", "dictionary"]), rows=700, **how)
    path.read_bytes()
    kept = next(iter(mf.scan(path)))
    mf.sql("select max(id) from t", {"t": path})
    gc.collect()
    assert kept["id"][1].as_py() == 1
    assert str(path) not in [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]


@pytest.mark.whole_process
@pytest.mark.parametrize("how", [{"rows": 100_000}, {}, {"rows": 100_000, "compression": "lz4"}])
def test_a_scan_stays_within_its_budget(folder, how):
    path = write_arrow(folder / "t", pa.table({"a": np.arange(40_000_000)}), **how)
    code = """
        def memory(field):
            return int(open("/proc/self/status").read().split(field)[1].split()[0]) << 10
        scan = mf.scan(sys.argv[1], budget="32MiB")
        idle = memory("VmRSS:")
        print(sum(batch.num_rows for batch in scan), memory("VmHWM:") - idle)
    """
    rows, growth = map(int, run_python(code, path).split())
    assert rows == 40_000_000 and growth < (32 + 32) << 20


def test_small_compressed_batches_share_a_unit_and_large_ones_that_follow_are_not_all_decoded(folder):
    small, large = (pa.record_batch({"a": np.zeros(rows, "i8")}) for rows in (100, 1 << 20))
    table = pa.Table.from_batches([small] * 70 + [large] * 30)
    path = write_arrow(folder / "t", table, compression="zstd")
    jobs = FileTable(path, Access(copy=True)).jobs([0], 4 << 20)
    list(pipeline.Pipeline(iter([next(jobs)]), pipeline.Allowance()).batches())
    assert next(jobs).unit.share == pytest.approx(0.32)

    idle, held, rows = pa.total_allocated_bytes(), 0, 0
    for batch in mf.scan(path, budget="32MiB", copy=True):
        held, rows = max(held, pa.total_allocated_bytes() - idle), rows + batch.num_rows
    assert rows == table.num_rows
    assert held < 8 * large.nbytes


def test_groups_that_shrink_far_more_than_the_first_batch_are_charged_in_full(folder):
    noise = pa.record_batch({"a": np.random.default_rng(0).integers(0, 1 << 62, 1 << 16)})
    zeros = pa.record_batch({"a": np.zeros(1 << 16, "i8")})
    path = write_arrow(folder / "t", pa.Table.from_batches([noise] + [zeros] * 80), compression="zstd")
    allowance = pipeline.Allowance(64 << 20)
    batches = pipeline.Pipeline(FileTable(path, Access(copy=True)).jobs([0], 8 << 20), allowance).batches()
    next(batches), next(batches)
    assert 8 << 20 <= allowance._held <= allowance.total
    assert sum(1 for _ in batches) == 79


def test_a_cold_compressed_file_is_read_directly_despite_long_headers_and_empty_batches(folder):
    full = pa.record_batch(
        list(np.random.default_rng(0).integers(0, 1 << 62, (1000, 4000))), [*map(str, range(1000))]
    )
    with pa.ipc.new_file(
        folder / "t", full.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")
    ) as writer:
        for batch in (full, full.slice(0, 0), full):
            writer.write_batch(batch)
    evict([folder / "t"])
    (plan,) = mf.explain('select sum("0") from t', {"t": folder / "t"})
    assert list(plan.routes) == ["direct"]


@pytest.mark.whole_process
@pytest.mark.parametrize(
    "ending",
    [
        "batches = iter(mf.scan(path)); next(batches)",
        "import duckdb; t = mf.scan(path); duckdb.sql('from t limit 1').fetchall()",
        "import threading, time; s = mf.scan(path); s.read_all()\n"
        "threading.Thread(target=lambda: (time.sleep(0.2), s.read_all())).start()",
        "mf.scan_polars(path).head(1).collect()",
        "mf.sql('from t limit 1', {'t': path})",
    ],
)
@pytest.mark.parametrize("compression", [None, "lz4"])
def test_a_process_may_exit_in_the_middle_of_a_scan(folder, ending, compression):
    path = write_arrow(folder / "t", NUMBERS, rows=5000, compression=compression)
    assert run_python(f"path = sys.argv[1]\n{ending}\nprint('leaving')", path) == "leaving"
