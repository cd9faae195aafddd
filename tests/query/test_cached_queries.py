"""Queries with cache=."""

import gc
import os
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import counting_reads, evict, resident_bytes, run_python, write_arrow
from tables import every_type, numbers, settle, write_parts

import memferry as mf
from memferry.query import notes

NUMBERS = numbers(300_000, "abcde")
TABLE = NUMBERS.append_column("s", NUMBERS["a"].cast(pa.string()))

LAYOUTS = {
    "batches": {"rows": 50_000},
    "one batch": {},
    "small batches": {"rows": 1000},
    "lz4": {"rows": 10_000, "compression": "lz4"},
    "stream": {"rows": 50_000, "stream": True},
    "stream of one batch": {"stream": True},
    "stream of small batches": {"rows": 1000, "stream": True},
    "zstd stream": {"rows": 50_000, "stream": True, "compression": "zstd"},
    "small files": {"files": 20},
    "small lz4 files": {"files": 20, "compression": "lz4"},
    "parquet": None,
}


def write(folder, table, layout):
    """Write cold files, and return them."""
    if layout == "parquet":
        pq.write_table(table, folder / "t", row_group_size=50_000, use_dictionary=False)
        evict([folder / "t"])
        return settle([folder / "t"])
    return write_parts(folder, table, **LAYOUTS[layout])


def by_sql(files, columns, **options):
    return mf.sql(f"select {', '.join(columns)} from t", {"t": files}, **options).cast(
        TABLE.select(columns).schema
    )


def by_scan(files, columns, **options):
    return pa.table(mf.scan(files, columns, **options))


def by_polars(files, columns, **options):
    return (
        mf.scan_polars(files, **options)
        .select(columns)
        .collect()
        .to_arrow()
        .cast(TABLE.select(columns).schema)
    )


@pytest.fixture(scope="module", autouse=True)
def _libraries_loaded(disk):
    """Their code would count as reads."""
    (disk / "loading").mkdir()
    for layout in ("lz4", "zstd stream", "parquet"):
        files = write(disk / "loading", TABLE.slice(0, 99), layout)
        for read in (by_sql, by_scan, by_polars):
            read(files, ["a", "s"], cache=mf.Cache("local", "16MiB"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_later_queries_read_their_columns_from_no_disk(folder, layout):
    files, cache = write(folder, TABLE, layout), mf.Cache("local", "128MiB")
    assert by_scan(files, ["a", "b", "s"], cache=cache, budget="4MiB").equals(TABLE.select(["a", "b", "s"]))
    assert by_sql(files, ["c"], cache=cache).equals(TABLE.select(["c"]))
    copied = cache.stats.bytes_copied
    for read, columns in [(by_sql, "abs"), (by_scan, "b"), (by_polars, "cb"), (by_sql, "sc")]:
        read(files, list(columns))  # Loads the libraries' code.
        notes.forget_all()
        evict(files)
        with counting_reads() as counter:
            assert read(files, list(columns), cache=cache).equals(TABLE.select(list(columns)))
        # What is left is the libraries' own code, which the system reads as it is first run.
        assert counter.bytes < 800_000
        assert (cache.stats.bytes_copied, sum(map(resident_bytes, files))) == (copied, 0)


def test_compressed_neighbours_with_no_padding_between_them_are_kept_apart(folder):
    table = pa.table(list(np.random.default_rng(0).integers(0, 99, (2, 200_000))), ["a", "b"])
    files, cache = write_parts(folder, table, rows=4000, compression="lz4"), mf.Cache("local", "16MiB")
    by_scan(files, ["a"], cache=cache)
    by_scan(files, ["b"], cache=cache)
    misses = cache.stats.misses
    assert by_scan(files, None, cache=cache).equals(table)
    assert cache.stats.misses == misses


@pytest.mark.parametrize("layout", ["batches", "one batch", "lz4", "stream", "parquet"])
def test_only_the_needed_columns_are_read_and_kept(folder, layout):
    files, cache = write(folder, TABLE, layout), mf.Cache("local", "128MiB")
    with counting_reads() as counter:
        by_sql(files, ["b", "d"], cache=cache)
    assert 4_800_000 <= cache.stats.bytes_copied <= counter.bytes < 5_400_000


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "parquet"])
def test_every_type_by_any_mix_budget_and_room(folder, layout):
    table, rng = every_type(8000), random.Random(layout)
    files = write(folder, table, layout)
    for capacity in ("64MiB", "128KiB"):
        cache = mf.Cache("local", capacity, copy=rng.random() < 0.5)
        for turn in range(6):
            some = rng.sample(table.column_names, 5) if turn else table.column_names
            options = {"budget": rng.choice([None, "256KiB"]), "copy": rng.random() < 0.5}
            assert by_scan(files, some, cache=cache, **options).equals(table.select(some))
            rng.choice([lambda: evict(files), files[0].read_bytes, cache.clear, notes.forget_all])()


@pytest.mark.parametrize("stream", [False, True])
def test_dictionaries_and_nested_columns_are_kept_too(folder, stream):
    words = TABLE["s"].combine_chunks()
    lists = pa.ListArray.from_arrays(np.arange(len(words) + 1, dtype="i4"), words)
    long = pa.array(["more than twelve bytes"] * len(words), pa.string_view())
    table = pa.table({"dictionary": words.dictionary_encode(), "lists": lists, "long": long})
    files, cache = settle([write_arrow(folder / "t", table, stream=stream)]), mf.Cache("local", "128MiB")
    for _ in range(2):
        evict(files)
        with counting_reads() as counter:
            assert by_scan(files, None, cache=cache).equals(table)
    assert counter.bytes == 0


@pytest.mark.parametrize(
    "layout", ["batches", "small batches", "lz4", "zstd stream", "small files", "parquet"]
)
def test_a_table_larger_than_the_cache_keeps_part_of_itself(folder, layout):
    table = numbers(2_000_000, "ab")
    files = write_parts(folder, table, 40) if layout == "small files" else write(folder, table, layout)
    cache, reads = mf.Cache("local", "12MiB"), []
    for _ in range(3):
        evict(files)
        with counting_reads() as counter:
            answer = mf.sql("select sum(a)::bigint, max(b) from t", {"t": files}, cache=cache)
        assert [column[0].as_py() for column in answer] == [1_999_999_000_000, np.max(table["b"])]
        reads.append(counter.bytes)
        assert cache.stats.bytes_held <= 12 << 20
    assert max(reads[1:]) < reads[0] - 6e6
    assert sum(map(resident_bytes, files)) < 1e6


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_rewritten_file_gives_new_answers(folder, layout):
    cache = mf.Cache("local", "64MiB")
    for columns in (["b", "c"], ["c", "b"]):
        table = TABLE.select(columns).rename_columns(["b", "c"]).slice(0, 100_000)
        files = write(folder, table, layout)
        for path in files:
            os.utime(path, (1e9, 1e9))
        assert by_sql(settle(files), ["b", "c"], cache=cache).equals(table)
        assert cache.stats.blocks > 0


@pytest.mark.parametrize("layout", ["batches", "small batches", "zstd stream", "small files"])
def test_resident_bytes_are_left_where_they_lie_and_copies_stay_copies(folder, layout):
    files, cache = write(folder, TABLE, layout), mf.Cache("local", "64MiB")
    for path in files:
        path.read_bytes()
    copy = mf.scan(files, cache=cache).read_all()
    assert cache.stats.bytes_copied == 0
    for path in files:
        path.write_bytes(bytes(path.stat().st_size))
    assert copy.equals(TABLE)


def test_a_copy_that_fails_is_read_directly(folder):
    def no_memory(place, size):
        raise MemoryError

    files = write(folder, TABLE, "batches")
    cache = mf.Cache("local", "64MiB", allocator=no_memory)
    assert by_scan(files, None, cache=cache).equals(TABLE)
    assert (cache.stats.bytes_copied, resident_bytes(files[0])) == (0, 0)


def test_parquet_statistics_still_skip_row_groups(folder):
    files, cache = write(folder, TABLE, "parquet"), mf.Cache("local", "64MiB")
    query = "select count(*), max(s) from t where a between 120000 and 120009 and b >= 0"
    assert [column[0].as_py() for column in mf.sql(query, {"t": files}, cache=cache)] == [10, "120009"]
    assert cache.stats.bytes_copied < files[0].stat().st_size / 6
    query = "select count(*) from t x, t y where x.a < 3 and y.a >= 299998"
    assert mf.sql(query, {"t": files}, cache=cache)[0][0].as_py() == 6


@pytest.mark.parametrize(
    "condition",
    [
        "true",
        "k = 1 and a < 30",
        "k = 0 or a > 190",
        "x > 5",
        "x < 1",
        "s is null",
        "s = '7' and a in (7, 8)",
    ],
)
def test_parquet_filters_agree_with_duckdbs_in_memory(folder, condition):
    for k in range(2):
        a = np.arange(100 * k, 100 * k + 100)
        table = pa.table(
            {"a": a, "x": np.where(a % 50, a / 40, np.nan), "s": pa.array(a.astype(str), mask=a > 150)}
        )
        (folder / f"k={k}").mkdir()
        pq.write_table(table, folder / f"k={k}" / "t", row_group_size=10)
    # Not its own Parquet reader, whose statistics leave out NaN.
    in_memory = {"t": mf.sql("from t", {"t": folder})}
    for query in (f"select a, s, k from t where {condition}", f"select count(*) from t where {condition}"):
        assert mf.sql(query, {"t": folder}, cache=mf.Cache("local", "4MiB")) == mf.sql(query, in_memory)


@pytest.mark.parametrize("layout", ["batches", "zstd stream", "small files", "parquet"])
def test_explain_says_what_would_come_from_the_cache(folder, layout):
    files, cache = write(folder, TABLE, layout), mf.Cache("local", "64MiB")

    def routes(columns, cache):
        (plan,) = mf.explain(f"select {columns} from t", {"t": files}, cache=cache)
        assert all(plan.reasons[route] for route in plan.routes)
        return {route: round(size / 2.4e6) for route, size in plan.routes.items() if size > 1.1e6}

    before = routes("b", cache)
    assert list(before) == ["into_cache"] and cache.stats.bytes_copied < 1.1e6
    assert "direct" in routes("b, c", mf.Cache("local", "2MiB"))
    by_sql(files, ["b"], cache=cache)
    assert list(routes("b", cache)) == ["cache"]
    if layout in ("batches", "parquet"):
        assert routes("b, c, d", cache) == {"cache": 1, "into_cache": 2}


@pytest.mark.parametrize(
    "read", [by_sql, by_scan, by_polars, lambda *_, cache: mf.explain("from t", cache=cache)]
)
def test_a_wrong_cache_is_named(folder, read):
    files = write(folder, TABLE.slice(0, 9), "batches")
    with pytest.raises(TypeError, match="cache takes a memferry.Cache.* not '4GiB'"):
        read(files, ["a"], cache="4GiB")


def test_a_cache_that_the_cpu_cannot_see_is_refused(folder):
    files = write(folder, TABLE.slice(0, 9), "batches")
    with pytest.raises(ValueError, match="cache at file:.* the CPU cannot see"):
        by_sql(files, ["a"], cache=mf.Cache(f"file:{folder}", "1MiB"))


def test_a_file_cut_short_under_the_scan_is_an_error(folder):
    files = write(folder, TABLE, "batches")
    batches = iter(mf.scan(files, budget="4MiB", cache=mf.Cache("local", "64MiB")))
    next(batches)
    os.truncate(files[0], files[0].stat().st_size // 2)
    with pytest.raises(OSError, match="cut short"):
        list(batches)


def test_neither_the_cache_nor_its_batches_hold_a_descriptor(folder):
    files, cache = write(folder, TABLE, "small files"), mf.Cache("local", "64MiB")
    kept = by_scan(files, ["a"], cache=cache)
    gc.collect()
    assert cache.stats.blocks >= 20 and len(kept) == len(TABLE)
    # An engine's thread may be about to let go of the last file.
    assert sum(str(folder) in os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()) <= 2


@pytest.mark.whole_process
def test_the_budget_bounds_what_is_outside_the_cache(folder):
    path = write_arrow(folder / "t", pa.table({"a": np.arange(25_000_000)}))
    code = """
        def memory(field):
            return int(open("/proc/self/status").read().split(field)[1].split()[0]) << 10
        scan = mf.scan(sys.argv[1], budget="16MiB", cache=mf.Cache("local", "32MiB"))
        idle = memory("VmRSS:")
        print(sum(batch.num_rows for _ in range(2) for batch in scan), memory("VmHWM:") - idle)
    """
    rows, growth = map(int, run_python(code, path).split())
    assert rows == 50_000_000 and growth < (16 + 32 + 32) << 20


def test_parquet_columns_of_one_name_are_told_apart(folder):
    pq.write_table(pa.table([[1], [20], [300]], ["a", "a", "b"]), folder / "t")
    found = mf.sql("select a_1, b from t", {"t": folder / "t"}, cache=mf.Cache("local", "16MiB"))
    assert found.to_pylist() == [{"a_1": 20, "b": 300}]


@pytest.mark.parametrize("layout", ["parquet", *LAYOUTS])
def test_an_extension_type_that_is_registered_between_two_scans_shows_in_the_second(folder, layout):
    class Period(pa.ExtensionType):
        def __init__(self):
            super().__init__(pa.int64(), "test.period")

        def __arrow_ext_serialize__(self):
            return b""

        @classmethod
        def __arrow_ext_deserialize__(cls, storage, serialized):
            return cls()

    files = write(folder, pa.table({"p": Period().wrap_array(pa.array(range(1000)))}), layout)
    assert mf.scan(files).read_all().schema.types == [pa.int64()]
    pa.register_extension_type(Period())
    try:
        assert mf.scan(files).read_all().schema.types == [Period()]
    finally:
        pa.unregister_extension_type("test.period")
