"""A platform's JSON on real Kafka, converted by `send` or by the worker."""

import orjson

from tests.support.kafka_harness import Deployment

POST = "bluesky:at://did:plc:ada/app.bsky.feed.post/"


def make_event(collection: str, key: str, **commit: object) -> bytes:
    commit |= {"collection": f"app.bsky.feed.{collection}", "rkey": key}
    return orjson.dumps({"did": "did:plc:ada", "kind": "commit", "commit": commit})


EVENTS = [
    make_event("post", "1", record={"text": "hello"}),
    make_event("like", "1"),
    make_event("post", "1", operation="delete"),
    orjson.dumps({"posts": [{"uri": f"{POST[8:]}{key}", "record": {"text": key}} for key in "23"]}),
]


def read_history(kafka: Deployment) -> dict[str, list[str | None]]:
    """Return each ID's texts in order, with None for a tombstone."""
    texts: dict[str, list[str | None]] = {}
    for record in kafka.read_topic("enriched"):
        texts.setdefault(record.key.decode().removeprefix(POST), []).append(
            record.value and orjson.loads(record.value)["content"]
        )
    return texts


def test_send_platform_format_is_converted(kafka: Deployment) -> None:
    sent = kafka.run_command("send", "-", "--format", "bluesky", stdin=b"\n".join(EVENTS).decode())
    assert sent.returncode == 0
    assert sent.stderr.splitlines() == [
        f"Sent 4 to {kafka.get_topic_name('raw')}",
        "Events with no public post: like 1",
    ]
    kafka.start_process()
    kafka.wait_until_caught_up()
    assert read_history(kafka) == {"1": ["hello", None], "2": ["2"], "3": ["3"]}


def test_worker_platform_format_counts_skipped_events(kafka: Deployment) -> None:
    kafka.send_records([*EVENTS, b'{"id": 1, "text": "a tweet"}'], key=b"did:plc:ada", partition=0)
    kafka.send_records([None], key=f"{POST[8:]}2".encode(), partition=0)
    worker = kafka.start_process(format="bluesky")
    kafka.wait_until_caught_up()
    assert read_history(kafka) == {"1": ["hello", None], "2": ["2", None], "3": ["3"]}
    assert [record.value for record in kafka.read_topic("dead-letter")] == [b'{"id": 1, "text": "a tweet"}']
    assert worker.get_metric("mentionflow_mentions_total", outcome="skipped") == 1
