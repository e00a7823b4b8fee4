"""Input topics with compression, transactions, compaction gaps, unusual headers and added partitions."""

import asyncio
import time
from contextlib import closing

import orjson
from aiokafka.record.default_records import _DefaultRecordBatchBuilderPy
from aiokafka.record.memory_records import MemoryRecords
from confluent_kafka import Producer
from kafka import KafkaProducer, TopicPartition

from mentionflow.kafka import clients, reader
from mentionflow.kafka import producer as producer_module
from mentionflow.kafka.patches.aiokafka import _PartitionRecords
from mentionflow.settings import Settings
from tests.support.kafka_harness import MENTIONFLOW, Deployment, make_post
from tests.support.servers import wait_until

CODECS = ("gzip", "lz4", "snappy", "zstd")
HOUR_MS = 3_600_000


class BinaryName(str):
    def encode(self, *_: str) -> bytes:
        return b"\xff\xfe"


def read_keys(kafka: Deployment, suffix: str = "enriched") -> list[str]:
    return sorted(record.key.decode() for record in kafka.read_topic(suffix))


def add_partitions(kafka: Deployment, suffix: str, total: int) -> None:
    topic = kafka.get_topic_name(suffix)
    kafka.admin.create_partitions({topic: total})
    wait_until(lambda: len(kafka.admin.describe_topics([topic])[0]["partitions"]) == total, "the partitions")


def test_worker_reads_all_codecs_and_skips_aborted_records(kafka: Deployment) -> None:
    kafka.start_process().wait_until_ready()
    for codec in CODECS:
        options = {"bootstrap.servers": kafka.address, "transactional.id": kafka.namespace, "compression.type": codec}
        producer = Producer(options)
        producer.init_transactions(60)
        for outcome, end in [("kept", producer.commit_transaction), ("aborted", producer.abort_transaction)]:
            producer.begin_transaction()
            producer.produce(
                kafka.get_topic_name("raw"), orjson.dumps(make_post(f"{outcome}-{codec}", "squeeze " * 50)), partition=0
            )
            producer.flush(60)
            end(60)
    # The broker compresses these, in the framing of the Java client, which is not always librdkafka's.
    for codec in CODECS:
        kafka.configure_topic("raw", compression_type=codec)
        time.sleep(0.3)
        kafka.send_records([make_post(f"java-{codec}", "squeeze " * 30_000)], partition=0)
    kafka.wait_until_caught_up(end=20)
    assert read_keys(kafka) == [f"{outcome}-{codec}" for outcome in ("java", "kept") for codec in CODECS]


def test_worker_reads_compacted_topic_across_gaps(kafka: Deployment) -> None:
    kafka.create_topic("log", 1, cleanup_policy="compact", segment_ms=100, min_cleanable_dirty_ratio=0)
    with KafkaProducer(bootstrap_servers=kafka.address) as producer:
        for version in range(4):
            for name in ("edited", f"once-{version}", "twice" if version < 2 else "edited"):
                producer.send(
                    kafka.get_topic_name("log"), orjson.dumps(make_post(name, f"version {version}")), name.encode()
                )
            producer.flush()
            time.sleep(0.2)
    wait_until(lambda: len(kafka.read_topic("log")) <= 8, "compaction")
    kafka.start_process(input_topic=kafka.get_topic_name("log"))
    kafka.wait_until_caught_up(end=12)
    last = {record.key.decode(): orjson.loads(record.value)["content"][-1] for record in kafka.read_topic("enriched")}
    assert last == {"edited": "3", "twice": "1"} | {f"once-{version}": str(version) for version in range(4)}


def test_fetcher_skips_emptied_transaction_marker() -> None:
    empty, full = (_DefaultRecordBatchBuilderPy(2, 0, 1, 7, 0, 0, 1000) for _ in range(2))
    full.append(0, 0, b"key", b"value", [])
    marker, data = empty.build(), full.build()
    marker[22] |= 0x20  # The attribute of a control batch.
    data[7] = 1  # Its first offset.
    records = _PartitionRecords(
        TopicPartition("t", 0), MemoryRecords(bytes(marker + data)), [], 0, None, None, False, 1
    )
    assert [(record.offset, record.value) for record in records] == [(1, b"value")]


def test_worker_unusual_values_keys_and_headers_are_routed(kafka: Deployment) -> None:
    forum_post = " ".join(f"On day {day} I drove my Nissan to London." for day in range(2600))
    usable = {
        str(2**53 + 1): b'{"id": 9007199254740993, "content": "past a double"}',
        str(10**30): b'{"id": 1%s, "content": "past 64 bits"}' % (b"0" * 30),
        "marked": b'\xef\xbb\xbf{"id": "marked", "content": "with a byte-order mark"}',
        "half": rb'{"id": "half", "content": "cut short \ud83d"}',
        "forum": orjson.dumps(make_post("forum", forum_post)),
    }
    unusable = {
        b'{"id": 1, "content": "caf\xe9"}': b"invalid-utf8",
        b"": b"invalid-json",
        b"[" * 100_000: b"too-deep",
        None: b"missing-id",
    } | dict.fromkeys([b"[]", b'"text"', b"42", b"null"], b"not-an-object")
    producer = Producer({"bootstrap.servers": kafka.address, "compression.type": "zstd", "message.max.bytes": 10**7})
    for value in [*usable.values(), *unusable, orjson.dumps(make_post("huge", "a" * 6_000_000))]:
        producer.produce(kafka.get_topic_name("raw"), value, partition=0)
    assert producer.flush(60) == 0
    kafka.send_records([make_post("before")], partition=1)
    kafka.send_records([make_post("binary"), make_post("beside")], partition=1, headers=[(BinaryName("name"), b"\x00")])
    kafka.start_process([*MENTIONFLOW, "run"])
    kafka.wait_until_caught_up()

    records = {record.key.decode(): record for record in kafka.read_topic("enriched")}
    assert read_keys(kafka) == sorted([*usable, "before", "binary", "beside"])
    assert all(orjson.loads(record.value)["id"] == key for key, record in records.items())
    assert orjson.loads(records["half"].value)["content"] == "cut short \ufffd"
    assert records["binary"].headers[:-1] == [("\ufffd\ufffd", b"\x00")]
    forum = orjson.loads(records["forum"].value)["enrichment"]
    assert (len(forum_post) > 100_000, forum["omitted"], len(forum["entities"]) > 1000) == (True, ["tokens"], True)
    letters = [
        (letter.value, dict(letter.headers)["mentionflow.errors.cause"]) for letter in kafka.read_topic("dead-letter")
    ]
    assert sorted(letters, key=repr) == sorted([*unusable.items(), (b"", b"too-large")], key=repr)


def test_tail_non_utf8_header_name_is_read(kafka: Deployment) -> None:
    kafka.send_records([make_post("before")], partition=0)
    kafka.send_records([make_post("binary"), make_post("beside")], partition=0, headers=[(BinaryName("name"), b"\x00")])
    result = kafka.run_command("tail", "raw", "--no-follow")
    assert [orjson.loads(line)["id"] for line in result.stdout.splitlines()] == ["before", "binary", "beside"]


def test_worker_timestamp_outside_topic_limits_is_adjusted(kafka: Deployment) -> None:
    kafka.create_topic("lenient", message_timestamp_after_max_ms=100 * HOUR_MS)
    kafka.create_topic("enriched", message_timestamp_before_max_ms=10 * HOUR_MS)
    now = int(time.time() * 1000)
    with KafkaProducer(bootstrap_servers=kafka.address) as producer:
        for hours in (-20, -5, 20):
            producer.send(
                kafka.get_topic_name("lenient"), orjson.dumps(make_post(hours)), timestamp_ms=now + hours * HOUR_MS
            ).get()
    kafka.start_process(input_topic=kafka.get_topic_name("lenient"))
    kafka.wait_until_caught_up(end=3)
    hours = {int(record.key): round((record.timestamp - now) / HOUR_MS) for record in kafka.read_topic("enriched")}
    assert hours == {-20: -10, -5: -5, 20: 0}


def test_worker_latest_applies_only_to_first_start(kafka: Deployment) -> None:
    kafka.send_records([make_post("old")], partition=0)
    first = kafka.start_process(auto_offset_reset="latest").wait_until_ready()
    add_partitions(kafka, "raw", 5)
    add_partitions(kafka, "enriched", 4)
    kafka.send_records([make_post("on an added partition")], partition=4)
    kafka.wait_until_caught_up()
    assert first.stop() == 0

    kafka.send_records([make_post("expired"), make_post("kept")], partition=0)
    kafka.admin.delete_records({TopicPartition(kafka.get_topic_name("raw"), 0): 2})
    second = kafka.start_process(auto_offset_reset="latest")
    kafka.wait_until_caught_up()
    assert read_keys(kafka) == ["kept", "on an added partition"]
    assert second.get_metric("mentionflow_lost_offsets_total") == 1


def test_tail_topics_reads_added_partition_from_start(kafka: Deployment, monkeypatch) -> None:
    monkeypatch.setattr(clients, "METADATA_MAX_AGE_SECONDS", 1)
    kafka.send_records([make_post("old")])
    settings = Settings(bootstrap_servers=kafka.address)
    with closing(
        reader.tail_topics(settings, [kafka.get_topic_name("raw")], from_beginning=False, follow=True)
    ) as batches:
        next(batches)
        add_partitions(kafka, "raw", 4)
        kafka.send_records([make_post("new")], partition=3)
        assert [record.key for record in wait_until(lambda: next(batches), "the record")] == [b"new"]


def test_worker_rejected_dead_letter_exits_without_commit(kafka: Deployment) -> None:
    kafka.create_topic("dead-letter", partitions=1, cleanup_policy="compact")
    kafka.send_records([b"not JSON, and without a key"])
    worker = kafka.start_process()
    assert worker.wait() == 1
    assert f"mentionflow: {kafka.get_topic_name('dead-letter')}[0] refused a write" in worker.log
    assert "If the topic is compacted" in worker.log
    assert kafka.sum_committed_offsets() == 0


def test_producer_lowered_retention_is_applied_without_restart(kafka: Deployment, monkeypatch) -> None:
    monkeypatch.setattr(producer_module, "CONFIG_REFRESH_SECONDS", 0.1)
    topic, timestamp = kafka.get_topic_name("raw"), int(time.time() * 1000) - 2 * HOUR_MS

    async def send_until_replaced() -> None:
        async with producer_module.open_producer(Settings(bootstrap_servers=kafka.address), {topic: 10_000}) as sender:
            record = producer_module.ProducerRecord(topic, b"id", b"value", [], timestamp)
            await sender.send_and_wait([record])
            kafka.configure_topic("raw", retention_ms=3 * HOUR_MS)
            while kafka.read_topic("raw")[-1].timestamp == timestamp:
                await asyncio.sleep(0.2)
                await sender.send_and_wait([record])

    asyncio.run(asyncio.wait_for(send_until_replaced(), 60))
    first, *_, last = kafka.read_topic("raw")
    assert (first.timestamp, round((last.timestamp - timestamp) / HOUR_MS)) == (timestamp, 2)
