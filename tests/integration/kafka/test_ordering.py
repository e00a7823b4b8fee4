"""The last usable record of an ID decides on both output topics, whatever the timestamps say."""

import time

import orjson

from mentionflow.kafka.ordering import ORIGIN_HEADER, RETRACTION_HEADER, Position, Version, is_retraction
from tests.support.kafka_harness import FRENCH, Deployment, make_post
from tests.support.servers import wait_until

NOW = int(time.time() * 1000)


def read_last_records(kafka: Deployment, suffix: str) -> dict:
    return {record.key.decode(): record for record in kafka.read_topic(suffix)}


def get_content(record) -> str | None:
    if record.value is None:
        return "retracted" if is_retraction(record) else "deleted"
    return orjson.loads(record.value)["content"]


def test_worker_edit_after_restart_retracts_earlier_version(kafka: Deployment) -> None:
    for suffix in ("enriched", "filtered"):
        kafka.create_topic(suffix, message_timestamp_type="LogAppendTime")
    kafka.send_records(
        [make_post("to-french"), make_post("to-english", FRENCH), make_post("deleted")], partition=0, timestamp_ms=NOW
    )
    first = kafka.start_process()
    kafka.wait_until_caught_up()
    assert first.stop() == 0
    earlier = read_last_records(kafka, "enriched")

    forged = [(ORIGIN_HEADER, b"x:0:0:0"), RETRACTION_HEADER]
    edits = [make_post("to-french", FRENCH), make_post("to-english"), {"id": "deleted", "deleted": True}]
    kafka.send_records(edits, partition=0, timestamp_ms=NOW - 1, headers=forged)
    kafka.start_process()
    kafka.wait_until_caught_up()

    enriched, filtered = read_last_records(kafka, "enriched"), read_last_records(kafka, "filtered")
    assert {key: (get_content(enriched[key]), get_content(filtered[key])) for key in enriched} == {
        "to-french": ("retracted", FRENCH),
        "to-english": ("hello", "retracted"),
        "deleted": ("deleted", "deleted"),
    }
    topic_id = Version.from_output(earlier["deleted"]).origin.topic
    for offset, key in enumerate(["to-french", "to-english", "deleted"], start=3):
        for record in (enriched[key], filtered[key]):
            assert Version.from_output(record).origin == Position(topic_id, 0, offset, NOW - 1)
            assert Version.from_output(record).supersedes(Version.from_output(earlier[key]))

    def run_tail(*arguments: str) -> list[dict]:
        lines = kafka.run_command("tail", "--no-follow", *arguments).stdout.splitlines()
        return [record for record in map(orjson.loads, lines) if "content" not in record]

    assert run_tail() == [{"id": "deleted", "deleted": True}]
    assert sorted(run_tail("--retractions"), key=repr) == [
        {"id": "deleted", "deleted": True},
        {"id": "to-english", "retracted": True},
        {"id": "to-french", "retracted": True},
    ]


def test_worker_recreated_input_topic_supersedes_old_offsets(kafka: Deployment) -> None:
    kafka.send_records([make_post("mention", f"version {number}") for number in range(5)], partition=0)
    worker = kafka.start_process(session_timeout_ms=45_000)
    kafka.wait_until_caught_up()
    earlier = Version.from_output(kafka.read_topic("enriched")[-1])

    with worker.freeze_process():  # It then sees only that its offset is out of range, and no rebalance.
        kafka.admin.delete_topics([kafka.get_topic_name("raw")])
        wait_until(lambda: kafka.get_topic_name("raw") not in kafka.admin.list_topics(), "the topic's deletion")
        kafka.create_topic("raw")
        kafka.send_records([{"id": "mention", "deleted": True}], partition=0)
    wait_until(lambda: worker.check_alive() and kafka.sum_end_offsets("enriched") == 6, "the tombstone")

    deletion = Version.from_output(kafka.read_topic("enriched")[-1])
    assert (deletion.origin.offset, earlier.origin.offset) == (0, 4)
    assert deletion.supersedes(earlier)
    assert worker.get_metric("mentionflow_lost_offsets_total") == 0
