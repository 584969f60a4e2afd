"""Finding new and changed rows by a cursor column, without missing late commits or ties.

A row can appear with an old cursor value for as long as the transaction that chose the value is open.
So reads start at a value that is only moved up once every transaction that was open when that value
was the highest has ended, and they include that value itself. Rows that are read again cost nothing.
"""

import time
from contextlib import nullcontext
from functools import partial

from trueup.pipeline.apply import apply_rows
from trueup.pipeline.changes import Changes
from trueup.pipeline.history import recorded
from trueup.pipeline.transform import Transform
from trueup.postgres import transactions
from trueup.postgres.connection import Connection
from trueup.postgres.reader import TableReader
from trueup.quoting import pg_text
from trueup.schema.types import TIMES
from trueup.store.states import CursorState
from trueup.store.writer import Writer

_FEW_BYTES = 1 << 20
"""So little is read at once, without waiting for a connection that a load may have."""
# Any role may read these. pg_locks shows a transaction that has not written yet, and so has no id.
# The snapshot shows prepared ones, and on a standby those of the primary.
_OPEN = """
SELECT pg_snapshot_xmin(s)::text::int8, pg_snapshot_xmax(s)::text::int8, array(
    SELECT l.virtualxid FROM pg_locks l JOIN pg_stat_activity a USING (pid)
    WHERE l.locktype = 'virtualxid' AND l.granted AND a.datname = current_database()
        AND a.usesysid IS NOT NULL AND a.application_name <> current_setting('application_name')
) FROM pg_current_snapshot() s
"""


class Cursor:
    def __init__(self, reader: TableReader, state: CursorState) -> None:
        assert reader.layout.cursor
        self._reader, self.state = reader, state
        self._column = reader.layout.column(reader.layout.cursor)
        self._value = reader.layout.in_postgres(reader.layout.cursor)

    @property
    def unsettled(self) -> str:
        """The condition for rows that may have changed since the last read."""
        safe = self.state.safe
        return f"{self._value} >= {pg_text(safe)}" if safe is not None else "true"

    def advanced(self, *, digest: bool = True) -> CursorState:
        """The state to keep once the `unsettled` rows have been read, which must happen after this call."""
        database, attribute = self._reader.database, self._reader.relation.attribute(self._column.name)
        if (self.state.safe is not None and attribute and attribute.indexed) or self._reader.is_small():
            return database.briefly(partial(self._advanced, digest))
        with database.pool.connection() as connection:
            return self._advanced(digest, connection)

    def _advanced(self, digest: bool, connection: Connection) -> CursorState:
        name, state = self._value, self.state
        oldest_running, _, still_open = connection.rows(_OPEN)[0]
        ended = oldest_running >= state.waits_below_xid and not set(still_open) & set(state.waits_for)
        # A value far in the future must not carry the cursor past rows that are still to come.
        plausible = f"FILTER (WHERE {name} <= now())" if self._column.kind in TIMES else ""
        digested = "concat(count(*), ':', sum(hashtextextended(_tu_row::text, 0)))" if digest else "''"
        highest, seen = connection.rows(
            f"SELECT (max({name}) {plausible})::text, {digested} "
            f"FROM ({self._reader.select} WHERE {self.unsettled}) _tu_row"
        )[0]
        if not ended:
            return state.but(seen=seen)
        state = state.but(seen=seen, safe=state.candidate or state.safe)
        if highest in (None, state.safe):
            return state
        _, below, open_now = connection.rows(_OPEN)[0]
        return state.but(candidate=highest, waits_below_xid=below, waits_for=open_now)


def first_state(reader: TableReader) -> CursorState:
    """From nothing, because a source that was restored hands out cursor values a second time."""
    state = CursorState()
    for _ in range(2):  # one look to find the highest value, one to settle on it
        state = Cursor(reader, state).advanced(digest=False)
    return state


def poll(reader: TableReader, transform: Transform, writer: Writer) -> None:
    began, cursor = time.time(), Cursor(reader, writer.state.checkpoint.cursor)
    advanced = cursor.advanced()
    if advanced.seen != cursor.state.seen:
        few = int(advanced.seen.partition(":")[0]) * writer.bytes_a_row < _FEW_BYTES and writer.bytes_a_row > 1
        with nullcontext() if few else reader.database.pool.connection() as connection:
            for texts in reader.read(cursor.unsettled, connection):
                with recorded(
                    writer, Changes.of_rows(texts), transform, partial(transactions.now, reader.database.connection)
                ):
                    apply_rows(writer, texts, transform)
    writer.save(writer.state.checkpoint.but(cursor=advanced, read_at=began))
