"""Follows one source: applies its stream, and has each table loaded or recovered when it needs to be."""

import time
from concurrent.futures import wait

from trueup.days import today
from trueup.errors import TransientError, TrueupError
from trueup.failpoints import failpoint
from trueup.sources.changes import fold
from trueup.sources.postgres import moments
from trueup.sources.postgres.stream import Batch, Stream
from trueup.store.states import TableState, table_states
from trueup.store.writer import LayoutChangedError
from trueup.sync.agenda import Agenda
from trueup.sync.apply import apply, truncate
from trueup.sync.attachment import attach, detach
from trueup.sync.background import Background, Job
from trueup.sync.positions import Positions
from trueup.sync.routine import poll_cursor
from trueup.sync.session import Session, table_lock
from trueup.sync.watch import watch_source, why_outdated

_WATCH_SECONDS = 2
_PATIENCE = 0.2


class Follower:
    """Make one only while holding the source's lock, and call `step` in a loop."""

    def __init__(self, session: Session, name: str, *, polls: bool, snapshots: bool) -> None:
        """`polls` and `snapshots` say whether it also keeps tables with no stream up to date."""
        self._session, self._source = session, session.source(name)
        self.positions = Positions.claim(session.ledger, self._source)
        self._background = Background(session)
        self._stream: Stream | None = None
        schedule = session.workspace.declaration.schedules.snapshot if snapshots else None
        self._agenda = Agenda(self.positions, polls=polls, snapshot_schedule=schedule)
        self._version, self._day = -1, today()
        self._attached = False
        self._watched_at = 0.0
        self._retry_paused_before = time.time()
        self._last_batch = time.monotonic()

    @property
    def last_change(self) -> float:
        return max(self._last_batch, self._background.last_write)

    @property
    def busy(self) -> bool:
        """Whether any table still has to be loaded, recovered, replayed or filled."""
        unsettled = any(not flow.settled and flow.state != "paused" for flow in self.positions.flows.values())
        job = self._background.job
        return unsettled or self._version < 0 or bool(self._agenda.chores) or bool(job and job.work is not poll_cursor)

    def step(self, until: int | None = None) -> None:
        if time.monotonic() - self._watched_at > _WATCH_SECONDS or self._version < 0:
            self._watch()
        self._tend_background()
        if any(flow.flowing for flow in self.positions.streamed().values()) or not self.busy:
            self._follow(until)
        elif job := self._background.job:
            wait([job.result], _PATIENCE)
        if held := self._session.held:
            wanted = self._source.locks.wanted_by_others(map(table_lock, held))
            for name in held:
                if table_lock(name) in wanted:
                    self._session.release(name)

    def finish(self) -> None:
        for name in self._session.held:
            self._session.release(name)
        self._checkpoint()
        if self._stream:
            self._source.slot().wait_until_confirmed(self.positions.source.acknowledged)

    def close(self) -> None:
        self._close_stream()
        self._background.close()

    def _close_stream(self) -> None:
        if self._stream:
            self._stream.close()
            self._stream = None

    def _watch(self) -> None:
        version = self._session.ledger.layouts_version()
        if (version, today()) != (self._version, self._day):
            self._version, self._day = version, today()
            self._load_layouts()
        if self.positions.streamed() and not self._attached:
            attach(self._source, self.positions)
            self._attached = True
        elif not self.positions.streamed():
            self._close_stream()
            detach(self._source, self.positions)
            self._attached = False
        watch_source(self._source, self.positions)
        for name, flow in self.positions.flows.items():
            if flow.state == "paused" and (flow.paused_at < self._retry_paused_before or flow.retry_at < time.time()):
                self.positions.recover(name, flow.reason)
        self._checkpoint()
        self._watched_at = time.monotonic()

    def _load_layouts(self) -> None:
        for name in self._session.held:
            self._session.release(name)
        before = self.positions.layouts
        self.positions.track(self._session.ledger.layouts().values())
        states, self._retry_paused_before = table_states(self._session.ledger), time.time()
        for name, layout in self.positions.layouts.items():
            state, flow = states.get(name, TableState()), self.positions.flows[name]
            if flow.flowing and (reason := why_outdated(layout, state, flow)):
                self.positions.recover(name, reason)
            elif layout.streamed and name in before and not before[name].streamed:
                self.positions.recover(name, "it is streamed from now on")
        self._agenda.list_chores(states)

    def _tend_background(self) -> None:
        if job := self._background.finished():
            self._conclude(job)
            self._checkpoint()
        if not self._background.job and (following := self._agenda.next()):
            self._background.start(*following)

    def _conclude(self, job: Job) -> None:
        name, error = job.layout.name, job.result.exception()
        self._agenda.finished(job)
        if isinstance(error, LayoutChangedError) or self.positions.layouts.get(name) != job.layout:
            self._version = -1
        elif error and (isinstance(error, TransientError) or not isinstance(error, TrueupError)):
            raise error
        elif error:
            self.positions.pause(name, str(error), job.seconds)
        elif done := job.result.result():
            self.positions.rejoin(name, done)
            if job.layout.streamed:
                self._close_stream()  # it starts again from where this table needs it
                self._watched_at = 0

    def _follow(self, until: int | None) -> None:
        state = self.positions.source
        if not self._attached:
            time.sleep(_PATIENCE if until is None else 0.01)
            return
        if not self._stream:
            self._source.slot().free()
            replication = self._source.connect(replication=True)
            self._stream = Stream(replication, state.slot, state.publication, self.positions.replay_start)
        behind = [
            max(f.until, f.rewritten_at) for f in self.positions.streamed().values() if f.flowing and not f.settled
        ]
        goal = None if until is None or (self._background.job and not behind) else max([until, state.position, *behind])
        batch = self._stream.read(_PATIENCE, goal)
        changed = batch.tables()
        tables = [
            name
            for name, flow in self.positions.streamed().items()
            if flow.flowing and int(flow.storage["table"]) in changed
        ]
        if tables:
            moments.wait_until_visible(self._source.connection, batch.transactions, self._session.stop)
            self._last_batch = time.monotonic()
        for name in tables:
            self._apply(name, batch)
        self.positions.advance(batch.position)
        if tables or behind:
            failpoint("batch_applied")
            self._checkpoint()

    def _apply(self, name: str, batch: Batch) -> None:
        layout, flow = self.positions.layouts.get(name), self.positions.flows.get(name)
        if not (layout and flow and layout.streamed and flow.flowing):
            return  # a migration was noticed partway through this batch
        oid, since = int(flow.storage["table"]), self.positions.applied(name)
        try:
            if oid in batch.rows.tables() and (latest := fold(batch.changes(oid, layout, since), layout.key)):
                apply(self._session.hold(layout), latest, lambda keys: self._source.reader(layout).fetch(keys))
            if batch.truncation and batch.truncates(oid, since):
                truncate(self._session.hold(layout), batch.truncation.time)
        except LayoutChangedError:
            self._load_layouts()
            self._apply(name, batch)
        except TransientError:
            raise
        except TrueupError as error:
            self._session.release(layout.name, cleanly=False)
            self.positions.pause(layout.name, str(error))

    def _checkpoint(self) -> None:
        """Rows are durable before this, and the slot hears last."""
        self.positions.save(*(fact for writer in self._session.held.values() for fact in writer.settled()))
        failpoint("position_saved")
        if self._stream:
            self._stream.acknowledge(self.positions.source.acknowledged)
