"""Checks a table's rollups against its columns, or says which line is at fault."""

import re
from collections.abc import Mapping

from trueup.admin.resolve_columns import StoredColumns
from trueup.errors import TransientError, TrueupError
from trueup.quoting import ch_name, ch_text
from trueup.schema.expressions import bare_code, without_comments
from trueup.schema.layout import Layout
from trueup.schema.types import NUMBERS
from trueup.store.client import ClickHouse
from trueup.workspace.declaration import Table
from trueup.workspace.folder import Workspace
from trueup.workspace.metrics import parse_metric


def check_rollups(table: Table, columns: StoredColumns) -> None:
    for name in table.rollups:
        _check_rollup(table, columns, name)


def _check_rollup(table: Table, columns: StoredColumns, name: str) -> None:
    rollup, path = table.rollups[name], ("rollups", name)
    dimensions = [*filter(None, [table.tenant]), *rollup.by]
    columns.scalars(rollup.by, *path, "by")
    if "bucket" in dimensions:
        raise columns.error("a rollup's time column is named bucket, so it cannot also group by one", *path, "by")
    for metric, text in rollup.metrics.items():
        here = (*path, "metrics", metric)
        if metric in ("bucket", *dimensions):
            raise columns.error("the rollup already has a column of this name. Rename the metric", *here)
        for aggregate in parse_metric(text):
            for column in columns.scalars(filter(None, [aggregate.column]), *here):
                if aggregate.function in ("sum", "avg") and column.kind not in NUMBERS:
                    raise columns.error(f"{column.name!r} is stored as {column.element_type}, not as a number", *here)


def check_planned(workspace: Workspace, old: Mapping[str, Layout], new: Mapping[str, Layout]) -> None:
    """What can be checked only once every table is resolved."""
    _check_filters(workspace, [layout for name, layout in new.items() if layout != old.get(name)])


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
        called = dict.fromkeys(re.findall(r"(\w+)\s*\(", code))
        try:
            clickhouse.run(f"SELECT count() FROM (SELECT {row} FROM numbers(0)) WHERE ({without_comments(where)})")
            clickhouse.run(f"EXPLAIN AST SELECT {without_comments(where)}")
        except TransientError:
            raise
        except TrueupError as error:
            raise workspace.file.error(
                path, re.sub(r"[.:]? [Ii]n scope SELECT.*?(\. Maybe|$)", r"\1", str(error), flags=re.S)
            ) from None
        if changing := next(filter(clickhouse.server.can_change, called), None):
            raise workspace.file.error(
                path, f"{changing}() can answer differently when a row is taken back. Filter on the view instead"
            )
