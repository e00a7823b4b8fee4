"""Corrections, their parsing, and the count model that learns from them online."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from mentionflow.errors import InvalidMention
from mentionflow.linking.catalog import Catalog, CatalogEntry, compute_match_key, normalize_entity_type, validate_name
from mentionflow.linking.store import ItemStore, get_required_string
from mentionflow.mention import Record, create_mention
from mentionflow.ml.count_model import FILTER_COMBINATIONS, CountModel, SpanFeatureExtractor, update_counter
from mentionflow.ml.labels import OUTSIDE_LABEL
from mentionflow.ml.model import Model
from mentionflow.text.tokenizer import tokenize_english

# Every token of a correction uses memory in every worker.
MAX_CONTENT_LENGTH = 20_000
# FS-NER's filter chains that include the term, and those together with the chains that generalize to other terms.
TERM_CHAINS = FILTER_COMBINATIONS["TRM"]
ALL_CHAINS = tuple(dict.fromkeys(TERM_CHAINS + FILTER_COMBINATIONS["GTRM"]))

_MAX_NEGATIVE_SPAN_TOKENS = 3


class CorrectionSpan(NamedTuple):
    """Character offsets in a correction's content, with the entity type. A rejected span has no type."""

    start: int
    end: int
    type: str = ""


class Correction(NamedTuple):
    """A mention with the user's entity labels.

    Attributes:
        id: The mention's id. A later correction with the same id replaces this one.
        content: The mention's text.
        entities: The entities in `content`, sorted and disjoint.
        rejected_spans: The false positives, stored under the key `wrong`.
        is_partial: Whether `entities` may be incomplete, so that unlabeled tokens are not negative examples.
    """

    id: str
    content: str
    entities: tuple[CorrectionSpan, ...]
    rejected_spans: tuple[CorrectionSpan, ...] = ()
    is_partial: bool = False

    def to_record(self) -> Record:
        """Return the correction as a JSON object. `parse_correction` is the inverse."""
        record: Record = {"id": self.id, "content": self.content, "entities": self._serialize_spans(self.entities)}
        if self.rejected_spans:
            record["wrong"] = self._serialize_spans(self.rejected_spans)
        if self.is_partial:
            record["partial"] = True
        return record

    def _serialize_spans(self, spans: Iterable[CorrectionSpan]) -> list[Record]:
        return [
            {"start": start, "end": end, "text": self.content[start:end]} | ({"type": label} if label else {})
            for start, end, label in spans
        ]


def parse_correction(record: Record) -> Correction:
    """Parse a mention that has `entities` or `wrong`, or an enriched mention whose entities were edited.

    Unless the correction is partial, spans of `enrichment.entities` that `entities` lacks are rejected.

    Raises:
        ValueError: The mention or one of its spans is invalid.
    """
    try:
        mention = create_mention(record)
    except InvalidMention as error:
        raise ValueError(str(error)) from None
    content = [*mention.fields.values()][-1] if mention.fields else ""
    if len(content) > MAX_CONTENT_LENGTH:
        raise ValueError(
            f"the content has {len(content):,} characters; the maximum is {MAX_CONTENT_LENGTH:,}. "
            "Send only the passage that contains the entity"
        )
    enrichment = record.get("enrichment")
    predicted = enrichment.get("entities") if isinstance(enrichment, dict) else None
    labeled = record.get("entities", predicted)
    if labeled is None and "wrong" not in record:
        raise ValueError('a correction requires "entities" (all entities in its content) or "wrong"')
    entities = _parse_spans(labeled, content, is_typed=True)
    for left, right in pairwise(entities):
        if right.start < left.end:
            raise ValueError(f"the entities at {left.start}-{left.end} and {right.start}-{right.end} overlap")
    is_partial = labeled is None or record.get("partial") is True
    rejected_spans = set(_parse_spans(record.get("wrong"), content, is_typed=False))
    if not is_partial:
        rejected_spans.update(_parse_spans(predicted, content, is_typed=False))
    rejected_spans -= {CorrectionSpan(start, end) for start, end, _ in entities}
    return Correction(mention.id, content, tuple(entities), tuple(sorted(rejected_spans)), is_partial)


def _parse_spans(items: object, content: str, is_typed: bool) -> list[CorrectionSpan]:
    if not isinstance(items, list | None):
        raise ValueError(f"expected a list of entities, got {items!r:.60}")
    spans: set[CorrectionSpan] = set()
    for item in items or []:
        match item:
            case str():
                item = {"text": item}
            case [start, end, entity_type]:
                item = {"start": start, "end": end, "type": entity_type}
            case {"field": "title"}:
                continue
        if not isinstance(item, dict):
            raise ValueError(f'an entity must be an object with "text" or with "start" and "end", got {item!r:.60}')
        entity_type = normalize_entity_type(get_required_string(item, "type")) if is_typed else ""
        for start, end in _find_offsets(item, content):
            if is_typed:
                validate_name(content[start:end])
            spans.add(CorrectionSpan(start, end, entity_type))
    return sorted(spans)


def _find_offsets(item: Record, content: str) -> list[tuple[int, int]]:
    """Return the item's validated offsets or, if it has none, those of every occurrence of its text."""
    if "start" not in item and "end" not in item:
        text = get_required_string(item, "text")
        pattern = r"\s+".join(map(re.escape, text.split()))
        if offsets := [match.span() for match in re.finditer(rf"(?<!\w){pattern}(?!\w)", content, re.IGNORECASE)]:
            return offsets
        raise ValueError(f"the entity {text!r:.60} does not occur in the content")
    start, end = item.get("start"), item.get("end")
    if not (type(start) is int and type(end) is int and 0 <= start < end <= len(content)):
        raise ValueError(
            f"invalid span start={start!r:.20}, end={end!r:.20}: expected integers, 0 <= start < end <= {len(content)}"
        )
    if item.get("text", content[start:end]) != content[start:end]:
        raise ValueError(f'the span {start}-{end} is {content[start:end]!r:.60}, but "text" is {item["text"]!r:.60}')
    return [(start, end)]


class CorrectionModel(ItemStore[Correction]):
    """FS-NER's counts over the current corrections, and a catalog of their entities.

    The state consists of counts only, so it is independent of the order of updates, and a removal undoes an addition.

    Args:
        model: The model whose lexicon supplies the dictionary feature.
        initial_items: The corrections from a file.

    Attributes:
        count_model: The label counts of each feature combination.
        catalog: One entry for each labeled term, with the term as its id.
        rejected_term_counts: The terms that were rejected explicitly, as opposed to left unlabeled.
    """

    def __init__(self, model: Model, initial_items: Iterable[Correction] = ()) -> None:
        self.count_model = CountModel()
        self.catalog = Catalog()
        self.rejected_term_counts: Counter[str] = Counter()
        self._model = model
        # For each term, the count of each (raw text, entity type).
        self._surface_form_counts: dict[str, Counter[tuple[str, str]]] = {}
        super().__init__(initial_items)

    def create_feature_extractor(self, token_texts: Sequence[str]) -> SpanFeatureExtractor:
        """Return the extractor of FS-NER's features for spans of one text, given its tokens' cleaned texts."""
        return SpanFeatureExtractor(token_texts, list(map(compute_match_key, token_texts)), self._model.lexicon)

    def _update_index(self, item: Correction, delta: int) -> None:
        tokens = tokenize_english(item.content)
        starts, ends = [token.start for token in tokens], [token.end for token in tokens]
        extractor = self.create_feature_extractor([token.clean_text for token in tokens])
        entities = _align_to_tokens(item.entities, starts, ends)
        rejected_spans = _align_to_tokens(item.rejected_spans, starts, ends)
        for (start_token, end_token), entity_type in entities.items():
            features = extractor.extract_span_features(start_token, end_token)
            self.count_model.update_counts([features], ALL_CHAINS, entity_type, delta)
            raw_text = item.content[starts[start_token] : ends[end_token - 1]]
            self._update_catalog(features.term, raw_text, entity_type, delta)
        for span in rejected_spans:
            features = extractor.extract_span_features(*span)
            self.count_model.update_counts([features], ALL_CHAINS, OUTSIDE_LABEL, delta)
            update_counter(self.rejected_term_counts, [features.term], delta)
        if not item.is_partial:
            negatives = [
                span for span in _iter_unlabeled_spans(extractor.terms, entities) if span not in rejected_spans
            ]
            unigrams = [extractor.extract_span_features(*span) for span in negatives if span[1] - span[0] == 1]
            self.count_model.update_counts(unigrams, ALL_CHAINS, OUTSIDE_LABEL, delta)
            # Of the longer spans, only capitalized ones are false positives often enough to justify their memory.
            ngrams = [
                extractor.extract_span_features(start_token, end_token)
                for start_token, end_token in negatives
                if end_token - start_token > 1 and tokens[start_token].clean_text[0].isupper()
            ]
            self.count_model.update_counts(ngrams, TERM_CHAINS, OUTSIDE_LABEL, delta)

    def _update_catalog(self, term: str, raw_text: str, entity_type: str, delta: int) -> None:
        counts = self._surface_form_counts.setdefault(term, Counter())
        update_counter(counts, [(raw_text, entity_type)], delta)
        if counts:
            # The most frequent form is the name. Hashtags rank last, since they have no word boundaries.
            name, entity_type = min(counts, key=lambda form: (form[0].startswith("#"), -counts[form], form))
            aliases = tuple(sorted({text for text, _ in counts if " " in text} - {name}))
            self.catalog.set_item(term, CatalogEntry(term, name, entity_type, aliases))
        else:
            del self._surface_form_counts[term]
            self.catalog.set_item(term, None)


def _align_to_tokens(
    spans: Iterable[CorrectionSpan], starts: Sequence[int], ends: Sequence[int]
) -> dict[tuple[int, int], str]:
    """Map (start_token, end_token) to the type of each span that overlaps a token."""
    aligned = {(bisect_right(ends, start), bisect_left(starts, end)): label for start, end, label in spans}
    return {span: label for span, label in aligned.items() if span[0] < span[1]}


def _iter_unlabeled_spans(terms: Sequence[str], entities: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    labeled_indices = {index for start_token, end_token in entities for index in range(start_token, end_token)}
    for start_token in range(len(terms)):
        for index in range(start_token, min(start_token + _MAX_NEGATIVE_SPAN_TOKENS, len(terms))):
            if index in labeled_indices or not terms[index]:
                break
            yield start_token, index + 1
