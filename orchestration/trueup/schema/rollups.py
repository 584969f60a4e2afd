"""Turns a declared rollup into sums that can be taken back, and those sums into finished metrics.

Exact distinct counts live in the same state table, as rows that hold a signed count for one value.
"""

from dataclasses import replace

from trueup.quoting import ch_name, ch_names
from trueup.schema.expressions import unexpired, without_comments
from trueup.schema.layout import Layout
from trueup.schema.summaries import ROWS, Sum, Summary, lookups
from trueup.schema.types import FLOATS, Column
from trueup.workspace.metrics import Aggregate, parse_metric

BUCKET = "_tu_bucket"
_DISTINCT = "_tu_distinct"  # 0 on the rows that hold sums, else which distinct count the row belongs to
_VALUE = "_tu_value"
_MICROSECONDS = {"minute": 60_000_000, "hour": 3_600_000_000, "day": 86_400_000_000}
_FLOAT_UNIT = 2**62  # floats are summed as whole multiples of 2^-62
_FLOAT_LIMIT = "1e45"  # 2^40 values of this size fit in 256 bits; beyond it a value counts as infinite


def summaries(layout: Layout) -> list[Summary]:
    return lookups(layout) + rollups(layout)


def rollups(layout: Layout) -> list[Summary]:
    return [RollupSql(layout, name).summary() for name in layout.rollups]


class RollupSql:
    def __init__(self, layout: Layout, name: str) -> None:
        assert layout.time
        self._layout, self._name, self._rollup = layout, name, layout.rollups[name]
        self._time = layout.column(layout.time)
        self._metrics = {metric: parse_metric(text) for metric, text in self._rollup.metrics.items()}
        self.dimensions = list(dict.fromkeys([*filter(None, [layout.tenant]), *self._rollup.by]))
        self._distinct = self._columns_under("count_distinct")
        self._counted = self._columns_under("count", "sum", "avg")
        self._summed = self._columns_under("sum", "avg")

    def _columns_under(self, *functions: str) -> list[str]:
        """Sorted, so that renaming or reordering metrics leaves the state as it is."""
        used = [aggregate for metric in self._metrics.values() for aggregate in metric]
        return sorted({each.column for each in used if each.column and each.function in functions})

    def summary(self) -> Summary:
        bucket = Column(name=BUCKET, source_type="", kind="timestamptz", nullable=self._time.nullable)
        dimensions = [self._layout.column(name) for name in self.dimensions]
        tenants = int(bool(self._layout.tenant))
        groups = [*dimensions[:tenants], bucket, *dimensions[tenants:]]
        expressions = {BUCKET: self._bucket()}
        sums = [each for name in self._counted for each in self._sums(name)]
        array_join = None
        if self._distinct:
            kind = Column(name=_DISTINCT, source_type="", kind="int16")
            groups = [kind, *groups, Column(name=_VALUE, source_type="", kind="text")]
            present = ", ".join(f"isNotNull({ch_name(name)})" for name in self._distinct)
            array_join = (
                f"arrayFilter((_tu_n, _tu_has) -> _tu_has, range({len(self._distinct) + 1}), "
                f"[1, {present}]) AS _tu_copy"
            )
            cases = "".join(f"_tu_copy = {n}, {self._spelled(c)}, " for n, c in enumerate(self._distinct, 1))
            expressions |= {_DISTINCT: "toInt16(_tu_copy)", _VALUE: f"multiIf({cases}'')"}
            sums = [replace(each, term=f"{each.term} * (_tu_copy = 0)") for each in sums]
        return Summary(
            name=self._name,
            table=f"_tu_rollup_{self._name}",
            is_rollup=True,
            groups=tuple(groups),
            expressions=expressions,
            sums=(Sum(ROWS, "Int64", "1"), *sums),
            time=bucket,
            retention_days=self._rollup.retention_days,
            where=self._rollup.where and without_comments(self._rollup.where),
            array_join=array_join,
        )

    def _bucket(self) -> str:
        """Plain arithmetic, because toStartOfHour and its kin wrap outside 1970-2105."""
        time = ch_name(self._time.name)
        if self._time.kind == "date":
            return f"toDateTime64({time}, 6, 'UTC')"
        micros = f"toUnixTimestamp64Micro({time})"
        floor = f"{micros} - positiveModulo({micros}, {_MICROSECONDS[self._rollup.grain]})"
        return f"fromUnixTimestamp64Micro(toInt64({floor}), 'UTC')"

    def _spelled(self, name: str) -> str:
        column = self._layout.column(name)
        value = ch_name(name) + (" + 0" if column.kind in FLOATS and not column.array else "")  # -0 is 0
        return f"ifNull(toString({value}), '')"

    def _sums(self, name: str) -> list[Sum]:
        column, n, value = self._layout.column(name), self._counted.index(name), ch_name(name)
        sums = [Sum(f"_tu_count_{n}", "Int64", f"isNotNull({value})", of=name)]
        if name not in self._summed:
            return sums
        value = f"ifNull({value}, 0)" if column.nullable else value
        if column.kind == "decimal":
            wide = f"Decimal(76, {column.scale})"
            return [*sums, Sum(f"_tu_sum_{n}", wide, f"CAST({value} AS {wide})")]
        if column.kind not in FLOATS:
            return [*sums, Sum(f"_tu_sum_{n}", "Int128", f"toInt128({value})")]
        finite = f"if(abs({value}) < {_FLOAT_LIMIT}, toFloat64({value}), 0)"
        fixed = f"toInt256(trunc({finite})) * {_FLOAT_UNIT} + toInt64(({finite} - trunc({finite})) * {_FLOAT_UNIT})"
        return [
            *sums,
            Sum(f"_tu_sum_{n}", "Int256", f"({fixed})"),
            # NaN counts as both infinities, which is also what makes a sum NaN.
            Sum(f"_tu_high_{n}", "Int64", f"(isNaN({value}) OR {value} >= {_FLOAT_LIMIT})"),
            Sum(f"_tu_low_{n}", "Int64", f"(isNaN({value}) OR {value} <= -{_FLOAT_LIMIT})"),
        ]

    def view(self, database: str) -> str:
        summary = self.summary()
        assert summary.time
        groups = ch_names([BUCKET, *self.dimensions])
        rows = f"{database}.{ch_name(summary.table)}"
        if summary.retention_days:
            rows += f"\nWHERE {unexpired(summary.time, summary.retention_days)}"
        if self._distinct:
            sums = ", ".join(f"sum({each.name}) AS {each.name}" for each in summary.sums)
            rows = f"(\nSELECT {summary.group_names}, {sums}\nFROM {rows}\nGROUP BY {summary.group_names}\n)"
        fields = [f"{BUCKET} AS bucket", *map(ch_name, self.dimensions)]
        fields += [f"{self._metric(metric)} AS {ch_name(name)}" for name, metric in self._metrics.items()]
        return (
            "SELECT\n    " + ",\n    ".join(fields) + f"\nFROM {rows}\nGROUP BY {groups}\n"
            f"HAVING {self._finished(Aggregate('count'))} != 0"
        )

    def metric_types(self) -> dict[str, str]:
        return {
            name: self._type(metric[0]) if len(metric) == 1 else "Nullable(Float64)"
            for name, metric in self._metrics.items()
        }

    def _type(self, aggregate: Aggregate) -> str:
        if aggregate.function.startswith("count"):
            return "Int64"
        column = self._layout.column(aggregate.column or "")
        if aggregate.function == "avg" or column.kind in FLOATS:
            return "Nullable(Float64)"
        if column.kind == "decimal":
            return f"Nullable(Decimal({38 if column.precision <= 26 else 76}, {column.scale}))"
        return "Nullable(Int128)" if column.kind == "int64" else "Nullable(Int64)"

    def _metric(self, metric: tuple[Aggregate, ...]) -> str:
        if len(metric) == 1:
            return self._finished(metric[0])
        return f"toFloat64({self._finished(metric[0])}) / nullIf(toFloat64({self._finished(metric[1])}), 0)"

    def _finished(self, aggregate: Aggregate) -> str:
        if aggregate.column is None:
            return f"sumIf({ROWS}, {_DISTINCT} = 0)" if self._distinct else f"sum({ROWS})"
        if aggregate.function == "count_distinct":
            which = self._distinct.index(aggregate.column) + 1
            return f"toInt64(countIf({_DISTINCT} = {which} AND {ROWS} > 0))"
        n = self._counted.index(aggregate.column)
        count, total = f"sum(_tu_count_{n})", f"sum(_tu_sum_{n})"
        if aggregate.function == "count":
            return count
        if self._layout.column(aggregate.column).kind in FLOATS:
            specials = f"if(sum(_tu_high_{n}) > 0, inf, 0) + if(sum(_tu_low_{n}) > 0, -inf, 0)"
            total = f"(toFloat64({total}) / {_FLOAT_UNIT} + {specials})"
        if aggregate.function == "avg":
            return f"toFloat64({total}) / nullIf({count}, 0)"
        return f"if({count} = 0, NULL, accurateCast({total}, '{self._type(aggregate)}'))"
