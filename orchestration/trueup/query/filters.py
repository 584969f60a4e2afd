"""A question's filters, checked against its table."""

from datetime import UTC, tzinfo

from trueup.errors import TrueupError
from trueup.progress import log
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


def column_named(layout: Layout, name: str) -> Column:
    if name not in layout.names:
        raise TrueupError(f"{layout.name} has no column {name!r}. {suggestion(name, layout.names)}")
    return layout.column(name)


def checked(layout: Layout, asked: Filter, zone: tzinfo = UTC) -> Condition:
    return condition_of(column_named(layout, asked.column), asked, zone)
