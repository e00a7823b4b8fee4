"""Finds mentions and ranks entities. User input is only ever a value, in query types that have no syntax."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from mentionflow.errors import OpenSearchError, SettingsError
from mentionflow.mention import Record
from mentionflow.search.client import PermanentError, open_client, translate_errors
from mentionflow.search.schema import INDEX_SETTINGS, validate_index_name
from mentionflow.settings import Settings

type Query = dict[str, Any]

MAX_RESULTS = 1000
# OpenSearch allows 1,024 clauses, and each word needs one for each text field.
MAX_WORDS = 100
_ENTITIES_PATH = "enrichment.entities"


@dataclass(frozen=True)
class SearchFilter:
    """The conditions that a mention must meet.

    Attributes:
        words: Words that must all occur, as written or normalized.
        entity_name: The name of an entity, in any case. One entity must match all three entity conditions.
        entity_type: The type of that entity.
        entity_id: The catalog ID of that entity.
        since: The earliest `@timestamp`, inclusive.
        until: The latest `@timestamp`, exclusive.
        annotations: Pairs of an annotation's dotted path and its exact value.
    """

    words: str = ""
    entity_name: str | None = None
    entity_type: str | None = None
    entity_id: str | None = None
    since: datetime | None = None
    until: datetime | None = None
    annotations: tuple[tuple[str, str], ...] = ()


class EntityCount(NamedTuple):
    """An entity's most frequent spelling and type, and the number of posts and of distinct texts that name it."""

    name: str
    type: str
    posts: int
    distinct_posts: int


async def find_mentions(settings: Settings, search_filter: SearchFilter, limit: int) -> tuple[int, list[Record]]:
    """Return the number of matching mentions, and the newest `limit` of them."""
    body = {
        "query": _build_query(search_filter),
        "size": limit,
        "sort": [{"@timestamp": "desc"}],
        "track_total_hits": True,
    }
    hits = (await _run_search(settings, body))["hits"]
    return hits["total"]["value"], [hit["_source"] for hit in hits["hits"]]


async def rank_entities(settings: Settings, search_filter: SearchFilter, limit: int) -> list[EntityCount]:
    """Return the `limit` entities that the most matching mentions name.

    `entity_type` restricts the ranked entities, while `entity_name` and `entity_id` restrict the mentions. Together
    they give the entities of one type that co-occur with a brand.
    """
    # Ranked by posts, not by occurrences. With breadth_first, the other counts are computed only for the top buckets.
    terms = {"field": f"{_ENTITIES_PATH}.name", "size": limit, "shard_size": 10 * limit + 100}
    names = {
        "terms": terms | {"order": {"posts": "desc"}, "collect_mode": "breadth_first"},
        "aggs": {
            "posts": {"reverse_nested": {}},
            "spelling": {"terms": {"field": f"{_ENTITIES_PATH}.name.exact", "size": 1}},
            "type": {"terms": {"field": f"{_ENTITIES_PATH}.type", "size": 1}},
            "texts": {
                "reverse_nested": {},
                "aggs": {"distinct": {"cardinality": {"field": "enrichment.fingerprint"}}},
            },
        },
    }
    typed_entities = {"filter": _build_entity_query(type=search_filter.entity_type), "aggs": {"names": names}}
    aggregations = {"entities": {"nested": {"path": _ENTITIES_PATH}, "aggs": {"typed": typed_entities}}}
    has_entity = search_filter.entity_name is not None or search_filter.entity_id is not None
    query = _build_query(search_filter, ignore_entity_type=has_entity)
    response = await _run_search(settings, {"query": query, "size": 0, "aggs": aggregations})
    return [
        EntityCount(
            bucket["spelling"]["buckets"][0]["key"],
            bucket["type"]["buckets"][0]["key"],
            bucket["posts"]["doc_count"],
            # The cardinality is an estimate above 3,000, and could exceed the total.
            min(bucket["texts"]["distinct"]["value"], bucket["posts"]["doc_count"]),
        )
        for bucket in response["aggregations"]["entities"]["typed"]["names"]["buckets"]
    ]


def _build_query(search_filter: SearchFilter, ignore_entity_type: bool = False) -> Query:
    clauses: list[Query] = []
    if (word_count := len(search_filter.words.split())) > MAX_WORDS:
        raise SettingsError(f"the search has {word_count} words; the maximum is {MAX_WORDS}")
    if word_count:
        fields = INDEX_SETTINGS["index.query.default_field"]
        match = {"query": search_filter.words, "fields": fields, "type": "cross_fields", "operator": "and"}
        clauses.append({"multi_match": match})
    entity_type = None if ignore_entity_type else search_filter.entity_type
    entity_query = _build_entity_query(name=search_filter.entity_name, id=search_filter.entity_id, type=entity_type)
    if entity_query["bool"]["filter"]:
        clauses.append({"nested": {"path": _ENTITIES_PATH, "query": entity_query}})
    bounds = {"gte": search_filter.since, "lt": search_filter.until}
    clauses += [{"range": {"@timestamp": {operator: time}}} for operator, time in bounds.items() if time]
    clauses += [{"term": {f"enrichment.annotations.{path}": value}} for path, value in search_filter.annotations]
    return {"bool": {"filter": clauses}}


def _build_entity_query(**values: str | None) -> Query:
    terms = [{"term": {f"{_ENTITIES_PATH}.{name}": value}} for name, value in values.items() if value is not None]
    return {"bool": {"filter": terms}}


async def _run_search(settings: Settings, body: Query) -> Any:
    index = validate_index_name(settings.index)
    async with open_client(settings) as client:
        try:
            with translate_errors(client):
                return await client.search(index=index, body=body, allow_partial_search_results=False)
        except PermanentError as error:
            if error.error_type == "index_not_found_exception":
                raise OpenSearchError(
                    f"the index {index} does not exist: check --index, or start `mentionflow index` first"
                ) from None
            raise
