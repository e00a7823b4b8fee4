"""The worker's output records."""

import time

import orjson
from confluent_kafka import Producer

from mentionflow.kafka.ordering import ORIGIN_HEADER, is_retraction
from tests.support.kafka_harness import FRENCH, Deployment, make_post

# What the Java client's murmur2 gives for these keys.
JAVA_HASHES = {"21": -973932308, "foobar": -790332482, "a-little-bit-long-string": -985981536, "abc": 479470107}


def read_history(kafka: Deployment, suffix: str, key: bytes) -> list[str | None]:
    """Return the texts of one ID's records, with None for a tombstone."""
    return [
        record.value and orjson.loads(record.value)["content"]
        for record in kafka.read_topic(suffix)
        if record.key == key
    ]


def test_worker_output_is_keyed_by_id_and_keeps_headers_and_timestamp(kafka: Deployment) -> None:
    kafka.create_topic("enriched", partitions=7)
    headers = [("trace", b"\x00\xff"), ("trace", b"again"), ("empty", None)]
    hour_ago = int(time.time() - 3600) * 1000
    producer = Producer({"bootstrap.servers": kafka.address})
    for mention_id in [21, *list(JAVA_HASHES)[1:]]:
        producer.produce(
            kafka.get_topic_name("raw"), orjson.dumps(make_post(mention_id)), headers=headers, timestamp=hour_ago
        )
    assert producer.flush(60) == 0
    kafka.start_process()
    kafka.wait_until_caught_up()

    records = kafka.read_topic("enriched")
    assert {record.key.decode(): record.partition for record in records} == {
        key: (hashed & 0x7FFFFFFF) % 7 for key, hashed in JAVA_HASHES.items()
    }
    for record in records:
        assert (record.headers[:-1], record.headers[-1][0], record.timestamp) == (headers, ORIGIN_HEADER, hour_ago)
        assert orjson.loads(record.value)["id"] == record.key.decode()


def test_worker_edits_and_deletions_keep_order(kafka: Deployment) -> None:
    kafka.send_records([make_post("edited", f"version {number}") for number in range(1200)])
    kafka.send_records(
        [make_post("moved"), make_post("moved", FRENCH), make_post("moved", "back"), make_post("foreign", FRENCH)]
    )
    kafka.send_records([make_post("flagged"), {"id": "flagged", "deleted": True}, make_post("buried")])
    kafka.send_records([None], key=b"buried")
    kafka.start_process()
    kafka.wait_until_caught_up()

    assert read_history(kafka, "enriched", b"edited") == [f"version {number}" for number in range(1200)]
    assert read_history(kafka, "enriched", b"moved") == ["hello", None, "back"]
    assert read_history(kafka, "filtered", b"moved") == [None, FRENCH, None]
    assert read_history(kafka, "enriched", b"foreign") == [None]
    assert sorted(record.key for record in kafka.read_topic("enriched") if is_retraction(record)) == [
        b"foreign",
        b"moved",
    ]
    for key in (b"flagged", b"buried"):
        assert read_history(kafka, "enriched", key) == ["hello", None]
        assert read_history(kafka, "filtered", key) == [None, None]


def test_worker_unusable_record_is_one_dead_letter(kafka: Deployment) -> None:
    causes = {
        b'{"id": "private words': "invalid-json",
        b'{"content": "private words"}': "missing-id",
        b'{"id": 1}': "missing-text",
        b"\xff\xfe": "invalid-utf8",
        b'{"id": 2, "content": "POISON private words"}': "stage-failed",
        None: "invalid-id",
    }
    stamp = int(time.time() - 60) * 1000
    headers = [("trace", b"t"), ("__connect.errors.stage", b"an earlier failure")]
    kafka.send_records(
        [make_post("before"), *causes, make_post("after")],
        key=b"\xff",
        partition=1,
        timestamp_ms=stamp,
        headers=headers,
    )
    worker = kafka.start_process()
    kafka.wait_until_caught_up()

    assert {record.key for record in kafka.read_topic("enriched")} == {b"before", b"after"}
    letters = kafka.read_topic("dead-letter")
    assert [letter.value for letter in letters] == list(causes)
    for offset, (letter, cause) in enumerate(zip(letters, causes.values(), strict=True), start=1):
        report = {name.removeprefix("__connect.errors."): value.decode() for name, value in letter.headers}
        assert len(report) == len(letter.headers)
        assert (letter.key, letter.timestamp, report["trace"]) == (b"\xff", stamp, "t")
        assert (report["topic"], report["partition"], report["offset"]) == (
            kafka.get_topic_name("raw"),
            "1",
            str(offset),
        )
        assert report["stage"] == ("scripted" if cause == "stage-failed" else "parse")
        assert report["mentionflow.errors.cause"] == cause
        assert report["exception.message"]
        assert worker.get_metric("mentionflow_dead_letters_total", cause=cause) == 1
    assert "private words" not in worker.log


def test_worker_large_output_omits_tokens_or_is_dead_letter(kafka: Deployment) -> None:
    kafka.create_topic("enriched", max_bytes=20_000)
    kafka.create_topic("dead-letter", max_bytes=50_000)
    kafka.send_records(
        [
            make_post("wordy", "I live in London. " + "a " * 3000),
            make_post("long", "a" * 30_000),
            make_post("huge", "a" * 90_000),
            make_post("small"),
        ]
    )
    kafka.send_records([make_post("k" * 60_000)])
    kafka.send_records([make_post(number) for number in range(1000)])
    kafka.start_process()
    kafka.wait_until_caught_up()

    enriched = {record.key: orjson.loads(record.value)["enrichment"] for record in kafka.read_topic("enriched")}
    assert len(enriched) == 1002
    wordy = enriched[b"wordy"]
    assert (wordy["tokens"], wordy["omitted"], wordy["entities"][0]["text"]) == ([], ["tokens"], "London")
    assert all(enriched[b"%d" % number]["tokens"] for number in range(1000))
    assert "omitted" not in enriched[b"small"]
    letters = {letter.key: letter for letter in kafka.read_topic("dead-letter")}
    omitted = {key: dict(letter.headers).get("mentionflow.errors.omitted") for key, letter in letters.items()}
    assert omitted == {b"long": None, b"huge": b"value", None: b"value,key,headers"}
    assert letters[b"long"].value == orjson.dumps(make_post("long", "a" * 30_000))
    assert all("__connect.errors.offset" in dict(letter.headers) for letter in letters.values())


def test_worker_lowered_size_limit_loses_nothing(kafka: Deployment) -> None:
    worker = kafka.start_process().wait_until_ready()
    kafka.configure_topic("enriched", max_message_bytes=30_000)
    time.sleep(1)  # The broker applies the change a moment after it answers.
    kafka.send_records([make_post("wordy", "a " * 3000), make_post("small")])
    kafka.wait_until_caught_up()

    enriched = {record.key: orjson.loads(record.value)["enrichment"] for record in kafka.read_topic("enriched")}
    assert enriched.keys() == {b"wordy", b"small"}
    assert enriched[b"wordy"]["omitted"] == ["tokens"]
    assert worker.stop() == 0


def test_worker_wrapped_tombstone_key_deletes_and_binary_key_is_dead_letter(kafka: Deployment) -> None:
    binary_key = b"\0\0\0\0\x07\x04q1"
    kafka.send_records([make_post("q1")], partition=0)
    for key in (b'"q1"', binary_key):
        kafka.send_records([None], key=key, partition=0)
    kafka.start_process()
    kafka.wait_until_caught_up()

    assert read_history(kafka, "enriched", b"q1") == ["hello", None]
    (letter,) = kafka.read_topic("dead-letter")
    assert (letter.key, dict(letter.headers)["mentionflow.errors.cause"]) == (binary_key, b"invalid-id")
