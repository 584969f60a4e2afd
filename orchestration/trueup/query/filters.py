"""A question's filters, checked against its table."""

from datetime import UTC, tzinfo

from trueup.errors import TrueupError
from trueup.progress import log
from trueup.query.access import NotCoveredError, fixed_filters, visible_names
from trueup.schema.conditions import Condition, condition_of
from trueup.schema.layout import Layout
from trueup.schema.types import Column
from trueup.workspace.filters import Filter, read_filter
from trueup.workspace.sections import suggestion


def filter_in(text: str) -> tuple[Filter, str | None]:
    """With a warning, if it may not say what was meant."""
    try:
        return read_filter(text)
    except ValueError as error:
        raise sentence(error) from None


def parse_filter(text: str) -> Filter:
    """For a command, which shows the warning."""
    found, warning = filter_in(text)
    if warning:
        log.warning("%s", warning)
    return found


def sentence(error: ValueError) -> TrueupError:
    text = str(error)
    return TrueupError(f"{text[:1].upper()}{text[1:]}{'' if text.endswith('?') else '.'}")


class NoColumnError(TrueupError):
    def __init__(self, layout: Layout, name: str) -> None:
        super().__init__(f"{layout.name} has no column {name!r}. {suggestion(name, visible_names(layout))}")
        self.name = name


def column_named(layout: Layout, name: str) -> Column:
    if name not in visible_names(layout):
        raise NoColumnError(layout, name)
    return layout.column(name)


def checked(layout: Layout, asked: Filter, zone: tzinfo = UTC) -> Condition:
    return condition_of(column_named(layout, asked.column), asked, zone)


def visible_rows(layout: Layout, tenant: object) -> list[Condition]:
    """A token's fixed filter may be on a column that the token hides."""
    own = [Filter(layout.tenant, "=", tenant)] if layout.tenant and tenant is not None else []
    if any(each.column not in layout.names for each in fixed_filters(layout)):
        raise NotCoveredError(f"The token's filter is on a column that {layout.name} does not have.")
    return [condition_of(layout.column(each.column), each, UTC) for each in (*own, *fixed_filters(layout))]
