"""A log of messages in partitions, each with rising offsets."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

BATCH_BYTES = 16 << 20
BATCH_MESSAGES = 50_000


@dataclass(frozen=True, slots=True)
class Record:
    """A key or a value that was read as Avro."""

    schema: Any
    content: Any
    problem: str = ""


@dataclass(frozen=True, slots=True)
class Message:
    partition: str
    offset: int
    mark: int
    """A checksum, by which this log is told from another of the same name."""
    value: bytes | None
    key: bytes | None = None
    sent_at: int = 0
    """In Unix microseconds, where the log knows."""
    avro_key: Record | None = None
    avro_value: Record | None = None


@dataclass(frozen=True)
class Extent:
    first: int
    end: int

    def __contains__(self, offset: int) -> bool:
        """Whether reading can go on from there."""
        return self.first <= offset <= self.end


class Log(ABC):
    def __init__(self) -> None:
        self.offsets: dict[str, int] = {}
        """For each partition that is being read, the offset before which everything has been given."""
        self.heard: set[str] = set()
        """The partitions that have answered since the last jump."""
        self.unfinished: set[str] = set()
        """The partitions that may have more to give at once."""

    @abstractmethod
    def extents(self, relation: str) -> dict[str, Extent]:
        """The partitions that may hold a table's messages, as they are now."""

    @abstractmethod
    def read(self, starts: Mapping[str, int], patience: float) -> list[Message]:
        """A batch of bounded size. After a jump it begins a message or two before the start, for their marks."""

    @abstractmethod
    def where(self, message: Message) -> str:
        """Its place, for people."""

    def last_sent(self, relation: str) -> int:
        """The time of the newest message in the topics that are named after this table, or 0."""
        return 0

    def tombstone_seconds(self, partition: str) -> float:
        """For how long the deletion of a key is sure to stay in a partition. Any thread may ask."""
        return math.inf

    def topic_id(self, topic: str) -> str:
        """The id, which changes when a topic is made anew. It is empty if the log has none for this topic."""
        return ""

    def note_extents(self, extents: Mapping[str, Extent]) -> None:
        """Take these from another reader of the same log, so that `read` needs no call of `extents` first."""

    def commit(self, offsets: Mapping[str, int]) -> None:
        """Let the log's own tools see how far it has been applied."""

    def close(self) -> None:
        pass

    def between(self, starts: Mapping[str, int], ends: Mapping[str, int]) -> Iterator[list[Message]]:
        at = {name: start for name, start in starts.items() if start < ends[name]}
        while at:
            yield [each for each in self.read(at, 0.2) if each.offset >= starts[each.partition]]
            at = {name: self.offsets[name] for name in at if self.offsets[name] < ends[name]}


class Sink(ABC):
    """One topic, to write to."""

    @abstractmethod
    def require_topic(self) -> None:
        """Raise unless it exists."""

    @abstractmethod
    def send(self, messages: Iterable[tuple[bytes, bytes]]) -> None:
        """Each is a key and a value. It returns only once the log has acknowledged them all."""

    @abstractmethod
    def close(self) -> None: ...
