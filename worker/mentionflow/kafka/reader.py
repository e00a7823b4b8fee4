"""Reads topics without joining a consumer group, so that no records are taken from the workers."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing, suppress
from typing import Any

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition
from kafka import KafkaAdminClient

from mentionflow.errors import KafkaClientError
from mentionflow.kafka.admin import list_partitions
from mentionflow.kafka.clients import READ_TIMEOUT_SECONDS, connect, create_consumer, translate_kafka_errors
from mentionflow.kafka.producer import Offsets
from mentionflow.settings import Settings

_POLL_TIMEOUT_MS = 200
_STOP_TIMEOUT_SECONDS = 0.5


class TopicReader:
    """Reads the committed records of some partitions, in one iteration at a time.

    Attributes:
        partitions: The partitions. Those of one topic are in order.
    """

    def __init__(self, consumer: AIOKafkaConsumer, partitions: list[TopicPartition]) -> None:
        self._consumer = consumer
        self.partitions = partitions

    async def get_end_offsets(self) -> Offsets:
        """Return each partition's end offset."""
        return dict(await self._consumer.end_offsets(self.partitions))

    async def get_offsets_for_timestamp(self, timestamp: int) -> Offsets:
        """Return the offset of the first record at or after `timestamp`, for each partition that has one."""
        results = await self._consumer.offsets_for_times(dict.fromkeys(self.partitions, max(timestamp, 0)))
        return {partition: result.offset for partition, result in results.items() if result}

    async def read_range(self, start_offsets: Offsets, end_offsets: Offsets) -> AsyncIterator[ConsumerRecord]:
        """Yield the records of `read_batches` one at a time."""
        async for records in self.read_batches(start_offsets, end_offsets):
            for record in records:
                yield record

    async def read_batches(self, start_offsets: Offsets, end_offsets: Offsets) -> AsyncIterator[list[ConsumerRecord]]:
        """Yield the retained records from `start_offsets` up to `end_offsets`, in order within each partition.

        Raises:
            KafkaClientError: No offset has advanced for `READ_TIMEOUT_SECONDS`.
        """
        consumer = self._consumer
        earliest_offsets = await consumer.beginning_offsets(self.partitions)
        offsets = {partition: max(start, earliest_offsets[partition]) for partition, start in start_offsets.items()}
        self._seek_partitions(offsets)
        stalled_seconds = 0.0  # Time in the caller, such as a pager, does not count.
        while unread := [partition for partition, offset in offsets.items() if offset < end_offsets[partition]]:
            consumer.pause(*set(self.partitions).difference(unread))
            polled_at = time.monotonic()
            polled = await consumer.getmany(timeout_ms=_POLL_TIMEOUT_MS)
            stalled_seconds += time.monotonic() - polled_at
            yield [record for key, records in polled.items() for record in records if record.offset < end_offsets[key]]
            new_offsets = {partition: await consumer.position(partition) for partition in unread}
            if not new_offsets.items() <= offsets.items():
                offsets, stalled_seconds = new_offsets, 0
            elif stalled_seconds > READ_TIMEOUT_SECONDS:
                raise KafkaClientError(
                    f"Kafka has returned no record of {unread[0].topic} for {READ_TIMEOUT_SECONDS} s"
                )

    async def follow_batches(self, start_offsets: Offsets) -> AsyncIterator[list[ConsumerRecord]]:
        """Yield the records from `start_offsets` indefinitely, and those of added partitions from their start."""
        consumer, topics = self._consumer, {partition.topic for partition in self.partitions}
        self._seek_partitions(start_offsets)
        while True:
            polled = await consumer.getmany(timeout_ms=_POLL_TIMEOUT_MS)
            yield [record for records in polled.values() for record in records]
            known = {
                TopicPartition(name, index) for name in topics for index in consumer.partitions_for_topic(name) or ()
            }
            if added := sorted(known.difference(self.partitions)):
                offsets = {partition: await consumer.position(partition) for partition in self.partitions}
                self.partitions += added
                consumer.assign(self.partitions)  # This discards the positions.
                self._seek_partitions(offsets | dict.fromkeys(added, 0))

    def _seek_partitions(self, offsets: Offsets) -> None:
        """Fetch only the partitions in `offsets`, from there."""
        self._consumer.pause(*self.partitions)
        for partition, offset in offsets.items():
            self._consumer.seek(partition, offset)
            self._consumer.resume(partition)


def open_topic_reader(settings: Settings, topic: str, partition_count: int) -> AbstractAsyncContextManager[TopicReader]:
    """Open a `TopicReader` for `topic`, and close it on exit."""
    return _open_reader(settings, [TopicPartition(topic, index) for index in range(partition_count)])


def tail_topics(
    settings: Settings, topics: Sequence[str], *, from_beginning: bool, follow: bool, **admin_options: Any
) -> Generator[list[ConsumerRecord]]:
    """Yield lists of committed records as they arrive, or an empty list a few times per second.

    Args:
        settings: The connection settings.
        topics: The topics to read.
        from_beginning: Whether to start at the earliest offsets instead of the end.
        follow: Whether to continue past the offsets at which the topics ended when the call began.
        **admin_options: Further arguments for the admin client that lists the partitions.
    """
    with closing(poll_topics(settings, topics, from_beginning, fetch_max_wait_ms=100, **admin_options)) as batches:
        for records, is_caught_up in batches:
            yield records
            if is_caught_up and not follow:
                return


def poll_topics(
    settings: Settings, topics: Sequence[str], from_beginning: bool, fetch_max_wait_ms: int, **admin_options: Any
) -> Generator[tuple[list[ConsumerRecord], bool]]:
    """Yield lists of records indefinitely, each with whether the initial end offsets have been reached.

    This is the blocking interface of `TopicReader`. Its event loop runs only while the caller waits for a list.

    Raises:
        KafkaClientError: A topic is missing, or no offset has advanced for `READ_TIMEOUT_SECONDS` before that point.
    """
    with connect(KafkaAdminClient, settings, **admin_options) as admin:
        partitions = [TopicPartition(*partition) for partition in list_partitions(admin, topics)]

    async def iter_batches() -> AsyncGenerator[tuple[list[ConsumerRecord], bool]]:
        async with _open_reader(settings, partitions, fetch_max_wait_ms=fetch_max_wait_ms) as reader:
            end_offsets = await reader.get_end_offsets()
            if from_beginning:
                async for records in reader.read_batches(dict.fromkeys(partitions, 0), end_offsets):
                    yield records, False
            yield [], True
            async for records in reader.follow_batches(end_offsets):
                yield records, True

    with translate_kafka_errors(settings), asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        batches = iter_batches()
        try:
            while True:
                yield runner.run(anext(batches))
        finally:
            runner.run(batches.aclose())


@asynccontextmanager
async def _open_reader(
    settings: Settings, partitions: list[TopicPartition], **options: Any
) -> AsyncIterator[TopicReader]:
    consumer = create_consumer(settings, **options)
    try:
        await consumer.start()
        consumer.assign(partitions)
        consumer.pause(*partitions)
        yield TopicReader(consumer, partitions)
    finally:
        with suppress(TimeoutError):
            await asyncio.wait_for(consumer.stop(), _STOP_TIMEOUT_SECONDS)
