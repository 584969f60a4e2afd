"""What trueup.yaml may say about reaching Kafka."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from trueup.workspace.scalars import AnyCase
from trueup.workspace.sections import Section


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


Words = Annotated[tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
TlsOrSwitch = Annotated[Tls | None, BeforeValidator(_switch)]
