"""The statements that take ClickHouse from one layout of a table to another."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from trueup.quoting import ch_name
from trueup.schema import ddl
from trueup.schema.layout import Layout
from trueup.schema.rollups import summaries
from trueup.schema.summaries import Summary
from trueup.schema.types import INTEGERS, Column


@dataclass(frozen=True)
class Step:
    title: str
    sql: str
    loses: str | None = None
    """What this destroys that the source may not be able to give back."""


def steps(old: Layout | None, new: Layout | None) -> list[Step]:
    if old and new and not _needs_rebuild(old, new):
        return list(_altered(old, new))
    return [*(_dropped(old, for_good=not new) if old else ()), *(_created(new) if new else ())]


def _created(layout: Layout) -> Iterator[Step]:
    yield Step(f"create {layout.raw}", ddl.raw_table(layout))
    yield Step(f"create {layout.name}", ddl.table_view(layout))
    for summary in summaries(layout):
        yield from _summary_created(layout, summary)


def _summary_created(layout: Layout, summary: Summary) -> Iterator[Step]:
    yield Step(f"create {summary.name} state", ddl.summary_table(summary))
    yield Step(f"create {summary.name} feed", ddl.summary_feed(layout, summary))
    if summary.is_rollup:
        yield Step(f"create {summary.name}", ddl.rollup_view(layout, summary.name))


def _dropped(layout: Layout, *, for_good: bool) -> Iterator[Step]:
    for summary in summaries(layout):
        yield from _summary_dropped(layout, summary)
    yield Step(f"drop {layout.name}", f"DROP VIEW IF EXISTS {ddl.named(layout.name)}")
    loses = None
    if for_good:
        loses = f"the stored rows of {layout.name}"
    elif layout.source_retention_days:
        loses = f"the rows of {layout.name} that the source has pruned"
    yield Step(f"drop {layout.raw}", f"DROP TABLE IF EXISTS {ddl.named(layout.raw)} SYNC", loses)


def _summary_dropped(layout: Layout, summary: Summary) -> Iterator[Step]:
    loses = None
    if summary.is_rollup:
        yield Step(f"drop {summary.name}", f"DROP VIEW IF EXISTS {ddl.named(summary.name)}")
        loses = f"the sealed days of {summary.name}" if layout.retention_days else None
    yield Step(f"drop {summary.name} feed", f"DROP VIEW IF EXISTS {ddl.named(summary.feed)} SYNC")
    yield Step(f"drop {summary.name} state", f"DROP TABLE IF EXISTS {ddl.named(summary.table)} SYNC", loses)


def _needs_rebuild(old: Layout, new: Layout) -> bool:
    """ClickHouse cannot change how a table is sorted or split, and converts only some columns safely."""
    if (old.key, old.order_by, old.time, old.partition_by) != (
        new.key,
        new.order_by,
        new.time,
        new.partition_by,
    ):
        return True
    return any(
        name in (*new.order_by, new.time) or not _widens(before, after) for name, before, after in _retyped(old, new)
    )


def _retyped(old: Layout, new: Layout) -> list[tuple[str, Column, Column]]:
    kept = [(name, old.column(name), new.column(name)) for name in new.names if name in old.names]
    return [(name, before, after) for name, before, after in kept if before.stored_type != after.stored_type]


def _widens(before: Column, after: Column) -> bool:
    if before.nullable and not before.array and not after.nullable:
        return False
    if after.kind == "text" and not after.array:
        return True
    if before.array != after.array:
        return False
    if before.kind in INTEGERS and after.kind in INTEGERS:
        return INTEGERS.index(before.kind) <= INTEGERS.index(after.kind)
    whole_digits_kept = after.precision - after.scale >= before.precision - before.scale
    return before.kind == after.kind and after.scale >= before.scale and whole_digits_kept


def _altered(old: Layout, new: Layout) -> Iterator[Step]:
    before = {summary.table: summary for summary in summaries(old)}
    after = {summary.table: summary for summary in summaries(new)}
    kept = {name for name in before.keys() & after.keys() if _state(before[name]) == _state(after[name])}
    for name, summary in before.items():
        if name not in kept:
            yield from _summary_dropped(old, summary)
    yield from _columns_altered(old, new)
    if ddl.table_view(old) != ddl.table_view(new) or _retyped(old, new):  # a view keeps the types it was made with
        yield Step(f"replace {new.name}", ddl.table_view(new))
    yield from _ttl_altered(new.name, new.raw, ddl.raw_ttl(old), ddl.raw_ttl(new))
    for name, summary in after.items():
        if name not in kept:
            yield from _summary_created(new, summary)
            continue
        if ddl.summary_feed(old, before[name]) != ddl.summary_feed(new, summary):
            yield Step(f"drop {summary.name} feed", f"DROP VIEW IF EXISTS {ddl.named(summary.feed)} SYNC")
            yield Step(f"create {summary.name} feed", ddl.summary_feed(new, summary))
        if summary.is_rollup and ddl.rollup_view(old, summary.name) != ddl.rollup_view(new, summary.name):
            yield Step(f"replace {summary.name}", ddl.rollup_view(new, summary.name))
        yield from _ttl_altered(summary.name, name, ddl.summary_ttl(before[name]), ddl.summary_ttl(summary))


def _state(summary: Summary) -> object:
    """What the stored sums mean. While this stays the same they can be kept."""
    table = ddl.summary_table(replace(summary, retention_days=None))
    return table, summary.expressions, summary.where, summary.array_join, [s.of for s in summary.sums]


def _columns_altered(old: Layout, new: Layout) -> Iterator[Step]:
    alter = f"ALTER TABLE {ddl.named(new.raw)}"
    for column in new.columns:
        if column.name not in old.names:
            sql = f"{alter} ADD COLUMN IF NOT EXISTS {ddl.column_definition(column)}"
            yield Step(f"add {new.name} {column.name}", sql)
    for name, _, column in _retyped(old, new):
        yield Step(f"retype {new.name} {name}", f"{alter} MODIFY COLUMN {ddl.column_definition(column)}")
    for name in old.names:
        if name not in new.names:
            sql = f"{alter} DROP COLUMN IF EXISTS {ch_name(name)}"
            yield Step(f"drop {new.name} {name}", sql, f"the stored values of {new.name}.{name}")


def _ttl_altered(title: str, table: str, before: str | None, after: str | None) -> Iterator[Step]:
    if before != after:
        change = f"MODIFY TTL {after}" if after else "REMOVE TTL"
        yield Step(f"retention of {title}", f"ALTER TABLE {ddl.named(table)} {change}")
