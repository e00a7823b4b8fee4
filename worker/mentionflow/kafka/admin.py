"""Topic and group administration: creates missing topics, checks existing ones, and reads their metadata.

Keeps the timestamps of written records within what their topic accepts and retains.

A broker rejects a whole batch for one timestamp outside `message.timestamp.*.max.ms`, and its retention counts from
the records' timestamps. The original timestamp stays in the origin header, or in a dead letter's error headers.
"""

import logging
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self

from aiokafka import AIOKafkaClient
from aiokafka.errors import KafkaError
from aiokafka.protocol.admin import DescribeConfigsRequest
from kafka import KafkaAdminClient, KafkaConsumer, OffsetAndMetadata, TopicPartition, errors
from kafka.admin import ConfigResource, ConfigResourceType
from xxhash import xxh32_hexdigest

from mentionflow.errors import KafkaClientError
from mentionflow.kafka.clients import connect
from mentionflow.settings import Settings

log = logging.getLogger(__name__)

DEFAULT_MAX_MESSAGE_BYTES = 1_048_588
"""Kafka's default for `max.message.bytes`."""

_DAY_MS = 86_400_000
# Longer than any usual retention.ms, which then removes tombstones and values alike.
_DELETE_RETENTION_MS = 365 * _DAY_MS
_COMPACTION_LAG_MS = _DAY_MS
_MAX_ACCEPTED_COMPACTION_LAG_MS = 7 * _DAY_MS
_CONFIG_NAMES = ["max.message.bytes", "cleanup.policy", "retention.ms", "delete.retention.ms", "max.compaction.lag.ms"]

type SizeLimits = dict[str, int]
"""The `max.message.bytes` of each topic that a client writes to."""


def get_output_topics(settings: Settings) -> list[str]:
    """Return the names of the enriched, filtered and dead-letter topics."""
    return [settings.output_topic, settings.filtered_topic, settings.dead_letter_topic]


def prepare_topics(settings: Settings, outputs: Sequence[str], others: Sequence[str] = ()) -> SizeLimits:
    """Create missing topics, and log a warning for each unsafe setting of the input, enriched and filtered topics.

    Args:
        settings: The connection and the topic names. The input topic is always prepared.
        outputs: The topics that the caller writes to.
        others: Further topics that must exist.

    Returns:
        The size limit of each topic in `outputs`.

    Raises:
        KafkaClientError: A topic is missing and cannot be created, or the user has no access to it.
    """
    topics = list(dict.fromkeys([settings.input_topic, *outputs, *others]))
    with connect(KafkaAdminClient, settings) as admin:
        _create_missing_topics(admin, settings, topics)
        configs = _read_topic_configs(admin, topics)
    for topic, config in configs.items():
        is_output = topic in (settings.output_topic, settings.filtered_topic)
        if is_output or topic == settings.input_topic:
            for problem in find_retention_problems(topic, config, is_output):
                log.warning("%s", problem)
    return _get_size_limits(configs, outputs)


def prepare_changelog_topics(settings: Settings, topics: Sequence[str]) -> SizeLimits:
    """Create the catalog or feedback topic if it is missing, warn if it is not compacted, and return size limits."""
    with connect(KafkaAdminClient, settings) as admin:
        _create_missing_topics(admin, settings, topics)
        configs = _read_topic_configs(admin, topics)
    for topic, config in configs.items():
        if (policy := config["cleanup.policy"]) != "compact":
            log.warning("%s will lose old records: set its cleanup.policy to compact, not %s", topic, policy)
    return _get_size_limits(configs, topics)


def find_retention_problems(topic: str, config: Mapping[str, str], is_output: bool) -> Iterator[str]:
    """Yield a message for each setting that lets a reader miss a deletion, or keeps deleted text for too long.

    Args:
        topic: The topic's name.
        config: The topic's effective configuration. A setting that is absent is not checked.
        is_output: Whether it is the enriched or the filtered topic. The input topic need not be compacted.
    """
    if "compact" not in config["cleanup.policy"]:
        if is_output:
            yield (
                f"cleanup.policy of {topic} is {config['cleanup.policy']}, so deleted text stays until retention "
                f"removes it. Set {_format_config(_get_output_config())}"
            )
        return
    required_ms = int(min(get_retention_ms(config), _DELETE_RETENTION_MS))
    if (tombstone_ms := int(config.get("delete.retention.ms", required_ms))) < required_ms:
        yield (
            f"delete.retention.ms of {topic} is {tombstone_ms}, so a reader that is further behind misses deletions. "
            f"Set delete.retention.ms={required_ms} or more"
        )
    if is_output and (lag_ms := int(config.get("max.compaction.lag.ms", 0))) > _MAX_ACCEPTED_COMPACTION_LAG_MS:
        yield (
            f"max.compaction.lag.ms of {topic} is {lag_ms}, so deleted text can wait that long for compaction. "
            f"Set max.compaction.lag.ms={_COMPACTION_LAG_MS}"
        )


def get_retention_ms(config: Mapping[str, str]) -> float:
    """Return the age at which a topic with this configuration drops a record, or infinity if it never does."""
    retention_ms = int(config.get("retention.ms", -1))
    return retention_ms if retention_ms >= 0 and "delete" in config.get("cleanup.policy", "delete") else math.inf


def list_partitions(admin: KafkaAdminClient, topics: Sequence[str]) -> list[TopicPartition]:
    """Return the partitions of `topics`.

    Raises:
        KafkaClientError: A topic does not exist, or the user has no access to it.
    """
    return [
        TopicPartition(topic["name"], partition["partition_index"])
        for topic in _describe_existing_topics(admin, topics)
        for partition in topic["partitions"]
    ]


def find_missing_topics(admin: KafkaAdminClient, topics: Sequence[str]) -> list[str]:
    """Return those of `topics` that do not exist.

    Raises:
        KafkaClientError: The user has no access to one of them.
    """
    return _select_missing_topics(admin.describe_topics(list(topics)), topics)


def read_topic_id(settings: Settings, topic: str, **client_options: Any) -> str:
    """Return a short ID for origin headers, which changes when `topic` is deleted and created again.

    It is a hash of the name and of Kafka's topic ID. Brokers older than 2.8 have no topic IDs.
    """
    with connect(KafkaAdminClient, settings, **client_options) as admin:
        (description,) = _describe_existing_topics(admin, [topic])
    return xxh32_hexdigest(f"{topic}:{description.get('topic_id')}".encode())


def start_new_group_at_end(settings: Settings, topic: str, group: str) -> None:
    """Commit the end offsets of `topic` for `group`, if the group has no committed offset for it.

    A client's own `latest` policy would also skip the first records of an added partition, and the rest of a
    partition whose committed offset is out of range.
    """
    with connect(KafkaAdminClient, settings) as admin:
        partitions = list_partitions(admin, [topic])
    options = {"group_id": group, "enable_auto_commit": False, "isolation_level": "read_committed"}
    with connect(KafkaConsumer, settings, **options) as consumer:
        consumer.assign(partitions)
        if all(consumer.committed(partition, timeout_ms=60_000) is None for partition in partitions):
            end_offsets = consumer.end_offsets(partitions)
            offsets = {partition: OffsetAndMetadata(offset) for partition, offset in end_offsets.items()}
            with suppress(errors.CommitFailedError):  # Another worker has committed them and joined the group.
                consumer.commit(offsets, timeout_ms=60_000)


def _create_missing_topics(admin: KafkaAdminClient, settings: Settings, topics: Sequence[str]) -> None:
    """Create the topics that do not exist, if `create_topics` allows it. An existing topic is never changed."""
    missing = find_missing_topics(admin, topics)
    if not missing:
        return
    if not settings.create_topics:
        raise KafkaClientError(f"missing topics: {', '.join(missing)}. Create them, or allow --create-topics.")
    requested = {topic: _get_topic_options(settings, topic) for topic in missing}
    for result in admin.create_topics(requested, raise_errors=False)["topics"]:
        error = errors.for_code(result["error_code"])
        if error is errors.NoError:
            log.info("Created the topic %s", result["name"])
        elif error is not errors.TopicAlreadyExistsError:  # Workers that start together race to create it.
            raise KafkaClientError(
                f"cannot create topic {result['name']}: {result['error_message'] or error.__name__}. "
                f"Ask the cluster's administrator for these topics: {', '.join(missing)}."
            )
    admin.wait_for_topics(missing)


def _get_topic_options(settings: Settings, topic: str) -> dict[str, Any]:
    if topic in (settings.catalog_topic, settings.feedback_topic):
        # A withdrawn correction holds the text of a post.
        config = {"cleanup.policy": "compact", "max.compaction.lag.ms": str(_COMPACTION_LAG_MS)}
        return {"num_partitions": 1, "configs": config}
    is_output = topic in (settings.output_topic, settings.filtered_topic)
    return {"num_partitions": settings.partitions, "configs": _get_output_config() if is_output else {}}


def _get_output_config() -> dict[str, str]:
    return {
        "cleanup.policy": "compact,delete",
        "delete.retention.ms": str(_DELETE_RETENTION_MS),
        "max.compaction.lag.ms": str(_COMPACTION_LAG_MS),
    }


def _format_config(config: Mapping[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in config.items())


def _describe_existing_topics(admin: KafkaAdminClient, topics: Sequence[str]) -> list[dict[str, Any]]:
    descriptions: list[dict[str, Any]] = admin.describe_topics(list(topics))
    if missing := _select_missing_topics(descriptions, topics):
        raise KafkaClientError(f"there is no topic {missing[0]}: check its name, or start `mentionflow run` first")
    return descriptions


def _select_missing_topics(descriptions: Sequence[Mapping[str, Any]], topics: Sequence[str]) -> list[str]:
    topic_errors = {topic["name"]: errors.for_code(topic["error_code"]) for topic in descriptions}
    if forbidden := [topic for topic in topics if topic_errors[topic] is errors.TopicAuthorizationFailedError]:
        raise KafkaClientError(f"this user has no access to {', '.join(forbidden)}. Ask the cluster's administrator.")
    missing_errors = (errors.UnknownTopicOrPartitionError, errors.InvalidTopicError)
    return [topic for topic in topics if topic_errors[topic] in missing_errors]


def _read_topic_configs(admin: KafkaAdminClient, topics: Sequence[str]) -> dict[str, dict[str, str]]:
    """Return the effective configuration of each topic that the user may describe."""
    resources = [ConfigResource(ConfigResourceType.TOPIC, topic, _CONFIG_NAMES) for topic in topics]
    try:
        described = admin.describe_configs(resources, config_filter="all").get("topic", {})
    except errors.KafkaError as error:
        log.info("Assuming the default topic configuration: DescribeConfigs failed with %s", type(error).__name__)
        return {}
    return {
        topic: {"cleanup.policy": "delete"} | {name: entry["value"] for name, entry in entries.items()}
        for topic, entries in described.items()
        if entries
    }


def _get_size_limits(configs: Mapping[str, Mapping[str, str]], topics: Sequence[str]) -> SizeLimits:
    return {topic: int(configs.get(topic, {}).get("max.message.bytes", DEFAULT_MAX_MESSAGE_BYTES)) for topic in topics}


_TOPIC_RESOURCE_TYPE = 2
_BEFORE, _AFTER, _DIFFERENCE = (f"message.timestamp.{name}.max.ms" for name in ("before", "after", "difference"))
_TIMESTAMP_CONFIG_NAMES = [_BEFORE, _AFTER, _DIFFERENCE, "retention.ms", "cleanup.policy"]
_UNLIMITED_MS = 2**63
_HOUR_MS = 3_600_000
# The broker validates a write when it arrives, which after retries is up to two minutes later.
_RETRY_MARGIN_MS = 150_000


class TimestampLimits(NamedTuple):
    """A topic's limits on timestamps. The defaults apply to a topic whose configuration the user may not describe.

    Attributes:
        before_ms: The greatest age that the topic accepts.
        after_ms: How far in the future a timestamp may be. At most an hour, Kafka 4's default, because a future
            timestamp delays the retention and compaction of its whole segment.
        retention_ms: The age at which the topic drops a record.
    """

    before_ms: int = _UNLIMITED_MS
    after_ms: int = _HOUR_MS
    retention_ms: int = _HOUR_MS

    @classmethod
    def from_config(cls, config: Mapping[str, str]) -> Self:
        """Read the limits from a topic's effective configuration."""
        difference_ms = int(config.get(_DIFFERENCE, _UNLIMITED_MS))  # Before Kafka 4, it could stand for both.
        before_ms, after_ms = (min(difference_ms, int(config.get(name, _UNLIMITED_MS))) for name in (_BEFORE, _AFTER))
        retention_ms = min(get_retention_ms({"retention.ms": str(_HOUR_MS), **config}), _UNLIMITED_MS)
        return cls(before_ms, min(after_ms, _HOUR_MS), int(retention_ms))

    def get_safe_range(self) -> range:
        """Return the timestamps that the topic accepts now, and retains for at least half of its retention."""
        now = int(time.time() * 1000)
        max_age_ms = min(max(self.before_ms - _RETRY_MARGIN_MS, self.before_ms // 2), self.retention_ms // 2)
        return range(max(0, now - max_age_ms), now + self.after_ms)

    def adjust_timestamp(self, timestamp: int | None) -> int | None:
        """Return the timestamp to write for a record that has `timestamp`, or None for the current time."""
        safe_range = self.get_safe_range()
        if timestamp is None or not 0 <= timestamp < safe_range.stop:
            return None
        if timestamp < time.time() * 1000 - self.retention_ms // 2:
            return None
        return max(timestamp, safe_range.start)


async def read_timestamp_limits(client: AIOKafkaClient, topics: Iterable[str]) -> dict[str, TimestampLimits]:
    """Return the limits of each of `topics` whose configuration can be read at the moment."""
    request = DescribeConfigsRequest([(_TOPIC_RESOURCE_TYPE, topic, _TIMESTAMP_CONFIG_NAMES) for topic in topics])
    try:
        response = await client.send(client.get_random_node(), request)
    except KafkaError:
        return {}
    return {
        topic: TimestampLimits.from_config({name: value for name, value, *_ in entries})
        for *_, topic, entries in response.resources
        if entries
    }
