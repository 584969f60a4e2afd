"""Reads one source table: in ranges of blocks, in parallel, or by key."""

import json
import math
import queue
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from datetime import date
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from trueup.days import Days
from trueup.errors import StoppedError, TransientError, TrueupError
from trueup.pipeline.reader import Consumer
from trueup.postgres.binary import copy_binary, fields_of
from trueup.postgres.connection import BusyError, Connection
from trueup.postgres.copy import copy_rows
from trueup.postgres.database import Database
from trueup.quoting import pg_name, pg_text
from trueup.schema.layout import Layout
from trueup.schema.relation import Relation
from trueup.schema.types import Column

PART_BLOCKS = 32768
"""Each part becomes one part in ClickHouse, so large ones leave it little to merge."""
_FEW_BLOCKS = 2048
_WIDEST = {"smallint": "bigint", "integer": "bigint", "character": "bpchar", "bit": "varbit"}
T = TypeVar("T")
Lender = Callable[[Callable[[], bool]], AbstractContextManager[Connection | None]]
"""Lends a connection, or None. It is given a function that says when to stop waiting for one."""


class TableReader:
    def __init__(self, database: Database, layout: Layout, relation: Relation) -> None:
        self.database, self.layout, self.relation = database, layout, relation
        fields = (
            f"NULL::text AS {pg_name(each.name)}"
            if each.droppable and not relation.attribute(each.name)
            else pg_name(each.name)
            for each in layout.source_columns
        )
        self.select = f"SELECT {', '.join(fields)} FROM {relation.from_clause}"

    def within(self, days: Days) -> str:
        if not self.layout.time:
            return "true" if days.undated else "false"
        if self.layout.time in self.layout.computed:
            return "true"

        def midnight(day: date) -> str:
            return f"'{day}'"

        return days.condition(pg_name(self.layout.time), midnight)

    def _plan(self, days: Days, connection: Connection) -> dict[str, Any]:
        return dict(connection.value(f"EXPLAIN (FORMAT JSON) {self.select} WHERE {self.within(days)}")[0]["Plan"])

    def expected_rows(self, days: Days) -> int:
        return int(self.database.briefly(partial(self._plan, days))["Plan Rows"])

    def parts(self, days: Days, connection: Connection) -> list[str]:
        """Conditions that together cover these days once, each cheap to read by itself."""
        scope = self.within(days)
        if self.relation.kind not in ("r", "p", "m") or not all(leaf.file for leaf in self.relation.leaves):
            return [scope]
        largest, total = connection.rows(
            "SELECT coalesce(max(blocks), 0), coalesce(sum(blocks), 0)::int8 FROM "
            "(SELECT pg_relation_size(oid) / current_setting('block_size')::int FROM unnest(%s::oid[]) oid) s (blocks)",
            [[leaf.oid for leaf in self.relation.leaves]],
        )[0]
        if total <= min(PART_BLOCKS, _FEW_BLOCKS) or "Index Cond" in json.dumps(self._plan(days, connection)):
            return [scope]
        # A range applies to every partition at once, so grants on the parent are enough.
        readers = self.database.pool.size
        turns = math.ceil(total / PART_BLOCKS / readers)
        starts = range(0, largest, math.ceil(largest / (turns * readers)))
        ends = [f" AND ctid < '({start},0)'" for start in starts[1:]] + [""]
        return [f"{scope} AND ctid >= '({start},0)'{end}" for start, end in zip(starts, ends, strict=True)]

    def read(self, condition: str, connection: Connection | None = None) -> Iterator[pa.Table]:
        """The source's columns, as Postgres's text. With no `connection`, all the rows are read at once."""
        query = f"{self.select} WHERE {condition}"
        return self._copied(lambda connection: copy_rows(connection, query, self.layout.source_names), connection)

    def read_in_bulk(self, part: str, days: Days, connection: Connection | None = None) -> Iterator[pa.Table]:
        """The rows to store, from one of the `parts` of `days`. They are fit only for `convert`: some are decoded."""
        rows_of, fields = f"{self.relation.from_clause} WHERE {part}", fields_of(self.layout, self.relation)
        return self._copied(lambda connection: copy_binary(connection, rows_of, fields), connection)

    def _copied(
        self, copy: Callable[[Connection], Iterator[pa.Table]], connection: Connection | None
    ) -> Iterator[pa.Table]:
        def whole(borrowed: Connection) -> list[pa.Table]:
            return list(copy(borrowed))

        for rows in copy(connection) if connection else iter(self.database.briefly(whole)):
            if connection:
                self.database.right_of_way.give()
            if self.database.stop.is_set():
                raise StoppedError(f"Reading {self.layout.name} was stopped.")
            yield rows

    def fetch(self, keys: pa.Table) -> pa.Table:
        """The current rows under these keys, which are given as Postgres's text."""
        names, value_of = self.layout.key, self.layout.in_postgres
        empty = pa.schema(dict.fromkeys(self.layout.source_names, pa.string())).empty_table()

        def matching(fields: Iterable[str], types: Iterable[str]) -> pa.Table:
            lists = ", ".join(f"{_array_literal(keys[n])}::{type_}[]" for n, type_ in zip(names, types, strict=True))
            return pa.concat_tables([empty, *self.read(f"({', '.join(fields)}) IN (SELECT * FROM unnest({lists}))")])

        types = [self._key_type(column) for column in self.layout.key_columns]
        try:
            return matching(map(value_of, names), types)
        except TransientError:
            raise
        except TrueupError:
            # A stored key may be no value of its type any more, as an enum's old label is. No index serves this.
            texts = {column.name for column in self.layout.key_columns if column.kind == "text"}
            return matching(
                [f"concat({value_of(name)})" if name in texts else value_of(name) for name in names],
                ["text" if name in texts else type_ for name, type_ in zip(names, types, strict=True)],
            )

    def _key_type(self, column: Column) -> str:
        """The column's type as it is now, with no limit of length or precision: a cast to that would cut the key."""
        attribute = None if column.computed else self.relation.attribute(column.name)
        name = re.sub(r"\([-\d,]+\)", "", attribute.base_type if attribute else column.source_type)
        return _WIDEST.get(name, name)

    def is_small(self) -> bool:
        return self.relation.kind != "query" and self.database.is_small(self.relation.name)

    def scan(self, days: Days, consume: Consumer) -> None:
        if self.is_small():
            consume(self.read_in_bulk(self.within(days), days))
            return
        pool = self.database.pool
        with pool.connection() as first, self._in_snapshot(first):
            parts, snapshot = self.parts(days, first), first.value("SELECT pg_export_snapshot()")

            @contextmanager
            def helper(give_up: Callable[[], bool]) -> Iterator[Connection | None]:
                with pool.borrow(give_up) as connection, ExitStack() as transaction:
                    joined = None
                    with suppress(BusyError):  # the first connection reads the rest by itself
                        joined = connection and transaction.enter_context(self._in_snapshot(connection, snapshot))
                    yield joined

            lenders: list[Lender] = [lambda _: nullcontext(first), *[helper] * (pool.size - 1)]
            _share_out(lenders, parts, lambda connection, part: consume(self.read_in_bulk(part, days, connection)))

    def in_parallel(self, parts: Sequence[int], work: Callable[[Connection | None, int], None]) -> None:
        """A connection is borrowed for each part, so other tables get their turns."""
        if self.is_small():
            for part in parts:
                work(None, part)
        else:
            _share_out([self.database.pool.borrow] * self.database.pool.size, parts, work)

    @contextmanager
    def _in_snapshot(self, connection: Connection, snapshot: str | None = None) -> Iterator[Connection]:
        try:
            connection.rows("BEGIN ISOLATION LEVEL REPEATABLE READ")
            if snapshot:
                # Queueing behind DDL that itself waits for the first reader would block the table for good.
                connection.rows(f"SET TRANSACTION SNAPSHOT {pg_text(snapshot)}; SET LOCAL lock_timeout = '1s'")
            connection.rows(f"{self.select} LIMIT 0")
            yield connection
        finally:
            with suppress(TrueupError):
                connection.rows("ROLLBACK")


def _share_out(lenders: Sequence[Lender], parts: Sequence[T], work: Callable[[Connection, T], None]) -> None:
    """Each lender serves one thread, and the first serves this one."""
    waiting: queue.SimpleQueue[T] = queue.SimpleQueue()
    for part in parts:
        waiting.put(part)
    failed = threading.Event()

    def is_over() -> bool:
        return failed.is_set() or waiting.empty()

    def drain(lender: Lender) -> None:
        try:
            with suppress(queue.Empty):
                while not is_over():
                    with lender(is_over) as connection:
                        if not connection:
                            return
                        work(connection, waiting.get_nowait())
        except BaseException:
            failed.set()
            raise

    with ThreadPoolExecutor(len(lenders)) as threads:
        helpers = [threads.submit(drain, lender) for lender in lenders[1 : len(parts)]]
        drain(lenders[0])
        for helper in helpers:
            helper.result()


def _array_literal(texts: pa.ChunkedArray) -> str:
    escaped = pc.replace_substring_regex(texts.combine_chunks(), r'(["\\])', r"\\\1")
    quoted = pc.binary_join_element_wise('"', escaped, '"', "").fill_null("NULL")
    joined = pc.binary_join(pa.ListArray.from_arrays([0, len(quoted)], quoted), ",")[0].as_py()
    return pg_text(f"{{{joined}}}")
