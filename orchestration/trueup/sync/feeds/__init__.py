"""How changes reach a source's tables: one module for each type of source."""

from trueup.sync.feeds.debezium import DebeziumFeed
from trueup.sync.feeds.feed import Feed
from trueup.sync.feeds.join import JoinFeed
from trueup.sync.feeds.slot import SlotFeed
from trueup.sync.session import Session

_FEEDS: dict[str, type[Feed]] = {"postgres": SlotFeed, "debezium": DebeziumFeed, "airbyte": Feed, "join": JoinFeed}


def feed_of(session: Session, source: str) -> Feed:
    return _FEEDS[session.workspace.source(source).type](session, source)
