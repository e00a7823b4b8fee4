"""A word's likely corrections without context: precomputed for words seen in training, ranked on demand for others."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mentionflow.ml.blas import multiply_matrices
from mentionflow.ml.lexicon import Hashes32, find_keys, hash_word_32
from mentionflow.ml.weights import Weights
from mentionflow.spelling.candidates import (
    CandidateFeatureExtractor,
    CandidateGenerators,
    Candidates,
    Matrix,
    generate_candidates,
    select_generators,
)
from mentionflow.text.vocabulary import Indices

# Norms with their probabilities, most likely first. The remaining probability is that of leaving the word unchanged.
type RankedCandidates = list[tuple[str, float]]

MAX_RANKED_CANDIDATES = 3
# Word statistics are stored as integers, multiplied by this scale.
WORD_STATISTICS_SCALE = 10
# The layers of a `FeedForwardNetwork`, as the weights file names them.
LAYER_NAMES = ("first", "second", "last")
_MIN_PROBABILITY = 0.05
_PROBABILITY_SCALE = 255
# Letters with at most one digit, which may stand for a sound (2morow, gr8). More digits indicate a model number.
_CORRECTABLE_WORD_PATTERN = re.compile(r"(?=.{2})[^\W\d_]*\d?[^\W\d_]+(?:'[^\W\d_]+)?|[^\W\d_]+\d")


class FeedForwardNetwork:
    """A multilayer perceptron with one output. It uses float64, so that the batch size cannot change a decision.

    Args:
        arrays: The tensors of a weights file.
        name: The prefix of this network's tensor names.
    """

    def __init__(self, arrays: Mapping[str, NDArray[Any]], name: str) -> None:
        self._layers = [
            (arrays[f"{name}.{layer}.weight"].T.astype(np.float64), arrays[f"{name}.{layer}.bias"])
            for layer in LAYER_NAMES
        ]
        self.input_width = len(self._layers[0][0])

    def compute_scores(self, features: Matrix) -> Matrix:
        """Return one score per row of `features`. The output bias is omitted, because only differences matter."""
        for weight, bias in self._layers[:-1]:
            features = np.maximum(multiply_matrices(features, weight) + bias, 0)
        scores: Matrix = multiply_matrices(features, self._layers[-1][0])[:, 0]
        return scores


def is_correctable(word: str) -> bool:
    """Return whether `word` has the form of a possible misspelling, unlike a single letter or a model number."""
    return len(word) > 1 and (word.isalpha() or bool(_CORRECTABLE_WORD_PATTERN.fullmatch(word)))


def is_allowed_norm(norm: str, blocked_words: frozenset[str]) -> bool:
    """Return whether `norm` contains none of `blocked_words`."""
    return not blocked_words or blocked_words.isdisjoint(norm.split(" "))


def get_max_rank(norm: str, ranks: Mapping[str, int]) -> int:
    """Return the frequency rank of the rarest word in `norm`. A word that is not in `ranks` has `len(ranks)`."""
    if " " in norm:
        return max(get_max_rank(word, ranks) for word in norm.split(" "))
    return ranks.get(norm, len(ranks))


def select_top_candidates(candidates: Candidates, scores: Matrix) -> dict[str, RankedCandidates]:
    """Convert the ranker's scores to each word's most likely corrections. Words without a likely one are omitted."""
    # Probability 1 is reserved for the pairs that a user supplies.
    probabilities = np.minimum(_compute_group_softmax(scores, candidates.group_starts), 1 - 1 / _PROBABILITY_SCALE)
    probabilities[candidates.group_starts] = 0
    likely_indices = np.flatnonzero(probabilities >= _MIN_PROBABILITY)
    ranked_by_word: dict[str, RankedCandidates] = {}
    for index in likely_indices[np.argsort(-probabilities[likely_indices], kind="stable")].tolist():
        if len(ranked := ranked_by_word.setdefault(candidates.words[index], [])) < MAX_RANKED_CANDIDATES:
            ranked.append((candidates.norms[index], float(probabilities[index])))
    return ranked_by_word


def _compute_group_softmax(scores: Matrix, group_starts: Indices) -> Matrix:
    group_sizes = np.diff(group_starts, append=len(scores))
    exponentials = np.exp(scores - np.repeat(np.maximum.reduceat(scores, group_starts), group_sizes))
    probabilities: Matrix = exponentials / np.repeat(np.add.reduceat(exponentials, group_starts), group_sizes)
    return probabilities


def encode_candidate_table(ranked_by_word: Mapping[str, RankedCandidates], norms: list[str]) -> dict[str, NDArray[Any]]:
    """Encode ranked candidates as the tensors of a `CandidateTable`.

    Args:
        ranked_by_word: Each word's candidates.
        norms: The strings that the tensors refer to by index. Missing ones are appended to this list.
    """
    norms += sorted({norm for ranked in ranked_by_word.values() for norm, _ in ranked} - {*norms})
    norm_indices = {norm: index for index, norm in enumerate(norms)}
    rows = [
        (hash_word_32(word), norm_indices[norm], probability)
        for word, ranked in ranked_by_word.items()
        for norm, probability in ranked
    ]
    table = np.array(sorted(rows, key=lambda row: row[0])).reshape(-1, 3)
    return {
        "option_keys": table[:, 0].astype(np.uint32),
        "option_normals": table[:, 1].astype(np.min_scalar_type(len(norms))),
        "option_shares": (table[:, 2] * _PROBABILITY_SCALE).round().astype(np.uint8),
    }


class CandidateTable:
    """The ranked candidates of the words seen in training, and the ranker for other words."""

    def __init__(self, weights: Weights) -> None:
        header, arrays = weights.header, weights.arrays
        self._arrays = arrays
        self._norms: list[str] = header["normals"]
        self._blocked_words = frozenset(header["never"])
        standard_words = self._norms[: header["standard"]]
        self.generators = CandidateGenerators(standard_words, header["sounds"], header["variants"], header["rewrites"])
        self._unseen_word_generators = select_generators(self.generators, header["unseen"])
        self._feature_extractor = CandidateFeatureExtractor(header["edits"], header["variants"])
        self._ranker = FeedForwardNetwork(arrays, "ranker")

    def is_seen(self, word_hashes: Hashes32) -> NDArray[np.bool_]:
        """Return whether each word was seen in training."""
        return find_keys(self._arrays["known"], word_hashes) > 0

    def get_candidates(self, word_hashes: Hashes32) -> dict[int, RankedCandidates]:
        """Return the precomputed candidates of the words that have any, by index in `word_hashes`."""
        keys, norm_indices, probabilities = (self._arrays[f"option_{name}"] for name in ("keys", "normals", "shares"))
        starts, ends = keys.searchsorted(word_hashes).tolist(), keys.searchsorted(word_hashes, "right").tolist()
        return {
            index: [(self._norms[norm_indices.item(row)], probabilities.item(row) / _PROBABILITY_SCALE) for row in rows]
            for index, rows in enumerate(map(range, starts, ends, strict=True))
            if rows
        }

    def rank_unseen_words(self, words: Sequence[str]) -> dict[str, RankedCandidates]:
        """Generate and rank the candidates of words that were not seen in training."""
        if not words:
            return {}
        candidates = generate_candidates(
            words,
            self.generators.compute_phonetic_keys(words),
            lambda _: self._unseen_word_generators,
            lambda _, norm: is_allowed_norm(norm, self._blocked_words),
        )
        ranks = np.array([get_max_rank(norm, self.generators.ranks) for norm in candidates.norms])
        word_statistics = self._arrays["facts"][ranks] / WORD_STATISTICS_SCALE
        # An unseen word has no statistics, and the features that only training computes are zero for it.
        word_statistics[candidates.group_starts] = 0
        features = self._feature_extractor.extract_features(candidates, word_statistics)
        features = np.hstack([features, np.zeros((len(features), self._ranker.input_width - features.shape[1]))])
        return select_top_candidates(candidates, self._ranker.compute_scores(features))
