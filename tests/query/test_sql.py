import concurrent.futures
import json
import math
import os
import subprocess
import sysconfig
import threading
import time
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import counting_reads, evict, resident_bytes, run_python, small_disk, write_arrow
from tables import every_type, numbers

import memferry as mf
from memferry.cli.bench.tpch_queries import QUERIES
from memferry.query.database import Lease

NUMBERS = numbers(2_000_000, "abc")


def one(query, *arguments, **options):
    return mf.sql(query, *arguments, **options)[0][0].as_py()


@pytest.fixture(scope="module")
def tpch(disk):
    """The tables in both formats, and DuckDB with its own copy of them."""
    generator = Path(sysconfig.get_path("scripts"), "tpchgen-cli")
    subprocess.run([generator, "parquet", "-s", "0.1", "-o", disk / "tpch"], check=True, capture_output=True)
    parquet = {path.stem: path for path in (disk / "tpch").iterdir()}
    arrow = {
        name: write_arrow(path.with_suffix(".arrow"), pq.read_table(path)) for name, path in parquet.items()
    }
    with duckdb.connect() as reference:
        for name, path in parquet.items():
            reference.execute(f"create table {name} as from read_parquet(?)", [str(path)])
        yield {"arrow": arrow, "parquet": parquet}, reference


@pytest.fixture(scope="module")
def cache():
    return mf.Cache("local", "16MiB", copy=True)


@pytest.mark.parametrize(("file_format", "cached"), [("arrow", False), ("parquet", False), ("parquet", True)])
@pytest.mark.parametrize("number", QUERIES)
def test_tpch_equals_duckdbs_own_answers(tpch, cache, number, file_format, cached):
    files, reference = tpch
    evict([files[file_format]["lineitem"]])
    ours, theirs = (
        mf.sql(QUERIES[number], files[file_format], cache=cache if cached else None),
        reference.sql(QUERIES[number]).to_arrow_table(),
    )
    assert ours.schema == theirs.schema and ours.num_rows == theirs.num_rows > 0
    for mine, other in zip(ours.columns, theirs.columns, strict=True):
        if pa.types.is_floating(mine.type):
            assert all(map(math.isclose, mine.to_pylist(), other.to_pylist()))
        else:
            assert mine.equals(other)


@pytest.mark.parametrize("budget", [None, "64MiB"])
@pytest.mark.parametrize("warm", [False, True])
def test_all_types_reach_duckdb(folder, budget, warm):
    table = every_type(60_000).drop_columns(["dense"])  # DuckDB has no dense unions.
    path = write_arrow(folder / "t", table)
    if warm:
        path.read_bytes()
    ours = mf.sql("from t where id % 1000 < 9", {"t": path}, budget=budget)
    assert ours.equals(duckdb.connect().sql('from "table" where id % 1000 < 9').to_arrow_table())


@pytest.mark.parametrize(
    "query", ["from t", "select y.a as b, x.* from t x, t y", "select v0 from t where v0 = 1"]
)
def test_a_column_with_no_name_is_named_as_duckdb_would(folder, query):
    t = pa.table([[1], [2]], ["", "a"])
    tables = {"t": write_arrow(folder / "t", t)}
    assert mf.sql(query, tables).equals(duckdb.connect().sql(query).to_arrow_table())
    assert any("v0" in plan.columns and plan.routes for plan in mf.explain(query, tables))


def test_a_count_by_folder_reads_no_column(folder):
    for key in (1, 2):
        write_arrow(folder / f"k={key}" / "t", NUMBERS.slice(0, 500_000))
    query = "select count(*) from t where k = 1 union all select count(*) from t where k = 2"
    mf.sql(query, {"t": folder})
    evict(folder.glob("*/t"))
    with counting_reads() as read:
        assert mf.sql(query, {"t": folder})[0].to_pylist() == [500_000] * 2
    assert read.bytes < 500_000


@pytest.fixture(scope="module")
def large(disk):
    path = write_arrow(disk / "numbers.arrow", NUMBERS, rows=50_000)
    mf.sql("select sum(x.b), count(*) from t x join t y using (a)", {"t": path})  # Loads the libraries' code.
    return path


@pytest.mark.parametrize(
    ("query", "answer", "most_megabytes"),
    [
        ("select count(*) from t", 2_000_000, 0.5),
        ("select max(a) from t", 1_999_999, 16.8),
        ("select count(b) from t where a < 50", 50, 33.6),
        ("select a from t limit 1", 0, 8),
        ("select count(*) from t x join t y on x.a = y.a + 1", 1_999_999, 33.6),
    ],
)
def test_reads_no_more_than_the_query_needs(large, query, answer, most_megabytes):
    evict([large])
    with counting_reads() as read:
        assert one(query, {"t": large}) == answer
    assert read.bytes < most_megabytes * 1e6


@pytest.mark.parametrize(
    "query",
    [
        "select (select sum(a) from t) - (select sum(a) from t)",
        "select (select sum(a) - sum(a) from t) * (select count(*) from u)",
    ],
)
def test_a_query_of_two_scans_reads_one_column_once(large, folder, query):
    other = write_arrow(folder / "u", NUMBERS.rename_columns([f"u{name}" for name in NUMBERS.column_names]))
    evict([large, other])
    with counting_reads() as read:
        assert one(query, {"t": large, "u": other}) == 0
    assert read.bytes < 26e6


def test_a_ctrl_c_as_the_query_starts_stops_it(monkeypatch):
    def start_and_interrupt(thread, start=threading.Thread.start):
        start(thread)
        time.sleep(0.1)
        raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", start_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        mf.sql("select sum(hash(range)) from range(1000000000000)")


def test_explain_tells_columns_bytes_and_route_without_reading_them(large, folder):
    evict([large])
    pq.write_table(NUMBERS.slice(0, 9), folder / "p")
    for _ in range(2):
        plans = mf.explain("select sum(t.b) from t join p on t.a = p.c", {"t": large, "p": folder / "p"})
        arrow, parquet = sorted(plans, key=lambda plan: plan.format)
        assert (arrow.columns, arrow.routes) == (["a", "b"], {"direct": 32_000_000})
        assert (parquet.table, parquet.columns, list(parquet.routes)) == ("p", ["c"], ["duckdb"])
        assert "no recent scan" in arrow.reasons["direct"][0]


def test_explain_follows_a_file_from_cold_to_resident(folder):
    path = write_arrow(folder / "t", NUMBERS.slice(0, 200_000), rows=50_000)
    for words in ("no recent scan", "a recent scan read them too", "in the page cache already"):
        (plan,) = mf.explain("select sum(b) from t", {"t": path})
        ((reason,),) = plan.reasons.values()
        assert words in reason and list(plan.routes.values()) == [1_600_000]
        mf.sql("select sum(b) from t", {"t": path})


def test_explain_plans_with_the_budget(folder):
    for name in "xy":
        write_arrow(folder / name, NUMBERS.slice(0, 30_000))
    whole, columns = (mf.explain("select a from t", {"t": folder}, budget=size)[0] for size in (None, "4MiB"))
    assert sum(whole.routes.values()) == whole.size and "files are small" in str(whole.reasons)
    assert sum(columns.routes.values()) == 480_000


@pytest.mark.parametrize("how", [{"stream": True, "compression": "lz4", "rows": 50_000}, {}])
def test_explain_reads_no_body_that_a_scan_would_take_from_the_page_cache(folder, how):
    lists = pa.FixedSizeListArray.from_arrays(NUMBERS["b"].combine_chunks(), 4)
    path = write_arrow(folder / "t", pa.table({"lists": lists}), **how)
    (plan,) = mf.explain("from t", {"t": path}, budget="16MiB")
    assert plan.routes["page_cache"] >= 16_000_000
    assert resident_bytes(path) < 100_000


@pytest.mark.parametrize("extension", ["arrow", "parquet", "csv", "json"])
def test_odd_names_stay_text(folder, extension):
    path = folder / f'it\'s "ü" [1]; --.{extension}'
    mf.sql("select 5 as \"x 'y'\"", output=path)
    mf.sql("select 6 as \"x 'y'\"", output=folder / f'it\'s "ü" 1; --.{extension}')
    assert mf.sql('from "my ""täble"""', {'my "täble"': path}).to_pylist() == [{"x 'y'": 5}]
    assert one("from '" + str(path).replace("'", "''") + "'") == 5


@pytest.mark.parametrize(
    ("query", "answer"),
    [
        ("select count(*) from 'logs/*.arrow'", 4),
        ("select count(*) from 'logs/a.arrow', \"logs/b.arrow\"", 4),
        ("select sum(a.v) from 'logs/a.arrow' join 'logs/b.arrow' on a.v < b.v where 'é' <> '/'", 6),
        ('with "a.b" as (from \'logs\') select max(v) from "a.b"; -- the end', 4),
        ("describe 'logs/a.arrow'", "v"),
        ("pivot 'logs/a.arrow' on v using sum(v)", 1),
        ("create table kept as from 'logs/b.arrow'; select min(v) from kept", 3),
        ("from 'really arrow.parquet'", 9),
    ],
)
def test_quoted_paths(folder, monkeypatch, query, answer):
    monkeypatch.chdir(folder)
    write_arrow(folder / "logs" / "a.arrow", pa.table({"v": [1, 2]}))
    write_arrow(folder / "logs" / "b.arrow", pa.table({"v": [3, 4]}), stream=True)
    write_arrow(folder / "really arrow.parquet", pa.table({"v": [9]}))
    assert [one(query), one(query)] == [answer, answer]


@pytest.mark.parametrize(
    "values", [["1", "-2"], ["01", "02"], ["2024-02-29", "NULL"], ["a%2Fb", "3"], ["1.5"]]
)
def test_arrow_folders_are_typed_as_duckdb_types_parquet_ones(folder, values):
    for value in values:
        write_arrow(folder / "arrow" / f"k={value}" / "0", pa.table({"v": [1]}))
        (folder / "parquet" / f"k={value}").mkdir(parents=True)
        pq.write_table(pa.table({"v": [1]}), folder / "parquet" / f"k={value}" / "0")
    arrow, parquet = (mf.sql("from t order by k", {"t": folder / name}) for name in ("arrow", "parquet"))
    assert arrow.equals(parquet)


def test_files_as_pandas_and_polars_save_them(folder):
    frame = pd.DataFrame(
        {"n": [1, 2, None], "kind": pd.Categorical(["a", "b", "a"]), "text": ["x", None, "z"]}
    )
    frame.to_feather(folder / "1")
    frame.to_parquet(folder / "2")
    pl.DataFrame(pa.table(frame)).write_ipc(folder / "3")
    pl.DataFrame(pa.table(frame)).write_ipc_stream(folder / "4", compression="zstd")
    for table in [*folder.iterdir(), frame]:
        assert one("select string_agg(text, '' order by n) from t where kind = 'a'", {"t": table}) == "xz"


@pytest.mark.parametrize(
    "name", ["a.parquet", "a.arrow", "a.arrows", "a.csv", "a.tsv.gz", "a.json", "a.jsonl"]
)
def test_output_is_streamed_in_the_format_of_its_name(large, folder, name):
    assert (
        mf.sql("select a, b from t where a < 300000;", {"t": large}, output=folder / name, budget="200MiB")
        is None
    )
    found = mf.sql("from t", {"t": folder / name})
    assert found.column_names == ["a", "b"]
    assert all(np.array_equal(found[column], NUMBERS[column][:300_000]) for column in "ab")
    assert [path.name for path in folder.iterdir()] == [name]


@pytest.mark.parametrize("name", ["a.arrow", "a.parquet"])
def test_a_failed_query_leaves_the_earlier_output(large, folder, name):
    (folder / name).write_text("earlier")
    with pytest.raises(ValueError, match="too late"):
        mf.sql("select if(a < 1900000, a, error('too late')) from t", {"t": large}, output=folder / name)
    assert [(path.name, path.read_text()) for path in folder.iterdir()] == [(name, "earlier")]


def test_the_budget_limits_duckdb_for_one_query(large):
    limit = "select current_setting('memory_limit'), count(*) from t"
    before = one(limit, {"t": large})
    assert one(limit, {"t": large}, budget="400MiB") == "300.0 MiB"
    assert one(limit, {"t": large}) == before
    with pytest.raises(MemoryError, match="give a larger budget"):
        mf.sql("select list(b order by c) from t", {"t": large}, budget="8MiB")


@pytest.mark.parametrize(
    ("query", "error", "words"),
    [
        ("select bb from t", ValueError, '"bb" not found'),
        ("from tt", ValueError, "tt does not exist"),
        ("selec 1", ValueError, "syntax error"),
        ("from tables", ValueError, "tables does not exist"),
        (" -- nothing", ValueError, "empty"),
        ("from 'absent.arrow'", FileNotFoundError, "absent.arrow"),
        ("from 'absent/*.arrow'", FileNotFoundError, "no files are found"),
        ("from 'a.arrow', 'A.arrow'", ValueError, "cannot tell"),
    ],
)
def test_mistakes_are_named(large, query, error, words):
    with pytest.raises(error, match=words):
        mf.sql(query, {"t": large})


def test_a_parquet_file_replaced_with_the_same_size_and_time_is_noticed(folder):
    for value in (1, 2, 3):
        pq.write_table(pa.table({"a": [value] * 3}), folder / "t")
        os.utime(folder / "t", (1e9, 1e9))
        assert one(f"select count(*) from t where a = {value}", {"t": folder / "t"}) == 3
        assert one(f"select count(*) from read_parquet('{folder}/t') where a = {value}") == 3


def test_the_working_folders_name_is_no_column(folder, monkeypatch):
    (folder / "seed=3").mkdir()
    monkeypatch.chdir(folder / "seed=3")
    pq.write_table(pa.table({"seed": [10]}), r"x\[1].parquet")
    assert one("from 'x*.parquet'") == 10


def test_threads_query_at_once(large):
    evict([large])
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        counts = pool.map(
            lambda most: one(f"select count(b) from t where a < {most}", {"t": large}), range(8)
        )
        assert list(counts) == list(range(8))


def test_a_trace_shows_copies_decoding_and_compute(large, folder):
    evict([large])
    with mf.trace(folder / "trace.json"):
        mf.sql("select sum(b) from t", {"t": large})
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    assert {event.get("cat") for event in events} == {None, "copy: file", "decode", "compute"}
    assert sum(event["args"].get("bytes", 0) for event in events) == pytest.approx(16e6, rel=0.02)


@pytest.mark.whole_process
def test_a_forked_child_queries_afresh(large):
    code = """
        import warnings
        warnings.simplefilter("ignore")
        def show():
            print(mf.sql("select max(a) from t", {"t": sys.argv[1]})[0][0], flush=True)
        show()
        if os.fork() == 0:
            show()
            os._exit(0)
        os.wait()
        show()
    """
    assert run_python(code, large).split() == ["1999999"] * 3


@pytest.mark.whole_process
def test_ctrl_c_ends_a_query(large):
    code = """
        import signal
        sql = mf.sql
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        try:
            sql("select sum(x.b * y.c) from t x, t y", {"t": sys.argv[1]})
        except KeyboardInterrupt:
            print(sql("select 'still works'")[0][0])
    """
    assert run_python(code, large) == "still works"


def test_a_ctrl_c_that_duckdb_sees_itself_is_a_keyboard_interrupt():
    with pytest.raises(KeyboardInterrupt), Lease():
        raise RuntimeError("Query interrupted")


def test_a_ctrl_c_while_duckdb_asks_for_the_schema_is_a_keyboard_interrupt(large, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr("memferry.query.duck_source.TableSource.__arrow_c_schema__", interrupt)
    with pytest.raises(KeyboardInterrupt):
        mf.sql("from t", {"t": large})


def test_many_small_files_give_every_row_in_order(folder):
    for number in range(70):
        rows = 0 if number % 9 == 4 else 200_000 if number == 30 else 100
        write_arrow(folder / f"{number:02}.arrow", pa.table({"a": pa.array([number] * rows, pa.int64())}))
    paths = sorted(folder.iterdir())
    expected = pa.concat_tables(pa.ipc.open_file(path).read_all() for path in paths)
    assert mf.sql("from t", {"t": folder}) == expected
    evict(paths)
    assert mf.sql("from t", {"t": folder}) == expected


@pytest.mark.whole_process
@pytest.mark.parametrize("name", ["a.arrow", "a.parquet"])
def test_a_full_disk_during_output_is_an_error(large, folder, name):
    code = """
        try:
            mf.sql("from t", {"t": sys.argv[1]}, output=sys.argv[2])
        except OSError as error:
            named = "No space left" in str(error) and sys.argv[2] in str(error)
            print(named, os.listdir(os.path.dirname(sys.argv[2])))
    """
    assert run_python(code, large, folder / name, prefix=small_disk(folder)) == "True []"
