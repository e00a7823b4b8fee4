"""Text or JSON logging that is rate-limited and contains neither secrets nor users' posts."""

import logging
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

import orjson
from aiokafka.errors import KafkaError

from mentionflow.errors import MentionflowError
from mentionflow.settings import Settings

log = logging.getLogger(__name__)

_MAX_WARNINGS_PER_WINDOW = 5
_WINDOW_SECONDS = 10
# The message of any other exception may quote its input, as that of KeyError does.
_ERRORS_WITH_SAFE_MESSAGES = (MentionflowError, KafkaError, OSError)
_ERROR_LEVEL_LOGGERS = (
    # These warn whenever a timer fires late, as it does during any large batch.
    "faust",
    "mode",
    # Faust names a service's logger after the module of its class.
    "mentionflow.kafka.patches.faust",
    # It warns about each failed request, which the indexer reports itself.
    "opensearch",
)


class _RateLimitFilter(logging.Filter):
    """Limits the warnings from each source line, because a client logs every retry, ten times a second."""

    def __init__(self) -> None:
        super().__init__()
        self._windows: dict[tuple[str, int], tuple[float, int]] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        source_line = (record.pathname, record.lineno)
        window_start, count = self._windows.get(source_line, (0.0, 0))
        if record.created - window_start > _WINDOW_SECONDS:
            window_start, count = record.created, 0
        self._windows[source_line] = (window_start, count + 1)
        return record.levelno < logging.WARNING or count < _MAX_WARNINGS_PER_WINDOW


class _RedactingFormatter(logging.Formatter):
    def __init__(self, settings: Settings | None, process_index: int | None) -> None:
        super().__init__()
        self._settings = settings
        self._process_index = process_index

    def format(self, record: logging.LogRecord) -> str:
        error = record.exc_info[1] if record.exc_info else None
        message = self._sanitize_text(_format_message(record))
        trace = self._sanitize_text(_format_traceback(error)) if error else None
        if self._settings and self._settings.log_format == "json":
            fields = {
                "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
                "level": record.levelname.lower(),
                "logger": record.name,
                "process": self._process_index,
                "message": message,
                "exception": trace,
            }
            return orjson.dumps({name: value for name, value in fields.items() if value is not None}).decode()
        source = record.name if self._process_index is None else f"{record.name}[{self._process_index}]"
        return "\n".join(filter(None, [f"{self.formatTime(record)} {record.levelname} {source}: {message}", trace]))

    def _sanitize_text(self, text: str) -> str:
        masked = self._settings.mask_secrets(text) if self._settings else text
        return masked.encode(errors="replace").decode()  # A file name may contain a lone surrogate.


def _format_message(record: logging.LogRecord) -> str:
    if record.name == "asyncio":
        return record.getMessage().partition("\n")[0]  # The other lines show a task with its result or exception.
    if isinstance(record.args, tuple) and record.args and not record.name.startswith("mentionflow"):
        arguments = (_format_error(value) if isinstance(value, BaseException) else value for value in record.args)
        return str(record.msg) % tuple(arguments)
    return record.getMessage()


def _format_traceback(error: BaseException) -> str:
    """Format the frames of `error` and of its explicit causes."""
    cause = error.__cause__
    prefix = f"{_format_traceback(cause)}\nThe above exception caused:\n" if cause and cause is not error else ""
    frames = "".join(traceback.format_tb(error.__traceback__))
    return f"{prefix}Traceback (most recent call last):\n{frames}{_format_error(error)}"


def _format_error(error: BaseException) -> str:
    name = type(error).__name__
    return f"{name}: {error}" if isinstance(error, _ERRORS_WITH_SAFE_MESSAGES) else name


def _log_thread_exception(arguments: threading.ExceptHookArgs) -> None:
    if arguments.exc_type is not SystemExit:
        log.error("Uncaught exception in a thread", exc_info=arguments.exc_value)


def configure_logging(level: int = logging.INFO, settings: Settings | None = None, process: int | None = None) -> None:
    """Send the log, warnings and threads' uncaught exceptions to standard error.

    Args:
        level: The level of this package's loggers. Libraries never log below WARNING, where they would print records
            and passwords.
        settings: The source of the log format and of the secrets to mask.
        process: The index of this worker process under `--processes`.
    """
    handler = logging.StreamHandler()
    handler.addFilter(_RateLimitFilter())
    handler.setFormatter(_RedactingFormatter(settings, process))
    logging.basicConfig(level=max(level, logging.WARNING), handlers=[handler])
    logging.captureWarnings(True)
    threading.excepthook = _log_thread_exception
    logging.getLogger("mentionflow").setLevel(level)
    # kafka-python's failures reach the user as translated exceptions.
    logging.getLogger("kafka").propagate = False
    for name in _ERROR_LEVEL_LOGGERS:
        logging.getLogger(name).setLevel(logging.ERROR)


@contextmanager
def logging_context(settings: Settings, process: int | None = None) -> Iterator[None]:
    """Configure logging for a long-running command, and log the exception that ends it before exiting with status 1.

    Raises:
        MentionflowError: Re-raised in a main process with the text format, where the command line prints it.
    """
    configure_logging(settings=settings, process=process)
    try:
        yield
    except MentionflowError as error:
        if settings.log_format == "text" and process is None:
            raise
        log.critical("%s", error)
        sys.exit(1)
    except Exception:
        log.critical("Stopped by an unexpected error", exc_info=True)
        sys.exit(1)
