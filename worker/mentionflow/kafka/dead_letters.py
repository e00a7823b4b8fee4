"""Dead letters: unusable records, with the error headers that Kafka Connect gives its own."""

import re
import traceback
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from aiokafka import ConsumerRecord

from mentionflow.errors import InvalidMention
from mentionflow.kafka.ordering import Header
from mentionflow.kafka.producer import ProducerRecord
from mentionflow.settings import Settings

CONNECT_HEADER_PREFIX = "__connect.errors."
MENTIONFLOW_HEADER_PREFIX = "mentionflow.errors."
MIN_MESSAGE_BYTES = 4096
"""A topic with this `max.message.bytes` accepts any dead letter that is reduced to its error headers."""

_MAX_HEADER_BYTES = 500
_OMITTED_HEADER = MENTIONFLOW_HEADER_PREFIX + "omitted"
_TIMESTAMP_HEADER = MENTIONFLOW_HEADER_PREFIX + "timestamp"
_INTEGER_PATTERN = re.compile(r"[0-9]{1,18}")


class DeadLetter(NamedTuple):
    """A parsed dead letter.

    Attributes:
        original: The failed record, with its original position, timestamp and headers.
        cause: The error code.
        is_complete: False if the value was omitted, because of its size or because it holds a private post.
    """

    original: ConsumerRecord
    cause: str
    is_complete: bool


def get_error_cause(error: Exception) -> str:
    """Return a fixed error code, which is safe for logs and metric labels. The message may quote the mention."""
    return error.cause if isinstance(error, InvalidMention) else "stage-failed"


def build_dead_letter(
    record: ConsumerRecord, stage: str, error: Exception, settings: Settings, limit: int, omit_value: bool = False
) -> ProducerRecord:
    """Build the dead letter for `record`.

    Args:
        record: The record that failed.
        stage: The name of the stage in which it failed.
        error: The exception that the stage raised.
        settings: Provides the dead-letter topic and the consumer group.
        limit: The dead-letter topic's `max.message.bytes`. To fit, the value is omitted, and then the key and the
            original headers. The error headers always stay.
        omit_value: Whether to omit the value even if it fits. `replay` then reads it from the original.
    """
    fields = {
        "topic": record.topic,
        "partition": record.partition,
        "offset": record.offset,
        "connector.name": settings.consumer_group,
        "task.id": 0,
        "stage": stage,
        "class.name": "mentionflow",
        "exception.class.name": f"{type(error).__module__}.{type(error).__qualname__}",
        "exception.message": error,
        "exception.stacktrace": "".join(traceback.format_tb(error.__traceback__, limit=-2)),
    }
    error_headers = [(CONNECT_HEADER_PREFIX + name, _encode_header_value(value)) for name, value in fields.items()]
    error_headers.append((MENTIONFLOW_HEADER_PREFIX + "cause", get_error_cause(error).encode()))
    # The dead letter's own timestamp may be replaced, by the producer or by LogAppendTime.
    error_headers.append((_TIMESTAMP_HEADER, _encode_header_value(max(record.timestamp or 0, 0))))
    # A record that was replayed and failed again carries only its latest error headers.
    headers = [*_strip_error_headers(record.headers), *error_headers]

    letter = ProducerRecord(settings.dead_letter_topic, record.key, record.value, headers, record.timestamp)
    if omit_value or letter.get_size() > limit:
        # Empty rather than null: if it were replayed, a null value would delete the mention.
        letter = letter._replace(value=b"", headers=[*letter.headers, (_OMITTED_HEADER, b"value")])
    if letter.get_size() > limit:
        letter = letter._replace(key=None, headers=[*error_headers, (_OMITTED_HEADER, b"value,key,headers")])
    return letter


def parse_dead_letter(record: ConsumerRecord) -> DeadLetter | None:
    """Invert `build_dead_letter`. Return None if `record` has no valid topic, partition and offset headers."""
    headers = {name: (value or b"").decode(errors="replace") for name, value in record.headers}
    topic, partition, offset = (
        headers.get(CONNECT_HEADER_PREFIX + name, "") for name in ("topic", "partition", "offset")
    )
    if not (topic and _INTEGER_PATTERN.fullmatch(partition) and _INTEGER_PATTERN.fullmatch(offset)):
        return None
    timestamp = headers.get(_TIMESTAMP_HEADER, "")  # Release 0.1.0 did not write it.
    original = replace(
        record,
        topic=topic,
        partition=int(partition),
        offset=int(offset),
        timestamp=int(timestamp) if _INTEGER_PATTERN.fullmatch(timestamp) else record.timestamp,
        headers=_strip_error_headers(record.headers),
    )
    cause = headers.get(MENTIONFLOW_HEADER_PREFIX + "cause", "unknown")
    return DeadLetter(original, cause, is_complete=_OMITTED_HEADER not in headers)


def _strip_error_headers(headers: Iterable[Header]) -> list[Header]:
    prefixes = (CONNECT_HEADER_PREFIX, MENTIONFLOW_HEADER_PREFIX)
    return [header for header in headers if not header[0].startswith(prefixes)]


def _encode_header_value(value: object) -> bytes:
    return str(value).encode(errors="replace")[:_MAX_HEADER_BYTES].decode(errors="ignore").encode()
