"""Where a close may end: on a day that begins a bucket, has come, and is not before the last close."""

from datetime import date, datetime, timedelta

from trueup.days import DAY_MICROS, EVERY_DAY, Days, utc_now
from trueup.errors import TrueupError
from trueup.quoting import ch_text
from trueup.schema.closes import ClosingSql
from trueup.schema.types import FEW_YEARS
from trueup.store.client import ClickHouse
from trueup.store.receipts import Receipt

_EPOCH = date(1970, 1, 1)


def _first_day(closing: ClosingSql, day: date) -> date:
    """Of the bucket that holds `day`."""
    back = {"week": day.weekday(), "month": day.day - 1}.get(closing.rollup.declared.grain, 0)
    return day - timedelta(back)


def last_ended(closing: ClosingSql, now: datetime) -> tuple[str, date]:
    """A name for the close of all that has ended by now, and its day."""
    until = _first_day(closing, now.astimezone(closing.rollup.zone).date())
    is_monthly = closing.rollup.declared.grain == "month"
    return f"{until - timedelta(1):%Y-%m}" if is_monthly else f"until-{until}", until


def edge_of(clickhouse: ClickHouse, closing: ClosingSql, until: date, earlier: list[Receipt]) -> int:
    """In Unix microseconds. ClickHouse cuts the buckets, so it is ClickHouse's rules of zones that count."""
    declared, latest = closing.rollup.declared, last_ended(closing, utc_now())[1]
    if until <= FEW_YEARS[0]:
        raise TrueupError(f"--until {until} is too long ago. Give a day after {FEW_YEARS[0]}.")
    if (first := _first_day(closing, until)) != until:
        raise TrueupError(
            f"--until {until} is inside a {declared.grain} of {closing.name}. Give the first day that is to stay open, "
            f"such as {first}."
        )
    if until > latest:
        raise TrueupError(f"{until} has not begun in {declared.timezone}. For now, --until can be {latest} at most.")
    if earlier and until < earlier[-1].until:
        raise TrueupError(
            f"Close {earlier[-1].close!r} has closed {closing.name} until {earlier[-1].until}. "
            "Give that day or a later one."
        )
    midnight = f"toDateTime64(toDate32('{until}'), 6, {ch_text(declared.timezone)})"
    return int(clickhouse.value(f"SELECT toUnixTimestamp64Micro({midnight})"))


def days_before(edge: int) -> Days:
    """The UTC days that the buckets before it touch."""
    return EVERY_DAY.before(_EPOCH + timedelta((edge - 1) // DAY_MICROS + 1))
