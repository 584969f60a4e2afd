"""A join's pairs."""

import time
from contextlib import suppress

from trueup.errors import TrueupError
from trueup.schema.layout import Layout
from trueup.sources.join.waiting import Positions as Places
from trueup.store.states import Flow, flows
from trueup.store.writer import LayoutChangedError, MigratingError
from trueup.sync.feeds.feed import PATIENCE, Attempt, Feed
from trueup.sync.joining import Joiner, has_reached
from trueup.sync.positions import Positions
from trueup.sync.session import Session

_EXPIRY_SECONDS = 5


class JoinFeed(Feed):
    def __init__(self, session: Session, source: str) -> None:
        super().__init__(session, source)
        self._joiner: Joiner | None = None
        self._goal: Places | None = None
        """The aim, or where the inputs ended when the table joined."""
        self._reached = False
        self._milestone: tuple[float, Places] | None = None
        self._moved = False

    def _of(self, layout: Layout) -> Joiner:
        if not self._joiner or self._joiner.layout != layout:
            self.close()
            self._joiner = Joiner(self.session, layout)
        return self._joiner

    def aim(self, layouts: list[Layout]) -> None:
        super().aim(layouts)
        for layout in layouts:
            with suppress(TrueupError):  # the follower meets this too, and pauses the table
                self._goal = self._of(layout).ends()

    def reached_by_another(self, layouts: list[Layout]) -> bool:
        paused = {name for name, flow in flows(self.session.ledger).items() if flow.state == "paused"}
        return all(
            each.name in paused or has_reached(self._of(each).positions(), self._goal or [{}, {}]) for each in layouts
        )

    def behind(self, positions: Positions) -> bool:
        return not self._reached and any(flow.flowing for flow in positions.flows.values())

    def restart(self) -> None:
        self.close()
        self._reached = False

    def follow(self, positions: Positions, attempt: Attempt, *, unhurried: bool) -> bool:
        self._moved = False
        for name, flow in list(positions.flows.items()):
            before = flow.state
            attempt(name, self._step)
            if flow.state == "replaying" and self._reached:
                flow.state = "live"
            self._moved |= flow.state != before
        if self._reached or not self._moved:
            time.sleep(0.01 if self.aimed else PATIENCE)
        return self._moved

    def _step(self, layout: Layout) -> None:
        joiner, now = self._of(layout), time.monotonic()
        try:
            ends = joiner.ends()
            self._goal, self._milestone = self._goal or ends, self._milestone or (now, ends)
            if joiner.has_news(ends):
                self._moved = joiner.take_turn(self.session.hold(layout))
            at, (then, ends_then) = joiner.positions(), self._milestone
            self._reached = has_reached(at, self._goal)
            if has_reached(at, ends_then) and (now - then > _EXPIRY_SECONDS or self.aimed):
                joiner.expire(then)
                self._milestone = None
        except BaseException:
            self.close()
            raise

    def assist(self) -> float:
        """Take a turn beside the follower."""
        for layout in (each for each in self.session.ledger.layouts().values() if each.source == self.name):
            if flows(self.session.ledger).get(layout.name, Flow()).flowing:
                with suppress(LayoutChangedError, MigratingError):
                    self._step(layout)
                self.session.release(layout.name)
        return PATIENCE

    def news(self, positions: Positions) -> str | None:
        """If there is none, halves that have waited long enough time out."""
        for layout in (each for name, each in positions.layouts.items() if positions.flows[name].flowing):
            joiner, now = self._of(layout), time.monotonic()
            if joiner.has_news(joiner.ends()):
                return "an input has new halves"
            joiner.expire(now)
        return None

    def close(self) -> None:
        if self._joiner:
            self._joiner.close()
            self._joiner = None
