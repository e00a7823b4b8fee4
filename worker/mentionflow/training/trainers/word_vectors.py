"""The lexicon's word vectors and classes, from pretrained embeddings and corpus counts. Requires the torch extra."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.stats import ortho_group
from sklearn.cluster import MiniBatchKMeans
from sklearn.decomposition import PCA
from transformers import AutoModel, AutoTokenizer

from mentionflow.ml.transformer import translate_loading_errors
from mentionflow.training.trainers.word_counts import WordCounts

type _WordMatrix = NDArray[np.floating]

_SUBVECTOR_WIDTH = 4
_DISTRIBUTIONAL_WIDTH = 104
_NAME_FEATURE_WIDTH = 40
# PCA, k-means and scaling are fitted on this many top-ranked words.
_FIT_WORD_COUNT = 60_000
_CONTEXT_WORD_COUNT = 250
# The count at which a word's observed contexts and the estimate from its form have equal weight.
_SMOOTHING_COUNT = 8


class WordVectors(NamedTuple):
    """Each word's k-means classes by name, and its vector as product quantization `codes` into `codebooks`."""

    classes: dict[str, NDArray[np.int32]]
    codes: NDArray[np.int32]
    codebooks: NDArray[np.float32]


def train_word_vectors(
    words: Sequence[str], frequencies: NDArray[np.uint8], counts: WordCounts, encoders: Sequence[str], seed: int
) -> WordVectors:
    """Combine semantic, context and name features into quantized vectors and classes.

    Args:
        words: The vocabulary, in descending order of priority.
        frequencies: Each word's quantized log frequency.
        counts: The corpus statistics.
        encoders: The Hugging Face models whose input embeddings supply the semantic features.
        seed: The random seed.
    """
    semantic = np.hstack([vectors for encoder in encoders for vectors in _embed_words(words, encoder, seed)])
    if counts.brown_clusters:
        context = _compute_brown_vectors([counts.brown_clusters.get(word, "") for word in words], semantic, seed)
    else:
        context = _compute_cooccurrence_vectors(words, counts, semantic, seed)
    distributional = _apply_pca(np.hstack([_rescale(semantic), _rescale(context)]), _DISTRIBUTIONAL_WIDTH, seed)
    name_features = _apply_pca(_compute_name_features(words, frequencies, counts), _NAME_FEATURE_WIDTH, seed)
    syntactic = np.hstack([_rescale(context), 0.3 * _rescale(distributional[:, :32])])
    classes = {
        "usage_fine": _run_kmeans(syntactic, 1000, seed)[1],
        "usage_coarse": _run_kmeans(syntactic, 120, seed)[1],
        "meaning": _run_kmeans(distributional, 500, seed)[1],
        "names": _run_kmeans(name_features, 250, seed)[1],
    }
    vectors = np.hstack([_rotate_randomly(distributional, seed), _rotate_randomly(name_features, seed)])
    subvectors = np.hsplit(vectors, vectors.shape[1] // _SUBVECTOR_WIDTH)
    codebooks, codes = zip(*(_run_kmeans(subvector, 256, seed) for subvector in subvectors), strict=True)
    return WordVectors(classes, np.stack(codes, axis=1), np.stack(codebooks))


def _embed_words(words: Sequence[str], encoder: str, seed: int) -> Iterator[_WordMatrix]:
    """Yield the words' pooled subword embeddings and, for a cased encoder, those of their capitalized forms."""
    with translate_loading_errors(encoder):
        tokenizer = AutoTokenizer.from_pretrained(encoder)
        embeddings = AutoModel.from_pretrained(encoder).get_input_embeddings().weight.detach().numpy()
    embeddings = _rescale(PCA(128, random_state=seed).fit_transform(embeddings))
    is_cased = tokenizer.tokenize("A") != tokenizer.tokenize("a")
    for forms in [words, *([[word.capitalize() for word in words]] if is_cased else [])]:
        input_ids = tokenizer([f" {form}" for form in forms], add_special_tokens=False)["input_ids"]
        lengths = np.array([len(ids) for ids in input_ids])
        # The exponent shrinks words with many subwords toward zero, because their mean is less informative.
        weights = np.repeat(np.maximum(lengths, 1) ** -1.4, lengths).astype(np.float32)
        csr_data = (weights, [subword_id for ids in input_ids for subword_id in ids], np.cumsum([0, *lengths]))
        yield csr_array(csr_data, shape=(len(words), len(embeddings))) @ embeddings


def _compute_brown_vectors(bit_strings: Sequence[str], semantic: _WordMatrix, seed: int) -> _WordMatrix:
    """Represent each word's cluster by its path in the hierarchy and the centroid of its top-ranked members."""
    clusters, cluster_ids = np.unique(bit_strings, return_inverse=True)
    prefixes = sorted({cluster[:depth] for cluster in clusters for depth in range(1, len(cluster) + 1)})
    paths = np.array([[cluster.startswith(prefix) for prefix in prefixes] for cluster in clusters], np.float32)
    centroids = np.stack(
        [semantic[np.flatnonzero(cluster_ids == cluster_id)[:40]].mean(0) for cluster_id in range(len(clusters))]
    )
    centroids /= np.linalg.norm(centroids, axis=1, keepdims=True)
    vectors = _apply_pca(np.hstack([_rescale(centroids), 0.8 * _rescale(paths - paths.mean(0))]), 64, seed)
    vectors[clusters == ""] = 0
    return vectors[cluster_ids]


def _compute_cooccurrence_vectors(
    words: Sequence[str], counts: WordCounts, semantic: _WordMatrix, seed: int
) -> _WordMatrix:
    """Represent each word by its adjacent frequent words. Rare words back off to semantics and suffixes."""
    word_ids = {word: word_id for word_id, word in enumerate(words)}
    context_words = ["", *dict(counts.unigrams.most_common(_CONTEXT_WORD_COUNT))]
    columns = {word: 2 * index for index, word in enumerate(context_words)}
    cooccurrences = np.zeros((len(words), 2 * len(columns)), np.float32)
    for bigram, count in counts.bigrams.items():
        for side, (word, context_word) in enumerate((bigram, bigram[::-1])):
            if word in word_ids and context_word in columns:
                cooccurrences[word_ids[word], columns[context_word] + side] = count
    totals = cooccurrences.sum(1, keepdims=True)
    weights = totals / (totals + _SMOOTHING_COUNT)
    observed = _apply_pca(np.sqrt(cooccurrences / np.maximum(totals, 1)), 64, seed)

    # Weighted ridge regression on the semantic vectors, then the mean residual for each suffix.
    inputs = np.hstack([semantic, np.ones((len(words), 1), np.float32)])
    weighted = inputs * weights
    estimated = inputs @ np.linalg.solve(weighted.T @ inputs + np.eye(inputs.shape[1]), weighted.T @ observed)
    for suffix_length in (1, 2, 3, 4):
        _, suffix_ids = np.unique([word[-suffix_length:] for word in words], return_inverse=True)
        members = csr_array((weights[:, 0], (suffix_ids, np.arange(len(words)))))
        estimated += (members @ (observed - estimated) / (members.sum(1)[:, None] + _SMOOTHING_COUNT))[suffix_ids]
    interpolated = (weights * observed + (1 - weights) * estimated).astype(np.float32)
    return interpolated / np.linalg.norm(interpolated, axis=1, keepdims=True)


def _compute_name_features(words: Sequence[str], frequencies: NDArray[np.uint8], counts: WordCounts) -> _WordMatrix:
    """Return gazetteer, capitalization and frequency features."""

    def build_column(counter: Counter[str]) -> _WordMatrix:
        return np.array([counter.get(word, 0) for word in words], np.float32)

    totals = build_column(counts.mid_sentence)
    columns = [np.log1p(np.log1p(build_column(counter))) for counter in counts.in_gazetteers.values()]
    columns += [(2 * build_column(cased) - totals) / (totals + 1) for cased in (counts.capitalized, counts.uppercase)]
    columns += [frequencies / np.float32(25), np.log1p(build_column(counts.unigrams)) / 4]
    features = np.stack(columns, axis=1).astype(np.float32)
    # Partial standardization, so that large gazetteers do not dominate small ones in the PCA.
    return features / np.sqrt(features[:_FIT_WORD_COUNT].std(0) + 0.01)


def _rescale(vectors: _WordMatrix) -> _WordMatrix:
    """Scale to a mean L2 norm of 1."""
    return vectors / np.linalg.norm(vectors[:_FIT_WORD_COUNT], axis=1).mean()


def _apply_pca(vectors: _WordMatrix, width: int, seed: int) -> _WordMatrix:
    """Project onto `width` principal components, padding with zeros if there are fewer."""
    sample = vectors[:_FIT_WORD_COUNT]
    reduced = PCA(min(width, *sample.shape), random_state=seed).fit(sample).transform(vectors)
    return np.pad(reduced, ((0, 0), (0, width - reduced.shape[1])))


def _rotate_randomly(vectors: _WordMatrix, seed: int) -> _WordMatrix:
    """Apply a random rotation, which balances variance across the subvectors of product quantization."""
    rotated = vectors @ ortho_group.rvs(vectors.shape[1], random_state=seed).astype(np.float32)
    return rotated / rotated[:_FIT_WORD_COUNT].std()


def _run_kmeans(vectors: _WordMatrix, cluster_count: int, seed: int) -> tuple[_WordMatrix, NDArray[np.int32]]:
    """Return the centroids, and each vector's cluster id."""
    sample = np.ascontiguousarray(vectors[:_FIT_WORD_COUNT])
    kmeans = MiniBatchKMeans(min(cluster_count, len(sample)), batch_size=4096, max_iter=8, random_state=seed)
    kmeans.fit(sample)
    return kmeans.cluster_centers_, kmeans.predict(np.ascontiguousarray(vectors))
