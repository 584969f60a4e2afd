"""`connect-info`: a read-only login for BI tools. Trueup's own password is never part of it."""

from dataclasses import dataclass, field

from trueup.admin.tenants import TenantLogin, user_of
from trueup.errors import TrueupError
from trueup.local import engine
from trueup.local.logins import PLACEHOLDER, embedded_reader, reader
from trueup.store.client import ClickHouse
from trueup.sync.connections import open_ledger
from trueup.workspace.folder import Workspace

Fields = dict[str, str | int | bool]
_INTERSERVER = 7
"""The `interface` of a query that came with a cluster's secret."""
_MAKE = f"To make this login, have an administrator put a password in place of {PLACEHOLDER}, and run these"


@dataclass(frozen=True)
class Info:
    fields: Fields
    setup: list[str] = field(default_factory=list)
    """The statements that a server's administrator has to run."""
    instruction: str = ""


def reader_info(workspace: Workspace) -> Info:
    at = workspace.clickhouse()
    if not workspace.clickhouse_url:
        login = embedded_reader(workspace.database)
        return Info(_fields(workspace, login.user, engine.admit(workspace.state, login)))
    clickhouse = ClickHouse(at, workspace.database)
    login = reader(f"{workspace.database}_reader", clickhouse.databases)
    statements = login.statements(at.user, clickhouse.cluster.on)
    return Info(_fields(workspace, login.user), statements, _MAKE + _where(clickhouse))


def tenant_info(workspace: Workspace, value: str) -> Info:
    ledger = open_ledger(workspace)
    clickhouse, tenant = ledger.clickhouse, TenantLogin(ledger, value)
    _require_secret(clickhouse)
    login, views = tenant.login(), tenant.history_views()
    if workspace.clickhouse_url:
        statements = [*views, *login.statements(clickhouse.endpoint.user, clickhouse.cluster.on)]
        return Info(_fields(workspace, login.user), statements, _MAKE + _where(clickhouse))
    for statement in views:
        clickhouse.run(statement)
    return Info(_fields(workspace, login.user, engine.admit(workspace.state, login)))


def remove_tenant(workspace: Workspace, value: str) -> Info:
    ledger = open_ledger(workspace)
    clickhouse, user = ledger.clickhouse, user_of(workspace.database, value)
    drop_views = f"DROP DATABASE IF EXISTS {user}{clickhouse.cluster.on}"
    if workspace.clickhouse_url:
        statements = [*TenantLogin(ledger, value).login().removal(clickhouse.cluster.on), drop_views]
        return Info({"user": user}, statements, f"To remove it, have an administrator run these{_where(clickhouse)}")
    clickhouse.run(drop_views)
    if not engine.dismiss(workspace.state, user):
        raise TrueupError(f"There is no login for tenant {value[:80]!r}. Spell the tenant as when its login was made.")
    return Info({"removed": user})


def _fields(workspace: Workspace, user: str, password: str = PLACEHOLDER) -> Fields:
    at, database = workspace.clickhouse(), workspace.database
    scheme = "https" if at.secure else "http"
    place = f"[{at.host}]:{at.port}" if ":" in at.host else f"{at.host}:{at.port}"
    return {
        "host": at.host,
        "port": at.port,
        **({} if workspace.clickhouse_url else {"native_port": engine.native_port(workspace.state)}),
        "tls": at.secure,
        "database": database,
        "user": user,
        "password": password,
        "dsn": f"{scheme}://{user}:{password}@{place}/{database}",
        "jdbc": f"jdbc:clickhouse:{scheme}://{place}/{database}",
    }


def _where(clickhouse: ClickHouse) -> str:
    return " on each host of the cluster:" if clickhouse.cluster.name and not clickhouse.cluster.replicated else ":"


def _require_secret(clickhouse: ClickHouse) -> None:
    """Only a connection that was made with the cluster's secret runs a query as the user who sent it."""
    if not (cluster := clickhouse.cluster).name:
        return
    own_query = cluster.on_each_host("SELECT interface FROM system.processes WHERE query_id = queryID()")
    found = clickhouse.arrow(f"SELECT DISTINCT toUInt8(interface) FROM {own_query}", prefer_localhost_replica=0)
    if found[0].to_pylist() != [_INTERSERVER]:
        raise TrueupError(
            f"Cluster {cluster.name!r} has no secret, so its other hosts would show this login every tenant's rows. "
            "Give it the same <secret> under <remote_servers> on each host."
        )
