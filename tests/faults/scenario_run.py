"""One run of one scenario: its topics, its load, its processes and their supervisor."""

import random
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import Any

from kafka.errors import KafkaError

from tests.support.kafka_broker import Broker, Node, run_cluster
from tests.support.kafka_harness import FAULT_INJECTION_WORKER, MENTIONFLOW, Deployment, WorkerProcess
from tests.support.opensearch_server import run_opensearch
from tests.support.servers import run_server

from .audit import OUTPUTS
from .load import Load

INDEX = [*MENTIONFLOW, "index"]
INDEXED = ("enriched", "filtered")
PARTITIONS = 6
SESSION_TIMEOUT_SECONDS = 4
HANG_TIMEOUT_SECONDS = 240
"""Twice the time after which a worker times out and exits."""


class Servers(ExitStack):
    """Starts each server on first use, unless `running` provides it."""

    def __init__(self, **running: Callable[[], Any]) -> None:
        super().__init__()
        self._running = running

    @cached_property
    def broker(self) -> Broker:
        return self._get_or_start_server("broker", lambda: run_server(Broker))

    @cached_property
    def cluster(self) -> list[Node]:
        return self._get_or_start_server("cluster", run_cluster)

    @cached_property
    def opensearch(self) -> Any:
        return self._get_or_start_server("opensearch", run_opensearch)

    def _get_or_start_server(self, name: str, start: Callable[[], Any]) -> Any:
        return self._running[name]() if name in self._running else self.enter_context(start())


class ScenarioRun:
    def __init__(self, kafka: Deployment, servers: Servers, count: int, seed: int) -> None:
        self.kafka = kafka
        self.servers = servers
        # Created here without compaction, which would hide repeats and lost versions from the audit.
        for suffix in OUTPUTS:
            kafka.create_topic(suffix, PARTITIONS)
        kafka.create_topic("raw", PARTITIONS, retention_ms=-1)  # Some of the load is stamped 2015.
        self.load = Load(kafka.address, kafka.get_topic_name("raw"), count, seed)
        self.is_full = count >= 100_000
        self.random = random.Random(seed)
        self.backlogs: list[int] = []
        """At each fault, how many records were waiting or in flight."""
        self.restart_count = 0
        self.notes: list[str] = []
        self.problems: list[str] = []
        """Failures that do not prevent the audit."""
        self._supervised: dict[WorkerProcess, tuple[list[str], dict[str, object]]] = {}

    def build_slow_command(self, *arguments: str) -> list[str]:
        """Return the command of a worker with a per-mention delay, so that a small load outlasts the faults."""
        delay = 0 if self.is_full else 4 / self.load.count
        return [*FAULT_INJECTION_WORKER, "--delay", str(delay), *arguments]

    def start_process(self, command: list[str] | None = None, **settings: object) -> WorkerProcess:
        """Start a process, by default a worker. It is started again whenever it fails, until `release`."""
        command = command or ([*MENTIONFLOW, "run"] if self.is_full else self.build_slow_command())
        process = self.kafka.start_process(command, **{"session_timeout_ms": SESSION_TIMEOUT_SECONDS * 1000} | settings)
        self._supervised[process] = (command, settings)
        return process

    def stop_supervising(self, process: WorkerProcess) -> WorkerProcess:
        del self._supervised[process]
        return process

    def terminate_process(self, process: WorkerProcess) -> float:
        """Send SIGTERM, and return how long the process took to exit with 0."""
        signaled_at = time.monotonic()
        status = self.stop_supervising(process).stop()
        assert status == 0, f"SIGTERM led to the exit status {status}"
        return time.monotonic() - signaled_at

    def wait_until(
        self, condition: Callable[[], object], description: str, progress: Callable[[], object] = lambda: None
    ) -> None:
        """Supervise until the condition holds. It is a hang if `progress` stays the same for too long."""
        last_progress, progressed_at = None, time.monotonic()
        while True:
            self._restart_failed_processes()
            with suppress(KafkaError):  # The brokers may be unavailable.
                if condition():
                    return
                if (now := progress()) != last_progress:
                    last_progress, progressed_at = now, time.monotonic()
            if time.monotonic() - progressed_at > HANG_TIMEOUT_SECONDS:
                raise TimeoutError(f"hung for {HANG_TIMEOUT_SECONDS} s, waiting for {description}")
            time.sleep(0.05)

    def wait_until_busy(self, fraction: float, after_restart: bool = False) -> None:
        """Send this fraction of the load, and return when the workers are part of the way through their backlog."""
        written = self.count_written()
        self.load.send(round(fraction * self.load.count))
        # Only a new worker has every uncommitted record still to process.
        pending_count = self.get_backlog() if after_restart else fraction * self.load.count
        self.wait_for_partial_progress(self.count_written, self.get_backlog, pending_count, written)

    def wait_for_partial_progress(
        self, get_count: Callable[[], float], get_backlog: Callable[[], int], pending_count: float, start: float = 0
    ) -> None:
        """Wait until `get_count` has grown by a random part of `pending_count`, so that a fault occurs under load."""
        target_count = start + self.random.uniform(0.05, 0.6) * pending_count
        self.wait_until(lambda: get_count() >= target_count or not get_backlog(), "progress", get_count)
        self.backlogs.append(get_backlog())

    def get_backlog(self) -> int:
        return self.load.sent_count - self.kafka.sum_committed_offsets()

    def count_written(self) -> int:
        """Estimate how many input records have been published. Nearly all have two output records."""
        return self.kafka.sum_end_offsets(*OUTPUTS) // 2

    def finish_load(self) -> None:
        """Send the rest, wait until it is all committed, and stop the workers."""
        self.load.send()
        self.wait_for_commit("workers", self.load.count)
        for process in [worker for worker, (command, _) in self._supervised.items() if command is not INDEX]:
            self.terminate_process(process.wait_until_ready())

    def wait_for_commit(self, group: str, end: int) -> None:
        def is_at_end() -> bool:
            time.sleep(0.2)
            return self.kafka.sum_committed_offsets(group) == end

        self.wait_until(is_at_end, f"the {group} to commit everything", lambda: self.kafka.sum_committed_offsets(group))

    def _restart_failed_processes(self) -> None:
        for process, (command, settings) in list(self._supervised.items()):
            if (status := process.process.poll()) is not None:
                assert status != 0, "a process exited with 0 without a signal, so its supervisor would not restart it"
                assert "Traceback" not in process.log, "a process crashed"
                self.restart_count += 1
                assert self.restart_count <= 20, "processes keep exiting"
                self.stop_supervising(process)
                self.start_process(command, **settings)
