"""Every use of a private part of Faust 0.15, and of the aiokafka consumer inside it.

Faust acknowledges an event when an agent moves on or raises, clears channels in a rebalance, and commits whether or not
the output was delivered. So Faust keeps the consumer thread, the group membership and the agents, and the worker's
`OffsetManager` takes over fetching and committing. tests/integration/kafka/test_delivery.py covers each change.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, NamedTuple, cast

import faust
from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition
from aiokafka.errors import CommitFailedError
from faust.transport.drivers import aiokafka as driver
from faust.types import TP
from mode import ServiceT
from mode.threads import WorkerThread

from mentionflow.kafka.admin import start_new_group_at_end
from mentionflow.kafka.clients import create_group_consumer
from mentionflow.kafka.patches.aiokafka import OffsetResetListener
from mentionflow.kafka.producer import AssignmentLease, Offsets
from mentionflow.settings import Settings

REBALANCE_TIMEOUT_SECONDS = 60
MAX_BATCH_BYTES = 256_000
# aiokafka limits a read only by record count, so reads are small to keep a batch of long posts near MAX_BATCH_BYTES.
_MAX_READ_RECORDS = 20


class FetchResult(NamedTuple):
    """The records of one fetch, from any of the lease's partitions.

    Attributes:
        lease: The lease under which they were fetched.
        records: The records, possibly none.
        next_offsets: Each partition's position after the fetch, past transaction markers and aborted records too.
    """

    lease: AssignmentLease
    records: list[ConsumerRecord]
    next_offsets: Offsets


class _DaemonThread(WorkerThread):
    """Lets the process exit during a broker outage. mode's `WorkerThread.__init__` sets `daemon` to False."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.daemon = True


class _BatchConsumerThread(driver.AIOKafkaConsumerThread):
    """Runs on its own event loop, so heartbeats continue while a stage computes."""

    Worker = _DaemonThread
    lease: AssignmentLease | None = None
    _leased_assignment: Any = None

    def _create_worker_consumer(self, transport: driver.Transport) -> AIOKafkaConsumer:
        """Create the consumer directly.

        Faust's method hard-codes `fetch_max_wait_ms=1500`, and uses `read_committed` only with its own transactions.
        """
        return create_group_consumer(
            cast(BatchApp, self.app).settings,
            on_offset_reset=cast(BatchConsumer, self.consumer).on_offset_reset,
            rebalance_timeout_ms=REBALANCE_TIMEOUT_SECONDS * 1000,
            # A join is answered only when the rebalance is over.
            request_timeout_ms=REBALANCE_TIMEOUT_SECONDS * 1000 + 5000,
            # The broker accumulates records until the fetch wait ends. Larger batches cost less, for the same latency.
            fetch_min_bytes=MAX_BATCH_BYTES // 4,
        )

    async def fetch_batch(self, max_records: int) -> FetchResult | None:
        client = self._ensure_consumer()
        if client._fetcher.error_future.done():
            # aiokafka never reads `Fetcher.error_future`, so after a failed fetch task the topic would appear idle.
            client._fetcher.error_future.result()
        records: list[ConsumerRecord] = []
        size = 0
        # Only the first read can yield to the event loop, so all records and offsets belong to one assignment.
        while len(records) < max_records and size < MAX_BATCH_BYTES:
            read_count = min(len(records) or 1, _MAX_READ_RECORDS, max_records - len(records))
            fetched = await client.getmany(timeout_ms=0 if records else 200, max_records=read_count)
            if not fetched:
                break
            for partition_records in fetched.values():
                records += partition_records
                size += sum(map(_get_record_size, partition_records))
        if client._subscription.reassignment_in_progress:
            return None
        assignment = client._subscription.subscription.assignment
        if self.lease is None or assignment is not self._leased_assignment:
            self.lease, self._leased_assignment = AssignmentLease(client._coordinator.generation), assignment
        states = {partition: assignment.state_value(partition) for partition in assignment.tps}
        next_offsets = {partition: state.position for partition, state in states.items() if state.has_valid_position}
        return FetchResult(self.lease, records, next_offsets)

    async def commit_lease(self, lease: AssignmentLease, offsets: Offsets, metadata: str) -> bool:
        client = self._ensure_consumer()
        # aiokafka would send an old lease's offsets under the new generation, and the group would accept them.
        if lease is not self.lease or lease.generation != client._coordinator.generation:
            return False
        entries = {partition: (offset, metadata) for partition, offset in offsets.items()}
        try:
            await (client.commit(entries) if entries else client._coordinator.ensure_coordinator_known())
        except CommitFailedError:
            return False
        return True


def _get_record_size(record: ConsumerRecord) -> int:
    size: int = record.serialized_key_size + record.serialized_value_size
    for name, value in record.headers:
        size += len(name) + len(value or b"")
    return size


class BatchConsumer(driver.Consumer):
    """Faust's consumer, changed to fetch and commit only on request. Set its callbacks before the app starts.

    Attributes:
        before_rebalance: Awaited before the group moves any partition.
        after_rebalance: Called with the new assignment.
        on_offset_reset: Called in the consumer's thread when an offset is out of range.
    """

    _thread: _BatchConsumerThread
    before_rebalance: Callable[[], Awaitable[None]]
    after_rebalance: Callable[[set[TopicPartition]], None]
    on_offset_reset: OffsetResetListener

    @property
    def lease(self) -> AssignmentLease | None:
        """The lease of the latest fetch."""
        return self._thread.lease

    async def fetch_batch(self, max_records: int) -> FetchResult | None:
        """Wait briefly for up to `max_records` records. Return None during a rebalance."""
        return await self._run_in_consumer_thread(self._thread.fetch_batch(max_records))

    async def commit_lease(self, lease: AssignmentLease, offsets: Offsets, metadata: str) -> bool:
        """Commit `offsets`, each with `metadata`. Return False if `lease` is from an earlier generation."""
        return await self._run_in_consumer_thread(self._thread.commit_lease(lease, offsets, metadata))

    async def on_partitions_revoked(self, revoked: set[TP]) -> None:
        """Await `before_rebalance`. Unlike Faust, keep the channels' contents, so that their batches can finish."""
        await self.before_rebalance()

    async def on_partitions_assigned(self, assigned: set[TP], generation_id: int = 0) -> None:
        """Call `after_rebalance`. There are no tables to recover, and aiokafka starts at the committed offsets."""
        self.after_rebalance(assigned)

    def verify_event_path(self, now: float, tp: TP) -> None:
        """Do nothing: Faust's `_commit_livelock_detector` sees no events, and would report partitions as stalled."""

    def _new_consumer_thread(self) -> _BatchConsumerThread:
        return _BatchConsumerThread(self, loop=self.loop, beacon=self.beacon)

    async def _run_in_consumer_thread[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run `coroutine` like Faust's `call_thread`, but cancellably."""
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, self._thread.thread_loop))


class BatchApp(faust.App):
    """A Faust app with only a consumer and agents: no tables, producer, web server or data directory."""

    class BootStrategy(faust.app.BootStrategy):
        """Selects the services that the app starts."""

        def server(self) -> Iterable[ServiceT]:
            """Return the consumer and the agents."""
            return [self.app.consumer, self.app.agents]

    def __init__(self, settings: Settings) -> None:
        super().__init__("mentionflow", loop=asyncio.get_running_loop())
        self.settings = settings
        self.transport.Consumer = BatchConsumer  # type: ignore[misc]

    @property
    def batch_consumer(self) -> BatchConsumer:
        """The app's consumer."""
        return cast(BatchConsumer, self.consumer)

    async def on_first_start(self) -> None:
        """Open the channels, which Faust does only after table recovery, and apply `auto_offset_reset`."""
        self.flow_control.resume()
        settings = self.settings
        if settings.auto_offset_reset == "latest":
            await asyncio.to_thread(start_new_group_at_end, settings, settings.input_topic, settings.consumer_group)

    async def _stop_consumer(self) -> None:
        """Do nothing. Faust's method waits for its own pending events and commits, which a failed worker must not."""
