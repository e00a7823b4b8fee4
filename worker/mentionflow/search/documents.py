"""Converts records of the output topics to index operations, with documents that the mapping cannot reject."""

import hashlib
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from aiokafka import ConsumerRecord

from mentionflow.errors import InvalidMention
from mentionflow.io.dates import format_date, from_milliseconds, parse_date
from mentionflow.kafka.links import SCALAR_LINK_FIELDS, Links, extract_links, is_identifier_list
from mentionflow.kafka.ordering import Version
from mentionflow.mention import Record, dump_json, load_json
from mentionflow.search.schema import INDEX_SETTINGS, MAPPINGS

MAX_ID_BYTES = 512
MAX_ENTITIES: int = INDEX_SETTINGS["index.mapping.nested_objects.limit"]
MAX_KEYWORD_LENGTH: int = MAPPINGS["properties"]["id"]["ignore_above"]
MAX_ANNOTATION_DEPTH = 5
MAX_ANNOTATION_VALUES = 1000

VERSION_FIELD = "@kafka"
"""The field that holds the position and origin of the record from which a document was written."""

_TOKENS_KEY = b',"tokens":['
_MAPPED_FIELDS = MAPPINGS["properties"].keys()
_NAMED_ENTITY_TYPES = MAPPINGS["properties"]["names"]["properties"].keys()
_REQUIRED_FIELDS = {"id", "enrichment", "created_at"}
_SCALAR_FIELDS = {"title", "content", "text", "source", "url", *SCALAR_LINK_FIELDS}
_ANNOTATION_KEY_PATTERN = re.compile(r"[^\W_][\w -]{0,63}")
# What `format_date` returns for a whole second. Formatting it again would cost more than parsing it.
_FORMATTED_DATE_PATTERN = re.compile(r"\d{4}-\d\d-\d\dT(?!24)\d\d:\d\d:\d\dZ", re.ASCII)
_MAX_TIMESTAMP_MS = 253_402_300_799_999  # The end of the year 9999.
# Consecutive posts of a busy stream share their second. It is small, because a key is as long as its field.
_DATE_CACHE_SIZE = 64


@dataclass(slots=True)
class IndexOperation:
    """The write or removal of one mention's document.

    Attributes:
        record: The Kafka record that the operation was parsed from.
        mention_id: The mention's ID.
        document_id: The document's `_id`.
        version: The record's ordering key.
        source: The JSON document, or None to remove it.
        links: The mention's links, if it has any.
        outcome: Set by the writer: `indexed`, `deleted`, `filtered`, `superseded` or `dead-letter`.
        error: Set by the writer if OpenSearch rejected the document.
    """

    record: ConsumerRecord
    mention_id: str
    document_id: str
    version: Version
    source: bytes | None
    links: Links | None = None
    outcome: str = "superseded"
    error: InvalidMention | None = None


def parse_enriched_record(record: ConsumerRecord) -> IndexOperation:
    """Convert a record of the enriched topic.

    Raises:
        InvalidMention: The record is neither an enriched mention nor a tombstone with a UTF-8 key.
    """
    version = Version.from_output(record)
    try:
        if record.value is None:
            mention_id = record.key.decode()
            return IndexOperation(record, mention_id, to_document_id(mention_id), version, None)
        mention = _load_without_tokens(record.value)
        mention_id = mention["id"]
        document_id = to_document_id(mention_id)
        if mention.get("deleted") is True:
            return IndexOperation(record, mention_id, document_id, version._replace(is_deletion=True), None)
        document = _build_document(mention, version)
        return IndexOperation(record, mention_id, document_id, version, dump_json(document), extract_links(document))
    except AttributeError, LookupError, TypeError, ValueError:
        raise InvalidMention("not-enriched", "expected an enriched mention, or a tombstone keyed by an ID") from None


def parse_legacy_filtered_record(record: ConsumerRecord) -> IndexOperation | None:
    """Return the removal that a mention on the filtered topic implies if it has no origin header, else None.

    Release 0.1.0 did not always retract such a mention from the enriched topic.
    """
    if record.value is None or not record.key or (version := Version.from_output(record)).origin:
        return None
    mention_id = record.key.decode(errors="replace")
    return IndexOperation(record, mention_id, to_document_id(mention_id), version, None)


def parse_filtered_links(record: ConsumerRecord) -> Links | None:
    """Return the links of a record of the filtered topic, or None if it has none or is not a mention."""
    with suppress(InvalidMention):
        mention = load_json(record.value) if record.value else None
        if isinstance(mention, dict) and isinstance(mention.get("id"), str):
            date = parse_date(mention.get("created_at"))
            return extract_links(mention | {"created_at": date and format_date(date)})
    return None


def to_document_id(mention_id: str) -> str:
    """Return `mention_id`, or its SHA-256 hash if it exceeds OpenSearch's limit for an `_id`.

    Raises:
        ValueError: `mention_id` is empty.
    """
    if mention_id.isascii() and 0 < len(mention_id) <= MAX_ID_BYTES:
        return mention_id
    encoded = mention_id.encode()
    if not encoded:
        raise ValueError("the mention ID is empty")
    return mention_id if len(encoded) <= MAX_ID_BYTES else f"sha256:{hashlib.sha256(encoded).hexdigest()}"


def encode_version(version: Version) -> dict[str, str]:
    """Return the value of `VERSION_FIELD` for `version`."""
    if version.origin is None:
        return {"position": version.position.encode()}
    return {"position": version.position.encode(), "origin": version.origin.encode()}


def _load_without_tokens(value: bytes) -> Any:
    """Decode a mention without its tokens. They are most of the record and come last, so they are cut off unparsed.

    A quote inside a JSON string is escaped, so no text can match the key.
    """
    start = value.find(_TOKENS_KEY)  # Searching from the end would scan all the tokens.
    if start > 0 and value.find(b"]", start) == len(value) - 3 and value.endswith(b"]}}"):
        mention = load_json(value[:start] + b"}}")
        if next(reversed(mention)) == "enrichment":
            return mention
    mention = load_json(value)
    mention.get("enrichment", {}).pop("tokens", None)
    return mention


def _build_document(mention: Record, version: Version) -> Record:
    """Add the derived fields in place, and move each value that the mapping could reject to `unindexed`."""
    unindexed = {
        name: value
        for name, value in mention.items()
        if not (name in _REQUIRED_FIELDS or (type(value) is str and name in _SCALAR_FIELDS))  # Saves most of the calls.
        and not _is_indexable_field(name, value)
    }
    for name in unindexed:
        del mention[name]
    raw_date = mention.get("created_at")
    created_at = _normalize_date(raw_date) if isinstance(raw_date, (str, int, float)) else None
    timestamp = created_at or _format_timestamp(version.timestamp)
    mention["@timestamp"] = timestamp
    if raw_date is not None and raw_date != timestamp:
        unindexed["created_at"] = mention.pop("created_at")
        if created_at:
            mention["created_at"] = timestamp

    enrichment = mention["enrichment"]
    entities = enrichment["entities"]
    if entities:
        mention["names"] = _group_names_by_type(entities)
    if len(entities) > MAX_ENTITIES:
        unindexed["entities"], enrichment["entities"] = entities, _deduplicate_entities(entities)[:MAX_ENTITIES]
    if "annotations" in enrichment and (annotations := _remove_unindexable_annotations(enrichment["annotations"])):
        unindexed["annotations"] = annotations
    if unindexed:
        mention["unindexed"] = unindexed
    mention[VERSION_FIELD] = encode_version(version)
    return mention


@lru_cache(_DATE_CACHE_SIZE, typed=True)
def _normalize_date(value: str | float) -> str | None:
    """Return a `created_at` in ISO 8601, or None if it is not a date."""
    if not (date := parse_date(value)):
        return None
    return value if isinstance(value, str) and _FORMATTED_DATE_PATTERN.fullmatch(value) else format_date(date)


@lru_cache(_DATE_CACHE_SIZE)
def _format_timestamp(timestamp_ms: int) -> str:
    return format_date(from_milliseconds(min(timestamp_ms, _MAX_TIMESTAMP_MS)))


def _is_indexable_field(name: str, value: object) -> bool:
    if name in _SCALAR_FIELDS:
        return value is None or isinstance(value, (str, int, float))
    if name == "version_ids":
        return value is None or is_identifier_list(value)
    if name in _MAPPED_FIELDS:
        return False  # Except for `_REQUIRED_FIELDS` they are derived, and the mention's value would collide.
    # OpenSearch reads a dot as a path separator, reserves some names with an underscore, and rejects blank names.
    return name[:1].isalnum() and "." not in name


def _remove_unindexable_annotations(annotations: Record) -> Record:
    """Remove and return the annotations that the `flat_object` field could reject, or that exceed the value limit."""
    removed = {}
    remaining_count = MAX_ANNOTATION_VALUES
    for key, value in list(annotations.items()):
        value_count = _count_annotation_values({key: value}, 0)
        if value_count <= remaining_count:
            remaining_count -= value_count
        else:
            removed[key] = annotations.pop(key)
    return removed


def _count_annotation_values(value: object, depth: int) -> int:
    """Count the scalars in `value`. One that cannot be indexed makes the count exceed `MAX_ANNOTATION_VALUES`."""
    over_limit = MAX_ANNOTATION_VALUES + 1
    if isinstance(value, dict):
        if not all(map(_ANNOTATION_KEY_PATTERN.fullmatch, value)):
            return over_limit
        value = list(value.values())
    if not isinstance(value, list):
        return 1 if len(str(value)) <= MAX_KEYWORD_LENGTH else over_limit
    if depth > MAX_ANNOTATION_DEPTH:
        return over_limit
    return sum(_count_annotation_values(item, depth + 1) for item in value)


def _group_names_by_type(entities: list[Record]) -> dict[str, list[str]]:
    """Flatten the entities' names, because Grafana and OpenSearch Dashboards cannot aggregate nested fields."""
    names: dict[str, list[str]] = {}
    for entity in entities:
        if entity["type"] in _NAMED_ENTITY_TYPES:
            names.setdefault(entity["type"], []).append(entity["name"])
    return names


def _deduplicate_entities(entities: list[Record]) -> list[Record]:
    """Return one entity for each name, type and ID, with the catalog's entities first."""
    distinct = {(entity["name"], entity["type"], entity.get("id")): entity for entity in entities}
    return sorted(distinct.values(), key=lambda entity: "id" not in entity)
