"""What a source says of a table's columns now, whatever the source's type."""

from contextlib import closing

from trueup.sources.airbyte.landed import LandedTable
from trueup.sources.debezium import catalog as messages
from trueup.sources.debezium import open_log
from trueup.sources.postgres.catalog import Relation
from trueup.sync.session import Session


def has_catalog(session: Session, source: str) -> bool:
    """Whether its tables' columns are those of a Postgres that can be asked."""
    return session.workspace.source(source).type != "airbyte" and session.workspace.has_postgres(source)


def described_without_catalog(session: Session, source: str, relation: str) -> Relation:
    if session.workspace.source(source).type == "airbyte":
        return LandedTable(session.workspace, session.ledger.clickhouse, source, relation).describe()
    with closing(open_log(session.workspace, source)) as log:
        return messages.describe(log, relation)
