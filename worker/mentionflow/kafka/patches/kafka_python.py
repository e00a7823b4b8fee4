"""Patches kafka-python 3.0 where it hides the cause of a failed connection.

tests/integration/kafka/test_security.py covers each patch.
"""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from kafka.net.transport import KafkaSSLTransport, KafkaTCPTransport


@functools.cache
def patch_kafka_python() -> None:
    """Install the patches, once per process."""
    _patch_recv_before_eof(KafkaTCPTransport)
    _patch_recv_before_eof(KafkaSSLTransport)


@contextmanager
def capture_bootstrap_errors(is_permanent: Callable[[Exception], object]) -> Iterator[list[Exception]]:
    """Collect the errors of failed connection attempts.

    The bootstrap loop in kafka/net/manager.py only logs each one, and finally raises a timeout without a cause.

    Args:
        is_permanent: Returns a true value for an error that ends the retries. That error comes first in the list.
    """
    errors: list[Exception] = []

    class BootstrapErrorHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if str(record.msg).startswith("Bootstrap connection") and isinstance(record.args, tuple):
                for error in (argument for argument in record.args if isinstance(argument, Exception)):
                    if is_permanent(error):
                        errors.insert(0, error)
                        raise error  # Propagates through the logging call, out of the retry loop.
                    errors.append(error)

    handler = BootstrapErrorHandler(logging.WARNING)
    logging.getLogger("kafka").addHandler(handler)
    try:
        yield errors
    finally:
        logging.getLogger("kafka").removeHandler(handler)


def _patch_recv_before_eof(transport_class: Any) -> None:
    """Keep a response that arrives together with the end of the connection, as an authentication failure does.

    `_sock_recv` in kafka/net/transport.py returns both the data and a disconnect error, and the data is then dropped.
    """
    original_recv = transport_class._sock_recv

    def recv_data_first(self: Any) -> tuple[bytes, Exception | None]:
        data, error = original_recv(self)
        return data, None if data else error  # The next read reaches the end again.

    transport_class._sock_recv = recv_data_first
