"""What a follower asks of a source's stream."""

import time
from collections.abc import Callable

from trueup.schema.layout import Layout
from trueup.sync.positions import Positions
from trueup.sync.session import Session

PATIENCE = 0.2
"""How many seconds a step waits for changes."""

Attempt = Callable[[str, Callable[[Layout], None]], None]
"""Does some work on the named table under its present layout, and pauses the table if that fails."""


class Feed:
    """As it stands, the feed of a source with no stream."""

    def __init__(self, session: Session, source: str) -> None:
        self.session, self.name = session, source
        self.aimed = False

    def aim(self, layouts: list[Layout]) -> None:
        """Note where the source is now. From here on `follow` does not wait once it has got there."""
        self.aimed = True

    def reached_by_another(self, layouts: list[Layout]) -> bool:
        """Whether the ledger says that these tables are past the aim."""
        return True

    def behind(self, positions: Positions) -> bool:
        """Whether this follower is short of the aim."""
        return False

    def watch(self, positions: Positions) -> None:
        """Look, every few seconds, for what the stream does not tell."""

    def follow(self, positions: Positions, attempt: Attempt, *, unhurried: bool) -> bool:
        """Apply one batch. Return whether there is anything to save."""
        time.sleep(0.01 if self.aimed else PATIENCE)
        return False

    def assist(self) -> float:
        """Help while another process follows the source. Return how many seconds to rest."""
        return 1

    def restart(self) -> None:
        """A table has joined, and needs the stream from further back."""

    def acknowledge(self, positions: Positions, *, last: bool = False) -> None:
        """Tell the source what has been saved."""

    def news(self, positions: Positions) -> str | None:
        """A quick look at what a follower would find to do."""
        return None

    def close(self) -> None:
        pass
