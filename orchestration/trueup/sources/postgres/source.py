"""A Postgres that Trueup reads itself: by logical replication, by a cursor, or by snapshots."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext

import pyarrow as pa

from trueup.checks import Check
from trueup.days import Days
from trueup.errors import TrueupError
from trueup.locks import Locks
from trueup.pipeline.snapshot import load_snapshot
from trueup.postgres import catalog, safety, transactions
from trueup.postgres.locks import AdvisoryLocks
from trueup.postgres.preflight import version_check
from trueup.progress import log
from trueup.schema.layout import Layout
from trueup.schema.relation import Relation
from trueup.sources.backed import BackedSource, digest_of
from trueup.sources.postgres import attachment, cursor, doctor, peeking
from trueup.sources.postgres.load import publish_and_load
from trueup.sources.postgres.server import Server
from trueup.sources.postgres.stream import SlotStream
from trueup.sources.reports import NEXT_SYNC, Condition, Health, InFlight, Lineage, Start, Watermark
from trueup.sources.streams import Stream
from trueup.store.checkpoints import Checkpoints
from trueup.store.flows import Fingerprint, Flow
from trueup.store.ledger import Ledger
from trueup.store.states import Position, SourceState, TableState, source_state, table_state
from trueup.store.writer import Writer
from trueup.workspace.declaration import Capture
from trueup.workspace.folder import Workspace

_SLOT_HEALTH = ("slot_health", "The source's slot works, and has room left for the WAL that it holds.")


class PostgresSource(BackedSource):
    keys_can_be_null = True

    def __init__(self, workspace: Workspace, name: str, ledger: Callable[[], Ledger], stop: threading.Event) -> None:
        super().__init__(workspace, name, ledger, stop)
        self._streamed: dict[int, Relation] = {}
        """The tables that `plan` has resolved so far."""

    @property
    def server(self) -> Server:
        return self.opened("server", lambda: nullcontext(self._server(self.ledger.id)))

    def _server(self, ledger_id: str) -> Server:
        return Server(self.workspace, self.name, self.database, ledger_id)

    def _state(self) -> SourceState:
        return source_state(self.ledger, self.name)

    def open_locks(self, owner: str) -> Locks:
        return AdvisoryLocks(self.database.connection, owner, self.stop)

    @classmethod
    def lineage(cls, layout: Layout) -> Lineage:
        return Lineage(
            rows=f"the extract {layout.extract}" if layout.extract else layout.relation,
            captured_by=layout.capture,
            direct=True,
            health_check=_SLOT_HEALTH if layout.streamed else None,
            shared_health=True,
        )

    def why_not_key(self, relation: Relation, key: Sequence[str], capture: Capture) -> str | None:
        if capture == "cdc" and (why := safety.why_not_streamable(relation, key, self.database.connection.version)):
            return f"{relation.name} cannot be streamed, because {why}. Mend that, or add `capture: snapshot`"
        return None

    def can_compute_key(self, capture: Capture) -> bool:
        return capture != "cdc"

    def planned(self, layout: Layout, relation: Relation) -> Layout:
        if layout.streamed:
            self._streamed[relation.oid] = relation
        streamed = self._streamed
        parts = {leaf.oid for each in streamed.values() if each.kind == "p" for leaf in each.leaves}
        if parts & streamed.keys() or any(each.parent in streamed for each in streamed.values()):
            problem = "a table and one of its partitions cannot both be streamed. Remove one"
            raise self.workspace.file.error(("tables", layout.table, "from"), problem)
        return super().planned(layout, relation)

    def problem(self, layout: Layout, relation: Relation | None) -> str | None:
        version = self.database.connection.version
        if relation and layout.streamed and (why := safety.why_not_streamable(relation, layout.key, version)):
            return f"it cannot be streamed, because {why}. Mend that, or set `capture: snapshot`"
        return super().problem(layout, relation)

    def published(self, layouts: Sequence[Layout]) -> tuple[str, dict[int, str]]:
        if not any(each.streamed for each in layouts):
            return "", {}
        return self.server.publication().name, self.server.publication().members()

    def fetch_to_write(self, writer: Writer, keys: pa.Table) -> pa.Table:
        """How far ahead of the stream they are is recorded first, as a crash or a restore could undo them."""
        rows = self.fetch(writer.layout, keys)
        if writer.layout.streamed:
            writer.save(writer.state.checkpoint.but(read_ahead=self.position()))
            self.locks.confirm()
        return rows

    def activity(self, layout: Layout) -> str:
        found = None if layout.is_query else self.examine([layout], {})[layout.name]
        if not (found and found.relation):
            return ""
        counters = catalog.write_counters(self.database.connection, found.relation)
        return counters and f"{counters} {digest_of(found.fingerprint)}"

    def has_news(self, layout: Layout) -> bool:
        state = table_state(self.ledger, layout.name).checkpoint.cursor
        return cursor.Cursor(self.table_reader(layout), state).advanced() != state

    def poll(self, writer: Writer) -> None:
        cursor.poll(self.table_reader(writer.layout), self.transform(writer.layout), writer)

    def position(self) -> Position:
        return transactions.watermark(self.database.connection)

    def prepare(self, writer: Writer, flow: Flow, *, empty: bool) -> Start:
        layout = writer.layout
        if layout.streamed and flow.changed_days and flow.shape == writer.state.shape(layout):
            # The stream was kept for the other days. If the catalog has changed again, the next look at it tells.
            present = {oid: each for oid, each in flow.partitions.items() if oid in flow.storage}
            return Start(False, flow.since, Fingerprint(flow.storage, present), Days(flow.changed_days))
        if layout.streamed:
            return publish_and_load(self, self.server, writer, flow.since, empty=empty)
        fingerprint = self.examined(layout)[1].fingerprint if layout.cursor else Fingerprint()
        if layout.cursor:
            writer.save(writer.state.checkpoint.but(cursor=cursor.first_state(self.table_reader(layout))))
        if empty:
            load_snapshot(writer, self.reader(layout), self.activity(layout))
        return Start(exact=empty, fingerprint=fingerprint)

    def stream(self, checkpoints: Checkpoints, wake: threading.Event, *, hurried: bool) -> Stream:
        return SlotStream(self, self.server, checkpoints, wake, hurried=hurried)

    def watermark(self, layouts: Sequence[Layout]) -> Watermark:
        goal = self.position() if any(each.streamed for each in layouts) else 0

        def is_applied() -> bool:
            state = self._state()
            checked = not goal or state.server_run == transactions.server_run(self.database.connection)
            return checked and min(state.position, state.watched) >= goal

        return is_applied

    @contextmanager
    def in_flight(self, layout: Layout) -> Iterator[InFlight]:
        with self.server.slot_copy(self._state()) as copy:
            if copy:
                changes = peeking.SlotChanges(self, layout, copy)
                yield InFlight(changes.excuse, changes.watermark, changes.until_now)
            else:
                with super().in_flight(layout) as nothing:
                    yield nothing

    def unnoticed(
        self, layouts: Sequence[Layout], flows: Mapping[str, Flow], states: Mapping[str, TableState]
    ) -> dict[str, Condition]:
        found = {}
        if streamed := [each.name for each in layouts if each.streamed]:
            state, gap = self._state(), peeking.gap(self.server, self._state)
            restarted = state.server_run not in ("", transactions.server_run(self.database.connection))
            for name in streamed:
                if gap or (restarted and flows[name].read_past(state.position, states[name])):
                    found[name] = Condition("recovering", f"{gap or 'Postgres has restarted'}. {NEXT_SYNC}")
        return found | self.conditions_in_catalog(layouts, flows)

    def lags(self, layouts: Sequence[Layout], flows: Mapping[str, Flow]) -> Mapping[str, float | None]:
        return peeking.lags(self.server, self._state(), {each.name: flows[each.name] for each in layouts})

    def health(self) -> Health:
        return doctor.slot_health(self.server, self._state)

    def doctor(self, planned: Mapping[str, Layout], *, with_ledger: bool) -> Iterator[Check]:
        server = self._server(self.ledger.id if with_ledger else "")
        tables = {name: each for name, each in self.workspace.declaration.tables.items() if self.name in each.sources}
        yield Check("connection", None)
        yield version_check(server.connection)
        if any(table.captured_by == "cdc" for table in tables.values()):
            state = (self._state() if self.ledger.id else SourceState()) if with_ledger else None
            yield from doctor.replication_checks(server, state)
        for name, declared in ((name, each) for name, each in tables.items() if name in planned or each.relation):
            try:
                layout = planned.get(name)
                relation = self.relation(layout) if layout else doctor.unplanned_relation(server, declared)
                yield from doctor.table_checks(server, name, declared, relation)
            except TrueupError as error:
                yield Check(f"table {name}", str(error))

    def detach(self, checkpoints: Checkpoints) -> list[str]:
        return attachment.detach(self.server, checkpoints)

    def is_read_by_another(self) -> bool:
        status = self.server.slot(slot).status() if (slot := self._state().slot) else None
        # The ledger is written before the slot moves, so it is read after it.
        return bool(status and 0 < self._state().acknowledged < status.confirmed)

    def limit_backlog(self, slot: str) -> None:
        if not getattr(self.workspace.source(self.name), "max_wal", None):
            return
        server = self._server("")
        if (
            (status := server.slot(slot).status())
            and status.held_bytes > (server.max_wal or 0)
            and not status.reader_pid
        ):
            log.warning("%s: dropping slot %s, which holds more WAL than max_wal", self.name, slot)
            server.slot(slot).drop()
