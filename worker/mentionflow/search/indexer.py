"""The indexer, with its metrics and health checks.

It consumes the output topics in batches, and commits a batch once OpenSearch has stored it.
"""

import asyncio
import collections
import logging
import math
import signal
import time
from collections.abc import Collection, Mapping
from contextlib import AsyncExitStack, suppress
from itertools import chain

from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, ConsumerRecord, TopicPartition
from aiokafka.coordinator.assignors.range import RangePartitionAssignor
from aiokafka.errors import CommitFailedError, IllegalStateError
from kafka import KafkaAdminClient
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from mentionflow.errors import InvalidMention, KafkaClientError
from mentionflow.kafka.admin import get_output_topics, list_partitions, prepare_topics
from mentionflow.kafka.clients import connect, create_group_consumer, translate_kafka_errors
from mentionflow.kafka.dead_letters import build_dead_letter
from mentionflow.kafka.producer import BatchProducer, ProducerRecord, open_producer
from mentionflow.mention import dump_json, make_deletion
from mentionflow.observability.lag import LagMonitor
from mentionflow.runtime import configure_gc
from mentionflow.search.client import open_client
from mentionflow.search.deletions import DeletionCascade
from mentionflow.search.documents import IndexOperation, parse_enriched_record, parse_legacy_filtered_record
from mentionflow.search.repair import OutputRepairer
from mentionflow.search.schema import validate_index_name
from mentionflow.search.store import DocumentStore
from mentionflow.search.writer import IndexWriter
from mentionflow.server.app import serve_endpoints
from mentionflow.settings import Settings

_OUTCOMES = ("indexed", "deleted", "superseded", "filtered", "dead-letter")


class IndexerMonitor:
    """Collects the metrics, and answers the liveness and readiness probes from another thread.

    Attributes:
        registry: The registry to serve.
        lag: The monitor of the group's lag on the enriched topic.
        not_ready_reason: `starting`, `stopping`, or None while the indexer is a member of its group.
    """

    def __init__(self, settings: Settings) -> None:
        self.registry = registry = CollectorRegistry()
        self.lag = LagMonitor(settings, settings.output_topic, settings.index_group)
        self.not_ready_reason: str | None = "starting"
        self._is_waiting = False
        self._last_waited_at = -math.inf
        self._stall_seconds = settings.stall_seconds
        registry.register(self.lag)
        ProcessCollector(registry=registry)
        self._records = Counter("mentionflow_index_records", "Records processed.", ["outcome"], registry=registry)
        self._dead_letters = Counter("mentionflow_dead_letters", "Unusable records.", ["cause"], registry=registry)
        self._retries = Counter("mentionflow_index_retries", "Requests retried.", registry=registry)
        self._cascaded_deletions = Counter(
            "mentionflow_index_cascaded_deletions", "Deletions published to the input topic.", registry=registry
        )
        waiting = Gauge("mentionflow_index_waiting", "Whether a request has failed or is slow.", registry=registry)
        waiting.set_function(lambda: self._is_waiting)
        self._batch_seconds = Histogram("mentionflow_index_batch_seconds", "Time to write a batch.", registry=registry)
        self._batch_sizes = Histogram(
            "mentionflow_index_batch_records", "Records in a batch.", buckets=(1, 10, 100, 300, 1000), registry=registry
        )
        for outcome in _OUTCOMES:
            self._records.labels(outcome)
        for cause in ("index-refused", "not-enriched"):
            self._dead_letters.labels(cause)

    def set_waiting(self, is_waiting: bool) -> None:
        """Record whether the indexer is waiting for a failed or slow request to OpenSearch."""
        if self._is_waiting:
            self._last_waited_at = time.monotonic()
        self._is_waiting = is_waiting

    def record_retry(self) -> None:
        """Count one retried request."""
        self._retries.inc()

    def record_cascaded_deletions(self, count: int) -> None:
        """Count deletions that the indexer published."""
        self._cascaded_deletions.inc(count)

    def record_batch(self, outcome_counts: Mapping[str, int], dead_letter_causes: list[str], seconds: float) -> None:
        """Count a completed batch. `outcome_counts` excludes the dead letters."""
        for outcome, count in {**outcome_counts, "dead-letter": len(dead_letter_causes)}.items():
            self._records.labels(outcome).inc(count)
        for cause in dead_letter_causes:
            self._dead_letters.labels(cause).inc()
        self._batch_seconds.observe(seconds)
        self._batch_sizes.observe(sum(outcome_counts.values()) + len(dead_letter_causes))

    def check_health(self) -> str | None:
        """Return why the process needs a restart, or None. Waiting for OpenSearch is not a stall."""
        if self._is_waiting or time.monotonic() - self._last_waited_at < self._stall_seconds:
            return None
        return self.lag.check_progress()

    def check_readiness(self) -> str | None:
        """Return why the indexer cannot index now, or None."""
        return "waiting for OpenSearch" if self._is_waiting else self.not_ready_reason or self.lag.check_broker()


log = logging.getLogger(__name__)

DEFAULT_HTTP_PORT = 9465
MAX_BATCH_RECORDS = 1000
DRAIN_TIMEOUT_SECONDS = 5
# Every bulk request costs the cluster an fsync, however small it is.
_LINGER_SECONDS = 0.2

type RecordsByPartition = dict[TopicPartition, list[ConsumerRecord]]


def run_indexer(settings: Settings) -> None:
    """Run the indexer and its HTTP endpoints until SIGTERM or SIGINT."""
    validate_index_name(settings.index)
    port = settings.http_port if "http_port" in settings.model_fields_set else DEFAULT_HTTP_PORT
    monitor = IndexerMonitor(settings)
    checks = {"/healthz": monitor.check_health, "/readyz": monitor.check_readiness}
    indexer = Indexer(settings, monitor)
    configure_gc()
    with (
        serve_endpoints(settings.http_host, port, monitor.registry, checks),
        translate_kafka_errors(indexer.consumer_settings),
    ):
        asyncio.run(indexer.run())
    log.info("Stopped")


def check_input_topic(settings: Settings) -> int:
    """Return the `max.message.bytes` of the input topic, to which deletions are written.

    Raises:
        KafkaClientError: The topic is inaccessible or missing. It is not created, since no worker would read it.
    """
    with connect(KafkaAdminClient, settings) as admin:
        try:
            list_partitions(admin, [settings.input_topic])
        except KafkaClientError as error:
            raise KafkaClientError(
                f"cannot publish deletions to the workers' input topic (--namespace, --input-topic): {error}"
            ) from None
    return prepare_topics(settings, [settings.input_topic])[settings.input_topic]


class Indexer(ConsumerRebalanceListener):  # type: ignore[misc]
    """One member of the indexers' consumer group.

    Attributes:
        consumer_settings: The settings for the Kafka helpers shared with the worker, in which the input topic is the
            enriched topic and the consumer group is the indexers'.
    """

    _consumer: AIOKafkaConsumer
    _dead_letter_producer: BatchProducer
    _max_dead_letter_bytes: int
    _max_deletion_bytes: int
    _writer: IndexWriter
    _cascade: DeletionCascade
    _repairer: OutputRepairer

    def __init__(self, settings: Settings, monitor: IndexerMonitor) -> None:
        self.consumer_settings = settings.model_copy(
            update={"input_topic": settings.output_topic, "consumer_group": settings.index_group}
        )
        self._settings = settings
        self._monitor = monitor
        self._resources = AsyncExitStack()
        self._deletion_producer: BatchProducer | None = None
        self._batch_task: asyncio.Task[None] | None = None

    async def run(self) -> None:
        """Consume until SIGTERM or SIGINT."""
        task = asyncio.create_task(self._connect_and_consume())
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(signal_number, task.cancel)
        with suppress(asyncio.CancelledError):
            await task

    async def on_partitions_revoked(self, revoked: set[TopicPartition]) -> None:
        """Finish or cancel the current batch before the partitions move."""
        await self._drain_batch()

    async def on_partitions_assigned(self, assigned: set[TopicPartition]) -> None:
        """Report the new partitions' lag, and become ready."""
        partitions = {partition for topic, partition in assigned if topic == self._settings.output_topic}
        self._monitor.lag.partitions = partitions
        self._repairer.retain_partitions(partitions)
        self._monitor.not_ready_reason = None
        log.info("Joined the group, with the partitions %s", sorted(partitions))

    async def _connect_and_consume(self) -> None:
        settings = self.consumer_settings
        topics = [settings.output_topic, settings.filtered_topic]
        async with self._resources:
            client = await self._resources.enter_async_context(open_client(settings))
            store = DocumentStore(client, settings.index, self._monitor.set_waiting, self._monitor.record_retry)
            await store.prepare()
            self._cascade = DeletionCascade(store, self._publish_deletions)
            self._writer = IndexWriter(store, self._cascade, *topics)
            limits = await asyncio.to_thread(prepare_topics, settings, get_output_topics(settings))
            self._max_dead_letter_bytes = limits.pop(settings.dead_letter_topic)
            self._dead_letter_producer = await self._resources.enter_async_context(
                open_producer(settings, {settings.dead_letter_topic: self._max_dead_letter_bytes})
            )
            self._repairer = OutputRepairer(settings, store, limits, self._count_partitions)
            self._resources.push_async_callback(self._repairer.close)
            self._consumer = _create_consumer(settings, self._monitor)
            self._consumer.subscribe(topics, listener=self)
            log.info("Indexing %s into %s", settings.output_topic, settings.index)
            try:
                with self._monitor.lag.run_in_background():
                    await self._consumer.start()
                    await self._run_poll_loop()
            finally:
                self._monitor.not_ready_reason = "stopping"
                await self._drain_batch()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._consumer.stop(), 1.5)

    async def _run_poll_loop(self) -> None:
        while True:
            batch = await self._consumer.getmany(timeout_ms=2000, max_records=MAX_BATCH_RECORDS)
            if not batch:
                await self._commit_offsets(None)  # The positions also skip transaction markers, which count as lag.
                continue
            self._batch_task = task = asyncio.create_task(self._process_batch(batch))
            await asyncio.wait([task])  # Unlike awaiting the task, this leaves it running when a signal arrives.
            if not task.cancelled():
                task.result()
            if sum(map(len, batch.values())) < MAX_BATCH_RECORDS and not self._has_backlog(batch):
                await asyncio.sleep(_LINGER_SECONDS)

    async def _process_batch(self, batch: RecordsByPartition) -> None:
        started_at = time.monotonic()
        caught_up_partitions = self._list_caught_up_partitions(batch)  # Before a prefetch moves the high watermarks.
        operations: list[IndexOperation] = []
        filtered_records: list[ConsumerRecord] = []
        failures: list[tuple[ConsumerRecord, InvalidMention]] = []
        for record in chain.from_iterable(batch.values()):
            if record.topic == self._settings.filtered_topic:
                filtered_records.append(record)
                continue
            try:
                operations.append(parse_enriched_record(record))
            except InvalidMention as error:
                failures.append((record, error))
        # 1. OpenSearch stores each operation, or rejects it permanently.
        await self._writer.write([*operations, *filter(None, map(parse_legacy_filtered_record, filtered_records))])
        await self._cascade.write_link_entries(filtered_records)
        # 2. Kafka stores a dead letter for each of the other records.
        failures += [(operation.record, operation.error) for operation in operations if operation.error]
        await self._publish_dead_letters(failures)
        outcome_counts = collections.Counter(operation.outcome for operation in operations if not operation.error)
        self._monitor.record_batch(
            outcome_counts, [error.cause for _, error in failures], time.monotonic() - started_at
        )
        # 3. Kafka stores the latest version of each ID whose last record is superseded.
        self._repairer.add_operations(operations)
        await self._repairer.repair_partitions(caught_up_partitions)
        # 4. Commit.
        await self._commit_offsets({partition: records[-1].offset + 1 for partition, records in batch.items()})

    async def _commit_offsets(self, offsets: dict[TopicPartition, int] | None) -> None:
        with suppress(CommitFailedError, IllegalStateError):  # After a rebalance, the new owner reads the batch again.
            await self._consumer.commit(offsets)

    async def _publish_dead_letters(self, failures: list[tuple[ConsumerRecord, InvalidMention]]) -> None:
        dead_letters = []
        for record, error in failures:
            position = (record.topic, record.partition, record.offset)
            log.warning("Dead letter from %s[%d] at offset %d: %s", *position, error.cause)
            dead_letters.append(
                build_dead_letter(record, "index", error, self.consumer_settings, self._max_dead_letter_bytes)
            )
        await self._dead_letter_producer.send_and_wait(dead_letters)

    async def _publish_deletions(self, mention_ids: Collection[str]) -> None:
        """Write deletions to the input topic. It is opened on first use, since only a cascade needs access to it."""
        topic = self._settings.input_topic
        if self._deletion_producer is None:
            self._max_deletion_bytes = await asyncio.to_thread(check_input_topic, self._settings)
            self._deletion_producer = await self._resources.enter_async_context(
                open_producer(self._settings, {topic: self._max_deletion_bytes})
            )
        records = []
        for mention_id in mention_ids:
            record = ProducerRecord(topic, mention_id.encode(), dump_json(make_deletion(mention_id)), [], None)
            if record.get_size() <= self._max_deletion_bytes:
                records.append(record)
            else:
                log.error("The deletion of the ID %.100r exceeds max.message.bytes of %s", mention_id, topic)
        await self._deletion_producer.send_and_wait(records)
        self._monitor.record_cascaded_deletions(len(records))

    def _count_partitions(self, topic: str) -> int:
        return len(self._consumer.partitions_for_topic(topic))

    def _list_caught_up_partitions(self, batch: RecordsByPartition) -> list[int]:
        """Return the partitions of the enriched topic that `batch` reads to their end, as of the last fetch."""
        return [
            partition.partition
            for partition in self._consumer.assignment() & batch.keys()
            if partition.topic == self._settings.output_topic
            and self._consumer.highwater(partition) == batch[partition][-1].offset + 1
        ]

    def _has_backlog(self, batch: RecordsByPartition) -> bool:
        return any(
            (self._consumer.highwater(partition) or 0) > batch[partition][-1].offset + MAX_BATCH_RECORDS // 10
            for partition in self._consumer.assignment() & batch.keys()
        )

    async def _drain_batch(self) -> None:
        """Wait for the current batch, and cancel it after `DRAIN_TIMEOUT_SECONDS`. It then stays uncommitted."""
        if self._batch_task:
            await asyncio.wait([self._batch_task], timeout=DRAIN_TIMEOUT_SECONDS)
            self._batch_task.cancel()


def _create_consumer(settings: Settings, monitor: IndexerMonitor) -> AIOKafkaConsumer:
    return create_group_consumer(
        settings,
        on_offset_reset=monitor.lag.record_offset_reset,
        # One indexer gets the same partitions of both topics, and so all records of a mention.
        partition_assignment_strategy=(RangePartitionAssignor,),
        rebalance_timeout_ms=30_000,
        max_poll_interval_ms=2**31 - 1,  # The indexer stays in the group while it waits for OpenSearch.
    )
