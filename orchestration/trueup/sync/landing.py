"""Has Airbyte land what its source holds now, and remembers how recent that is."""

import time
from contextlib import closing

from trueup.sources.postgres import moments
from trueup.store.ledger import Fact, Ledger
from trueup.store.states import State
from trueup.sync.session import Session


class Landing(State):
    """The last sync that Trueup saw succeed."""

    job: int = 0
    began: float = 0
    ended: float = 0
    horizon: int = 0
    """It read every transaction with a lower id. 0 if that is not known."""


def last_landing(ledger: Ledger, source: str) -> Landing:
    return Landing.parse(ledger.value("landing", source))


def land(session: Session, source: str) -> None:
    from trueup.sources.airbyte.jobs import Jobs, started_at  # the SDK takes a second to import

    declared, began = session.workspace.source(source), time.time()
    assert declared.type == "airbyte"
    horizon = moments.snapshot(session.source(source).connection).oldest if declared.url else 0
    with closing(Jobs(session.workspace, source, declared, session.stop)) as jobs:
        job, ours = jobs.sync()
    if not ours:  # it began earlier, so it vouches for no more transactions than the last one did
        began, horizon = started_at(job), last_landing(session.ledger, source).horizon
    landing = Landing(job=job.job_id, began=began, ended=time.time(), horizon=horizon)
    session.ledger.write([Fact("landing", source, "", landing.text(), time.time_ns())])
