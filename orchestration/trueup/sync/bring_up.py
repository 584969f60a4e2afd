"""Work that runs beside the stream: loading, recovering, and filling new rollups."""

import math
import time
from dataclasses import dataclass
from datetime import date, timedelta

from trueup.days import EVERY_DAY, Days
from trueup.errors import TrueupError
from trueup.progress import counted, log
from trueup.schema.layout import Layout
from trueup.schema.rollups import summaries
from trueup.sources.postgres import moments
from trueup.sources.postgres.catalog import Relation
from trueup.sources.postgres.cursor import Cursor
from trueup.sources.postgres.source import PostgresSource, storage_changed, storage_of
from trueup.store.raw import RawTable
from trueup.store.seals import seal_expired
from trueup.store.states import LoadPlan, table_state
from trueup.store.writer import Writer
from trueup.sync.archive import archive_expired
from trueup.sync.difference import true_up_days
from trueup.sync.history import rebuild_expired, refill
from trueup.sync.load import load_snapshot, load_streamed
from trueup.sync.session import Session

_FILL_SLICE_ROWS = 2_000_000


@dataclass(frozen=True)
class BroughtUp:
    """The table is right once the stream has been replayed from `since`. Replay is over by `until`."""

    since: int
    until: int
    storage: dict[str, str]
    shape: str


def bring_up(session: Session, layout: Layout, stream_kept_since: int) -> BroughtUp:
    began = time.monotonic()
    with session.writer(layout) as writer:
        state, before = writer.state, (writer.written.added, writer.written.cancelled)
        first_time, since, storage = not state.loaded, 0, dict[str, str]()
        empty = first_time and not state.load and not writer.raw.rows_by_day(EVERY_DAY)
        if empty:
            state.closed = layout.first_live_day()
        if layout.uses_slot:
            exact, since, storage = _load_beside_slot(session.source(layout.source), writer, empty, stream_kept_since)
        elif layout.streamed:  # its log begins with a snapshot, and is kept while the table is away
            exact = empty
        else:
            exact = empty and _load_unstreamed(session, writer)
        if not exact:
            _recover(session, writer)
        if first_time:
            # Only what is still open was read whole. Earlier days reach the rollups in `fill_summaries`.
            state.closed = max(state.closed, layout.first_live_day())
        state.load, state.loaded, state.log.has_gap = None, True, False
        writer.save()
        if state.needs_refill(layout):
            refill(session, writer)
        added, cancelled = writer.written.added - before[0], writer.written.cancelled - before[1]
        fill_summaries(session, layout, raw_part=not exact)
        if layout.archive:
            archive_expired(session, writer)
        did = (
            f"loaded {counted(added, 'row')}" if exact else f"trued up ({added:,} rows added, {cancelled:,} cancelled)"
        )
        if layout.uses_slot or not layout.streamed or added or cancelled:
            log.info("%s: %s in %.1f s", layout.name, did, time.monotonic() - began)
        until = moments.mark(session.source(layout.source).connection) if layout.uses_slot else 0
        return BroughtUp(since, until, storage, state.shape(layout))


def _load_beside_slot(
    source: PostgresSource, writer: Writer, empty: bool, stream_kept_since: int
) -> tuple[bool, int, dict[str, str]]:
    """Publish, and start or resume the first load. Say whether replay alone makes it exact, and from where."""
    layout, state = writer.layout, writer.state
    since = _publish(source, source.relation(layout))
    storage, planned_for = _storage(source, layout), layout.shape + layout.declared
    if empty:
        parts = source.reader(layout).parts(EVERY_DAY.since(state.closed))
        state.load = LoadPlan(since=since, storage=storage, planned_for=planned_for, parts=parts)
    if not (plan := state.load) or storage_changed(plan.storage, storage):
        return False, since, storage
    load_streamed(writer, source.reader(layout), plan)
    if storage_changed(storage, now := _storage(source, layout)):
        log.info("%s: the table was rewritten during the load", layout.name)
        return False, since, now
    exact = empty or (plan.since >= stream_kept_since and plan.planned_for == planned_for)
    return exact, plan.since if exact else since, storage


def _publish(source: PostgresSource, relation: Relation) -> int:
    """Return a position such that reads see all that came before it, and the stream has all that follows."""
    publication = source.publication()
    if problem := publication.why_not_included(relation):
        raise TrueupError(problem)
    publication.include(relation)
    moments.wait_out_writers(source.connection, relation, source.stop)  # their earlier changes are not sent
    since = moments.flushed(source.connection)
    moments.wait_out_writers(source.connection, relation, source.stop)  # committed, but maybe not visible yet
    return since


def _storage(source: PostgresSource, layout: Layout) -> dict[str, str]:
    relation = source.relation(layout)
    return storage_of(relation, layout, source.publication().members().get(relation.oid))


def _load_unstreamed(session: Session, writer: Writer) -> bool:
    layout, state = writer.layout, writer.state
    for _ in range(2 if layout.cursor else 0):  # one look to find the highest value, one to settle on it
        state.cursor = Cursor(session.source(layout.source).reader(layout), state.cursor).advanced(digest=False)
    load_snapshot(writer, session.reader(layout), session.activity(layout))
    return True


def _recover(session: Session, writer: Writer) -> None:
    layout, state = writer.layout, writer.state
    for summary in summaries(layout):
        if not summary.is_rollup:  # rows are found through these
            writer.true_up_summary(summary, EVERY_DAY)
    days = EVERY_DAY.since(state.first_open_day(layout))
    if state.loaded and not layout.key:  # a pruned row cannot be told from a changed one
        days = days.since(layout.first_unpruned_day())
    true_up_days(session, layout, days, keep_pruned=state.loaded)


def fill_summaries(session: Session, layout: Layout, *, raw_part: bool = True) -> None:
    """Fill new rollups and look-up tables, taking turns with the stream. Their views already feed them."""
    if not table_state(session.ledger, layout.name).unfilled(layout):
        return
    with session.writer(layout) as writer:
        seal_expired(writer, layout.first_live_day())
        state = writer.state
    boundary = state.first_raw_day(layout)
    scopes = [
        (summary, _missing_days(state.whole_from.get(summary.table)).since(summary.first_live_day()))
        for summary in state.unfilled(layout)
    ]
    if raw_part:
        for piece in _slices(RawTable(session.ledger.clickhouse, layout)):
            with session.writer(layout) as writer:
                for summary, _ in scopes:
                    writer.true_up_summary(summary, piece)
    expired = [(s, _but(days.before(boundary), state.inherited.get(s.table))) for s, days in scopes if s.is_rollup]
    rebuild_expired(session, layout, expired)
    with session.writer(layout) as writer:
        writer.state.whole_from |= {summary.table: date.min for summary, _ in scopes}
        writer.state.inherited = {}
        if raw_part:
            writer.note_changed(writer.raw.rows_by_day(EVERY_DAY))
            log.info("%s: filled %s", layout.name, ", ".join(summary.name for summary, _ in scopes))
        writer.save()


def _missing_days(whole_from: date | None) -> Days:
    return EVERY_DAY.before(whole_from) if whole_from else EVERY_DAY


def _but(days: Days, inherited: tuple[date, date] | None) -> Days:
    return days.before(inherited[0]) | days.since(inherited[1]) if inherited else days


def _slices(raw: RawTable) -> list[Days]:
    """Every day, in runs that hold about the same number of rows."""
    counts = sorted((day, rows) for day, rows in raw.rows_by_day(EVERY_DAY).items() if day)
    size = max(_FILL_SLICE_ROWS, math.ceil(sum(rows for _, rows in counts) / 100))
    pieces, rest, gathered = [], EVERY_DAY, 0
    for day, rows in counts[:-1]:
        gathered += rows
        if gathered >= size:
            pieces.append(rest.before(day + timedelta(1)))
            rest, gathered = rest.since(day + timedelta(1)), 0
    return [*pieces, rest]
