"""The types of source. Nothing else outside a source's own folder may import it."""

import threading
from collections.abc import Callable

from trueup.schema.layout import Layout
from trueup.sources.airbyte.source import AirbyteSource
from trueup.sources.debezium.source import DebeziumSource
from trueup.sources.join.source import JoinSource
from trueup.sources.postgres.extracts.source import FollowingSource
from trueup.sources.protocol import Source
from trueup.sources.reports import Lineage
from trueup.store.ledger import Ledger
from trueup.workspace.folder import Workspace
from trueup.workspace.sections import Section
from trueup.workspace.sources import DECLARATIONS

SOURCES: dict[str, type[Source]] = {
    "postgres": FollowingSource,
    "debezium": DebeziumSource,
    "airbyte": AirbyteSource,
    "join": JoinSource,
}


def register(name: str, declaration: type[Section], source: type[Source]) -> None:
    """Make `type: <name>` known to trueup.yaml."""
    DECLARATIONS[name], SOURCES[name] = declaration, source


def source_of(workspace: Workspace, name: str, ledger: Callable[[], Ledger], stop: threading.Event) -> Source:
    return SOURCES[workspace.source(name).type](workspace, name, ledger, stop)


def lineage_of(layout: Layout) -> Lineage:
    return SOURCES[layout.source_type].lineage(layout)
