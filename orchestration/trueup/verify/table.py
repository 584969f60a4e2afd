"""Verifying, repairing and backfilling one table."""

from trueup.days import EVERY_DAY, Days
from trueup.errors import TrueupError
from trueup.schema.layout import Layout
from trueup.store.rejected import RejectedRows, all_rejected
from trueup.store.scratch import drop_abandoned
from trueup.store.states import table_state
from trueup.sync.difference import comparable_days, true_up_days
from trueup.sync.history import rebuild_sealed
from trueup.sync.routine import seal_due
from trueup.sync.session import Session
from trueup.verify.findings import Finding, Report
from trueup.verify.retention import check_retention
from trueup.verify.source import check_source
from trueup.verify.summaries import check_summary, mend_summary
from trueup.verify.verdicts import record_verdict

_MOST_REJECTED_SHOWN = 20


def verify(
    session: Session, layout: Layout, days: Days = EVERY_DAY, *, repair: bool = False, reseal: bool = False
) -> Report:
    """`reseal` lets a repair rebuild stale sealed days, which is a backfill of them."""
    require_loaded(session, layout)
    drop_abandoned(session.ledger.clickhouse)
    report = _check(session, layout, days, repair=repair)
    if repair and days == EVERY_DAY and layout.source_type == "debezium" and session.can_read(layout):
        dismiss(session, layout, rows=False)  # whatever those messages said, the source has now been asked
    if repair and report.findings:
        faulty = Days.of(finding.day for finding in report.findings if finding.check != "rejected").widened()
        if reseal:
            rebuild_sealed(session, layout, Days.of(f.day for f in report.findings if f.day in days))
        # Nothing is called mended until a second look finds it so.
        remaining = _check(session, layout, faulty, repair=False).findings
        still = {(finding.check, finding.subject, finding.day) for finding in remaining}
        report.findings = [each for each in report.findings if (each.check, each.subject, each.day) not in still]
        for finding in report.findings:
            finding.mended = True
        report.findings += remaining
    record_verdict(session.ledger, layout.name, days, report.unmended)
    return report


def backfill(session: Session, layout: Layout, days: Days) -> None:
    """Make these days of the raw table, its look-up tables and its rollups what the source says."""
    require_loaded(session, layout)
    seal_due(session, layout)
    _true_up_summaries(session, layout, days, rollups=False)
    true_up_days(session, layout, comparable_days(session, layout, days))
    _true_up_summaries(session, layout, days, rollups=True)
    rebuild_sealed(session, layout, days)


def dismiss(session: Session, layout: Layout, *, rows: bool) -> int:
    """Forget the messages that are set aside, and perhaps the rows. Return how many there were."""
    with session.writer(layout) as writer:
        lists = [RejectedRows(session.ledger, writer.claim, layout, messages=True), *[writer.rejected] * rows]
        count = sum(len(each.current) for each in lists)
        for each in lists:
            each.release_all()
    return count


def _true_up_summaries(session: Session, layout: Layout, days: Days, *, rollups: bool) -> None:
    for summary in table_state(session.ledger, layout.name).filled(layout):
        if summary.is_rollup == rollups:
            mend_summary(session, layout, summary, check_summary(session, layout, summary, days))


def require_loaded(session: Session, layout: Layout) -> None:
    if not table_state(session.ledger, layout.name).loaded:
        raise TrueupError(f"{layout.name} is not loaded yet. Run `trueup sync`, or wait for the one that runs.")


def _check(session: Session, layout: Layout, days: Days, *, repair: bool) -> Report:
    report = Report(layout.name)
    seal_due(session, layout)
    filled = table_state(session.ledger, layout.name).filled(layout)
    wrong = [(summary, check_summary(session, layout, summary, days)) for summary in filled]
    for summary, findings in wrong if repair else ():
        if not summary.is_rollup:  # raw rows are found through these, so they go first
            mend_summary(session, layout, summary, findings)
    check_source(session, layout, comparable_days(session, layout, days), report, repair=repair)
    for summary, findings in wrong:
        report.findings += findings
        if repair and summary.is_rollup:
            mend_summary(session, layout, summary, findings)
    report.findings += check_retention(session, layout, days, repair=repair)
    report.findings += rejected_findings(session, layout)
    return report


def rejected_findings(session: Session, layout: Layout) -> list[Finding]:
    rejected = all_rejected(session.ledger, layout)
    findings = [
        Finding("rejected", layout.name, each.day, str(each), columns=[each.column])
        for each in rejected[:_MOST_REJECTED_SHOWN]
    ]
    if more := len(rejected) - len(findings):
        findings.append(Finding("rejected", layout.name, None, f"{more:,} more are set aside, in _tu_rejected"))
    return findings
