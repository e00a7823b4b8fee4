"""Named entity recognition: decodes a tagger's scores into entity spans with calibrated probabilities."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mentionflow.ml.decoding import Lattice, Posterior, Probabilities, Tagger
from mentionflow.ml.labels import build_bio_constraints, get_entity_types
from mentionflow.text.vocabulary import NON_ENTITY_WORDS, Indices, Segments, Word


class Calibration(NamedTuple):
    """Platt scaling: a linear function of a span's log odds, fitted so that confidence estimates precision."""

    slope: float = 1.0
    intercept: float = 0.0

    def apply(self, probabilities: Probabilities) -> Probabilities:
        """Return the calibrated probabilities."""
        calibrated: Probabilities = 1 / (1 + np.exp(-self.slope * compute_log_odds(probabilities) - self.intercept))
        return calibrated


def compute_log_odds(probabilities: Probabilities) -> Probabilities:
    """Return the logit of each probability, after clipping it to [1e-6, 1 - 1e-6]."""
    clipped = np.minimum(np.maximum(probabilities, 1e-6), 1 - 1e-6)
    log_odds: Probabilities = np.log(clipped / (1 - clipped))
    return log_odds


class EntitySpan(NamedTuple):
    """An entity that covers the tokens `start_token:end_token` of a batch."""

    start_token: int
    end_token: int
    type: str
    confidence: float


class NerOutput(NamedTuple):
    """The predictions for a batch.

    Attributes:
        entities: The entity spans, in token order.
        marginals: The probability of each label at each token.
        best_label_probabilities: Each token's marginal probability of its label on the best path.
    """

    entities: list[EntitySpan]
    marginals: Probabilities
    best_label_probabilities: Probabilities


class EntityRecognizer:
    """Predicts entities with a tagger whose labels are in the order of `build_bio_labels`.

    Attributes:
        types: The entity types that it predicts.
        tagger: The tagger that scores the labels.
    """

    def __init__(self, tagger: Tagger, calibration: Calibration) -> None:
        self.types = get_entity_types(tagger.labels)
        self.tagger = tagger
        self._calibration = calibration
        self._transitions = tagger.transitions + build_bio_constraints(len(tagger.labels))

    def predict(self, segments: Segments, pos_tags: Indices) -> NerOutput:
        """Predict the entities of `segments`, given each token's index in `UNIVERSAL_POS`."""
        outputs = [
            self._predict_slice(subset, pos_tags[token_range], token_range.start)
            for token_range, subset in segments.iter_slices()
        ]
        if len(outputs) == 1:
            return outputs[0]
        entities, marginals, probabilities = zip(*outputs, strict=True)
        return NerOutput(list(chain.from_iterable(entities)), np.concatenate(marginals), np.concatenate(probabilities))

    def _predict_slice(self, segments: Segments, pos_tags: Indices, token_offset: int) -> NerOutput:
        emissions = self.tagger.compute_emissions(segments, pos_tags)
        emissions[segments.vocabulary.get_cached_table(_compute_non_entity_mask)[segments.word_ids], 1:] = -np.inf
        emissions[segments.offsets[:-1], 2::2] = -np.inf  # A segment cannot start with an I- label.
        lattice = Lattice.from_offsets(segments.offsets)
        path = lattice.decode_viterbi(emissions, self._transitions)
        posterior = lattice.run_forward_backward(emissions, self._transitions)
        marginals = posterior.compute_marginals()
        path_marginals = marginals[np.arange(len(path)), path]
        return NerOutput(self._extract_spans(path, posterior, path_marginals, token_offset), marginals, path_marginals)

    def _extract_spans(
        self, path: Indices, posterior: Posterior, path_marginals: Probabilities, token_offset: int
    ) -> list[EntitySpan]:
        (entity_tokens,) = path.nonzero()
        if not len(entity_tokens):
            return []
        labels = path[entity_tokens]
        is_begin = labels & 1
        # These two index `entity_tokens`.
        (first_indices,) = is_begin.nonzero()
        last_indices = np.concatenate([first_indices[1:], [len(entity_tokens)]]) - 1
        # P(span) = P(B- at its first token) * P(I- follows each token but the last) * P(I- does not follow the last).
        factors = posterior.compute_transition_probabilities(entity_tokens, labels, labels + is_begin)
        factors[last_indices] = 1 - factors[last_indices]
        probabilities = path_marginals[entity_tokens[first_indices]] * np.multiply.reduceat(factors, first_indices)
        start_tokens = (entity_tokens[first_indices] + token_offset).tolist()
        end_tokens = (entity_tokens[last_indices] + (token_offset + 1)).tolist()
        types = [self.types[label // 2] for label in labels[first_indices].tolist()]
        confidences = self._calibration.apply(probabilities).round(3).tolist()
        return list(map(EntitySpan, start_tokens, end_tokens, types, confidences, strict=True))


def _compute_non_entity_mask(words: Sequence[Word]) -> NDArray[np.bool_]:
    return np.array([word in NON_ENTITY_WORDS for word in words], bool)
