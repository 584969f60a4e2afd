"""Routine work on one table: reading it by cursor or by snapshot, and sealing its old days."""

import time
from collections.abc import Callable, Iterable

from trueup.days import EVERY_DAY
from trueup.errors import TransientError, TrueupError
from trueup.progress import log
from trueup.schema.layout import Layout
from trueup.sources.postgres.cursor import Cursor
from trueup.store.raw import RawTable
from trueup.store.seals import Seals, seal_expired, seal_raw
from trueup.store.states import TableState, table_state
from trueup.sync.apply import apply_rows
from trueup.sync.archive import archive_expired
from trueup.sync.difference import comparable_days, true_up_days
from trueup.sync.landing import land, last_landing
from trueup.sync.session import Session


def for_each_table(session: Session, layouts: Iterable[Layout], work: Callable[[Session, Layout], None]) -> None:
    """One bad table does not keep the others from their turn."""
    failures = []
    for layout in layouts:
        try:
            work(session, layout)
        except TransientError:
            raise
        except TrueupError as error:
            failures.append(f"{layout.name}: {error}")
            session.reopen()
    if failures:
        raise TrueupError("\n".join(failures))


def take_snapshot(session: Session, layout: Layout) -> None:
    """The difference over the whole table. For a cursor table, this is what finds deletes."""
    true_up_days(session, layout, comparable_days(session, layout, EVERY_DAY))


def refresh(session: Session, layout: Layout) -> None:
    """A snapshot, after a sync if Airbyte lands the table. One sync serves all of its connection's tables."""
    if layout.source_type == "airbyte":
        landing = last_landing(session.ledger, layout.source)
        if landing.ended < table_state(session.ledger, layout.name).read_at:
            land(session, layout.source)
    take_snapshot(session, layout)


def seal_due(session: Session, layout: Layout) -> None:
    """Seal the days that have expired from the raw table, and those that the source has begun to prune."""
    state = table_state(session.ledger, layout.name)
    pruned = EVERY_DAY.since(state.first_open_day(layout)).before(layout.first_unpruned_day())
    unsealed = pruned and Seals(session.ledger, layout.name).written_since(layout.raw, pruned)
    if state.loaded and (unsealed or state.closed < layout.first_live_day() or _archive_due(session, layout, state)):
        with session.writer(layout) as writer:
            seal_raw(writer, pruned)
            for rollup in seal_expired(writer, layout.first_live_day()):
                log.warning(
                    "%s disagrees with expired raw days, so they are not sealed. Run `trueup verify --repair`",
                    rollup,
                )
            if layout.archive:
                archive_expired(session, writer)


def _archive_due(session: Session, layout: Layout, state: TableState) -> bool:
    """Its raw rows go last, so their being there shows an archiving that was cut short too."""
    closed = EVERY_DAY.before(state.closed)
    return layout.archive and not (
        state.archive_filled and not RawTable(session.ledger.clickhouse, layout).rows_by_day(closed)
    )


def cursor_has_news(session: Session, layout: Layout) -> bool:
    state = table_state(session.ledger, layout.name).cursor
    return Cursor(session.source(layout.source).reader(layout), state).advanced() != state


def poll_cursor(session: Session, layout: Layout) -> None:
    if not cursor_has_news(session, layout):
        return
    with session.writer(layout) as writer:
        reader, began = session.source(layout.source).reader(layout), time.time()
        cursor = Cursor(reader, writer.state.cursor)
        advanced = cursor.advanced()
        if advanced.seen != cursor.state.seen:
            for texts in reader.read(cursor.unsettled):
                apply_rows(writer, texts)
        writer.state.cursor, writer.state.read_at = advanced, began
        writer.save()
