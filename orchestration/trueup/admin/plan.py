"""`plan`: compares the declaration, the source and ch_ddl/, and works out the files to write."""

import re
import threading
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from trueup.admin import dbt_files
from trueup.admin.extracts import Extract, compile_extracts
from trueup.admin.resolve import Resolver
from trueup.days import days_ago, today
from trueup.errors import TransientError, TrueupError
from trueup.quoting import ch_name, ch_text, pg_name
from trueup.schema import record
from trueup.schema.changes import Step, steps
from trueup.schema.expressions import bare_code, without_comments
from trueup.schema.layout import Layout
from trueup.schema.migrations import numbered, read_migrations
from trueup.sources.postgres import catalog
from trueup.sources.postgres.catalog import Relation
from trueup.sources.postgres.safety import why_unreadable
from trueup.sources.postgres.source import PostgresSource
from trueup.store.client import ClickHouse
from trueup.workspace.declaration import suggestion
from trueup.workspace.folder import Workspace
from trueup.workspace.reader import read_text

_MOST_PARTITION_DAYS = 3650
_UNKNOWN_HISTORY_DAYS = 730


@dataclass(frozen=True)
class Plan:
    files: dict[Path, str | None]
    """What to write, in this order, or with None what to delete. Empty if all is up to date."""
    losses: list[str]

    def write(self) -> None:
        for path, text in self.files.items():
            if text is None:
                path.unlink()
            else:
                path.parent.mkdir(parents=True, exist_ok=True)
                draft = path.with_name(f".{path.name}.part")
                draft.write_text(text, encoding="utf-8")
                draft.replace(path)


def make_plan(workspace: Workspace) -> Plan:
    existing, before = read_migrations(workspace.ddl), record.read_record(workspace)
    old = before.tables if before else {}
    new: dict[str, Layout] = {}
    first_days = [before.first_day if before else today()]
    extracts = compile_extracts(workspace)
    for name in workspace.declaration.sources_in_use:
        source = PostgresSource(workspace, name, "", threading.Event())
        with closing(source.connection):
            for layout, relation in _resolved(workspace, source, old, extracts):
                new[layout.name] = layout
                if layout.time and (layout.name not in old or old[layout.name].time != layout.time):
                    first_days.append(_first_day(source, layout, relation))
    new = {name: new[name] for name in workspace.declaration.tables}
    _check_filters(workspace, [layout for name, layout in new.items() if layout != old.get(name)])
    todo: list[Step] = [step for name in old if name not in new for step in steps(old[name], None)]
    todo += [step for name, layout in new.items() for step in steps(old.get(name), layout)]
    after = record.Record(format=record.FORMAT, first_day=min(first_days), tables=new)
    files: dict[Path, str | None] = {workspace.ddl / m.name: f"{m.text}\n" for m in numbered(todo, existing)}
    if after != before:
        files[workspace.ddl / record.FILE_NAME] = after.text()
    for path, text in dbt_files.generated(workspace, list(new.values())).items():
        if text != (read_text(path) if path.exists() else None):
            files[path] = text
    return Plan(files, [step.loses for step in todo if step.loses])


def _resolved(
    workspace: Workspace, source: PostgresSource, old: dict[str, Layout], extracts: dict[str, Extract]
) -> Iterator[tuple[Layout, Relation]]:
    streamed: dict[int, Relation] = {}
    for name, table in workspace.declaration.tables.items():
        if table.source != source.name:
            continue
        relation = _relation(workspace, source, name, extracts)
        resolver = Resolver(workspace, name, relation, old.get(name))
        few_values = catalog.columns_with_few_values(source.connection, relation)
        layout = resolver.layout(few_values, source.connection.version)
        if why := why_unreadable(relation, layout.names, source.role):
            raise resolver.error(why, "from")
        if layout.streamed:
            streamed[relation.oid] = relation
            parts = {leaf.oid for each in streamed.values() if each.kind == "p" for leaf in each.leaves}
            if parts & streamed.keys() or any(each.parent in streamed for each in streamed.values()):
                raise resolver.error("a table and one of its partitions cannot both be streamed. Remove one", "from")
        yield layout, relation


def _relation(workspace: Workspace, source: PostgresSource, name: str, extracts: dict[str, Extract]) -> Relation:
    table = workspace.declaration.tables[name]
    path = ("tables", name, "extract" if table.extract else "from")
    try:
        if table.extract:
            return extracts[name].described(catalog.describe_query(source.connection, extracts[name].query))
        assert table.relation
        found = catalog.describe(source.connection, [table.relation])
    except TransientError:
        raise
    except TrueupError as error:
        raise workspace.file.error(path, str(error)) from None
    if not found:
        hint = suggestion(table.relation, [each[0] for each in catalog.user_tables(source.connection)])
        raise workspace.file.error(path, f"source {source.name} has no table {table.relation}. {hint}")
    return found[table.relation]


def _first_day(source: PostgresSource, layout: Layout, relation: Relation) -> date:
    """Where the table's history begins, if Postgres can say so quickly. It only sets Dagster's first partition."""
    time, floor = pg_name(layout.time or ""), days_ago(_MOST_PARTITION_DAYS)
    with suppress(TransientError), source.connection.briefly(seconds=3):
        found = source.connection.value(
            f"SELECT least(min({time})::date, current_date) FROM {relation.from_clause} WHERE {time} >= '{floor}'"
        )
        return found or today()
    return days_ago(_UNKNOWN_HISTORY_DAYS)


def _check_filters(workspace: Workspace, layouts: list[Layout]) -> None:
    """A `where` that ClickHouse cannot run would fail halfway through the migrations."""
    filters = [(each, name, r.where) for each in layouts for name, r in each.rollups.items() if r.where]
    if not filters:
        return
    clickhouse = ClickHouse(workspace.clickhouse(), workspace.database)
    for layout, name, where in filters:
        path, code = ("tables", layout.name, "rollups", name, "where"), bare_code(where)
        if ";" in code or "${" in where or re.search(r"\b(select|arrayjoin)\b", code, re.I):
            raise workspace.file.error(path, "write one condition on the row's own columns, with no subquery")
        row = ", ".join(
            f"materialize(defaultValueOfTypeName({ch_text(c.plain_type)})) AS {ch_name(c.name)}" for c in layout.columns
        )
        called = ", ".join(map(ch_text, ["", *re.findall(r"(\w+)\s*\(", code.lower())]))
        try:
            clickhouse.run(f"SELECT count() FROM (SELECT {row} FROM numbers(0)) WHERE ({without_comments(where)})")
            clickhouse.run(f"EXPLAIN AST SELECT {without_comments(where)}")
        except TransientError:
            raise
        except TrueupError as error:
            raise workspace.file.error(
                path, re.sub(r"[.:]? [Ii]n scope SELECT.*?(\. Maybe|$)", r"\1", str(error), flags=re.S)
            ) from None
        changing = clickhouse.rows(
            f"SELECT name FROM system.functions WHERE deterministic = 0 AND lower(name) IN ({called})"
        )
        if changing:
            raise workspace.file.error(
                path,
                f"{changing[0][0]}() can answer differently when a row is taken back. Filter on the view instead",
            )
