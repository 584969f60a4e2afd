"""Commands that move, check and read the data."""

import sys
from datetime import date
from typing import TYPE_CHECKING, Annotated

import typer

from trueup.cli.output import say, say_json, say_table, size
from trueup.cli.setup import migrate_first, open_session
from trueup.errors import TrueupError
from trueup.progress import counted, log
from trueup.quoting import ch_text

if TYPE_CHECKING:
    from trueup.schema.layout import Layout
    from trueup.sync.session import Session
    from trueup.verify.findings import Report

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def sync(follow: Annotated[bool, typer.Option("--follow", help="Go on until interrupted.")] = False) -> None:
    """Migrate, load what is not loaded, and apply all that was committed before now."""
    from trueup.sync import runs
    from trueup.workspace.folder import Workspace

    workspace = Workspace.find()

    def once(session: "Session") -> None:
        migrate_first(session)
        if not follow:
            for name in workspace.declaration.sources_in_use:
                runs.catch_up(session, name)
            _summarize(session)

    runs.retrying(workspace, once)
    if follow:
        log.info("Following. Press Ctrl-C to stop.")
        runs.follow_all(workspace)


def _summarize(session: "Session") -> None:
    from trueup.store.states import flows
    from trueup.verify.drift import drift_of
    from trueup.verify.table import rejected_findings

    layouts, flowing = session.layouts(), flows(session.ledger)
    for name, written in session.take_written().items():
        say(f"{name}: {counted(written.added, 'row')} added, {written.cancelled:,} cancelled")
    rejected = [finding for layout in layouts for finding in rejected_findings(session, layout)]
    for finding in rejected:
        log.warning("%s: %s", finding.subject, finding.problem)
    for layout in (each for each in layouts if flowing[each.name].flowing):
        for drift in drift_of(session, layout):
            log.warning("%s: %s", layout.name, drift.change)
    if paused := [layout.name for layout in layouts if flowing[layout.name].state == "paused"]:
        raise TrueupError("\n".join(f"{name} is paused: {flowing[name].reason}" for name in paused))
    say(f"{counted(len(layouts), 'table')} up to date{', but for what is set aside' * bool(rejected)}.")
    raise typer.Exit(1 if rejected else 0)


def _day(text: str) -> date:
    try:
        return date.fromisoformat(text.strip())
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a day. Write year-month-day, such as 2026-01-31.") from None


def verify(
    tables: Annotated[list[str] | None, typer.Argument(metavar="[TABLE]...", help="By default, all.")] = None,
    repair: Annotated[bool, typer.Option("--repair", help="Insert the difference.")] = False,
    since: Annotated[date | None, typer.Option(parser=_day, metavar="DAY", help="The first UTC day.")] = None,
    until: Annotated[date | None, typer.Option(parser=_day, metavar="DAY", help="The last UTC day.")] = None,
    dismiss: Annotated[
        bool, typer.Option("--dismiss", help="First forget what is set aside of Debezium's or a join's messages.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Compare source, raw tables and rollups: every column of every row."""
    from trueup.days import EVERY_DAY, Days
    from trueup.sync.routine import for_each_table
    from trueup.verify import table
    from trueup.verify.alerts import alert

    if since and until and since > until:
        raise TrueupError(f"--since {since} is after --until {until}. Swap them.")
    reports: list[Report] = []

    def verify_one(session: "Session", layout: "Layout") -> None:
        if dismiss and layout.has_messages:
            log.info("%s: dismissed %d", layout.name, table.dismiss(session, layout, rows=not session.can_read(layout)))
        days = Days.between(since, until) if layout.time else EVERY_DAY
        reports.append(report := table.verify(session, layout, days, repair=repair, reseal=bool(since or until)))
        alert(session, layout.name, "verify", list(map(str, report.unmended)))
        if not as_json:
            _say_report(report)

    with open_session() as session:
        for_each_table(session, session.layouts(tables), verify_one)
    agrees = not any(report.unmended for report in reports)
    if as_json:
        say_json({"agrees": agrees, "tables": [report.as_json() for report in reports]})
    raise typer.Exit(0 if agrees else 1)


def _say_report(report: "Report") -> None:
    verdict = "DISAGREES" if report.unmended else "mended" if report.findings else "agrees"
    days = f" on {counted(report.days, 'day')}" if report.days else ""
    in_flight = f", {report.in_flight:,} in flight" if report.in_flight else ""
    say(f"{report.table}: {verdict} ({report.note or counted(report.rows, 'row') + days + in_flight})")
    for finding in report.findings:
        say(f"  {finding}")


def status(as_json: AsJson = False) -> None:
    """Show each table's state, rows, lag and last verdict, and the WAL that each source holds."""
    from trueup.admin.status import status

    with open_session() as session:
        found = status(session)
    if as_json:
        say_json(found.as_json())
        return
    say_table(
        ["table", "state", "rows", "lag", "last verdict"],
        [
            [
                each.table,
                each.state,
                f"{each.rows:,}" + (f" (+{each.rejected_rows:,} set aside)" if each.rejected_rows else ""),
                "-" if each.lag_seconds is None else f"{each.lag_seconds:,.1f} s",
                f"{each.verdict} at {each.verified_at}" if each.verdict else "-",
            ]
            for each in found.tables
        ],
    )
    for each in found.tables:
        if each.reason:
            say(f"{each.table} is {each.state}: {each.reason}")
    for source in found.sources:
        if source.wal_held_bytes is not None:
            room = "" if source.wal_room_bytes is None else f", with room for {size(source.wal_room_bytes)} more"
            say(f"\n{source.source}: slot {source.slot} holds {size(source.wal_held_bytes)} of WAL{room}")
        if source.problem:
            say(f"{source.source}: {source.problem}")


def sql(
    statement: Annotated[str, typer.Argument(metavar="SQL")],
    output_format: Annotated[
        str | None,
        typer.Option("--format", metavar="NAME", help="Any ClickHouse format. A table on a terminal, else TSV."),
    ] = None,
) -> None:
    """Run SQL on the workspace's ClickHouse."""
    from trueup.schema.expressions import with_calls_replaced
    from trueup.store.client import ClickHouse
    from trueup.workspace.folder import Workspace

    workspace = Workspace.find()
    clickhouse = ClickHouse(workspace.clickhouse(), workspace.database)

    def archived(name: str) -> str:
        from trueup.logs.sql import table_function

        clickhouse.run(f"SELECT formatQuery({ch_text(statement)})")  # a syntax error would quote the bucket's keys
        return table_function(workspace, name)

    expanded = with_calls_replaced(statement, "archive", archived)
    default = "PrettyCompact" if sys.stdout.isatty() else "TabSeparated"
    for chunk in clickhouse.as_typed(expanded, output_format or default):
        sys.stdout.buffer.write(chunk)
