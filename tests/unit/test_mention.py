import copy
import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mentionflow import InvalidMention
from mentionflow.mention import (
    MAX_BYTES,
    MAX_DEPTH,
    create_mention,
    dump_json,
    get_deleted_author_id,
    make_account_deletion,
    parse_mention,
)

JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(10**30), 10**30)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


def make_nested_mention(levels):
    """Return a mention with this nesting depth, including its own object."""
    return b'{"id":1,"content":"","extra":' + b"[" * (levels - 1) + b"]" * (levels - 1) + b"}"


@pytest.mark.parametrize(
    ("record", "fields"),
    [
        ({"content": "a"}, [("content", "a")]),
        ({"content": ""}, [("content", "")]),
        ({"text": "a"}, [("text", "a")]),
        ({"text": "b", "content": "a"}, [("content", "a")]),
        ({"text": "b", "content": None}, [("text", "b")]),
        ({"content": "a", "title": "t"}, [("title", "t"), ("content", "a")]),
        ({"content": "a", "title": None}, [("content", "a")]),
        ({"content": "a", "title": 1984}, [("content", "a")]),
        ({"content": "a", "deleted": False}, [("content", "a")]),
    ],
)
def test_parse_mention_selects_text_fields(record, fields):
    mention = parse_mention(json.dumps({"id": 7, **record}).encode())
    assert list(mention.fields.items()) == fields
    assert (mention.id, mention.record, mention.deleted) == ("7", {"id": "7", **record}, False)


def test_parse_mention_deletion_needs_no_text():
    mention = parse_mention(b'{"id": 0, "deleted": true}')
    assert (mention.id, mention.deleted, mention.fields) == ("0", True, {})


@pytest.mark.parametrize("number", [2**53 + 1, 2**63, 2**64 - 1, 2**64, -(2**63), -(2**63) - 1, 10**400])
def test_parse_mention_big_integers_keep_all_digits(number):
    mention = parse_mention(b'{"id":%d,"content":"a","more":[{"n":%d}]}' % (number, number))
    assert dump_json(mention.record) == b'{"id":"%d","content":"a","more":[{"n":%d}]}' % (number, number)


def test_parse_mention_replaces_only_lone_surrogates():
    mention = parse_mention(rb'{"id":"\ud83d","content":"\ud83d\ude00 cut \ud83d","more":{"\udc00":["\udfff"]}}')
    assert mention.record == {"id": "\ufffd", "content": "😀 cut \ufffd", "more": {"\ufffd": ["\ufffd"]}}
    assert mention.fields == {"content": "😀 cut \ufffd"}


def test_parse_mention_ignores_byte_order_mark():
    assert parse_mention(b'\xef\xbb\xbf{"id":"a","content":"b"}').record == {"id": "a", "content": "b"}


def test_create_mention_leaves_original_unchanged():
    record = {"id": 1, "content": "a\ud800", "enrichment": {}, "more": ["\ud800"]}
    before = copy.deepcopy(record)
    assert create_mention(record).record == {"id": "1", "content": "a\ufffd", "more": ["\ufffd"]}
    assert record == before


INVALID_RECORDS = {
    "nothing": (b"", "invalid-json"),
    "truncated": (b'{"id": 1, "content": "cut', "invalid-json"),
    "NaN": (b'{"id": 1, "content": "a", "n": NaN}', "invalid-json"),
    "float overflow": (b'{"id": 1, "content": "a", "n": 1e999}', "invalid-json"),
    "too many digits": (b'{"id": 1, "content": "a", "n": ' + b"9" * 5000 + b"}", "invalid-json"),
    "Latin-1": (b'{"id": 1, "content": "caf\xe9"}', "invalid-utf8"),
    "an array": (b"[1]", "not-an-object"),
    "null": (b"null", "not-an-object"),
    "no id": (b'{"content": "a"}', "missing-id"),
    "an empty id": (b'{"id": "", "content": "a"}', "missing-id"),
    "a deletion of nothing": (b'{"deleted": true}', "missing-id"),
    "a rounded id": (b'{"id": 1.2e18, "content": "a"}', "invalid-id"),
    "a boolean id": (b'{"id": true, "content": "a"}', "invalid-id"),
    "a reserved id": (b'{"id": "@account:7", "content": "a"}', "invalid-id"),
    "a date as the deleted flag": (b'{"id": 1, "content": "a", "deleted": "2026-05-01"}', "invalid-deleted"),
    "an array as the deleted flag": (b'{"id": 1, "content": "a", "deleted": [true]}', "invalid-deleted"),
    "an account deletion without an author": (b'{"id": 1, "account_deleted": true}', "missing-id"),
    "a post deletion with only an author": (b'{"author_id": 7, "deleted": true}', "missing-id"),
    "only a title": (b'{"id": 1, "title": "a"}', "missing-text"),
    "content as an array": (b'{"id": 1, "content": ["a"]}', "invalid-text"),
    "one level too deep": (make_nested_mention(MAX_DEPTH + 1), "too-deep"),
    "far too deep": (make_nested_mention(200_000), "too-deep"),
    "too large": (b" " * (MAX_BYTES + 1), "too-large"),
}


@pytest.mark.parametrize(("raw", "cause"), INVALID_RECORDS.values(), ids=INVALID_RECORDS)
def test_parse_mention_invalid_record_has_cause(raw, cause):
    with pytest.raises(InvalidMention) as error:
        parse_mention(raw)
    assert error.value.cause == cause
    assert 10 < len(str(error.value)) < 120


def test_parse_mention_accepts_records_at_limits():
    assert dump_json(parse_mention(make_nested_mention(MAX_DEPTH)).record) == make_nested_mention(MAX_DEPTH).replace(
        b"1", b'"1"'
    )
    assert parse_mention(b'{"id":1,"text":"%s"}' % (b"[" * (MAX_BYTES - 18))).fields == {"text": "[" * (MAX_BYTES - 18)}


def test_create_mention_enforces_limits():
    cyclic = {"id": 1, "content": "a"}
    cyclic["self"] = cyclic
    with pytest.raises(InvalidMention, check=lambda error: error.cause == "too-deep"):
        create_mention(cyclic)
    with pytest.raises(InvalidMention, check=lambda error: error.cause == "too-large"):
        create_mention({"id": 1, "content": "a" * (MAX_BYTES + 1)})


def test_invalid_mention_is_picklable():
    error = pickle.loads(pickle.dumps(InvalidMention("missing-id", "no id")))
    assert (error.cause, str(error)) == ("missing-id", "no id")


@given(JSON_VALUES, st.booleans())
def test_json_round_trip_preserves_any_value(value, escaped):
    record = {"id": "1", "content": "a", "more": value}
    encoded = dump_json(parse_mention(json.dumps(record, ensure_ascii=escaped).encode()).record)
    assert repr(json.loads(encoded)) == repr(record)


@pytest.mark.parametrize("name", ["deleted", "__deleted"])
@pytest.mark.parametrize("flag", [True, "true", "True", " TRUE ", 1, 1.0, "1", "yes", "Y", "t"])
def test_deletion_with_any_true_flag_keeps_no_text(name, flag):
    record = {"id": 1, "source": "forum", "title": "a", "content": "b", "body": "c", "raw": {"text": "d"}, name: flag}
    mention = create_mention(record)
    assert (mention.deleted, mention.record) == (True, {"id": "1", "deleted": True, "source": "forum"})


@pytest.mark.parametrize("flag", [False, None, "", "false", "FALSE", 0, "0", "no", "N", "f"])
def test_mention_with_any_false_flag_passes_through(flag):
    record = {"id": "1", "content": "a", "deleted": flag, "account_deleted": flag}
    mention = create_mention(record)
    assert (mention.deleted, mention.record) == (False, record)


@pytest.mark.parametrize(
    "record",
    [
        {"author_id": 7, "account_deleted": True},
        {"id": "event-1", "author_id": "7", "account_deleted": "true", "content": "a"},
        {"id": "@account:7", "deleted": True},
        make_account_deletion("7"),
    ],
)
def test_account_deletion_gets_reserved_id(record):
    mention = create_mention(record)
    assert mention.deleted
    assert mention.record == {"id": "@account:7", "deleted": True, "author_id": "7", "account_deleted": True}
    assert (get_deleted_author_id(mention.id), get_deleted_author_id("7")) == ("7", None)
