"""`backup` and `restore`, on ClickHouse's own BACKUP."""

import re
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path

from trueup.days import EVERY_DAY
from trueup.errors import TrueupError
from trueup.failpoints import failpoint
from trueup.progress import log
from trueup.quoting import ch_name, ch_text
from trueup.store.client import ClickHouse
from trueup.store.states import table_states
from trueup.store.writer import claim_table, refuse_if_migrating
from trueup.sync.history import rebuild_sealed
from trueup.sync.migrate import migrate
from trueup.sync.runs import catch_up
from trueup.sync.session import MIGRATIONS_LOCK, Session, source_lock, table_lock
from trueup.workspace.folder import Workspace


def backup(session: Session, place: str | None) -> str:
    """Return where it is, as `restore` takes it."""
    workspace, clickhouse = session.workspace, session.ledger.clickhouse
    if not session.ledger.id:
        raise TrueupError(f"{clickhouse.database} holds nothing yet. Run `trueup sync` first.")
    name = f"{clickhouse.database}-{datetime.now(UTC):%Y%m%dT%H%M%SZ}"
    place = place or (name if workspace.clickhouse_url else str(workspace.state / "backups" / name))
    with _standing_still(session):
        scratch = [ch_name(each) for each in session.ledger.objects() if each.startswith("_tu_scratch_")]
        first, *others = (f"DATABASE {ch_name(each)}" for each in clickhouse.databases)
        what = ", ".join([first + (f" EXCEPT TABLES {', '.join(scratch)}" if scratch else ""), *others])
        _run(clickhouse, f"BACKUP {what}{clickhouse.cluster.on} TO {_engine(workspace, place)}", place)
    return place


@contextmanager
def _standing_still(session: Session) -> Iterator[None]:
    """BACKUP takes each table at a moment of its own, so every writer has to wait."""
    with ExitStack() as held:
        held.enter_context(session.shared_locks.holding(MIGRATIONS_LOCK))
        for name, state in table_states(session.ledger).items():
            refuse_if_migrating(name, state)
            locks = session.locks(state.source)
            held.enter_context(locks.holding(table_lock(name)))
            claim_table(session.ledger, name, locks.confirm)
        yield
        for source in session.workspace.declaration.sources_in_use:
            session.locks(source).confirm()


def restore(workspace: Workspace, place: str, *, replace: bool) -> None:
    with Session(workspace) as session:
        clickhouse = session.ledger.clickhouse
        if session.ledger.objects() and not replace:
            raise TrueupError(
                f"{clickhouse.database} is not empty. Add --replace to put the backup in its place, which drops "
                "what it holds now."
            )
        for source in workspace.declaration.sources_in_use if session.ledger.id else ():
            if not session.locks(source).try_take(source_lock(source)):
                raise TrueupError(f"Another Trueup process is following {source}. Stop it first: `trueup down`.")
        with _set_aside(clickhouse):
            what = ", ".join(f"DATABASE {ch_name(each)}" for each in clickhouse.databases)
            _run(clickhouse, f"RESTORE {what}{clickhouse.cluster.on} FROM {_engine(workspace, place)}", place)
    failpoint("restored")
    with Session(workspace) as session:
        sealed_before = {name: state.closed for name, state in table_states(session.ledger).items() if state.loaded}
        migrate(session)
        for source in workspace.declaration.sources_in_use:
            catch_up(session, source)
        for layout in session.layouts():
            if layout.name in sealed_before:  # days that expired since the backup lack their last changes
                rebuild_sealed(session, layout, EVERY_DAY.since(sealed_before[layout.name]))


@contextmanager
def _set_aside(clickhouse: ClickHouse) -> Iterator[None]:
    """What is there now is dropped only once the backup is in."""
    on, suffix = clickhouse.cluster.on, f"_replaced_{secrets.token_hex(3)}"
    present = [name for name in clickhouse.databases if clickhouse.value(f"EXISTS DATABASE {ch_name(name)}")]
    for name in present:
        log.info("Keeping %s as %s until the backup is in", name, name + suffix)
        clickhouse.run(f"RENAME DATABASE {ch_name(name)} TO {ch_name(name + suffix)}{on}")
    try:
        yield
    except TrueupError:
        for name in clickhouse.databases:
            _drop(clickhouse, name)
        for name in present:
            clickhouse.run(f"RENAME DATABASE {ch_name(name + suffix)} TO {ch_name(name)}{on}")
        raise
    for name in present:
        _drop(clickhouse, name + suffix)


def _drop(clickhouse: ClickHouse, database: str) -> None:
    clickhouse.run(f"DROP DATABASE IF EXISTS {ch_name(database)}{clickhouse.cluster.on} SYNC", max_table_size_to_drop=0)


def _engine(workspace: Workspace, place: str) -> str:
    if not re.match(r"(https?|s3)://", place):
        return f"File({ch_text(place if workspace.clickhouse_url else str(Path(place).resolve()))})"
    keys = [workspace.variable(name) for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")]
    return f"S3({', '.join(map(ch_text, [place, *keys] if all(keys) else [place]))})"


def _run(clickhouse: ClickHouse, sql: str, place: str) -> None:
    mends = {
        "BACKUP_ALREADY_EXISTS": f"There is a backup at {place} already. Name another place.",
        "BACKUP_NOT_FOUND": f"There is no backup at {place}. Give what `trueup backup` printed.",
        "BACKUP_ENTRY_NOT_FOUND": (
            f"The backup at {place} has no database {clickhouse.database}. Set clickhouse.database to the name that it "
            "was made under."
        ),
    }
    try:
        clickhouse.run(sql)
    except TrueupError as error:
        if mend := next((mend for code, mend in mends.items() if code in str(error)), None):
            raise TrueupError(mend) from None
        raise
