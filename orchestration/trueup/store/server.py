"""Whether a ClickHouse server is recent enough."""

from trueup.store.client import ClickHouse

OLDEST = (26, 8)
"""DateTime64 reaches the years 1 to 9999 from 26.7, and Date32 only after that. Before, both clamp without a word."""
_ENDS = "SELECT toString(toDate32('0001-01-01')), toString(toDateTime64('9999-12-31 00:00:00', 0, 'UTC'))"


def unsuitable(clickhouse: ClickHouse) -> str | None:
    """The version is not taken at its word: a build may lack the change."""
    recent = tuple(map(int, clickhouse.version.split(".")[:2])) >= OLDEST
    if recent and clickhouse.rows(_ENDS) == [("0001-01-01", "9999-12-31 00:00:00")]:
        return None
    mend = "a later release" if recent else f"{'.'.join(map(str, OLDEST))} or later"
    return f"ClickHouse {clickhouse.version} changes dates outside 1900-2299. Upgrade to {mend}."
