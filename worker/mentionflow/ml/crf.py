"""Inference for a linear-chain CRF trained by CRFsuite.

The weights that a word's features add at a given window offset depend only on that word. So they are summed once per
word and offset, and a token's emission score is the sum of five cached rows. Each context-dependent template adds one
more row, which is looked up by hash.
"""

from collections.abc import Sequence

import numpy as np

from mentionflow.ml.decoding import ScoreArray
from mentionflow.ml.features import POS_FEATURE, WINDOW_RADIUS, FeatureColumns, FeatureIndex
from mentionflow.ml.labels import UNIVERSAL_POS
from mentionflow.ml.lexicon import find_keys
from mentionflow.ml.weights import Weights
from mentionflow.text.vocabulary import Indices, Segments, Word, compute_padded_indices

WINDOW_OFFSETS = range(-WINDOW_RADIUS, WINDOW_RADIUS + 1)
# The name of the feature that is active at window positions outside the segment.
BOUNDARY_FEATURE = "edge"
_WINDOW_POSITIONS = np.arange(len(WINDOW_OFFSETS))[:, None]
_WINDOW_SHIFTS = _WINDOW_POSITIONS - WINDOW_RADIUS
# The feature weights of about this many words fit in the CPU cache.
_BLOCK_WORD_COUNT = 64


class CrfTagger:
    """A `Tagger` for the `crf` engine."""

    def __init__(self, weights: Weights, columns: FeatureColumns) -> None:
        self.labels: list[str] = weights.header["labels"]
        self.transitions: ScoreArray = weights.arrays["transitions"]
        self._columns = columns
        self._feature_index = FeatureIndex(weights.header["features"])
        feature_names = self._feature_index.ids_by_feature
        self._word_feature_names = {"kind", *feature_names} - {BOUNDARY_FEATURE, POS_FEATURE}
        # Weights are stored sparsely: "places" holds the flat indices of the non-zero values.
        self._weights = np.zeros((self._feature_index.size, len(WINDOW_OFFSETS), len(self.labels)), np.float32)
        self._weights.flat[weights.arrays["places"]] = weights.arrays["weights"]
        self._boundary_scores = self._sum_weights({BOUNDARY_FEATURE: [""]})[0]
        has_pos_feature = POS_FEATURE in feature_names
        self._pos_scores = self._sum_weights({POS_FEATURE: list(UNIVERSAL_POS)}) if has_pos_feature else None
        self._hasher = None
        if "templates" in weights.header:
            from mentionflow.ml.papers.features import ContextFeatureHasher

            self._hasher = ContextFeatureHasher(columns, weights.header["templates"])
            self._template_keys = weights.arrays["keys"]
            self._template_weights = np.zeros((1 + len(self._template_keys), len(self.labels)), np.float32)
            self._template_weights.flat[weights.arrays["key_places"]] = weights.arrays["key_weights"]
        self.is_slow = bool(self._hasher and self._hasher.parser)

    def compute_emissions(self, segments: Segments, pos_tags: Indices) -> ScoreArray:
        """Return the score of each label at each token. See `Tagger.compute_emissions`."""
        padded_indices, padded_length = compute_padded_indices(segments.offsets, WINDOW_RADIUS)
        padded_tokens = np.full(padded_length, -1)
        padded_tokens[padded_indices] = np.arange(len(padded_indices))
        # Shape (window positions, tokens): the index of the token at that position, or -1 outside the segment.
        neighbors = padded_tokens.take(padded_indices + _WINDOW_SHIFTS)
        word_scores = segments.vocabulary.get_cached_table(self._compute_word_scores).reshape(-1, len(self.labels))
        window_scores = word_scores.take(segments.word_ids.take(neighbors) * len(WINDOW_OFFSETS) + _WINDOW_POSITIONS, 0)
        if self._pos_scores is not None:
            window_scores += self._pos_scores[pos_tags.take(neighbors), _WINDOW_POSITIONS]
        outside_segment = (neighbors < 0).nonzero()
        window_scores[outside_segment] = self._boundary_scores.take(outside_segment[0], 0)
        emissions: ScoreArray = np.add.reduce(window_scores)
        for keys in self._hasher.compute_keys(segments, pos_tags) if self._hasher else ():
            emissions += self._template_weights.take(find_keys(self._template_keys, keys), axis=0)
        return emissions

    def _compute_word_scores(self, words: Sequence[Word]) -> ScoreArray:
        return self._sum_weights(self._columns.compute_columns(self._word_feature_names, words))

    def _sum_weights(self, columns: dict[str, list[str]]) -> ScoreArray:
        """Sum the weights of each word's features, into an array of shape (words, window positions, labels)."""
        feature_ids = self._feature_index.get_ids(columns)
        sums = np.empty((feature_ids.shape[1], *self._weights.shape[1:]), np.float32)
        for start in range(0, len(sums), _BLOCK_WORD_COUNT):
            block = slice(start, start + _BLOCK_WORD_COUNT)
            np.add.reduce(self._weights.take(feature_ids[:, block], 0), out=sums[block])
        return sums
