"""Suggestion of catalog entries from the frequent unlinked entities and handles of enriched mentions."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from mentionflow.linking.catalog import Catalog, find_name_in_handle, fold_text, fold_words
from mentionflow.mention import Record

_SUGGESTED_TYPES = ("company", "product")
_HANDLE_TYPE = "company"
_EXAMPLE_CONTEXT_LENGTH = 60


class CatalogSuggestion(NamedTuple):
    """A suggested catalog row.

    Attributes:
        id: The folded words of the name, joined by hyphens.
        name: The most frequent name, or a handle if the model found no entity.
        type: The entity type.
        aliases: Handles, separated by `|`.
        post_count: The number of distinct posts that contain the name or a handle.
        example: An excerpt of the first such post.
    """

    id: str
    name: str
    type: str
    aliases: str
    post_count: int
    example: str


@dataclass
class _Occurrences:
    example: str = ""
    fingerprints: set[str] = field(default_factory=set)
    # The count of each (name, entity type).
    name_counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    # The first spelling of each lowercased handle.
    handles: dict[str, str] = field(default_factory=dict)


def suggest_entries(records: Iterable[Record], catalog: Catalog, min_post_count: int) -> list[CatalogSuggestion]:
    """Suggest the companies, products and handles that `catalog` lacks, most frequent first.

    A handle that contains a suggested name becomes its alias.

    Args:
        records: Enriched mentions.
        catalog: The entries to exclude.
        min_post_count: The minimum number of distinct posts that must contain a name.
    """
    occurrences_by_key: defaultdict[str, _Occurrences] = defaultdict(_Occurrences)
    for record in records:
        for span in _iter_unlinked_spans(record["enrichment"]):
            if (key := fold_text(span.get("name") or span["text"])) and key not in catalog.surface_forms:
                occurrences = occurrences_by_key[key]
                occurrences.fingerprints.add(record["enrichment"]["fingerprint"])
                if not occurrences.example:
                    occurrences.example = _extract_excerpt(record[span["field"]], span["start"], span["end"])
                if "type" in span:
                    occurrences.name_counts[span["name"], span["type"]] += 1
                else:
                    occurrences.handles.setdefault(span["text"].lower(), span["text"])
    entity_keys = {key for key, occurrences in occurrences_by_key.items() if occurrences.name_counts}
    for key in sorted(occurrences_by_key.keys() - entity_keys):
        if entity_key := find_name_in_handle(min(occurrences_by_key[key].handles.values()), entity_keys):
            handle_occurrences = occurrences_by_key.pop(key)
            occurrences_by_key[entity_key].fingerprints |= handle_occurrences.fingerprints
            occurrences_by_key[entity_key].handles |= handle_occurrences.handles
    suggestions = [
        _build_suggestion(occurrences)
        for occurrences in occurrences_by_key.values()
        if len(occurrences.fingerprints) >= min_post_count
    ]
    return sorted(suggestions, key=lambda suggestion: (-suggestion.post_count, suggestion.id))


def _iter_unlinked_spans(enrichment: Record) -> Iterator[Record]:
    """Yield the entities of a suggested type that have no catalog id, then the handle tokens that start no entity."""
    entities = enrichment["entities"]
    yield from (entity for entity in entities if entity["type"] in _SUGGESTED_TYPES and "id" not in entity)
    entity_starts = {(entity["field"], entity["start"]) for entity in entities}
    for token in enrichment["tokens"]:
        is_handle = token["kind"] == "handle" and token["text"][0] == "@"
        if is_handle and (token["field"], token["start"]) not in entity_starts:
            yield token


def _extract_excerpt(text: str, start: int, end: int) -> str:
    """Return `text[start:end]` with the whole words within `_EXAMPLE_CONTEXT_LENGTH` characters of it."""
    window_start, window_end = max(start - _EXAMPLE_CONTEXT_LENGTH, 0), end + _EXAMPLE_CONTEXT_LENGTH
    left = text[window_start:start].partition(" ")[2] if window_start else text[:start]
    right = text[end:window_end].rpartition(" ")[0] if window_end < len(text) else text[end:]
    return left + text[start:end] + right


def _build_suggestion(occurrences: _Occurrences) -> CatalogSuggestion:
    handles = sorted(occurrences.handles.values())
    if occurrences.name_counts:
        (name, entity_type), _ = occurrences.name_counts.most_common(1)[0]
    else:
        name, entity_type = handles.pop(0), _HANDLE_TYPE
    entry_id = "-".join(fold_words(name))
    post_count = len(occurrences.fingerprints)
    return CatalogSuggestion(entry_id, name, entity_type, "|".join(handles), post_count, occurrences.example)
