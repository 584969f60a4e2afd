"""Reads rows with COPY, in chunks of bounded size, as Arrow columns of Postgres's text."""

from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from trueup.errors import TrueupError
from trueup.sources.postgres.connection import Connection

CHUNK_BYTES = 32 << 20
LARGEST_ROW = 256 << 20
_PIECE_BYTES = 2 << 20  # parsed while it is still in the processor's cache
_ESCAPES = {"\\n": "\n", "\\t": "\t", "\\r": "\r", "\\b": "\b", "\\f": "\f", "\\v": "\v"}
_HEADER = b"-\n"  # skipped. Without it, Arrow would drop a U+FEFF that begins the first value


def copy_rows(connection: Connection, query: str, names: Sequence[str]) -> Iterator[pa.Table]:
    """If the caller stops early, the connection is closed: it is in the middle of a COPY."""
    with connection.explained():
        connection.start_copy(f"COPY ({query}) TO STDOUT")
        pieces, gathered, more = [], 0, True
        try:
            while more:
                piece, more = _read_piece(connection)
                if not more:
                    connection.end_copy()
                if len(piece) > len(_HEADER):
                    pieces.append(_parsed(piece, names))
                    gathered += len(piece)
                if pieces and (gathered >= CHUNK_BYTES or not more):
                    yield pa.concat_tables(pieces)
                    pieces, gathered = [], 0
        finally:
            if more:
                connection.close()


def _read_piece(connection: Connection) -> tuple[bytearray, bool]:
    piece, next_row, room = bytearray(_HEADER), connection.libpq.get_copy_data, _PIECE_BYTES
    while room > 0:
        size, row = next_row(1)
        if size > 0:
            piece += row
            room -= size
        elif size < 0:
            return piece, False
        else:
            connection.gather_input(1)
    return piece, True


def _parsed(piece: bytearray, names: Sequence[str]) -> pa.Table:
    if len(piece) > LARGEST_ROW + _PIECE_BYTES:
        raise TrueupError(f"A row is larger than the limit of {LARGEST_ROW >> 20} MB. `exclude` its large column.")
    rows = csv.read_csv(
        pa.py_buffer(piece),
        csv.ReadOptions(column_names=names, skip_rows=1, use_threads=False, block_size=len(piece) + 1),
        csv.ParseOptions(delimiter="\t", quote_char=False, ignore_empty_lines=False),
        csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            null_values=["\\N"],
            strings_can_be_null=True,
            check_utf8=False,
        ),
    )
    return pa.table([pa.chunked_array(map(_unescaped, column.chunks)) for column in rows.columns], names=names)


def _unescaped(text: pa.Array) -> pa.Array:
    if b"\\" not in (text.buffers()[2] or pa.py_buffer(b"")).to_pybytes():
        return text
    text = pc.replace_substring(text, "\\\\", "\0")  # no Postgres text holds a NUL
    for escape, character in _ESCAPES.items():
        text = pc.replace_substring(text, escape, character)
    return pc.replace_substring(text, "\0", "\\")
