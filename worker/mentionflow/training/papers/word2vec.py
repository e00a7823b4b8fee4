"""word2vec (Mikolov et al. 2013): continuous bag of words with negative sampling. Needs the methods extra."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.special import expit

_EPOCH_COUNT = 5
_NEGATIVE_COUNT = 5
_NOISE_EXPONENT = 0.75
_SUBSAMPLING_THRESHOLD = 1e-3
_LEARNING_RATE = 0.025
# The updates of one batch are summed, so a large batch makes the vectors of frequent words diverge.
_BATCH_SIZE = 256


def train_word2vec(
    texts: Sequence[Sequence[str]], *, vector_size: int, window: int, min_count: int, seed: int
) -> tuple[list[str], NDArray[np.float32]]:
    """Train word vectors by minibatch gradient descent, with a linearly decaying learning rate.

    Args:
        texts: The words of each text.
        vector_size: The number of dimensions.
        window: The maximum distance between a word and its context words.
        min_count: The minimum frequency of a word in the vocabulary.
        seed: The random seed, which determines the result.

    Returns:
        The vocabulary by descending frequency, and a unit vector for each word.
    """
    word_counts = Counter(word for text in texts for word in text)
    words = [word for word, count in word_counts.most_common() if count >= min_count]
    rng = np.random.default_rng(seed)
    input_vectors = (rng.random((len(words), vector_size), np.float32) * 2 - 1) / vector_size
    if not words:
        return words, input_vectors
    output_vectors = np.zeros_like(input_vectors)

    ids_by_word = {word: word_id for word_id, word in enumerate(words)}
    all_word_ids = np.array([ids_by_word.get(word, -1) for text in texts for word in text])
    all_text_indices = np.repeat(np.arange(len(texts)), [len(text) for text in texts])
    counts = np.array([word_counts[word] for word in words])
    ratios = _SUBSAMPLING_THRESHOLD * counts.sum() / counts
    keep_probabilities = np.append(np.sqrt(ratios) + ratios, 0)  # The last is that of -1, a word below min_count.
    noise_cdf = np.cumsum(counts**_NOISE_EXPONENT)
    offsets = np.delete(np.arange(-window, window + 1), window)

    for epoch in range(_EPOCH_COUNT):
        is_kept = rng.random(len(all_word_ids)) < keep_probabilities[all_word_ids]
        word_ids, text_indices = all_word_ids[is_kept], all_text_indices[is_kept]
        order = rng.permutation(len(word_ids))
        for start in range(0, len(order), _BATCH_SIZE):
            centers = order[start : start + _BATCH_SIZE, None]
            neighbors = (centers + offsets).clip(0, len(order) - 1)
            is_context = (neighbors == centers + offsets) & (text_indices[neighbors] == text_indices[centers])
            is_context &= np.abs(offsets) <= rng.integers(1, window + 1, centers.shape)
            negatives = noise_cdf.searchsorted(rng.random((len(centers), _NEGATIVE_COUNT)) * noise_cdf[-1])
            learning_rate = _LEARNING_RATE * (1 - (epoch + start / len(order)) / _EPOCH_COUNT)
            targets = np.hstack([word_ids[centers], negatives])
            _update_vectors(input_vectors, output_vectors, word_ids[neighbors], is_context, targets, learning_rate)
    return words, input_vectors / np.linalg.norm(input_vectors, axis=1, keepdims=True)


def _update_vectors(
    input_vectors: NDArray[np.float32],
    output_vectors: NDArray[np.float32],
    contexts: NDArray[np.int64],
    is_context: NDArray[np.bool_],
    targets: NDArray[np.int64],
    learning_rate: float,
) -> None:
    """Take one gradient step. Each row of `targets` is the center word, then its negative samples."""
    mask = is_context.astype(np.float32)
    hidden = np.einsum("bc,bcd->bd", mask / mask.sum(1, keepdims=True).clip(1), input_vectors[contexts])
    target_vectors = output_vectors[targets]
    errors = -expit(np.einsum("bd,btd->bt", hidden, target_vectors))
    errors[:, 1:] *= targets[:, 1:] != targets[:, :1]
    errors[:, 0] += 1
    errors *= learning_rate
    _add_to_rows(input_vectors, contexts, mask, np.einsum("bt,btd->bd", errors, target_vectors))
    _add_to_rows(output_vectors, targets, errors, hidden)


def _add_to_rows(
    matrix: NDArray[np.float32], rows: NDArray[np.int64], weights: NDArray[np.float32], updates: NDArray[np.float32]
) -> None:
    """Add `weights[i, j] * updates[i]` to `matrix[rows[i, j]]`, accumulating over repeated rows."""
    unique_rows, inverse = np.unique(rows.ravel(), return_inverse=True)
    row_starts = np.arange(0, rows.size + 1, rows.shape[1])
    matrix[unique_rows] += csr_array((weights.ravel(), inverse, row_starts)).T @ updates
