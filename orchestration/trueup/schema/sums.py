"""Metrics as sums that can be taken back, and those sums as finished metrics. Rollups and queries share this.

An exact distinct count is kept as more rows of sums, each with a signed count for one value.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from trueup.quoting import ch_name
from trueup.schema.layout import Layout
from trueup.schema.summaries import ROWS, Sum
from trueup.schema.types import FLOATS
from trueup.workspace.metrics import Aggregate

DISTINCT = "_tu_distinct"
"""0 on the rows that hold sums, else which distinct count the row belongs to."""
VALUE = "_tu_value"
_FLOAT_UNIT = 2**62  # floats are summed as whole multiples of 2^-62
_FLOAT_LIMIT = "1e45"  # 2^40 values of this size fit in 256 bits; beyond it a value counts as infinite

Total = Callable[[str], str]
"""The SQL that adds up the sum of this name."""


def stored_total(name: str) -> str:
    return f"sum({name})"


def ratio(parts: Sequence[str]) -> str:
    """One finished aggregate as it is, or two divided."""
    return parts[0] if len(parts) == 1 else f"toFloat64({parts[0]}) / nullIf(toFloat64({parts[1]}), 0)"


class Sums:
    def __init__(self, layout: Layout, aggregates: Iterable[Aggregate]) -> None:
        self._layout, aggregates = layout, list(aggregates)

        def columns_under(*functions: str) -> list[str]:
            """Sorted, so that renaming or reordering metrics leaves the state as it is."""
            return sorted({each.column for each in aggregates if each.column and each.function in functions})

        self.distinct = columns_under("count_distinct")
        self._counted = columns_under("count", "sum", "avg")
        self._summed = columns_under("sum", "avg")

    def can_answer(self, aggregate: Aggregate) -> bool:
        kept: dict[str, Sequence[str | None]] = {
            "count": [None, *self._counted],
            "sum": self._summed,
            "avg": self._summed,
            "count_distinct": self.distinct,
        }
        return aggregate.column in kept.get(aggregate.function, [])

    def terms(self) -> list[Sum]:
        sums = [each for name in self._counted for each in self._terms_of(name)]
        if self.distinct:
            sums = [replace(each, term=f"{each.term} * (_tu_copy = 0)") for each in sums]
        return [Sum(ROWS, "Int64", "1"), *sums]

    def array_join(self) -> str | None:
        """Gives each raw row one more copy for each distinct count that it has a value for."""
        if not self.distinct:
            return None
        present = ", ".join(f"isNotNull({ch_name(name)})" for name in self.distinct)
        return f"arrayFilter((_tu_n, _tu_has) -> _tu_has, range({len(self.distinct) + 1}), [1, {present}]) AS _tu_copy"

    def distinct_groups(self) -> dict[str, str]:
        if not self.distinct:
            return {}
        cases = "".join(
            f"_tu_copy = {n}, ifNull(toString({self.countable(name)}), ''), " for n, name in enumerate(self.distinct, 1)
        )
        return {DISTINCT: "toInt16(_tu_copy)", VALUE: f"multiIf({cases}'')"}

    def countable(self, name: str) -> str:
        """The column, with -0 made 0."""
        return ch_name(name) + (" + 0" if self._layout.column(name).kind in FLOATS else "")

    def _terms_of(self, name: str) -> list[Sum]:
        column, n, value = self._layout.column(name), self._counted.index(name), ch_name(name)
        sums = [Sum(f"_tu_count_{n}", "Int64", f"isNotNull({value})", name)]
        if name not in self._summed:
            return sums
        value = f"ifNull({value}, 0)" if column.nullable else value
        if column.kind == "decimal":
            wide = f"Decimal(76, {column.scale})"
            return [*sums, Sum(f"_tu_sum_{n}", wide, f"CAST({value} AS {wide})", name)]
        if column.kind not in FLOATS:
            return [*sums, Sum(f"_tu_sum_{n}", "Int128", f"toInt128({value})", name)]
        finite = f"if(abs({value}) < {_FLOAT_LIMIT}, toFloat64({value}), 0)"
        fixed = f"toInt256(trunc({finite})) * {_FLOAT_UNIT} + toInt64(({finite} - trunc({finite})) * {_FLOAT_UNIT})"
        return [
            *sums,
            Sum(f"_tu_sum_{n}", "Int256", f"({fixed})", name),
            # NaN counts as both infinities, which is also what makes a sum NaN.
            Sum(f"_tu_high_{n}", "Int64", f"(isNaN({value}) OR {value} >= {_FLOAT_LIMIT})", name),
            Sum(f"_tu_low_{n}", "Int64", f"(isNaN({value}) OR {value} <= -{_FLOAT_LIMIT})", name),
        ]

    def type(self, aggregate: Aggregate) -> str:
        if aggregate.function.startswith("count"):
            return "Int64"
        column = self._layout.column(aggregate.column or "")
        if aggregate.function == "avg" or column.kind in FLOATS:
            return "Nullable(Float64)"
        if column.kind == "decimal":
            return f"Nullable(Decimal({38 if column.precision <= 26 else 76}, {column.scale}))"
        return "Nullable(Int128)" if column.kind == "int64" else "Nullable(Int64)"

    def finished(self, aggregate: Aggregate, total: Total = stored_total) -> str:
        """If there are distinct counts, the rows must already be netted to one for each value."""
        if aggregate.column is None:
            return f"sumIf({ROWS}, {DISTINCT} = 0)" if self.distinct else total(ROWS)
        if aggregate.function == "count_distinct":
            return f"toInt64(countIf({DISTINCT} = {self.distinct.index(aggregate.column) + 1} AND {ROWS} > 0))"
        n = self._counted.index(aggregate.column)
        count = total(f"_tu_count_{n}")
        if aggregate.function == "count":
            return count
        value = total(f"_tu_sum_{n}")
        if self._layout.column(aggregate.column).kind in FLOATS:
            specials = f"if({total(f'_tu_high_{n}')} > 0, inf, 0) + if({total(f'_tu_low_{n}')} > 0, -inf, 0)"
            value = f"(toFloat64({value}) / {_FLOAT_UNIT} + {specials})"
        if aggregate.function == "avg":
            return f"toFloat64({value}) / nullIf({count}, 0)"
        return f"if({count} = 0, NULL, accurateCast({value}, '{self.type(aggregate)}'))"
