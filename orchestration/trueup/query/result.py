"""The answer to a read."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

import orjson
import pyarrow as pa


@dataclass(frozen=True)
class Result:
    arrow: pa.Table
    route: str
    """Where the answer came from, in words."""
    sql: str
    next: str | None = None
    """From `rows`: pass it as `after` for the next page. None on the last."""
    _cost: Callable[[], tuple[int, int]] = field(default=lambda: (0, 0), repr=False, compare=False)

    def to_dicts(self) -> list[dict[str, Any]]:
        return list(self.arrow.to_pylist())

    def to_pandas(self) -> Any:
        return self.arrow.to_pandas()

    def to_json(self) -> str:
        """An array of objects. Decimals keep every digit; NaN, the infinities and bytes become strings."""
        return orjson.dumps(
            [{name: _jsonable(value) for name, value in row.items()} for row in self.to_dicts()]
        ).decode()

    def explain(self) -> str:
        rows, granules = self._cost()
        return f"Route: {self.route}\nRead: {rows:,} rows in {granules:,} granules\n{self.sql}"


def _jsonable(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_jsonable, value))
    if isinstance(value, Decimal):
        return orjson.Fragment(f"{value:f}")
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return f"\\x{value.hex()}" if isinstance(value, bytes) else value
