"""Runs several worker processes as one service, with one HTTP endpoint. When any of them exits, all do."""

import logging
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from prometheus_client import CollectorRegistry
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from mentionflow.errors import MentionflowError
from mentionflow.mention import Record
from mentionflow.observability.logging import logging_context
from mentionflow.runtime import stop_on_signals
from mentionflow.server.app import serve_service_endpoints
from mentionflow.server.live_page import Snapshot
from mentionflow.settings import Settings
from mentionflow.worker.worker import TRY_TEXT_TIMEOUT_SECONDS, Worker

log = logging.getLogger(__name__)

STOP_TIMEOUT_SECONDS = 9.5
"""How long a worker may drain before it is killed: just within the 10 s that `docker stop` allows."""
_PROBE_TIMEOUT_SECONDS = 3


def run_supervisor(settings: Settings) -> None:
    """Run `settings.processes` workers and their HTTP endpoints, until SIGTERM or SIGINT."""
    supervisor = WorkerSupervisor(settings)
    stop_on_signals(supervisor.stop)
    with serve_service_endpoints(settings, supervisor):
        supervisor.run()


class RpcError(MentionflowError):
    """A worker process is starting, frozen or gone, or a call failed in it."""


class RpcChannel:
    """The parent's end of a pipe. It allows one outstanding call, so a frozen process cannot fill the pipe.

    Attributes:
        pending_since: The `time.monotonic` at which the outstanding call was sent, or None.
    """

    def __init__(self, connection: Connection, timeout_seconds: float) -> None:
        self.pending_since: float | None = None
        self._connection = connection
        self._timeout_seconds = timeout_seconds
        self._lock = threading.Lock()

    def call(self, method: str, *arguments: object) -> Any:
        """Call `method` in the worker process, and return its result.

        Raises:
            RpcError: The call fails or times out, or an earlier call is still outstanding.
        """
        with self._lock, suppress(EOFError, OSError):
            if self.pending_since is not None and self._connection.poll():
                self._receive_response()  # Its caller has timed out.
            if self.pending_since is None:
                self.pending_since = time.monotonic()
                self._connection.send((method, arguments))
                if self._connection.poll(self._timeout_seconds):
                    if isinstance(response := self._receive_response(), Exception):
                        raise response
                    return response
        raise RpcError("does not answer")

    def _receive_response(self) -> Any:
        response = self._connection.recv()
        self.pending_since = None
        return response


class WorkerProcess:
    """A started worker in a child process.

    Attributes:
        index: The value of its `process` label.
        process: The child process.
        probe_channel: The channel for metrics and health checks.
        page_channel: The channel for the live page, which is separate so that a slow text cannot delay a probe.
    """

    def __init__(self, settings: Settings, index: int) -> None:
        self.index = index
        # A forked child would hold the parent's end of the pipes too, and so never see them close.
        context = multiprocessing.get_context("spawn")
        (probe_end, child_probe_end), (page_end, child_page_end) = context.Pipe(), context.Pipe()
        self.probe_channel = RpcChannel(probe_end, _PROBE_TIMEOUT_SECONDS)
        self.page_channel = RpcChannel(page_end, TRY_TEXT_TIMEOUT_SECONDS + 1)
        arguments = (settings, index, child_probe_end, child_page_end)
        self.process = context.Process(target=_run_worker_process, args=arguments)
        with child_probe_end, child_page_end:
            self.process.start()


class WorkerSupervisor(Collector):
    """Starts and stops the worker processes, and aggregates their metrics and health checks.

    Attributes:
        registry: The metrics of all worker processes.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._workers: list[WorkerProcess] = []
        self._is_stopping = False
        self._executor = ThreadPoolExecutor(settings.processes)
        self.registry = CollectorRegistry()
        self.registry.register(self)

    def stop(self) -> None:
        """Request that all workers drain, and that `run` returns."""
        self._is_stopping = True

    def run(self) -> None:
        """Run the workers until `stop`.

        Raises:
            MentionflowError: A worker failed. Restarting is left to the service manager, with its backoff and alerts.
        """
        exited_sentinels: list[Any] = []
        try:
            for index in range(self._settings.processes):
                self._workers.append(worker := WorkerProcess(self._settings, index))
                log.info("Started worker process %d with the pid %d", index, worker.process.pid)
            while not (self._is_stopping or exited_sentinels):
                exited_sentinels = wait([worker.process.sentinel for worker in self._workers], 0.1)
        finally:
            self._terminate_workers()
        # A signal that arrives before a child has installed its handlers ends it at once, with nothing to drain.
        clean_exit_codes = (0, -signal.SIGTERM, -signal.SIGINT)
        for worker in sorted(self._workers, key=lambda worker: worker.process.sentinel not in exited_sentinels):
            if (code := worker.process.exitcode or 0) not in clean_exit_codes or not self._is_stopping:
                reason = f"was ended by signal {-code}" if code < 0 else f"exited with {code}"
                raise MentionflowError(f"worker process {worker.index} {reason}, and the others were stopped")

    def check_health(self) -> str | None:
        """Return why the first unhealthy worker needs a restart, or None."""
        for worker, problem in self._broadcast_request("check_health"):
            if isinstance(problem, RpcError):
                now = time.monotonic()
                is_stalled = now - (worker.probe_channel.pending_since or now) > self._settings.stall_seconds
                problem = problem if is_stalled or wait([worker.process.sentinel], 0) else None
            if problem:
                return f"process {worker.index}: {problem}"
        return None

    def check_readiness(self) -> str | None:
        """Return why the first unready worker cannot process records now, or None."""
        if len(self._workers) < self._settings.processes:
            return "starting"
        responses = self._broadcast_request("check_readiness")
        return next((f"process {worker.index}: {problem}" for worker, problem in responses if problem), None)

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics of every worker, with the added label `process`."""
        up = GaugeMetricFamily("mentionflow_process_up", "Whether a worker process answers.", labels=["process"])
        families: dict[str, Metric] = {}
        for worker, metrics in self._broadcast_request("collect_metrics"):
            label = {"process": str(worker.index)}
            up.add_metric([label["process"]], is_up := not isinstance(metrics, RpcError))
            for metric in metrics if is_up else ():
                family = families.setdefault(metric.name, Metric(metric.name, metric.documentation, metric.type))
                family.samples += [sample._replace(labels=sample.labels | label) for sample in metric.samples]
        yield up
        yield from families.values()

    def get_snapshots(self) -> list[Snapshot]:
        """Return the live page's data from each worker that responds."""
        snapshots: list[Snapshot] = []
        for worker in self._workers:
            with suppress(RpcError):
                snapshots += worker.page_channel.call("get_snapshots")
        return snapshots

    def try_text(self, text: str) -> Record:
        """Enrich `text` in the first worker. See `Worker.try_text`."""
        if not self._workers:
            raise MentionflowError("the worker is not running")
        view: Record = self._workers[0].page_channel.call("try_text", text)
        return view

    def _broadcast_request(self, method: str) -> list[tuple[WorkerProcess, Any]]:
        """Call all workers concurrently, so that unresponsive ones cost one timeout in total."""
        calls = [(worker, self._executor.submit(worker.probe_channel.call, method)) for worker in self._workers]
        return [(worker, future.exception() or future.result()) for worker, future in calls]

    def _terminate_workers(self) -> None:
        for worker in self._workers:
            worker.process.terminate()
        deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
        for worker in self._workers:
            worker.process.join(max(0, deadline - time.monotonic()))
            worker.process.kill()
            worker.process.join()


def _run_worker_process(settings: Settings, index: int, *connections: Connection) -> None:
    with logging_context(settings, index):
        worker = Worker(settings)
        stop_on_signals(worker.stop)
        methods: dict[str, Callable[..., object]] = {
            "collect_metrics": lambda: list(worker.registry.collect()),
            "check_health": worker.check_health,
            "check_readiness": worker.check_readiness,
            "get_snapshots": worker.get_snapshots,
            "try_text": worker.try_text,
        }
        for connection in connections:
            threading.Thread(target=_serve_requests, args=(connection, methods, worker.stop), daemon=True).start()
        worker.prepare_and_run()


def _serve_requests(
    connection: Connection, methods: Mapping[str, Callable[..., object]], stop_worker: Callable[[], None]
) -> None:
    """Serve calls until the pipe closes, as it does however the parent dies. Then stop, to leave no orphan."""
    with suppress(EOFError, OSError):
        while True:
            method, arguments = connection.recv()
            try:
                response = methods[method](*arguments)
            except Exception as error:
                response = RpcError(str(error) if isinstance(error, MentionflowError) else type(error).__name__)
            connection.send(response)
    stop_worker()
    time.sleep(STOP_TIMEOUT_SECONDS)
    os._exit(1)
