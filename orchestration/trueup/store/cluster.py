"""What a ClickHouse cluster changes for the client."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trueup.errors import TrueupError
from trueup.quoting import ch_name, ch_text
from trueup.workspace.sections import suggestion

_DISTRIBUTED = {
    "distributed_foreground_insert": 1,  # an insert returns once every shard has it
    "parallel_distributed_insert_select": 0,  # which would leave rows on the shard that read them
    "distributed_product_mode": "global",
    "skip_unavailable_shards": 0,
}
# A majority has each insert, one insert at a time, and a replica that lacks the last one refuses to be read.
_REPLICATED = {"insert_quorum": "auto", "insert_quorum_parallel": 0, "alter_sync": 2}


@dataclass(frozen=True)
class Cluster:
    name: str = ""
    """Empty for one server."""
    replicated: bool = False
    """False on a server with no Keeper, whose cluster is only itself."""

    @staticmethod
    def find(name: str, ask: Callable[[str], list[tuple[Any, ...]]]) -> "Cluster":
        hosts = dict(ask("SELECT cluster, count() FROM system.clusters GROUP BY cluster"))
        if name not in hosts:
            raise TrueupError(
                f"ClickHouse knows no cluster {name!r}. Correct clickhouse.cluster. {suggestion(name, list(hosts))}"
            )
        [(has_keeper,)] = ask("EXISTS TABLE system.zookeeper")
        if hosts[name] > 1 and not has_keeper:
            raise TrueupError(f"Cluster {name!r} has {hosts[name]} hosts and no Keeper. Configure <zookeeper> on each.")
        return Cluster(name, bool(has_keeper))

    @property
    def settings(self) -> dict[str, Any]:
        return (_DISTRIBUTED if self.name else {}) | (_REPLICATED if self.replicated else {})

    @property
    def on(self) -> str:
        return f" ON CLUSTER {ch_name(self.name)}" if self.replicated else ""

    def shared(self, engine: str, *arguments: str) -> str:
        """An engine for a table of which every host has every row, whatever its shard."""
        if self.replicated:
            engine, arguments = (
                f"Replicated{engine}",
                ("'/clickhouse/tables/{uuid}/all'", "'{shard}-{replica}'", *arguments),
            )
        return f"{engine}({', '.join(arguments)})"

    def system(self, table: str) -> str:
        """A system table, of all hosts together."""
        return f"clusterAllReplicas({ch_text(self.name)}, system.{table})" if self.name else f"system.{table}"

    def on_each_host(self, select: str) -> str:
        """A query's rows, of all hosts together. Unlike `system`, this can use a table's virtual columns."""
        return f"clusterAllReplicas({ch_text(self.name)}, view({select}))" if self.name else f"({select})"


CLOUD = Cluster("default")
"""How ClickHouse Cloud names the replicas of a service."""
