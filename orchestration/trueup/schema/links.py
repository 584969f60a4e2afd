"""Whether a link's columns can be joined to the other table's key."""

from trueup.schema.layout import Layout
from trueup.schema.types import INTEGERS, Column
from trueup.workspace.rollups import Link


def why_not_linked(layout: Layout, link: Link, other: Layout) -> str | None:
    if not other.key:
        return f"{other.name} has no key to link to. Give it `key: [...]`"
    if len(link.by) != len(other.key):
        return f"the key of {other.name} is ({', '.join(other.key)}), so `by` needs one column for each, in that order"
    for column, key in zip(map(layout.column, link.by), other.key_columns, strict=True):
        if column.mask != key.mask:
            return f"{column.name!r} and {other.name}.{key.name} are not masked alike, so they would never be equal"
        if _family(column) != _family(key):
            return (
                f"{column.name!r} is stored as {column.element_type} and {other.name}.{key.name} as "
                f"{key.element_type}. Link by a computed column that has the key's type"
            )
    return None


def _family(column: Column) -> str:
    """Whole numbers of any width can be compared."""
    is_whole = column.kind in INTEGERS or (column.kind == "decimal" and not column.scale)
    return "whole number" if is_whole else column.element_type
