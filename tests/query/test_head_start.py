import contextlib
import os
import random
import threading

import duckdb
import pyarrow as pa
import pytest
from support import counting_reads, evict, resident_bytes, write_arrow
from tables import numbers, settle, write_parts

import memferry as mf
from memferry.query import duck
from memferry.query.open_file import Access
from memferry.query.pipeline import Pipeline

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
        ("select b from t limit 1", {}),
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


def test_a_wrong_guess_does_not_make_a_first_scan_seem_a_repeat(tables):
    with begun("select count(a) from (select t.a, t.b, u.c from t join u on t.a = u.a)", tables) as session:
        assert session.to_table()[0].to_pylist() == [500_000]
        assert held_by(session) == 16_000_000
    assert held_by(session) == 0
    assert all(resident_bytes(path) < 500_000 for path in tables.values())


def test_a_head_start_that_fails_costs_only_speed(tables, monkeypatch):
    def start_one_and_fail(pipeline, extend=Pipeline.extend):
        extend(pipeline)
        raise MemoryError

    monkeypatch.setattr(Pipeline, "extend", start_one_and_fail)
    with begun(JOIN, tables) as session:
        assert held_by(session) == 0
        assert session.to_table()[0].to_pylist() == [500_000]


def test_many_tables_of_small_files_keep_few_open(folder):
    tables = {}
    for name in "tuvw":
        (folder / name).mkdir()
        tables[name] = write_parts(folder / name, TABLE.slice(0, 700), files=70)
    query = "select count(t.b) from t join u using (a) join v using (a) join w using (a)"
    before = len(os.listdir("/proc/self/fd"))
    with begun(query, tables) as session:
        assert len(os.listdir("/proc/self/fd")) - before < 100
        assert session.to_table()[0].to_pylist() == [700]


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
