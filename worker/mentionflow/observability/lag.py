"""Reads a consumer group's lag from the brokers, on its own thread and connection.

A consumer learns its partitions' end offsets only when it fetches, so its own figure would not grow during a stall.
"""

import logging
import threading
import time
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager

from kafka import KafkaAdminClient, TopicPartition
from kafka.admin import OffsetSpec
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from mentionflow.kafka.clients import connect
from mentionflow.settings import Settings

log = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 2
# Longer than a leader election, which is not an outage.
BROKER_TIMEOUT_SECONDS = 15


class LagMonitor(Collector):
    """Exports a group's lag on one topic and its lost offsets, and detects stalls and broker outages.

    Attributes:
        partitions: The partitions assigned to this process. It reports only those, so that a sum counts none twice.
    """

    def __init__(self, settings: Settings, topic: str, group: str) -> None:
        self.partitions: Set[int] = frozenset()
        self._settings = settings
        self._topic = topic
        self._group = group
        self._lags: dict[int, int] = {}
        self._committed_offsets: Mapping[int, int] = {}
        self._lost_offset_count = 0
        self._responded_at = self._progressed_at = time.monotonic()
        self._stop_event = threading.Event()

    @contextmanager
    def run_in_background(self) -> Iterator[None]:
        """Poll the brokers in a thread until exit."""
        self._responded_at = self._progressed_at = time.monotonic()
        thread = threading.Thread(target=self._run_poll_loop, name="lag", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._stop_event.set()
            thread.join(0.2)  # It may be waiting for an unreachable broker.

    def check_broker(self) -> str | None:
        """Return a message if the brokers have not responded for `BROKER_TIMEOUT_SECONDS`, else None."""
        if time.monotonic() - self._responded_at > BROKER_TIMEOUT_SECONDS:
            return f"Kafka has not answered for {BROKER_TIMEOUT_SECONDS} s"
        return None

    def check_progress(self) -> str | None:
        """Return a message if there has been lag and no commit for `stall_seconds`, else None.

        Only time in which the brokers responded counts, because a restart does not end an outage.
        """
        limit = self._settings.stall_seconds
        if self._responded_at - self._progressed_at > limit and not self.check_broker():
            return f"{sum(self._lags.values())} records wait, and none was committed for {limit:g} s"
        return None

    def poll_offsets(self, admin: KafkaAdminClient) -> None:
        """Read the lag of the assigned partitions once."""
        partitions = [TopicPartition(self._topic, number) for number in self.partitions]
        entries = admin.list_group_offsets({self._group: partitions})[self._group]
        committed_offsets = {partition.partition: entry.offset for partition, entry in entries.items()}
        # Records of an open transaction cannot be fetched yet, and those that retention has removed never will be.
        ends, starts = (
            admin.list_partition_offsets(dict.fromkeys(partitions, spec), "read_committed")
            for spec in (OffsetSpec.LATEST, OffsetSpec.EARLIEST)
        )
        lags = {}
        for partition in partitions:
            next_offset = max(starts[partition].offset, committed_offsets.get(partition.partition, 0))
            lags[partition.partition] = max(0, ends[partition].offset - next_offset)
        self.record_offsets(committed_offsets, lags)

    def record_offsets(self, committed_offsets: Mapping[int, int], lags: dict[int, int]) -> None:
        """Record the result of one poll, by partition number."""
        now = time.monotonic()
        had_lag = any(self._lags.values()) and not self.check_broker()
        if not (had_lag and any(lags.values()) and committed_offsets == self._committed_offsets):
            self._progressed_at = now
        self._committed_offsets, self._lags, self._responded_at = committed_offsets, lags, now

    def record_offset_reset(self, partition: TopicPartition, old_offset: int, new_offset: int) -> None:
        """Count the offsets that the group's consumer skipped because retention had removed them."""
        self._lost_offset_count += max(0, new_offset - old_offset)

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics. The lag is absent during an outage."""
        yield CounterMetricFamily(
            "mentionflow_lost_offsets", "Offsets that retention removed before they were read.", self._lost_offset_count
        )
        is_up = not self.check_broker()
        yield GaugeMetricFamily("mentionflow_broker_up", "Whether Kafka answers.", is_up)
        family = GaugeMetricFamily("mentionflow_lag", "Offsets not yet committed.", labels=["topic", "partition"])
        for partition, lag in self._lags.items():
            if is_up and partition in self.partitions:
                family.add_metric([self._topic, str(partition)], lag)
        yield family

    def _run_poll_loop(self) -> None:
        options = {"request_timeout_ms": BROKER_TIMEOUT_SECONDS * 1000}
        while not self._stop_event.is_set():
            try:
                with connect(KafkaAdminClient, self._settings, **options) as admin:
                    while not self._stop_event.is_set():
                        self.poll_offsets(admin)
                        self._stop_event.wait(POLL_INTERVAL_SECONDS)
            except Exception:  # Whatever the cause, `check_broker` reports it, and a new client retries.
                log.debug("Could not read the lag", exc_info=True)
                self._stop_event.wait(POLL_INTERVAL_SECONDS)
