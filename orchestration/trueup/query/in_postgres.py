"""The same question in Postgres's SQL, as an application would ask it."""

from collections.abc import Mapping
from dataclasses import replace

from trueup.query.question import Breakdown, Metric, Question
from trueup.quoting import pg_name, pg_text
from trueup.schema.conditions import Condition
from trueup.schema.layout import Layout
from trueup.schema.measures import Measure, is_money
from trueup.schema.ranks import FLOAT_POWERS
from trueup.schema.types import FLOATS, Column

_OWN = "own"


def postgres_sql(question: Question, relations: Mapping[str, str], digits: Mapping[str, int]) -> str:
    """`relations` has a FROM item for each table. `digits` says how the other side rounds."""
    scope = question.scope
    aliases = {name: f"link{n}" for n, name in enumerate(question.links)}
    conditions = [_condition(each, _OWN) for each in scope.conditions]
    conditions += [_condition(each, aliases[link.name]) for link, each in scope.linked]
    groups = [_breakdown(each, n, aliases) for n, each in enumerate(question.by)]
    if question.every:
        groups.insert(0, _bucket(question))
    fields = [*groups, *(_metric(metric, digits) for metric in question.metrics)]
    listed = ", ".join(f"{sql} AS c{n}" for n, sql in enumerate(fields))
    grouping = f" GROUP BY {', '.join(str(n + 1) for n in range(len(groups)))}" if groups else ""
    sql = f"SELECT {listed} FROM {_rows(question, relations, aliases)} WHERE {' AND '.join(conditions) or 'true'}"
    sql += grouping
    if not question.top:
        return sql
    if not question.every:
        ties = [f"c{n}" + ' COLLATE "C"' * (each.column.kind == "text") for n, each in enumerate(question.by)]
        return (
            f"SELECT * FROM ({sql}) a ORDER BY c{len(groups)} DESC NULLS LAST, {', '.join(ties)} LIMIT {question.top}"
        )
    best = postgres_sql(replace(question, every=None, metrics=question.metrics[:1]), relations, digits)
    same = " AND ".join(f"a.c{n + 1} IS NOT DISTINCT FROM best.c{n}" for n in range(len(question.by)))
    return f"WITH best AS MATERIALIZED ({best}) SELECT a.* FROM ({sql}) a JOIN best ON {same}"


def _rows(question: Question, relations: Mapping[str, str], aliases: Mapping[str, str]) -> str:
    def stored(layout: Layout, alias: str) -> str:
        """By name, as the role may not be allowed to read the other columns."""
        return f"(SELECT {', '.join(map(pg_name, layout.names))} FROM {relations[layout.name]}) AS {alias}"

    rows = stored(question.scope.layout, _OWN)
    for name, link in question.links.items():
        pairs = zip(link.by, link.table.key_columns, strict=True)
        same = [f"{_column(own, _OWN)} = {_column(key, aliases[name])}" for own, key in pairs]
        same += [_condition(each, aliases[name]) for each in link.visible]
        rows += f" LEFT JOIN {stored(link.table, aliases[name])} ON {' AND '.join(same)}"
    for n, each in enumerate(question.by):
        if each.stored.array:
            rows += f" CROSS JOIN LATERAL (SELECT DISTINCT unnest({_column(each.stored, _OWN)}) AS element) AS each{n}"
    return rows


def _bucket(question: Question) -> str:
    assert question.scope.time
    time, zone = f"{_column(question.scope.time, _OWN)}::timestamptz", pg_text(str(question.scope.zone))
    if question.every != "15m":
        return f"date_trunc('{question.every}', {time}, {zone})"
    past = f"extract(minute FROM {time} AT TIME ZONE {zone})::int % 15"
    return f"date_trunc('minute', {time}, {zone}) - {past} * interval '1 minute'"


def _breakdown(breakdown: Breakdown, n: int, aliases: Mapping[str, str]) -> str:
    if breakdown.stored.array:
        return f"each{n}.element"
    return _column(breakdown.stored, aliases[breakdown.link.name] if breakdown.link else _OWN)


def _column(column: Column, alias: str) -> str:
    """What Trueup stores as text is compared as text."""
    as_text = column.kind == "text" and not column.source_type.startswith(("text", "character varying"))
    name = f"{alias}.{pg_name(column.name)}"
    if as_text and column.array:
        return f"{name}::text[]"
    return f"CASE WHEN num_nonnulls({name}) = 1 THEN format('%s', {name}) END" if as_text else name


def _condition(condition: Condition, alias: str) -> str:
    column, operator = condition.column, condition.operator
    prefix = "\\x" if column.kind == "bytes" else ""
    name, values = _column(column, alias), [pg_text(prefix + value) for value in condition.values]
    if operator.endswith("null"):
        return f"{name} {operator}"
    if operator.endswith("in"):
        if not values:
            return f"{name} IS NOT NULL" if operator == "not in" else "false"
        return f"{name} {operator} ({', '.join(values)})"
    if operator == "contains":
        return f"{values[0]} = ANY({name})" if column.array else f"strpos({name}, {values[0]}) > 0"
    bytewise = ' COLLATE "C"' if column.kind == "text" and operator not in ("=", "!=") else ""
    return f"{name}{bytewise} {operator} {values[0]}"


def _metric(metric: Metric, digits: Mapping[str, int]) -> str:
    parts = [_aggregate(part, digits) for part in metric.parts]
    sql = parts[0] if len(parts) == 1 else f"({parts[0]})::float8 / nullif(({parts[1]})::float8, 0)"
    if metric.column.kind == "float32":
        return f"({sql})::float4"
    return f"({sql})::float8" if metric.column.kind == "float64" else sql


def _aggregate(measure: Measure, digits: Mapping[str, int]) -> str:
    conditions = " AND ".join(_condition(each, _OWN) for each in measure.operand.conditions)
    only = f" FILTER (WHERE {conditions})" if conditions else ""
    if not (column := measure.operand.column):
        return f"count(*){only}"
    value = _column(column, _OWN)
    if measure.ranks and column.name in digits:
        value = _rounded(value, column, digits[column.name])
    if measure.function == "quantile":
        return f"percentile_cont({measure.level}) WITHIN GROUP (ORDER BY {value}){only}"
    if measure.function == "count_distinct":
        return f"count(DISTINCT {value}){only}"
    if measure.function in ("sum", "avg") and is_money(column):
        value = f"{_OWN}.{pg_name(column.name)}::numeric"
    elif measure.function in ("sum", "avg"):
        value += {"float32": "::float8", "bool": "::int"}.get(column.kind, "")
    elif column.kind == "text":
        value += ' COLLATE "C"'
    return f"{measure.function}({value}){only}"


def _rounded(value: str, column: Column, digits: int) -> str:
    if column.kind not in FLOATS:
        exponent = f"floor(log(abs({value}::numeric) * 1.{'0' * 80}))::int"  # the zeros make the logarithm exact enough
        nearest = f"CASE WHEN {value} = 0 THEN 0 ELSE round({value}::numeric, {digits - 1} - {exponent}) END"
        return nearest if column.kind == "decimal" else f"({nearest})::int8"
    size, lead = f"abs({value}::float8)", 10 ** (digits - 1)
    powers = f"'{{{','.join(f'1e{n}' for n in FLOAT_POWERS)}}}'::float8[]"
    power = f"({powers})[width_bucket({size}, {powers})]"
    up, down = f"greatest(round({lead} / {power}), 1)", f"greatest(round({power} / {lead}), 1)"
    nearest = f"floor({size} * {up} / {down} + 0.5) * {down} / {up} * sign({value})"
    within = f"{size} >= 1e{FLOAT_POWERS.start} AND {size} < 1e{FLOAT_POWERS.stop}"
    return f"(CASE WHEN {within} THEN {nearest} ELSE {value} END)::{'float4' if column.kind == 'float32' else 'float8'}"
