"""What a check found."""

from dataclasses import dataclass, field
from typing import Any, Literal

from trueup.days import Day

CheckName = Literal["source", "rollup", "retention", "stale", "rejected"]
"""`stale` is a sealed day that the source has changed since. Unlike the first three, it blocks nothing."""

AGREEMENT_CHECKS: tuple[CheckName, ...] = ("source", "rollup", "retention")


@dataclass
class Finding:
    check: CheckName
    subject: str
    """The table, rollup or look-up table that is wrong."""
    day: Day
    problem: str
    keys: list[dict[str, str | None]] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    mended: bool = False

    @property
    def examples(self) -> str:
        keys = "; ".join(", ".join(f"{name}={_shown(value)}" for name, value in key.items()) for key in self.keys)
        parts = [self.columns and f"columns {', '.join(self.columns)}", keys and f"for example {keys}"]
        return "; ".join(part for part in parts if part)

    def __str__(self) -> str:
        where = f"{self.subject} {self.day}" if self.day else self.subject
        examples = f" ({self.examples})" if self.examples else ""
        return f"{where}: {self.problem}{examples}{' - mended' * self.mended}"

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {"day": self.day and self.day.isoformat()}


def _shown(value: str | None) -> str:
    return "NULL" if value is None else value[:60] if value.isprintable() and value else repr(value[:60])


@dataclass
class Report:
    table: str
    rows: int = 0
    days: int = 0
    in_flight: int = 0
    note: str | None = None
    """What could not be compared."""
    findings: list[Finding] = field(default_factory=list)

    @property
    def unmended(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.mended]

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {
            "agrees": not self.unmended,
            "findings": [each.as_json() for each in self.findings],
        }
