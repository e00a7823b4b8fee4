"""The writer against a real OpenSearch: unusual documents, ordering, concurrent writers and cluster setups."""

import asyncio
import json
import random
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import pytest

from mentionflow.errors import MentionflowError, OpenSearchError
from mentionflow.search.client import RetryableError
from mentionflow.search.documents import (
    MAX_ENTITIES,
    parse_enriched_record,
    parse_legacy_filtered_record,
    to_document_id,
)
from mentionflow.search.schema import MAPPINGS, TEMPLATE
from tests.support.search_deployment import (
    FILTERED_TOPIC,
    NOW_MS,
    make_enriched,
    make_entity,
    make_post_record,
    make_record,
    open_writer,
    write_batches,
)
from tests.support.tls_auth_proxy import run_proxy

STORED_V1 = Path(__file__).parents[2] / "cases/stored-v1"


def parse_records(records):
    return [
        parse_legacy_filtered_record(record) if record.topic == FILTERED_TOPIC else parse_enriched_record(record)
        for record in records
        if record.topic != FILTERED_TOPIC or record.value
    ]


def get_contents(opensearch, index):
    return {key: source.get("content", source.get("text")) for key, source in opensearch.get_documents(index).items()}


def count_matches(opensearch, index, query):
    opensearch.request("POST", f"/{index}/_refresh")
    return opensearch.request("POST", f"/{index}/_count", {"query": query})["count"]


def get_mappings(opensearch, index):
    return opensearch.request("GET", f"/{index}/_mapping")[index]["mappings"]


def test_writer_unusual_mentions_are_accepted_without_mapping_growth(opensearch, index_name):
    names = ["", " ", ".", "a..b", ".a", "a.", "content.x", "enrichment.entities", "_id", "_source", "_routing", "\0"]
    names += ["@timestamp", "@kafka", "names", "unindexed", "entity_names", "a b", "é", "#", "x" * 5000]
    values = [None, True, 1.5, 10**30, "", "x" * 40_000, "😀" * 20_000, [], [[1], {"": {"a.": 2}}], {"_id": {".": 1}}]
    fields = [*names, "title", "text", "source", "url", "author", "created_at", "author_id", "repost_of", "version_ids"]
    mentions = [
        make_enriched(f"{field_index}-{value_index}") | {field: value}
        for field_index, field in enumerate(fields)
        for value_index, value in enumerate(values)
    ]
    mentions += [make_enriched(key) for key in ("é" * 256, "é" * 257, "x" * 40_000, 'a"\n\\b', "..", "a/b?c", " ")]
    long_entity = make_entity("é" * 40_000, "a.b", id="😀" * 10_000, attributes={"": 1})
    mentions.append(make_enriched("long", "x" * 100_000, [long_entity]))
    mentions.append(make_enriched("folded", "hello", [make_entity("ﬄ" * 2048)]))
    entities = [make_entity(f"name {index}") for index in range(MAX_ENTITIES + 1)]
    mentions.append(make_enriched("many-entities", "hello", [*entities, make_entity("Last", id="last")]))
    records = [make_record(mention["id"], mention) for mention in mentions]
    records.append(make_record("surrogate", json.dumps(make_enriched("surrogate", "half \ud83d")).encode()))
    operations = parse_records(records)

    write_batches(index_name, [[]], opensearch_url=opensearch.url)
    mappings = get_mappings(opensearch, index_name)
    write_batches(index_name, [operations], opensearch_url=opensearch.url)
    assert [(operation.document_id, operation.error) for operation in operations if operation.error] == []
    documents = opensearch.get_documents(index_name)
    assert len(documents) == len(operations)
    assert documents["surrogate"]["content"] == "half \ufffd"
    assert documents[to_document_id("x" * 40_000)]["id"] == "x" * 40_000
    assert documents[f"{fields.index('author')}-9"]["unindexed"] == {"author": values[9]}
    assert len(documents["many-entities"]["unindexed"]["entities"]) == MAX_ENTITIES + 2
    assert documents["many-entities"]["enrichment"]["entities"][0]["id"] == "last"
    assert get_mappings(opensearch, index_name) == mappings


def generate_json(rng, depth):
    scalars = [None, True, 0, -1.5, 1e300, 10**30, "", "a=b", "\0", "😀" * 2048, "x" * 40_000]
    keys = ["a", "b", "é", "1", "a b", "a-", "😀" * 64, "字" * 64, "", " ", ".", "a.b", "_value", "_valueAndPath", "a="]
    kind = rng.randrange(3) if depth else 0
    if kind == 0:
        return rng.choice(scalars)
    items = [generate_json(rng, depth - 1) for _ in range(rng.randrange(3))]
    return items if kind == 1 else {rng.choice(keys if rng.random() < 0.3 else keys[:6]): item for item in items}


def test_writer_arbitrary_annotations_are_stored_and_searchable_without_mapping_growth(opensearch, index_name):
    rng = random.Random(0)
    deep = 1
    for _ in range(60):
        deep = {"a": deep}
    cases = [{"stage": generate_json(rng, 7), f"key{index}": index} for index in range(1500)]
    cases += [{}, {"stage": deep}, {"": 1, "a.b": 2}, {"profanity": True, "topic": {"labels": ["cars", "ev"], "n": 2}}]
    operations = parse_records(make_post_record(str(index), annotations=case) for index, case in enumerate(cases))

    write_batches(index_name, [[]], opensearch_url=opensearch.url)
    mappings = get_mappings(opensearch, index_name)
    write_batches(index_name, [operations], opensearch_url=opensearch.url)
    assert [(operation.document_id, operation.error) for operation in operations if operation.error] == []
    assert get_mappings(opensearch, index_name) == mappings
    documents = opensearch.get_documents(index_name)
    for index, case in enumerate(cases):
        document = documents[str(index)]
        stored = document["enrichment"]["annotations"] | document.get("unindexed", {}).get("annotations", {})
        assert stored.keys() == case.keys()
    for path, value, expected_count in [
        *[("profanity", True, 1), ("profanity", "true", 1), ("profanity", False, 0)],
        *[("topic.labels", "ev", 1), ("topic.n", 2, 1), ("key7", 7, 1), ("key7", 8, 0)],
    ]:
        query = {"term": {f"enrichment.annotations.{path}": value}}
        assert count_matches(opensearch, index_name, query) == expected_count


def test_template_alone_parses_common_dates_and_skips_tokens(opensearch, index_name):
    """The documents are written as Kafka Connect would write them."""
    write_batches(index_name, [], opensearch_url=opensearch.url)
    dates = ["2026-05-01T09:30:00Z", "2026-05-01T11:30:00.000+02:00", "Fri May 01 09:30:00 +0000 2026"]
    dates += ["Fri, 01 May 2026 09:30:00 +0000", "2026-05-01 09:30:00", "2026-05-01 09:30", 1777627800, 1777627800.0]
    for index, date in enumerate([*dates, "last week", ""]):
        mention = make_enriched(str(index), "hello", [make_entity("Nestlé")], created_at=date)
        assert opensearch.request("PUT", f"/{index_name}/_doc/{index}", mention)["result"] == "created"
    bounds = {"gte": "2026-05-01T09:30:00Z", "lte": "2026-05-01T09:30:00Z"}
    assert count_matches(opensearch, index_name, {"range": {"created_at": bounds}}) == 8
    assert count_matches(opensearch, index_name, {"term": {"entity_names": "Nestlé"}}) == 10
    assert count_matches(opensearch, index_name, {"match": {"enrichment.tokens.text": "hello"}}) == 0


def inject_item_rejections(client, rng, request_count=4):
    """Reject a random subset of the items of the next bulk requests with 429, as a full write queue does."""
    send_bulk = client.bulk

    async def send_subset(*, body, **options):
        nonlocal request_count
        if not request_count:
            return await send_bulk(body=body, **options)
        request_count -= 1
        lines = iter(body.splitlines(keepends=True))
        items = [line + next(lines) if line.startswith(b'{"index"') else line for line in lines]
        accepted = [index == 0 or rng.random() < 0.5 for index in range(len(items))]
        subset = b"".join(item for item, is_accepted in zip(items, accepted, strict=True) if is_accepted)
        results = iter((await send_bulk(body=subset, **options))["items"])
        rejection = {"index": {"status": 429, "error": {"type": "rejected_execution_exception", "reason": "full"}}}
        return {"errors": True, "items": [next(results) if is_accepted else rejection for is_accepted in accepted]}

    client.bulk = send_subset


@pytest.mark.parametrize("has_origin", [True, False])
def test_writer_last_record_decides_under_any_timestamps_batching_and_replay(opensearch, index_name, has_origin):
    rng = random.Random(0)
    records, latest = [], {}
    for offset in range(1500):
        key, kind = f"m{rng.randrange(300)}", rng.choice(["post", "post", "post", "deletion", "retraction"])
        latest[key] = str(offset) if kind == "post" else None
        value = latest[key] and make_enriched(key, latest[key])
        options = {"timestamp": NOW_MS + rng.randrange(-3, 3), "is_retraction": kind == "retraction"}
        records.append(make_record(key, value, offset if has_origin else None, offset=offset, **options))
    expected = {key: content for key, content in latest.items() if content}
    if has_origin:  # The origin also orders writes that reached the output topic late.
        rng.shuffle(records)
        for offset, record in enumerate(records):
            record.offset = offset

    async def write_from(start):
        async with open_writer(index_name, opensearch_url=opensearch.url) as harness:
            inject_item_rejections(harness.store._client, rng)
            while start < len(records):
                end = start + rng.randrange(1, 300)
                await harness.writer.write(parse_records(records[start:end]))
                start = end

    write_batches(index_name, [], opensearch_url=opensearch.url)
    opensearch.request("PUT", f"/{index_name}/_settings", {"index.gc_deletes": "0s"})
    for start in (0, 0, 200):
        asyncio.run(write_from(start))
        assert get_contents(opensearch, index_name) == expected

    # A replay does not restore a removed mention even temporarily.
    write_batches(index_name, [parse_records(r for r in records if r.value)], opensearch_url=opensearch.url)
    assert get_contents(opensearch, index_name) == expected


def test_writer_previous_partition_owner_is_superseded(opensearch, index_name):
    keys = ("edited", "deleted", "retracted")
    stale_records = [make_post_record(key, "first", 1) for key in keys]
    newer_records = [make_post_record("edited", "second", 2), make_record("deleted", None, 2)]
    newer_records.append(make_record("retracted", None, 2, is_retraction=True))

    async def interleave_writes():
        async with (
            open_writer(index_name, opensearch_url=opensearch.url) as previous_owner,
            open_writer(index_name, opensearch_url=opensearch.url) as owner,
        ):
            write_documents, pending_batches = previous_owner.store.write_documents, [stale_records + newer_records]

            async def write_after_owner(index, actions):
                if actions and pending_batches:
                    await owner.writer.write(parse_records(pending_batches.pop()))
                await write_documents(index, actions)

            previous_owner.store.write_documents = write_after_owner
            await previous_owner.writer.write(parse_records(stale_records))

    asyncio.run(interleave_writes())
    assert get_contents(opensearch, index_name) == {"edited": "second"}


def test_writer_dropped_deletions_index_allows_restore(opensearch, index_name):
    """OpenSearch still holds the deleted document's version, which a lookup does not return."""
    batches = [parse_records([record]) for record in (make_post_record("1", "first"), make_record("1", None, 1))]
    write_batches(index_name, batches, opensearch_url=opensearch.url)
    assert opensearch.request("DELETE", f"/{index_name}.deletions")["acknowledged"]
    write_batches(index_name, [parse_records([make_post_record("1", "second", 2)])], opensearch_url=opensearch.url)
    assert get_contents(opensearch, index_name) == {"1": "second"}


def test_writer_rejected_edit_leaves_last_usable_version(opensearch, index_name):
    rejected = make_enriched("1", "second")
    rejected["enrichment"]["repost"] = "not a boolean"
    operations = parse_records([make_post_record("1", "first"), make_record("1", rejected, 1)])
    write_batches(index_name, [operations], opensearch_url=opensearch.url)
    assert [operation.outcome for operation in operations] == ["indexed", "dead-letter"]
    assert get_contents(opensearch, index_name) == {"1": "first"}


def load_v1_records(name):
    records = []
    for line in (STORED_V1 / f"topics/{name}.jsonl").read_text().splitlines():
        fields = json.loads(line)
        fields |= {"key": fields["key"].encode(), "value": fields["value"] and fields["value"].encode()}
        fields["headers"] = [(name, value.encode()) for name, value in fields["headers"] if isinstance(value, str)]
        records.append(SimpleNamespace(**fields))
    return records


def restore_v1_index(opensearch, index):
    """Recreate what release 0.1.0 stored, and return its documents' contents."""

    def load(name):
        return json.loads((STORED_V1 / "opensearch" / name).read_text())

    template = load("index-template.json") | {"index_patterns": [index]}
    assert opensearch.request("PUT", f"/_index_template/{index}", template)["acknowledged"]
    assert opensearch.request("PUT", f"/{index}", load("index.json"))["acknowledged"]
    assert opensearch.request("PUT", f"/{index}.deletions", load("deletions-index.json"))["acknowledged"]
    for line in (STORED_V1 / "opensearch/documents.jsonl").read_text().splitlines():
        hit = json.loads(line)
        path = f"/{hit['_index'].replace('mentions', index)}/_doc/{quote(hit['_id'], safe='')}"
        response = opensearch.request("PUT", f"{path}?version={hit['_version']}&version_type=external", hit["_source"])
        assert response["result"] == "created"
    return get_contents(opensearch, index)


def test_schema_v1_index_is_migrated_and_keeps_its_order(opensearch, index_name):
    expected = restore_v1_index(opensearch, index_name)
    assert len(expected) == 9
    enriched, filtered = load_v1_records("enriched"), load_v1_records("filtered")
    write_batches(index_name, [], opensearch_url=opensearch.url)
    write_batches(f"{index_name}-new", [], opensearch_url=opensearch.url)
    for suffix in ("", ".deletions"):
        assert get_mappings(opensearch, index_name + suffix) == get_mappings(opensearch, f"{index_name}-new{suffix}")
    assert get_mappings(opensearch, index_name)["_meta"] == MAPPINGS["_meta"]

    # Its stored deletions still supersede the records that they deleted.
    removed = [record for record in enriched if record.value and record.key.decode() not in expected]
    removed.append(make_record("10", make_enriched("10"), None, timestamp=1799216865708))
    assert len(removed) == 3
    write_batches(index_name, [parse_records(removed)], opensearch_url=opensearch.url)
    assert get_contents(opensearch, index_name) == expected

    # New records win over its documents and deletions, even with timestamps below its external versions.
    records = [make_record("1", make_enriched("1", "edited", author_id="7"), timestamp=1)]
    records += [make_record("2", None, timestamp=1), make_record("6", make_enriched("6", "restored"), timestamp=1)]
    records.append(make_record("3", None, timestamp=1, is_retraction=True))
    write_batches(
        index_name, [parse_records(records), parse_records(enriched + filtered)], opensearch_url=opensearch.url
    )
    updated = {key: content for key, content in expected.items() if key not in ("2", "3")}
    assert get_contents(opensearch, index_name) == updated | {"1": "edited", "6": "restored"}
    assert count_matches(opensearch, index_name, {"term": {"author_id": "7"}}) == 1


@pytest.mark.parametrize("is_filtered_first", [True, False])
def test_writer_v1_topics_rebuild_v1_index_without_retractions(opensearch, index_name, is_filtered_first):
    expected = restore_v1_index(opensearch, f"{index_name}-old")
    enriched = [record for record in load_v1_records("enriched") if record.value or record.key != b"13"]
    batches = [parse_records(enriched), parse_records(load_v1_records("filtered"))]
    write_batches(index_name, batches[::-1] if is_filtered_first else batches, opensearch_url=opensearch.url)
    assert get_contents(opensearch, index_name) == expected


def test_schema_foreign_or_newer_index_is_rejected(opensearch, index_name):
    opensearch.request("PUT", f"/{index_name}/_doc/1", {"some": "thing"})
    opensearch.request("PUT", f"/{index_name}-newer", {"mappings": {"_meta": {"mentionflow": 99}}})
    for index in (index_name, f"{index_name}-newer"):
        with pytest.raises(OpenSearchError, match=r"_meta\.mentionflow"):
            write_batches(index, [], opensearch_url=opensearch.url)


def test_schema_alias_is_rejected_before_and_after_rollover(opensearch, index_name):
    template = TEMPLATE | {"index_patterns": [f"{index_name}-*"]}
    assert opensearch.request("PUT", f"/_index_template/{index_name}", template)["acknowledged"]
    opensearch.request("PUT", f"/{index_name}-000001", {"aliases": {index_name: {"is_write_index": True}}})
    for _ in range(2):
        with pytest.raises(OpenSearchError, match=f"alias.*{index_name}-000001"):
            write_batches(index_name, [], opensearch_url=opensearch.url)
        assert opensearch.request("POST", f"/{index_name}/_rollover")["rolled_over"]


def get_replica_settings(opensearch, index):
    settings = opensearch.request("GET", f"/{index}/_settings")[index]["settings"]["index"]
    return settings.get("auto_expand_replicas") or settings["number_of_replicas"]


def test_schema_replicas_follow_zone_count_or_custom_template(opensearch, index_name):
    write_batches(index_name, [], opensearch_url=opensearch.url)
    assert get_replica_settings(opensearch, index_name) == "0-1"

    custom = f"{index_name}-custom"
    template = {"index_patterns": [custom], "template": {"settings": {"number_of_replicas": 4}}}
    assert opensearch.request("PUT", f"/_index_template/{custom}", template)["acknowledged"]
    write_batches(custom, [], opensearch_url=opensearch.url)
    assert get_replica_settings(opensearch, custom) == "4"

    prefix = "cluster.routing.allocation.awareness."
    awareness = {f"{prefix}attributes": "zone", f"{prefix}force.zone.values": "a,b,c", f"{prefix}balance": True}
    assert opensearch.request("PUT", "/_cluster/settings", {"persistent": awareness})["acknowledged"]
    try:
        zoned = f"{index_name}-zoned"
        assert "awareness" in str(opensearch.request("PUT", f"/{zoned}", {"settings": {"auto_expand_replicas": "0-1"}}))
        write_batches(zoned, [parse_records([make_post_record("1")])], opensearch_url=opensearch.url)
        assert get_contents(opensearch, zoned) == {"1": "hello"}
        assert [get_replica_settings(opensearch, index) for index in (zoned, f"{zoned}.deletions")] == ["0-2", "0-2"]
        assert opensearch.request("GET", f"/_index_template/{zoned}")["index_templates"]
    finally:
        opensearch.request("PUT", "/_cluster/settings", {"persistent": dict.fromkeys(awareness)})


def test_client_tls_auth_and_foreign_responses_are_permanent_errors(opensearch, index_name, tmp_path):
    with run_proxy(opensearch.port, tmp_path) as proxy:
        for url, ca_location, message in [
            (proxy.url, None, "is not trusted"),
            (proxy.url.replace("127.0.0.1", "localhost"), proxy.certificate, "mismatch"),
            (proxy.url, proxy.certificate, "status 401"),
            (proxy.url, tmp_path / "absent.pem", "cannot read certificates"),
            (opensearch.url, proxy.certificate, "starts with https://"),
        ]:
            with pytest.raises(MentionflowError, match=message) as raised:
                write_batches(index_name, [], opensearch_url=url, opensearch_ca_location=ca_location)
            assert not isinstance(raised.value, RetryableError)
        proxy.bulk_statuses = [200]
        with pytest.raises(OpenSearchError, match="not an OpenSearch response"):
            write_batches(index_name, [parse_records([make_post_record("1")])], **proxy.get_client_settings())
