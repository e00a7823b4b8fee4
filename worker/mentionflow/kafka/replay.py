"""Sends dead letters back to the topic that they came from, unless it holds a later record of their ID.

That rule keeps an old dead letter from undoing an edit or a deletion. It also makes replay idempotent without a saved
position, because the copy from an earlier replay is a later record. A later deletion of the mention's account, of the
post that it reposts or of one of its version IDs supersedes it too.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from aiokafka import ConsumerRecord
from kafka import KafkaAdminClient
from xxhash import xxh3_128_digest

from mentionflow.io.decoder import MentionDecoder
from mentionflow.kafka.admin import list_partitions
from mentionflow.kafka.clients import connect, translate_kafka_errors
from mentionflow.kafka.dead_letters import DeadLetter, parse_dead_letter
from mentionflow.kafka.links import Links, extract_links, is_parent_deleted, list_parent_ids
from mentionflow.kafka.ordering import Version
from mentionflow.kafka.producer import BatchProducer, Offsets, ProducerRecord, open_producer
from mentionflow.kafka.reader import TopicReader, open_topic_reader
from mentionflow.mention import Mention, dump_json
from mentionflow.settings import Settings

_MAX_PENDING_SENDS = 2000
_MAX_BATCH_BYTES = 16_384  # A larger record is sent as a batch of its own.

type _Identity = str | bytes
"""A mention's ID, or the digest of a record that has none."""


class _Candidate(NamedTuple):
    """One mention's version in a record, and the record that would replay it."""

    identity: _Identity
    version: Version
    record: ConsumerRecord
    links: Links | None = None


class _Copy(NamedTuple):
    """Where a replayed record was written, and the version that it is a copy of."""

    version: Version
    partition: int
    offset: int


@dataclass
class Replay:
    """One run of `mentionflow replay`.

    Attributes:
        settings: The connection, the topics and the input format.
        causes: If not empty, only dead letters with one of these causes are replayed.
        force: Whether to also send dead letters that cannot be checked for later edits.
        dry_run: Whether to count without sending.
        outcome_counts: The number of dead letters by outcome and cause. The outcomes are `sent`, `superseded`,
            `unreadable`, `expired` and `lost`.
    """

    settings: Settings
    causes: Collection[str] = ()
    force: bool = False
    dry_run: bool = False
    outcome_counts: Counter[tuple[str, str]] = field(default_factory=Counter)

    def run(self) -> None:
        """Replay the dead letters that the topic holds now.

        Raises:
            KafkaClientError: A topic is missing, or Kafka rejects or does not answer a request.
        """
        settings = self.settings
        with connect(KafkaAdminClient, settings) as admin:
            topics = [settings.dead_letter_topic, settings.input_topic, settings.output_topic]
            partition_counts = Counter(partition.topic for partition in list_partitions(admin, topics))
        with translate_kafka_errors(settings):
            asyncio.run(self._replay_topics(partition_counts))

    async def _replay_topics(self, partition_counts: dict[str, int]) -> None:
        settings = self.settings
        parsers: dict[str, Callable[[ConsumerRecord], list[_Candidate]]] = {
            settings.input_topic: partial(_parse_input_record, MentionDecoder(settings)),
            settings.output_topic: _parse_output_record,
        }
        letter_topic = settings.dead_letter_topic
        async with (
            open_topic_reader(settings, letter_topic, partition_counts[letter_topic]) as letter_reader,
            # Compressed, because the original may have fitted its topic only when compressed.
            open_producer(settings, dict.fromkeys(parsers, _MAX_BATCH_BYTES), "gzip") as producer,
        ):
            letter_end_offsets = await letter_reader.get_end_offsets()
            for topic, parse in parsers.items():
                async with open_topic_reader(settings, topic, partition_counts[topic]) as reader:
                    await _TopicReplay(self, letter_reader, letter_end_offsets, reader, parse, producer).run()


@dataclass
class _TopicReplay:
    """The replay of the dead letters that came from one topic."""

    replay: Replay
    letter_reader: TopicReader
    letter_end_offsets: Offsets
    reader: TopicReader
    parse: Callable[[ConsumerRecord], list[_Candidate]]
    producer: BatchProducer
    written_offsets: set[tuple[int, int]] = field(default_factory=set)
    deletion_times: dict[str, int] = field(default_factory=dict)

    async def run(self) -> None:
        # 1. Find each ID's latest dead letter. Only versions are kept, as there may be millions of dead letters.
        pending: dict[_Identity, Version] = {}
        unseen_originals: dict[tuple[int, int], bytes] = {}
        parents: dict[str, Version | None] = {}
        async for letter in self._iter_letters():
            unseen_originals[letter.original.partition, letter.original.offset] = _compute_digest(letter.original)
            for identity, version, _, links in self.parse(letter.original):
                parents |= dict.fromkeys(list_parent_ids(links) if links else ())
                if identity not in pending or _is_later(version, pending[identity]):
                    pending[identity] = version
        if not pending:
            return
        # 2. Drop the IDs that have a later record, and find the deleted parents.
        end_offsets = await self.reader.get_end_offsets()
        async for record in self.reader.read_range(await self._get_start_offsets(pending.values()), end_offsets):
            location = (record.partition, record.offset)
            if location in unseen_originals and unseen_originals[location] == _compute_digest(record):
                del unseen_originals[location]
            for identity, version, *_ in self.parse(record):
                if identity in pending and _is_later(version, pending[identity]):
                    del pending[identity]
                if identity in parents and not ((latest := parents[identity]) and latest.supersedes(version)):
                    parents[identity] = version
        self.deletion_times = {
            key: latest.timestamp for key, latest in parents.items() if latest and latest.is_deletion
        }
        # 3. Send the rest.
        copies: dict[_Identity, _Copy] = {}
        selected: list[_Candidate] = []
        async for letter in self._iter_letters():
            is_expired = (letter.original.partition, letter.original.offset) in unseen_originals
            selected += self._select_candidates(letter, pending, is_expired)
            if len(selected) >= _MAX_PENDING_SENDS:
                copies |= await self._send(selected)
                selected = []
        copies |= await self._send(selected)
        # 4. An edit or a deletion that arrived during steps 2 and 3 may precede the copy. Send it again.
        while copies:
            start_offsets, end_offsets = end_offsets, await self.reader.get_end_offsets()
            copies = await self._send(await self._find_concurrent_changes(copies, start_offsets, end_offsets))

    async def _iter_letters(self) -> AsyncIterator[DeadLetter]:
        """Yield each selected dead letter of this topic once: at-least-once delivery can duplicate one."""
        topic, partition_count, seen = self.reader.partitions[0].topic, len(self.reader.partitions), set()
        async for record in self.letter_reader.read_range(
            dict.fromkeys(self.letter_end_offsets, 0), self.letter_end_offsets
        ):
            letter = parse_dead_letter(record)
            if not letter or letter.original.topic != topic or letter.original.partition >= partition_count:
                continue
            key = (letter.original.partition, letter.original.offset, letter.cause, _compute_digest(letter.original))
            if key not in seen and (letter.cause in self.replay.causes or not self.replay.causes):
                seen.add(key)
                yield letter if letter.is_complete else await self._fetch_original(letter)

    async def _fetch_original(self, letter: DeadLetter) -> DeadLetter:
        """Complete a dead letter whose value was omitted, if its topic still holds the original."""
        partition, offset = self.reader.partitions[letter.original.partition], letter.original.offset
        end_offset = min(offset + 1, (await self.reader.get_end_offsets())[partition])
        records = [record async for record in self.reader.read_range({partition: offset}, {partition: end_offset})]
        return DeadLetter(records[0], letter.cause, is_complete=True) if records else letter

    async def _get_start_offsets(self, versions: Collection[Version]) -> Offsets:
        """Return offsets before every record that is later than one of `versions`, by offset or by timestamp."""
        start_offsets = await self.reader.get_offsets_for_timestamp(
            min(version.position.timestamp for version in versions)
        )
        for position, *_ in versions:
            partition = self.reader.partitions[position.partition]
            start_offsets[partition] = min(start_offsets.get(partition, position.offset), position.offset)
        return start_offsets

    def _select_candidates(
        self, letter: DeadLetter, pending: dict[_Identity, Version], is_expired: bool
    ) -> list[_Candidate]:
        """Count the outcome of `letter`, and return what is to be sent of it."""
        candidates = [
            candidate
            for candidate in self.parse(letter.original)
            if pending.get(candidate.identity) == candidate.version
            and not (candidate.links and is_parent_deleted(candidate.links, self.deletion_times))
        ]
        if not letter.is_complete:
            outcome = "lost"
        elif not candidates:
            outcome = "superseded"
        elif isinstance(candidates[0].identity, bytes) and not self.replay.force:
            outcome = "unreadable"
        else:
            # If retention has removed the original, it may have removed a later deletion too.
            outcome = "expired" if is_expired and not self.replay.force else "sent"
        self.replay.outcome_counts[outcome, letter.cause] += 1
        if outcome != "sent":
            return []
        for candidate in candidates:
            del pending[candidate.identity]
        return candidates

    async def _find_concurrent_changes(
        self, copies: dict[_Identity, _Copy], start_offsets: Offsets, end_offsets: Offsets
    ) -> list[_Candidate]:
        """Return, readdressed to its copy's partition, each latest change that is not already behind the copy."""
        latest: dict[_Identity, _Candidate] = {}
        async for record in self.reader.read_range(start_offsets, end_offsets):
            if (record.partition, record.offset) not in self.written_offsets:
                for candidate in self.parse(record):
                    current = latest.get(candidate.identity) or copies.get(candidate.identity)
                    if current and _is_later(candidate.version, current.version):
                        latest[candidate.identity] = candidate
        return [
            candidate._replace(record=replace(candidate.record, partition=copies[identity].partition))
            for identity, candidate in latest.items()
            if candidate.record.partition != copies[identity].partition
            or candidate.record.offset < copies[identity].offset
        ]

    async def _send(self, candidates: list[_Candidate]) -> dict[_Identity, _Copy]:
        """Send each record to its own partition, where it follows every earlier record of its ID."""
        if self.replay.dry_run:
            return {}
        groups: dict[int, list[_Candidate]] = {}
        for candidate in candidates:
            groups.setdefault(candidate.record.partition, []).append(candidate)
        copies = {}
        for partition, group in groups.items():
            records = [
                ProducerRecord(record.topic, record.key, record.value, list(record.headers), record.timestamp)
                for _, _, record, _ in group
            ]
            for candidate, offset in zip(group, await self.producer.send_to_partition(records, partition), strict=True):
                self.written_offsets.add((partition, offset))
                copies[candidate.identity] = _Copy(candidate.version, partition, offset)
        return copies


def _parse_input_record(decoder: MentionDecoder, record: ConsumerRecord) -> list[_Candidate]:
    """Split a page of posts into a record for each, since only some of them may have been edited since."""
    outcomes = decoder.decode_message(record.key, record.value)
    mentions = {outcome.id: outcome for outcome in outcomes if isinstance(outcome, Mention)}
    if not mentions:
        return [_Candidate(_compute_digest(record), Version.from_input(record), record)]
    return [
        _Candidate(
            mention.id,
            Version.from_input(record, mention.deleted),
            record if len(outcomes) == 1 else replace(record, key=mention.id.encode(), value=dump_json(mention.record)),
            None if mention.deleted else extract_links(mention.record),
        )
        for mention in mentions.values()
    ]


def _parse_output_record(record: ConsumerRecord) -> list[_Candidate]:
    return [_Candidate((record.key or b"").decode(errors="replace"), Version.from_output(record), record)]


def _is_later(version: Version, other: Version) -> bool:
    """Apply the ordering rule. Of two copies of one input record, the one at the higher offset is the later."""
    if version.origin and version.origin == other.origin:
        return Version(version.position).supersedes(Version(other.position))
    return version.supersedes(other)


def _compute_digest(record: ConsumerRecord) -> bytes:
    return xxh3_128_digest(record.key or b"") + xxh3_128_digest(record.value or b"")
