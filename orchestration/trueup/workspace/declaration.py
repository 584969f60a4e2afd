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
    database: str = "analytics"


class StateDatabase(Section):
    url: str | None = Field(None, repr=False)


class Schedules(Section):
    verify: Cron | None = None
    snapshot: Cron = "0 * * * *"
    dbt: Cron = "*/5 * * * *"
    repair: bool = False


class Alerts(Section):
    webhook: str | None = Field(None, repr=False)


class Rollup(Section):
    grain: Annotated[Literal["minute", "hour", "day"], AnyCase]
    by: Columns = ()
    where: str | None = None
    retention_days: DayCount | None = None
    metrics: dict[Name, Metric] = Field(min_length=1)


class Table(Section):
    source: str
    relation: str | None = Field(None, alias="from")
    extract: str | None = None
    capture: Annotated[Capture | None, AnyCase] = None
    cursor: str | None = None
    key: Columns | None = None
    time: str | None = None
    tenant: str | None = None
    retention_days: DayCount | None = None
    source_retention_days: DayCount | None = None
    exclude: Columns = ()
    columns: Columns | None = None
    order_by: Columns | None = None
    partition_by: Annotated[Partitioning | None, AnyCase] = None
    types: dict[str, Annotated[str, AnyCase]] = {}
    lookups: Columns = ()
    freshness: Duration | None = None
    rollups: dict[Name, Rollup] = {}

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
    sources: dict[Name, Source] = Field(min_length=1)
    clickhouse: ClickHouse = ClickHouse()
    state: StateDatabase = StateDatabase()
    schedules: Schedules = Schedules()
    alerts: Alerts = Alerts()
    tables: dict[Name, Table] = {}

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
