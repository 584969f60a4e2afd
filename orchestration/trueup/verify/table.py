"""Verifying, repairing and backfilling one table."""

from contextlib import suppress

from trueup.days import EVERY_DAY, Days
from trueup.errors import TrueupError
from trueup.store.rejected import RejectedRows, all_rejected
from trueup.store.scratch import drop_abandoned
from trueup.store.writer import refuse_if_migrating
from trueup.sync.difference import comparable_days, true_up_days
from trueup.sync.handover import objects_of
from trueup.sync.history import rebuild_sealed
from trueup.sync.routine import seal_due
from trueup.sync.table import Table
from trueup.verify.closes import check_closes
from trueup.verify.definitions import check_definitions, mend_definitions, unswapped
from trueup.verify.findings import Finding, Report
from trueup.verify.history import check_history
from trueup.verify.retention import OnSealed, check_retention
from trueup.verify.source import check_source
from trueup.verify.summaries import check_summary, mend_summary
from trueup.verify.verdicts import clock, kept_days, record_failure, record_verdict, verdict_on

_MOST_REJECTED_SHOWN = 20


def verify(
    table: Table,
    days: Days = EVERY_DAY,
    *,
    repair: bool = False,
    reseal: bool = False,
    on_sealed: OnSealed | None = None,
) -> Report:
    """`reseal` lets a repair rebuild stale sealed days, which is a backfill of them."""
    ledger, began = table.ledger, clock(table.ledger)
    try:
        report = _verified(table, days, on_sealed, repair=repair, reseal=reseal)
    except TrueupError as error:
        with suppress(TrueupError):  # ClickHouse itself may be what is out of reach
            record_failure(ledger, table.name, f"the last check could not run. {error}")
        raise
    known = kept_days(table)
    record_verdict(ledger, report, days, known, began)
    comparable = comparable_days(table, EVERY_DAY)
    report.days_in_all = report.days + sum(day in comparable and day not in days for day in known if day)
    report.oldest_proof = verdict_on(ledger, table.name).oldest_proof(known)
    return report


def _verified(table: Table, days: Days, on_sealed: OnSealed | None, *, repair: bool, reseal: bool) -> Report:
    altered = check_definitions([table])[table.name]
    if altered and repair:
        mend_definitions(table)
    if altered and not all(objects_of(table.ledger, table.layout).values()):
        return Report(table.name, findings=altered, undecided="its rows cannot be compared until that is mended")
    require_loaded(table)
    drop_abandoned(table.ledger.clickhouse)
    report = _check(table, days, repair=repair, on_sealed=on_sealed)
    if repair and days == EVERY_DAY and table.source.repair_settles_messages and table.source.can_scan:
        dismiss(table, rows=False)  # whatever those messages said, the source has now been asked
    faulty = {finding.day for finding in report.findings if finding.check != "rejected"}
    report.findings = altered + report.findings
    if repair and (report.findings or report.unproved_days):
        if reseal:
            rebuild_sealed(table, Days.of(f.day for f in report.findings if f.day in days))
        # Nothing is called mended until a second look finds it so.
        again = _check(table, Days.of(faulty | report.unproved_days.keys()).widened(), repair=False)
        remaining = check_definitions([table])[table.name] + again.findings
        still = {(finding.check, finding.subject, finding.day) for finding in remaining}
        report.findings = [each for each in report.findings if (each.check, each.subject, each.day) not in still]
        for finding in report.findings:
            finding.mended = True
        report.findings += remaining
        report.unproved_days, report.undecided = again.unproved_days, report.undecided or again.undecided
    return report


def backfill(table: Table, days: Days, *, rebuild_stale: bool = False) -> list[Finding]:
    """Make these days of the raw table, its look-up tables and its rollups what the source says.

    A seal may be the only record of rows that the source has pruned. So a stale sealed day is rebuilt only if no open
    day is among `days`, or with `rebuild_stale`. Return those that were left.
    """
    require_loaded(table)
    seal_due(table)
    _true_up_summaries(table, days, rollups=False)
    true_up_days(table, comparable_days(table, days))
    _true_up_summaries(table, days, rollups=True)
    check_history(table, Report(table.name), repair=True)
    if rebuild_stale or not days.since(table.state().closed).ranges:
        rebuild_sealed(table, days)
        return []
    found = check_retention(table, days, repair=True)
    if any(finding.check != "stale" for finding in found):  # it has mended those that it could
        found = check_retention(table, days, repair=False)
    return found


def dismiss(table: Table, *, rows: bool) -> int:
    """Forget the messages that are set aside, and perhaps the rows. Return how many there were."""
    with table.lock() as writer:
        lists = [RejectedRows(table.ledger, writer.claim, table.layout, messages=True)]
        if rows:
            lists.append(writer.rejected)
        count = sum(len(each.current) for each in lists)
        for each in lists:
            each.release_all()
    return count


def _true_up_summaries(table: Table, days: Days, *, rollups: bool) -> None:
    for summary in table.state().filled(table.layout, table.today):
        if summary.is_rollup == rollups:
            mend_summary(table, summary, check_summary(table, summary, days))


def require_loaded(table: Table) -> None:
    if not table.state().loaded:
        raise TrueupError(f"{table.name} is not loaded yet. Run `trueup sync`, or wait for the one that runs.")


def _check(table: Table, days: Days, *, repair: bool, on_sealed: OnSealed | None = None) -> Report:
    report = Report(table.name)
    seal_due(table)
    state = table.state()
    refuse_if_migrating(table.name, state)
    wrong = [(summary, check_summary(table, summary, days)) for summary in state.filled(table.layout, table.today)]
    for summary, findings in wrong if repair else ():
        if not summary.is_rollup:  # raw rows are found through these, so they go first
            mend_summary(table, summary, findings)
    check_source(table, comparable_days(table, days), report, repair=repair)
    check_history(table, report, repair=repair)
    for summary, findings in wrong:
        report.findings += findings
        if repair and summary.is_rollup:
            mend_summary(table, summary, findings)
    report.findings += check_retention(table, days, repair=repair, on_sealed=on_sealed)
    report.findings += check_closes(table)
    report.findings += rejected_findings(table)
    mend = "Run `trueup sync`, or wait for the one that runs"
    if unfilled := state.unfilled(table.layout, table.today):
        report.undecided = f"{unfilled[0].name} is not filled yet. {mend}"
    elif state.needs_refill(table.layout, table.today):
        report.undecided = f"its older raw days are not refilled yet. {mend}"
    elif unswapped(table):
        report.undecided = f"its views wait for a migration to end. {mend}"
    return report


def rejected_findings(table: Table) -> list[Finding]:
    rejected = all_rejected(table.ledger, table.layout, table.today)
    findings = [
        Finding("rejected", table.name, each.day, str(each), columns=[each.column] if each.column else [])
        for each in rejected[:_MOST_REJECTED_SHOWN]
    ]
    if more := len(rejected) - len(findings):
        findings.append(Finding("rejected", table.name, None, f"{more:,} more are set aside, in _tu_rejected"))
    return findings
