"""One read-only statement: its bound parameters, its limits, and running it."""

from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa

from trueup.quoting import ch_name
from trueup.schema.conditions import Condition, as_value, condition_sql
from trueup.schema.types import Column
from trueup.store.client import ClickHouse
from trueup.store.rows import typed

MOST_ROWS = 100_000
LIMITS: dict[str, Any] = {
    "max_execution_time": 30,
    "max_memory_usage": 2 << 30,
    "max_result_rows": MOST_ROWS,
    "max_result_bytes": 256 << 20,
    "priority": 10,  # the stream's inserts have none, and so never wait for a read
    "max_ast_elements": 5_000_000,
    "max_expanded_ast_elements": 50_000_000,
    "enable_extended_results_for_datetime_functions": 1,
}


class Statement:
    """Values reach ClickHouse only as parameters, and names only after they were found in the layout."""

    def __init__(self, clickhouse: ClickHouse) -> None:
        self.clickhouse = clickhouse
        self.parameters: dict[str, str | list[str]] = {}
        self._texts: dict[str, str] = {}
        self.sql = ""

    def text(self, text: str) -> str:
        """The same text gets the same parameter, so that ClickHouse computes an expression that recurs only once."""
        if text not in self._texts:
            self._texts[text] = self._bound(text, "String")
        return self._texts[text]

    def value(self, text: str, column: Column) -> str:
        return as_value(self.text(text), column)

    def _bound(self, value: str | list[str], type_: str) -> str:
        name = f"p{len(self.parameters)}"
        self.parameters[name] = value
        return f"{{{name}:{type_}}}"

    def where(self, conditions: Iterable[Condition], *more: str) -> str:
        return " AND ".join([*map(self._condition, conditions), *more]) or "true"

    def _condition(self, condition: Condition) -> str:
        column, operator, name = condition.column, condition.operator, ch_name(condition.column.name)
        if operator.endswith("in"):  # a list of any length is one parameter
            values = as_value(f"arrayJoin({self._bound(list(condition.values), 'Array(String)')})", column)
            return f"{name} {operator.upper()} (SELECT {values}) AND {name} IS NOT NULL"
        return condition_sql(condition, self.text)

    def run(self, sql: str, columns: Sequence[Column]) -> pa.Table:
        self.sql = sql
        return typed(self.clickhouse.arrow(sql, parameters=self.parameters, **LIMITS), columns)

    def cost(self) -> tuple[int, int]:
        """The rows and granules that the last statement's indexes left it to read."""
        found = self.clickhouse.arrow(f"EXPLAIN ESTIMATE {self.sql}", parameters=self.parameters, **LIMITS)
        return sum(found["rows"].to_pylist()), sum(found["marks"].to_pylist())
