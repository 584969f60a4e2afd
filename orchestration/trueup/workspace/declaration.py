"""What trueup.yaml may say."""

import hashlib
import json
from collections import Counter
from datetime import timedelta
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from trueup.workspace.scalars import AnyCase, Columns, Cron, DayCount, Duration, Metric, Name
from trueup.workspace.sections import MisplacedError, Section, suggestion
from trueup.workspace.sources import Source

Capture = Literal["cdc", "cursor", "snapshot"]
Partitioning = Literal["day", "month", "none"]


class ClickHouse(Section):
    url: str | None = Field(None, repr=False)
    """`http(s)://user:password@host:port`, with `?ca_cert=FILE` for a private CA. Without it, the embedded engine."""
    database: str = "analytics"
    """Holds the tables, the dbt models and the ledger."""
    cluster: str | None = None
    """A name in `system.clusters`. Set it before the first `plan`: see [clusters](cluster.md)."""


class StateDatabase(Section):
    url: str | None = Field(None, repr=False)
    """A Postgres database of Trueup's own, for the [locks](operations.md#locks) of sources that are not Postgres."""


class Schedules(Section):
    verify: Cron | None = None
    """Cron, in UTC. By default every 15 minutes, with a [back-off for unindexed tables](dagster.md#schedules)."""
    snapshot: Cron = "0 * * * *"
    """When tables with no stream get a full difference, and Airbyte syncs."""
    dbt: Cron = "*/5 * * * *"
    """When dbt models are built."""
    repair: bool = False
    """Whether checks in Dagster repair what they find."""


class Alerts(Section):
    webhook: str | None = Field(None, repr=False)
    """Gets `{"text": ...}` when a check or a run fails, and hourly while a check stays failed."""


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


class Table(Section):
    source: str
    """A name under `sources`."""
    relation: str | None = Field(None, alias="from")
    """The table or view, as written in SQL: `public."InvoiceLine"`. Inheritance children are not included."""
    extract: str | None = None
    """In place of `from`: a [dbt-postgres model](dbt.md#extracts)."""
    capture: Annotated[Capture | None, AnyCase] = None
    """[How changes are found](configuration.md#capture). By default `cdc`, or `snapshot` for an extract."""
    cursor: str | None = None
    """A timestamp, date or integer column that rises whenever a row is written. It implies `capture: cursor`."""
    key: Columns | None = None
    """By default the primary key or replica identity index. With `cdc`, the replica identity must cover it."""
    time: str | None = None
    """A date or timestamp that gives each row its UTC day. Rollups, retention and partitions need it."""
    tenant: str | None = None
    """First in the sort key and in every rollup."""
    retention_days: DayCount | None = None
    """Raw rows: today and this many whole days before. By default, all. See [retention](retention.md)."""
    source_retention_days: DayCount | None = None
    """The application prunes rows older than this, and ClickHouse keeps them."""
    exclude: Columns = ()
    """Columns that are never stored or logged."""
    columns: Columns | None = None
    """In place of `exclude`: the only columns to store."""
    order_by: Columns | None = None
    """The sort key, by default the tenant and the time. The key is always appended."""
    partition_by: Annotated[Partitioning | None, AnyCase] = None
    """By default `day` up to 31 days of retention, `month` above, else `none`. A table keeps what it was made with."""
    types: dict[str, Annotated[str, AnyCase]] = {}
    """By column: `text` keeps Postgres's spelling of any value, and `numeric(p,s)` sets a number's precision."""
    lookups: Columns = ()
    """Columns outside the sort key that get a look-up table."""
    freshness: Duration | None = None
    """The lag at which the freshness check fails. By default `5m`, or `2h` for `snapshot` and Airbyte."""
    rollups: dict[Name, Rollup] = {}
    """By the name of each one's view."""

    @property
    def captured_by(self) -> Capture:
        """An extract has no change stream, so its default differs."""
        return self.capture or ("cursor" if self.cursor else "snapshot" if self.extract else "cdc")

    def allowed_lag(self, capture: Capture) -> timedelta:
        return self.freshness or timedelta(minutes=120 if capture == "snapshot" else 5)

    @property
    def fingerprint(self) -> str:
        """Changes whenever `plan` has to look at the table again."""
        stored = self.model_dump(mode="json", exclude={"freshness"}, exclude_defaults=True)
        return hashlib.sha256(json.dumps(stored, sort_keys=True).encode()).hexdigest()[:16]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if bool(self.relation) == bool(self.extract):
            raise MisplacedError("give either `from` (a table) or `extract` (a dbt model)")
        if self.extract and self.capture == "cdc":
            raise MisplacedError("an extract has no change stream. Use cursor or snapshot", "capture")
        if (self.captured_by == "cursor") != bool(self.cursor):
            raise MisplacedError("`capture: cursor` and `cursor: <column>` go together", "capture")
        if self.columns is not None and self.exclude:
            raise MisplacedError("give `columns` or `exclude`, not both", "exclude")
        for key in ("retention_days", "source_retention_days", "rollups", "partition_by"):
            if not self.time and getattr(self, key) not in (None, {}, "none"):
                raise MisplacedError(f"`{key}` needs each row's day. Add `time: <column>` to the table", key)
        return self


class Declaration(Section):
    version: Annotated[Literal[1], BeforeValidator(lambda value: 1 if value == "1" else value)]
    """The format of this file."""
    sources: dict[Name, Source] = Field(min_length=1)
    """Where rows come from, by name."""
    clickhouse: ClickHouse = ClickHouse()
    """Where they go."""
    state: StateDatabase = StateDatabase()
    """Where Trueup keeps what does not belong in ClickHouse."""
    schedules: Schedules = Schedules()
    """When Dagster does the batch work."""
    alerts: Alerts = Alerts()
    """Who hears of failures."""
    tables: dict[Name, Table] = {}
    """By the name of each one's view."""

    @property
    def sources_in_use(self) -> list[str]:
        return list(dict.fromkeys(table.source for table in self.tables.values()))

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        taken: Counter[str] = Counter()
        for name, table in self.tables.items():
            if table.source not in self.sources:
                hint = suggestion(table.source, list(self.sources))
                raise MisplacedError(f"no source is named {table.source!r}. {hint}", "tables", name, "source")
            kind = self.sources[table.source].type
            if kind != "postgres" and (given := [k for k in ("extract", "capture", "cursor") if getattr(table, k)]):
                message = f"only a postgres source takes `{given[0]}`, and {table.source} is {kind}. Remove it"
                raise MisplacedError(message, "tables", name, given[0])
            taken.update([name, f"{name}_raw", *table.rollups])
            if clash := [each for each, uses in taken.items() if uses > 1]:
                raise MisplacedError(
                    f"{clash[0]!r} would name two things in ClickHouse. Tables, their <table>_raw and "
                    "rollups share one namespace, so rename one",
                    "tables",
                    name,
                )
        return self
