"""What ClickHouse has to show: Postgres's rows, and a small model of retention. It uses none of Trueup's code."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta

from clickhouse_connect.driver.exceptions import DatabaseError
from psycopg import Error as PostgresError

from chaos.tables import SOURCE_KEEPS
from harness import comparable


@dataclass
class Differences:
    rows: list = field(default_factory=list)
    rollups: list = field(default_factory=list)
    """On days that are open, or that the source has pruned."""
    sealed: dict = field(default_factory=dict)
    """What the first rollup shows, for each expired day on which any differs. That may only be stale."""

    def __bool__(self):
        return bool(self.rows or self.rollups or self.sealed)

    def __str__(self):
        return f"rows {self.rows[:4]}, rollups {self.rollups[:4]}, sealed days {list(map(str, self.sealed))}"


def first_open_day(table, today):
    return today - timedelta(table.retention) if table.retention else date(2000, 1, 1)


def daily_by_day(project, table):
    found = {}
    for row in project.ch(f"SELECT * FROM {table.name}_daily"):
        found.setdefault(row[0].date(), Counter())[comparable(row)] += 1
    return found


def differences(project, table, today):
    try:
        return _differences(project, table, today)
    except (DatabaseError, PostgresError) as error:  # a view or a column is gone
        return Differences(rows=[("missing", str(error)[:200])])


def _differences(project, table, today):
    """Pruned rows are remembered by a few columns, which no DDL changes."""
    t, kept, found = table.name, first_open_day(table, today), Differences()
    whole = today - timedelta(SOURCE_KEEPS - 1) if table.prunes else date(2000, 1, 1)
    rows = f"(SELECT * FROM {table.rows} WHERE {table.matching}) AS matching"
    ever = f"(SELECT id, org, amount, at FROM {rows} UNION ALL TABLE {t}_pruned) AS ever"
    where = f"WHERE database = currentDatabase() AND table = '{t}'"
    columns = [name.decode() for (name,) in project.ch(f"SELECT name FROM system.columns {where}")]
    present = {each.name for each in project.connection.execute(f"TABLE {t} LIMIT 0").description}
    gone = set(columns) - present - {"size"} if table.more.get("on_drop_column") == "keep" else ()
    values = ", ".join("NULL" if name in gone else table.value(name) for name in columns)
    recent = f"WHERE at >= '{max(kept, whole)}'"
    found.rows = project.differences(
        f"SELECT {values} FROM {rows} {recent}", f"SELECT {', '.join(columns)} FROM {t} {recent}"
    )
    if table.keeps_history:
        found.rows += project.differences(
            f"SELECT id, status, amount, body FROM {rows}",
            f"SELECT id, status, amount, body FROM {t}_history WHERE valid_to IS NULL",
        )
    if kept < whole:
        older = f"WHERE at >= '{kept}' AND at < '{whole}'"
        found.rows += project.differences(
            f"SELECT * FROM {ever} {older}", f"SELECT id, org, amount, at FROM {t} {older}"
        )
    unequal = project.differences(
        f"SELECT date_trunc('day', at), org, count(*), sum(amount) FROM {ever} GROUP BY 1, 2",
        f"SELECT * FROM {t}_daily",
    )
    if table.moods:
        groups = ", ".join([f"date_trunc('{table.moods['grain']}', at)", *table.moods["by"]])
        unequal += project.differences(
            f"SELECT {groups}, count(*), count(DISTINCT id) FROM {rows} WHERE at >= '{whole}' GROUP BY {groups}",
            f"SELECT * FROM {t}_moods WHERE bucket >= '{whole}'",
        )
    stale = {row[0].date() for _, row in unequal if isinstance(row[0], datetime) and whole <= row[0].date() < kept}
    found.rollups = [(side, row) for side, row in unequal if row[0].date() not in stale]
    shown = daily_by_day(project, table) if stale else {}
    found.sealed = {day: shown.get(day, Counter()) for day in stale}
    return found
