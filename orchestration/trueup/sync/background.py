"""The follower's second thread, which does one long job at a time so that the stream goes on."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from trueup.schema.layout import Layout
from trueup.store.writer import Written
from trueup.sync.bring_up import BroughtUp
from trueup.sync.session import Session

Work = Callable[[Session, Layout], BroughtUp | None]


@dataclass(frozen=True)
class Job:
    layout: Layout
    work: Work
    result: Future[BroughtUp | None]
    started: float = field(default_factory=time.monotonic)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started


class Background:
    def __init__(self, parent: Session) -> None:
        self._parent = parent
        self._session = Session(parent.workspace, parent.ledger)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="trueup-background")
        self.job: Job | None = None
        self.last_write = 0.0

    def start(self, layout: Layout, work: Work) -> None:
        self.job = Job(layout, work, self._thread.submit(work, self._session, layout))

    def finished(self) -> Job | None:
        job = self.job
        if not job or not job.result.done():
            return None
        self.job = None
        for name, written in self._session.take_written().items():
            self.last_write = time.monotonic()
            total: Written = self._parent.written(name)
            total.added += written.added
            total.cancelled += written.cancelled
            total.days |= written.days
        if job.result.exception():
            self._session.reopen()
        return job

    def close(self) -> None:
        if self.job:
            self._session.interrupt()
        self._thread.shutdown()
        self._session.close()
