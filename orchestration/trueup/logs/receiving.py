"""Stores the lines of HTTP requests. Those that come at about the same time share a file."""

import queue
import secrets
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from trueup.logs.chunks import CHUNK_BYTES, LONGEST_LINE
from trueup.logs.columns import merged
from trueup.logs.files import SEED_BITS
from trueup.logs.ingest import set_aside, store_fresh, writable
from trueup.logs.inputs import ARRIVAL, BadLine, Reader
from trueup.logs.lines import LineParser
from trueup.logs.stream import Stream
from trueup.progress import log

_SECONDS_BETWEEN_SMALL_FILES = 0.25
_SMALL_BYTES = 64 << 10


@dataclass(frozen=True)
class Received:
    first_id: int
    """That of the first document. The others count up from it."""
    refused: dict[int, str]
    """Why, by the document's place."""
    stored: Future[None]
    """Done once the other documents are durable."""


class Receiver:
    """Threads may share one."""

    def __init__(self, stream: Stream) -> None:
        self.stream, self._parser, self._has_warned = writable(stream), LineParser(), False
        self._waiting = queue.SimpleQueue[tuple[list[pa.Table], Future[None]]]()
        threading.Thread(target=self._write, daemon=True).start()

    def receive(self, documents: Sequence[bytes], origin: str) -> Received:
        """Each document is JSON with no newline."""
        stream, seed = self.stream, secrets.randbits(SEED_BITS)
        reader, tables = Reader(stream.reading, seed, stream.kept_from(), parser=self._parser), []
        lengths, bad = list(map(len, documents)), list[BadLine]()
        if max(lengths, default=0) > LONGEST_LINE:
            documents = [each if len(each) <= LONGEST_LINE else b"" for each in documents]
            limit = f"it is longer than the limit of {LONGEST_LINE >> 20} MB"
            bad += [BadLine(n + 1, limit, b"") for n, length in enumerate(lengths) if length > LONGEST_LINE]
        step = max(len(documents) * CHUNK_BYTES // max(sum(lengths), 1), 1)
        for start in range(0, len(documents), step):
            own = documents[start : start + step]
            piece = reader.of_json(b"\n".join([*own, b""]), np.arange(start, start + len(own)))
            tables += [piece.rows] if len(piece.rows) else []
            bad += piece.bad
            if len(piece.rows) + len(piece.bad) < len(own):  # a file's blank line is skipped, but this one was sent
                blank = (n for n, each in enumerate(own, start) if not each.strip() and lengths[n] <= LONGEST_LINE)
                bad += [BadLine(n + 1, "it is empty", b"") for n in blank]
            if piece.untimed and not self._has_warned:
                self._has_warned = True
                log.warning("%s: lines with no %r get the time of arrival, and `%s`", stream.name, stream.time, ARRIVAL)
        if bad:
            set_aside(stream, f"{seed:x}", origin, bad)
        stored = Future[None]()
        stored.set_running_or_notify_cancel()  # a client that hangs up cannot cancel it
        self._waiting.put((tables, stored))
        return Received(seed, {line.number - 1: line.reason for line in bad}, stored)

    def _write(self) -> None:
        due = 0.0
        while True:
            requests = self._gathered(due)
            try:
                if tables := [table for own, _ in requests for table in own]:
                    store_fresh(self.stream, merged(tables))
            except Exception as error:
                for _, stored in requests:
                    stored.set_exception(error)
            else:
                for _, stored in requests:
                    stored.set_result(None)
            due = time.monotonic() + _SECONDS_BETWEEN_SMALL_FILES

    def _gathered(self, due: float) -> list[tuple[list[pa.Table], Future[None]]]:
        """All that wait, up to a file's worth. Few lines wait for more until `due`."""
        requests, size = list[tuple[list[pa.Table], Future[None]]](), 0
        while size < self.stream.sizes.file_bytes // 4:
            patience = max(due - time.monotonic(), 0) * (size < _SMALL_BYTES) if requests else None
            try:
                requests.append(self._waiting.get(timeout=patience))
            except queue.Empty:
                break
            size += sum(table.nbytes for table in requests[-1][0])
        return requests
