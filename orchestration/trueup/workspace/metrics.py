"""The small language of metrics: one aggregate, or the ratio of two."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from trueup.workspace.filters import QUOTED, Filter, read_conditions
from trueup.workspace.sections import suggestion

_COLUMN = r""""(?:[^"]|"")+"|`[^`]+`|[^()"`]*?"""
_PLAIN = rf"""(?:{QUOTED}|[^()'"])"""
_CONDITION = rf"(?<![^\s(])where\s++((?:{_PLAIN}|\({_PLAIN}*+\))++)"
_AGGREGATE = rf"\s*+([\w.]++)\s*+(\(\s*+({_COLUMN})\s*+(?:{_CONDITION})?\))?\s*+"
_METRIC = re.compile(f"{_AGGREGATE}(?:/{_AGGREGATE})?", re.I)
SUMMABLE = ("count", "sum", "avg", "count_distinct")
RANKING = ("min", "max", "quantile")
_LONGEST = 400
_DEEPEST = 8
_FORMS = (
    "count, count(col), sum(col), avg(col), count_distinct(col), min(col), max(col), median(col), p95(col), "
    "one with a condition such as count(where status=500), or one of these divided by another"
)


@dataclass(frozen=True)
class Aggregate:
    function: str
    column: str | None = None
    level: float = 0
    """Of a quantile."""
    where: tuple[Filter, ...] = ()

    @property
    def reads(self) -> list[str]:
        return [*filter(None, [self.column]), *(each.column for each in self.where)]


def parse_metric(text: str, named: Mapping[str, str] | None = None, depth: int = 0) -> tuple[Aggregate, ...]:
    """One aggregate, or a numerator and a denominator. Either may be one of the `named` metrics. Raises ValueError."""
    named = named or {}
    if depth > _DEEPEST:
        raise ValueError(f"{text[:80]!r} is defined by itself, or through more than {_DEEPEST} names. Write it out")
    if text.strip() in named:
        return parse_metric(named[text.strip()], named, depth + 1)
    match = _METRIC.fullmatch(text) if len(text) <= _LONGEST else None
    if not match:
        limit = f" in at most {_LONGEST} characters" if len(text) > _LONGEST else ""
        raise ValueError(f"{text[:80]!r} is not a metric. Write {_FORMS}{limit}")
    parts: list[Aggregate] = []
    for word, arguments, column, condition in (match.group(1, 2, 3, 4), match.group(5, 6, 7, 8)):
        if word in named and not arguments:
            parts += parse_metric(word, named, depth)
        elif word:
            parts.append(_aggregate(word, " ".join((column or "").splitlines()).strip(), condition, list(named)))
    if len(parts) > 2:
        raise ValueError(f"{text[:80]!r} divides a ratio again. A metric has at most one division")
    return tuple(parts)


def well_formed(text: str) -> str:
    """Any word without parentheses may name another metric, which `plan` checks. Raises ValueError."""
    if "(" in text:
        words = re.findall(r"(?<![\w.])[\w.]++(?=\s*+/)|(?<=/)\s*+[\w.]++\s*+$", text[:_LONGEST])
        parse_metric(text, {word.strip(): "count(*)" for word in words})
    return text


def _aggregate(word: str, column: str, condition: str | None, names: list[str]) -> Aggregate:
    function, where = word.lower(), read_conditions(condition) if condition else ()
    if function == "count" and column.lower().startswith("distinct "):
        function, column = "count_distinct", column[len("distinct ") :].strip()
    name = None if column in ("", "*") else column[1:-1].replace('""', '"') if column[0] == '"' else column.strip("`")
    percentile = re.fullmatch(r"p(\d\d?(?:\.\d+)?)", function.replace("median", "p50"), re.ASCII)
    if not percentile and function not in (*SUMMABLE, "min", "max"):
        hint = f". Or use a name. {suggestion(word, names).removesuffix('.')}" if names else ""
        raise ValueError(f"{word!r} is not a metric. Write {_FORMS}{hint}")
    if not name and function != "count":
        raise ValueError(f"{word!r} needs a column, as in {word}(col)")
    if percentile:
        return Aggregate("quantile", name, round(float(percentile[1]) / 100, 12), where)
    return Aggregate(function, name, where=where)
