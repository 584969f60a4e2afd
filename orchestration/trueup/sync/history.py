"""Days before the raw table's retention: rollups that outlive their rows, and raw days brought back."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import pyarrow as pa

from trueup.days import EVERY_DAY, Days, differing
from trueup.errors import TrueupError
from trueup.failpoints import failpoint
from trueup.progress import bar, log
from trueup.schema.layout import Layout
from trueup.schema.rollups import rollups
from trueup.schema.summaries import Summary
from trueup.store.client import BATCH, Rows
from trueup.store.raw import RawTable
from trueup.store.scratch import scratch_table
from trueup.store.seals import discard_closed_rows, sealing
from trueup.store.states import table_state
from trueup.store.summaries import SummaryTable
from trueup.store.writer import SLICE_BYTES, Writer
from trueup.sync.difference import Sieve
from trueup.sync.session import Session

Scopes = Sequence[tuple[Summary, Days]]


@dataclass(frozen=True)
class FromSource:
    """A rollup's days as the source gives them now, in a scratch table."""

    stored: SummaryTable
    days: Days
    scratch: str


@contextmanager
def rollups_from_source(session: Session, layout: Layout, scopes: Scopes) -> Iterator[tuple[list[FromSource], Sieve]]:
    """One pass and one snapshot: no replay could mend a row that was missed or read twice."""
    clickhouse = session.ledger.clickhouse
    raw = RawTable(clickhouse, layout)
    sieve, built, days = Sieve(raw), [], Days()
    with ExitStack() as cleanup:
        for summary, scope in scopes:
            if scope and session.can_read(layout):
                scratch = cleanup.enter_context(scratch_table(clickhouse, summary.types))
                built.append(FromSource(SummaryTable(raw, summary), scope, scratch))
                days |= scope

        def add(pieces: Iterator[pa.Table]) -> None:
            for gathered in _gathered(sieve.sift(pieces, advance)):
                rows = Rows.of(gathered, layout.columns)
                for each in built:
                    select = each.stored.summary.select(f"(SELECT *, toInt8(1) AS _sign FROM {BATCH})")
                    clickhouse.run(f"INSERT INTO {each.scratch} {select}", rows)

        if days:
            reader = session.reader(layout)
            with bar(f"Reading expired days of {layout.name}", reader.expected_rows(days)) as advance:
                reader.scan(days, add)
        yield built, sieve


def _gathered(pieces: Iterator[pa.Table]) -> Iterator[pa.Table]:
    held: list[pa.Table] = []
    for piece in pieces:
        held.append(piece)
        if sum(each.nbytes for each in held) > SLICE_BYTES // 2:
            yield pa.concat_tables(held)
            held = []
    if held:
        yield pa.concat_tables(held)


def rebuild_expired(session: Session, layout: Layout, scopes: Scopes) -> None:
    with rollups_from_source(session, layout, scopes) as (built, sieve):
        if built:
            with session.writer(layout) as writer:
                for each in built:
                    reseal(writer, each, each.days)
                    sieve.record(writer, each.days)


def sealed_scopes(session: Session, layout: Layout, days: Days) -> Scopes:
    """For each rollup, those of `days` that are sealed and that the source still has."""
    state = table_state(session.ledger, layout.name)
    days = days.since(layout.first_unpruned_day()).before(state.closed)
    return [(each, days.since(each.first_live_day())) for each in state.filled(layout) if each.is_rollup]


def rebuild_sealed(session: Session, layout: Layout, days: Days) -> None:
    rebuild_expired(session, layout, sealed_scopes(session, layout, days))


def reseal(writer: Writer, fresh: FromSource, days: Days) -> None:
    wanted = fresh.stored.checksums(days, fresh.scratch)
    if changed := differing(wanted, fresh.stored.checksums(days)):
        fresh.stored.true_up_from(writer.claim, fresh.scratch, days)
        writer.note_changed(changed)
    failpoint("before_reseal")
    writer.close()
    writer.ledger.write(sealing(writer, fresh.stored.summary.table, days, wanted))


def refill(session: Session, writer: Writer) -> None:
    """After the retention was raised: bring raw days back without counting them in rollups again."""
    layout, state = writer.layout, writer.state
    first = max(layout.first_live_day(), layout.first_unpruned_day())
    if not session.can_read(layout):
        raise TrueupError(
            f"the raw days before {state.closed} have expired, and only Postgres can give them back. "
            f"Add `url` to source {layout.source}, or restore the shorter `retention_days`"
        )
    days = EVERY_DAY.since(first).before(state.closed)
    log.info("%s: refilling the raw days before %s", layout.name, state.closed)
    discard_closed_rows(writer)
    reader, sieve = session.reader(layout), Sieve(writer.raw)
    with bar(f"Refilling {layout.name}", reader.expected_rows(days)) as advance:
        reader.scan(days, lambda pieces: writer.load(sieve.sift(pieces, advance), quiet=True))
    sieve.record(writer, days)
    for summary in rollups(layout):
        writer.touch(SummaryTable(writer.raw, summary).checksums(days))
    state.closed = first
    writer.save()
    failpoint("refilled")
    for summary in rollups(layout):
        writer.true_up_summary(summary, days)
