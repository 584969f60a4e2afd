"""The Postgres table behind a landed one, read as Airbyte would land it."""

from trueup.errors import TrueupError
from trueup.quoting import pg_name
from trueup.schema.layout import Layout
from trueup.schema.types import Column
from trueup.sources.airbyte.landed import landed_name
from trueup.sources.postgres import catalog, safety
from trueup.sources.postgres.catalog import Attribute, Relation
from trueup.sources.postgres.reader import TableReader
from trueup.sources.postgres.source import PostgresSource

WRITER = "_tu_xmin"
"""The column that holds the transaction that last wrote each row."""


def origin_reader(source: PostgresSource, layout: Layout) -> TableReader:
    relation = catalog.describe(source.connection, [layout.relation]).get(layout.relation)
    if not relation or relation.kind not in ("r", "p"):
        raise TrueupError(f"the Postgres at the source's `url` has no table {layout.relation}. Correct `from`")
    attributes = {landed_name(each.name): each for each in relation.attributes}
    if gone := [name for name in layout.names if name not in attributes]:
        raise TrueupError(
            f"column {gone[0]!r} is gone from Postgres. Refresh the schema in Airbyte, then run `trueup plan`"
        )
    if why := safety.why_unreadable(relation, [attributes[name].name for name in layout.names], source.role):
        raise TrueupError(why)
    fields = ", ".join(f"{_as_landed(attributes[each.name], each)} AS {pg_name(each.name)}" for each in layout.columns)
    query = f"(SELECT {fields}, xmin AS {WRITER} FROM {relation.from_clause})"
    return source.reader(layout, Relation(name=query, attributes=[]))


def _as_landed(attribute: Attribute, landed: Column) -> str:
    """Airbyte cuts times to milliseconds and numbers to nine places. Nothing else is allowed for."""
    name = pg_name(attribute.name)
    if landed.source_type.startswith("timestamp"):
        return f"date_trunc('milliseconds', {name})::timestamptz"
    if landed.source_type.startswith("numeric"):
        return f"trim_scale(trunc({name}::text::numeric, 9))"
    if attribute.base_type.endswith("[]"):
        return f"array_to_json({name})"
    return name
