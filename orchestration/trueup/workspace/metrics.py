"""The small language of rollup metrics: one aggregate, or the ratio of two."""

import re
from dataclasses import dataclass

_AGGREGATE = r"""\s*(\w+)\s*(?:\(\s*("(?:[^"]|"")+"|`[^`]+`|[^()"`]*?)\s*\))?\s*"""
_METRIC = re.compile(f"{_AGGREGATE}(?:/{_AGGREGATE})?")
_FORMS = "count, count(col), sum(col), avg(col), count_distinct(col), or one of these divided by another"


@dataclass(frozen=True)
class Aggregate:
    function: str
    column: str | None = None


def parse_metric(text: str) -> tuple[Aggregate, ...]:
    """One aggregate, or a numerator and a denominator. Raises ValueError."""
    match = _METRIC.fullmatch(" ".join(text.splitlines()))
    if not match:
        raise ValueError(f"{text!r} is not a metric. Write {_FORMS}")
    pairs = [match.group(1, 2), match.group(3, 4)]
    return tuple(_aggregate(function.lower(), column or "") for function, column in pairs if function)


def _aggregate(function: str, column: str) -> Aggregate:
    if function in ("min", "max", "median", "quantile") or re.fullmatch(r"p\d+", function):
        raise ValueError(f"{function} cannot be taken back when a row changes. Compute it in a dbt model")
    if function not in ("count", "sum", "avg", "count_distinct"):
        raise ValueError(f"{function!r} is not a metric. Write {_FORMS}")
    if column in ("", "*"):
        if function != "count":
            raise ValueError(f"{function} needs a column: {function}(col)")
        return Aggregate(function)
    if function == "count" and column.lower().startswith("distinct "):
        return _aggregate("count_distinct", column[len("distinct ") :].strip())
    if column[0] == '"':
        return Aggregate(function, column[1:-1].replace('""', '"'))
    return Aggregate(function, column.strip("`"))
