"""What is asked of a table, checked against its declaration."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from typing import Literal, get_args
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from trueup.errors import TrueupError
from trueup.query.filters import Condition, Filter, checked, column_named, moment, utc_text
from trueup.schema.layout import Layout
from trueup.schema.types import FLOATS, NUMBERS, TIMES, Column
from trueup.workspace.metrics import Aggregate, parse_metric
from trueup.workspace.sections import suggestion

Every = Literal["minute", "hour", "day", "week", "month"]
When = datetime | date | str | None

_UNITS = {"m": "minutes", "h": "hours", "d": "days"}


@dataclass(frozen=True)
class Scope:
    """Which rows. `since` is included and `until` is not."""

    layout: Layout
    filters: tuple[Condition, ...]
    since: datetime | None
    until: datetime | None
    zone: tzinfo

    @property
    def time(self) -> Column | None:
        return self.layout.column(self.layout.time) if self.layout.time else None

    def bounds(self, column: Column) -> list[Condition]:
        """The range as conditions on the table's time, or on a rollup's bucket."""
        ends: list[tuple[Literal[">=", "<"], datetime | None]] = [(">=", self.since), ("<", self.until)]
        return [Condition(column, sign, (_spelled(end, column),)) for sign, end in ends if end]

    @property
    def conditions(self) -> list[Condition]:
        return [*self.filters, *(self.bounds(self.time) if self.time else ())]

    def reaches_before(self, day: date) -> bool:
        return day > date.min and not (self.since and self.since >= datetime.combine(day, time(), UTC))


def _spelled(end: datetime, column: Column) -> str:
    """A date stands for its midnight, so a bound within a day moves to the next one."""
    return str(end.date() + timedelta(end.time() > time())) if column.kind == "date" else utc_text(end)


def scope_of(
    layout: Layout, tenant: object, where: Sequence[Filter | str], since: When, until: When, timezone: str
) -> Scope:
    zone = _zone(timezone)
    filters = [checked(layout, each, zone) for each in ([where] if isinstance(where, str) else where)]
    if tenant is not None:
        if not layout.tenant:
            raise TrueupError(f"{layout.name} has no `tenant`, so it cannot be read for one.")
        filters.insert(0, checked(layout, Filter(layout.tenant, "=", tenant)))
    if (since or until) and not layout.time:
        raise TrueupError(f"{layout.name} has no `time`, so it has no since or until. Filter a column instead.")
    if layout.time and layout.column(layout.time).kind == "date":
        zone = UTC  # a date is the same everywhere
    first, last = _instant(since, zone), _instant(until, zone)
    if first and last and first > last:
        raise TrueupError("since is after until. Swap them.")
    return Scope(layout, tuple(filters), first, last, zone)


def _zone(name: str) -> tzinfo:
    try:
        return UTC if name.upper() == "UTC" else ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise TrueupError(f"{name[:80]!r} is not a time zone. Use an IANA name, such as Asia/Kolkata.") from None


def _instant(given: When, zone: tzinfo) -> datetime | None:
    if not given:
        return None
    try:
        if ago := re.fullmatch(r"(\d{1,6}) *([mhd])", str(given).strip().lower()):
            # From the start of a whole unit, so that the first bucket is whole and a rollup can answer.
            start = datetime.now(zone).replace(second=0, microsecond=0)
            start = start.replace(minute=0) if ago[2] != "m" else start
            start = start.replace(hour=0) if ago[2] == "d" else start.astimezone(UTC)
            return (start - timedelta(**{_UNITS[ago[2]]: int(ago[1])})).astimezone(UTC)
        instant = moment(str(given).strip(), zone)
        if not date(2, 1, 1) < instant.date() < date(9999, 1, 1):
            raise ValueError(instant)
    except (ValueError, OverflowError):
        raise TrueupError(
            f"{str(given)[:80]!r} is not a time. Write 2026-01-31, 2026-01-31T09:30:00+01:00, or 90d, 12h or 30m."
        ) from None
    return instant


@dataclass(frozen=True)
class Metric:
    parts: tuple[Aggregate, ...]
    column: Column
    """Its name and type in the result."""


@dataclass(frozen=True)
class Question:
    scope: Scope
    metrics: tuple[Metric, ...]
    every: Every | None
    by: tuple[Column, ...]
    top: int | None

    @property
    def aggregates(self) -> list[Aggregate]:
        return [part for metric in self.metrics for part in metric.parts]

    @property
    def groups(self) -> list[Column]:
        bucket = Column(name="bucket", source_type="", kind="timestamptz", nullable=True)
        return [bucket, *self.by] if self.every else list(self.by)

    @property
    def columns(self) -> list[Column]:
        return [*self.groups, *(metric.column for metric in self.metrics)]


def question_of(
    scope: Scope, metrics: Sequence[str], every: str | None, by: Sequence[str], top: int | None
) -> Question:
    layout, periods = scope.layout, list(get_args(Every))
    period = next((each for each in periods if each == (every or "").lower()), None)
    if every and not period:
        raise TrueupError(f"{every!r} is not a period. {suggestion(every, periods)}")
    if period and not layout.time:
        raise TrueupError(f"{layout.name} has no `time`, so it has no buckets.")
    if not metrics:
        raise TrueupError("Give at least one metric, such as count.")
    if top is not None and (top < 1 or not by):
        raise TrueupError("top needs a number above zero, and a column to break down by.")
    breakdowns = tuple(_scalar(layout, name) for name in ([by] if isinstance(by, str) else by))
    asked = tuple(_metric(layout, text) for text in ([metrics] if isinstance(metrics, str) else metrics))
    question = Question(scope, asked, period, breakdowns, top)
    names = [column.name for column in question.columns]
    if twice := [name for name in names if names.count(name) > 1]:
        raise TrueupError(f"The result would have two columns named {twice[0]!r}. Leave one out.")
    return question


def _scalar(layout: Layout, name: str) -> Column:
    column = column_named(layout, name)
    if column.array:
        raise TrueupError(f"{name!r} is an array, so it can only be filtered on.")
    return column


def _metric(layout: Layout, text: str) -> Metric:
    try:
        parts = parse_metric(text, any_aggregate=True)
    except ValueError as error:
        raise TrueupError(f"{error}.") from None
    results = [_result(part, _scalar(layout, part.column) if part.column else None) for part in parts]
    if len(parts) == 2 and any(each.kind not in NUMBERS for each in results):
        raise TrueupError(f"{text!r} divides something that is not a number.")
    result = results[0] if len(parts) == 1 else _FLOAT
    return Metric(parts, result.model_copy(update={"name": text.strip()}))


_COUNT = Column(name="", source_type="", kind="int64")
_FLOAT = Column(name="", source_type="", kind="float64", nullable=True)


def _result(aggregate: Aggregate, column: Column | None) -> Column:
    if not column or aggregate.function.startswith("count"):
        return _COUNT
    is_extreme = aggregate.function in ("min", "max")
    if column.kind not in ((*NUMBERS, *TIMES, "text") if is_extreme else NUMBERS):
        raise TrueupError(f"{aggregate.function} does not apply to {column.name!r}, which is {column.element_type}.")
    if is_extreme:
        return column.model_copy(update={"nullable": True})
    if aggregate.function != "sum" or column.kind in FLOATS:
        return _FLOAT
    if column.kind in ("int16", "int32"):
        return _COUNT.model_copy(update={"nullable": True})
    precision = 38 if column.precision <= 26 else 76
    return _FLOAT.model_copy(update={"kind": "decimal", "precision": precision, "scale": column.scale})
