"""Fields as columns. A field may have several types, each in a column of its own, and searches see its text."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import orjson
import pyarrow as pa
import pyarrow.compute as pc

TIME = "_tu_time"
"""Unix microseconds. The line's own time field is kept as it came."""
ID = "_tu_id"
"""Orders lines that share a time. It is given once, and compaction keeps it."""
JSON = pa.json_()
Kind = Literal["text", "long", "double", "other"]


def field_of(column: pa.Field) -> str:
    return str((column.metadata or {}).get(b"field", column.name.encode()).decode())


def schema_of(variants: Iterable[tuple[str, pa.DataType]]) -> pa.Schema:
    """A field's first type gets its plain name."""
    variants, columns = list(variants), dict[str, pa.Field]()
    plain = {field for field, _ in variants}
    for field, type_ in variants:
        name = field
        while name in columns or (name != field and name in plain):
            name += "#"
        columns[name] = pa.field(name, type_, metadata=None if name == field else {"field": field})
    return pa.schema(columns.values())


def merged(tables: Sequence[pa.Table]) -> pa.Table:
    def variants(table: pa.Table) -> list[tuple[str, pa.DataType]]:
        return [(field_of(column), column.type) for column in table.schema]

    every = list(dict.fromkeys(each for table in tables for each in variants(table)))
    schema, parts = schema_of(every), []
    for table in tables:
        own = dict(zip(variants(table), table.columns, strict=True))
        parts.append(
            pa.table([own[each] if each in own else pa.nulls(len(table), each[1]) for each in every], schema=schema)
        )
    return pa.concat_tables(parts)


def columns_of(schema: pa.Schema, fields: Iterable[str]) -> list[str]:
    fields = set(fields)
    return [column.name for column in schema if field_of(column) in fields]


def kinds_of(schema: pa.Schema) -> dict[str, Kind]:
    kinds: dict[str, Kind] = {}
    for column in schema:
        type_ = column.type
        kind: Kind = "text" if type_ in (pa.string(), JSON) else "long" if pa.types.is_integer(type_) else "other"
        kind = "double" if pa.types.is_floating(type_) or pa.types.is_decimal(type_) else kind
        kinds[field_of(column)] = either(kinds.get(field_of(column), kind), kind)
    return {field: kind for field, kind in kinds.items() if field not in (TIME, ID)}


def either(one: Kind, other: Kind) -> Kind:
    return one if one == other else "double" if {one, other} == {"long", "double"} else "other"


def text_of(table: pa.Table, field: str) -> pa.Array:
    texts = [_text(table[name].combine_chunks()) for name in columns_of(table.schema, [field])]
    return texts[0] if len(texts) == 1 else pc.coalesce(*texts, pa.nulls(len(table), pa.string()))


def _text(values: pa.Array) -> pa.Array:
    if values.type == JSON:
        return values.storage
    if pa.types.is_nested(values.type):
        return pa.array(
            [v if v is None else orjson.dumps(v, _spelled).decode() for v in values.to_pylist()], pa.string()
        )
    if pa.types.is_binary(values.type) or isinstance(values.type, pa.BaseExtensionType | pa.FixedSizeBinaryType):
        return pa.array([v if v is None else _spelled(v) for v in values.to_pylist()], pa.string())
    return values.cast(pa.string())


def _spelled(value: object) -> str:
    return f"\\x{value.hex()}" if isinstance(value, bytes) else str(value)


def records(table: pa.Table) -> list[dict[str, Any]]:
    """As JSON can hold them, without the fields that a row lacks."""
    found: list[dict[str, Any]] = [{} for _ in range(len(table))]
    for column, chunks in zip(table.schema, table.columns, strict=True):
        if column.name in (TIME, ID):
            continue
        field, values, type_ = field_of(column), chunks.combine_chunks(), column.type
        plain = pa.types.is_integer(type_) or pa.types.is_boolean(type_)
        plain |= pa.types.is_floating(type_) and pc.all(pc.is_finite(values)).as_py() is not False
        nested = type_ == JSON or pa.types.is_nested(type_)
        for record, value in zip(found, (values if plain else _text(values)).to_pylist(), strict=True):
            if value is not None:
                record[field] = orjson.loads(value) if nested else value
    return found
