"""The conversion of a record to a document, and the validation of settings."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mentionflow.errors import SettingsError
from mentionflow.io.dates import format_date, parse_date
from mentionflow.search.documents import VERSION_FIELD, parse_enriched_record
from mentionflow.search.schema import TEMPLATE, validate_index_name
from tests.support.search_deployment import make_enriched, make_entity, make_record, write_batches

TIMESTAMP_MS, TIMESTAMP_TEXT = 1_800_000_000_000, "2027-01-15T08:00:00Z"


def build_document(mention):
    return json.loads(parse_enriched_record(make_record("1", mention, timestamp=TIMESTAMP_MS)).source)


def test_document_date_is_normalized_and_original_kept():
    document = build_document(make_enriched("1", created_at=1777627800))
    assert document["created_at"] == document["@timestamp"] == "2026-05-01T09:30:00Z"
    assert document["unindexed"] == {"created_at": 1777627800}
    assert "unindexed" not in build_document(make_enriched("1", created_at="2026-05-01T09:30:00Z"))


@pytest.mark.parametrize("created_at", ["yesterday", "01/05/2026", "01-05-2026"])
def test_document_invalid_or_ambiguous_date_uses_record_timestamp(created_at):
    document = build_document(make_enriched("1", created_at=created_at))
    assert (document["@timestamp"], document["unindexed"]) == (TIMESTAMP_TEXT, {"created_at": created_at})
    assert "created_at" not in document


def test_document_timestamp_is_input_timestamp_not_log_append_time():
    record = make_record("1", make_enriched("1"), timestamp=TIMESTAMP_MS)
    record.timestamp += 86_400_000
    assert json.loads(parse_enriched_record(record).source)["@timestamp"] == TIMESTAMP_TEXT


def test_document_names_are_grouped_by_built_in_type():
    entities = [make_entity("Apple"), make_entity("iPhone", "product"), make_entity("Aspirin", "drug")]
    assert build_document(make_enriched("1", entities=entities))["names"] == {
        "company": ["Apple"],
        "product": ["iPhone"],
    }


def test_document_unindexable_annotations_move_to_unindexed():
    indexable = {"flag": True, "nested": {"scores": [1, 2.5]}, "tokens": ["a"]}
    unindexable = {"a.b": 1, "long": "x" * 2049, "many": list(range(1000)), "blank_key": {"": 1}}
    document = build_document(make_enriched("1", annotations=indexable | unindexable))
    assert (document["enrichment"]["annotations"], document["unindexed"]) == (indexable, {"annotations": unindexable})


JSON_LIKE_TEXT = st.lists(st.sampled_from([',"tokens":[', "]}}", "]", '"', "\\", " ", "a"]), max_size=6).map("".join)


@given(JSON_LIKE_TEXT, st.sampled_from(["none", "before", "after"]), st.booleans(), st.booleans())
def test_document_omits_only_enrichment_tokens(content, custom_tokens_position, is_omitted, has_annotations):
    custom_tokens = {"a": 1, "tokens": [1]}
    mention = make_enriched("1", content, big=10**30, **({"annotations": custom_tokens} if has_annotations else {}))
    extra = {"raw": custom_tokens}
    mention = {"none": mention, "before": extra | mention, "after": mention | extra}[custom_tokens_position]
    if is_omitted:
        mention["enrichment"]["omitted"] = ["tokens"]
    document = build_document(mention)
    del document["@timestamp"], document[VERSION_FIELD], mention["enrichment"]["tokens"]
    assert document == mention


def test_published_template_is_link_to_packaged_file():
    """A copy could drift from the template that the indexer installs."""
    root = Path(__file__).parents[3]
    published = root / "schemas/index-template.json"
    assert published.resolve() == (root / "worker/mentionflow/search/index-template.json").resolve()
    assert TEMPLATE["version"] == TEMPLATE["template"]["mappings"]["_meta"]["mentionflow"]


@pytest.mark.parametrize(
    "url", ["127.0.0.1:9200", "ftp://ada:s3cret@127.0.0.1", "http://ada:s3cret/x@127.0.0.1", "http://"]
)
def test_client_invalid_url_error_omits_password(url):
    with pytest.raises(SettingsError, match="--opensearch-url") as raised:
        write_batches("unused", [], opensearch_url=url)
    assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize("name", ["*", "a,b", "_all", "a/_doc", "..", "Mentions", ""])
def test_index_name_pattern_or_path_is_rejected(name):
    with pytest.raises(SettingsError, match="--index"):
        validate_index_name(name)


@pytest.mark.parametrize(
    "text", ["2026-05-01T09:30:00Z", "2026-05-01T24:00:00Z", "2026-13-01T09:30:00Z", "1970-01-01T00:00:00Z"]
)
def test_document_iso_date_equals_parsed_and_formatted_date(text):
    date = parse_date(text)
    assert build_document(make_enriched("1", created_at=text)).get("created_at") == (date and format_date(date))
