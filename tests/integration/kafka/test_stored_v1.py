"""The topic records that release 0.1.0 stored are read by the worker, `tail`, `replay` and `reprocess`."""

import base64
from contextlib import closing
from pathlib import Path

import orjson
import pytest
from confluent_kafka import Producer

from mentionflow.kafka.ordering import Version
from mentionflow.kafka.replay import Replay
from mentionflow.settings import Settings
from tests.support.kafka_harness import MENTIONFLOW, Deployment

STORED = Path(__file__).parents[2] / "cases" / "stored-v1"
CAUSE_HEADER = "mentionflow.errors.cause"


def decode_bytes(value: str | dict | None) -> bytes | None:
    if isinstance(value, dict):
        return base64.b64decode(value["base64"])
    return None if value is None else value.encode()


def load_records(suffix: str) -> list[dict]:
    return [orjson.loads(line) for line in (STORED / "topics" / f"{suffix}.jsonl").read_bytes().splitlines()]


def restore_topics(kafka: Deployment, *suffixes: str) -> None:
    """Write the stored records to their partitions and offsets, in this deployment's namespace."""
    with closing(Producer({"bootstrap.servers": kafka.address})) as producer:
        for suffix in suffixes:
            kafka.create_topic(suffix, 6, retention_ms=-1, message_timestamp_after_max_ms=2**62)
            for record in load_records(suffix):
                headers = [
                    (name, kafka.get_topic_name("raw").encode() if value == "mentions.raw" else decode_bytes(value))
                    for name, value in record["headers"]
                ]
                key, value = decode_bytes(record["key"]), decode_bytes(record["value"])
                options = {"partition": record["partition"], "timestamp": record["timestamp"], "headers": headers}
                producer.produce(kafka.get_topic_name(suffix), value, key, **options)
        assert producer.flush(60) == 0


@pytest.fixture
def kafka(broker, tmp_path: Path):
    with closing(Deployment(broker.address, tmp_path)) as deployment:
        yield deployment


def get_last_versions(records) -> dict[bytes, tuple | None]:
    """Map each key to its last record's text and status, or to None for a tombstone."""
    values = {key: value and orjson.loads(value) for key, value in records}
    return {
        key: value and (value.get("content", value.get("text")), value["enrichment"]["status"])
        for key, value in values.items()
    }


def test_worker_stored_input_gives_stored_output(kafka: Deployment) -> None:
    restore_topics(kafka, "raw", "enriched", "filtered")
    stored_enriched = {record.key: record for record in kafka.read_topic("enriched")}
    kafka.start_process([*MENTIONFLOW, "run"])
    kafka.wait_until_caught_up()

    for suffix in ("enriched", "filtered"):
        stored = [(decode_bytes(record["key"]), decode_bytes(record["value"])) for record in load_records(suffix)]
        written = [
            (record.key, record.value) for record in kafka.read_topic(suffix) if Version.from_output(record).origin
        ]
        expected, actual = get_last_versions(stored), get_last_versions(written)
        assert {key: actual[key] for key in expected} == expected
        assert all(actual[key] is None for key in actual.keys() - expected.keys())
    for record in kafka.read_topic("enriched"):
        if Version.from_output(record).origin and record.key in stored_enriched:
            assert Version.from_output(record).supersedes(Version.from_output(stored_enriched[record.key]))
    causes = sorted(dict(record.headers)[CAUSE_HEADER].decode() for record in kafka.read_topic("dead-letter"))
    assert causes == sorted(dict(record["headers"])[CAUSE_HEADER] for record in load_records("dead-letter"))


def test_commands_read_stored_topics(kafka: Deployment) -> None:
    restore_topics(kafka, "raw", "enriched", "filtered", "dead-letter")

    def run_tail(*arguments: str) -> list[dict]:
        result = kafka.run_command("tail", *arguments, "--no-follow")
        assert result.returncode == 0, result.stderr
        return [orjson.loads(line) for line in result.stdout.splitlines()]

    for suffix in ("enriched", "filtered"):
        expected = []
        for record in load_records(suffix):
            kind = "retracted" if ["mentionflow.retraction", "moved"] in record["headers"] else "deleted"
            expected.append(orjson.loads(record["value"]) if record["value"] else {"id": record["key"], kind: True})
        assert sorted(run_tail(suffix, "--retractions"), key=repr) == sorted(expected, key=repr)
    stored_causes = sorted(dict(record["headers"])[CAUSE_HEADER] for record in load_records("dead-letter"))
    assert sorted(letter["error"]["cause"] for letter in run_tail("dead-letter")) == stored_causes

    settings = Settings(bootstrap_servers=kafka.address, namespace=kafka.namespace)
    for force, outcome in [(False, "unreadable"), (True, "sent"), (True, "superseded")]:
        replay = Replay(settings, force=force)
        replay.run()
        assert replay.outcome_counts == {(outcome, cause): 1 for cause in stored_causes}
    assert kafka.sum_end_offsets("raw") == len(load_records("raw")) + len(stored_causes)

    # The workers of release 0.1.0 recorded no settings.
    result = kafka.run_command("reprocess", "--since", "2020-01-01")
    assert (result.returncode, kafka.sum_end_offsets("enriched")) == (1, len(load_records("enriched")))
    assert "has recorded no settings" in result.stderr
