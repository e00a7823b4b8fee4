"""Progress reporting on standard error."""

import time
from collections.abc import Iterable, Iterator

from rich.console import Console
from rich.progress import track

_console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
_LOG_INTERVAL_SECONDS = 60


def log_progress(message: str) -> None:
    """Print one line to standard error, without interpreting Rich markup."""
    _console.print(message)


def track_progress[T](items: Iterable[T], total: int, description: str) -> Iterator[T]:
    """Yield `items` while showing a progress bar on a terminal, or one log line a minute otherwise."""
    if _console.is_terminal:
        yield from track(items, description, total, console=_console, transient=True)
        return
    last_log_time = time.monotonic()
    for completed_count, item in enumerate(items):
        if time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS:
            last_log_time = time.monotonic()
            log_progress(f"{description}: {completed_count} of {total}")
        yield item
