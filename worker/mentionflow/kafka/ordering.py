"""The rule that decides which of two records of one mention ID is the later version.

The worker, the indexer, `replay` and `reprocess` all order records with `Version.supersedes`. The worker writes the
position of the input record (the origin) in a header of each output record and tombstone. The order is therefore
independent of the output topics' timestamps, of redelivery, and of writes that arrive late.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple, Self

from aiokafka import ConsumerRecord

type Header = tuple[str, bytes | None]

ORIGIN_HEADER = "mentionflow.origin"
"""The header that holds the encoded `Position` of the input record."""

RETRACTION_HEADER: Header = ("mentionflow.retraction", b"moved")
"""Marks a tombstone that is not a deletion: the mention's current version is on the other output topic."""

REPAIR_HEADER: Header = ("mentionflow.repair", b"copy")
"""Marks a copy that the indexer wrote, because a superseded record of the same ID followed the original."""

_RESERVED_HEADER_NAMES = (ORIGIN_HEADER, RETRACTION_HEADER[0], REPAIR_HEADER[0])
_POSITION_PATTERN = re.compile(r"([A-Za-z0-9._-]{1,249}):([0-9]{1,10}):([0-9]{1,19}):([0-9]{1,19})")
# Creates a named tuple in half the time of its generated `__new__`. The indexer creates three for each record.
_new_tuple = tuple.__new__


class Position(NamedTuple):
    """The location and timestamp of a Kafka record.

    Attributes:
        topic: The topic's name. In an origin it is an ID that changes when the topic is deleted and created again,
            because offsets then restart at 0.
        partition: The partition number.
        offset: The offset within the partition.
        timestamp: The record's timestamp in milliseconds, or 0 if it has none.
    """

    topic: str
    partition: int
    offset: int
    timestamp: int

    @classmethod
    def from_record(cls, record: ConsumerRecord) -> Self:
        """Return the position of `record` on the topic that it was read from."""
        timestamp = record.timestamp or 0
        return _new_tuple(cls, (record.topic, record.partition, record.offset, timestamp if timestamp > 0 else 0))

    @classmethod
    def decode(cls, text: str) -> Self | None:
        """Parse the output of `encode`, or return None if `text` is malformed."""
        if not (match := _POSITION_PATTERN.fullmatch(text)):
            return None
        topic, partition, offset, timestamp = match.groups()
        return _new_tuple(cls, (topic, int(partition), int(offset), int(timestamp)))

    def encode(self) -> str:
        """Return `topic:partition:offset:timestamp`."""
        topic, partition, offset, timestamp = self
        return f"{topic}:{partition}:{offset}:{timestamp}"

    def is_same_partition(self, other: Position) -> bool:
        """Return whether the two offsets are comparable."""
        return self.partition == other.partition and self.topic == other.topic


class Version(NamedTuple):
    """The ordering key of one record of a mention ID. Compare with `supersedes`, never with `<`.

    Attributes:
        position: The record's position on the topic that it was read from.
        origin: The position of the input record that it was derived from. None for an input record, and for an output
            record without a valid origin header, as release 0.1.0 wrote them.
        is_deletion: Whether the record deletes the mention. False for a retraction, which stands for an edit.
    """

    position: Position
    origin: Position | None = None
    is_deletion: bool = False

    @classmethod
    def from_input(cls, record: ConsumerRecord, is_deletion: bool = False) -> Self:
        """Return the version of an input record. Its headers are untrusted, and are ignored."""
        return cls(Position.from_record(record), None, is_deletion)

    @classmethod
    def from_output(cls, record: ConsumerRecord) -> Self:
        """Return the version of a record of the enriched or the filtered topic."""
        origin = None
        for name, value in record.headers:
            if name == ORIGIN_HEADER and value:
                origin = Position.decode(value.decode("latin-1"))
        is_deletion = record.value is None and not is_retraction(record)
        return _new_tuple(cls, (Position.from_record(record), origin, is_deletion))

    @property
    def timestamp(self) -> int:
        """The input record's timestamp if it is known, else the record's own."""
        return (self.origin or self.position).timestamp

    def supersedes(self, other: Version) -> bool:
        """Return whether this version is strictly later than `other`.

        Origins are compared if both records have one, and positions if neither has. Within a partition the offset
        decides. Across partitions the timestamp decides, and a deletion wins a tie.

        Neither of two copies of one input record (redelivered, replayed or reprocessed) supersedes the other. A
        reader applies every record that its current version does not supersede, so the copy read last stays.
        """
        if self.origin and not other.origin:
            return not other.supersedes(self)
        if other.origin and not self.origin:
            # Records without an origin predate those with one, except during a rolling upgrade. The timestamp guards
            # against an output topic that was created again, whose offsets restarted.
            first, second = other.position, self.position
            return (
                second.is_same_partition(first) and second.offset > first.offset and second.timestamp >= first.timestamp
            )
        first, second = other.origin or other.position, self.origin or self.position
        if second.is_same_partition(first):
            return second.offset > first.offset
        if second.topic != first.topic:
            return (second.timestamp, self.is_deletion) > (first.timestamp, other.is_deletion)
        return (second.timestamp, self.is_deletion, second.partition) > (
            first.timestamp,
            other.is_deletion,
            first.partition,
        )


def build_output_headers(record: ConsumerRecord, topic_id: str) -> list[Header]:
    """Return the headers of an input record followed by its origin, for the records derived from it.

    Args:
        record: The input record. Any origin or retraction header of its own, forged or inherited, is dropped.
        topic_id: The ID of the input topic.
    """
    headers = strip_ordering_headers(record.headers) if record.headers else []
    # The same text as `Position.encode`, without building a `Position` for each record.
    timestamp = record.timestamp or 0
    origin = f"{topic_id}:{record.partition}:{record.offset}:{timestamp if timestamp > 0 else 0}"
    headers.append((ORIGIN_HEADER, origin.encode()))
    return headers


def strip_ordering_headers(headers: Iterable[Header]) -> list[Header]:
    """Return `headers` without the origin, retraction and repair headers."""
    return [header for header in headers if header[0] not in _RESERVED_HEADER_NAMES]


def is_retraction(record: ConsumerRecord) -> bool:
    """Return whether `record` is a tombstone for a mention that is now on the other output topic."""
    return record.value is None and RETRACTION_HEADER in record.headers
