"""Debezium's change events for Postgres, as JSON, from Kafka or from a file."""

from trueup.errors import TrueupError
from trueup.sources.debezium.files import FileLog
from trueup.sources.debezium.log import Log
from trueup.workspace.folder import Workspace
from trueup.workspace.sources import Debezium


def open_log(workspace: Workspace, source: str, ledger_id: str = "") -> Log:
    declared = workspace.source(source)
    assert declared.type == "debezium"
    if declared.path:
        return FileLog(workspace.root / workspace.expand(declared.path, "sources", source, "path"))
    return kafka_log(workspace, source, declared, ledger_id)


def kafka_log(workspace: Workspace, source: str, declared: Debezium, ledger_id: str) -> Log:
    try:
        from trueup.sources.debezium.kafka import KafkaLog
    except ModuleNotFoundError:
        raise TrueupError(f"Source {source} reads Kafka, which is an extra. Run: pip install 'trueup[kafka]'") from None
    return KafkaLog(workspace, source, declared, ledger_id)
