"""Alternative entity taggers: a two-step CRF, and FS-NER."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from mentionflow.ml.count_model import FILTER_COMBINATIONS, CountModel, SpanFeatureExtractor, SpanFeatures
from mentionflow.ml.crf import CrfTagger
from mentionflow.ml.decoding import Lattice, ScoreArray
from mentionflow.ml.features import FeatureExtractor
from mentionflow.ml.labels import build_bio_constraints, build_bio_labels
from mentionflow.ml.lexicon import Lexicon
from mentionflow.ml.weights import Weights
from mentionflow.text.vocabulary import Indices, Segments

BIO_PREFIXES = ("O", "B", "I")
_INSIDE_INDEX = BIO_PREFIXES.index("I")
# Added to a probability to keep its logarithm finite.
_SMOOTHING = 1e-4


def get_bio_prefix_indices(labels: Indices) -> Indices:
    """Map label indices in the order of `build_bio_labels` to indices in `BIO_PREFIXES`."""
    return np.where(labels > 0, 2 - labels % 2, 0)


class TwoStepTagger:
    """A `Tagger` that first finds untyped spans, then classifies each span.

    Args:
        crf: The weights of both steps, which use the same features. Its labels are `BIO_PREFIXES`, then the types.
    """

    def __init__(self, crf: CrfTagger) -> None:
        prefix_count = len(BIO_PREFIXES)
        self.labels = build_bio_labels(crf.labels[prefix_count:])
        self.is_slow = crf.is_slow
        self._crf = crf
        self._prefix_indices = get_bio_prefix_indices(np.arange(len(self.labels)))
        self._span_transitions = crf.transitions[:prefix_count, :prefix_count] + build_bio_constraints(prefix_count)
        self.transitions: ScoreArray = crf.transitions[np.ix_(self._prefix_indices, self._prefix_indices)]

    def compute_emissions(self, segments: Segments, pos_tags: Indices) -> ScoreArray:
        """Return the score of each label at each token. See `Tagger.compute_emissions`.

        A span's best type adds 0 to its score and the other types less, so an uncertain type never removes a span.
        """
        prefix_scores, type_scores = np.hsplit(self._crf.compute_emissions(segments, pos_tags), [len(BIO_PREFIXES)])
        prefix_scores[segments.offsets[:-1], _INSIDE_INDEX] = -np.inf
        path = Lattice(segments.offsets).decode_viterbi(prefix_scores, self._span_transitions)
        start_tokens = np.flatnonzero(path != _INSIDE_INDEX)
        lengths = np.diff(start_tokens, append=len(path))
        span_type_scores = np.add.reduceat(type_scores, start_tokens) / lengths[:, None]
        type_penalties = np.repeat(span_type_scores - span_type_scores.max(1, keepdims=True), lengths, axis=0)
        emissions: ScoreArray = prefix_scores[:, self._prefix_indices]
        emissions[:, 1:] += np.repeat(type_penalties, 2, axis=1)
        return emissions


class CountTagger:
    """A `Tagger` for the `filters` engine, which classifies each token with a `CountModel`."""

    is_slow = False

    def __init__(self, weights: Weights, feature_extractor: FeatureExtractor) -> None:
        self.labels: list[str] = weights.header["labels"]
        self.transitions: ScoreArray = np.zeros((len(self.labels), len(self.labels)), np.float32)
        self._chains = FILTER_COMBINATIONS[weights.header["combination"]]
        self._lexicon = feature_extractor.lexicon
        self._model = CountModel()
        self._model.counts.update({label: Counter(counts) for label, counts in weights.header["counts"].items()})

    def compute_emissions(self, segments: Segments, pos_tags: Indices) -> ScoreArray:
        """Return the log probability of each label at each token. A token without counts gets the first label."""
        label_indices = {label: index for index, label in enumerate(self.labels)}
        probabilities = np.zeros((len(segments.word_ids), len(self.labels)), np.float32)
        for token_index, features in enumerate(iter_token_features(segments, self._lexicon)):
            distribution = self._model.predict_proba(features, self._chains) or {self.labels[0]: 1.0}
            for label, probability in distribution.items():
                probabilities[token_index, label_indices[label]] = probability
        emissions: ScoreArray = np.log(probabilities + _SMOOTHING, dtype=np.float32)
        return emissions


def iter_token_features(segments: Segments, lexicon: Lexicon) -> Iterator[SpanFeatures]:
    """Yield the features of each token as a span of length 1. Training and inference share this code."""
    forms = [form for form, _ in segments.get_words()]
    for start, end in pairwise(segments.offsets.tolist()):
        extractor = SpanFeatureExtractor(forms[start:end], [form.lower() for form in forms[start:end]], lexicon)
        yield from (extractor.extract_span_features(index, index + 1) for index in range(end - start))
