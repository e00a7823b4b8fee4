"""Enriches a past period of the input topic again, while the workers keep running.

The output topics are compacted, so an outdated version must never be the last record of its ID. Only each mention's
latest input record is enriched. If a later one arrives meanwhile, it is published again after the copy.
A mention whose account, reposted post or other version ID was deleted later is published as a deletion.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Collection

from aiokafka import ConsumerRecord
from kafka import KafkaAdminClient
from kafka.admin import OffsetSpec
from xxhash import xxh3_64_intdigest

from mentionflow.errors import KafkaClientError, MentionflowError, SettingsError
from mentionflow.kafka.admin import (
    find_missing_topics,
    get_output_topics,
    list_partitions,
    prepare_topics,
    read_topic_id,
)
from mentionflow.kafka.changelog import ChangelogConsumer
from mentionflow.kafka.clients import READ_TIMEOUT_SECONDS, connect, create_consumer, translate_kafka_errors
from mentionflow.kafka.group_settings import adopt_worker_settings, find_mismatches, read_worker_snapshots
from mentionflow.kafka.links import extract_links, is_parent_deleted, list_parent_ids
from mentionflow.kafka.ordering import Version
from mentionflow.kafka.producer import AssignmentLease, BatchProducer, Offsets, open_producer
from mentionflow.kafka.reader import TopicReader, open_topic_reader
from mentionflow.mention import Mention, create_mention, make_deletion
from mentionflow.ml.blas import limit_blas_threads
from mentionflow.pipeline import Pipeline
from mentionflow.settings import Settings
from mentionflow.worker.routing import RecordBatch, Router

log = logging.getLogger(__name__)

type DecodedRecord = tuple[ConsumerRecord, Mention]

MAX_BATCH_MENTIONS = 2000
_MAX_BATCH_BYTES = 1_000_000
_PROGRESS_INTERVAL_SECONDS = 10
_FILTER_BITS_PER_RECORD = 32


def resolve_settings(settings: Settings, force: bool = False) -> Settings:
    """Return `settings` with the workers' value for each enrichment setting that the user did not set.

    Args:
        settings: The command's settings.
        force: Whether to accept settings that differ from the workers', or that cannot be compared with them.

    Raises:
        SettingsError: A setting differs from the workers', or their settings are unknown and they have written output.
    """
    snapshots = read_worker_snapshots(settings)
    settings = adopt_worker_settings(settings, snapshots)
    if force:
        return settings
    if mismatches := find_mismatches(settings, snapshots):
        raise SettingsError(
            f"the settings differ from those of the group {settings.consumer_group}: {'; '.join(mismatches)}. "
            "Pass the workers' values, or --force to overwrite their output with these settings."
        )
    if not snapshots and _has_output(settings):
        raise SettingsError(
            f"the group {settings.consumer_group} has recorded no settings for {settings.input_topic}. "
            "Check --consumer-group, start a worker of this release, or pass the workers' settings and --force."
        )
    return settings


def _has_output(settings: Settings) -> bool:
    with connect(KafkaAdminClient, settings) as admin:
        topics = [settings.output_topic, settings.filtered_topic]
        if not (existing_topics := set(topics).difference(find_missing_topics(admin, topics))):
            return False
        partitions = list_partitions(admin, list(existing_topics))
        end_offsets = admin.list_partition_offsets(dict.fromkeys(partitions, OffsetSpec.LATEST))
    return any(end.offset for end in end_offsets.values())


class LatestRecordIndex:
    """Tracks which record of an offset range is each mention's latest, in a few bytes per record.

    Most IDs occur once and cost one bit of a Bloom filter. Only deletions and IDs whose bit is set are stored.
    """

    def __init__(self, record_count: int) -> None:
        self._filter = bytearray(max(record_count, 1 << 16) * _FILTER_BITS_PER_RECORD // 8)
        self._latest: dict[str, Version] = {}

    def add_record(self, record: ConsumerRecord, mention: Mention) -> None:
        """Add a record of the offset range."""
        index, mask = self._locate_bit(mention)
        if self._filter[index] & mask or mention.deleted:
            self._update_latest(record, mention)
        self._filter[index] |= mask

    def add_late_record(self, record: ConsumerRecord, mention: Mention) -> None:
        """Add a record from after the offset range, which matters only if it is a deletion or its ID is known."""
        index, mask = self._locate_bit(mention)
        if self._filter[index] & mask or mention.deleted or mention.id in self._latest:
            self._update_latest(record, mention)

    def is_latest(self, record: ConsumerRecord, mention: Mention) -> bool:
        """Return whether no known record supersedes this one."""
        # An ID's first record was not stored, and in another partition it can still be the latest.
        return mention.id not in self._latest or self._update_latest(record, mention)

    def is_orphan(self, record: ConsumerRecord, mention: Mention) -> bool:
        """Return whether a deletion that is not older than this record cascades to its mention."""
        if mention.deleted or not (links := extract_links(mention.record)):
            return False
        deletion_times = {
            parent_id: version.timestamp
            for parent_id in list_parent_ids(links)
            if (version := self._latest.get(parent_id))
            and version.is_deletion
            and version.supersedes(Version.from_input(record))
        }
        return bool(deletion_times) and is_parent_deleted(links, deletion_times)

    def _update_latest(self, record: ConsumerRecord, mention: Mention) -> bool:
        version = Version.from_input(record, mention.deleted)
        if mention.id in self._latest and self._latest[mention.id].supersedes(version):
            return False
        self._latest[mention.id] = version
        return True

    def _locate_bit(self, mention: Mention) -> tuple[int, int]:
        digest = xxh3_64_intdigest(mention.id.encode())
        return (digest >> 3) % len(self._filter), 1 << (digest & 7)


class Reprocessor:
    """One run of `mentionflow reprocess`.

    Attributes:
        outcome_counts: The number of mentions by outcome: `enriched`, `filtered`, `deleted`, `superseded` or
            `dead-letter`. `skipped` counts the period's records that hold no mention.
        group: The consumer group whose offsets show the progress.
    """

    _producer: BatchProducer
    _tail_reader: TopicReader
    _tail_offsets: Offsets
    _index: LatestRecordIndex

    def __init__(self, settings: Settings, pipeline: Pipeline, since_ms: int) -> None:
        self.outcome_counts: Counter[str] = Counter()
        self.group = f"{settings.consumer_group}.reprocess"
        self._settings = settings
        self._pipeline = pipeline
        self._since_ms = since_ms
        self._is_stopping = False
        with connect(KafkaAdminClient, settings) as admin:
            self._partition_count = len(list_partitions(admin, [settings.input_topic]))
        self._topic_id = read_topic_id(settings, settings.input_topic)
        self._limits = prepare_topics(settings, get_output_topics(settings))
        self._router = Router(settings, self._limits)

    def stop(self) -> None:
        """Make `run` raise once its current batch is complete."""
        self._is_stopping = True

    def run(self) -> None:
        """Reprocess from `since_ms` to the current end of the input topic.

        Raises:
            SettingsError: The period has records, and none of them holds a mention.
            MentionflowError: `stop` was called, or Kafka or a stage failed.
        """
        settings = self._settings
        changelog = ChangelogConsumer(settings, self._pipeline.linking_state)
        with (
            changelog.run_in_background(self.stop, lambda: self._is_stopping),
            translate_kafka_errors(settings),
            limit_blas_threads(),
        ):
            try:
                is_complete = not self._is_stopping and asyncio.run(self._reprocess_period())
            except TimeoutError:
                raise KafkaClientError(f"Kafka has not answered a commit for {READ_TIMEOUT_SECONDS} s") from None
        if not is_complete:
            raise MentionflowError("stopped before the end of the period. It is safe to run again.")
        if 0 < (skipped_count := self.outcome_counts["skipped"]) == self.outcome_counts.total():
            raise SettingsError(
                f"nothing was reprocessed: none of the {skipped_count:,} records of {settings.input_topic} in this "
                f"period holds a mention in the format {settings.format}. Check --format and --fields."
            )

    async def _reprocess_period(self) -> bool:
        settings = self._settings
        async with (
            open_topic_reader(settings, settings.input_topic, self._partition_count) as history_reader,
            open_topic_reader(settings, settings.input_topic, self._partition_count) as self._tail_reader,
            open_producer(settings, self._limits) as self._producer,
            create_consumer(settings, group_id=self.group) as progress_consumer,
        ):
            partitions = history_reader.partitions
            progress_consumer.assign(partitions)
            progress_consumer.pause(*partitions)
            start_offsets = await history_reader.get_offsets_for_timestamp(self._since_ms)
            self._tail_offsets = end_offsets = await history_reader.get_end_offsets()
            record_count = sum(max(0, end_offsets[partition] - start) for partition, start in start_offsets.items())
            log.info("Reading %s records of %s in the group %s", f"{record_count:,}", settings.input_topic, self.group)

            # 1. Find the records that have been edited or deleted.
            self._index = LatestRecordIndex(record_count)
            async for batch, skipped_count in self._read_batches(history_reader, start_offsets, end_offsets):
                self.outcome_counts["skipped"] += skipped_count
                for record, mention in batch:
                    self._index.add_record(record, mention)
            await self._read_new_records()
            # 2. Enrich the others. The committed offsets only show the progress.
            reported_at = time.monotonic()
            async for batch, _ in self._read_batches(history_reader, start_offsets, end_offsets):
                await self._publish_latest([item for item in batch if self._is_in_period(item[0])])
                if batch and time.monotonic() - reported_at > _PROGRESS_INTERVAL_SECONDS:
                    reported_at = time.monotonic()
                    log.info("%s mentions so far", f"{self.outcome_counts.total() - self.outcome_counts['skipped']:,}")
                    offsets = {partitions[record.partition]: record.offset for record, _ in batch}
                    await asyncio.wait_for(progress_consumer.commit(offsets), READ_TIMEOUT_SECONDS)
            if self._is_stopping:
                return False
            await asyncio.wait_for(progress_consumer.commit(end_offsets), READ_TIMEOUT_SECONDS)
            return True

    async def _read_batches(
        self, reader: TopicReader, start_offsets: Offsets, end_offsets: Offsets
    ) -> AsyncIterator[tuple[list[DecodedRecord], int]]:
        """Yield batches until `stop`, each with the number of the period's records that held no mention."""
        batch: list[DecodedRecord] = []
        size = skipped_count = 0
        async for record in reader.read_range(start_offsets, end_offsets):
            if self._is_stopping:
                return
            batch += (decoded := self._decode_mentions(record))
            skipped_count += not decoded and self._is_in_period(record)
            size += record.serialized_value_size
            if len(batch) >= MAX_BATCH_MENTIONS or size > _MAX_BATCH_BYTES:
                yield batch, skipped_count
                batch, size, skipped_count = [], 0, 0
        yield batch, skipped_count

    def _is_in_period(self, record: ConsumerRecord) -> bool:
        return (record.timestamp or 0) >= self._since_ms

    def _decode_mentions(self, record: ConsumerRecord) -> list[DecodedRecord]:
        """Ignore an unusable record: the workers have written its dead letter."""
        return [(record, outcome) for outcome in self._router.decode_record(record) if isinstance(outcome, Mention)]

    async def _publish_latest(self, decoded: list[DecodedRecord]) -> None:
        pending = [item for item in decoded if self._index.is_latest(*item)]
        self.outcome_counts["superseded"] += len(decoded) - len(pending)
        while pending:
            records = [record for record, _ in pending]
            mentions = [
                create_mention(make_deletion(mention.id)) if self._index.is_orphan(record, mention) else mention
                for record, mention in pending
            ]
            batch = RecordBatch(AssignmentLease(0), records, {}, topic_id=self._topic_id, decoded=[*mentions])
            results = self._pipeline.process([mention for mention in mentions if not mention.deleted])
            await self._producer.send_and_wait(self._router.route_batch(batch, results))
            for (outcome, _), count in batch.outcome_counts.items():
                self.outcome_counts[outcome] += count
            # A worker may have published a later version before this batch was written. Any after this are in order.
            new_records = await self._read_new_records({mention.id for mention in mentions})
            pending = [item for item in new_records if self._index.is_latest(*item)]

    async def _read_new_records(self, mention_ids: Collection[str] = ()) -> list[DecodedRecord]:
        """Add the input records that arrived since the last call to the index, and return those of `mention_ids`."""
        start_offsets, self._tail_offsets = self._tail_offsets, await self._tail_reader.get_end_offsets()
        matches = []
        if start_offsets != self._tail_offsets:
            async for new_record in self._tail_reader.read_range(start_offsets, self._tail_offsets):
                for record, mention in self._decode_mentions(new_record):
                    self._index.add_late_record(record, mention)
                    if mention.id in mention_ids:
                        matches.append((record, mention))
        return matches
