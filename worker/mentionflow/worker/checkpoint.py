"""At-least-once delivery: an offset is committed only when the output of every record below it is acknowledged.

Batches pass through the agents in the order in which they were fetched, so the delivered records are always a prefix.
"""

import asyncio
import gc
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

from mentionflow.errors import KafkaClientError
from mentionflow.kafka.clients import KAFKA_TIMEOUT_SECONDS
from mentionflow.kafka.patches.faust import REBALANCE_TIMEOUT_SECONDS, BatchConsumer
from mentionflow.kafka.producer import AssignmentLease
from mentionflow.observability.metrics import WorkerMetrics
from mentionflow.settings import Settings
from mentionflow.worker.routing import RecordBatch

log = logging.getLogger(__name__)

# Enough to fetch, compute and wait for the broker concurrently. More would only add memory and drain time.
MAX_BATCHES_IN_FLIGHT = 4
COMMIT_INTERVAL_SECONDS = 1
# On a quiet topic this accumulates a few records, each of which would otherwise be a batch of its own.
_LINGER_SECONDS = 0.025
# The worker defers full collections, so the libraries' reference cycles would accumulate. One takes tens of ms.
_BATCHES_PER_FULL_COLLECTION = 500


class OffsetManager:
    """Fetches batches, tracks them until their output is acknowledged, and commits their offsets.

    Args:
        consumer: The group member.
        settings: Provides the session timeout.
        metrics: Counts each delivered batch.
        read_topic_id: A blocking call that returns the input topic's current ID.
        commit_metadata: Stored with each committed offset.
    """

    def __init__(
        self,
        consumer: BatchConsumer,
        settings: Settings,
        metrics: WorkerMetrics,
        read_topic_id: Callable[[], str],
        commit_metadata: str,
    ) -> None:
        self._consumer = consumer
        self._metrics = metrics
        self._read_topic_id = read_topic_id
        self._commit_metadata = commit_metadata
        self._session_timeout_seconds = settings.session_timeout_ms / 1000
        # The group evicts a worker that misses its heartbeats for the one, or does not rejoin within the other.
        self._lease_seconds = min(self._session_timeout_seconds, REBALANCE_TIMEOUT_SECONDS)
        self._topic_id = ""
        self._topic_id_lease: AssignmentLease | None = None
        self._in_flight: deque[RecordBatch] = deque()
        self._in_flight_changed = asyncio.Condition()
        self._commit_lock = asyncio.Lock()
        self._acknowledged_count = 0

    @property
    def is_member(self) -> bool:
        """Whether the group accepted a commit of this worker within the session timeout."""
        lease = self._consumer.lease
        return bool(lease and lease.is_active and time.monotonic() - lease.renewed_at < self._session_timeout_seconds)

    async def fetch_batches(self, max_records: int) -> AsyncIterator[RecordBatch]:
        """Yield batches of up to `max_records` indefinitely, as fast as earlier ones are acknowledged."""
        previous = None
        while True:
            await self._wait_for_in_flight_below(MAX_BATCHES_IN_FLIGHT)
            if (result := await self._consumer.fetch_batch(max_records)) is None:
                continue
            # An empty batch counts if it advances an offset: transaction markers would leave a permanent lag.
            if (result.lease, result.next_offsets) != previous or result.records:
                previous = (result.lease, result.next_offsets)
                batch = RecordBatch(*result)
                _initialize_lease_offsets(batch)
                if batch.next_offsets and batch.lease is not self._topic_id_lease:
                    self._topic_id_lease = batch.lease
                    self._topic_id = await self._wait_for_topic_id()
                batch.topic_id = self._topic_id
                self._in_flight.append(batch)
                yield batch
            if len(result.records) < max_records:
                await asyncio.sleep(_LINGER_SECONDS)

    def invalidate_topic_id(self) -> None:
        """Read the input topic's ID again before the next batch, as after a rebalance. Callable from any thread."""
        self._topic_id_lease = None

    async def can_publish(self, batch: RecordBatch) -> bool:
        """Return whether the batch's lease is active, renewing it first if it is old.

        After a long pause the partitions may belong to another worker, whose later edits the batch would overwrite.
        """
        while self._needs_renewal(batch.lease):
            await self._commit_offsets(batch.lease)
        return batch.lease.is_active

    async def acknowledge_batch(self, batch: RecordBatch) -> None:
        """Wait until the brokers have acknowledged the batch's output, and then allow its offsets to be committed."""
        if batch is not self._in_flight[0]:
            raise RuntimeError("batches were acknowledged out of order, so the delivered offsets are not a prefix")
        if batch.delivery_futures is not None:
            await asyncio.gather(*batch.delivery_futures)
            if batch.lease.is_active:  # Otherwise some of its writes may have been fenced.
                batch.lease.acknowledged_offsets.update(batch.next_offsets)
                self._metrics.count_batch(batch)
        self._acknowledged_count += 1
        if self._acknowledged_count % _BATCHES_PER_FULL_COLLECTION == 0:
            gc.collect()
        async with self._in_flight_changed:
            self._in_flight.popleft()
            self._in_flight_changed.notify_all()

    async def run_commit_loop(self) -> None:
        """Commit every `COMMIT_INTERVAL_SECONDS` if there is progress or the lease needs renewal.

        Raises:
            KafkaClientError: A commit or a join has been unanswered for `KAFKA_TIMEOUT_SECONDS`.
        """
        was_member_at = time.monotonic()
        while True:
            await asyncio.sleep(COMMIT_INTERVAL_SECONDS)
            lease = self._consumer.lease
            if lease and lease.is_active:
                if lease.acknowledged_offsets != lease.committed_offsets or self._needs_renewal(lease):
                    await self._commit_offsets(lease)
                was_member_at = time.monotonic()
            elif time.monotonic() - was_member_at > KAFKA_TIMEOUT_SECONDS:
                # aiokafka would retry indefinitely, and never resolves the bootstrap servers again.
                raise KafkaClientError(f"the worker has been unable to join its group for {KAFKA_TIMEOUT_SECONDS} s")

    async def drain_and_commit(self, timeout_seconds: float = REBALANCE_TIMEOUT_SECONDS / 2) -> None:
        """Finish the batches in flight, end the lease and commit, so that the next owner repeats nothing."""
        lease = self._consumer.lease
        if lease is None or not lease.is_active:
            return
        # 1. Check that the partitions are still owned. If not, the agents drop their batches.
        await self._commit_offsets(lease)
        # 2. Drain. Batches that miss the timeout are left to the next owner.
        with suppress(TimeoutError):
            await asyncio.wait_for(self._wait_for_in_flight_below(1), timeout_seconds)
        # 3. Stop publishing, and only then commit.
        lease.is_active = False
        await self._commit_offsets(lease)

    def _needs_renewal(self, lease: AssignmentLease) -> bool:
        return lease.is_active and time.monotonic() - lease.renewed_at > self._lease_seconds / 3

    async def _wait_for_in_flight_below(self, count: int) -> None:
        async with self._in_flight_changed:
            await self._in_flight_changed.wait_for(lambda: len(self._in_flight) < count)

    async def _wait_for_topic_id(self) -> str:
        deadline = time.monotonic() + KAFKA_TIMEOUT_SECONDS
        while True:
            try:
                return await asyncio.to_thread(self._read_topic_id)
            except KafkaClientError:
                if time.monotonic() > deadline:
                    raise
                await asyncio.sleep(1)

    async def _commit_offsets(self, lease: AssignmentLease) -> None:
        async with self._commit_lock:
            offsets, sent_at = dict(lease.acknowledged_offsets), time.monotonic()
            try:
                async with asyncio.timeout(KAFKA_TIMEOUT_SECONDS):
                    is_accepted = await self._consumer.commit_lease(lease, offsets, self._commit_metadata)
            except TimeoutError:
                raise KafkaClientError(f"Kafka has not answered a commit for {KAFKA_TIMEOUT_SECONDS} s") from None
            if is_accepted:
                lease.committed_offsets, lease.renewed_at = offsets, sent_at
                lease.expires_at = sent_at + self._lease_seconds * 2 / 3
            elif lease.is_active:
                lease.is_active = False
                log.warning("The group rebalanced without this worker: its unpublished records will be read again")


def _initialize_lease_offsets(batch: RecordBatch) -> None:
    """Give a new lease offsets to commit, because only a commit shows whether it is still valid."""
    for partition in batch.next_offsets.keys() - batch.lease.acknowledged_offsets.keys():
        offsets = (record.offset for record in batch.records if record.partition == partition.partition)
        batch.lease.acknowledged_offsets[partition] = next(offsets, batch.next_offsets[partition])
