"""`status`: each table's state, size, lag and last verdict, and what each source holds for us."""

from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import Any

from trueup.days import EVERY_DAY
from trueup.errors import TrueupError
from trueup.schema.layout import Layout
from trueup.store.raw import RawTable
from trueup.store.rejected import all_rejected
from trueup.store.states import Flow, TableState, flows, table_states
from trueup.sync.session import Session
from trueup.sync.watch import why_outdated
from trueup.verify.health import lags, slot_health
from trueup.verify.verdicts import verdicts


@dataclass
class TableStatus:
    table: str
    state: str = "not migrated"
    reason: str | None = None
    rows: int = 0
    rejected_rows: int = 0
    lag_seconds: float | None = None
    verdict: str | None = None
    verified_at: str | None = None


@dataclass
class SourceStatus:
    source: str
    slot: str | None = None
    wal_held_bytes: int | None = None
    wal_room_bytes: int | None = None
    problem: str | None = None


@dataclass
class Status:
    tables: list[TableStatus]
    sources: list[SourceStatus]

    def as_json(self) -> dict[str, Any]:
        return asdict(self)


def status(session: Session) -> Status:
    """A source that is out of reach is reported, and does not hide what the ledger knows."""
    declaration, layouts = session.workspace.declaration, session.ledger.layouts()
    tables = {name: TableStatus(name) for name in declaration.tables}
    sources = [SourceStatus(name) for name in declaration.sources]
    if layouts:
        _from_ledger(session, [layout for name, layout in layouts.items() if name in tables], tables)
    for source in sources if layouts else ():
        try:
            if slot := slot_health(session, source.source):
                source.slot, source.problem = slot.slot, slot.problem
                source.wal_held_bytes, source.wal_room_bytes = slot.held_bytes, slot.room_bytes
            own = [each for name, each in layouts.items() if each.source == source.source and name in tables]
            for name, lag in lags(session, source.source, own).items():
                tables[name].lag_seconds = lag and round(lag, 1)
        except TrueupError as error:
            source.problem = str(error)
    return Status(list(tables.values()), sources)


def _from_ledger(session: Session, layouts: list[Layout], tables: dict[str, TableStatus]) -> None:
    states, flowing, judged = table_states(session.ledger), flows(session.ledger), verdicts(session.ledger)
    for layout in layouts:
        entry, state = tables[layout.name], states.get(layout.name, TableState())
        entry.state, entry.reason = _state(layout, state, flowing.get(layout.name, Flow()))
        days = EVERY_DAY.since(layout.first_live_day())
        entry.rows = sum(RawTable(session.ledger.clickhouse, layout).rows_by_day(days).values())
        entry.rejected_rows = len(all_rejected(session.ledger, layout))
        if verdict := judged.get(layout.name):
            entry.verdict = "disagrees" if verdict.faults else "agrees"
            entry.verified_at = datetime.fromtimestamp(verdict.at, UTC).isoformat(timespec="seconds")


def _state(layout: Layout, state: TableState, flow: Flow) -> tuple[str, str | None]:
    if state.migrating and flow.state != "paused":
        return "migrating", None
    if not flow.flowing:
        return flow.state, flow.reason or None
    if reason := "it was rewritten" if flow.rewritten_at else why_outdated(layout, state, flow):
        return "recovering" if state.loaded else "loading", reason
    if unfilled := state.unfilled(layout):
        return "loading", f"filling {', '.join(summary.name for summary in unfilled)}"
    return flow.state, None
