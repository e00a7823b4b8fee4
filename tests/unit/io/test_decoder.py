import json
from pathlib import Path

import pytest

from mentionflow import Enricher, InvalidMention
from mentionflow.errors import SettingsError
from mentionflow.io.decoder import MentionDecoder, Skipped
from mentionflow.io.platforms.mastodon import convert_html_to_text
from mentionflow.mention import Mention, dump_json, make_account_deletion, make_deletion
from mentionflow.settings import EnrichmentSettings

CASES_DIRECTORY = Path(__file__).parents[2] / "cases"
CASES = list(map(json.loads, (CASES_DIRECTORY / "platform-events.jsonl").read_bytes().splitlines()))
FORMATS = ("mentionflow", "twitter", "mastodon", "bluesky", "reddit")
FRAME = b"\0\0\0\0\x07"


def make_decoder(**settings):
    return MentionDecoder(EnrichmentSettings(**settings))


def summarize(result):
    if isinstance(result, Mention):
        return {key: value for key, value in result.record.items() if key not in ("raw", "source")}
    return f"skipped {result.kind}" if isinstance(result, Skipped) else result.cause


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['format']}: {case['case']}")
def test_platform_event_maps_to_expected_fields(case):
    decoder = make_decoder(format=case["format"])
    results = decoder.decode_json(dump_json(case["record"]))
    assert list(map(summarize, results)) == case["expected"]
    assert list(map(summarize, decoder.decode_record(case["record"]))) == case["expected"]
    for mention in (result for result in results if isinstance(result, Mention)):
        assert mention.record["source"] == case["format"]
        if mention.deleted:
            assert "raw" not in mention.record
        elif "absent" in case:
            assert case["absent"] in dump_json(case["record"]).decode()
            assert case["absent"] not in dump_json(mention.record).decode()
        else:
            assert "page" in case["case"] or mention.record["raw"] == case["record"]
        # What `send` writes is decoded alike with the default settings and with the same settings.
        assert (
            make_decoder().decode_json(dump_json(mention.record))
            == decoder.decode_json(dump_json(mention.record))
            == [mention]
        )


def test_reddit_parent_raw_excludes_replies():
    [thread] = [case["record"] for case in CASES if case["case"] == "a thread's page"]
    _, parent, reply, _ = make_decoder(format="reddit").decode_record(thread)
    assert reply.record["raw"]["data"]["body"] == "same here"
    assert b"same here" not in dump_json(parent.record)


def test_page_with_shared_long_text_is_too_large():
    retweet = {"id": "1", "text": "RT", "referenced_tweets": [{"type": "retweeted", "id": "2"}]}
    page = {"data": [retweet] * 1000, "includes": {"tweets": [{"id": "2", "text": "a" * 100_000}]}}
    assert list(map(summarize, make_decoder(format="twitter").decode_record(page))) == ["too-large"]


@pytest.mark.parametrize(
    ("markup", "text"),
    [
        ("<p>a<br>b<BR />c</p><p>d</p>", "a\nb\nc\n\nd"),
        ("<ul><li>Apple</li><li>Sony</li></ul>", "Apple\nSony"),
        ("<p>1 &lt; 2 &amp;&amp; &lt;b&gt; it&#39;s &#x1F60D; &amp;lt;</p>", "1 < 2 && <b> it's 😍 &lt;"),
        ("<a title=\"a > b\" href='>'>x</a><!-- <p> -->y", "xy"),
        ("I <3 a < b", "I <3 a < b"),
        ("a&#" + "9" * 5000 + ";b", "a\ufffdb"),
    ],
)
def test_convert_html_to_text_restores_typed_text(markup, text):
    assert convert_html_to_text(markup) == text


@pytest.mark.parametrize(
    ("platform", "key", "expected"),
    [
        ("mentionflow", b"twitter:5", "twitter:5"),
        ("twitter", b"5", "twitter:5"),
        ("twitter", b"twitter:5", "twitter:5"),
        ("reddit", b"t1_k9", "reddit:t1_k9"),
        ("bluesky", b"at://did:plc:ada/app.bsky.feed.post/3k", "bluesky:at://did:plc:ada/app.bsky.feed.post/3k"),
        ("reddit", b"k9", "invalid-id"),
        ("bluesky", b"did:plc:ada", "invalid-id"),
        ("mastodon", b"\xff", "invalid-id"),
        ("mastodon", None, "missing-id"),
        ("twitter", b'{"id": 5}', "twitter:5"),
        ("reddit", b'"t1_k9"', "reddit:t1_k9"),
    ],
)
def test_tombstone_key_gets_platform_prefix(platform, key, expected):
    [result] = make_decoder(format=platform).decode_message(key, None)
    assert summarize(result) in (expected, {"id": expected, "deleted": True})


def test_field_mapping_resolves_paths_and_keeps_original():
    decoder = make_decoder(fields="id=post.id, content=$.post.parts[1].body, title=post.parts.5, site=meta.site")
    record = {
        "id": "event",
        "text": "no",
        "author": "ada",
        "meta.site": "x",
        "post": {"id": 5, "parts": [0, {"body": "a"}]},
    }
    [mention] = decoder.decode_record(record)
    assert mention.record == {"id": "5", "content": "a", "author": "ada", "site": "x", "raw": record}
    assert decoder.decode_json(dump_json(mention.record)) == [mention]


def test_field_mapping_reads_deletions_and_names_missing_path():
    decoder = make_decoder(fields="id=post.id,content=post.body,deleted=gone")
    assert decoder.decode_record({"post": {"id": 5}, "gone": True})[0].deleted
    assert decoder.decode_record({"id": 5, "deleted": True})[0].deleted
    assert str(decoder.decode_record({"post": {"id": 5}, "text": "a"})[0]) == "the record has no text at 'post.body'"
    assert str(decoder.decode_record({"id": 5, "post": []})[0]) == "the record has no id at 'post.id'"


def test_field_mapping_extends_platform_fields():
    [mention] = make_decoder(format="reddit", fields="board=subreddit").decode_record(
        {"id": "a", "body": "", "subreddit": "cars"}
    )
    assert (mention.id, mention.record["board"]) == ("reddit:t1_a", "cars")


@pytest.mark.parametrize(
    "settings", [{"fields": "id"}, {"fields": "id=a,id=b"}, {"fields": "raw=a"}, {"fields": "id=a", "format": "reddit"}]
)
def test_invalid_field_mapping_raises(settings):
    with pytest.raises(SettingsError, match="--fields"):
        make_decoder(**settings)


def test_enricher_platform_offsets_refer_to_plain_text():
    enricher = Enricher(format="mastodon")
    status = {"id": "1", "content": '<p>😍 flying to <b>London</b> &amp; back <a href="/t">#<span>trip</span></a></p>'}
    boost = {"id": "2", "content": "", "reblog": {**status, "account": {"acct": "a.b@example.org"}}}
    post, repost = enricher.enrich([status, {"event": "filters_changed"}, boost])
    tokens = post["enrichment"]["tokens"]
    assert [token["text"] for token in tokens] == ["😍", "flying", "to", "London", "&", "back", "#trip"]
    assert all(post["content"][token["start"] : token["end"]] == token["text"] for token in tokens)
    assert repost["enrichment"]["repost"]
    assert repost["enrichment"]["fingerprint"] == post["enrichment"]["fingerprint"]
    assert enricher.skipped == {"notice": 1}
    with pytest.raises(InvalidMention, match=r"\[1\]", check=lambda error: error.cause == "wrong-format"):
        enricher.enrich([[status, status], {"id": "3"}])


def test_fingerprint_differs_for_title_only_posts(enricher):
    first, second = enricher.enrich({"id": title, "title": title, "content": ""} for title in ("New phone", "New car"))
    assert first["enrichment"]["fingerprint"] != second["enrichment"]["fingerprint"]


def wrap_in_envelope(payload):
    return dump_json({"schema": {"type": "struct", "optional": False}, "payload": payload})


@pytest.mark.parametrize(
    ("key", "expected_id"),
    [
        (b"q1", "q1"),
        (b'"q1"', "q1"),
        (b'"caf\\u00e9"', "café"),
        (b"42", "42"),
        (b'{"id":"q2"}', "q2"),
        (b'{"tenant": "a", "id": 18446744073709551616}', "18446744073709551616"),
        (b"Struct{id=q2}", "q2"),
        (wrap_in_envelope("q1"), "q1"),
        (wrap_in_envelope({"id": 7}), "7"),
        (FRAME + b'"q1"', "q1"),
        (FRAME + b'{"id": "q2"}', "q2"),
        (FRAME + b"1784000000032468023", "1784000000032468023"),
        (b"{3F2504E0-4F89-11D3-9A0C-0305E82C3301}", "{3F2504E0-4F89-11D3-9A0C-0305E82C3301}"),
        (b"[forum] 7", "[forum] 7"),
    ],
)
def test_tombstone_unambiguous_key_is_unwrapped(key, expected_id):
    assert list(map(summarize, make_decoder().decode_message(key, None))) == [{"id": expected_id, "deleted": True}]


@pytest.mark.parametrize(
    "key",
    [
        *((42).to_bytes(4), (42).to_bytes(8), (1 << 24).to_bytes(4), 0x01313233.to_bytes(8)),
        *((1784000000032468023).to_bytes(8), bytes(range(240, 256))),
        *(FRAME + b"\x04q1", FRAME + b"2", FRAME + b"\0\n\x02q1", FRAME + b'"' + b"a" * 17, FRAME),
        *(b'{"user_id": 5}', b'{"id": null}', b'{"id": 1.5}', b'{"id": true}', b'""', b'["q1"]'),
        *(b"Struct{user=5}", b"Struct{id=5,tenant=a}", wrap_in_envelope(None)),
    ],
)
def test_tombstone_binary_or_ambiguous_key_is_rejected(key):
    assert list(map(summarize, make_decoder().decode_message(key, None))) == ["invalid-id"]


def test_tombstone_object_key_follows_field_mapping():
    decoder = make_decoder(fields="id=after.review_id,content=after.body")
    assert summarize(decoder.decode_message(b'{"review_id": 5}', None)[0]) == {"id": "5", "deleted": True}
    assert summarize(decoder.decode_message(b'{"id": 5}', None)[0]) == "invalid-id"


ROW = {"id": "5", "content": "a"}
DELETION = {"id": "5", "deleted": True}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (FRAME + dump_json(ROW), ROW),
        (wrap_in_envelope(ROW), ROW),
        (FRAME + wrap_in_envelope(ROW), ROW),
        (wrap_in_envelope(json.dumps(ROW)), ROW),
        (wrap_in_envelope({"op": "u", "before": ROW | {"content": "old"}, "after": ROW}), ROW),
        (dump_json({"op": "d", "before": ROW, "after": None, "source": {"db": "x"}}), DELETION),
        (dump_json(ROW | {"__deleted": "true"}), DELETION),
        (wrap_in_envelope(None), DELETION),
        (dump_json(ROW | {"schema": 1, "payload": 2, "op": "d"}), ROW | {"schema": 1, "payload": 2, "op": "d"}),
        (FRAME + b"\x025\x02a", "invalid-json"),
        (b"null", "not-an-object"),
    ],
)
def test_message_value_is_unwrapped(value, expected):
    assert list(map(summarize, make_decoder().decode_message(b"5", value))) == [expected]


@pytest.mark.parametrize("prefix", ["", "after.", "payload.after."])
def test_field_mapping_may_address_envelope_or_row(prefix):
    decoder = make_decoder(fields=f"id={prefix}key,content={prefix}body")
    value = wrap_in_envelope({"op": "c", "after": {"key": 5, "body": "a"}})
    assert list(map(summarize, decoder.decode_message(None, value))) == [ROW]


def test_platform_event_in_envelope_is_decoded():
    [mention] = make_decoder(format="twitter").decode_message(None, FRAME + wrap_in_envelope({"id": "5", "text": "a"}))
    assert (mention.id, mention.fields) == ("twitter:5", {"content": "a"})


@pytest.mark.parametrize(
    "settings",
    [*({"format": name} for name in FORMATS), {"fields": "id=@hash"}, {"fields": "id=key,content=body,deleted=gone"}],
)
def test_native_deletion_is_unchanged_under_any_settings(settings):
    decoder = make_decoder(**settings)
    account_deletion = make_account_deletion("other:7")
    for record in (make_deletion("other:5"), account_deletion):
        assert [result.record for result in decoder.decode_message(None, dump_json(record))] == [record]
    assert [result.record for result in decoder.decode_message(b"@account:other:7", None)] == [account_deletion]


@pytest.mark.parametrize(
    ("settings", "record", "expected_id"),
    [
        ({"fields": "id=key,content=body,deleted=gone"}, {"key": 5, "body": "secret", "gone": 1}, "5"),
        ({"fields": "id=key,content=body"}, {"key": 5, "body": "secret", "deleted": "true"}, "5"),
        ({"fields": "id=key,content=body"}, {"op": "d", "before": {"key": 5, "body": "secret"}}, "5"),
        ({"fields": "id=key,author_id=user,account_deleted=closed"}, {"user": 7, "closed": "yes"}, "@account:7"),
        ({"format": "reddit", "fields": "deleted=gone"}, {"id": "a", "body": "secret", "gone": "Y"}, "reddit:t1_a"),
        ({"format": "twitter"}, {"id": "5", "text": "secret", "deleted": True}, "twitter:5"),
    ],
)
def test_converted_deletion_keeps_no_text(settings, record, expected_id):
    [mention] = make_decoder(**settings).decode_record(record)
    assert (mention.id, mention.deleted) == (expected_id, True)
    assert b"secret" not in dump_json(mention.record)


def test_enricher_finds_no_entity_in_emoji_or_media_markup():
    status = {"id": "1", "content": "<p>good morning :nissan: :blobcat_Sony:</p>"}
    comment = {"id": "a", "body": "![gif](giphy|3o7TKSjRrfIPjeiVyM|downsized)"}
    for name, record in (("mastodon", status), ("reddit", comment)):
        assert Enricher(format=name).enrich([record])[0]["enrichment"]["entities"] == []


def iter_mutations(value):
    """Yield copies of `value` with one nested value replaced by a value of each JSON type."""
    yield from (None, True, 1.5, 7, "", "a", [], [None], [[]], {}, {"id": []})
    if isinstance(value, dict):
        for key, item in value.items():
            yield from (value | {key: mutation} for mutation in iter_mutations(item))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from ([*value[:index], mutation, *value[index + 1 :]] for mutation in iter_mutations(item))


@pytest.mark.parametrize("platform", FORMATS[1:])
def test_platform_event_with_wrong_types_never_raises(platform):
    decoder, native_decoder = make_decoder(format=platform), make_decoder()
    for case in (case for case in CASES if case["format"] == platform):
        for record in iter_mutations(case["record"]):
            results = decoder.decode_record(record)
            assert results
            for mention in (result for result in results if isinstance(result, Mention)):
                assert native_decoder.decode_json(dump_json(mention.record)) == [mention]


@pytest.mark.parametrize("field", ["content", "title"])
def test_debezium_unavailable_text_is_rejected(field):
    row = {"id": 1, "content": "a", field: "__debezium_unavailable_value"}
    for value in (row, {"op": "u", "before": None, "after": row}):
        assert list(map(summarize, make_decoder().decode_message(None, dump_json(value)))) == ["missing-text"]
