"""The first load: nothing is stored, so the difference is a straight insert."""

import time

from trueup.days import EVERY_DAY
from trueup.failpoints import failpoint
from trueup.progress import bar, log
from trueup.sources.postgres.connection import Connection
from trueup.sources.postgres.reader import TableReader
from trueup.sources.reader import Reader
from trueup.store.seals import seal_raw
from trueup.store.states import LoadPlan
from trueup.store.writer import Writer
from trueup.sync.apply import apply_rows
from trueup.sync.difference import Sieve


def load_streamed(writer: Writer, reader: TableReader, plan: LoadPlan) -> None:
    """Parts are read at different moments, and may miss or repeat a row. Replaying the stream mends that."""
    sieve, interrupted = Sieve(writer.raw), set(plan.started) - set(plan.done)
    remaining = [part for part in range(len(plan.parts)) if part not in plan.done]
    if plan.started:
        log.info(
            "%s: resuming the load, %d of %d parts are done",
            writer.layout.name,
            len(plan.done),
            len(plan.parts),
        )

    def load_part(connection: Connection, part: int) -> None:
        plan.started.append(part)
        writer.save()
        if part in interrupted:
            for texts in reader.read(plan.parts[part], connection):
                apply_rows(writer, texts)
                advance(texts.num_rows)
        else:
            writer.load(sieve.sift(reader.read_in_bulk(plan.parts[part], connection), advance))
        writer.rejected.update(dict(sieve.rejected))
        failpoint("loaded_part")
        plan.done.append(part)

    expected = reader.expected_rows(EVERY_DAY.since(writer.state.closed))
    with bar(f"Loading {writer.layout.name}", expected and expected * len(remaining) // len(plan.parts)) as advance:
        reader.in_parallel(remaining, load_part)


def load_snapshot(writer: Writer, reader: Reader, activity: str) -> None:
    """No stream will mend these rows, so they are read as of one moment."""
    sieve, days, began = Sieve(writer.raw), EVERY_DAY.since(writer.state.closed), time.time()
    with bar(f"Loading {writer.layout.name}", reader.expected_rows(days)) as advance:
        reader.scan(days, lambda pieces: writer.load(sieve.sift(pieces, advance)))
    sieve.record(writer, days)
    seal_raw(writer, days)
    writer.state.read_at, writer.state.activity = began, activity
