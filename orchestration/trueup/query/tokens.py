"""Signed, expiring tokens that bind a request to a tenant and to tables. They are plain HS256 JWTs."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import jwt

from trueup.errors import TrueupError
from trueup.workspace.folder import Workspace

SECRET_VARIABLE = "TRUEUP_TOKEN_SECRET"
_SHORTEST_SECRET = 32


@dataclass(frozen=True)
class Grant:
    tenant: str
    tables: list[str]


def token_secret(workspace: Workspace) -> str:
    secret = workspace.variable(SECRET_VARIABLE)
    if len(secret) < _SHORTEST_SECRET:
        raise TrueupError(
            f"{SECRET_VARIABLE} must be set to {_SHORTEST_SECRET} characters or more. Run: "
            f"python3 -c \"import secrets; print('{SECRET_VARIABLE}=' + secrets.token_hex(32))\" >> .env"
        )
    return secret


def sign(secret: str, tenant: str, tables: Sequence[str], lifetime: timedelta) -> str:
    return jwt.encode({"tenant": tenant, "tables": list(tables), "exp": datetime.now(UTC) + lifetime}, secret, "HS256")


def grant_in(token: str, secret: str) -> Grant | None:
    """None unless the token is whole, ours and unexpired."""
    try:
        claims = jwt.decode(token, secret, algorithms=["HS256"], options={"require": ["exp", "tenant", "tables"]})
    except jwt.InvalidTokenError:
        return None
    tenant, tables = claims["tenant"], claims["tables"]
    return Grant(str(tenant), tables) if type(tenant) in (str, int) and isinstance(tables, list) else None
