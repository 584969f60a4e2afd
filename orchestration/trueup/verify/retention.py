"""TTL agreement: a day is whole and equal, or expired and equal to its seal."""

from collections.abc import Callable, Iterator
from datetime import timedelta

from trueup.days import EVERY_DAY, Day, Days, differing, in_order
from trueup.pipeline.converter import Converter
from trueup.schema.layout import GRACE_DAYS
from trueup.store.seals import Seals, seal_expired
from trueup.store.summaries import SummaryTable
from trueup.sync.history import FromSource, reseal, rollups_from_source
from trueup.sync.table import Table
from trueup.verify.findings import Finding
from trueup.verify.stale import changed_groups

OnSealed = Callable[[FromSource, set[Day], Converter], None]
"""Is shown a rollup's sealed days as they were just read from the source, and which of them are stale."""
_DAYS_WITH_EXAMPLES = 30


def check_retention(table: Table, days: Days, *, repair: bool, on_sealed: OnSealed | None = None) -> list[Finding]:
    return [
        *_unsealed(table),
        *_pruned_days(table, days),
        *_expired_days(table, days, on_sealed, repair=repair),
    ]


def _unsealed(table: Table) -> Iterator[Finding]:
    state = table.state()
    overdue = table.first_live_day - timedelta(1) if table.layout.retention_days else state.closed
    if state.closed < overdue or (state.closed == overdue and table.layout.retention_days and _disagrees(table)):
        problem = (
            f"expired and is not sealed, and its raw rows go {GRACE_DAYS} days later. Run `trueup verify --repair`"
        )
        yield Finding("retention", table.name, overdue, problem)


def _disagrees(table: Table) -> bool:
    """Tells a day that could not be sealed from one that expired a moment ago."""
    with table.lock() as writer:
        return bool(seal_expired(writer, writer.layout.first_live_day(writer.today)))


def _pruned_days(table: Table, days: Days) -> Iterator[Finding]:
    first = table.state().first_open_day(table.layout, table.today)
    raw = table.raw

    def broken(scope: Days) -> set[Day]:
        found, seals = raw.checksums(scope), Seals(table.ledger, table.name)
        return differing(found, seals.of(table.layout.raw, scope)) - seals.written_since(table.layout.raw, scope)

    days = days.since(first).before(table.first_unpruned_day)
    if days and (doubtful := broken(days)):
        with table.lock():
            confirmed = broken(Days.of(doubtful).widened())
        for day in in_order(confirmed):
            problem = "its raw rows differ from their seal, and the source has pruned them. Restore a backup"
            yield Finding("retention", table.name, day, problem)


def _expired_days(table: Table, days: Days, on_sealed: OnSealed | None, *, repair: bool) -> Iterator[Finding]:
    state = table.state()
    expired = [
        (s, days.since(s.first_live_day(table.today)).before(state.closed))
        for s in state.filled(table.layout, table.today)
        if s.is_rollup
    ]
    raw, at_source = table.raw, EVERY_DAY.since(table.first_unpruned_day)
    scopes = [(summary, scope.since(table.first_unpruned_day)) for summary, scope in expired]
    with rollups_from_source(table, scopes) as (built, converter):
        fresh = {each.stored.summary.name: each for each in built}
        for summary, scope in expired:
            if not scope:
                continue
            stored, rebuilt = SummaryTable(raw, summary), fresh.get(summary.name)
            now = stored.checksums(rebuilt.days, rebuilt.scratch) if rebuilt else {}
            sealed = Seals(table.ledger, table.name).of(summary.table, scope)
            altered = differing(stored.checksums(scope), sealed)
            stale = {day for day in differing(now, sealed) if day in at_source}
            mendable = {day for day in altered - stale if day in at_source}
            for day in in_order(altered):
                mend = "Run `trueup verify --repair`" if day in mendable else _backfill(table, day)
                mend = mend if day in at_source else "The source has pruned it: restore a backup"
                yield Finding("retention", summary.name, day, f"differs from its seal. {mend}")
            for n, day in enumerate(in_order(stale - altered)):
                problem = f"stale: the source changed after this day was sealed. {_backfill(table, day)}"
                groups = changed_groups(table, rebuilt, day) if rebuilt and day and n < _DAYS_WITH_EXAMPLES else []
                yield Finding("stale", summary.name, day, problem, groups)
            if on_sealed and rebuilt:
                on_sealed(rebuilt, stale, converter)
            if repair and rebuilt and mendable:
                with table.lock() as writer:
                    reseal(writer, rebuilt, Days.of(mendable))


def _backfill(table: Table, day: Day) -> str:
    return f"To rebuild it, backfill it, or run `trueup verify {table.name} --repair --since {day} --until {day}`"
