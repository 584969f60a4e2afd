"""What trueup.yaml may say about a table's rollups and links."""

import re
from collections.abc import Collection
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from trueup.workspace.scalars import AnyCase, Columns, DayCount, Metric, Name, Zone
from trueup.workspace.sections import MisplacedError, Section

_LONGEST_BUCKET_DAYS = {"week": 7, "month": 31}


class Rollup(Section):
    grain: Annotated[Literal["minute", "15m", "hour", "day", "week", "month"], AnyCase]
    """The length of a bucket. Weeks begin on Monday."""
    timezone: Zone = "UTC"
    """An IANA name. Buckets follow [its clock](metrics.md#local-days-weeks-and-months)."""
    by: Columns = ()
    """Columns to group by, after the tenant. `each(col)` groups by an array's elements."""
    where: str | None = None
    """A ClickHouse condition on the row. Subqueries and functions such as `now()` are refused."""
    retention_days: DayCount | None = None
    """Whole days of the rollup to keep. By default, all."""
    metrics: dict[Name, Metric] = Field(min_length=1)
    """By name: a [metric](metrics.md#metrics), or the name of one of the table's."""
    digits: dict[str, Annotated[int, Field(ge=1, le=15)]] = {}
    """By column: [round to this many significant digits](metrics.md#rounding) for min, max and percentiles."""
    closes: bool = False
    """Its periods can be [closed](billing.md), in the views `<rollup>_closed` and `<rollup>_adjustments`."""

    @model_validator(mode="after")
    def _holds_a_bucket(self) -> Self:
        if self.closes and self.retention_days:
            message = "closes are compared with all of the rollup's buckets, so those cannot expire. Remove this"
            raise MisplacedError(message, "retention_days")
        days = _LONGEST_BUCKET_DAYS.get(self.grain, 1)
        if self.retention_days and self.retention_days < days:
            message = f"only whole buckets are shown, so a {self.grain} rollup has to keep at least {days} days"
            raise MisplacedError(message, "retention_days")
        return self


class Link(Section):
    table: str
    """A name under `tables`."""
    by: Columns
    """The columns that hold its key, in the key's order."""


def array_in(breakdown: str, columns: Collection[str]) -> str | None:
    """`tags`, for `each(tags)`, unless a column has that very name."""
    match = re.fullmatch(r'\s*+each\s*+\(\s*+(?:"((?:[^"]|"")+)"|([^()"]{1,200}?))\s*+\)\s*+', breakdown, re.I)
    if not match or breakdown in columns:
        return None
    return match[2] or match[1].replace('""', '"')
