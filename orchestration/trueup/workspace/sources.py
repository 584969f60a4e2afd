"""What trueup.yaml may say about each type of source."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from trueup.workspace.scalars import AnyCase, Columns, Duration, Name, Size
from trueup.workspace.sections import MisplacedError, Section, suggestion

SourceType = Literal["postgres", "debezium", "airbyte", "join"]
_Words = Annotated[tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class _Source(Section):
    url: str | None = Field(None, repr=False)
    """The Postgres behind it, which only needs SELECT. `verify` compares with it."""
    max_connections: int = Field(4, ge=3, le=64)
    """To that Postgres, for each Trueup process. All but two read tables in parallel."""


class Postgres(_Source):
    type: Literal["postgres"]
    """Postgres 14 to 18."""
    url: str = Field(repr=False)
    """A libpq URL or connection string. Connect directly: a transaction pooler breaks locks and replication."""
    slot: str | None = None
    """By default unique to the ClickHouse database. One that this ClickHouse database did not make is refused."""
    publication: str | None = None
    """By default the slot's name. If it exists, it is used as it is and never altered or dropped."""
    max_wal: Size | None = None
    """Such as `20GB`. Past this, Trueup drops its slot, says so, and catches up by difference."""


class Sasl(Section):
    mechanism: Annotated[Literal["plain", "scram-sha-256", "scram-sha-512"], AnyCase] = "plain"
    """As the broker expects."""
    username: str
    """The Kafka user."""
    password: str = Field(repr=False)
    """Give it as `${NAME}`."""


class Tls(Section):
    ca_cert: str | None = None
    """The file of a private CA."""
    cert: str | None = None
    """The file of a client certificate."""
    key: str | None = None
    """The file of its key."""


def _switch(value: Any) -> Any:
    """`tls: true` stands for a section with nothing in it."""
    return {"true": {}, "false": None}.get(value.lower(), value) if isinstance(value, str) else value


class Debezium(_Source):
    type: Literal["debezium"]
    """See [Debezium](debezium.md)."""
    path: str | None = None
    """In place of `brokers`: a UTF-8 file with `{"key": ..., "value": ...}`, or a bare value, on each line."""
    brokers: _Words = ()
    """One Kafka address or a list."""
    topics: _Words = ()
    """Those to choose from. A table's is the one whose name ends in `.schema.table`. If none does, all are read."""
    group: str | None = None
    """Offsets are committed to it for your lag monitor, and never read. By default unique to the database."""
    sasl: Sasl | None = None
    """How to log in to Kafka."""
    tls: Annotated[Tls | None, BeforeValidator(_switch)] = None
    """`true`, or files."""
    format: Annotated[str, AnyCase] = "json"
    """Avro is refused."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.format != "json":
            raise MisplacedError(f"{self.format.title()} is not supported yet. Use Kafka's JsonConverter", "format")
        if bool(self.path) == bool(self.brokers):
            raise MisplacedError("give either `brokers` (Kafka) or `path` (a file of JSON lines)")
        if self.path and (given := [key for key in ("topics", "group", "sasl", "tls") if getattr(self, key)]):
            raise MisplacedError(f"`{given[0]}` is for Kafka, and this source reads a file. Remove it", given[0])
        return self


class Airbyte(_Source):
    type: Literal["airbyte"]
    """See [Airbyte](airbyte.md)."""
    api_url: str = "https://api.airbyte.com/v1"
    """The public API, with its base path."""
    client_id: str | None = None
    """An Airbyte application's id."""
    client_secret: str | None = Field(None, repr=False)
    """Its secret."""
    connection_id: str
    """The connection to sync."""
    database: str
    """Where it lands, on the same ClickHouse. It must not be `clickhouse.database`."""
    prefix: str = ""
    """The connection's stream prefix."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if bool(self.client_id) != bool(self.client_secret):
            raise MisplacedError("`client_id` and `client_secret` go together")
        return self


def _same_names(value: Any) -> Any:
    return (
        {name: name for name in value} if isinstance(value, list) and all(isinstance(n, str) for n in value) else value
    )


class Half(Section):
    source: str | None = None
    """For a Postgres table: a `postgres` source."""
    relation: str | None = Field(None, alias="from")
    """The table. Rows are only added to it, or at least the columns below never change."""
    cursor: str = "id"
    """Its indexed integer column that a sequence fills."""
    brokers: _Words = ()
    """For a Kafka topic: one address or a list."""
    topic: str | None = None
    """Its messages are JSON objects."""
    sasl: Sasl | None = None
    """How to log in to Kafka."""
    tls: Annotated[Tls | None, BeforeValidator(_switch)] = None
    """`true`, or files."""
    columns: Annotated[dict[Name, str], BeforeValidator(_same_names)] = Field(min_length=1)
    """The pair's columns that this half gives: `{column: field}`, or a list where the names are the same."""
    types: dict[str, Annotated[str, AnyCase]] = {}
    """For Kafka, Postgres's type of each column that is not text. `time` and `match` columns rarely need one."""
    time: str
    """The one of its columns that says when it happened."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        in_postgres, in_kafka = [self.source, self.relation], [self.brokers, self.topic]
        if not ((all(in_postgres) and not any([*in_kafka, self.types])) or (all(in_kafka) and not any(in_postgres))):
            raise MisplacedError("give `source` and `from` (a table), or `brokers`, `topic` and any `types` (Kafka)")
        for key, name in (("time", self.time), *(("types", name) for name in self.types)):
            if name not in self.columns:
                raise MisplacedError(f"{name!r} is not under `columns`. {suggestion(name, list(self.columns))}", key)
        return self


class Join(Section):
    type: Literal["join"]
    """See [joins](joins.md)."""
    left: Half
    """One input."""
    right: Half
    """The other. Either half may come first."""
    match: Columns = Field(min_length=1)
    """The columns that both halves give, and that are equal in a pair. They are the table's key."""
    within: Duration
    """Such as `1h`: how far apart a pair's times may be, and how long a half waits."""
    unmatched: Annotated[Literal["drop", "left", "right", "both"], AnyCase] = "drop"
    """Which halves make a row with NULLs while they have no partner."""
    derived: dict[Name, str] = {}
    """`{column: a - b}`, of two numbers, or of two times in milliseconds."""
    max_waiting: int = Field(10_000_000, ge=1)
    """The check `waiting_halves` fails above this."""

    url: ClassVar[None] = None
    max_connections: ClassVar[int] = 3

    @property
    def behind(self) -> str | None:
        """The source that has both halves, where the same join can be run in SQL."""
        return self.left.source if self.left.source == self.right.source else None

    @property
    def fingerprint(self) -> str:
        """What the rows depend on, and no address or password."""
        unseen = {"brokers", "sasl", "tls"}
        return self.model_dump_json(
            exclude={"left": unseen, "right": unseen, "max_waiting": True}, exclude_defaults=True
        )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        shared = self.left.columns.keys() & self.right.columns.keys()
        if odd := shared ^ set(self.match) | (shared & {self.left.time, self.right.time}):
            raise MisplacedError(
                f"both halves give the `match` columns and no other, and neither's `time` is one. Look at {min(odd)!r}",
                "match",
            )
        if taken := self.derived.keys() & (self.left.columns | self.right.columns):
            raise MisplacedError("a half has a column of this name. Rename one", "derived", min(taken))
        return self


_TYPES: dict[str, type[Section]] = {"postgres": Postgres, "debezium": Debezium, "airbyte": Airbyte, "join": Join}


def _by_type(given: Any) -> Section:
    if not isinstance(given, dict):
        return Postgres.model_validate(given)
    kind = str(given.get("type") or "").lower()
    if kind not in _TYPES:
        misspelled = [key for key in given if not kind and suggestion(key, ["type"]).startswith("Did")]
        if misspelled and misspelled != ["type"]:
            raise MisplacedError(f"unknown key {misspelled[0]!r}. Did you mean 'type'?", misspelled[0])
        raise MisplacedError(
            f"{'no such type' if kind else 'this key is required'}. {suggestion(kind, list(_TYPES))}", "type"
        )
    return _TYPES[kind].model_validate(given | {"type": kind})


Source = Annotated[Postgres | Debezium | Airbyte | Join, PlainValidator(_by_type)]
