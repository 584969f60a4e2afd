"""Writing: a write is done when its file is stored. Nothing is sorted or indexed."""

import io
import secrets
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, get_args

import orjson
import pyarrow as pa

from trueup.errors import TrueupError
from trueup.failpoints import failpoint
from trueup.logs.chunks import UnreadableError
from trueup.logs.files import FRESH, SEED_BITS, Gatherer, encoded
from trueup.logs.inputs import BadLine, Reader
from trueup.logs.stream import Reading, Stream
from trueup.workspace import scalars

REJECTED = "rejected"


@dataclass
class Ingested:
    """What an ingest did."""

    lines: int = 0
    """How many lines were stored."""
    set_aside: int = 0
    """How many could not be read."""
    first_problem: str | None = None
    """What was wrong with the first of those."""
    untimed: int = 0
    """How many of the stored lines had no time, and got the time of their arrival."""


def set_aside(stream: Stream, path: str, origin: str, bad: list[BadLine]) -> None:
    notes = (
        {"from": origin, "line": b.number, "reason": b.reason, "text": b.text.decode(errors="backslashreplace")}
        for b in bad
    )
    stream.bucket.put(f"{REJECTED}/{path}.jsonl", b"".join(orjson.dumps(note) + b"\n" for note in notes))


def store_fresh(stream: Stream, rows: pa.Table) -> None:
    written, data = encoded(rows, stream.sizes)
    name = f"{written.first}_{written.last}_{written.footer}_{secrets.token_hex(8)}"
    failpoint("ingesting_file")
    stream.bucket.put(f"{FRESH}/{name}.parquet", data)
    failpoint("ingested_file")


def writable(stream: Stream) -> Stream:
    if stream.is_table:
        raise TrueupError(f"{stream.name} is a table, and only its expired days are written here.")
    return stream


def ingest(
    stream: Stream, file: io.BufferedReader, origin: str, format_: str | None = None, time_format: str | None = None
) -> Ingested:
    """The formats are the stream's own by default."""
    reading = _reading(writable(stream).reading, format_, time_format)
    done, seed, gatherer = Ingested(), secrets.randbits(SEED_BITS), Gatherer(stream.sizes.file_bytes // 4)

    def store(rows: pa.Table) -> None:
        store_fresh(stream, rows)
        done.lines += len(rows)

    with ThreadPoolExecutor(1) as thread:  # the next piece is parsed while this one is compressed
        storing: Future[None] | None = None
        try:
            for piece in Reader(reading, seed, stream.kept_from()).pieces(file):
                done.untimed += piece.untimed
                if piece.bad:
                    set_aside(stream, f"{seed:x}-{piece.bad[0].number}", origin, piece.bad)
                    done.set_aside += len(piece.bad)
                    done.first_problem = (
                        done.first_problem or f"{origin}, line {piece.bad[0].number}: {piece.bad[0].reason}"
                    )
                for rows in [*gatherer.add(piece.rows), *(() if file.seekable() else gatherer.rest())]:
                    if storing:
                        storing.result()
                    storing = thread.submit(store, rows)
        except UnreadableError as error:
            problem: UnreadableError | None = error
        else:
            problem = None
        if storing:
            storing.result()
    for rows in gatherer.rest():
        store(rows)
    if problem:
        raise TrueupError(f"{origin}: {problem}. Its first {done.lines + done.set_aside:,} lines were taken.")
    return done


def _reading(declared: Reading, format_: str | None, time_format: str | None) -> Reading:
    chosen: Any = (format_ or declared.format).lower()
    if chosen not in (known := get_args(scalars.LogFormat)):
        raise TrueupError(f"{chosen!r} is not a format. These are: {', '.join(known)}.")
    try:
        checked = scalars.time_format(time_format) if time_format else declared.time_format
    except ValueError as error:
        raise TrueupError(f"{error}.") from None
    return replace(declared, format=chosen, time_format=checked)
