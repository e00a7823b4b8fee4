"""Creates Kafka clients with the user's security settings, and translates their errors."""

import logging
import re
import ssl
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import aiokafka.errors
from aiokafka import AIOKafkaConsumer, TopicPartition
from kafka import errors

from mentionflow.errors import KafkaClientError, SettingsError
from mentionflow.kafka.patches.aiokafka import OffsetResetListener, patch_consumer
from mentionflow.kafka.patches.kafka_python import capture_bootstrap_errors, patch_kafka_python
from mentionflow.settings import Settings

log = logging.getLogger(__name__)

CONNECT_TIMEOUT_SECONDS = 10
KAFKA_TIMEOUT_SECONDS = 120
"""How long Kafka may leave a write, a commit or a join unanswered before the process exits."""
READ_TIMEOUT_SECONDS = 60
"""How long a command that reads a bounded range waits for an unresponsive broker."""
METADATA_MAX_AGE_SECONDS = 10
"""How soon added partitions are detected."""

# Permanent failures, whose retries could lock an account. kafka-python reports some of them only as text.
_ERROR_HINTS = {
    "CERTIFICATE_VERIFY_FAILED": "Check --ssl-ca-location, and that the broker's certificate names this host",
    r"ALERT_(\w*CERTIFICATE|UNKNOWN_CA)": "Check --ssl-certificate-location: the broker requires a trusted certificate",
    "SaslAuthenticationFailed": "Check --sasl-username, its password and --sasl-mechanism",
    "UnsupportedSaslMechanism": "Check --sasl-mechanism",
    "IllegalSaslState": "Check --security-protocol: this port does not use SASL",
}
_DISCONNECT_HINT = "The broker closed the connection. Check --security-protocol, and the password or client certificate"
_DEFAULT_HINT = "Check that the broker is running, and --bootstrap-servers and the security settings"


def get_connection_options(settings: Settings) -> dict[str, Any]:
    """Return the connection arguments, which have the same names in aiokafka and kafka-python.

    Raises:
        SettingsError: A certificate or key file cannot be loaded.
    """
    options: dict[str, Any] = {
        "bootstrap_servers": settings.bootstrap_servers.replace(",", " ").split(),
        "client_id": "mentionflow",
        "security_protocol": settings.security_protocol,
    }
    if settings.security_protocol.endswith("SSL"):
        options["ssl_context"] = _create_ssl_context(settings)
    if settings.sasl_password:
        options["sasl_mechanism"] = settings.sasl_mechanism
        options["sasl_plain_username"] = settings.sasl_username
        options["sasl_plain_password"] = settings.sasl_password.get_secret_value()
    return options


@contextmanager
def connect(client_class: Callable[..., Any], settings: Settings, **options: Any) -> Iterator[Any]:
    """Open a kafka-python client, and close it on exit.

    Raises:
        KafkaClientError: The connection fails, or a request inside the block does.
    """
    options |= get_connection_options(settings)
    patch_kafka_python()
    with capture_bootstrap_errors(is_permanent=_get_error_hint) as bootstrap_errors:
        try:
            client = client_class(bootstrap_timeout_ms=CONNECT_TIMEOUT_SECONDS * 1000, **options)
        except (errors.KafkaError, OSError, ValueError) as error:
            cause = bootstrap_errors[0] if bootstrap_errors else error
            is_disconnect = re.search("disconnected|reset", str(cause))
            hint = _get_error_hint(cause) or (_DISCONNECT_HINT if is_disconnect else _DEFAULT_HINT)
            raise KafkaClientError(
                f"cannot connect to Kafka at {settings.bootstrap_servers} over {settings.security_protocol}: {cause}. "
                f"{hint}."
            ) from None
    with closing(client), translate_kafka_errors(settings):
        yield client


@contextmanager
def translate_kafka_errors(settings: Settings) -> Iterator[None]:
    """Raise the errors of both client libraries as `KafkaClientError`."""
    try:
        yield
    except (errors.KafkaError, aiokafka.errors.KafkaError) as error:
        raise KafkaClientError(f"a request to Kafka at {settings.bootstrap_servers} failed: {error}") from None


def create_consumer(
    settings: Settings, on_offset_reset: OffsetResetListener | None = None, **options: Any
) -> AIOKafkaConsumer:
    """Create an aiokafka consumer that reads only committed records and commits only on request.

    Args:
        settings: The connection settings.
        on_offset_reset: Called when an offset is out of range, after a warning is logged.
        **options: Further arguments for `AIOKafkaConsumer`.
    """

    def report_offset_reset(partition: TopicPartition, old_offset: int, new_offset: int) -> None:
        if new_offset > old_offset:
            reason = f"retention removed {new_offset - old_offset:,} offsets before they were read"
        else:
            reason = "the topic was created again or truncated"
        log.warning("%s[%d]: offset %d is out of range: %s", *partition, old_offset, reason)
        if on_offset_reset:
            on_offset_reset(partition, old_offset, new_offset)

    # A busy partition is not fetched again until the long poll for the idle ones returns.
    options.setdefault("fetch_max_wait_ms", 50)
    consumer = AIOKafkaConsumer(
        **get_connection_options(settings),
        enable_auto_commit=False,
        isolation_level="read_committed",
        auto_offset_reset="earliest",
        fetch_max_bytes=8_000_000,
        metadata_max_age_ms=METADATA_MAX_AGE_SECONDS * 1000,
        **options,
    )
    patch_consumer(consumer, report_offset_reset)
    return consumer


def create_group_consumer(settings: Settings, **options: Any) -> AIOKafkaConsumer:
    """Create a member of `settings.consumer_group`. See `create_consumer`."""
    return create_consumer(
        settings,
        group_id=settings.consumer_group,
        session_timeout_ms=settings.session_timeout_ms,
        heartbeat_interval_ms=min(1000, settings.session_timeout_ms // 3),
        **options,
    )


def _create_ssl_context(settings: Settings) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=settings.ssl_ca_location)
    except OSError as error:
        raise SettingsError(
            f"cannot read certificates from {settings.ssl_ca_location} (--ssl-ca-location): {error.strerror}"
        ) from None
    if certificate := settings.ssl_certificate_location:
        key = settings.ssl_key_location
        # With a password of None, OpenSSL would prompt for one on the terminal.
        password = settings.ssl_key_password.get_secret_value() if settings.ssl_key_password else ""
        try:
            context.load_cert_chain(certificate, key, password)
        except OSError as error:
            raise SettingsError(
                f"cannot use the certificate in {certificate} with the key in {key or certificate}: {error.strerror}. "
                "Both must be PEM and belong together, and an encrypted key needs its --ssl-key-password."
            ) from None
    return context


def _get_error_hint(error: BaseException) -> str | None:
    """Return the remedy for a permanent failure, or None for any other."""
    return next((hint for pattern, hint in _ERROR_HINTS.items() if re.search(pattern, str(error))), None)
