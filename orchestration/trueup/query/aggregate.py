"""The SQL for a question on each route."""

from dataclasses import replace

import pyarrow as pa

from trueup.query.buckets import bucket_sql
from trueup.query.question import Question
from trueup.query.routes import Route
from trueup.query.statement import Statement
from trueup.quoting import ch_name
from trueup.schema.summaries import ROWS
from trueup.schema.sums import DISTINCT, VALUE, Sums, ratio
from trueup.schema.types import Column
from trueup.workspace.metrics import Aggregate


def aggregate(statement: Statement, question: Question, route: Route) -> pa.Table:
    """Only groups that have rows. With `top`, ranked by the first metric over the whole range."""
    groups = [f"_tu_{n}" for n in range(len(question.groups))]
    sql = _select(statement, question, route)
    if question.top and question.every:
        ranking = replace(question, every=None, metrics=question.metrics[:1])
        best = f"SELECT {', '.join(groups[:-1])} FROM ({_ranked(_select(statement, ranking, route), ranking)})"
        sql = f"SELECT * FROM ({sql}) WHERE ({', '.join(groups[1:])}) IN ({best})"
    if question.top and not question.every:
        sql = _ranked(sql, question)
    elif groups:
        sql += f"\nORDER BY {', '.join(groups)}"
    return statement.run(sql, question.columns)


def _ranked(sql: str, question: Question) -> str:
    ties = ", ".join(f"_tu_{n}" for n in range(len(question.by)))
    return f"{sql}\nORDER BY _tu_{len(question.by)} DESC NULLS LAST, {ties} LIMIT {question.top}"


def _select(statement: Statement, question: Question, route: Route) -> str:
    layout, scope, table = question.scope.layout, question.scope, statement.clickhouse.table
    asked = [each for each in question.aggregates if not (route.final and each.function == "count_distinct")]
    sums, time, only = Sums(layout, asked), scope.time, []
    counts_distinct = bool(sums.distinct)
    if route.rollup:
        summary, sums = route.rollup.summary(), route.rollup.sums
        rows, time, added = table(summary.table), summary.time, {each.name: each.name for each in summary.sums}
        spread = {name: name for name in (DISTINCT, VALUE) if sums.distinct}
        if sums.distinct:
            kinds = {sums.distinct.index(e.column or "") + 1 for e in asked if e.function == "count_distinct"}
            only = [f"{DISTINCT} IN ({', '.join(map(str, sorted({0, *kinds})))})"]
    else:
        rows = table(layout.raw) + (" FINAL" if route.final else "")
        rows += f" ARRAY JOIN {sums.array_join()}" if sums.distinct else ""
        added = {each.name: "_sign" if each.name == ROWS else f"{each.term} * _sign" for each in sums.terms()}
        spread, only = sums.distinct_groups(), ["_sign = 1"] if route.final else []
    rows += f"\nWHERE {statement.where([*scope.filters, *(scope.bounds(time) if time else ())], *only)}"
    groups = [bucket_sql(time, question.every, scope.zone)] if question.every and time else []
    groups += [ch_name(column.name) for column in question.by]

    if counts_distinct:  # first net the rows to one for each value
        inner = [
            *(f"{sql} AS _tu_g{n}" for n, sql in enumerate(groups)),
            *(_as(sql, name) for name, sql in spread.items()),
        ]
        groups = [f"_tu_g{n}" for n in range(len(groups))]
        netted = ", ".join([*inner, *(f"sum({sql}) AS {name}" for name, sql in added.items())])
        rows = f"(SELECT {netted}\nFROM {rows}\nGROUP BY {', '.join([*groups, *spread])})"
        added = {name: name for name in added}

    def finished(part: Aggregate) -> str:
        return (route.final and _exact(part, sums)) or sums.finished(part, lambda name: f"sum({added[name]})")

    fields = [*groups, *(ratio(list(map(finished, metric.parts))) for metric in question.metrics)]
    listed = ",\n    ".join(
        f"{_typed(sql, c)} AS _tu_{n}" for n, (sql, c) in enumerate(zip(fields, question.columns, strict=True))
    )
    grouping = f"\nGROUP BY {', '.join(groups)} HAVING {finished(Aggregate('count'))} != 0" if groups else ""
    return f"SELECT\n    {listed}\nFROM {rows}{grouping}"


def _as(sql: str, name: str) -> str:
    return name if sql == name else f"{sql} AS {name}"


def _typed(sql: str, column: Column) -> str:
    if column.name == "bucket" and not column.source_type:
        return sql
    if column.kind == "decimal" and not column.scale:
        sql = f"toString({sql})"  # a sum of bigints is an Int128, which neither Arrow nor CAST makes a decimal of
    as_sent = column.model_copy(update={"kind": "text"}) if column.kind == "uuid" else column
    return f"CAST({sql} AS {as_sent.plain_type})"


def _exact(part: Aggregate, sums: Sums) -> str | None:
    """What cannot be made of signed sums, or need not be once FINAL has left only current rows."""
    name = ch_name(part.column or "")
    if part.function in ("min", "max"):
        return f"{part.function}OrNull({name})"
    if part.function == "quantile":
        return f"quantileExactInclusiveOrNull({part.level})(toFloat64({name}))"
    return f"uniqExact({sums.countable(part.column or '')})" if part.function == "count_distinct" else None
