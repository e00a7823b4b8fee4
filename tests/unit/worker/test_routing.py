"""The output records that the router builds for each input record."""

import gc
import weakref

import orjson
import pytest
from aiokafka import ConsumerRecord

from mentionflow.kafka.admin import get_output_topics
from mentionflow.kafka.ordering import ORIGIN_HEADER, RETRACTION_HEADER
from mentionflow.kafka.producer import AssignmentLease
from mentionflow.mention import Mention
from mentionflow.settings import Settings
from mentionflow.worker.routing import RecordBatch, Router

ORIGIN = (ORIGIN_HEADER, b"id:0:7:5")


def make_batch(*values, headers=()):
    records = [ConsumerRecord("raw", 0, 7, 5, 0, None, value, None, 0, 0, headers) for value in values]
    return RecordBatch(AssignmentLease(1), records, {}, topic_id="id")


def route_batch(batch, settings, **limits):
    limits = dict.fromkeys(get_output_topics(settings), 100_000) | {f"mentions.{name}": n for name, n in limits.items()}
    router = Router(settings, limits)
    router.decode_batch(batch)
    mentions = [outcome for outcome in batch.decoded if isinstance(outcome, Mention) and not outcome.deleted]
    return router.route_batch(batch, [mention.record | {"enrichment": {"status": "enriched"}} for mention in mentions])


def test_route_large_headers_are_dropped_from_tombstones():
    header = ("trace", b"x" * 5000)
    batch = make_batch(b'{"id": 1, "deleted": true}', b'{"id": 2, "content": "hello"}', headers=[header])
    outputs = route_batch(batch, Settings(), filtered=4096)
    assert [(output.topic, output.key, list(output.headers)) for output in outputs] == [
        ("mentions.enriched", b"1", [header, ORIGIN]),
        ("mentions.filtered", b"1", [ORIGIN]),
        ("mentions.enriched", b"2", [header, ORIGIN]),
        ("mentions.filtered", b"2", [ORIGIN, RETRACTION_HEADER]),
    ]


def test_route_page_with_repeated_id_publishes_last_version():
    page = [
        {"id": key, "content": content, "account": {"acct": "ada"}, "visibility": "public"}
        for key, content in [("1", "first"), ("2", "other"), ("1", "second")]
    ]
    batch = make_batch(orjson.dumps(page))
    outputs = route_batch(batch, Settings(format="mastodon"))
    assert [orjson.loads(output.value)["content"] for output in outputs if output.value] == ["other", "second"]
    assert batch.outcome_counts == {("enriched", ""): 2, ("skipped", "other"): 1}


def test_route_dead_letter_leaves_no_reference_cycle():
    batch = make_batch(b"{", b"[]", b"\xff")
    gc.disable()
    try:
        assert len(route_batch(batch, Settings())) == 3
        reference = weakref.ref(batch)
        del batch
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("visibility", ["direct", "public"])
def test_route_failed_page_with_private_post_omits_value(visibility):
    post = {"id": "1", "content": "hello", "account": {"acct": "ada"}, "visibility": "public"}
    page = orjson.dumps(
        [post | {"content": "a" * 5000}, post | {"id": "2", "visibility": visibility}, {"not": "a post"}]
    )
    outputs = route_batch(make_batch(page), Settings(format="mastodon"), enriched=4096)
    values = [output.value for output in outputs if output.topic == "mentions.dead-letter"]
    assert values == [b"" if visibility == "direct" else page] * 2
