"""The standing verdict on each table. A day stays faulty until a check that covers it passes."""

import time
from collections.abc import Iterable
from datetime import date

from pydantic import Field

from trueup.days import Day, Days, day_from_text, day_text
from trueup.store.ledger import Fact, Ledger
from trueup.store.states import State
from trueup.verify.findings import AGREEMENT_CHECKS, CheckName, Finding


class Verdict(State):
    at: float = 0
    faults: dict[CheckName, list[str]] = Field(default_factory=dict)
    scheduled_at: float = 0
    rotation: date = date.min
    """The first day of the next scheduled check's share of old days."""
    changes_seen: int = 0
    """The stamp of the latest changed day that a scheduled check has considered."""

    @property
    def blocks(self) -> bool:
        return any(self.faults.get(check) for check in AGREEMENT_CHECKS)

    def faulty_days(self) -> set[Day]:
        return {day_from_text(day) for days in self.faults.values() for day in days}


def verdicts(ledger: Ledger) -> dict[str, Verdict]:
    return {fact.name: Verdict.parse(fact.value) for fact in ledger.read("verdict") if not fact.item}


def save_verdict(ledger: Ledger, table: str, verdict: Verdict) -> None:
    ledger.write([Fact("verdict", table, "", verdict.text(), time.time_ns())])


def record_verdict(ledger: Ledger, table: str, checked: Days, findings: Iterable[Finding]) -> None:
    verdict = verdicts(ledger).get(table, Verdict())
    faults: dict[CheckName, set[str]] = {
        check: {day for day in days if day_from_text(day) not in checked}
        for check, days in verdict.faults.items()
        if check != "rejected"
    }
    for finding in findings:
        faults.setdefault(finding.check, set()).add(day_text(finding.day))
    verdict.at, verdict.faults = time.time(), {check: sorted(days) for check, days in faults.items() if days}
    save_verdict(ledger, table, verdict)
