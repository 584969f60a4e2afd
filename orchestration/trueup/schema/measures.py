"""Aggregates that have been checked against a table's columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import tzinfo

from trueup.errors import TrueupError
from trueup.schema.conditions import Condition, condition_of
from trueup.schema.types import NUMBERS, TIMES, Column
from trueup.workspace.metrics import RANKING, Aggregate


@dataclass(frozen=True)
class Operand:
    """What is aggregated: a column, or else the rows themselves, where every condition holds."""

    column: Column | None = None
    conditions: tuple[Condition, ...] = ()

    @property
    def name(self) -> str:
        return self.column.name if self.column else ""

    @property
    def meaning(self) -> tuple[str, tuple[tuple[str, str, tuple[str, ...]], ...]]:
        """The same however the conditions are ordered or spelled."""
        return self.name, tuple(sorted({each.meaning for each in self.conditions}))

    @property
    def reads(self) -> list[str]:
        return [*filter(None, [self.name]), *(each.column.name for each in self.conditions)]


@dataclass(frozen=True)
class Measure:
    function: str
    operand: Operand = Operand()
    level: float = 0
    """Of a quantile."""

    @property
    def ranks(self) -> bool:
        """Whether it needs the values in order."""
        return self.function in RANKING


ROW_COUNT = Measure("count")


def is_money(column: Column) -> bool:
    """Such a column is stored as Postgres's text, with its currency sign."""
    return column.source_type == "money" and not column.mask


def measures_of(parts: Sequence[Aggregate], column_named: Callable[[str], Column], zone: tzinfo) -> tuple[Measure, ...]:
    """A metric's one or two parts. `zone` is for times in conditions."""
    measures = tuple(_measure(part, column_named, zone) for part in parts)
    for each in measures if len(measures) == 2 else ():
        if each.ranks and each.operand.column and each.operand.column.kind not in NUMBERS:
            raise TrueupError(f"{each.function}({each.operand.name}) is not a number, so it cannot be in a ratio.")
    return measures


def _measure(aggregate: Aggregate, column_named: Callable[[str], Column], zone: tzinfo) -> Measure:
    function, column = aggregate.function, column_named(aggregate.column) if aggregate.column else None
    if column and column.array:
        raise TrueupError(f"{column.name!r} is an array. Group by each({column.name}), or filter it with `contains`.")
    if column and not _applies(function, column):
        shown = "a percentile" if function == "quantile" else function
        raise TrueupError(
            f"{shown} does not apply to {column.name!r}, which is stored as {column.element_type}, not as a number."
        )
    conditions = []
    for each in aggregate.where:
        tested = column_named(each.column)
        if isinstance(each.value, bool) and (tested.kind != "bool" or tested.array):
            raise TrueupError(f"{tested.name!r} is not a boolean. Compare it with a value, as in {tested.name}=VALUE.")
        conditions.append(condition_of(tested, each, zone))
    return Measure(function, Operand(column, tuple(sorted(conditions, key=lambda c: c.meaning))), aggregate.level)


def _applies(function: str, column: Column) -> bool:
    if function.startswith("count") or column.kind in NUMBERS:
        return True
    if function in ("min", "max"):
        return column.kind in (*TIMES, "text")
    return function in ("sum", "avg") and (column.kind == "bool" or is_money(column))
