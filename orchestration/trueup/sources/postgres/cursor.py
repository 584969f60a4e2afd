"""Finding new and changed rows by a cursor column, without missing late commits or ties.

A row can appear with an old cursor value for as long as the transaction that chose the value is open.
So reads start at a value that is only moved up once every transaction that was open when that value
was the highest has ended, and they include that value itself. Rows that are read again cost nothing.
"""

from trueup.quoting import pg_name, pg_text
from trueup.schema.types import TIMES
from trueup.sources.postgres.reader import TableReader
from trueup.store.states import CursorState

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

    @property
    def unsettled(self) -> str:
        """The condition for rows that may have changed since the last read."""
        safe = self.state.safe
        return f"{pg_name(self._column.name)} >= {pg_text(safe)}" if safe is not None else "true"

    def advanced(self, *, digest: bool = True) -> CursorState:
        """The state to keep once the `unsettled` rows have been read, which must happen after this call."""
        connection, name = self._reader.connection, pg_name(self._column.name)
        oldest_running, _, still_open = connection.rows(_OPEN)[0]
        state = self.state.model_copy()
        ended = oldest_running >= state.waits_below_xid and not set(still_open) & set(state.waits_for)
        # A value far in the future must not carry the cursor past rows that are still to come.
        plausible = f"FILTER (WHERE {name} <= now())" if self._column.kind in TIMES else ""
        seen = "concat(count(*), ':', sum(hashtextextended(_tu_row::text, 0)))" if digest else "''"
        highest, state.seen = connection.rows(
            f"SELECT (max({name}) {plausible})::text, {seen} "
            f"FROM ({self._reader.select} WHERE {self.unsettled}) _tu_row"
        )[0]
        if ended:
            state.safe = state.candidate or state.safe
            if highest not in (None, state.safe):
                _, state.waits_below_xid, state.waits_for = connection.rows(_OPEN)[0]
                state.candidate = highest
        return state
