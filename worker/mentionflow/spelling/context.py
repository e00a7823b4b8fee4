"""The features with which the context network chooses a token's norm. Training and inference share this code.

A token is ambiguous if its word has ranked candidates. Its choices are the unchanged word, then those candidates.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mentionflow.ml.lexicon import Hashes32, hash_word_32
from mentionflow.spelling.candidates import Matrix
from mentionflow.spelling.ranker import MAX_RANKED_CANDIDATES, RankedCandidates
from mentionflow.text.tokenizer import tokenize_english
from mentionflow.text.vocabulary import Indices, Word

CHOICE_COUNT = 1 + MAX_RANKED_CANDIDATES
# The size of the detector, an embedding table for hashed affixes and neighboring words.
DETECTOR_BUCKET_COUNT = 8192
# The hash that stands for the position before a segment's first token, and after its last.
BOUNDARY_HASH = 1
# A word's unigram count is stored as its bigram count with this hash.
UNIGRAM_HASH = 0
# Log counts are stored as integers, multiplied by this scale.
LOG_COUNT_SCALE = 16

# The columns of a word record's "flags". IS_UNSEEN: not seen in training. IS_SINGLE_CHARACTER: one letter or digit.
IS_WORD, IS_UNSEEN, IS_TITLE, IS_UPPER, IS_SINGLE_CHARACTER = range(5)
_AFFIX_COUNT = 4
_WORD_RECORD_DTYPE = np.dtype(
    [
        ("key", np.uint32),
        ("change_probability", np.float32),
        ("flags", np.bool_, 5),
        # The other fields are set only for ambiguous words.
        ("priors", np.float32, CHOICE_COUNT),
        ("edge_hashes", np.uint32, (CHOICE_COUNT, 2)),  # Of each choice's first and last token.
        ("affix_hashes", np.uint32, _AFFIX_COUNT),
        ("norms", object),
    ]
)
# A structured array with one `_WORD_RECORD_DTYPE` element per word.
type WordRecords = NDArray[np.void]

# The token itself, the previous token and the next token.
_WINDOW_OFFSETS = np.array([[0], [-1], [1]])
_IS_UNCHANGED_CHOICE = np.arange(CHOICE_COUNT) == 0
# The token features that are averaged over the segment's other words: the change probability, and these flags.
_AVERAGED_COLUMNS = np.array([0, 1 + IS_UNSEEN, 1 + IS_TITLE, 1 + IS_UPPER, 1 + IS_SINGLE_CHARACTER])
# Hashed with the previous and the next word, so that each side has its own detector buckets.
_SIDE_SALTS = np.array([2, 3], np.uint32)


class ContextFeatures(NamedTuple):
    """The context network's inputs for the ambiguous tokens of a batch.

    Attributes:
        token_indices: The index of each ambiguous token.
        features: An array of shape (tokens, choices, features).
        log_priors: Each choice's log probability without context, or -inf if the token has no such choice.
        detector_buckets: Each token's row indices in the detector.
    """

    token_indices: Indices
    features: Matrix
    log_priors: Matrix
    detector_buckets: Indices


def build_word_records(
    words: Sequence[Word],
    word_hashes: Hashes32,
    is_seen: NDArray[np.bool_],
    ranked_by_index: Mapping[int, RankedCandidates],
) -> WordRecords:
    """Compute the context-independent record of each word.

    Args:
        words: The words.
        word_hashes: The hash of each word's lowercase form.
        is_seen: Whether each word was seen in training.
        ranked_by_index: The candidates of the words that have any, by index in `words`.
    """
    records = np.zeros(len(words), _WORD_RECORD_DTYPE)
    records["key"] = word_hashes
    flags = (
        (
            kind == "word",
            kind == "word" and not is_seen_word,
            form[:1].isupper(),
            form.isupper(),
            len(form) == 1 and form.isalnum(),
        )
        for (form, kind), is_seen_word in zip(words, is_seen.tolist(), strict=True)
    )
    records["flags"] = np.frombuffer(bytes(chain.from_iterable(flags)), np.bool_).reshape(-1, 5)
    indices, priors, edge_hashes, affix_hashes = [], [], [], []
    for index, ranked in ranked_by_index.items():
        form, kind = words[index]
        if kind in ("word", "number"):
            word, padding = form.lower(), MAX_RANKED_CANDIDATES - len(ranked)
            norms, probabilities = zip(*ranked, strict=True)
            records["norms"][index] = norms
            indices.append(index)
            priors.append([max(1 - sum(probabilities), 1e-9), *probabilities, *[0] * padding])
            edge_hashes.append(
                [(word_hashes[index],) * 2, *map(_hash_edge_tokens, norms), *[(UNIGRAM_HASH, UNIGRAM_HASH)] * padding]
            )
            affixes = f"^{word[:2]}", f"{word[-2:]}$", f"{word[-3:]}$", f"^{word}$"
            affix_hashes.append([hash_word_32(affix) for affix in affixes])
    if indices:
        records["priors"][indices] = priors
        records["edge_hashes"][indices] = edge_hashes
        records["affix_hashes"][indices] = affix_hashes
        records["change_probability"][indices] = 1 - records["priors"][indices, 0]
    return records


@lru_cache(20_000)
def _hash_edge_tokens(norm: str) -> tuple[int, int]:
    tokens = [norm] if norm.isalpha() else [span.clean_text for span in tokenize_english(norm)] or [norm]
    return hash_word_32(tokens[0]), hash_word_32(tokens[-1])


def hash_bigrams(left: NDArray[Any], right: NDArray[Any] | int) -> Hashes32:
    """Combine the 32-bit hashes of each pair's first and second word."""
    hashes: Hashes32 = left * np.uint32(0x9E3779B1) + right
    return hashes


class ContextFeatureExtractor:
    """Computes `ContextFeatures`, using the bigram counts in the tensors `pair_keys` and `pair_counts` of `arrays`."""

    def __init__(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        self._bigram_hashes, self._log_counts = arrays["pair_keys"], arrays["pair_counts"]

    def get_log_counts(self, bigram_hashes: Hashes32) -> Matrix:
        """Return the log count of each bigram, or 0 for an unknown one, in the shape of `bigram_hashes`."""
        # Searching in sorted order is several times faster, because of cache locality.
        order = bigram_hashes.argsort(axis=None)
        indices = np.empty_like(order)
        indices[order] = self._bigram_hashes.searchsorted(bigram_hashes.take(order))
        is_known = self._bigram_hashes.take(indices, mode="clip") == bigram_hashes.ravel()
        log_counts: Matrix = self._log_counts.take(indices, mode="clip") * is_known / LOG_COUNT_SCALE
        return log_counts.reshape(bigram_hashes.shape)

    def extract_context_features(
        self, records: WordRecords, word_ids: Indices, offsets: Indices, token_indices: Indices
    ) -> ContextFeatures:
        """Compute the features of the ambiguous tokens.

        Args:
            records: The word records, indexed by word id.
            word_ids: The word id of every token of the batch.
            offsets: The segment offsets. Context does not cross a segment boundary.
            token_indices: The indices of the ambiguous tokens.
        """
        segment_indices = offsets.searchsorted(token_indices, "right") - 1
        # The window arrays have one row for each of `_WINDOW_OFFSETS`.
        window = token_indices + _WINDOW_OFFSETS
        is_in_segment = (window >= offsets[segment_indices]) & (window < offsets[1:][segment_indices])
        window_word_ids = word_ids.take(window, mode="clip")
        token_features = np.concatenate(
            [records["change_probability"][word_ids, None], records["flags"][word_ids]], axis=1, dtype=np.float64
        )
        window_features = token_features.take(window, 0, mode="clip") * is_in_segment[..., None]
        edge_hashes, previous_edge_hashes, next_edge_hashes = records["edge_hashes"][window_word_ids]

        # A neighbor that probably changes is represented by its best candidate.
        corrected_hashes = previous_edge_hashes[:, 1, 1], next_edge_hashes[:, 1, 0]
        is_corrected = window_features[1:, :, 0] > 0.5
        neighbor_hashes = np.where(is_corrected, corrected_hashes, records["key"][window_word_ids[1:]])
        neighbor_hashes[~is_in_segment[1:]] = BOUNDARY_HASH
        counts = self._get_choice_counts(edge_hashes, neighbor_hashes)

        other_sums = np.add.reduceat(token_features, offsets[:-1]).take(segment_indices, 0) - window_features[0]
        other_word_counts = other_sums[:, 1 + IS_WORD, None] + 1
        other_means = other_sums.take(_AVERAGED_COLUMNS, 1) / other_word_counts
        shared_features = np.concatenate(
            [other_means, np.log(other_word_counts), ~is_in_segment[1:].T, *window_features, counts[:, 0, 4:]], 1
        )
        priors = records["priors"][window_word_ids[0]].astype(np.float64)
        features = np.empty((len(token_indices), CHOICE_COUNT, 10 + shared_features.shape[1]))
        features[..., 0] = _IS_UNCHANGED_CHOICE
        features[..., 1] = priors
        features[..., 2:6] = counts[..., :4]
        features[..., 6:10] = counts[..., :4] - counts[:, :1, :4]
        features[..., 10:] = shared_features[:, None]
        detector_hashes = np.concatenate(
            [records["affix_hashes"][window_word_ids[0]], hash_bigrams(neighbor_hashes.T, _SIDE_SALTS)], axis=1
        )
        log_priors = np.log(priors, out=np.full_like(priors, -np.inf), where=priors > 0)
        detector_buckets = (detector_hashes % DETECTOR_BUCKET_COUNT).astype(np.intp)
        return ContextFeatures(token_indices, features, log_priors, detector_buckets)

    def _get_choice_counts(self, edge_hashes: Hashes32, neighbor_hashes: Hashes32) -> Matrix:
        """Return six log counts per choice.

        They are its bigrams with the previous and the next word, the unigrams of its first and last token, and the
        unigrams of the previous and the next word.
        """
        previous_hashes, next_hashes = neighbor_hashes[..., None]
        left, right = np.full((2, len(edge_hashes), CHOICE_COUNT, 6), UNIGRAM_HASH, np.uint32)
        left[..., 0], right[..., 0] = previous_hashes, edge_hashes[..., 0]
        left[..., 1], right[..., 1] = edge_hashes[..., 1], next_hashes
        left[..., 2:4], left[..., 4:] = edge_hashes, neighbor_hashes.T[:, None]
        return self.get_log_counts(hash_bigrams(left, right))
