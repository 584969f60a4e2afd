"""Taking a table from its writer for a migration, and giving it back under the new layout."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date

from trueup.days import EVERY_DAY, Days, day_text, differing, utc_today
from trueup.errors import TrueupError
from trueup.failpoints import failpoint
from trueup.locks import table_lock
from trueup.pipeline.masks import forget_secret_if_unused, mask_secret
from trueup.schema.changes import Alteration
from trueup.schema.closes import closing_rollups
from trueup.schema.contributions import ContributionSql
from trueup.schema.expressions import within
from trueup.schema.history import history_table
from trueup.schema.inheritance import inherited_rows
from trueup.schema.journals import carried_over, journals
from trueup.schema.layout import Layout
from trueup.schema.rollups import RollupSql, rollups, summaries
from trueup.schema.stages import Stage
from trueup.store.claim import Claim
from trueup.store.ledger import Fact, Ledger
from trueup.store.raw import RawTable
from trueup.store.rejected import RejectedRows
from trueup.store.scratch import scratch_table
from trueup.store.seals import UNARCHIVED, Seals, discard_closed_rows, seal_expired
from trueup.store.states import LogState, Storage, TableState, table_state
from trueup.store.summaries import SummaryTable
from trueup.store.writer import Writer, claim_table
from trueup.sync.archive import archive_expired
from trueup.sync.connections import Connections
from trueup.sync.masking import remove_plain_values
from trueup.sync.shared_locks import locks_for


def object_names(layout: Layout) -> list[str]:
    of_summaries = (name for summary in summaries(layout) for name in (summary.table, summary.feed))
    return [layout.raw, *of_summaries, *(journal.table for journal in journals(layout))]


def objects_of(ledger: Ledger, layout: Layout) -> dict[str, str]:
    """The UUID of each, or nothing for one that is missing."""
    names = object_names(layout)
    return dict.fromkeys(names, "") | ledger.objects(names)


@contextmanager
def claimed(connections: Connections, layout: Layout) -> Iterator[Claim]:
    locks = locks_for(connections, layout.source)
    with locks.holding(table_lock(layout.name)):
        yield claim_table(connections.ledger, layout.name, locks.confirm)


def take_over(connections: Connections, stage: Stage) -> None:
    """Settle what must be settled under the old layout, then keep every writer off until `adopt`."""
    ledger = connections.ledger
    if table_state(ledger, stage.table).migrating == stage.name:
        return
    old = ledger.layouts()[stage.table]
    if stage.layout and stage.layout.hashed:  # or else the plain values would go, and nothing take their place
        mask_secret(connections.workspace, ledger)
    with claimed(connections, old) as claim:
        state = table_state(ledger, old.name)
        if stage.layout and state.loaded and state.storage.objects == objects_of(ledger, old):
            writer = Writer(ledger, old, claim, utc_today())
            state = _settle(connections, writer, stage.layout)
        ledger.write([claim.fact("table", old.name, state.but(state.storage.but(migrating=stage.name)).text())])


def _settle(connections: Connections, writer: Writer, new: Layout) -> TableState:
    old, today, change = writer.layout, writer.today, Alteration(writer.layout, new)
    # With an archive to come, days that expire now are sealed afterwards, when that also marks them for it.
    wrong = list(
        seal_expired(writer, max(old.first_live_day(today), date.min if new.archive else new.first_live_day(today)))
    )
    if old.archive:
        archive_expired(connections.source(old.source), writer)
    seals, state = Seals(writer.ledger, old.name), writer.state
    for summary in state.filled(old, today):
        if summary.name in change.rebuilt_rollups and inherited_rows(old, new, summary.name):
            days = EVERY_DAY.since(summary.first_live_day(today)).before(state.closed)
            if differing(SummaryTable(writer.raw, summary).checksums(days), seals.of(summary.table, days)):
                wrong.append(summary.name)
    if wrong:
        raise TrueupError(
            f"{', '.join(wrong)} is wrong on days that are sealed or about to be, and this migration would make that "
            f"last. Run `trueup verify {old.name} --repair` first."
        )
    if new.first_live_day(today) < old.first_live_day(today):
        discard_closed_rows(writer)
    whole_from = dict(state.summaries.whole_from)
    for summary in (each for each in rollups(old) if each.table in whole_from):
        whole_from[summary.table] = max(whole_from[summary.table], summary.first_live_day(today))
    if old.shape != new.shape:  # row hashes will change, so days that equal their seals are sealed anew
        sealed = seals.of(old.raw)
        found = writer.raw.checksums(Days.of(sealed).widened()) if sealed else {}
        writer.note_changed(day for day, value in sealed.items() if found.get(day) == value)
    writer.close()
    return writer.state.but(writer.state.summaries.but(whole_from=whole_from))


def adopt(connections: Connections, name: str, layout: Layout | None, *, staged: bool) -> None:
    """Record the layout that writers are to follow. Unless a stage filled it, whatever was made anew is empty."""
    ledger = connections.ledger
    layout = layout and ledger.on_this_server(layout)
    old, now = ledger.layout(name), objects_of(ledger, layout) if layout else {}
    if missing := [each for each, uuid in now.items() if not uuid]:
        mend = "Copy the statement that creates it into a new migration file"
        if old == layout and not table_state(ledger, name).migrating:
            mend = f"Run `trueup verify {name} --repair`"
        raise TrueupError(f"{missing[0]} is not in ClickHouse, though its migration is applied. {mend}.")
    known = old or layout
    assert known
    with claimed(connections, known) as claim:
        state, facts = table_state(ledger, name), list[Fact]()
        change = Alteration(old, layout) if old and layout else None
        if change:
            remove_plain_values(connections, change, state)
        kept = {each for each, uuid in now.items() if state.storage.objects.get(each) == uuid}
        if change and (change.new.raw in kept or (staged and change.copies)):
            state, facts = _carry_over(connections, claim, change, state, kept)
        else:
            state, kept = TableState(), set()
            for rejected in (RejectedRows(ledger, claim, known), RejectedRows(ledger, claim, known, messages=True)):
                rejected.release_all()
        state, dropped = _carry_closes(ledger, claim, old, layout, state)
        state = state.but(Storage(source=layout.source if layout else "", objects=now))
        void = [fact for fact in ledger.read("seal", name) if fact.item.rpartition("/")[0] not in kept | {UNARCHIVED}]
        renewed = {fact.item for fact in facts}
        failpoint("before_adoption")
        ledger.write([
            claim.fact("layout", name, layout.model_dump_json(exclude_defaults=True) if layout else ""),
            claim.fact("table", name, state.text() if layout else ""),
            *(claim.fact("seal", name, "", fact.item) for fact in void if fact.item not in renewed),
            *facts, *dropped,
        ])  # fmt: skip
    if old and old.hashed:
        forget_secret_if_unused(ledger)


def adopt_restored(connections: Connections) -> None:
    """Restored tables have new UUIDs but are not new: their seals hold. Each then recovers by difference."""
    ledger = connections.ledger
    objects = ledger.objects()
    for name, layout in ledger.layouts().items():
        with claimed(connections, layout) as claim:
            state = table_state(ledger, name)
            now = {each: objects.get(each, uuid) for each, uuid in state.storage.objects.items()}
            ledger.write([claim.fact("table", name, state.but(state.storage.but(objects=now)).text())])
    ledger.note_home()


def _carry_over(
    connections: Connections, claim: Claim, change: Alteration, state: TableState, kept: set[str]
) -> tuple[TableState, list[Fact]]:
    """The table's rows are still there. Keep what is known of them, and name in `kept` whose seals still hold."""
    ledger, old, new = connections.ledger, change.old, change.new
    known, checkpoint, inherited = state.summaries, state.checkpoint, dict(state.summaries.inherited)
    facts = [
        fact for name in change.rebuilt_rollups for fact in _inherit(ledger, claim, change, name, state, inherited)
    ]
    whole_from = {table: day for table, day in known.whole_from.items() if table in kept}
    known = known.but(whole_from=whole_from, inherited=inherited)
    if change.moves_days or any(s.table in kept and s.feed not in kept for s in summaries(new)):
        # Rows may have gone by while a summary had no feed, so the next writer checks every day.
        known = known.but(open_days=sorted(map(day_text, RawTable(ledger.clickhouse, new).rows_by_day(EVERY_DAY))))
    if not change.moves_days:
        kept.add(new.raw)
    source = connections.source(new.source) if new.source in connections.workspace.declaration.sources else None
    if (old.source, old.relation) != (new.source, new.relation):
        checkpoint = checkpoint.but(log=LogState())
    elif source:
        checkpoint = source.migrated(change, checkpoint)
    if old.key != new.key and (not source or source.can_scan):
        RejectedRows(ledger, claim, old).release_all()  # the recovery finds them again, under their new keys
    began, carried = state.journals.history_from, carried_over(old, new).get(history_table(new), {})
    began = {
        name: began[was.name] for name, was in carried.items() if was.name in began and name not in change.redefined
    }
    return state.but(known, checkpoint, state.journals.but(history_from=began)), facts


def _carry_closes(
    ledger: Ledger, claim: Claim, old: Layout | None, new: Layout | None, state: TableState
) -> tuple[TableState, list[Fact]]:
    """Also return the facts that drop the receipts of closes whose lines the plan dropped."""
    if not old or not closing_rollups(old):
        return state, []
    carried, known = carried_over(old, new) if new else {}, state.journals
    lost = [each.name for each in closing_rollups(old) if each.table not in carried]
    explained = [each.name for each in closing_rollups(old) if ContributionSql(each).table in carried]
    first = state.first_open_day(old, utc_today())  # a longer retention brings back raw rows, and not those of closes
    known = known.but(
        explained_from={name: max(day, first) for name, day in known.explained_from.items() if name in explained},
        last_close={name: last for name, last in known.last_close.items() if name not in lost},
    )
    void = [claim.fact("close", name, "", fact.item) for name in lost for fact in ledger.read("close", name)]
    return state.but(known), void


def _inherit(
    ledger: Ledger,
    claim: Claim,
    change: Alteration,
    name: str,
    state: TableState,
    inherited: dict[str, tuple[date, date]],
) -> list[Fact]:
    """Give a rebuilt rollup the sealed days of the old one, if they follow from them, and note that in `inherited`."""
    clickhouse, rows = ledger.clickhouse, inherited_rows(change.old, change.new, name)
    before, after = RollupSql(change.old, name).summary(), RollupSql(change.new, name).summary()
    first, end = inherited.pop(before.table, (state.summaries.whole_from.get(before.table, date.max), state.closed))
    days = EVERY_DAY.since(max(first, after.first_live_day(utc_today()))).before(end)
    if not rows or not days:
        return []
    table = SummaryTable(RawTable(clickhouse, change.new), after)
    with scratch_table(clickhouse, after.types) as scratch:
        clickhouse.run(
            f"INSERT INTO {scratch} SELECT {rows[0]} FROM {clickhouse.table(before.table)} "
            f"WHERE {rows[1]} AND {within(before.time, days)}"
        )
        table.true_up_from(claim, scratch, days)
    inherited[after.table] = (first, end)
    seals = table.checksums(days).items()
    return [claim.fact("seal", change.new.name, value, f"{after.table}/{day_text(day)}") for day, value in seals]
