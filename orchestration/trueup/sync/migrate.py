"""Applies ch_ddl/ and records, in the ledger, the layouts that writers are to follow from then on."""

from contextlib import ExitStack
from dataclasses import dataclass

from trueup.days import EVERY_DAY, day_text
from trueup.errors import TransientError, TrueupError
from trueup.failpoints import failpoint
from trueup.schema.layout import Layout
from trueup.schema.migrations import Migration, read_migrations
from trueup.schema.record import current_record
from trueup.schema.rollups import summaries
from trueup.store.claim import Claim
from trueup.store.ledger import Fact, Ledger
from trueup.store.raw import RawTable
from trueup.store.rejected import RejectedRows
from trueup.store.seals import discard_closed_rows, seal_expired
from trueup.store.states import SourceState, TableState, table_state, table_states
from trueup.store.writer import Writer, claim_table
from trueup.sync.runs import detach_source
from trueup.sync.session import Session, table_lock


@dataclass(frozen=True)
class Migrated:
    applied: list[Migration]
    skipped: list[Migration]


def pending(session: Session) -> Migrated:
    """What `migrate` would do. It refuses files that differ from those that were applied."""
    files = {migration.name: migration for migration in read_migrations(session.workspace.ddl)}
    applied = {fact.name: fact.value for fact in session.ledger.read("migration")} if session.ledger.id else {}
    for name, checksum in applied.items():
        if name not in files:
            raise TrueupError(f"ch_ddl/{name} was applied but is missing here. Restore it, or update this checkout.")
        if files[name].checksum != checksum:
            raise TrueupError(
                f"ch_ddl/{name} has changed since it was applied. Restore it, and put the change in a new file."
            )
    return Migrated(
        applied=[each for name, each in files.items() if name not in applied],
        skipped=[each for name, each in files.items() if name in applied],
    )


def migrate(session: Session) -> Migrated:
    planned, ledger = current_record(session.workspace).tables, session.ledger
    due = pending(session)
    ledger.create()
    _release_unused_slots(session, planned)
    if not due.applied and not _outdated(ledger, planned):
        return due
    with (
        session.source(min(session.workspace.declaration.sources)).locks.holding("migrations"),
        ExitStack() as held,
    ):
        due, current = pending(session), ledger.layouts()
        claims = {
            name: _paused(session, held, current.get(name), planned.get(name)) for name in _outdated(ledger, planned)
        }
        for migration in due.applied:
            _run(ledger, migration)
        objects = ledger.objects()
        for name in _outdated(ledger, planned):
            claim = claims.get(name) or _paused(session, held, None, planned[name])
            _record(ledger, claim, name, planned.get(name), objects)
    return due


def _release_unused_slots(session: Session, planned: dict[str, Layout]) -> None:
    """No sync would look at such a source again, and its slot would hold WAL for ever."""
    in_use = {layout.source for layout in planned.values()}
    for fact in session.ledger.read("source"):
        if fact.name not in in_use and (slot := SourceState.parse(fact.value).slot):
            if fact.name not in session.workspace.declaration.sources:
                raise TrueupError(
                    f"Source {fact.name!r} is no longer declared, and its slot {slot} would hold WAL for ever. "
                    "Put it back under `sources`, with no tables, for one more `trueup sync`."
                )
            detach_source(session, fact.name)


def _outdated(ledger: Ledger, planned: dict[str, Layout]) -> list[str]:
    """Tables whose layout is new, changed or gone, or of which something was dropped and made again."""
    current, states, objects = ledger.layouts(), table_states(ledger), ledger.objects()
    return [
        name
        for name in sorted(current.keys() | planned.keys())
        if current.get(name) != planned.get(name) or states[name].objects != _objects_of(planned[name], objects)
    ]


def _objects_of(layout: Layout, objects: dict[str, str]) -> dict[str, str]:
    names = [layout.raw, *(name for summary in summaries(layout) for name in (summary.table, summary.feed))]
    return {name: objects.get(name, "") for name in names}


def _paused(session: Session, held: ExitStack, old: Layout | None, new: Layout | None) -> Claim:
    """Take the table from its writer. If it is intact, settle what must be settled under the old layout."""
    layout, ledger = old or new, session.ledger
    assert layout
    declared = session.workspace.declaration.sources
    locks = session.source(layout.source if layout.source in declared else min(declared)).locks
    held.enter_context(locks.holding(table_lock(layout.name)))
    claim = claim_table(ledger, layout.name, locks.confirm)
    state = table_state(ledger, layout.name)
    intact = old and state.loaded and state.objects == _objects_of(old, ledger.objects())
    if old and new and intact and _retentions(old) != _retentions(new):
        _before_retention_changes(Writer(ledger, old, claim), new)
    return claim


def _retentions(layout: Layout) -> tuple[int | None, dict[str, int]]:
    return layout.retention_days, {n: r.retention_days for n, r in layout.rollups.items() if r.retention_days}


def _before_retention_changes(writer: Writer, new: Layout) -> None:
    old, state = writer.layout, writer.state
    if wrong := seal_expired(writer, max(old.first_live_day(), new.first_live_day())):
        raise TrueupError(
            f"{', '.join(wrong)} disagrees with {old.raw} on days that are about to be sealed. "
            f"Run `trueup verify {old.name} --repair` first."
        )
    if new.first_live_day() < old.first_live_day():
        discard_closed_rows(writer)
    for summary in summaries(old):
        if summary.is_rollup and summary.table in state.whole_from:
            state.whole_from[summary.table] = max(state.whole_from[summary.table], summary.first_live_day())
    writer.save()


def _run(ledger: Ledger, migration: Migration) -> None:
    try:
        ledger.clickhouse.run(migration.statement(ledger.clickhouse.database))
    except TransientError:
        raise
    except TrueupError as error:
        raise TrueupError(f"ch_ddl/{migration.name} failed, and later files were not run. {error}") from None
    failpoint("migration_ran")
    ledger.write([Fact("migration", migration.name, "", migration.checksum, 1)])


def _record(ledger: Ledger, claim: Claim, name: str, layout: Layout | None, objects: dict[str, str]) -> None:
    """Whatever was made anew is empty, so what the ledger knew of it is forgotten."""
    now = _objects_of(layout, objects) if layout else {}
    if missing := [each for each, uuid in now.items() if not uuid]:
        raise TrueupError(
            f"{missing[0]} is not in ClickHouse, though every migration is applied. Copy the statement that "
            "creates it into a new migration file."
        )
    state = table_state(ledger, name)
    kept = {each for each, uuid in now.items() if state.objects.get(each) == uuid}
    if layout and layout.raw in kept:
        state.whole_from = {table: day for table, day in state.whole_from.items() if table in kept}
    else:
        state, kept = TableState(), set()
        if layout:
            rejected = RejectedRows(ledger, claim, layout)
            rejected.update({}, looked_at=list(rejected.current))
    refed = layout and any(s.table in kept and s.feed not in kept for s in summaries(layout))
    if layout and refed:  # rows may have gone by while it had no feed, so the next writer checks every day
        state.open_days = sorted(map(day_text, RawTable(ledger.clickhouse, layout).rows_by_day(EVERY_DAY)))
    state.objects, state.source = now, layout.source if layout else ""
    void = [fact for fact in ledger.read("seal", name) if fact.item.rpartition("/")[0] not in kept]
    ledger.write([
        claim.fact("layout", name, layout.model_dump_json(exclude_defaults=True) if layout else ""),
        claim.fact("table", name, state.text() if layout else ""),
        *(claim.fact("seal", name, "", fact.item) for fact in void),
    ])  # fmt: skip
