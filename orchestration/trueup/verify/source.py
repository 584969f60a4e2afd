"""Source agreement: every column of every row, without calling a change in flight a fault."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from trueup.days import Day, Days, in_order
from trueup.progress import counted, log
from trueup.quoting import pg_name
from trueup.schema.layout import Layout
from trueup.schema.matching import positions
from trueup.schema.values import convert, key_texts
from trueup.sources.postgres import moments
from trueup.sources.postgres.copy import copy_rows
from trueup.sources.postgres.cursor import Cursor
from trueup.sources.postgres.replication import SlotCopy
from trueup.store.comparison import Mismatch
from trueup.store.raw import NET, RawTable, rows_in
from trueup.store.seals import Seals
from trueup.store.states import source_state
from trueup.sync.difference import Compared, compared, mend_by_key, true_up_days
from trueup.sync.session import Session
from trueup.verify.findings import Finding, Report

_EXAMPLE_KEYS = 3
_DAYS_WITH_EXAMPLES = 30


def check_source(session: Session, layout: Layout, days: Days, report: Report, *, repair: bool) -> None:
    if not days:
        return
    if layout.streamed:
        # The copy is made first. So a key that it shows no change for was fully applied, and stayed as it was.
        with slot_copy(session, layout.source) as pending, compared(session, layout, days) as found:
            truncated = found.suspects and pending and _excuse_streamed(session, found, pending)
            faults = {} if truncated else found.comparison.mismatches()
            _report(session, found, faults, report)
            if repair and not truncated:
                mend_by_key(session, found)
        return
    with session.writer(layout) as writer:
        with compared(session, layout, days) as found:
            if found.suspects and layout.cursor:
                _excuse_unsettled(found, Cursor(found.reader, writer.state.cursor))
            faults = _unexplained(found, Seals(session.ledger, layout.name))
            _report(session, found, faults, report)
        if repair:
            true_up_days(session, layout, Days.of(faults))


@contextmanager
def slot_copy(session: Session, name: str) -> Iterator[SlotCopy | None]:
    """None if there is no slot to copy, and so nothing in flight."""
    source, state = session.source(name), source_state(session.ledger, name)
    slot = source.slot(state.slot)
    status = slot.status() if state.slot else None
    if not status or not status.usable or source.publication(state.publication).ownership() is None:
        log.warning("%s has no working slot, so no change is on its way. Run `trueup sync`", name)
        yield None
        return
    with slot.copy(source.connect(replication=True), state.publication) as copy:
        yield copy


def _excuse_streamed(session: Session, found: Compared, pending: SlotCopy) -> bool:
    """Excuse each key with a change in the stream. Return whether a TRUNCATE is on its way."""
    layout, oid = found.reader.layout, found.reader.relation.oid
    now, stream = moments.mark(session.source(layout.source).connection), pending.stream()
    while stream.position < now:
        batch = stream.read(0.2, now)
        if batch.truncates(oid):
            return True
        if oid in batch.rows.tables():
            keys = batch.changes(oid, layout, keys_only=True).rows
            found.comparison.excuse(convert(keys, layout.key_columns).fit_rows)
    return False


def _excuse_unsettled(found: Compared, cursor: Cursor) -> None:
    reader, key = found.reader, found.reader.layout.key
    query = f"SELECT {', '.join(map(pg_name, key))} FROM {reader.relation.from_clause} WHERE {cursor.unsettled}"
    for keys in copy_rows(reader.connection, query, key):
        found.comparison.excuse(convert(keys, reader.layout.key_columns).fit_rows)


def _unexplained(found: Compared, seals: Seals) -> dict[Day, Mismatch]:
    """A day that still equals its last snapshot is only behind. A cursor must miss nothing but deletes."""
    layout, comparison = found.reader.layout, found.comparison
    sealed, unsealed = seals.of(layout.raw), seals.written_since(layout.raw, comparison.days)
    faults = {}
    for day, mismatch in comparison.mismatches().items():
        if day not in unsealed and sealed.get(day) != comparison.stored_checksums.get(day):
            faults[day] = mismatch
        elif layout.cursor and (mismatch.missing or mismatch.changed):
            faults[day] = Mismatch(mismatch.missing, 0, mismatch.changed)
    return faults


def _report(session: Session, found: Compared, faults: dict[Day, Mismatch], report: Report) -> None:
    layout, checksums = found.reader.layout, found.comparison.source_checksums
    report.rows += sum(map(rows_in, checksums.values()))
    report.days += sum(day is not None for day in checksums)
    report.in_flight += found.suspects - sum(m.missing + m.extra + m.changed for m in faults.values())
    for n, day in enumerate(in_order(faults)):
        mismatch = faults[day]
        parts = [
            mismatch.missing and f"{counted(mismatch.missing, 'row')} missing from ClickHouse",
            mismatch.extra and f"{counted(mismatch.extra, 'row')} only in ClickHouse",
            mismatch.changed and f"{counted(mismatch.changed, 'row')} unlike the source",
        ]
        finding = Finding("source", layout.name, day, ", ".join(part for part in parts if part))
        if n < _DAYS_WITH_EXAMPLES:
            _add_examples(finding, found, RawTable(session.ledger.clickhouse, layout))
        report.findings.append(finding)


def _add_examples(finding: Finding, found: Compared, raw: RawTable) -> None:
    layout, key = raw.layout, list(raw.layout.key)
    identities = found.comparison.examples(finding.day, _EXAMPLE_KEYS)
    stored = raw.stored(identities, layout.first_live_day(), Days.of([finding.day]))
    if layout.streamed:
        wanted = convert(found.reader.fetch(key_texts(identities, layout.key_columns)), layout.columns).fit_rows
    else:
        wanted = found.comparison.source_rows(identities)
    if not key:
        shown = [column for column in layout.columns if not column.array][:4]
        rows = pa.concat_tables([wanted, stored.select(layout.names)])
        finding.keys = key_texts(rows, shown).to_pylist()[:_EXAMPLE_KEYS]
        return
    finding.keys = key_texts(identities, layout.key_columns).to_pylist()[: identities.num_rows]
    twins = positions(stored.select(key), wanted.select(key))
    stored, wanted = stored.filter(twins >= 0), wanted.take(twins[twins >= 0])
    finding.columns = [
        name for name in layout.names if (positions(stored.select([*key, name]), wanted.select([*key, name])) < 0).any()
    ]
    if stored.num_rows and not finding.columns:
        stray = (stored[NET].to_numpy() < 0).any()
        finding.problem += ": a stray cancel row" if stray else ": stored more than once"
