"""Reads rows with COPY, in chunks of bounded size, as Arrow columns of Postgres's text."""

import time
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from trueup.errors import TrueupError
from trueup.sources.postgres.connection import Connection

CHUNK_BYTES = 32 << 20
LARGEST_ROW = 256 << 20
_BLOCK_BYTES = 1 << 20
_ESCAPES = {"\\n": "\n", "\\t": "\t", "\\r": "\r", "\\b": "\b", "\\f": "\f", "\\v": "\v"}
_HEADER = b"-\n"  # skipped. Without it, Arrow would drop a U+FEFF that begins the first value


def copy_rows(connection: Connection, query: str, names: Sequence[str]) -> Iterator[pa.Table]:
    """If the caller stops early, the connection is closed: it is in the middle of a COPY."""
    with connection.explained():
        connection.start_copy(f"COPY ({query}) TO STDOUT")
        more = True
        try:
            while more:
                chunk, longest, more = _read_chunk(connection)
                if not more:
                    connection.end_copy()
                if longest:
                    rows = _parsed(chunk, longest, names)
                    del chunk
                    yield rows
        finally:
            if more:
                connection.close()


def _read_chunk(connection: Connection) -> tuple[bytearray, int, bool]:
    chunk, longest, next_row = bytearray(_HEADER), 0, connection.libpq.get_copy_data
    room = CHUNK_BYTES
    while room > 0:
        size, row = next_row(1)
        if size > 0:
            chunk += row
            room -= size
            if size > longest:
                longest = size
        elif size < 0:
            return chunk, longest, False
        elif not connection.wait_for_input(0):
            time.sleep(0.001)  # waking for each 8 kB that the server sends costs more than this wait
            connection.wait_for_input(1)
    return chunk, longest, True


def _parsed(chunk: bytearray, longest: int, names: Sequence[str]) -> pa.Table:
    if longest > LARGEST_ROW:
        raise TrueupError(f"A row is larger than the limit of {LARGEST_ROW >> 20} MB. `exclude` its large column.")
    rows = csv.read_csv(
        pa.py_buffer(chunk),
        csv.ReadOptions(column_names=names, skip_rows=1, use_threads=False, block_size=_BLOCK_BYTES + longest),
        csv.ParseOptions(delimiter="\t", quote_char=False, ignore_empty_lines=False),
        csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            null_values=["\\N"],
            strings_can_be_null=True,
            check_utf8=False,
        ),
    )
    return pa.table([_unescaped(column.combine_chunks()) for column in rows.columns], names=names)


def _unescaped(text: pa.Array) -> pa.Array:
    if b"\\" not in (text.buffers()[2] or pa.py_buffer(b"")).to_pybytes():
        return text
    text = pc.replace_substring(text, "\\\\", "\0")  # no Postgres text holds a NUL
    for escape, character in _ESCAPES.items():
        text = pc.replace_substring(text, escape, character)
    return pc.replace_substring(text, "\0", "\\")
