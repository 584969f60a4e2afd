"""Asset checks, each with a table of what it found."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import dagster as dg

from trueup.days import Days
from trueup.defs import metadata
from trueup.defs.graph import RANGE_END, RANGE_START, Graph, clickhouse_key
from trueup.schema.layout import Layout
from trueup.schema.slugs import slug
from trueup.store.states import Flow, flows
from trueup.sync.session import Session
from trueup.verify.alerts import alert
from trueup.verify.drift import drift_of
from trueup.verify.findings import Finding, Report
from trueup.verify.health import lags, slot_health, waiting_health
from trueup.verify.rotation import verify_in_turn
from trueup.verify.table import rejected_findings

_AGREEMENT = {
    "source_agreement": "Every column of every row equals the source's.",
    "rollup_agreement": "Every rollup and look-up table equals the raw rows.",
    "ttl_agreement": "Each day is whole, or expired and equal to its seal, and the live TTL is the declared one.",
}
_HEALTH = {
    "freshness": "No change has waited longer than `freshness`. A quiet table is fresh.",
    "rejected_rows": "No row or message is set aside.",
    "schema_drift": "The source's columns are those that were planned.",
    "slot_health": "The source's slot works, and has room left for the WAL that it holds.",
    "waiting_halves": "No more than `max_waiting` of the join's halves wait, and none long past `within`.",
}


@dataclass(frozen=True)
class Outcome:
    table: str
    check: str
    problems: list[str]
    summary: str
    found: Sequence[dict[str, Any]]
    blocks: bool = True

    def fields(self) -> dict[str, Any]:
        return {
            "asset_key": clickhouse_key(self.table),
            "check_name": self.check,
            "passed": not self.problems,
            "severity": dg.AssetCheckSeverity.ERROR if self.blocks else dg.AssetCheckSeverity.WARN,
            "description": self.problems[0] if self.problems else self.summary,
            "metadata": {"found": metadata.table(self.found)},
        }


def agreement_keys(layout: Layout) -> list[dg.AssetCheckKey]:
    return [dg.AssetCheckKey(clickhouse_key(layout.name), name) for name in _AGREEMENT]


def check_keys(layout: Layout) -> list[dg.AssetCheckKey]:
    return [dg.AssetCheckKey(clickhouse_key(layout.name), name) for name in (*_AGREEMENT, *_health_checks(layout))]


def _health_checks(layout: Layout) -> list[str]:
    applies = {"slot_health": layout.uses_slot, "waiting_halves": bool(layout.join)}
    return [name for name in _HEALTH if applies.get(name, True)]


def table_checks(graph: Graph, layout: Layout) -> list[dg.AssetChecksDefinition]:
    key, name = clickhouse_key(layout.name), slug(layout.name)
    agreement_specs = [dg.AssetCheckSpec(n, asset=key, description=d, blocking=True) for n, d in _AGREEMENT.items()]
    health_specs = [dg.AssetCheckSpec(n, asset=key, description=_HEALTH[n]) for n in _health_checks(layout)]

    @dg.multi_asset_check(name=f"verify_{name}", specs=agreement_specs, can_subset=True)
    def agreement(context: dg.AssetCheckExecutionContext) -> Iterator[dg.AssetCheckResult]:
        tags = context.run.tags
        first, last = (tags.get(end) or tags.get("dagster/partition") for end in (RANGE_START, RANGE_END))
        materialized = graph.days(first, last) if first and last else Days()
        with graph.session(context.log) as session:
            outcomes = _agreement(verify_in_turn(session, session.layouts([layout.name])[0], materialized))
            send_alerts(session, outcomes)
        yield from _selected(context, outcomes)

    @dg.multi_asset_check(name=f"health_of_{name}", specs=health_specs, can_subset=True)
    def health(context: dg.AssetCheckExecutionContext) -> Iterator[dg.AssetCheckResult]:
        with graph.session(context.log) as session:
            outcomes = health_of(session, layout.source, session.layouts([layout.name]))
            send_alerts(session, outcomes)
        yield from _selected(context, outcomes)

    return [agreement, health]


def _selected(context: dg.AssetCheckExecutionContext, outcomes: list[Outcome]) -> list[dg.AssetCheckResult]:
    """Failures go last, because a blocking one ends the step."""
    names = {key.name for key in context.selected_asset_check_keys}
    ordered = sorted(outcomes, key=lambda outcome: bool(outcome.problems))
    return [dg.AssetCheckResult(**outcome.fields()) for outcome in ordered if outcome.check in names]


def send_alerts(session: Session, outcomes: list[Outcome]) -> None:
    for outcome in outcomes:
        subject = (
            session.workspace.declaration.tables[outcome.table].source
            if outcome.check == "slot_health"
            else outcome.table
        )
        alert(session, subject, outcome.check, outcome.problems)


def _agreement(report: Report) -> list[Outcome]:
    summary = f"Compared {report.rows:,} rows on {report.days:,} days; {report.in_flight:,} were in flight."
    summary = f"It {report.note}." if report.note else summary
    kinds = {"source_agreement": ["source"], "rollup_agreement": ["rollup"], "ttl_agreement": ["retention", "stale"]}
    outcomes = []
    for check, names in kinds.items():
        findings = [finding for finding in report.findings if finding.check in names]
        unmended = [finding for finding in findings if not finding.mended]
        blocks = not unmended or any(finding.check != "stale" for finding in unmended)
        outcomes.append(
            Outcome(report.table, check, list(map(str, unmended)), summary, _rows(findings, summary), blocks)
        )
    return outcomes


def _rows(findings: list[Finding], otherwise: str) -> list[dict[str, Any]]:
    return [
        {"in": f.subject, "day": str(f.day or ""), "problem": f.problem, "where": f.examples, "mended": f.mended}
        for f in findings
    ] or [{"result": otherwise}]


def health_of(session: Session, source: str, layouts: list[Layout]) -> list[Outcome]:
    behind, slot, flowing = lags(session, source, layouts), slot_health(session, source), flows(session.ledger)
    outcomes = []
    for layout in layouts:
        allowed = session.workspace.declaration.tables[layout.name].allowed_lag(layout.capture).total_seconds()
        outcomes.append(_freshness(layout.name, flowing.get(layout.name, Flow()), behind[layout.name], allowed))
        rejected, none = rejected_findings(session, layout), "No row is set aside."
        outcomes.append(Outcome(layout.name, "rejected_rows", list(map(str, rejected)), none, _rows(rejected, none)))
        drifts, same = drift_of(session, layout), "The columns are as planned."
        changes = [{"change": each.change, "pauses the table": each.stops} for each in drifts] or [{"result": same}]
        stops = not drifts or any(each.stops for each in drifts)
        outcomes.append(Outcome(layout.name, "schema_drift", [each.change for each in drifts], same, changes, stops))
        if layout.join:
            waiting = waiting_health(session, layout)
            summary = f"{waiting.halves:,} halves wait, the oldest for {waiting.oldest_seconds:,.0f} s."
            outcomes.append(
                Outcome(layout.name, "waiting_halves", [*filter(None, [waiting.problem])], summary, [vars(waiting)])
            )
        if layout.uses_slot:
            problem = slot.problem if slot else "there is no slot yet"
            found = [vars(slot) if slot else {"problem": problem}]
            outcomes.append(
                Outcome(layout.name, "slot_health", [problem] if problem else [], "The slot keeps up.", found)
            )
    return outcomes


def _freshness(table: str, flow: Flow, lag: float | None, allowed: float) -> Outcome:
    if lag is None:
        summary = f"{table} is {flow.state}" + (f": {flow.reason}" if flow.reason else "")
        summary = f"{table} has no stream that can be measured" if flow.flowing else summary
    else:
        summary = f"{table} is {lag:,.1f} s behind its source, and may be {allowed:,.0f} s"
    found = {"state": flow.state, "lag (s)": lag and round(lag, 1), "allowed (s)": allowed}
    return Outcome(table, "freshness", [summary] if lag is None or lag > allowed else [], summary, [found])
