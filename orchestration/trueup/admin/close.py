"""`close`: proves a rollup's buckets before a day, and appends their difference from all earlier closes."""

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import date

from trueup.admin.close_proof import Proof
from trueup.admin.periods import days_before, edge_of
from trueup.days import utc_now
from trueup.errors import TransientError, TrueupError
from trueup.failpoints import failpoint
from trueup.schema.closes import ADJUSTMENT, ClosingSql, closing_named
from trueup.schema.contributions import DAY, ContributionSql
from trueup.schema.types import FEW_YEARS
from trueup.store.claim import Claim
from trueup.store.closes import ClosedLines, is_adjustment, remove_uncommitted
from trueup.store.contributions import ChangedDays, Contributions
from trueup.store.receipts import FORMAT, Receipt, receipts
from trueup.store.writer import Writer
from trueup.sync.connections import Connections
from trueup.sync.table import Table
from trueup.verify.table import require_loaded

_LONGEST_NAME = 100


def close(connections: Connections, rollup: str, name: str, until: date) -> Receipt:
    """A close that was made before is not made again: this returns its receipt."""
    table, closing = table_of(connections, rollup)
    with one_close_at_a_time(table) as claim, ExitStack() as cleanup:
        earlier = receipts(table.ledger, rollup)
        if made := _made_before(earlier, name, until):
            return made
        edge, position = edge_of(table.ledger.clickhouse, closing, until, earlier), table.source.position()
        proof = Proof(table, closing, days_before(edge), cleanup)
        proof.make(connections)
        attempt = _Attempt(table, closing, earlier, edge)
        attempt.prepare(claim)
        failpoint("close_prepared")
        with table.lock() as writer:
            proof.confirm()
            proof.rebuild_stale(writer)
            attempt.write(writer, name)
            failpoint("close_written")
            receipt = attempt.commit(writer, name, until, position)
            failpoint("close_committed")
        proof.renew_verdict()
        return receipt


@contextmanager
def dry_run(connections: Connections, rollup: str, name: str, until: date) -> Iterator[str]:
    """Prove the buckets, and give a SELECT of the lines that `close` would book, or has booked under this name."""
    table, closing = table_of(connections, rollup)
    earlier, lines = receipts(table.ledger, rollup), ClosedLines(table.ledger.clickhouse, closing)
    with ExitStack() as cleanup:
        if made := _made_before(earlier, name, until):
            rows, is_late = lines.of(made.attempt), ADJUSTMENT
        else:
            edge = edge_of(table.ledger.clickhouse, closing, until, earlier)
            proof = Proof(table, closing, days_before(edge), cleanup)
            proof.make(connections)
            rows, is_late = f"({lines.due(earlier, edge, proof.rebuilt_state())})", is_adjustment(earlier)
        yield f"{closing.shown(rows, f'toBool({is_late}) AS adjustment')} ORDER BY {closing.grain}"


def table_of(connections: Connections, rollup: str) -> tuple[Table, ClosingSql]:
    closing = closing_named(connections.ledger.layouts().values(), rollup)
    table = connections.table_named(closing.layout.name)
    require_loaded(table)
    return table, ClosingSql(table.layout, rollup)


@contextmanager
def one_close_at_a_time(table: Table) -> Iterator[Claim]:
    """A close copies rows before it takes the table's lock. Whoever holds this one knows that no copy is under way."""
    subject, locks = f"close of {table.name}", table.source.locks
    with locks.holding(subject):
        claim = Claim(table.ledger, subject, locks.confirm)
        table.ledger.clickhouse.wait_out(subject)
        yield claim


def _made_before(earlier: list[Receipt], name: str, until: date) -> Receipt | None:
    if not name or name != name.strip() or len(name) > _LONGEST_NAME or not name.isprintable():
        raise TrueupError(
            f"A close's name is 1 to {_LONGEST_NAME} printable characters with no space at either end, such as 2026-01."
        )
    made = next((each for each in earlier if each.close == name), None)
    if made and made.until != until:
        raise TrueupError(
            f"Close {name!r} of {made.rollup} was made with --until {made.until}, and never changes. Use another name."
        )
    return made


class _Attempt:
    """Nothing that it writes shows until `commit`."""

    def __init__(self, table: Table, closing: ClosingSql, earlier: list[Receipt], edge: int) -> None:
        self._table, self._closing, self._earlier, self._edge = table, closing, earlier, edge
        self._number = secrets.randbelow(2**53 - 1) + 1  # any reader of JSON keeps it exact
        self._lines = ClosedLines(table.ledger.clickhouse, closing)
        self._rows = Contributions(table.raw, closing, [*(each.attempt for each in earlier), self._number], edge)
        with table.lock() as writer:
            self._state, self._changed = writer.state, ChangedDays(table.ledger, table.name)
            self._days = days_before(edge).since(writer.first_open_day)
            self._confirm(writer)
            for journal in (closing.table, ContributionSql(closing).table):
                remove_uncommitted(table.ledger.clickhouse, journal, earlier)
        whole = self._state.journals.explained_from.get(closing.name)
        self._listed = f"{is_adjustment(earlier)} AND {DAY.name} >= toDate32('{whole}')" if whole else "false"

    def _confirm(self, writer: Writer) -> None:
        if writer.state.storage != self._state.storage or receipts(writer.ledger, self._closing.name) != self._earlier:
            raise TransientError(f"{self._table.name} was restored or migrated during the close. Run it again.")

    def prepare(self, claim: Claim) -> None:
        """The long part, during which the stream goes on."""
        self._rows.true_up(claim, self._days, self._listed)

    def write(self, writer: Writer, name: str) -> None:
        self._confirm(writer)
        self._rows.true_up(writer.claim, self._changed.among(self._days).since(writer.first_open_day), self._listed)
        self._lines.write(writer.claim, self._number, name, self._earlier, self._edge)

    def commit(self, writer: Writer, name: str, until: date, position: int) -> Receipt:
        rollup, known = self._closing.name, writer.state.journals
        (lines, totals), (late, adjustments) = (self._lines.totals(self._number, each) for each in ("true", ADJUSTMENT))
        receipt = Receipt(
            format=FORMAT, rollup=rollup, close=name, number=len(self._earlier) + 1, until=until, edge=self._edge,
            closed_at=utc_now().isoformat(timespec="seconds"), source=writer.layout.source, position=position,
            lines=lines, totals=totals, adjustment_lines=late, adjustments=adjustments, attempt=self._number,
            previous=self._earlier[-1].sha256 if self._earlier else None,
        )  # fmt: skip
        receipt = receipt.model_copy(update={"sha256": receipt.digest(self._lines.text(self._number))})
        whole = {rollup: max(writer.first_open_day, FEW_YEARS[0])}
        known = known.but(explained_from=known.explained_from | whole, last_close=known.last_close | {rollup: name})
        writer.commit(known, receipt.fact(writer.claim.stamp()))
        return receipt
