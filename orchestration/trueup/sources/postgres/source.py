"""The Postgres that a source is, or has behind it, with one connection for catalog reads and locks."""

import threading
from functools import cached_property

from trueup.errors import TrueupError
from trueup.schema.layout import Layout
from trueup.sources.postgres import catalog, safety
from trueup.sources.postgres.catalog import Relation
from trueup.sources.postgres.connection import Connection, lock_key
from trueup.sources.postgres.locks import AdvisoryLocks
from trueup.sources.postgres.reader import TableReader
from trueup.sources.postgres.replication import Publication, Slot
from trueup.workspace.folder import Workspace


class PostgresSource:
    def __init__(self, workspace: Workspace, name: str, ledger_id: str, stop: threading.Event) -> None:
        self.name, self.declared, self.stop = name, workspace.source(name), stop
        self.max_wal = self.declared.max_wal if self.declared.type == "postgres" else None
        self._workspace, self._ledger_id = workspace, ledger_id
        self._url = workspace.source_url(name)
        self.connection = self.connect()
        self.locks = AdvisoryLocks(self.connection, ledger_id)

    def connect(self, *, replication: bool = False) -> Connection:
        return Connection(self._url, replication=replication)

    @cached_property
    def role(self) -> str:
        return str(self.connection.value("SELECT current_user"))

    def slot(self, name: str = "") -> Slot:
        """The named slot, or else the declared one. The default is unique to the ledger and the source."""
        default = f"trueup_{lock_key(self._ledger_id, self.name):016x}"
        return Slot(self.connection, name or self._expanded("slot") or default)

    def publication(self, name: str = "") -> Publication:
        return Publication(self.connection, name or self._expanded("publication") or self.slot().name, self._ledger_id)

    def _expanded(self, key: str) -> str:
        return self._workspace.expand(getattr(self.declared, key, None) or "", "sources", self.name, key)

    def problem(self, layout: Layout, relation: Relation | None) -> str | None:
        """Why the table cannot be kept as it is planned."""
        if not relation:
            return f"{layout.relation} is gone from the source. Restore it, or remove it from trueup.yaml"
        if why := self.hazard(layout, relation):
            return f"it cannot be streamed, because {why}. Mend that, or set `capture: snapshot`"
        return safety.drift(relation, layout) or safety.why_unreadable(relation, layout.names, self.role)

    def hazard(self, layout: Layout, relation: Relation) -> str | None:
        return safety.why_not_streamable(relation, layout.key, self.connection.version) if layout.uses_slot else None

    def relation(self, layout: Layout) -> Relation:
        if layout.is_query:
            found: Relation | None = catalog.describe_query(self.connection, layout.relation)
        else:
            found = catalog.describe(self.connection, [layout.relation]).get(layout.relation)
        if problem := self.problem(layout, found):
            raise TrueupError(problem)
        assert found
        return found

    def activity(self, layout: Layout) -> str:
        """Counters that move when the table is written to. Empty where Postgres keeps none for it."""
        found = None if layout.extract else catalog.describe(self.connection, [layout.relation]).get(layout.relation)
        return catalog.write_counters(self.connection, found) if found else ""

    def reader(self, layout: Layout, relation: Relation | None = None) -> TableReader:
        return TableReader(
            self.connection,
            layout,
            relation or self.relation(layout),
            connect=self.connect,
            readers=self.declared.max_connections - 2,  # the other two follow the stream
            stop=self.stop,
        )


def storage_of(relation: Relation, layout: Layout, membership: str | None) -> dict[str, str]:
    """Identifiers that change when a table's rows may have changed with no event."""
    files = {str(leaf.oid): str(leaf.file) for leaf in relation.leaves}
    # A column that was dropped and added again under its name has new values, and sent no event.
    columns = {f"column {each.name}": str(each.number) for each in relation.attributes if each.name in layout.names}
    return {"table": str(relation.oid), "publication": membership or "", **files, **columns}


def storage_changed(before: dict[str, str], now: dict[str, str]) -> bool:
    """A partition that comes or goes is no such change: most are made empty, and `verify` names the others."""
    return any(now.get(name, token) != token for name, token in before.items())
