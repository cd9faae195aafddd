"""The benched queries, in SQL and for Polars. Q1, Q6 and Q14 are derived from TPC-H."""

import dataclasses
from collections.abc import Callable
from datetime import date
from decimal import Decimal

import polars as pl
from polars import col

from memferry.cli.bench.tpch_queries import QUERIES, tables_of


@dataclasses.dataclass
class Query:
    name: str
    tables: list[str]
    sql: str
    polars: Callable[..., pl.LazyFrame]  # Takes a frame for each table.


_REVENUE = col("l_extendedprice") * (1 - col("l_discount"))


def _q1(lineitem: pl.LazyFrame) -> pl.LazyFrame:
    return (
        lineitem.filter(col("l_shipdate") <= date(1998, 9, 2))
        .group_by("l_returnflag", "l_linestatus")
        .agg(
            col("l_quantity", "l_extendedprice").sum(),
            _REVENUE.sum().alias("revenue"),
            (_REVENUE * (1 + col("l_tax"))).sum().alias("charge"),
            col("l_quantity", "l_extendedprice", "l_discount").mean().name.prefix("mean_"),
            pl.len(),
        )
        .sort("l_returnflag", "l_linestatus")
    )


def _q6(lineitem: pl.LazyFrame) -> pl.LazyFrame:
    return lineitem.filter(
        col("l_shipdate").is_between(date(1994, 1, 1), date(1994, 12, 31)),
        col("l_discount").is_between(Decimal("0.05"), Decimal("0.07")),
        col("l_quantity") < 24,
    ).select((col("l_extendedprice") * col("l_discount")).sum())


def _q14(lineitem: pl.LazyFrame, part: pl.LazyFrame) -> pl.LazyFrame:
    promoted = pl.when(col("p_type").str.starts_with("PROMO")).then(_REVENUE)
    return (
        lineitem.filter(col("l_shipdate").is_between(date(1995, 9, 1), date(1995, 9, 30)))
        .join(part, left_on="l_partkey", right_on="p_partkey")
        .select(100 * promoted.sum().cast(pl.Float64) / _REVENUE.sum().cast(pl.Float64))
    )


TPCH = [
    Query(f"Q{number}", tables_of(QUERIES[number]), QUERIES[number], polars)
    for number, polars in ((1, _q1), (6, _q6), (14, _q14))
]

FILTER_AND_SUM = Query(
    "filter-and-sum",
    ["t"],
    "select sum(b) from t where a < 50",
    lambda t: t.filter(col("a") < 50).select(col("b").sum()),
)
