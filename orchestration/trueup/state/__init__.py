"""A store of bytes in Postgres that pays for round trips by the batch."""

from trueup.errors import TrueupError
from trueup.state.store import PostgresStore

__all__ = ["PostgresStore", "TrueupError"]
