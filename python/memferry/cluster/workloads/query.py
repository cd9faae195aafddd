"""Sums by group after a filter, like TPC-H's query 1, on seven columns of integers.

Neither the query nor the data follows TPC-H's rules in full.
"""

from typing import Any

import numpy as np

from memferry.cluster.job import Job, out
from memferry.memory import Array

COLUMNS = ("quantity", "price", "discount", "tax", "flag", "status", "shipped")
LAST_DAY = 2436  # 1998-09-02, counted from 1992-01-01.
WORK_ITEMS = 256
GROUPS, SUMS = 6, 6

# Each work-item sums a run of rows by itself, so no atomics are needed.
SOURCE = """
kernel void summarize(global const int *quantity, global const int *price, global const int *discount,
                      global const int *tax, global const int *flag, global const int *status,
                      global const int *shipped, global long *sums, int last_day, long part_rows) {
  const long me = get_global_id(0), all = get_global_size(0);
  long mine[6][6] = {{0}};
  for (long row = part_rows * me / all; row < part_rows * (me + 1) / all; ++row) {
    if (shipped[row] > last_day || (uint)flag[row] > 2 || (uint)status[row] > 1) continue;
    long *group = mine[flag[row] * 2 + status[row]];
    const long discounted = (long)price[row] * (100 - discount[row]);
    group[0] += quantity[row];
    group[1] += price[row];
    group[2] += discounted;
    group[3] += discounted * (100 + tax[row]);
    group[4] += discount[row];
    group[5] += 1;
  }
  for (int i = 0; i < 36; ++i) sums[me * 36 + i] = mine[i / 6][i % 6];
}
"""

SQL = f"""
select flag * 2 + status, sum(quantity), sum(price), sum(price::bigint * (100 - discount)),
       sum(price::bigint * (100 - discount) * (100 + tax)), sum(discount), count(*)
from items where shipped <= {LAST_DAY} group by all
"""


def job(*columns: Array, **options: Any) -> Job:
    """The result has a table for each work-item; `totals` adds them."""
    sums = out((WORK_ITEMS, GROUPS, SUMS), "i8", reduce=np.add)
    return Job(SOURCE, *columns, sums, LAST_DAY, size=lambda part: WORK_ITEMS, **options)


def totals(result: Array) -> Array:
    """Return, by flag and status: quantity, price, discounted price, charge, discount and count."""
    table: Array = result.sum(axis=0)
    return table


def make(size: int, seed: int = 0) -> tuple[Array, ...]:
    """Prices are in cents, and discount and tax in percent."""
    random, count, today = np.random.default_rng(seed), max(1, size // 28), 1263

    def between(least: int, most: int) -> Array:
        return random.integers(least, most, count, np.int32, endpoint=True)

    quantity, shipped = between(1, 50), between(0, 2405) + between(1, 121)
    flag = np.where(shipped + between(1, 30) > today, np.int32(1), between(0, 1) * 2)
    status = (shipped > today).astype(np.int32)
    return quantity, quantity * between(90_000, 209_900), between(0, 10), between(0, 8), flag, status, shipped


def check(result: Array, *columns: Array) -> None:
    import duckdb
    import pyarrow as pa

    expected = np.zeros((GROUPS, SUMS), np.int64)
    with duckdb.connect() as connection:
        connection.register("items", pa.table(dict(zip(COLUMNS, columns, strict=True))))
        for group, *sums in connection.execute(SQL).fetchall():
            expected[group] = sums
    np.testing.assert_array_equal(totals(result), expected)
