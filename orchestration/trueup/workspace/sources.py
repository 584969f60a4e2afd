"""What trueup.yaml may say about each type of source."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from trueup.workspace.scalars import AnyCase, Size
from trueup.workspace.sections import MisplacedError, Section, suggestion

SourceType = Literal["postgres", "debezium", "airbyte"]
_Words = Annotated[tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class _Source(Section):
    url: str | None = Field(None, repr=False)
    """The Postgres that the rows come from in the end."""
    max_connections: int = Field(4, ge=3, le=64)

    @property
    def can_be_read(self) -> bool:
        """Whether there is more to ask than a stream."""
        return not isinstance(self, Debezium) or bool(self.url)


class Postgres(_Source):
    type: Literal["postgres"]
    url: str = Field(repr=False)
    slot: str | None = None
    publication: str | None = None
    max_wal: Size | None = None


class Sasl(Section):
    mechanism: Annotated[Literal["plain", "scram-sha-256", "scram-sha-512"], AnyCase] = "plain"
    username: str
    password: str = Field(repr=False)


class Tls(Section):
    ca_cert: str | None = None
    cert: str | None = None
    key: str | None = None


def _switch(value: Any) -> Any:
    """`tls: true` stands for a section with nothing in it."""
    return {"true": {}, "false": None}.get(value.lower(), value) if isinstance(value, str) else value


class Debezium(_Source):
    type: Literal["debezium"]
    path: str | None = None
    brokers: _Words = ()
    topics: _Words = ()
    group: str | None = None
    sasl: Sasl | None = None
    tls: Annotated[Tls | None, BeforeValidator(_switch)] = None
    format: Annotated[str, AnyCase] = "json"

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
    api_url: str = "https://api.airbyte.com/v1"
    client_id: str | None = None
    client_secret: str | None = Field(None, repr=False)
    connection_id: str
    database: str
    prefix: str = ""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if bool(self.client_id) != bool(self.client_secret):
            raise MisplacedError("`client_id` and `client_secret` go together")
        return self


_TYPES: dict[str, type[_Source]] = {"postgres": Postgres, "debezium": Debezium, "airbyte": Airbyte}


def _by_type(given: Any) -> _Source:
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


Source = Annotated[Postgres | Debezium | Airbyte, PlainValidator(_by_type)]
