"""A quick look at a source, to decide whether it is worth starting a process to follow it."""

import time
from contextlib import closing

from trueup.sources.postgres import moments
from trueup.sources.postgres.source import PostgresSource
from trueup.sources.postgres.stream import Stream
from trueup.store.states import table_states
from trueup.sync.attachment import why_unusable
from trueup.sync.positions import Positions
from trueup.sync.routine import cursor_has_news
from trueup.sync.session import Session, source_lock
from trueup.sync.watch import watch_source, why_outdated

_LONGEST_LOOK = 3
_RETRY_PAUSED_SECONDS = 120


def pending_work(session: Session, name: str) -> str | None:
    """Say what is waiting. If nothing is, move the slot past whatever was written elsewhere."""
    source = session.source(name)
    if not source.locks.try_take(source_lock(name)):
        return None
    try:
        positions = Positions.claim(session.ledger, source)
        return _unsettled(session, positions) or _stream_news(source, positions)
    finally:
        source.locks.release(source_lock(name))


def _unsettled(session: Session, positions: Positions) -> str | None:
    states = table_states(session.ledger)
    for name, layout in positions.layouts.items():
        flow, state = positions.flows[name], states[name]
        if flow.state == "paused":
            if time.time() > flow.retry_at + _RETRY_PAUSED_SECONDS:
                return f"{name} is paused"
        elif not flow.settled or why_outdated(layout, state, flow) or state.unfilled(layout):
            return f"{name} is not up to date"
        elif layout.cursor and cursor_has_news(session, layout):
            return f"{name} has changes"
    return None


def _stream_news(source: PostgresSource, positions: Positions) -> str | None:
    state, slot = positions.source, source.slot()
    if not positions.streamed():
        return "the slot is no longer needed" if state.slot else None
    if gap := "the slot changed" if state.slot != slot.name else why_unusable(source, state, slot.free()):
        return gap
    watch_source(source, positions)
    ours = {int(flow.storage["table"]) for flow in positions.streamed().values() if flow.flowing}
    now, deadline = moments.flushed(source.connection), time.monotonic() + _LONGEST_LOOK
    positions.save()
    if any(flow.flowing and not flow.settled for flow in positions.flows.values()):
        return "a table was rewritten"
    if state.position >= now:
        return None
    with closing(Stream(source.connect(replication=True), state.slot, state.publication, state.position)) as stream:
        while state.position < now:
            batch = stream.read(0.1, now)
            if ours & batch.tables():
                return "the stream has changes"
            if time.monotonic() > deadline:
                return "the stream has a backlog"
            positions.advance(batch.position)
        positions.save()
        stream.acknowledge(state.acknowledged)
        slot.wait_until_confirmed(state.acknowledged)
    return None
