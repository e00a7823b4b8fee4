"""Cascading deletions: in the writer against OpenSearch, and end to end through Kafka and a worker."""

import asyncio
import json
import random

import pytest

from mentionflow.io.dates import format_date, from_milliseconds
from mentionflow.search import deletions
from mentionflow.search.documents import parse_enriched_record
from tests.support.kafka_harness import FRENCH, MENTIONFLOW
from tests.support.search_deployment import FILTERED_TOPIC, NOW_MS, make_post_record, make_record, open_writer
from tests.support.servers import wait_until

LONG_ID = "é" * 300
DELETED_IDS = ["original", "edit-3", "filtered-edit", LONG_ID, "@account:7", "@account:ada"]
DELETED_POSTS = {
    "original": {},
    "repost": {"repost_of": "original"},
    "repost-of-repost": {"repost_of": "repost"},
    "repost-of-long-id": {"repost_of": LONG_ID},
    "edit-1": {"version_ids": ["edit-1", "edit-2", "edit-3"]},
    "repost-of-edit-1": {"repost_of": "edit-1"},
    "repost-of-edit-2": {"repost_of": "edit-2"},
    "filtered-edit": {"version_ids": ["filtered-edit", "filtered-edit-2"]},
    "repost-of-filtered-edit-2": {"repost_of": "filtered-edit-2"},
    "by-account": {"author_id": "7", "created_at": "2020-01-01"},
    "by-integer-account": {"author_id": 7},
    "by-numeric-name-without-id": {"author": "7"},
    "by-name": {"author": "ada", "author_id": "8"},
    "repost-of-account-post": {"repost_of": "by-account", "author_id": "9"},
    "repost-of-uncrawled-post": {"repost_of": "uncrawled", "repost_of_author_id": "7"},
    **{f"page-{index}": {"author_id": "7"} for index in range(7)},
}
KEPT_POSTS = {
    "unrelated": {"author_id": "70", "author": "adam"},
    "repost-of-unrelated": {"repost_of": "unrelated"},
    "name-equals-deleted-id": {"author": "7", "author_id": "99"},
    "author-equals-deleted-post": {"author_id": "original"},
    "after-account-restored": {"author_id": "7", "created_at": format_date(from_milliseconds(NOW_MS + 3_600_000))},
}


async def route_records(harness, posts, filtered_ids):
    """Write a batch as the worker would route it. `posts` has an ID, its fields or None to delete it, and an offset."""
    enriched, filtered = [], []
    for mention_id, fields, offset in posts:
        if fields is None:
            enriched.append(make_record(mention_id, None, offset))
            filtered.append(make_record(mention_id, None, offset, topic=FILTERED_TOPIC))
        else:
            topics = (filtered, enriched) if mention_id in filtered_ids else (enriched, filtered)
            topics[0].append(make_post_record(mention_id, "hello", offset, **fields))
            topics[1].append(make_record(mention_id, None, offset, is_retraction=True))
    await harness.writer.write(list(map(parse_enriched_record, enriched)))
    await harness.cascade.write_link_entries(filtered)


@pytest.mark.parametrize("order", ["deletions-last", "deletions-first", "one-batch", 1, 2, 3])
def test_cascade_result_is_independent_of_arrival_order(opensearch, index_name, monkeypatch, order):
    monkeypatch.setattr(deletions, "PAGE_SIZE", 3)
    rng = random.Random(order)
    all_posts = DELETED_POSTS | KEPT_POSTS
    filtered_ids = {"filtered-edit", *(rng.sample(sorted(all_posts), 10) if isinstance(order, int) else ())}
    # A deletion of a post's own ID follows the post. Every other order is possible across partitions.
    first = [(key, all_posts[key], 0) for key in all_posts if key in DELETED_IDS]
    posts = [(key, fields, 0) for key, fields in all_posts.items() if key not in DELETED_IDS]
    tombstones = [(key, None, 1) for key in DELETED_IDS]
    shuffled = rng.sample(posts + tombstones, len(posts + tombstones))
    batches = {
        "deletions-last": [first, posts, tombstones],
        "deletions-first": [first, tombstones, posts],
        "one-batch": [first + shuffled],
    }.get(order, [first, *(shuffled[start::5] for start in range(5))])

    async def run_cascade():
        async with open_writer(index_name, opensearch_url=opensearch.url) as harness:
            for index in (index_name, f"{index_name}.deletions"):
                opensearch.request("PUT", f"/{index}/_settings", {"refresh_interval": "-1"})
            for batch in batches:
                await route_records(harness, batch, filtered_ids)
            published_ids = set()
            for _ in range(10):  # The worker turns the published deletions into tombstones.
                mention_ids, harness.published_ids = harness.published_ids, []
                published_ids.update(mention_ids)
                await route_records(harness, [(key, None, 2) for key in mention_ids], filtered_ids)
            assert harness.published_ids == []
            await route_records(harness, first + posts, set())  # A replay of the posts without their deletions.
            return published_ids

    published_ids = asyncio.run(run_cascade())
    assert published_ids >= DELETED_POSTS.keys() - DELETED_IDS
    assert published_ids.isdisjoint(KEPT_POSTS)
    assert opensearch.get_documents(index_name).keys() == KEPT_POSTS.keys()
    entries = opensearch.get_documents(f"{index_name}.deletions")
    assert entries.keys().isdisjoint(KEPT_POSTS)
    assert not [key for key in entries if key.startswith("@filtered:")]


def test_cascade_finds_repost_written_concurrently_by_another_indexer(opensearch, index_name):
    async def interleave_writes():
        async with (
            open_writer(index_name, opensearch_url=opensearch.url) as first,
            open_writer(index_name, opensearch_url=opensearch.url) as second,
        ):
            write_documents, pending_batches = first.store.write_documents, [[("original", None, 0)]]

            async def write_after_deletion(index, actions):
                if actions and pending_batches:
                    await route_records(second, pending_batches.pop(), set())
                await write_documents(index, actions)

            first.store.write_documents = write_after_deletion
            await route_records(first, [("repost", {"repost_of": "original"}, 0)], set())
            return first.published_ids

    assert asyncio.run(interleave_writes()) == ["repost"]
    assert opensearch.get_documents(index_name) == {}


def test_cascade_restored_or_retracted_post_deletes_nothing(opensearch, index_name):
    async def write_all():
        async with open_writer(index_name, opensearch_url=opensearch.url) as harness:
            for batch in (
                [("restored", None, 0), ("early-repost", {"repost_of": "french"}, 0)],
                [("restored", {}, 1), ("french", {}, 1), ("repost-1", {"repost_of": "restored"}, 1)],
                [("repost-2", {"repost_of": "restored"}, 2), ("late-repost", {"repost_of": "french"}, 2)],
            ):
                await route_records(harness, batch, {"french"})
            return harness.published_ids

    assert asyncio.run(write_all()) == []
    assert opensearch.get_documents(index_name).keys() == {
        "restored",
        "repost-1",
        "repost-2",
        "early-repost",
        "late-repost",
    }
    assert opensearch.get_documents(f"{index_name}.deletions").keys() == {"french"}


def make_tweet(tweet_id, user_id, text="the charger for my car broke again this morning", **fields):
    tweet = {"id_str": str(tweet_id), "text": text, "user": {"id_str": str(user_id), "screen_name": f"user{user_id}"}}
    return tweet | {"created_at": "Fri May 01 09:30:00 +0000 2026"} | fields


def test_cascade_reaches_both_topics_and_survives_reprocessing(search_deployment):
    kafka = search_deployment.kafka
    original, french = make_tweet(10, 1), make_tweet(40, 4, FRENCH)
    edit_history = {"initial_tweet_id": "20", "edit_tweet_ids": ["20", "21"]}
    tweets = [original, make_tweet(11, 2, retweeted_status=original), make_tweet(21, 2, edit_history=edit_history)]
    tweets += [make_tweet(30, 3), make_tweet(31, 3, FRENCH), french, make_tweet(41, 2, retweeted_status=french)]
    tweets += [make_tweet(50, 5), make_tweet(60, 6), make_tweet(61, 6, FRENCH)]

    def send_tweets(events):
        kafka.send_records([json.dumps(event).encode() for event in events], key=b"stream")

    def get_live_ids():
        """Return the IDs in the index, and those that each output topic would hold after compaction."""
        live_ids = [set(search_deployment.wait_for_contents(indexer))]
        for suffix in ("enriched", "filtered"):
            latest = {record.key.decode(): record.value for record in kafka.read_topic(suffix)}
            live_ids.append({key for key, value in latest.items() if value})
        return [sorted(int(key.removeprefix("twitter:")) for key in keys) for keys in live_ids]

    def wait_for_worker():
        """The indexer also writes to the input topic, so its end offset moves."""
        wait_until(
            lambda: worker.check_alive() and kafka.sum_committed_offsets() == kafka.sum_end_offsets("raw"),
            "the worker's last commit",
        )

    send_tweets(tweets)
    worker = kafka.start_process([*MENTIONFLOW, "run"], format="twitter")
    indexer = search_deployment.start_indexer()
    wait_for_worker()
    assert get_live_ids() == [[10, 11, 20, 30, 50, 60], [10, 11, 20, 30, 50, 60], [31, 40, 41, 61]]

    send_tweets({"delete": {"status": {"id_str": tweet_id}}} for tweet_id in ("10", "21"))
    send_tweets([{"user_delete": {"id": 3, "id_str": "3"}}])
    result = kafka.run_command("delete", "--id", "twitter:40", "--author", "twitter:5")
    assert (result.returncode, result.stderr) == (0, f"Deletions sent to {kafka.get_topic_name('raw')}: 2\n")
    expected = [[60], [60], [61]]
    wait_until(lambda: get_live_ids() == expected, "the cascade")

    send_tweets([make_tweet(12, 2, retweeted_status=original), make_tweet(32, 3), make_tweet(33, 3, FRENCH)])
    wait_for_worker()
    wait_until(lambda: get_live_ids() == expected, "the deletion of the late posts")
    wait_for_worker()

    def count_values():
        return sum(
            record.value is not None for suffix in ("enriched", "filtered") for record in kafka.read_topic(suffix)
        )

    value_count = count_values()
    result = kafka.run_command("reprocess", "--since", "1h", format="twitter")
    assert result.returncode == 0, result.stderr
    assert count_values() == value_count + 2
    assert get_live_ids() == expected
    assert indexer.get_metric("mentionflow_index_cascaded_deletions_total") >= 9
    assert kafka.read_topic("dead-letter") == []

    result = kafka.run_command("delete", "--id", "1", input_topic=kafka.get_topic_name("absent"))
    assert (result.returncode, "--input-topic" in result.stderr) == (1, True)
