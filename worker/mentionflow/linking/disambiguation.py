"""Disambiguation: a logistic model of whether a match refers to its catalog entry or to a homonym."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import chain, compress
from operator import attrgetter, itemgetter
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from mentionflow.lang.resources import load_resource
from mentionflow.linking.catalog import Catalog, fold_words
from mentionflow.linking.matcher import CatalogMatchColumns
from mentionflow.linking.priors import NON_COMMERCIAL_TYPES, WordPriors, compute_entity_probabilities
from mentionflow.ml.decoding import Probabilities
from mentionflow.ml.labels import UNIVERSAL_POS
from mentionflow.ml.model import Model
from mentionflow.ml.ner import EntitySpan, compute_log_odds
from mentionflow.text.vocabulary import Indices, TokenBatch, Word

type _Mask = NDArray[np.bool_]
type _MatchFeatures = dict[str, _Mask | Probabilities]

# Log odds, fitted on benchmarks/data/homonyms-dev.tsv and on tweets with known brands or common words, then rounded.
FEATURE_WEIGHTS = {
    "bias": 0.7,
    "type_log_odds": 0.6,
    "inside_competing_entity": -3.4,
    "informative_capital": 3.4,
    "capital_of_competing_entity": -2.4,
    "lowercase": -1.9,
    "after_proper_noun": -0.9,
    "multiword": 1.8,
    "subject": 0.9,
    "bare_object": 1.5,
    "before_determiner": -1.7,
    "verb": -2.0,
    "context_word": 5.2,
    "no_context_word": -1.3,
    "commerce_keyword": 1.4,
    "commerce_similarity": 4.2,
    "capitalized_modifier": -3.4,
}
HIGH_CONFIDENCE = 0.9

# A word with at least this prior is linked in any context.
_UNAMBIGUOUS_PRIOR = 0.97
_MIN_ENTITY_PROBABILITY = 0.05
_COMMERCE_SIMILARITY_SCALE = 6
# Replaces the NER probabilities in a language that has no model.
_DEFAULT_PROBABILITY = 0.5
_COMPETING_TYPES = ("person", "location", "sports_team", "media")
_SENTENCE_DELIMITERS = '.!?…:"“(-'
_PROPER_NOUN_TAG = UNIVERSAL_POS.index("PROPN")
_BOUNDARY_TAG = len(UNIVERSAL_POS)
_COMMERCE_KEYWORDS: tuple[str, ...] = tuple(load_resource("linking", "en")["commerce_keywords"])
_CONTEXT_WORD_SUFFIXES: tuple[str, ...] = tuple(load_resource("linking", "en")["context_word_suffixes"])


class TaggedBatch(Protocol):
    """The texts of one language, with their POS tags and NER output. Without a model there are no marginals."""

    model: Model | None
    tokens: TokenBatch
    pos_tags: Indices
    marginals: Probabilities
    entities: list[EntitySpan]


class MatchScorer:
    """Scores one batch's catalog matches.

    Args:
        matches: At least one match.
        catalog: The catalog that was matched.
        priors: The word statistics of the batch's language, or of the default model.
        batch: The tagged texts.
        keys: The match key of each token.
    """

    def __init__(
        self, matches: CatalogMatchColumns, catalog: Catalog, priors: WordPriors, batch: TaggedBatch, keys: list[str]
    ) -> None:
        self._matches = matches
        self._batch = batch
        self._keys = keys
        self._priors = priors
        self._start_tokens, self._end_tokens = np.array(matches.start_tokens), np.array(matches.end_tokens)
        offsets = batch.tokens.segments.offsets
        segment_indices = offsets.searchsorted(self._start_tokens, "right") - 1
        self._segment_starts, self._segment_ends = offsets[segment_indices], offsets[segment_indices + 1]

        # By token, from the model's entities.
        self._competing_entity_lengths = np.zeros(len(keys), np.intp)
        self._is_brand_start = np.zeros(len(keys), bool)
        for start_token, end_token, entity_type, confidence in batch.entities:
            if entity_type not in NON_COMMERCIAL_TYPES:
                self._is_brand_start[start_token] = confidence > 0.5
            elif end_token - start_token > 1 and entity_type in _COMPETING_TYPES:
                self._competing_entity_lengths[start_token:end_token] = end_token - start_token

        # By match, from its entry.
        entries = list(map(catalog.items.__getitem__, map(attrgetter("entry_id"), matches.surface_forms)))
        self._context_words: list[tuple[str, ...]] = list(map(attrgetter("context"), entries))
        self._has_context_words = np.fromiter(map(bool, self._context_words), bool)
        entry_types = map(attrgetter("type"), entries)
        self._is_commercial = ~np.fromiter(map(NON_COMMERCIAL_TYPES.__contains__, entry_types), bool)

    def predict_proba(self) -> Probabilities:
        """Return the probability that each match refers to its entry, rounded to 3 decimals."""
        features = self.extract_features()
        logits = np.zeros(len(self._start_tokens))
        for name, weight in FEATURE_WEIGHTS.items():
            logits += weight * features[name]
        probabilities = 1 / (1 + np.exp(-logits))
        probabilities[features["handle"] > 0] = 1
        # Computing a prior runs the model, so it is skipped where it would not change the decision.
        is_undecided = (probabilities < HIGH_CONFIDENCE) & np.logical_not(features["inside_competing_entity"])
        indices = np.flatnonzero(is_undecided).tolist()
        may_be_entity = features["entity_probability"][indices] > _MIN_ENTITY_PROBABILITY
        probabilities[self._filter_unambiguous(indices, may_be_entity)] = 1
        rounded: Probabilities = probabilities.round(3)
        return rounded

    def extract_features(self) -> _MatchFeatures:
        """Return an array with one value per match for each key of `FEATURE_WEIGHTS`, and for intermediate features."""
        first_tokens = list(map(self._batch.tokens.tokens.__getitem__, self._start_tokens.tolist()))
        is_lowercase = np.fromiter(map(str.islower, map(itemgetter(1), first_tokens)), bool)
        is_handle = np.fromiter(map("handle".__eq__, map(itemgetter(3), first_tokens)), bool)
        word_counts = np.fromiter(map(len, map(attrgetter("words"), self._matches.surface_forms)), np.intp)
        features = (
            self._extract_ner_features()
            | self._extract_pos_features()
            | self._extract_case_features(is_lowercase)
            | self._extract_context_features()
        )
        informative_capital = features["informative_capital"]
        return features | {
            "handle": is_handle,
            "bias": np.ones(len(first_tokens)),
            "capital_of_competing_entity": informative_capital * features["competing_type_probability"],
            "capitalized_modifier": features["before_noun"] * ~is_lowercase * np.logical_not(informative_capital),
            "multiword": (self._end_tokens - self._start_tokens > 1) & (word_counts > 1),
        }

    def _filter_unambiguous(self, indices: list[int], may_be_entity: _Mask) -> list[int]:
        """Return the `indices` of the matches that contain a word that is an entity in any context."""
        start_tokens, end_tokens, surface_forms = self._matches
        keys = self._keys
        may_be_entity = may_be_entity | self._priors.are_uncommon([keys[start_tokens[index]] for index in indices])
        may_be_entity |= (self._end_tokens - self._start_tokens)[indices] > 1
        indices = list(compress(indices, may_be_entity.tolist()))
        # A multiword name written as one token is scored as that token, which may be a common word.
        match_words = [
            surface_forms[index].words if end_tokens[index] - start_tokens[index] > 1 else (keys[start_tokens[index]],)
            for index in indices
        ]
        priors = self._priors.get_entity_priors(chain.from_iterable(match_words))
        return [
            index
            for index, words in zip(indices, match_words, strict=True)
            if any(
                priors[word].get_probability(self._is_commercial.item(index), self._has_context_words.item(index))
                >= _UNAMBIGUOUS_PRIOR
                for word in words
            )
        ]

    def _extract_ner_features(self) -> _MatchFeatures:
        batch, start_tokens, end_tokens = self._batch, self._start_tokens, self._end_tokens
        commercial_probabilities = entity_probabilities = np.full(len(start_tokens), _DEFAULT_PROBABILITY)
        if batch.model:
            marginals = (batch.marginals[start_tokens] + batch.marginals[end_tokens - 1]) / 2
            commercial_probabilities, entity_probabilities = compute_entity_probabilities(marginals, batch.model)
        type_probabilities = np.where(self._is_commercial, commercial_probabilities, entity_probabilities)
        is_inside_longer_entity = self._competing_entity_lengths[start_tokens] > end_tokens - start_tokens
        return {
            "type_log_odds": compute_log_odds(type_probabilities.clip(0.01, 0.99)),
            "entity_probability": entity_probabilities,
            "competing_type_probability": entity_probabilities - type_probabilities,
            "inside_competing_entity": is_inside_longer_entity & self._is_commercial,
        }

    def _extract_pos_features(self) -> _MatchFeatures:
        tags, start_tokens, end_tokens = self._batch.pos_tags, self._start_tokens, self._end_tokens
        head_tags = tags[end_tokens - 1]
        previous_tags = np.where(start_tokens > self._segment_starts, tags[start_tokens - 1], _BOUNDARY_TAG)
        next_tags = np.where(end_tokens < self._segment_ends, tags.take(end_tokens, mode="clip"), _BOUNDARY_TAG)
        is_noun = _has_pos(head_tags, "NOUN", "PROPN")
        is_modified = _has_pos(previous_tags, "DET", "ADJ", "NOUN", "PRON", "NUM")
        # Unlike a name, a common noun is rarely a subject or an object without a determiner.
        return {
            "verb": _has_pos(head_tags, "VERB"),
            "subject": is_noun & ~is_modified & _has_pos(next_tags, "VERB", "AUX", "ADV"),
            "bare_object": is_noun & _has_pos(previous_tags, "ADP", "VERB") & ~_has_pos(next_tags, "NOUN", "PROPN"),
            "before_determiner": _has_pos(next_tags, "DET"),
            "before_noun": _has_pos(next_tags, "NOUN", "ADJ"),
        }

    def _extract_case_features(self, is_lowercase: _Mask) -> _MatchFeatures:
        """A capital letter is uninformative at the start of a sentence, and after another capitalized word."""
        tokens, tags = self._batch.tokens.tokens, self._batch.pos_tags
        is_informative, follows_proper_noun = np.zeros((2, len(is_lowercase)), bool)
        indices = np.flatnonzero(~is_lowercase)
        for index, segment_start in zip(indices.tolist(), self._segment_starts[indices].tolist(), strict=True):
            start_token, end_token = self._matches.start_tokens[index], self._matches.end_tokens[index]
            previous = start_token - 1
            _, previous_text, _, previous_kind = tokens[previous]
            if end_token - start_token > 1 and tokens[end_token - 1][1].istitle():
                is_informative[index] = True
            elif start_token == segment_start or not tokens[start_token][1][0].isupper():
                continue
            elif previous_kind == "word":
                follows_brand = self._is_brand_start[previous]
                if tags[previous] == _PROPER_NOUN_TAG and not follows_brand and previous_text.istitle():
                    follows_proper_noun[index] = True
                else:
                    is_informative[index] = previous_text.islower() or (
                        (previous == segment_start or follows_brand) and not previous_text.isupper()
                    )
            else:
                is_informative[index] = (
                    previous_kind in ("punct", "number", "symbol") and previous_text[0] not in _SENTENCE_DELIMITERS
                )
        return {
            "lowercase": is_lowercase,
            "informative_capital": is_informative,
            "after_proper_noun": follows_proper_noun,
        }

    def _extract_context_features(self) -> _MatchFeatures:
        keys, segments = self._keys, self._batch.tokens.segments
        has_context_match = np.zeros(len(self._start_tokens), bool)
        for index in np.flatnonzero(self._has_context_words).tolist():
            start_token, end_token = self._matches.start_tokens[index], self._matches.end_tokens[index]
            context_keys = keys[self._segment_starts[index] : start_token] + keys[end_token : self._segment_ends[index]]
            has_context_match[index] = not _expand_inflections(self._context_words[index]).isdisjoint(context_keys)
        is_commerce_keyword = segments.vocabulary.get_cached_table(_are_commerce_keywords)[segments.word_ids]
        return {
            "context_word": has_context_match,
            "no_context_word": self._has_context_words & ~has_context_match,
            "commerce_keyword": (self._sum_over_context(is_commerce_keyword) > 0) & self._is_commercial,
            "commerce_similarity": self._compute_commerce_similarity() * self._is_commercial,
        }

    def _compute_commerce_similarity(self) -> Probabilities:
        """Return the scaled mean similarity to the commerce keywords of the content words in each match's context."""
        segments = self._batch.tokens.segments
        similarities = segments.vocabulary.get_cached_table(self._priors.compute_commerce_similarity)[segments.word_ids]
        similarities *= _has_pos(self._batch.pos_tags, "NOUN", "PROPN", "VERB", "ADJ")
        word_counts = np.maximum(self._sum_over_context(similarities != 0), 1)
        return _COMMERCE_SIMILARITY_SCALE * self._sum_over_context(similarities) / word_counts

    def _sum_over_context(self, values: _Mask | Probabilities) -> Probabilities:
        """Sum the per-token `values` over each match's segment, excluding the match."""
        prefix_sums = np.append(0.0, np.cumsum(values))
        sums: Probabilities = (
            prefix_sums[self._segment_ends]
            - prefix_sums[self._end_tokens]
            + prefix_sums[self._start_tokens]
            - prefix_sums[self._segment_starts]
        )
        return sums


def _has_pos(tags: Indices, *tag_names: str) -> _Mask:
    return np.array([*(tag in tag_names for tag in UNIVERSAL_POS), False])[tags]


def _are_commerce_keywords(words: Sequence[Word]) -> _Mask:
    keywords = _expand_inflections(_COMMERCE_KEYWORDS)
    return np.array([text.lower() in keywords for text, _ in words], bool)


@lru_cache(10_000)
def _expand_inflections(phrases: tuple[str, ...]) -> frozenset[str]:
    """Return the match keys of `phrases` and of each of their words, with plural and verb forms."""
    words = [word for phrase in phrases for word in (*fold_words(phrase), "".join(fold_words(phrase))) if word]
    stems = {stem for word in words for stem in (word, word.removesuffix("e"), word.removesuffix("s")) if len(stem) > 2}
    return frozenset([*words, *(stem + suffix for stem in stems for suffix in _CONTEXT_WORD_SUFFIXES)])
