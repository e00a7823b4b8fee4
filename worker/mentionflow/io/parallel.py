"""A process pool that returns results in submission order.

Each child has its own pipe, so the death of either side is always detected. `concurrent.futures.ProcessPoolExecutor`
shares one result pipe: as of Python 3.14 it blocks forever on a result that a killed child had begun to write, and its
workers outlive a killed parent.
"""

import gc
import multiprocessing
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn

from mentionflow.errors import MentionflowError

# Bounds the results that are buffered behind a slow, earlier batch.
_MAX_PENDING_PER_PROCESS = 3


class ProcessPoolError(MentionflowError):
    """A child process cannot be started, or has died."""


def can_fork() -> bool:
    """Return whether children can be forked, and so share the loaded models. torch and macOS are not fork-safe."""
    return sys.platform == "linux" and "torch" not in sys.modules


class OrderedProcessPool[Batch, Result]:
    """Applies a function to batches in child processes, which are started on demand."""

    def __init__(
        self, function: Callable[[Batch], Result], on_result: Callable[[Result], None], max_processes: int
    ) -> None:
        """Create a pool without starting a process.

        Args:
            function: Applied to each batch. It is pickled if children cannot be forked. A `MentionflowError` that it
                raises in a child is raised again by `submit` or `drain`.
            on_result: Called in this process with each result, in submission order.
            max_processes: The maximum number of children. With 1, all work runs in this process.
        """
        self._function = function
        self._on_result = on_result
        self._max_processes = max_processes
        self._processes: dict[Connection, BaseProcess] = {}
        self._running_indices: dict[Connection, int] = {}
        self._results: dict[int, Result] = {}
        self._submitted_count = self._delivered_count = 0

    def submit(self, batch: Batch, parallelize: bool) -> None:
        """Process `batch`, blocking while too many are pending.

        Batches run in this process until the first one with `parallelize` set.

        Raises:
            ProcessPoolError: A child cannot be started, or has died.
        """
        if not self._processes and not (parallelize and self._max_processes > 1):
            self._on_result(self._function(batch))
            return
        while self._submitted_count - self._delivered_count >= _MAX_PENDING_PER_PROCESS * self._max_processes:
            self._receive_results()
            self._deliver_results()
        if len(self._running_indices) == self._max_processes:
            self._receive_results()
        idle_pipes = (pipe for pipe in self._processes if pipe not in self._running_indices)
        pipe = next(idle_pipes, None) or self._start_process()
        try:
            pipe.send(batch)
        except OSError:
            self._raise_exit_error(pipe)
        self._running_indices[pipe] = self._submitted_count
        self._submitted_count += 1
        self._deliver_results()  # After sending, so that the child is not idle during `on_result`.

    def drain(self, until_readable: Any = None) -> None:
        """Deliver all pending results, or stop early when the file `until_readable` has data.

        Raises:
            ProcessPoolError: A child has died.
        """
        is_readable = False
        while self._running_indices and not is_readable:
            is_readable = self._receive_results(until_readable)
            self._deliver_results()

    def close(self) -> None:
        """Kill the children, discarding pending results."""
        for pipe, process in self._processes.items():
            process.kill()
            process.join()
            pipe.close()

    def _receive_results(self, file: Any = None) -> bool:
        """Wait for a result or for `file`, and return whether `file` is readable."""
        ready: list[Any] = wait([*self._processes, *([file] if file else [])])
        for pipe in self._processes.keys() & ready:
            try:
                result = pipe.recv()
            except EOFError, OSError:
                self._raise_exit_error(pipe)
            if isinstance(result, MentionflowError):
                raise result
            self._results[self._running_indices.pop(pipe)] = result
        return file in ready

    def _deliver_results(self) -> None:
        while self._delivered_count in self._results:
            self._on_result(self._results.pop(self._delivered_count))
            self._delivered_count += 1

    def _start_process(self) -> Connection:
        context: Any = multiprocessing.get_context("fork" if can_fork() else "spawn")
        parent_pipe, child_pipe = multiprocessing.Pipe()
        inherited_pipes = [parent_pipe, *self._processes] if can_fork() else []
        process = context.Process(target=_run_child, args=(self._function, child_pipe, inherited_pipes), daemon=True)
        try:
            process.start()
        except OSError as error:
            raise ProcessPoolError(f"cannot start another process: {error.strerror}. Lower --processes") from None
        child_pipe.close()
        self._processes[parent_pipe] = process
        return parent_pipe

    def _raise_exit_error(self, pipe: Connection) -> NoReturn:
        (process := self._processes[pipe]).join()
        code = process.exitcode or 0
        cause = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        hint = ". If memory ran out, lower --processes" if code == -signal.SIGKILL else ""
        raise ProcessPoolError(f"process {process.pid} {cause}, so the output is incomplete{hint}") from None


def _run_child(function: Callable[[Any], Any], pipe: Connection, inherited_pipes: Sequence[Connection]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for parent_pipe in inherited_pipes:
        parent_pipe.close()  # While a copy is open here, the parent's death causes no EOF.
    gc.freeze()  # A collection would write to every shared page, and so copy it.
    with suppress(EOFError, ConnectionError):
        while True:
            batch = pipe.recv()
            try:
                pipe.send(function(batch))
            except MentionflowError as error:
                pipe.send(error)
