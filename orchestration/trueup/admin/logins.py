"""`connect-info`: a read-only login for BI tools. Trueup's own password is never part of it."""

from dataclasses import dataclass

from trueup.local import engine
from trueup.local.plain_sql import AS_IN_POSTGRES
from trueup.quoting import ch_name, ch_text
from trueup.schema.placement import LOCAL_SUFFIX
from trueup.workspace.folder import Workspace

_PRIVATE = ("_tu_ledger", "_tu_rejected", "_tu_departed")
_UNKNOWN = "PASSWORD"


@dataclass(frozen=True)
class Login:
    fields: dict[str, str | int | bool]
    setup: list[str]
    """The statements that make it on a server."""


def reader_login(workspace: Workspace) -> Login:
    at, database, is_server = workspace.clickhouse(), workspace.database, bool(workspace.clickhouse_url)
    user, password = f"{database}_reader", _UNKNOWN
    if not is_server:
        user, password = engine.READER, engine.password_of(workspace.state, engine.READER)
    scheme, place = (
        "https" if at.secure else "http",
        f"[{at.host}]:{at.port}" if ":" in at.host else f"{at.host}:{at.port}",
    )
    fields: dict[str, str | int | bool] = {
        "host": at.host,
        "port": at.port,
        "tls": at.secure,
        "database": database,
        "user": user,
        "password": password,
        "dsn": f"{scheme}://{user}:{password}@{place}/{database}",
        # The embedded engine does not compress its answers.
        "jdbc": f"jdbc:clickhouse:{scheme}://{place}/{database}" + ("" if is_server else "?compress=0"),
    }
    return Login(fields, _statements(user, database, at.cluster) if is_server else [])


def _statements(user: str, database: str, cluster: str) -> list[str]:
    on = f" ON CLUSTER {ch_name(cluster)}" if cluster else ""
    settings = ", ".join(
        f"{name} = {value if value.isdigit() else ch_text(value)}"
        for name, value in ({"readonly": "2"} | AS_IN_POSTGRES).items()
    )
    return [
        f"CREATE USER {user}{on} IDENTIFIED BY '{_UNKNOWN}' DEFAULT DATABASE {database} SETTINGS {settings}",
        *(f"GRANT{on} SELECT ON {each}.* TO {user}" for each in [database, *([database + LOCAL_SUFFIX] if on else [])]),
        *(f"REVOKE{on} SELECT ON {database}.{table} FROM {user}" for table in _PRIVATE),
    ]
