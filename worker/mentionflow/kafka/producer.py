"""Writes records in whole batches, because a future for each record would cost more than enriching it.

A worker's producer writes only while the worker's lease on its partitions is valid.
"""

import asyncio
import logging
import math
import random
import threading
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from aiokafka import AIOKafkaProducer, TopicPartition, errors
from confluent_kafka import murmur2

from mentionflow.errors import KafkaClientError
from mentionflow.kafka.admin import SizeLimits, TimestampLimits, read_timestamp_limits
from mentionflow.kafka.clients import (
    KAFKA_TIMEOUT_SECONDS,
    METADATA_MAX_AGE_SECONDS,
    get_connection_options,
    translate_kafka_errors,
)
from mentionflow.kafka.ordering import Header
from mentionflow.kafka.patches.aiokafka import guard_writes
from mentionflow.settings import Settings

type Offsets = dict[TopicPartition, int]


@dataclass(eq=False)
class AssignmentLease:
    """A worker's ownership of its partitions, from one rebalance to the next. Times are from `time.monotonic`.

    Attributes:
        generation: The consumer group's generation.
        acknowledged_offsets: The brokers have acknowledged the output of every record below these offsets.
        committed_offsets: The offsets of the last accepted commit.
        renewed_at: When the last accepted commit was sent. Acceptance proves that the partitions were still owned.
        expires_at: Until this time, the partitions cannot have been assigned to another worker.
        is_active: False once the partitions are revoked or lost.
    """

    generation: int
    acknowledged_offsets: Offsets = field(default_factory=dict)
    committed_offsets: Offsets = field(default_factory=dict)
    renewed_at: float = -math.inf
    expires_at: float = -math.inf
    is_active: bool = True


CONFIG_REFRESH_SECONDS = 60
"""How soon a change to a topic's retention or timestamp limits is detected."""

_START_TIMEOUT_SECONDS = 30
# Upper bounds on the bytes that Kafka's format adds to a batch of one record, and to each header.
_RECORD_OVERHEAD = 100
_HEADER_OVERHEAD = 10
_ERROR_HINTS = {
    # aiokafka knows no error code newer than Kafka 2.2, and INVALID_RECORD is the likely one.
    errors.UnknownError: "If the topic is compacted, it rejects a dead letter that has no key",
    errors.InvalidTimestampError: "The output keeps the input's timestamps: see its message.timestamp.* settings",
    errors.TopicAuthorizationFailedError: "This user needs the Write permission on it",
}

# In a command that does not configure logging, Python would print each of aiokafka's retries, dozens per second.
logging.getLogger("aiokafka").addHandler(logging.NullHandler())

type SendFunction = Callable[[Sequence[tuple[str, bytes]]], list[str | None]]
"""Sends pairs of ID and JSON, waits for the brokers, and returns for each pair None or why it was not sent."""


class ProducerRecord(NamedTuple):
    """A record to be written. A `timestamp` of None means the current time."""

    topic: str
    key: bytes | None
    value: bytes | None
    headers: list[Header]
    timestamp: int | None

    def get_size(self) -> int:
        """Return an upper bound on the bytes that count against the topic's `max.message.bytes`."""
        return get_record_size(self.key, self.value, self.headers)


def get_record_size(key: bytes | None, value: bytes | None, headers: Iterable[Header]) -> int:
    """Return an upper bound on the bytes that a record counts against a topic's `max.message.bytes`."""
    size = _RECORD_OVERHEAD + len(key or b"") + len(value or b"")
    for name, header_value in headers:
        size += _HEADER_OVERHEAD + len(name.encode()) + len(header_value or b"")
    return size


class BatchTooLargeError(KafkaClientError):
    """A topic's `max.message.bytes` is lower than the producer assumed.

    Attributes:
        topic: The topic that rejected the batch.
        size: The batch's size in bytes.
    """

    def __init__(self, topic: str, size: int) -> None:
        super().__init__(topic, size)
        self.topic = topic
        self.size = size

    def __str__(self) -> str:
        remedy = "raise its max.message.bytes, or let this user describe its configuration"
        return f"{self.topic} rejected a batch of {self.size:,} bytes: {remedy}"


class _FencedError(errors.KafkaError):  # type: ignore[misc]
    """The records' input partitions have a new owner, whose later edits and deletions they would overwrite."""


class BatchProducer:
    """An idempotent producer that respects its topics' size and timestamp limits, and the worker's lease.

    Args:
        settings: The connection settings.
        limits: The size limit of every topic that it writes to.
        compression_type: The codec of its batches, if any.
    """

    def __init__(self, settings: Settings, limits: SizeLimits, compression_type: str | None = None) -> None:
        self._compression_type = compression_type
        self._settings = settings
        self._limits = limits
        self._timestamp_limits = dict.fromkeys(limits, TimestampLimits())
        self._pending_futures: set[asyncio.Future[int]] = set()
        self._lease: AssignmentLease | None = None
        self._producer: AIOKafkaProducer = None
        self._refresh_task: asyncio.Task[None] | None = None
        self._was_fenced = False

    async def start(self) -> None:
        """Connect, and read the topics' timestamp limits."""
        self._was_fenced = False
        self._producer = AIOKafkaProducer(
            **get_connection_options(self._settings),
            enable_idempotence=True,
            compression_type=self._compression_type,
            max_batch_size=min(self._limits.values()),
            metadata_max_age_ms=METADATA_MAX_AGE_SECONDS * 1000,
        )
        guard_writes(self._producer, self._wait_for_valid_lease, self._is_lease_valid)
        try:
            async with asyncio.timeout(_START_TIMEOUT_SECONDS):
                await self._producer.start()
                self._timestamp_limits |= await read_timestamp_limits(self._producer.client, self._limits)
        except TimeoutError:
            raise KafkaClientError(f"the Kafka producer did not start within {_START_TIMEOUT_SECONDS} s") from None
        self._refresh_task = asyncio.create_task(self._refresh_timestamp_limits())

    async def stop(self) -> None:
        """Disconnect. Any record that is still queued is dropped: its input offset has not been committed."""
        if self._refresh_task:
            self._refresh_task.cancel()
        for future in self._pending_futures:
            future.cancel()
        if self._producer:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._producer.stop(), 1)

    async def send(
        self, records: Iterable[ProducerRecord], lease: AssignmentLease | None = None
    ) -> list[asyncio.Future[int]]:
        """Queue `records`, which are written only while `lease` is valid.

        Returns:
            Futures that complete when all in-sync replicas have the records, or when the lease has ended. The
            result of each is the first offset of one batch.
        """
        if lease is not self._lease:
            await self._flush_pending()
            self._lease = lease
        futures: list[asyncio.Future[int]] = []
        for (topic, partition), partition_records in (await self._group_by_partition(records)).items():
            for batch in self._build_batches(partition_records, self._timestamp_limits[topic]):
                futures.append(await self._send_batch(batch, topic, partition))
        return futures

    async def send_and_wait(self, records: Iterable[ProducerRecord]) -> None:
        """Send `records` without a lease, and wait until the brokers have acknowledged them."""
        await asyncio.gather(*await self.send(records))

    async def send_to_partition(self, records: Sequence[ProducerRecord], partition: int) -> list[int]:
        """Send records of one topic to `partition`, whatever their keys, and return their offsets once acknowledged."""
        topic = records[0].topic
        pending = [
            (batch.record_count(), await self._send_batch(batch, topic, partition))
            for batch in self._build_batches(records, self._timestamp_limits[topic])
        ]
        return [await future + index for record_count, future in pending for index in range(record_count)]

    async def _send_batch(self, batch: Any, topic: str, partition: int) -> asyncio.Future[int]:
        size = batch.size()
        response = await self._enqueue_batch(batch, topic, partition)
        future = asyncio.create_task(_wait_for_response(response, topic, partition, size))
        self._pending_futures.add(future)
        future.add_done_callback(self._discard_future)
        return future

    async def _refresh_timestamp_limits(self) -> None:
        while True:
            await asyncio.sleep(CONFIG_REFRESH_SECONDS)
            self._timestamp_limits |= await read_timestamp_limits(self._producer.client, self._limits)

    def _is_lease_valid(self) -> bool:
        return self._lease is None or (self._lease.is_active and time.monotonic() < self._lease.expires_at)

    async def _wait_for_valid_lease(self) -> None:
        """Hold back a write that was queued for long: behind a topic that rejects it, or in a paused process."""
        while not self._is_lease_valid():
            if self._lease and not self._lease.is_active:
                self._was_fenced = True
                raise _FencedError("the partitions were reassigned, and their records will be read again")
            await asyncio.sleep(0.05)  # The next commit renews or ends the lease.

    async def _flush_pending(self) -> None:
        """Finish the previous lease's writes. A fenced one leaves a gap in the sequence numbers, so restart then."""
        if self._pending_futures:
            await asyncio.wait(self._pending_futures)
        if self._was_fenced:
            await self.stop()
            await self.start()

    async def _group_by_partition(
        self, records: Iterable[ProducerRecord]
    ) -> dict[tuple[str, int], list[ProducerRecord]]:
        """Partition as the Java client does. aiokafka's own murmur2 is pure Python, and far slower."""
        partition_counts: dict[str, int] = {}
        groups = defaultdict(list)
        for record in records:
            topic, key = record.topic, record.key
            if topic not in partition_counts:
                async with _translate_write_errors(topic):
                    partition_counts[topic] = len(await self._producer.partitions_for(topic))
            count = partition_counts[topic]
            groups[topic, random.randrange(count) if key is None else murmur2(key, count)].append(record)
        return groups

    def _build_batches(self, records: Iterable[ProducerRecord], limits: TimestampLimits) -> Iterator[Any]:
        batch = self._producer.create_batch()
        safe_range = limits.get_safe_range()
        earliest, latest = safe_range.start, safe_range.stop
        for _, key, value, headers, timestamp in records:
            if timestamp is not None and not earliest <= timestamp < latest:
                timestamp = limits.adjust_timestamp(timestamp)
            # An empty batch accepts a record of any size.
            while batch.append(timestamp=timestamp, key=key, value=value, headers=headers) is None:
                yield batch
                batch = self._producer.create_batch()
        yield batch

    async def _enqueue_batch(self, batch: Any, topic: str, partition: int) -> Any:
        """Retry: aiokafka queues one batch per partition, and times out sooner than a broker restarts."""
        async with _translate_write_errors(f"{topic}[{partition}]"):
            while True:
                with suppress(errors.KafkaTimeoutError):
                    return await self._producer.send_batch(batch, topic, partition=partition)

    def _discard_future(self, future: asyncio.Future[int]) -> None:
        self._pending_futures.discard(future)
        if not future.cancelled():
            future.exception()  # The first failure stops the worker. Without this, asyncio logs all the others.


@asynccontextmanager
async def open_producer(
    settings: Settings, limits: SizeLimits, compression_type: str | None = None
) -> AsyncIterator[BatchProducer]:
    """Start a `BatchProducer`, and stop it on exit."""
    producer = BatchProducer(settings, limits, compression_type)
    try:
        await producer.start()
        yield producer
    finally:
        await producer.stop()


@contextmanager
def open_sender(settings: Settings, topic: str, limit: int) -> Iterator[SendFunction]:
    """Yield a blocking function that writes to `topic`, whose `max.message.bytes` is `limit`.

    It keys each record by its ID, so that a mention's edits and its deletion reach one worker in order.
    """
    size_error = f"too large for {topic}, whose max.message.bytes is {limit:,}"
    producer = BatchProducer(settings, {topic: limit})

    def send(items: Sequence[tuple[str, bytes]]) -> list[str | None]:
        records = [ProducerRecord(topic, item_id.encode(), value, [], None) for item_id, value in items]
        # Checked here, because the broker would reject the record's whole batch.
        record_errors = [None if record.get_size() <= limit else size_error for record in records]
        run(producer.send_and_wait([record for record, error in zip(records, record_errors, strict=True) if not error]))
        return record_errors

    with translate_kafka_errors(settings), _run_loop_in_thread() as run:
        try:
            run(producer.start())
            yield send
        finally:
            run(producer.stop())


@contextmanager
def _run_loop_in_thread() -> Iterator[Callable[[Coroutine[Any, Any, None]], None]]:
    """Run an event loop in a thread, which keeps the connections alive while the caller waits for its input."""
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        loop = runner.get_loop()
        thread = threading.Thread(target=loop.run_forever, name="sender", daemon=True)
        thread.start()
        try:
            yield lambda coroutine: asyncio.run_coroutine_threadsafe(coroutine, loop).result()
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()


async def _wait_for_response(response: asyncio.Future[Any], topic: str, partition: int, size: int) -> int:
    """Return the batch's first offset, or -1 if it was fenced."""
    async with _translate_write_errors(f"{topic}[{partition}]"):
        try:
            return int((await response).offset)
        except _FencedError:
            return -1
        except errors.MessageSizeTooLargeError, errors.RecordListTooLargeError:
            raise BatchTooLargeError(topic, size) from None


@asynccontextmanager
async def _translate_write_errors(destination: str) -> AsyncIterator[None]:
    """Name `destination` in errors, and time out the idempotent producer's otherwise unlimited retries."""
    try:
        async with asyncio.timeout(KAFKA_TIMEOUT_SECONDS):
            yield
    except TimeoutError:
        raise KafkaClientError(f"{destination} has accepted no write for {KAFKA_TIMEOUT_SECONDS} s") from None
    except errors.KafkaError as error:
        hint = f". {_ERROR_HINTS[type(error)]}." if type(error) in _ERROR_HINTS else ""
        raise KafkaClientError(f"{destination} refused a write: {error}{hint}") from None
