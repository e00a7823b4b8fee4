"""Process-wide configuration for long-running commands."""

import gc
import signal
from collections.abc import Callable


def stop_on_signals(stop: Callable[[], None]) -> None:
    """Call `stop` on SIGTERM and SIGINT."""
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda *_: stop())


def configure_gc() -> None:
    """Freeze the loaded objects and raise the collection threshold. Call it once the models are loaded.

    Otherwise a batch's thousands of short-lived objects would trigger scans of the long-lived ones.
    """
    gc.freeze()
    gc.set_threshold(100_000)
