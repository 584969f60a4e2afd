"""The standing verdict on each table. A day stays faulty or unproved until a later check that covers it passes.

Each day's fault, doubt and proof is a fact of its own, so checks that end together do not overwrite each other.
A fault is stamped with its check's end, and is cleared with another's start: of two that overlap, the fault holds.
"""

import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import date

from trueup.days import EVERY_DAY, Day, Days, day_from_text, day_text
from trueup.schema.rollups import shown_days
from trueup.store.ledger import Fact, Ledger
from trueup.store.states import State
from trueup.sync.table import Table
from trueup.verify.findings import AGREEMENT_CHECKS, Report

_MOST_PROBLEMS = 10
_CHECKED_EACH_TIME = ("fault/rejected/", "fault/definition/", "fault/history/", "fault/close/", "undecided")


class Schedule(State):
    """How far the scheduled checks have got."""

    scheduled_at: float = 0
    rotation: date = date.min
    """The first day of the next scheduled check's share of old days."""
    changes_seen: int = 0
    """The stamp of the latest changed day that a scheduled check has considered."""
    at: float = 0
    faults: dict[str, list[str]] = {}
    """These two are an earlier release's verdict. The next check turns them into facts of their own."""


@dataclass
class Verdict:
    schedule: Schedule = field(default_factory=Schedule)
    at: float = 0
    failed: bool = False
    """The last check could not run."""
    faults: dict[str, set[Day]] = field(default_factory=dict)
    problems: dict[Day, list[str]] = field(default_factory=dict)
    """The faults in words, where a check has left any."""
    doubts: dict[Day, str] = field(default_factory=dict)
    undecided: str | None = None
    """Why the last check could prove no day at all."""
    proofs: dict[Day, float] = field(default_factory=dict)
    whole_at: float | None = None
    """When a check last covered every day, those without rows too."""

    @property
    def blocks(self) -> bool:
        return any(self.faults.get(check) for check in AGREEMENT_CHECKS)

    @property
    def why_unproved(self) -> str | None:
        return self.undecided or next(iter(self.doubts.values()), None)

    def unsettled_days(self) -> set[Day]:
        return {day for days in self.faults.values() for day in days} | self.doubts.keys()

    def oldest_proof(self, days: Iterable[Day]) -> float | None:
        """None if one of `days` was never proved. A day that is newer than the last whole check has not aged yet."""
        days = set(days)
        never = days - self.proofs.keys()
        if never and (not self.whole_at or never & self.unsettled_days()):
            return None
        return min((self.proofs[day] for day in days - never), default=self.whole_at)


def verdicts(ledger: Ledger, table: str | None = None) -> dict[str, Verdict]:
    found: dict[str, Verdict] = {}
    for fact in (each for each in ledger.read("verdict", table) if not each.item):
        schedule = Schedule.parse(fact.value)
        faults = {check: set(map(day_from_text, days)) for check, days in schedule.faults.items()}
        found[fact.name] = Verdict(schedule, schedule.at, faults=faults)
    for fact in ledger.read("proof", table):
        verdict, seconds = found.setdefault(fact.name, Verdict()), fact.stamp / 1e9
        match fact.item.split("/"):
            case ["fault", check, day]:
                verdict.faults.setdefault(check, set()).add(day_from_text(day))
                said = [f"The {check} check found a fault"] if fact.value == "found" else fact.value.split("\n")
                verdict.problems.setdefault(day_from_text(day), []).extend(said)
            case ["doubt", day]:
                verdict.doubts[day_from_text(day)] = fact.value
            case ["proved", day]:
                verdict.proofs[day_from_text(day)] = seconds
            case ["undecided"]:
                verdict.undecided = fact.value
            case ["whole"]:
                verdict.whole_at = seconds
            case ["checked"]:
                verdict.at, verdict.failed = seconds, fact.value == "failed"
    return found


def verdict_on(ledger: Ledger, table: str) -> Verdict:
    return verdicts(ledger, table).get(table, Verdict())


def kept_days(table: Table) -> set[Day]:
    """Those that Trueup has written, and that the table or one of its rollups still shows."""
    shown = shown_days(table.layout, table.today)
    return {day for fact in table.ledger.read("day", table.name) if (day := day_from_text(fact.item)) in shown}


def clock(ledger: Ledger) -> int:
    """ClickHouse's, which every host shares."""
    return int(ledger.clickhouse.value("SELECT toUnixTimestamp64Nano(now64(9))"))


def save_schedule(ledger: Ledger, table: str, schedule: Schedule) -> None:
    ledger.write([Fact("verdict", table, "", schedule.text(), time.time_ns())])


def record_failure(ledger: Ledger, table: str, reason: str) -> None:
    """The check could not run, so it clears nothing."""
    now = clock(ledger)
    ledger.write([Fact("proof", table, "undecided", reason, now), Fact("proof", table, "checked", "failed", now)])


def record_verdict(ledger: Ledger, report: Report, checked: Days, known: set[Day], began: int) -> None:
    """`known` are the table's days, and `began` is the `clock` before the check."""
    _upgrade(ledger, report.table)
    problems = defaultdict[str, dict[str, None]](dict)
    for each in report.unmended:
        problems[f"fault/{each.check}/{day_text(each.day)}"][each.without_values] = None
    found = {item: "\n".join(list(said)[:_MOST_PROBLEMS]) for item, said in problems.items()}
    found |= {f"doubt/{day_text(day)}": reason for day, reason in report.unproved_days.items()}
    found |= {"undecided": report.undecided} if report.undecided else {}
    passed = {
        fact.item: ""
        for fact in ledger.read("proof", report.table)
        if fact.item.startswith(_CHECKED_EACH_TIME)
        or (fact.item.startswith(("fault/", "doubt/")) and day_from_text(fact.item.rpartition("/")[2]) in checked)
    }
    if not report.undecided and not any(each.check in ("definition", "history", "close") for each in report.unmended):
        spoiled = {each.day for each in report.unmended} | report.unproved_days.keys()
        passed |= {f"proved/{day_text(day)}": "proved" for day in known - spoiled if day in checked}
        passed |= {"whole": "checked"} if checked == EVERY_DAY else {}
    ended = clock(ledger)
    ledger.write([
        *(Fact("proof", report.table, item, value, began) for item, value in passed.items() if item not in found),
        *(Fact("proof", report.table, item, value, ended) for item, value in (found | {"checked": "ran"}).items()),
    ])  # fmt: skip


def _upgrade(ledger: Ledger, table: str) -> None:
    schedule = Schedule.parse(next((each.value for each in ledger.read("verdict", table) if not each.item), None))
    if schedule.faults:
        items = [f"fault/{check}/{day}" for check, days in schedule.faults.items() for day in days]
        ledger.write(Fact("proof", table, item, "found", 1) for item in items)
        save_schedule(ledger, table, schedule.model_copy(update={"faults": {}}))
