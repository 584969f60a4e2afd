"""A rollup's `where`, which is ClickHouse's SQL, as the filters that mean exactly the same."""

import re

from trueup.errors import TrueupError
from trueup.query.filters import column_named
from trueup.schema.conditions import Condition, condition_of
from trueup.schema.expressions import without_comments
from trueup.schema.layout import Layout
from trueup.schema.types import INTEGERS
from trueup.workspace.filters import Filter, conjuncts, read_conditions

_WHOLE, _TEXT = r"-?(?:0|[1-9]\d*)", r"'(?:[^'\\]|'')*'"
# Left out: floats, fractions and times, which ClickHouse compares with a literal in its own way.
_LITERALS = dict.fromkeys([*INTEGERS, "decimal"], _WHOLE) | {"text": _TEXT, "uuid": _TEXT, "bool": "true|false|0|1"}
_NAME = r'(?:[a-z_]\w*|"[^"\\]+")'


def filters_of(layout: Layout, rollup: str) -> list[Filter] | None:
    """None unless it is plain comparisons with literals, joined by AND."""
    if not (where := layout.rollups[rollup].where):
        return []
    try:
        return [_filter(layout, part) for part in conjuncts(without_comments(where))]
    except (ValueError, TrueupError):
        return None


def conditions_of(layout: Layout, rollup: str) -> list[Condition] | None:
    filters = filters_of(layout, rollup)
    return None if filters is None else [condition_of(layout.column(each.column), each) for each in filters]


def _filter(layout: Layout, sql: str) -> Filter:
    sql = re.sub(r'^((?:not\s+)?)`([^`"\\]+)`', r'\1"\2"', sql, flags=re.I)
    [found] = read_conditions(sql)
    column = column_named(layout, found.column)
    forms = [rf"{_NAME}\s+is\s+(?:not\s+)?null"]
    if literal := _LITERALS.get(column.kind):
        forms.append(rf"{_NAME}\s*(?:==?|!=|<>|<=?|>=?)\s*(?:{literal})")
        negated = "" if column.nullable else r"(?:not\s+)?"  # a NULL is NOT IN any list for the feed
        forms.append(rf"{_NAME}\s+{negated}in\s*\(\s*(?:{literal})(?:\s*,\s*(?:{literal}))*\s*\)")
    if column.kind == "bool":
        forms.append(rf"(?:not\s+)?{_NAME}")
    if not re.fullmatch("|".join(forms), sql, re.I):
        raise ValueError(sql)
    condition_of(column, found)
    return found
