"""Files as pandas, Polars and DuckDB save them by default, and text that DuckDB alone would misread."""

import datetime
import gzip

import duckdb
import pandas as pd
import polars as pl
import pyarrow.compute as pc
import pytest

import memferry as mf

ROWS = {"carrier": ["AA", None, "UA"], "delay": [1.5, 2.0, None]}

SAVERS = {
    "pandas.parquet": lambda path: pd.DataFrame(ROWS).to_parquet(path),
    "pandas.feather": lambda path: pd.DataFrame(ROWS).to_feather(path),
    "pandas.csv": lambda path: pd.DataFrame(ROWS).to_csv(path),
    "pandas.jsonl": lambda path: pd.DataFrame(ROWS).to_json(path, orient="records", lines=True),
    "polars.parquet": lambda path: pl.DataFrame(ROWS).write_parquet(path),
    "polars.arrow": lambda path: pl.DataFrame(ROWS).write_ipc(path),
    "polars.csv": lambda path: pl.DataFrame(ROWS).write_csv(path),
    "polars.json": lambda path: pl.DataFrame(ROWS).write_json(path),
}

READERS = pytest.mark.parametrize(
    "read",
    [lambda path: mf.sql("from T", {"t": path}), lambda path: mf.scan(path).read_all()],
    ids=["sql", "scan"],
)


@READERS
@pytest.mark.parametrize("name", SAVERS)
def test_a_default_file_gives_its_rows(folder, read, name):
    SAVERS[name](folder / name)
    assert read(folder / name).select(list(ROWS)).to_pydict() == ROWS


@READERS
def test_json_by_columns_is_not_taken_for_one_row(folder, read):
    pd.DataFrame(ROWS).to_json(folder / "t.json")
    with pytest.raises(ValueError, match='t.json is one object of columns.*orient="records"'):
        read(folder / "t.json")
    assert mf.sql(f"from read_json('{folder}/t.json')").num_rows == 1


@pytest.mark.parametrize(("text", "rows"), [('{"a":{"1":2}}\n', 1), ('{"a":{"1":2}}\n{"a":{"1":3}}', 2)])
def test_json_lines_may_begin_with_numbered_keys(folder, text, rows):
    (folder / "t.json").write_text(text)
    assert mf.sql("from t", {"t": folder / "t.json"}).num_rows == rows


@READERS
@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz"])
@pytest.mark.parametrize("text", ["a,b\n1,2\n  \n3,4\n", "\ufeffa;b\r\n1;2\r\n3\r\n4;5\r\n"])
def test_uneven_lines_are_not_taken_for_one_column(folder, read, name, text):
    (folder / name).write_bytes(gzip.compress(text.encode()) if name.endswith("gz") else text.encode())
    with pytest.raises(ValueError, match="t.csv.* differ in their number of fields"):
        read(folder / name)


@READERS
@pytest.mark.parametrize(
    ("name", "text", "columns"),
    [
        ("t.csv", '"round(x, 2)"\n1\n2\n', ["round(x, 2)"]),
        ("t.csv", "delay, min;city\n1;a\n2;b\n", ["delay, min", "city"]),
        ("t.txt", "Well, then\nno\nyes\n", ["Well, then"]),
    ],
)
def test_a_name_may_hold_a_separator(folder, read, name, text, columns):
    (folder / name).write_text(text)
    assert read(folder / name).column_names == columns


def test_what_the_manual_says_of_guessed_types(folder):
    (folder / "t.csv").write_text("a;b;c;d\nNA;1,5;1.200;01/02/2024\n2;2;3;03/04/2024\n")
    first = mf.sql(f"from '{folder}/t.csv'").to_pylist()[0]
    assert first == {"a": "NA", "b": "1,5", "c": 1.2, "d": datetime.date(2024, 2, 1)}
    assert mf.sql(f"select sum(a)::int as n from read_csv('{folder}/t.csv', nullstr = 'NA')")[
        "n"
    ].to_pylist() == [2]


@READERS
def test_the_header_of_pandas_above_text_is_no_row(folder, read):
    pd.DataFrame({"carrier": ["AA", "UA"], "name": ["American", "United"]}).to_csv(folder / "t.csv")
    assert read(folder / "t.csv")["name"].to_pylist() == ["American", "United"]


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_a_later_files_fractions_are_not_rounded(folder, suffix):
    for name, values in (("1", [10, 20]), ("2", [30.5, 1])):
        getattr(pd.DataFrame({"b": values}), f"to_{suffix}")(folder / f"{name}.{suffix}")
    assert mf.sql("select b from t", {"t": folder})["b"].to_pylist() == [10, 20, 30.5, 1]


@pytest.mark.parametrize(
    "condition",
    [pc.field("n") == 2, pc.field("text") == "b", pc.field("text").isin(["b"]), pc.field("kind") == "y"],
    ids=str,
)
@pytest.mark.parametrize("suffix", ["ipc", "parquet"])
def test_a_filter_takes_the_text_of_polars(folder, condition, suffix):
    columns = {"n": [1, 2], "text": ["a", "b"], "list": [["a"], ["b"]], "struct": [{"s": "a"}, {"s": "b"}]}
    frame = pl.DataFrame({**columns, "kind": pl.Series(["x", "y"], dtype=pl.Categorical)})
    getattr(frame, f"write_{suffix}")(folder / "t")
    assert mf.scan(folder / "t", filter=condition).read_all().to_pylist() == frame[1:].to_dicts()
    assert mf.scan(folder / "t", [], filter=condition).read_all().num_rows == 1


@pytest.mark.parametrize("name", ["sum.parquet", "sum.arrow"])
def test_a_sum_of_integers_is_written_exactly(folder, name):
    mf.sql(f"select sum({2**53 + 1}::bigint) as total, 'x' as other", output=folder / name)
    assert mf.scan(folder / name).read_all().to_pylist() == [{"total": 2**53 + 1, "other": "x"}]


@READERS
def test_a_fraction_after_the_sample_is_not_rounded(folder, read):
    (folder / "t.csv").write_text('a,"it\'s"\n' + "1,2\n" * 50_000 + "1,30.0\n")
    assert read(folder / "t.csv")["it's"][-1].as_py() == 30
    with open(folder / "t.csv", "a") as file:
        file.write("1,30.5\n")
    with pytest.raises((ValueError, OSError), match="whole numbers but later has 30.5"):
        read(folder / "t.csv")
    (folder / "t.jsonl").write_text('{"b":2}\n' * 50_000 + '{"b":30.5}\n')
    assert read(folder / "t.jsonl")["b"][-1].as_py() == 30.5


def test_a_path_is_not_taken_for_the_tables():
    with pytest.raises(TypeError, match="maps names to sources"):
        mf.sql("from t", "t.arrow")


def test_a_database_is_named_as_one(folder):
    with duckdb.connect(folder / "x.duckdb") as database:
        database.sql("create table t as select 7 as a")
    with pytest.raises(ValueError, match="is a DuckDB database.*attach"):
        mf.sql(f"from '{folder}/x.duckdb'")
    assert mf.sql(f"attach '{folder}/x.duckdb' as db (read_only); from db.t").to_pylist() == [{"a": 7}]
