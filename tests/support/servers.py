"""The base class of the real servers in tests and benchmarks: a process on loopback with its own data directory."""

import socket
import subprocess
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until[T](condition: Callable[[], T], description: str, timeout: float = 120) -> T:
    """Return the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:.0f} s for {description}")
        time.sleep(0.05)
    return value


class Server(ABC):
    """A server process. Its address and data survive `kill` and `start`."""

    name: str

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._process: subprocess.Popen[bytes] | None = None

    @staticmethod
    @abstractmethod
    def find_missing_tools() -> list[str]:
        """Return the programs that the server needs and that are not installed."""

    @abstractmethod
    def launch(self) -> None:
        """Start the process with `_spawn`, without waiting for it."""

    @abstractmethod
    def _is_responding(self) -> bool:
        """Return whether the server responds. An `OSError` counts as no response."""

    def start(self) -> None:
        self.launch()
        self.wait_until_serving()

    def wait_until_serving(self) -> None:
        wait_until(self._is_serving, f"{self.name} to start", timeout=600)

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

    def _spawn(self, command: Sequence[str | Path], **options: Any) -> None:
        with (self._directory / "server.log").open("ab") as log:
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **options)

    def _is_serving(self) -> bool:
        if self._process is None or self._process.poll() is not None:
            raise RuntimeError(f"{self.name} exited:\n{(self._directory / 'server.log').read_text()[-3000:]}")
        with suppress(OSError):
            return self._is_responding()
        return False


@contextmanager
def run_server[S: Server](server_class: type[S]) -> Iterator[S]:
    with tempfile.TemporaryDirectory(prefix=f"mentionflow-{server_class.name.lower()}-") as directory:
        server = server_class(Path(directory))
        try:
            server.start()
            yield server
        finally:
            server.kill()
