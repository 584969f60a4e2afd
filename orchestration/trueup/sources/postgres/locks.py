"""Advisory locks in a Postgres, which every process and host that serves one ledger can see."""

from collections.abc import Iterable
from contextlib import suppress

from trueup.errors import TransientError, TrueupError
from trueup.progress import log
from trueup.sources.locks import Locks
from trueup.sources.postgres.connection import Connection, lock_key


class AdvisoryLocks(Locks):
    """They live as long as the connection, which is never reopened: a lost lock stays lost."""

    def __init__(self, connection: Connection, ledger_id: str) -> None:
        self._connection, self._ledger_id = connection, ledger_id

    def try_take(self, subject: str) -> bool:
        return bool(self._connection.value("SELECT pg_try_advisory_lock(%s)", [self._key(subject)]))

    def take(self, subject: str) -> None:
        if self.try_take(subject):
            return
        try:
            self._connection.rows("SET LOCAL lock_timeout = '5s'; SELECT pg_advisory_lock(%s)", [self._key(subject)])
        except TransientError:
            self.confirm()
            log.info("Waiting for another Trueup process to finish with %s", subject)
            self._connection.rows("SELECT pg_advisory_lock(%s)", [self._key(subject)])

    def release(self, subject: str) -> None:
        with suppress(TrueupError):  # a connection that cannot answer is about to be closed
            self._connection.rows("SELECT pg_advisory_unlock(%s)", [self._key(subject)])

    def close(self) -> None:
        self._connection.close()

    def confirm(self) -> None:
        self._connection.rows("SELECT")

    def is_held(self, subject: str) -> bool:
        return bool(self._listed([subject], granted=True))

    def wanted_by_others(self, subjects: Iterable[str]) -> list[str]:
        return self._listed(subjects, granted=False)

    def _listed(self, subjects: Iterable[str], *, granted: bool) -> list[str]:
        keys = self._connection.value(
            "SELECT array_agg(classid::int8 << 32 | objid::int8) FROM pg_locks "
            "WHERE locktype = 'advisory' AND granted = %s AND objsubid = 1",
            [granted],
        )
        return [subject for subject in subjects if self._key(subject) in (keys or ())]

    def _key(self, subject: str) -> int:
        return lock_key(self._ledger_id, subject)
