"""The stream shows what a table was like at each change, so it tells of DDL that was undone between two looks."""

from trueup.schema.layout import Layout
from trueup.sources.postgres.wal import Description
from trueup.store.flows import Flow


def oid_of(flow: Flow) -> int:
    return int(flow.storage["table"])


def is_unknown_partition(described: Description, flow: Flow) -> bool:
    return described.table.oid != oid_of(flow) and str(described.table.oid) not in flow.partitions


def why_unlike(described: Description, layout: Layout, flow: Flow) -> str | None:
    table, is_partitioned = described.table, str(oid_of(flow)) not in flow.storage
    if table.oid == oid_of(flow):
        read = set(layout.source_names)
        numbers = [int(flow.storage.get(f"column {name}", 0)) for name in table.columns if name in read]
        if numbers != sorted(numbers):
            return "its columns had each other's names for a while"
        if is_partitioned:
            return None  # each partition has a replica identity of its own
    elif not is_partitioned:
        return None  # one TRUNCATE describes several tables in a row
    elif str(table.oid) not in flow.partitions:
        return f"partition {table.name} was filled, and then dropped or detached"
    if not table.identity >= set(layout.key):
        return f"the replica identity of {table.name} did not cover the key for a while"
    return None
