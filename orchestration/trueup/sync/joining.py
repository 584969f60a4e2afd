"""A join's worker. Rows go to ClickHouse first, and then the waiting halves and the positions commit together.

So a crash reads some halves again, and the rows that they give change nothing: one replaces only a lower rank.
"""

import time
from contextlib import ExitStack, closing

import numpy as np

from trueup.failpoints import failpoint
from trueup.schema.layout import Layout
from trueup.schema.matching import positions as found_at
from trueup.sources.join.inputs import LOWEST, Input, TableInput, TopicInput
from trueup.sources.join.pairing import Paired, pair
from trueup.sources.join.rows import arrivals, ranks, table_rows
from trueup.sources.join.waiting import Positions, Waiting
from trueup.store.operation import true_up
from trueup.store.raw import NET
from trueup.store.rejected import RejectedRows, Rejection
from trueup.store.states import table_state
from trueup.store.writer import Writer
from trueup.sync.session import Session

_TURN_SECONDS = 1
_LONGEST_GRACE = 60


def has_reached(positions: Positions, ends: Positions) -> bool:
    return all(
        at.get(name, LOWEST) >= end for at, each in zip(positions, ends, strict=True) for name, end in each.items()
    )


class Joiner:
    def __init__(self, session: Session, layout: Layout) -> None:
        assert layout.join
        self.layout, self._plan = layout, layout.join
        self._shape = table_state(session.ledger, layout.name).shape(layout)
        seconds = layout.join.within / 1e6
        self.patience = seconds + min(seconds, _LONGEST_GRACE)
        """How many seconds a half waits: `within`, and a little for its partner's way here."""
        with ExitStack() as cleanup:
            self.waiting = cleanup.enter_context(Waiting(session.state_url, session.ledger.id, layout.source))
            self._inputs: list[Input] = []
            for side, half in enumerate(layout.join.halves):
                if half.source:
                    self._inputs.append(TableInput(half, session.source(half.source).connection))
                else:
                    self._inputs.append(TopicInput(half, session.workspace, layout, side, session.ledger.id))
                cleanup.enter_context(closing(self._inputs[-1]))
            self.close = cleanup.pop_all().close

    def positions(self) -> Positions:
        return self.waiting.positions(self._shape) or [{}, {}]

    def ends(self) -> Positions:
        return [each.ends() for each in self._inputs]

    def has_news(self, ends: Positions) -> bool:
        """A topic that was made anew may end before its position. A table only does so when its last rows go."""
        positions = self.positions()
        topics = [(at, own) for at, own, half in zip(positions, ends, self._plan.halves, strict=True) if half.topic]
        return not has_reached(positions, ends) or any(
            at[name] > end for at, own in topics for name, end in own.items()
        )

    def lag(self) -> float:
        """The age of the first half that is not read yet."""
        starts, times = self.positions(), []
        for side, each in enumerate(self._inputs):
            read = each.read(starts[side], each.ends(), peek=True)
            times += [half[0] for half in arrivals(self.layout, side, read).halves]
        return max(time.time() - min(times) / 1e6, 0) if times else 0

    def take_turn(self, writer: Writer) -> bool:
        """Return whether anything was read."""
        self._shape = writer.state.shape(self.layout)
        with self.waiting.turn():
            if self.waiting.positions(self._shape) is None:
                self.waiting.start_again()
            first, ends, deadline = self.positions(), self.ends(), time.monotonic() + _TURN_SECONDS
            at = first
            while time.monotonic() < deadline:
                reads = [each.read(at[side], ends[side]) for side, each in enumerate(self._inputs)]
                reached = [before | read.reached for before, read in zip(at, reads, strict=True)]
                if reached == at:
                    break
                paired = pair(
                    self._plan, [arrivals(self.layout, *each) for each in enumerate(reads)], self.waiting.get_many
                )
                self._write(writer, paired, reads[0].bad | reads[1].bad)
                failpoint("pairs_written")
                self.waiting.commit(paired.changes, self._shape, at := reached)
        failpoint("join_committed")
        return at != first

    def _write(self, writer: Writer, paired: Paired, bad: dict[str, str]) -> None:
        if bad:
            found = {where: Rejection(where, "", reason, "", None) for where, reason in bad.items()}
            RejectedRows(writer.ledger, writer.claim, self.layout, messages=True).update(found)
        if not paired.rows:
            return
        rows, key = table_rows(self.layout, [sides for _, sides in paired.rows.values()]), list(self.layout.key)
        stored = writer.stored(rows.select(key))
        owners, highest = found_at(stored.select(key), rows.select(key)), np.zeros(len(rows), np.int64)
        np.maximum.at(highest, owners, ranks(self.layout, stored) * (stored[NET].to_numpy() > 0))
        better = ranks(self.layout, rows) > highest
        true_up(writer, stored.filter(better[owners]), rows.filter(better))

    def expire(self, read_up_to: float) -> None:
        """Both inputs have been read to where they ended at this monotonic time. No half times out of a backlog."""
        with self.waiting.turn():
            self.waiting.expire(self.patience + time.monotonic() - read_up_to)
