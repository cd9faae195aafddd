import contextlib
import os
import random
import threading

import duckdb
import pyarrow as pa
import pytest
from support import counting_reads, evict, write_arrow
from tables import numbers, settle, write_parts

import memferry as mf
from memferry.query import duck
from memferry.query.open_file import Access, OpenFile

TABLE = numbers(500_000, "abc")  # 4 MB a column.
JOIN = "select count(t.b) from t join u on t.a = u.a"


@pytest.fixture
def tables(folder):
    paths = {name: write_arrow(folder / name, TABLE, rows=50_000) for name in "tu"}
    mf.sql(JOIN, paths)  # Loads the libraries' code.
    evict(settle(paths.values()))
    return paths


@contextlib.contextmanager
def begun(query, tables, budget=None):
    """Give a session whose head starts have gone as far as they go, and whose query has not run."""
    with duck.opened(query, tables, budget, access=Access()) as session:
        for thread in threading.enumerate():
            if thread.name == "memferry head start":
                thread.join()
        yield session


def held_by(session):
    return session.sources["t"].allowance._held


def test_a_join_reads_before_it_runs_and_nothing_twice(tables):
    with counting_reads() as read, begun(JOIN, tables) as session:
        assert held_by(session) == 12_000_000
        assert session.to_table()[0].to_pylist() == [500_000]
        assert held_by(session) == 0
    assert 12e6 <= read.bytes < 13e6


@pytest.mark.parametrize(
    ("query", "columns"),
    [
        ("select x.b, y.c from t x, u y where x.a = y.a", {"t": "ab", "u": "ac"}),
        ("select T.B from t join U using (A)", {"t": "ab", "u": "a"}),
        ("select t.b from t where exists (select * from u where u.c = t.c)", {"t": "bc", "u": "c"}),
        ("select x.b from t x join t y on x.a = y.c", {"t": "abc"}),
        ("select count(*) from t, u where t.a = 1", {"t": "a"}),
        ("select * from t join u using (a)", {}),
        ("with x as (select b from t) select b from x limit 1", {}),
        ("with x as (select a, b from t) select c from x join t using (a)", {"t": "abc"}),
    ],
)
def test_the_guess(tables, query, columns):
    with begun(query, tables) as session:
        scans = duck._expected_scans(session)
    assert {os.path.basename(t.files[0]): "".join("abc"[c] for c in cs) for t, cs in scans} == columns


def test_head_starts_leave_most_of_the_budget_to_the_running_scans(tables):
    with begun(JOIN, tables, "128MiB") as session:
        assert 0 < held_by(session) <= 4 << 20
        assert session.to_table()[0].to_pylist() == [500_000]


def test_a_wrong_guess_leaves_no_mark_of_a_scan(tables):
    with begun(JOIN, tables) as session:
        assert held_by(session) > 0
    assert held_by(session) == 0
    assert [list(plan.routes) for plan in mf.explain(JOIN, tables)] == [["direct"]] * 2
    mf.sql(JOIN, tables)
    mf.sql(JOIN, tables)
    assert all("direct" not in plan.routes for plan in mf.explain(JOIN, tables))


def test_a_table_that_is_named_once_and_scanned_often_comes_from_disk_about_twice(tables):
    query = """
        with recursive r(n) as (
            select 0::bigint union all select t.a + 1 from r join t on t.a = r.n where n < 9)
        select max(n) from r join u on n = u.a"""
    with counting_reads() as read:
        assert mf.sql(query, tables)[0].to_pylist() == [9]
    assert read.bytes < 25e6


@pytest.mark.parametrize("cold", [True, False])
def test_nothing_is_decoded_or_checked_whole_on_a_guess(folder, cold):
    lists = pa.FixedSizeListArray.from_arrays(TABLE["b"].combine_chunks(), 1)
    tables = {
        "t": write_arrow(folder / "t", TABLE, compression="lz4", cold=cold),
        "u": write_arrow(folder / "u", TABLE.set_column(2, "c", lists), cold=cold),
    }
    threads = set(threading.enumerate())
    with begun("select count(u.c) from t join u on t.a = u.a", tables) as session:
        assert [table for table, _ in duck._expected_scans(session)] == [session.tables["t"]]
        assert set(threading.enumerate()) <= threads
        assert session.to_table()[0].to_pylist() == [500_000]


def test_a_head_start_that_fails_costs_only_speed(tables, monkeypatch):
    def refuse(*_):
        raise MemoryError

    fetch = OpenFile.fetch
    monkeypatch.setattr(OpenFile, "fetch", refuse)
    with begun(JOIN, tables) as session:
        monkeypatch.setattr(OpenFile, "fetch", fetch)
        assert held_by(session) == 0
        assert session.to_table()[0].to_pylist() == [500_000]


def test_many_tables_of_small_files_keep_few_open(folder):
    tables = {}
    for name in "tuvw":
        (folder / name).mkdir()
        tables[name] = write_parts(folder / name, TABLE.slice(0, 280_000), files=70)
    query = "select count(t.b) from t join u using (a) join v using (a) join w using (a)"
    before = len(os.listdir("/proc/self/fd"))
    with begun(query, tables) as session:
        assert len(os.listdir("/proc/self/fd")) - before < 100
        assert session.to_table()[0].to_pylist() == [280_000]


@pytest.mark.parametrize("seed", range(12))
def test_joins_agree_with_duckdb_whenever_it_takes_over(folder, seed):
    choose = random.Random(seed)
    paths, reference = {}, duckdb.connect()
    for name in "tuv":
        table = TABLE.slice(choose.randrange(100), choose.choice([1, 3000, 60_000]))
        table = table.append_column("s", table["a"].cast(pa.string()))
        how = {"rows": choose.choice([500, 20_000, 60_000]), "compression": choose.choice([None, "lz4"])}
        (folder / name).mkdir()
        paths[name] = write_parts(folder / name, table, choose.choice([1, 1, 3]), **how)
        reference.register(name, table)
    with reference:
        for _ in range(4):
            x, y, z = choose.choices("tuv", k=3)
            one, other, third = choose.choices("abcs", k=3)
            query = f"""
                select count(*), min(one), max(other) from (
                    select x.{one} as one, y.{other} as other, y.{third} from {x} x join {y} y on x.a = y.a
                    where x.a not in (select z.a * 2 from {z} z))"""
            evict(path for name in choose.sample("tuv", 2) for path in paths[name])
            assert mf.sql(query, paths).to_pylist() == reference.sql(query).to_arrow_table().to_pylist()
