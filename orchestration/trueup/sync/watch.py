"""Notices what the stream does not tell: migrations, changes in the source's catalog, a slot gone bad."""

from trueup.errors import TransientError
from trueup.schema.layout import Layout
from trueup.sources.postgres import catalog, moments
from trueup.sources.postgres.source import PostgresSource, storage_changed, storage_of
from trueup.store.states import Flow, TableState
from trueup.sync.attachment import why_unusable
from trueup.sync.positions import Positions


def why_outdated(layout: Layout, state: TableState, flow: Flow) -> str | None:
    """Why a migration left a flowing table unlike its source."""
    if flow.shape != state.shape(layout):
        return "it was migrated or restored"
    if state.log.has_gap:
        return "its log has a gap"
    if state.needs_refill(layout):
        return "its retention was raised"
    return None


def watch_source(source: PostgresSource, positions: Positions) -> None:
    streamed = [positions.layouts[name] for name in positions.on_slot()]
    if not streamed:
        return
    if gap := why_unusable(source, positions.source, source.slot().status()):
        raise TransientError(f"{source.name}: {gap}.")
    now = moments.flushed(source.connection)
    relations = catalog.describe(source.connection, {layout.relation for layout in streamed})
    publication = source.publication()
    members, harmless = publication.members(), set()
    for layout in streamed:
        relation, flow = relations.get(layout.relation), positions.flows[layout.name]
        if relation and not source.hazard(layout, relation):
            harmless.add(relation.oid)
        if not flow.flowing:
            continue
        if problem := source.problem(layout, relation):
            positions.pause(layout.name, problem)
        elif relation:
            storage = storage_of(relation, layout, members.get(relation.oid))
            if storage_changed(flow.storage, storage):
                # Not at once: the stream may still hold rows that the source has pruned since.
                flow.rewritten_at = moments.flushed(source.connection)
            flow.storage = storage
    # A published table that has lost its replica identity fails the application's updates.
    publication.keep_only(harmless)
    positions.source.watched = now
