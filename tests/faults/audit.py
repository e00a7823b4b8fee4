"""Checks the output topics against the load. It reads with librdkafka, which the worker does not read or write with."""

import time
from array import array
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, TopicPartition

from tests.support.kafka_harness import Deployment

from .load import FIRST_ID, Kind, Load

OUTPUTS = ("enriched", "filtered", "dead-letter")
_NO_VALUE = -1
_MAX_AGE_MS = 7 * 86_400_000  # Kafka's default retention.


@dataclass
class Audit:
    """The result of an audit.

    Attributes:
        lost: Records that are on no output topic, deletions that are not on both topics, and output records with a
            timestamp that retention would drop at once.
        misplaced: Records on two topics or the wrong one, or with another record's key, value or original timestamp.
        stale: Posts whose last record is not their last version on one topic and a tombstone on the other.
        repeats: Further copies of a record.
        indexed: The serial numbers that an index of the output must hold.
    """

    lost: int
    misplaced: int
    stale: int
    repeats: int
    indexed: np.ndarray


class _TopicContents:
    """What one output topic holds, by serial number and by post."""

    def __init__(self, kafka: Deployment, suffix: str, load: Load) -> None:
        self.corrupt_count = self.expired_count = 0
        serials, last_serials = array("q"), array("q", [_NO_VALUE]) * load.count
        posts, timestamps = (array("q", column.astype(np.int64).tobytes()) for column in (load.posts, load.timestamps))
        kinds = load.kinds.astype(np.uint8).tobytes()
        is_dead_letter = suffix == "dead-letter"
        value_prefix = b'{"id":%s,"serial":%s,' if is_dead_letter else b'{"id":"%s","serial":%s,'
        timestamp_header = "mentionflow.errors.timestamp" if is_dead_letter else "mentionflow.origin"
        min_timestamp = time.time() * 1000 - _MAX_AGE_MS
        for message in _read_topic(kafka, suffix):
            key, value, headers = message.key(), message.value(), dict(message.headers())
            serial, post = int(headers["serial"]), int(key) - FIRST_ID
            last_serials[post] = _NO_VALUE if value is None else serial
            self.expired_count += message.timestamp()[1] < min_timestamp
            self.corrupt_count += post != posts[serial]
            self.corrupt_count += int(headers[timestamp_header].rpartition(b":")[2]) != timestamps[serial]
            if value is not None:
                self.corrupt_count += not value.startswith(value_prefix % (key, headers["serial"]))
            elif "mentionflow.retraction" in headers:
                self.corrupt_count += kinds[serial] > Kind.FRENCH
                continue
            else:
                self.corrupt_count += kinds[serial] not in (Kind.DELETION, Kind.TOMBSTONE)
            serials.append(serial)
        self.counts = np.bincount(np.array(serials, int), minlength=load.count)
        self.last_serials = np.array(last_serials)


def audit_topics(kafka: Deployment, load: Load) -> Audit:
    enriched, filtered, dead_letters = topics = [_TopicContents(kafka, suffix, load) for suffix in OUTPUTS]
    on_enriched, on_filtered, on_dead_letters = (topic.counts > 0 for topic in topics)
    is_deletion, is_invalid = np.isin(load.kinds, (Kind.DELETION, Kind.TOMBSTONE)), load.kinds == Kind.INVALID
    on_both, on_either = on_enriched & on_filtered, on_enriched | on_filtered
    is_lost = np.where(is_deletion, ~on_both, ~(on_either | on_dead_letters))
    is_misplaced = np.where(is_invalid, on_either, on_dead_letters | (~is_deletion & on_both))

    serials = load.get_last_serials()
    last_serials = np.sort([topic.last_serials[load.posts[serials]] for topic in (enriched, filtered)], axis=0)
    expected = np.where(is_deletion[serials], _NO_VALUE, serials)
    is_current = (last_serials[0] == _NO_VALUE) & (last_serials[1] == expected)
    copy_counts = np.maximum.reduce([enriched.counts, filtered.counts, dead_letters.counts])
    return Audit(
        lost=int(is_lost.sum()) + sum(topic.expired_count for topic in topics),
        misplaced=int(is_misplaced.sum()) + sum(topic.corrupt_count for topic in topics),
        stale=int((~is_current).sum()),
        repeats=int((copy_counts - 1).clip(0).sum()),
        indexed=serials[on_enriched[serials] & ~is_deletion[serials]],
    )


def count_wrong_documents(opensearch: Any, index: str, load: Load, audit: Audit) -> int:
    """Count the posts that are missing from the index, outdated in it, or in it although deleted or filtered."""
    posts, serials = load.posts[audit.indexed], audit.indexed.tolist()
    expected = {str(FIRST_ID + post): serial for post, serial in zip(posts, serials, strict=True)}
    actual = {document_id: document["serial"] for document_id, document in opensearch.get_documents(index).items()}
    return sum(expected.get(document_id) != actual.get(document_id) for document_id in expected.keys() | actual.keys())


def _read_topic(kafka: Deployment, suffix: str) -> Iterator[Any]:
    topic = kafka.get_topic_name(suffix)
    options = {
        "bootstrap.servers": kafka.address,
        "group.id": kafka.get_topic_name("audit"),
        "enable.auto.commit": False,
    }
    options |= {"enable.partition.eof": True, "fetch.wait.max.ms": 20, "fetch.queue.backoff.ms": 5, "log_level": 0}
    with closing(Consumer(options)) as consumer:
        unread = set(consumer.list_topics(topic, 60).topics[topic].partitions)
        consumer.assign([TopicPartition(topic, partition, OFFSET_BEGINNING) for partition in unread])
        received_at = time.monotonic()
        while unread:
            if messages := consumer.consume(5000, timeout=0.1):
                received_at = time.monotonic()
            elif time.monotonic() - received_at > 120:
                raise TimeoutError(f"the audit cannot read {topic}")
            for message in messages:
                if not message.error():
                    yield message
                elif message.error().code() == KafkaError._PARTITION_EOF:
                    unread.discard(message.partition())
