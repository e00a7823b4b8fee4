"""Retention and compaction, on a broker that applies both within a second."""

import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import orjson
import pytest
from kafka import KafkaProducer, TopicPartition
from kafka.admin import ConfigResource, ConfigResourceType, OffsetSpec

from mentionflow.kafka.admin import find_retention_problems
from mentionflow.kafka.ordering import Version
from tests.support.kafka_broker import Broker
from tests.support.kafka_fixtures import run_server_or_skip
from tests.support.kafka_harness import FRENCH, Deployment, make_post
from tests.support.servers import wait_until

YEAR_2015_MS = 1_430_000_000_000
DAY_MS = 86_400_000


class FastRetentionBroker(Broker):
    def format_storage(self, *options: str) -> None:
        self.properties |= {"log.retention.check.interval.ms": 300, "log.initial.task.delay.ms": 0}
        super().format_storage(*options)


@pytest.fixture(scope="module")
def fast_retention_broker() -> Iterator[Broker]:
    yield from run_server_or_skip(FastRetentionBroker)


@pytest.fixture
def kafka(fast_retention_broker: Broker, tmp_path: Path) -> Iterator[Deployment]:
    with closing(Deployment(fast_retention_broker.address, tmp_path)) as deployment:
        deployment.create_topic("raw", partitions=1, retention_ms=-1)
        yield deployment
        for worker in deployment.workers:
            print(worker.log)


def get_start_offset(kafka: Deployment, suffix: str) -> int:
    partition = TopicPartition(kafka.get_topic_name(suffix), 0)
    return kafka.admin.list_partition_offsets({partition: OffsetSpec.EARLIEST})[partition].offset


def wait_for_retention_checks(kafka: Deployment) -> None:
    """Wait until the broker has twice dropped an old record, so that one whole check has run since the call."""
    kafka.create_topic("control", partitions=1)
    with KafkaProducer(bootstrap_servers=kafka.address) as producer:
        for count in (1, 2):
            producer.send(kafka.get_topic_name("control"), b"old", timestamp_ms=YEAR_2015_MS).get()
            wait_until(lambda count=count: get_start_offset(kafka, "control") == count, "retention")


def read_config(kafka: Deployment, suffix: str) -> dict[str, str]:
    resource = ConfigResource(ConfigResourceType.TOPIC, kafka.get_topic_name(suffix))
    entries = kafka.admin.describe_configs([resource], config_filter="all")["topic"][resource.name]
    return {name: entry["value"] for name, entry in entries.items()}


def test_worker_backfill_survives_retention(kafka: Deployment) -> None:
    records = [make_post("english"), make_post("french", FRENCH), {"id": "deleted", "deleted": True}, b"not JSON"]
    kafka.send_records(records, timestamp_ms=YEAR_2015_MS)
    kafka.start_process(partitions=1)
    kafka.wait_until_caught_up()
    wait_for_retention_checks(kafka)

    outputs = kafka.read_topic("enriched") + kafka.read_topic("filtered")
    assert [Version.from_output(record).timestamp for record in outputs] == [YEAR_2015_MS] * 6
    (letter,) = kafka.read_topic("dead-letter")
    assert int(dict(letter.headers)["mentionflow.errors.timestamp"]) == YEAR_2015_MS

    # The replayed copy must survive the input topic's retention too.
    kafka.configure_topic("raw", retention_ms=7 * DAY_MS)
    wait_until(lambda: get_start_offset(kafka, "raw") == 4, "retention")
    assert kafka.run_command("replay", "--force").returncode == 0
    assert [record.timestamp > time.time() * 1000 - DAY_MS for record in kafka.read_topic("raw")] == [True]


def test_worker_input_removed_unread_is_counted(kafka: Deployment) -> None:
    first = kafka.start_process()
    kafka.send_records([make_post("read")], timestamp_ms=YEAR_2015_MS)
    kafka.wait_until_caught_up()
    assert first.get_metric("mentionflow_lost_offsets_total") == 0
    assert first.stop() == 0

    kafka.send_records(map(make_post, range(7)), timestamp_ms=YEAR_2015_MS)
    kafka.configure_topic("raw", retention_ms=DAY_MS)
    wait_until(lambda: get_start_offset(kafka, "raw") == 8, "retention")
    kafka.send_records([make_post("retained")])
    second = kafka.start_process()
    kafka.wait_until_caught_up()

    assert {record.key for record in kafka.read_topic("enriched")} == {b"read", b"retained"}
    assert second.get_metric("mentionflow_lost_offsets_total") == 7
    assert [line.split()[2] for line in second.log.splitlines() if "removed 7 offsets" in line] == ["WARNING"]


def test_created_topics_compact_deleted_text_and_keep_tombstone(kafka: Deployment) -> None:
    now = int(time.time() * 1000)
    kafka.send_records([make_post("deleted", "private text")], timestamp_ms=now - 3 * DAY_MS)
    kafka.send_records([{"id": "deleted", "deleted": True}], timestamp_ms=now - 3 * DAY_MS)
    worker = kafka.start_process(partitions=1)
    kafka.wait_until_caught_up()
    assert b"private text" in kafka.read_topic("enriched")[0].value
    # Under Kafka's defaults this write would start no new segment for another four days.
    kafka.send_records([make_post("recent")])
    kafka.wait_until_caught_up()

    wait_until(lambda: len(kafka.read_topic("enriched")) == 2, "compaction")
    contents = [
        (record.key, record.value and orjson.loads(record.value)["content"]) for record in kafka.read_topic("enriched")
    ]
    assert contents == [(b"deleted", None), (b"recent", "hello")]
    for suffix in ("enriched", "filtered"):
        config = read_config(kafka, suffix)
        assert config["cleanup.policy"] == "compact,delete"
        assert int(config["delete.retention.ms"]) >= int(config["retention.ms"])
        assert list(find_retention_problems(suffix, config, is_output=True)) == []
    assert read_config(kafka, "dead-letter")["cleanup.policy"] == "delete"
    assert int(read_config(kafka, "feedback")["max.compaction.lag.ms"]) == DAY_MS
    assert "WARNING mentionflow" not in worker.log


def test_existing_topics_unsafe_config_is_reported_and_unchanged(kafka: Deployment) -> None:
    kafka.create_topic("enriched", cleanup_policy="compact,delete")  # As release 0.1.0 created it.
    kafka.create_topic("filtered")
    kafka.configure_topic("raw", cleanup_policy="compact")
    config = read_config(kafka, "enriched")
    log = kafka.start_process().wait_until_ready().log

    expected = [("delete.retention.ms", "raw"), ("cleanup.policy", "filtered")]
    expected += [("delete.retention.ms", "enriched"), ("max.compaction.lag.ms", "enriched")]
    for name, suffix in expected:
        assert f"{name} of {kafka.get_topic_name(suffix)} is" in log
    assert read_config(kafka, "enriched") == config
