"""The live page's views and sliding window."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mentionflow.server import live_page
from mentionflow.server.live_page import MAX_MENTIONS, MAX_TEXT_LENGTH, Feed, create_view, merge_snapshots

WORDS = ["luv", "London", "New York", "😍", "👨‍👩‍👧", "&amp;", "gonna", "#Nissan", "\u202e", "<b>", " ", " ", "\n"]


def get_summary(*feeds):
    return merge_snapshots([feed.take_snapshot() for feed in feeds])


@given(st.lists(st.sampled_from(WORDS), max_size=15).map("".join))
def test_view_segments_cover_text_and_highlight_every_entity(enricher, text):
    [record] = enricher.enrich([{"id": 1, "text": text}])
    [view] = create_view(record)["texts"]
    assert "".join(segment["text"] for segment in view["segments"]) == text
    highlighted = [segment["text"] for segment in view["segments"] if "type" in segment]
    assert highlighted == [entity["text"] for entity in record["enrichment"]["entities"]]


def test_view_truncates_long_text_and_omits_non_string_fields(enricher):
    text = "I am flying to London tomorrow. " * 200
    view = create_view(*enricher.enrich([{"id": 1, "content": text, "author": {"id": 10**30}, "title": 5}]))
    [content] = view["texts"]
    assert "".join(segment["text"] for segment in content["segments"]) == text[:MAX_TEXT_LENGTH] + "…"
    assert view["author"] == ""


def test_feed_removes_deleted_and_replaces_edited_mentions(enricher):
    feed = Feed()
    feed.add_records(enricher.enrich([{"id": name, "content": "hello"} for name in ("kept", "edited", "deleted")]))
    updates = enricher.enrich([{"id": "edited", "content": "new"}, *({"id": n, "content": "hi"} for n in range(2))])
    feed.add_records(updates, deleted={"deleted", "1"})
    mentions = get_summary(feed)["mentions"]
    assert [mention["id"] for mention in mentions] == ["0", "edited", "kept"]
    assert mentions[1]["texts"][0]["segments"] == [{"text": "new"}]


def test_merge_snapshots_covers_last_minute_of_all_processes(enricher, monkeypatch):
    clock = SimpleNamespace(time=lambda: now)
    monkeypatch.setattr(live_page, "time", clock)
    records = enricher.enrich([{"id": index, "content": "I am flying to London tomorrow"} for index in range(30)])
    feeds = Feed(), Feed()
    for now in range(1000, 1100):  # noqa: B007
        for feed in feeds:
            feed.add_records(records)
    summary = get_summary(*feeds)
    assert (summary["rate"], summary["total"], len(summary["mentions"])) == (60, 6000, MAX_MENTIONS)
    assert summary["entities"] == [{"name": "London", "type": "location", "count": 61 * 60}]
    now += 61
    assert (get_summary(*feeds)["rate"], get_summary(*feeds)["entities"]) == (0, [])


@pytest.mark.parametrize("is_same_process", [True, False])
def test_merge_snapshots_omits_deleted_mentions_and_their_dependents(enricher, is_same_process):
    links = {
        "deleted": {},
        "repost": {"repost_of": "deleted"},
        "edited": {"version_ids": ["edited", "later-id"]},
        "by-account": {"author": "ada", "created_at": "2020-01-01"},
        "kept": {"author": "bob"},
    }
    feeds = [Feed()] if is_same_process else [Feed(), Feed()]
    feeds[0].add_records(enricher.enrich([{"id": key, "content": "hello"} | fields for key, fields in links.items()]))
    feeds[-1].add_records([], deleted={"deleted", "later-id", "@account:ada"})
    assert [mention["id"] for mention in get_summary(*feeds)["mentions"]] == ["kept"]

    # Evicting the deletions from the bounded history does not bring their mentions back.
    feeds[-1].add_records([], deleted=[f"other-{index}" for index in range(live_page.MAX_DELETIONS)])
    assert get_summary(*feeds)["mentions"] == []
