"""What trueup.yaml may say about a table's rollups and links."""

from typing import Annotated, Literal

from pydantic import Field

from trueup.workspace.scalars import AnyCase, Columns, DayCount, Metric, Name
from trueup.workspace.sections import Section


class Rollup(Section):
    grain: Annotated[Literal["minute", "hour", "day"], AnyCase]
    """In UTC."""
    by: Columns = ()
    """Columns to group by, after the tenant."""
    where: str | None = None
    """A ClickHouse condition on the row. Subqueries and functions such as `now()` are refused."""
    retention_days: DayCount | None = None
    """Whole days of the rollup to keep. By default, all."""
    metrics: dict[Name, Metric] = Field(min_length=1)
    """By name: `count`, `count(col)`, `sum(col)`, `avg(col)`, `count_distinct(col)`, or one divided by another."""


class Link(Section):
    table: str
    """A name under `tables`."""
    by: Columns
    """The columns that hold its key, in the key's order."""
