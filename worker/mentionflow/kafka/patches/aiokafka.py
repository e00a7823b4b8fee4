"""Patches aiokafka 0.15 where it differs from Kafka's Java client.

test_real_topics.py, test_delivery.py and test_retention.py in tests/integration/kafka cover each patch.
"""

import socket
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NoReturn

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition, errors
from aiokafka.client import ConnectionGroup
from aiokafka.consumer import consumer as consumer_module
from aiokafka.consumer import fetcher, subscription_state
from aiokafka.protocol.produce import ProduceRequest
from aiokafka.record.default_records import _DefaultRecordBatchPy
from aiokafka.record.memory_records import _MemoryRecordsPy


class _LenientBytes(bytes):
    """Bytes that, like their slices, decode with U+FFFD, as the Java client decodes a header name."""

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return _LenientBytes(item) if isinstance(index, slice) else item

    def decode(self, encoding: str = "utf-8", errors: str = "replace") -> str:
        """Decode, by default replacing invalid sequences."""
        return super().decode(encoding, errors)


class _LenientBatch(_DefaultRecordBatchPy):  # type: ignore[misc]
    _buffer: bytes

    def _maybe_uncompress(self) -> None:
        super()._maybe_uncompress()
        self._buffer = _LenientBytes(self._buffer)


class _LenientRecords(_MemoryRecordsPy):  # type: ignore[misc]
    """Accepts any header name, and is slower than the compiled reader.

    aiokafka's `DefaultRecordBatch` decodes header names as strict UTF-8, which the broker does not enforce.
    """

    def next_batch(self) -> Any:
        data, batch = self._next_slice, super().next_batch()
        return _LenientBatch(data) if data[self.MAGIC_OFFSET] >= 2 else batch


class _PartitionRecords(fetcher.PartitionRecords):  # type: ignore[misc]
    """Handles two kinds of record that would stop every worker at the same offset permanently."""

    def _unpack_records(self) -> Iterator[Any]:
        try:
            yield from super()._unpack_records()
        except UnicodeDecodeError:
            fetcher.MemoryRecords = _LenientRecords  # The rest is fetched again, from the record that failed.

    def _contains_abort_marker(self, batch: Any) -> bool:
        """Accept a control batch that compaction has emptied.

        aiokafka's method raises `KafkaError("Control batch did not contain any records")` for it.
        """
        marker = next(batch, None)
        return marker is not None and fetcher.ControlRecord.parse(marker.key) == fetcher.ABORT_MARKER


type OffsetResetListener = Callable[[TopicPartition, int, int], None]
"""Receives a partition, the offset that was out of range, and the offset at which the consumer continues."""


class _PartitionState(subscription_state.TopicPartitionState):  # type: ignore[misc]
    """Keeps the position that `TopicPartitionState.await_reset` sets to None."""

    out_of_range_offset: int | None = None

    def await_reset(self, strategy: int) -> None:
        self.out_of_range_offset = self._position  # None if the group has no committed offset.
        super().await_reset(strategy)


class _Fetcher(fetcher.Fetcher):  # type: ignore[misc]
    """Reports each reset of an out-of-range offset. `Fetcher._proc_fetch_request` only logs the old offset."""

    async def _update_fetch_positions(self, assignment: Any, node_id: int, tps: list[TopicPartition]) -> Any:
        needs_wakeup = await super()._update_fetch_positions(assignment, node_id, tps)
        for partition in tps:
            state = assignment.state_value(partition)
            if state.out_of_range_offset is not None and state.has_valid_position:
                old_offset, state.out_of_range_offset = state.out_of_range_offset, None
                self._subscriptions.on_offset_reset(partition, old_offset, state.position)
        return needs_wakeup


def patch_consumer(consumer: AIOKafkaConsumer, on_offset_reset: OffsetResetListener) -> None:
    """Install the fixes for reading. Call it before `consumer` is started or assigned partitions."""
    fetcher.PartitionRecords = _PartitionRecords
    subscription_state.TopicPartitionState = _PartitionState
    consumer_module.Fetcher = _Fetcher
    consumer._subscription.on_offset_reset = on_offset_reset


def guard_writes(
    producer: AIOKafkaProducer, wait_until_allowed: Callable[[], Awaitable[None]], is_allowed: Callable[[], bool]
) -> None:
    """Make every produce request of `producer` conditional.

    aiokafka's sender retries an idempotent batch indefinitely, and has no public way to cancel a queued one.

    Args:
        producer: The producer to patch.
        wait_until_allowed: Awaited before each attempt, retries included. A `KafkaError` from it fails the batches.
        is_allowed: Called before each system call, because the process may be paused with part of a request unsent.
            If it returns False, the connection is aborted and the attempt is retried.
    """
    client, send = producer.client, producer.client.send

    class GuardedSocket(socket.socket):
        __slots__ = ()

        def send(self, *arguments: Any) -> int:
            return super().send(*arguments) if is_allowed() else _abort_connection()

        def sendmsg(self, *arguments: Any) -> int:
            return super().sendmsg(*arguments) if is_allowed() else _abort_connection()

    async def send_if_allowed(node: int, request: Any, **options: Any) -> Any:
        if not isinstance(request, ProduceRequest):
            return await send(node, request, **options)
        await wait_until_allowed()
        if not await client.ready(node):
            raise errors.NodeNotReadyError(f"cannot reach broker {node}")
        writer = client._conns[node, ConnectionGroup.DEFAULT]._writer
        if writer is None or writer.is_closing():
            raise errors.KafkaConnectionError(f"the connection to broker {node} has closed")
        connection = writer.get_extra_info("socket")._sock
        connection.__class__ = GuardedSocket
        try:
            return await send(node, request, **options)
        finally:
            connection.__class__ = socket.socket

    client.send = send_if_allowed


def _abort_connection() -> NoReturn:
    raise ConnectionAbortedError("the worker may have lost its partitions")
