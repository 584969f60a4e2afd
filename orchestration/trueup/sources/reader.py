"""What a difference needs of a source that can be read whole."""

from collections.abc import Callable
from typing import Protocol

import pyarrow as pa

from trueup.days import Days


class Reader(Protocol):
    def expected_rows(self, days: Days) -> int:
        """An estimate, for progress bars."""

    def scan(self, days: Days, consume: Callable[[pa.Table], None]) -> None:
        """Give `consume` every row of these days as of one moment, as Postgres's text. Any thread may call it."""
