"""Attaching a ledger to its slot, noticing gaps, and detaching again."""

from trueup.errors import TrueupError
from trueup.failpoints import failpoint
from trueup.progress import log
from trueup.sources.postgres.preflight import streaming_checks, version_check
from trueup.sources.postgres.replication import SlotStatus
from trueup.sources.postgres.source import PostgresSource
from trueup.store.states import SourceState
from trueup.sync.positions import Positions


def why_unusable(source: PostgresSource, state: SourceState, status: SlotStatus | None) -> str | None:
    """Why the slot cannot carry on from where the ledger is."""
    if not status:
        return "the slot is gone"
    if not status.usable:
        return "Postgres invalidated the slot"
    if status.confirmed > state.acknowledged:
        return "the slot has moved past what was applied"
    if source.max_wal and status.held_bytes > source.max_wal:
        return f"the slot holds {status.held_bytes / 2**20:,.0f} MB of WAL, which is past max_wal"
    if source.publication().ownership() is None:
        return "the publication is gone"
    return None


def foreign_slot(source: PostgresSource, state: SourceState) -> str | None:
    slot = source.slot()
    if state.slot == slot.name or not slot.status():
        return None
    return (
        f"Slot {slot.name} exists, and this ClickHouse database did not make it: it may be another "
        f"environment's. Remove `slot` from source {source.name} to get one of your own. If it is abandoned, "
        f"run: SELECT pg_drop_replication_slot('{slot.name}');"
    )


def attach(source: PostgresSource, positions: Positions) -> None:
    """Leave the slot ready to stream from. If it cannot go on, make a new one and have every table recover."""
    state, slot, publication = positions.source, source.slot(), source.publication()
    if problem := foreign_slot(source, state):
        raise TrueupError(problem)
    if state.slot and (state.slot, state.publication) != (slot.name, publication.name):
        detach(source, positions)
    status = slot.free()
    gap = why_unusable(source, state, status)
    unpublished = publication.ownership() is None
    checks = streaming_checks(source.connection, needs_slot=not status, needs_publication=unpublished)
    if failed := [c.problem for c in (version_check(source.connection), *checks) if c.problem and not c.advisory]:
        raise TrueupError(failed[0])
    if not gap:
        return
    if state.acknowledged:
        log.warning("%s: %s. Making a new slot, and catching up by difference", source.name, gap)
    state.slot, state.publication = slot.name, publication.name
    positions.restart_at(0)
    slot.drop()
    if unpublished:
        publication.create()
    start = slot.create()
    failpoint("slot_created")
    positions.restart_at(start)


def detach(source: PostgresSource, positions: Positions) -> list[str]:
    """Remove what this ledger made at the source, and return its names."""
    state, removed = positions.source, []
    if state.slot:
        slot = source.slot(state.slot)
        if slot.status():
            slot.drop()
            removed.append(f"slot {slot.name}")
        if source.publication(state.publication).drop():
            removed.append(f"publication {state.publication}")
        state.slot = state.publication = ""
        positions.restart_at(0)
    return removed
