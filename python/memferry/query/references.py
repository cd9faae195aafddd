"""Which tables a query names, by DuckDB's own parser."""

import collections
import dataclasses
import itertools
import json
import os
import re
from collections.abc import Iterator
from typing import Any

import duckdb

from memferry.query.database import Connection, identifier, literal


@dataclasses.dataclass
class References:
    sql: str  # The query, with quoted paths given the aliases that DuckDB gives them.
    names: list[str] | None  # One for each mention; None if it is not all SELECT, and so may name any.
    paths: list[str]  # Names in quotes that may be paths.
    opens_files: bool = True  # Whether it may call a reader of DuckDB's itself.
    # Names that may be columns, each after its table's or else "", in lower case.
    columns: frozenset[tuple[str, str]] = frozenset()
    is_one_select: bool = False
    has_star: bool = True  # Whether it may read columns that it does not name.

    @property
    def joins(self) -> bool:
        return self.names is None or len(self.names) > 1

    def named_among(self, table: str, columns: list[str]) -> tuple[int, ...]:
        """Return the positions of those `columns` of a table that the query seems to name."""
        named = {name for owner, name in self.columns if owner in ("", table.lower())}
        return tuple(position for position, name in enumerate(columns) if name.lower() in named)

    def mentions(self, table: str) -> int:
        """Return how often the query is likely to scan a table that it may name."""
        return max(1, sum(name.lower() == table.lower() for name in self.names or ()))


# Parsing is a noticeable part of a short query that is run again and again.
_known: dict[str, References] = {}


def find_references(connection: Connection, sql: str) -> References:
    found = _known.get(sql) or _parse(connection, sql)
    if len(_known) >= 64:
        _known.clear()
    _known[sql] = found
    return found


def _parse(connection: Connection, sql: str) -> References:
    found = connection.execute(f"select json_serialize_sql({literal(sql)}, skip_null := true)").fetchall()
    try:
        tree = json.loads(found[0][0])
    except RecursionError:  # DuckDB takes deeper expressions than Python's JSON reader does.
        tree = None
    if tree is None or tree["error"]:
        return References(sql, None, _quoted_after_from(sql))
    nodes = list(_nodes(tree))
    tables = [node for node in nodes if node.get("type") == "BASE_TABLE"]
    own = {entry["key"] for node in nodes for entry in node.get("cte_map", {}).get("map", [])}
    text = sql.encode()
    paths = []
    for table in sorted(tables, key=lambda node: -node.get("query_location", 0)):
        name, start = table["table_name"], table.get("query_location", len(text))
        if name in own or (start < len(text) and text[start : start + 1] not in b"'\""):
            continue
        paths.append(name)
        stem = os.path.basename(name).partition(".")[0]
        # Only where the query uses that alias, so that errors quote the text as it was typed.
        if start < len(text) and not table.get("alias") and stem != name and _qualifies(nodes, stem):
            end = start + table["query_location_length"]
            text = text[:end] + f" as {identifier(stem)}".encode() + text[end:]
    opens_files = any(node.get("type") == "TABLE_FUNCTION" for node in nodes)
    columns = frozenset(_columns(nodes, tables))
    names = [table["table_name"] for table in tables]
    is_one_select = len(tree["statements"]) == 1
    return References(text.decode(), names, paths, opens_files, columns, is_one_select, _has_star(nodes))


def _columns(nodes: list[dict[str, Any]], tables: list[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    owners = collections.defaultdict(set)
    for table in tables:
        owners[(table.get("alias") or table["table_name"]).lower()].add(table["table_name"].lower())
    for node in nodes:
        parts = [name.lower() for name in node.get("column_names", ())]
        if len(parts) > 1 and parts[0] in owners:
            yield from ((owner, parts[1]) for owner in owners[parts[0]])
        else:
            yield from (("", name.lower()) for name in (*parts, *node.get("using_columns", ())))


def _has_star(nodes: list[dict[str, Any]]) -> bool:
    """That of `exists (select * ...)` reads nothing."""
    tests = (node["subquery"]["node"] for node in nodes if node.get("subquery_type") == "EXISTS")
    unread = {id(item) for test in tests for item in test.get("select_list", ())}
    return any(node.get("type") == "STAR" and id(node) not in unread for node in nodes)


def _qualifies(nodes: list[dict[str, Any]], alias: str) -> bool:
    firsts = (node.get("relation_name") or node.get("column_names", [""])[0] for node in nodes)
    return bool(alias) and any(first.lower() == alias.lower() for first in firsts)


def _nodes(tree: object) -> Iterator[dict[str, Any]]:
    pending = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, dict):
            yield node
            pending.extend(node.values())
        elif isinstance(node, list):
            pending.extend(node)


def _quoted_after_from(sql: str) -> list[str]:
    """Find paths by tokens, for statements such as PIVOT and COPY whose tree DuckDB does not show."""
    text = sql.encode()
    starts = [start for start, _ in duckdb.tokenize(sql)]
    tokens = [
        text[start:end].decode().strip() for start, end in zip(starts, [*starts[1:], None], strict=False)
    ]
    return [
        token[1:-1].replace("''", "'")
        for before, token in itertools.pairwise(tokens)
        if before.lower() in ("from", "join", "pivot", "unpivot") and re.fullmatch("'.*[./].*'", token)
    ]
