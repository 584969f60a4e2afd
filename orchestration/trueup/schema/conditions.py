"""Filters that have been checked against a column, and their SQL. Questions and rollups share this."""

import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, date, datetime, tzinfo
from decimal import ROUND_FLOOR, Context, Decimal
from typing import Any, get_args

import pyarrow as pa

from trueup.errors import TrueupError
from trueup.quoting import ch_name, ch_text
from trueup.schema.types import FEW_YEARS, FLOATS, INTEGERS, MOST_DIGITS, NUMBERS, Column
from trueup.schema.values import convert
from trueup.workspace.filters import Filter, Operator
from trueup.workspace.sections import suggestion

Quote = Callable[[str], str]
"""Gives SQL for a text: a literal in DDL, and a bound parameter in a question."""

_TRUTHS = {"true": "true", "t": "true", "1": "true", "false": "false", "f": "false", "0": "false"}
_FINITE = r"-?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,9})?"
_EXACT = Context(prec=2 * MOST_DIGITS)


@dataclass(frozen=True)
class Condition:
    """A filter that has been checked against a table, with its values in one canonical spelling."""

    column: Column
    operator: Operator
    values: tuple[str, ...]

    @property
    def meaning(self) -> tuple[str, str, tuple[str, ...]]:
        """The same for `a in x,y` and `a in y,x`, and for `a in x` and `a=x`."""
        operator = {"=": "in", "!=": "not in"}.get(self.operator, self.operator)
        return self.column.name, operator, tuple(sorted(set(self.values)))


def condition_of(column: Column, asked: Filter, zone: tzinfo = UTC) -> Condition:
    operator = asked.operator
    if operator not in get_args(Operator):
        raise TrueupError(f"{operator!r} is not an operator. {suggestion(operator, list(get_args(Operator)))}")
    if column.array and operator != "contains":
        raise TrueupError(f"{column.name!r} is an array, so the only filter on it is `contains`.")
    if operator == "contains" and not column.array and column.kind != "text":
        raise TrueupError(f"`contains` needs text or an array, and {column.name!r} is {column.element_type}.")
    if operator.endswith("null"):
        return Condition(column, operator, ())
    many = isinstance(asked.value, list | tuple | set | frozenset)
    if many != operator.endswith("in"):
        raise TrueupError(f"The filter on {column.name!r} needs {'one value' if many else 'a list of values'}.")
    given = list(asked.value) if many else [asked.value]
    if column.mask == "hash" and not all(re.fullmatch("[0-9a-f]{64}", str(each)) for each in given):
        raise TrueupError(f"{column.name!r} is masked, so a filter on it needs a value's hash, as the column shows it.")
    is_ordering = operator in ("<", "<=", ">", ">=") and column.kind in (*INTEGERS, "decimal")
    if is_ordering and re.fullmatch(_FINITE, text := str(asked.value).strip(), re.I | re.ASCII):
        return _ordering(column, operator, Decimal(text))
    return Condition(column, operator, _spelled(given, column, zone))


def _ordering(column: Column, operator: Operator, bound: Decimal) -> Condition:
    """The bound may lie between two of the column's values, or beyond them all."""
    if column.kind == "decimal":
        highest = Decimal(10**column.precision - 1).scaleb(-column.scale, _EXACT)
        lowest = highest.copy_negate()
    else:
        half = 2 ** (int(column.kind.removeprefix("int")) - 1)
        lowest, highest = Decimal(-half), Decimal(half - 1)
    upward = operator.startswith(">")
    if bound < lowest:
        return Condition(column, ">=" if upward else "<", (f"{lowest:f}",))
    below = min(bound, highest).quantize(Decimal(1).scaleb(-column.scale), ROUND_FLOOR, _EXACT)
    if below != bound:
        operator = ">" if upward else "<="
    return Condition(column, operator, (f"{below:f}",))


def _spelled(values: list[Any], column: Column, zone: tzinfo) -> tuple[str, ...]:
    if None in values:
        raise TrueupError(f"Nothing equals NULL. Filter {column.name!r} with `is null`.")
    texts = []
    for value in values:
        try:
            texts.append(_canonical(value, column, zone))
        except (ValueError, KeyError, OverflowError):
            raise _unfit(value, column) from None
    if column.few_years:
        for text in (text for text in texts if not str(FEW_YEARS[0]) <= text[:10] <= str(FEW_YEARS[1])):
            raise TrueupError(
                f"{text!r} cannot be compared with {column.name!r}, because this ClickHouse holds only the days from "
                f"{FEW_YEARS[0]} to {FEW_YEARS[1]}. Use one of those."
            )
    if column.kind in NUMBERS:
        element = column.model_copy(update={"array": False})
        for unfit in convert(pa.table({column.name: pa.array(texts, pa.string())}), [element]).unfit:
            raise _unfit(values[unfit.row], column)
    return tuple(texts)


def _unfit(value: object, column: Column) -> TrueupError:
    example = (
        " Write it as 2026-01-31 or 2026-01-31T09:30:00+01:00." if column.kind.startswith(("date", "time")) else ""
    )
    return TrueupError(
        f"{str(value)[:80]!r} is not a value of {column.name!r}, which is {column.element_type}.{example}"
    )


def _canonical(value: object, column: Column, zone: tzinfo) -> str:
    """A spelling that both ClickHouse and Postgres read as the same value."""
    if column.kind == "text":
        return str(value).encode().decode()  # refuses half a surrogate pair
    if column.kind == "bytes":
        return (value if isinstance(value, bytes) else bytes.fromhex(str(value).removeprefix("\\x"))).hex()
    text = str(value).strip()
    match column.kind:
        case "bool":
            return _TRUTHS[text.lower()]
        case "uuid":
            return str(uuid.UUID(text))
        case "date":
            return date.fromisoformat(text).isoformat()
        case "timestamp" | "timestamptz":
            return utc_text(moment(text, zone))
    if not re.fullmatch(rf"{_FINITE}|nan|-?inf(inity)?", text, re.I | re.ASCII):
        raise ValueError(text)
    return text.lower()


def moment(text: str, zone: tzinfo) -> datetime:
    """ISO 8601. With no offset, it is a time in `zone`."""
    parsed = datetime.fromisoformat(text)
    return (parsed if parsed.tzinfo else parsed.replace(tzinfo=zone)).astimezone(UTC)


def utc_text(instant: datetime) -> str:
    return instant.astimezone(UTC).replace(tzinfo=None).isoformat(" ", "microseconds")


def as_value(text: str, column: Column) -> str:
    """`text` is SQL for a canonical spelling."""
    if column.kind == "text":
        return text
    return f"unhex({text})" if column.kind == "bytes" else f"CAST({text} AS {column.element_type})"


def condition_sql(condition: Condition, quote: Quote = ch_text) -> str:
    """It may be NULL where the column is."""
    column, operator, name = condition.column, condition.operator, ch_name(condition.column.name)
    if operator.endswith("null"):
        return f"{name} {operator.upper()}"
    if operator.endswith("in"):
        tests = (condition_sql(Condition(column, "=", (value,)), quote) for value in condition.values)
        return f"{'NOT ' if operator == 'not in' else ''}({' OR '.join(tests)})"
    value = as_value(quote(condition.values[0]), column)
    if operator == "contains":
        return f"has({name}, {value})" if column.array else f"position({name}, {value}) > 0"
    if column.kind in FLOATS and condition.values[0] == "nan":  # in Postgres it equals itself, and is above all else
        return f"isNaN({name}) {operator} 1"
    if column.kind in FLOATS and operator.startswith(">"):
        return f"({name} {operator} {value} OR isNaN({name}))"
    return f"{name} {operator} {value}"
