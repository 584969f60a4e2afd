"""`trueup logs`: writing, compacting, searching and serving the archive."""

import json
import re
import secrets
import sys
from io import BufferedReader
from pathlib import Path
from typing import Annotated, cast

import typer

from trueup.cli.output import say, say_table
from trueup.cli.reads import Host, Port, listen
from trueup.errors import TrueupError
from trueup.progress import counted, log

app = typer.Typer(help="Write and search logs and archived days.", no_args_is_help=True, rich_markup_mode=None)
StreamName = Annotated[str, typer.Argument(metavar="STREAM")]
TOKEN_VARIABLE = "TRUEUP_LOGS_TOKEN"


@app.command()
def ingest(
    stream: StreamName,
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[FILE]...", exists=True, dir_okay=False, allow_dash=True, help="By default, stdin."),
    ] = None,
) -> None:
    """Store JSON lines, gzipped or not, or Parquet. They are searchable at once."""
    from trueup.logs.ingest import REJECTED, ingest
    from trueup.logs.stream import stream_of
    from trueup.workspace.folder import Workspace

    target, done = stream_of(Workspace.find(), stream), []
    for path in files or [Path("-")]:
        piped = str(path) == "-"
        with cast(BufferedReader, sys.stdin.buffer) if piped else path.open("rb") as file:
            try:
                done.append(ingest(target, file, "stdin" if piped else str(path)))
            except TrueupError:
                if done:
                    log.warning("The files before %s are stored. Leave them out, or they count twice.", path)
                raise
    bad = sum(each.set_aside for each in done)
    say(f"{counted(sum(each.lines for each in done), 'line')} stored, {bad:,} set aside.")
    if bad:
        first = next(each.first_problem for each in done if each.first_problem)
        log.warning("%s.\nAll are in %s/%s", first, target.bucket.url, REJECTED)
    raise typer.Exit(1 if bad else 0)


@app.command()
def compact(stream: StreamName) -> None:
    """Sort and index what has been written. Under `trueup up`, a sensor does this."""
    from trueup.logs import connect

    done = connect(stream).compact()
    say(
        f"{counted(done.lines, 'line')} compacted, {done.set_aside:,} set aside. {stream} has "
        f"{counted(done.files, 'file')}, and at most {done.depth} over any instant."
    )
    raise typer.Exit(1 if done.set_aside else 0)


@app.command()
def search(
    stream: StreamName,
    query: Annotated[str, typer.Argument(metavar="QUERY", help='Such as: timeout level:error -"retry scheduled"')] = "",
    since: Annotated[str | None, typer.Option(metavar="TIME", help="Included. ISO 8601, or 15m, 2h or 7d ago.")] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="Not included.")] = None,
    limit: Annotated[int, typer.Option(metavar="N")] = 100,
    count: Annotated[bool, typer.Option("--count", help="Print only how many lines match.")] = False,
    by: Annotated[list[str] | None, typer.Option(metavar="FIELD", help="Count by this field. Repeatable.")] = None,
    every: Annotated[str | None, typer.Option(metavar="PERIOD", help="Count by minute, hour, day, or like 5m.")] = None,
    workers: Annotated[int | None, typer.Option(min=1, max=1000, metavar="N", help="How many may run at once.")] = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Show files, row groups and bytes read, on stderr.")
    ] = False,
) -> None:
    """Print the newest matching lines as JSON, or count them."""
    from trueup.logs import connect

    logs = connect(stream)
    if count or by or every:
        result = logs.count(query, since=since, until=until, by=by or (), every=every, workers=workers)
        if not (by or every):
            say(result.rows[0]["count"])
        elif result.rows:
            cells = [
                ["NULL" if v is None else str(v).replace("\n", "\\n") for v in row.values()] for row in result.rows
            ]
            say_table(list(result.rows[0]), cells)
    else:
        result = logs.search(query, since=since, until=until, limit=limit, workers=workers)
        for row in result.rows:
            say(re.sub(r"[\x7f-\x9f]", lambda c: f"\\u{ord(c[0]):04x}", json.dumps(row, ensure_ascii=False)))
        if len(result.rows) == limit:
            log.info("These are the newest %d. Raise --limit for more.", limit)
    if explain:
        log.info("%s", result.explain())


@app.command()
def serve(host: Host = "127.0.0.1", port: Port = 9200) -> None:
    """Serve OpenSearch's _search, _msearch and _field_caps."""
    from trueup.admin.init import save_secret
    from trueup.logs.opensearch.server import application
    from trueup.workspace.folder import Workspace

    workspace = Workspace.find()
    if not (token := workspace.variable(TOKEN_VARIABLE)):
        save_secret(workspace.root, TOKEN_VARIABLE, token := secrets.token_urlsafe(24))
        log.info("Made a token, and saved it in .env as %s", TOKEN_VARIABLE)
    listen(application(workspace, token), host, port, "/")
