"""Application of the catalog and the corrections to a batch's entities."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

import numpy as np

from mentionflow.linking.catalog import Catalog, CatalogEntry
from mentionflow.linking.corrections import ALL_CHAINS, TERM_CHAINS, CorrectionModel
from mentionflow.linking.disambiguation import HIGH_CONFIDENCE, MatchScorer, TaggedBatch
from mentionflow.linking.matcher import CatalogMatch, MatchKeyEncoder, find_matches
from mentionflow.linking.priors import WordPriors
from mentionflow.ml.count_model import CAPITALIZED, SpanFeatures
from mentionflow.ml.labels import OUTSIDE_LABEL
from mentionflow.ml.ner import EntitySpan

_DECISION_THRESHOLD = 0.5


class EntityLink(NamedTuple):
    """The provenance of an entity that the catalog or a correction produced.

    Attributes:
        source: `catalog` or `feedback`.
        name: The canonical name.
        entry: The catalog entry, if the entity has one.
    """

    source: str
    name: str
    entry: CatalogEntry | None = None


class LinkedBatch(TaggedBatch, Protocol):
    """A tagged batch with the links of its entities, keyed by start token."""

    links: dict[int, EntityLink]


class CatalogLinker:
    """Links the texts of one language to one catalog.

    Args:
        catalog: The catalog, which may change between calls.
        priors: The word statistics of the language's model, or of the default model.
        match_fuzzy: Whether misspellings match. It requires that `priors` are of the texts' language.
        infer_handles: Whether a handle that the catalog does not list may match a name that it contains.
    """

    def __init__(self, catalog: Catalog, priors: WordPriors, match_fuzzy: bool, infer_handles: bool = True) -> None:
        self._catalog = catalog
        self._priors = priors
        self._encoder = MatchKeyEncoder(catalog, priors if match_fuzzy else None, infer_handles)

    def score_matches(self, batch: TaggedBatch, min_probability: float = 0) -> list[tuple[CatalogMatch, float]]:
        """Return each match with the probability that it refers to its entry, if that is at least `min_probability`."""
        match_keys = self._encoder.encode(batch.tokens)
        start_tokens, end_tokens, surface_forms = matches = find_matches(self._catalog, batch.tokens, match_keys)
        if not start_tokens:
            return []
        probabilities = MatchScorer(matches, self._catalog, self._priors, batch, match_keys.keys).predict_proba()
        return [
            (CatalogMatch(start_tokens[index], end_tokens[index], surface_forms[index]), probabilities.item(index))
            for index in np.flatnonzero(probabilities >= min_probability).tolist()
        ]

    def link_entities(self, batch: LinkedBatch) -> None:
        """Add the accepted matches to the entities and links of `batch`, replacing the entities that they overlap."""
        linked_entities = []
        for (start_token, end_token, surface_form), probability in self.score_matches(batch, _DECISION_THRESHOLD):
            entry = self._catalog.items[surface_form.entry_id]
            entity = EntitySpan(start_token, end_token, entry.type, probability)
            linked_entities.append((entity, EntityLink("catalog", entry.name, entry)))
        _merge_entities(batch, linked_entities)


class CorrectionApplier:
    """Applies the correction model to the texts of one language.

    Args:
        corrections: The correction model, which may change between calls.
        linker: A linker over `corrections.catalog`.
        get_canonical_name: Returns the canonical name of an entity's text.
    """

    def __init__(
        self, corrections: CorrectionModel, linker: CatalogLinker, get_canonical_name: Callable[[str], str]
    ) -> None:
        self._corrections = corrections
        self._linker = linker
        self._get_canonical_name = get_canonical_name

    def apply_corrections(self, batch: LinkedBatch) -> None:
        """Remove false positives from the entities of `batch`, add missed entities, and correct types."""
        scored_matches = self._linker.score_matches(batch)
        batch.entities = entities = [entity for entity in batch.entities if not self._is_false_positive(batch, entity)]
        batch.links = {
            entity.start_token: batch.links[entity.start_token]
            for entity in entities
            if entity.start_token in batch.links
        }
        entities_by_token = {
            index: entity for entity in entities for index in range(entity.start_token, entity.end_token)
        }
        linked_entities = []
        for match, probability in scored_matches:
            existing = entities_by_token.get(match.start_token) or entities_by_token.get(match.end_token - 1)
            link = batch.links.get(existing.start_token) if existing else None
            if (
                existing
                and existing.end_token - existing.start_token > match.end_token - match.start_token
                and (link or existing.confidence >= _DECISION_THRESHOLD)
            ):
                continue
            is_same_span = existing is not None and existing[:2] == match[:2]
            if not (entity := self._predict_entity(batch, match, is_same_span or probability >= _DECISION_THRESHOLD)):
                continue
            if not (existing and link and is_same_span):
                raw_name = self._corrections.catalog.items[match.surface_form.entry_id].name
                linked_entities.append((entity, EntityLink("feedback", self._get_canonical_name(raw_name))))
            elif existing.type != entity.type:
                linked_entities.append((entity, link._replace(source="feedback")))
        _merge_entities(batch, linked_entities)

    def _predict_entity(self, batch: LinkedBatch, match: CatalogMatch, is_likely_entity: bool) -> EntitySpan | None:
        """Return the match as an entity of its majority type, or None if the counts reject it.

        Unless `is_likely_entity`, the term must have been labeled in the same case, and all chains must accept it.
        """
        count_model = self._corrections.count_model
        features = self._extract_features(batch, match.start_token, match.end_token)
        features = features._replace(term=match.surface_form.entry_id)
        probabilities = count_model.predict_proba(features, TERM_CHAINS)
        if probabilities.pop(OUTSIDE_LABEL, 0) >= _DECISION_THRESHOLD:
            return None
        if not is_likely_entity and (
            count_model.predict_proba(features, ("TN",)).keys() <= {OUTSIDE_LABEL}
            or count_model.predict_proba(features, ALL_CHAINS).get(OUTSIDE_LABEL, 0) >= _DECISION_THRESHOLD
        ):
            return None
        entity_type = max(sorted(probabilities), key=probabilities.__getitem__)
        return EntitySpan(match.start_token, match.end_token, entity_type, round(probabilities[entity_type], 3))

    def _is_false_positive(self, batch: LinkedBatch, entity: EntitySpan) -> bool:
        features = self._extract_features(batch, entity.start_token, entity.end_token)

        def is_rejected_by(*chains: str) -> bool:
            return (
                self._corrections.count_model.predict_proba(features, chains).get(OUTSIDE_LABEL, 0)
                > _DECISION_THRESHOLD
            )

        if not is_rejected_by(*TERM_CHAINS):
            return False
        is_explicit = features.term in self._corrections.rejected_term_counts
        is_uncertain = entity.confidence < HIGH_CONFIDENCE or is_rejected_by("TC")
        if entity.start_token in batch.links:
            # One correction of a homonym must not suppress every mention of the catalog entry.
            return is_explicit and is_uncertain
        return is_explicit or (is_rejected_by("TN") and (is_uncertain or features.case == CAPITALIZED))

    def _extract_features(self, batch: LinkedBatch, start_token: int, end_token: int) -> SpanFeatures:
        """Extract a span's features from a window of one token on either side, clipped to the span's text."""
        offsets = batch.tokens.offsets
        next_text_index = offsets.searchsorted(start_token, "right")
        window_start = max(start_token - 1, int(offsets[next_text_index - 1]))
        window_end = min(end_token + 1, int(offsets[next_text_index]))
        token_texts = [token[1] for token in batch.tokens.tokens[window_start:window_end]]
        extractor = self._corrections.create_feature_extractor(token_texts)
        return extractor.extract_span_features(start_token - window_start, end_token - window_start)


def _merge_entities(batch: LinkedBatch, linked_entities: Iterable[tuple[EntitySpan, EntityLink]]) -> None:
    """Add `linked_entities` to `batch`, replacing the entities that they overlap. Among them, the longest wins."""
    covered_tokens: set[int] = set()
    entities: list[EntitySpan] = []
    links: dict[int, EntityLink] = {}
    for entity, link in sorted(
        linked_entities, key=lambda pair: (pair[0].start_token - pair[0].end_token, pair[0].start_token)
    ):
        if covered_tokens.isdisjoint(span := range(entity.start_token, entity.end_token)):
            covered_tokens.update(span)
            entities.append(entity)
            links[entity.start_token] = link
    if not entities:
        return
    for entity in batch.entities:
        if covered_tokens.isdisjoint(span := range(entity.start_token, entity.end_token)):
            entities.append(entity)
            if entity.start_token in batch.links:
                links[entity.start_token] = batch.links[entity.start_token]
        elif entity.type == "product" and entity.start_token in covered_tokens:
            # If a product's name starts with its linked manufacturer, the remainder is still a product.
            remainder_start = max(covered_tokens.intersection(span)) + 1
            if remainder_start < entity.end_token and batch.tokens.tokens[remainder_start][1][0].isalnum():
                entities.append(entity._replace(start_token=remainder_start))
    batch.entities, batch.links = sorted(entities), links
