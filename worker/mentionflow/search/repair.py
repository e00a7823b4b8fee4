"""Makes the latest version of a mention the last record of its ID on both output topics.

Records of one ID that are on different input partitions, because they have no key or their producers partition
differently, reach the output topics in any order, and compaction keeps the last. Only the indexer sees all of them.
When the last record of an ID is superseded, it writes the latest version again with that version's origin header. A
copy therefore never supersedes a concurrent edit, and if it is written after one, it is repaired in turn.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AsyncExitStack
from typing import NamedTuple

from aiokafka import ConsumerRecord, TopicPartition
from confluent_kafka import murmur2

from mentionflow.errors import KafkaClientError
from mentionflow.kafka.admin import SizeLimits
from mentionflow.kafka.clients import translate_kafka_errors
from mentionflow.kafka.ordering import ORIGIN_HEADER, REPAIR_HEADER, RETRACTION_HEADER, Position, Version
from mentionflow.kafka.producer import BatchProducer, ProducerRecord, open_producer
from mentionflow.kafka.reader import TopicReader, open_topic_reader
from mentionflow.search.deletions import ENTRY_FIELDS, decode_version
from mentionflow.search.documents import VERSION_FIELD, IndexOperation
from mentionflow.search.store import DocumentStore
from mentionflow.settings import Settings

log = logging.getLogger(__name__)

# The position of an enriched mention is stored. Reading a little further finds the next ones in the same fetch.
_ENRICHED_SCAN_RECORDS = 200
# A filtered mention is found by the timestamp of its retraction, which a broker may have set a moment later.
_FILTERED_SCAN_RECORDS = 50_000
_TIMESTAMP_MARGIN_MS = 1000


class _StaleRecord(NamedTuple):
    """The last record of an ID on the enriched topic, which the index did not apply."""

    key: bytes
    version: Version
    is_copy: bool


class _Repair(NamedTuple):
    """The latest version of an ID, and the topic that holds its value. A deletion has no topic."""

    key: bytes
    origin: Position
    position: Position
    topic: str | None


class OutputRepairer:
    """Tracks the IDs whose last output record is superseded, and writes their latest version again.

    Args:
        settings: The connection and the topic names.
        store: The indexes, which hold each ID's latest version.
        limits: The size limits of the enriched and the filtered topic.
        count_partitions: Returns a topic's partition count.
    """

    def __init__(
        self, settings: Settings, store: DocumentStore, limits: SizeLimits, count_partitions: Callable[[str], int]
    ) -> None:
        self._settings = settings
        self._store = store
        self._limits = limits
        self._count_partitions = count_partitions
        self._stale_records: dict[int, dict[str, _StaleRecord]] = defaultdict(dict)
        self._resources = AsyncExitStack()
        self._producer: BatchProducer | None = None

    def add_operations(self, operations: Iterable[IndexOperation]) -> None:
        """Track written operations of the enriched topic, given in offset order."""
        for operation in operations:
            record, version = operation.record, operation.version
            # Text is never written over a deletion, which only a producer's clock may have made the earlier record.
            if operation.outcome == "superseded" and version.origin and record.key and not version.is_deletion:
                stale_record = _StaleRecord(record.key, version, REPAIR_HEADER in record.headers)
                self._stale_records[record.partition][operation.document_id] = stale_record
            elif self._stale_records:
                self._stale_records.get(record.partition, {}).pop(operation.document_id, None)

    def retain_partitions(self, partitions: set[int]) -> None:
        """Stop tracking all other partitions, whose later records another indexer reads."""
        for partition in self._stale_records.keys() - partitions:
            del self._stale_records[partition]

    async def repair_partitions(self, partitions: Iterable[int]) -> None:
        """Repair the IDs of `partitions`, which must have been read to their end: a later record may supersede."""
        stale_records: dict[str, _StaleRecord] = {}
        for partition in partitions:
            stale_records |= self._stale_records.pop(partition, {})
        if not (repairs := await self._select_repairs(stale_records)):
            return
        try:
            with translate_kafka_errors(self._settings):
                records = await self._build_records(repairs)
                if self._producer is None:
                    producer_context = open_producer(self._settings, self._limits)
                    self._producer = await self._resources.enter_async_context(producer_context)
                await self._producer.send_and_wait(records)
        except KafkaClientError as error:  # The index is correct, so indexing continues.
            log.error("%d IDs end in an outdated output record: %s. Run `mentionflow reprocess`", len(repairs), error)
            await self.close()

    async def close(self) -> None:
        """Stop the producer, which is started on first use because only a repair needs the Write permission."""
        self._producer = None
        await self._resources.aclose()

    async def _select_repairs(self, stale_records: dict[str, _StaleRecord]) -> list[_Repair]:
        store, settings = self._store, self._settings
        entries = await store.get_documents(store.deletions_index, stale_records, ENTRY_FIELDS)
        documents = await store.get_documents(store.index, stale_records, [VERSION_FIELD])
        repairs = []
        for document_id, hit in (entries | documents).items():
            key, stale_version, is_copy = stale_records[document_id]
            latest = decode_version(hit.get("_source", {}))
            if not (latest and latest.origin and stale_version.origin and latest.supersedes(stale_version)):
                continue
            # Within one input partition it is a redelivery, and the worker is about to write the later records again.
            if is_copy or not latest.origin.is_same_partition(stale_version.origin):
                topic = settings.output_topic if document_id in documents else settings.filtered_topic
                repairs.append(_Repair(key, latest.origin, latest.position, None if latest.is_deletion else topic))
        return repairs

    async def _build_records(self, repairs: list[_Repair]) -> list[ProducerRecord]:
        topics = (self._settings.output_topic, self._settings.filtered_topic)
        enriched, filtered = await asyncio.gather(*(self._read_originals(topic, repairs) for topic in topics))
        originals = enriched | filtered
        records = []
        for key, origin, _, value_topic in repairs:
            headers = [(ORIGIN_HEADER, origin.encode().encode()), REPAIR_HEADER]
            if value_topic is None:
                records += [ProducerRecord(topic, key, None, headers, origin.timestamp) for topic in topics]
            elif original := originals.get(key):
                other_topic = topics[value_topic == topics[0]]
                copied_headers = [header for header in original.headers if header != REPAIR_HEADER] + [REPAIR_HEADER]
                records.append(ProducerRecord(value_topic, key, original.value, copied_headers, origin.timestamp))
                records.append(ProducerRecord(other_topic, key, None, [*headers, RETRACTION_HEADER], origin.timestamp))
            else:
                log.warning("A mention's latest version was not found on %s. Run `mentionflow reprocess`", value_topic)
        return records

    async def _read_originals(self, topic: str, repairs: list[_Repair]) -> dict[bytes, ConsumerRecord]:
        """Return, by key, the record of each latest version that `topic` holds."""
        if not (repairs := [repair for repair in repairs if repair.topic == topic]):
            return {}
        origins = {repair.key: repair.origin for repair in repairs}
        originals: dict[bytes, ConsumerRecord] = {}
        async with open_topic_reader(self._settings, topic, self._count_partitions(topic)) as reader:
            ranges = sorted([(*await self._locate_original(reader, repair), repair.key) for repair in repairs])
            end_offsets, scanned_offsets = await reader.get_end_offsets(), dict.fromkeys(reader.partitions, 0)
            for partition, start, end, key in ranges:
                start, end = max(start, scanned_offsets[partition]), min(end, end_offsets[partition])
                if key in originals or start >= end:
                    continue
                scanned_offsets[partition] = end
                async for record in reader.read_range({partition: start}, {partition: end}):
                    if record.value and record.key in origins:
                        if Version.from_output(record).origin == origins[record.key]:
                            originals[record.key] = record
                        if len(originals) == len(origins):
                            return originals
        return originals

    async def _locate_original(self, reader: TopicReader, repair: _Repair) -> tuple[TopicPartition, int, int]:
        """Return the partition and the offset range in which to look for the latest version."""
        if repair.topic == self._settings.output_topic:
            # The topic may have been created again with fewer partitions. The record is then not found.
            partition, start = (
                reader.partitions[repair.position.partition % len(reader.partitions)],
                repair.position.offset,
            )
            return partition, start, start + _ENRICHED_SCAN_RECORDS
        partition = reader.partitions[murmur2(repair.key, len(reader.partitions))]
        start_offsets = await reader.get_offsets_for_timestamp(repair.position.timestamp - _TIMESTAMP_MARGIN_MS)
        start = start_offsets.get(partition, 0)
        return partition, start, start + _FILTERED_SCAN_RECORDS
