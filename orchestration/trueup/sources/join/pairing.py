"""Pairs a batch of halves with each other and with those that wait. It reads the store once, and writes nothing."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import orjson

from trueup.schema.joins import JoinPlan

Half = Sequence[Any]
"""Its time in Unix microseconds, then its columns as Postgres's text."""
Sides = list[Half | None]
PAIR = 3
"""Ranks: a pair is above a left alone, which is above a right alone. A row only ever gives way to a higher one."""


@dataclass(frozen=True)
class Arrivals:
    side: int
    keys: list[bytes]
    halves: list[Half]


@dataclass
class Paired:
    rows: dict[bytes, tuple[int, Sides]] = field(default_factory=dict)
    """Each with its rank."""
    changes: dict[bytes, bytes | None] = field(default_factory=dict)
    """For the store."""


def pair(
    plan: JoinPlan, batch: Sequence[Arrivals], get_many: Callable[[Iterable[bytes]], dict[bytes, bytes]]
) -> Paired:
    stored = get_many([key for each in batch for key in each.keys])
    waiting: dict[bytes, Sides | None] = {}
    rows: dict[bytes, tuple[int, Sides]] = {}
    for arrivals in batch:
        side, within, rank = arrivals.side, plan.within, (2 - arrivals.side) * plan.kept[arrivals.side]
        for key, half in zip(arrivals.keys, arrivals.halves, strict=True):
            sides = (waiting[key] if key in waiting else key in stored and orjson.loads(stored[key])) or [None, None]
            if sides[side]:
                continue  # the first one waits, so a second is ignored
            sides[side], other = half, sides[1 - side]
            if other and abs(other[0] - half[0]) <= within:
                waiting[key] = None
                if key not in rows or rows[key][0] < PAIR:
                    rows[key] = (PAIR, sides)
            else:
                waiting[key] = sides
                if rank and (key not in rows or rows[key][0] < rank):
                    rows[key] = (rank, [None, half] if side else [half, None])
    return Paired(
        rows, {key: orjson.dumps(sides) if sides else None for key, sides in waiting.items() if sides or key in stored}
    )
