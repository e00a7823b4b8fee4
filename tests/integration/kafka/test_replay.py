"""`mentionflow replay` sends only the dead letters that no later record supersedes."""

import time
from collections import Counter
from contextlib import closing

import orjson
import pytest
from confluent_kafka import Producer
from kafka import TopicPartition

from mentionflow.kafka import replay as replay_module
from mentionflow.kafka.dead_letters import build_dead_letter
from mentionflow.kafka.group_settings import read_worker_snapshots
from mentionflow.kafka.ordering import ORIGIN_HEADER
from mentionflow.kafka.replay import Replay
from mentionflow.settings import Settings
from tests.support.kafka_harness import Deployment, make_post
from tests.support.servers import wait_until

HOUR_AGO = int(time.time() - 3600) * 1000


@pytest.fixture
def settings(kafka: Deployment) -> Settings:
    kafka.create_topic("dead-letter")
    kafka.create_topic("enriched")
    return Settings(bootstrap_servers=kafka.address, namespace=kafka.namespace)


def write_dead_letters(kafka: Deployment, settings: Settings, suffix: str = "raw", limit: int = 100_000) -> None:
    """Write a dead letter for every record of the topic, twice, as a worker that was killed might."""
    with closing(Producer({"bootstrap.servers": kafka.address})) as producer:
        for record in kafka.read_topic(suffix) * 2:
            topic, key, value, headers, timestamp = build_dead_letter(record, "ner", ValueError(), settings, limit)
            producer.produce(topic, value, key, headers=headers, timestamp=timestamp)
        assert producer.flush(60) == 0


def run_replay(settings: Settings, **options: object) -> dict[str, int]:
    replay = Replay(settings, **options)
    replay.run()
    return {outcome: count for (outcome, _), count in replay.outcome_counts.items()}


def test_replay_sends_letters_once_with_worker_settings(kafka: Deployment) -> None:
    headers = [("trace", b"\xff"), ("trace", None)]
    with closing(Producer({"bootstrap.servers": kafka.address})) as producer:
        for value in (b'{"id": 1, "body": "hello"}', b"junk"):
            producer.produce(kafka.get_topic_name("raw"), value, headers=headers, timestamp=HOUR_AGO)
        assert producer.flush(60) == 0
    first = kafka.start_process()
    kafka.wait_until_caught_up()
    assert first.stop() == 0

    kafka.start_process(fields="content=body")
    settings = Settings(bootstrap_servers=kafka.address, namespace=kafka.namespace)
    wait_until(lambda: all("fields" in item.values for item in read_worker_snapshots(settings)), "the worker's commit")
    reports = [kafka.run_command("replay"), kafka.run_command("replay", "--fields", "content=body")]
    assert [report.returncode for report in reports] == [0, 0]
    assert "Sent 1 (1 missing-text) from" in reports[0].stderr
    assert "Left out 1 (1 invalid-json) that still hold no mention" in reports[0].stderr
    assert "Sent 0 from" in reports[1].stderr
    kafka.wait_until_caught_up()
    (record,) = kafka.read_topic("enriched")
    assert (record.key, record.headers[:-1], record.timestamp) == (b"1", headers, HOUR_AGO)


def test_replay_skips_superseded_dead_letters(kafka: Deployment, settings: Settings) -> None:
    kafka.send_records([make_post("other-partition", "earlier")], partition=2, timestamp_ms=HOUR_AGO)
    names = ["edited", "flagged", "tombstoned", "other-partition", "untouched", "twice"]
    kafka.send_records([*map(make_post, names), make_post("twice", "second")], partition=0, key=b"no id")
    write_dead_letters(kafka, settings)
    kafka.send_records([make_post("edited", "newer"), {"id": "flagged", "deleted": True}], partition=0)
    kafka.send_records([None], key=b"tombstoned", partition=0)
    kafka.send_records([make_post("other-partition", "newer")], partition=1)

    assert run_replay(settings, causes=["invalid-json"]) == {}
    assert run_replay(settings, dry_run=True) == run_replay(settings) == {"sent": 2, "superseded": 6}
    assert run_replay(settings) == {"superseded": 8}
    copies = [orjson.loads(record.value) for record in kafka.read_topic("raw") if record.offset >= 10]
    assert copies == [make_post("untouched"), make_post("twice", "second")]


@pytest.mark.parametrize(("partition", "expected"), [(0, [False, True, False, True]), (1, [False, False, True])])
def test_replay_concurrent_deletion_stays_last(
    kafka: Deployment, settings: Settings, monkeypatch, partition: int, expected: list[bool]
) -> None:
    kafka.send_records([make_post("late")], partition=0)
    write_dead_letters(kafka, settings)
    select_candidates = replay_module._TopicReplay._select_candidates

    def delete_and_select(*arguments: object, **options: object) -> object:
        kafka.send_records([None], key=b"late", partition=partition)
        return select_candidates(*arguments, **options)

    monkeypatch.setattr(replay_module._TopicReplay, "_select_candidates", delete_and_select)
    assert run_replay(settings) == {"sent": 1}
    assert [record.value is None for record in kafka.read_topic("raw") if record.partition == 0] == expected


def test_replay_omitted_value_is_fetched_from_input(kafka: Deployment, settings: Settings) -> None:
    large = [make_post(name, "a" * 50_000) for name in ("removed", "retained")]
    kafka.send_records([make_post("expired"), b"junk", *large], partition=0)
    write_dead_letters(kafka, settings, limit=10_000)
    kafka.admin.delete_records({TopicPartition(kafka.get_topic_name("raw"), 0): 3})

    assert run_replay(settings) == {"expired": 1, "unreadable": 1, "lost": 1, "sent": 1}
    assert run_replay(settings, force=True) == {"sent": 2, "lost": 1, "superseded": 1}
    assert run_replay(settings, force=True) == {"lost": 1, "superseded": 3}
    copies = {record.value for record in kafka.read_topic("raw") if record.offset > 3}
    assert copies == {orjson.dumps(large[1]), orjson.dumps(make_post("expired")), b"junk"}


def test_replay_page_sends_only_unchanged_posts(kafka: Deployment, settings: Settings) -> None:
    page = [
        {"id": name, "content": "<p>hello</p>", "account": {"acct": "nobody"}, "visibility": "public"}
        for name in ("1", "2")
    ]
    kafka.send_records([orjson.dumps(page)], partition=0)
    write_dead_letters(kafka, settings)
    kafka.send_records([None], key=b"1", partition=0)
    assert run_replay(settings.model_copy(update={"format": "mastodon"})) == {"sent": 1}
    assert [record.key for record in kafka.read_topic("raw")] == [None, b"1", b"mastodon:2"]


def test_replay_indexer_letters_return_to_enriched_topic(kafka: Deployment, settings: Settings) -> None:
    with closing(Producer({"bootstrap.servers": kafka.address})) as producer:
        for key in (b"refused", b"deleted"):
            producer.produce(kafka.get_topic_name("enriched"), b"{}", key, partition=0)
        producer.flush(60)
        write_dead_letters(kafka, settings, "enriched")
        producer.produce(kafka.get_topic_name("enriched"), None, b"deleted", partition=0)
        producer.flush(60)
    assert run_replay(settings) == {"sent": 1, "superseded": 1}
    assert (kafka.sum_end_offsets("raw"), kafka.read_topic("enriched")[-1].key) == (0, b"refused")


def test_replay_enriched_letters_are_ordered_by_origin(kafka: Deployment, settings: Settings) -> None:
    with closing(Producer({"bootstrap.servers": kafka.address})) as producer:

        def produce(key: bytes, input_offset: int) -> None:
            headers = [(ORIGIN_HEADER, b"id:0:%d:5" % input_offset)]
            producer.produce(kafka.get_topic_name("enriched"), b"{}", key, partition=0, headers=headers)
            assert producer.flush(60) == 0

        for key in (b"late write", b"reprocessed", b"edited"):
            produce(key, 5)
        write_dead_letters(kafka, settings, "enriched")
        for key, input_offset in [(b"late write", 4), (b"reprocessed", 5), (b"edited", 6)]:
            produce(key, input_offset)
    assert run_replay(settings) == {"sent": 1, "superseded": 2}
    assert run_replay(settings) == {"superseded": 3}
    copy = kafka.read_topic("enriched")[-1]
    assert (copy.key, copy.headers) == (b"late write", [(ORIGIN_HEADER, b"id:0:5:5")])


def test_replay_log_append_time_letter_uses_original_timestamp(kafka: Deployment, settings: Settings) -> None:
    kafka.configure_topic("dead-letter", message_timestamp_type="LogAppendTime")
    kafka.send_records([make_post("deleted")], partition=0, timestamp_ms=HOUR_AGO)
    time.sleep(1)  # The broker applies the configuration a moment after it answers.
    write_dead_letters(kafka, settings)
    kafka.send_records([None], key=b"deleted", partition=1, timestamp_ms=HOUR_AGO + 1)
    assert kafka.read_topic("dead-letter")[0].timestamp > HOUR_AGO + 1
    assert run_replay(settings) == {"superseded": 1}


def test_replay_skips_letters_whose_parent_was_deleted(kafka: Deployment, settings: Settings) -> None:
    links = {
        "by-account": {"author": "ada"},
        "repost": {"repost_of": "original"},
        "edited": {"version_ids": ["edited", "later-id"]},
        "other-account": {"author": "bob"},
        "repost-of-restored": {"repost_of": "restored"},
    }
    kafka.send_records([make_post(key) | fields for key, fields in links.items()], partition=0)
    write_dead_letters(kafka, settings)
    result = kafka.run_command("delete", "--author", "ada", "--id", "original", "--id", "later-id", "--id", "restored")
    assert result.returncode == 0
    kafka.send_records([make_post("restored")])

    assert run_replay(settings) == {"sent": 2, "superseded": 3}
    copy_counts = Counter(record.key.decode() for record in kafka.read_topic("raw"))
    assert [key for key in links if copy_counts[key] > 1] == ["other-account", "repost-of-restored"]
