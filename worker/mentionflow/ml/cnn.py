"""Inference for a small convolutional tagger, in numpy.

Each word's vector is computed once and cached. Residual convolutions of width 3 add local context, and the segment's
mean vector adds its style and topic. A convolution reads only some channels of each neighbor, which halves the cost.

Weights and activations are quantized to fixed-point values whose products float32 sums exactly. So the summation order
of BLAS, which depends on the batch and the CPU, cannot change a result.
"""

from collections.abc import Sequence

import numpy as np

from mentionflow.ml.blas import multiply_matrices
from mentionflow.ml.decoding import ScoreArray
from mentionflow.ml.features import FeatureExtractor, FeatureIndex
from mentionflow.ml.weights import Weights
from mentionflow.text.vocabulary import Indices, Segments, Word, compute_padded_indices

# A stored integer times its scale is the real value.
WEIGHT_SCALE = 2.0**-9
EMBEDDING_SCALE = 2.0**-5
# Adding and then subtracting this constant rounds a float32 to a multiple of 2**-5.
_ROUNDING_CONSTANT = np.float32(1.5 * 2**18)
# The activations of about this many tokens fit in the CPU cache.
_BLOCK_TOKEN_COUNT = 800
# Keeps each convolution product of the bundled models below the 2**19 multiply-adds from which OpenBLAS uses threads.
# A multiple of 4 is 15% faster than its neighbors.
_MAX_PRODUCT_ROW_COUNT = 60


class CnnTagger:
    """A `Tagger` for the `neural` engine."""

    is_slow = False

    def __init__(self, weights: Weights, feature_extractor: FeatureExtractor) -> None:
        self.labels: list[str] = weights.header["labels"]
        self._feature_extractor = feature_extractor
        self._feature_index = FeatureIndex(weights.header["features"])
        self._embeddings = weights.arrays["embeddings"]
        self._neighbor_width: int = weights.header["shared"]
        self._weights: dict[str, ScoreArray] = {
            name: array.astype(np.float32) * np.float32(WEIGHT_SCALE)
            for name, array in weights.arrays.items()
            if name != "embeddings"
        }
        self.transitions = self._weights["transitions"]
        # Kernel rows are stored in the order (token, previous, next), and applied in the order (next, token, previous).
        self._convolutions = [
            (np.roll(self._weights[f"{name}.weight"], self._neighbor_width, axis=0), self._weights[f"{name}.bias"])
            for name in map("convolutions.{}".format, range(weights.header["layers"]))
        ]

    def compute_emissions(self, segments: Segments, pos_tags: Indices) -> ScoreArray:
        """Return the score of each label at each token. See `Tagger.compute_emissions`."""
        word_vectors = segments.vocabulary.get_cached_table(self._compute_word_vectors)
        return np.concatenate(
            [
                self._apply_convolutions(word_vectors.take(block.word_ids, 0), block.offsets)
                for _, block in segments.iter_slices(_BLOCK_TOKEN_COUNT)
            ]
        )

    def _compute_word_vectors(self, words: Sequence[Word]) -> ScoreArray:
        columns, lexicon_indices = self._feature_extractor.extract_features(words)
        embeddings = np.add.reduce(self._embeddings.take(self._feature_index.get_ids(columns), 0), dtype=np.int16)
        pretrained_vectors = _quantize(self._feature_extractor.lexicon.get_vectors(lexicon_indices))
        inputs = np.concatenate([embeddings * np.float32(EMBEDDING_SCALE), pretrained_vectors], axis=1)
        return _quantize(self._apply_linear("word_vector", _apply_relu(self._apply_linear("word_hidden", inputs))))

    def _apply_convolutions(self, vectors: ScoreArray, offsets: Indices) -> ScoreArray:
        """Compute the emissions of one block from its tokens' word vectors.

        `state` holds the tokens in reverse order, with a row of zeros between segments. A token's receptive field is
        then contiguous in memory, so `windows` is a strided view instead of a copy.
        """
        padded_indices, padded_length = compute_padded_indices(offsets, 1)
        token_rows = padded_length - 1 - padded_indices
        padding_rows = padded_length - 1 - offsets - np.arange(len(offsets))
        # Adjacent windows overlap, but the rows of a BLAS matrix must not. So each product takes every nth row.
        row_count = min(padded_length // 2 + 1, _MAX_PRODUCT_ROW_COUNT)
        product_count, width = padded_length // row_count + 1, vectors.shape[1]
        state = np.zeros((product_count * row_count + 2, width), np.float32)
        state[token_rows] = vectors
        row_bytes, item_bytes = state.strides
        shape = product_count, row_count, width + 2 * self._neighbor_width
        strides = row_bytes, product_count * row_bytes, item_bytes
        windows = np.ndarray(shape, np.float32, state, row_bytes - self._neighbor_width * item_bytes, strides)
        inner_state, update = state[1:-1], np.empty((product_count * row_count, width), np.float32)
        update_by_product = update.reshape(row_count, product_count, width).swapaxes(0, 1)

        lengths = offsets[1:] - offsets[:-1]
        means = _quantize(np.divide(np.add.reduceat(vectors, offsets[:-1]), lengths[:, None], dtype=np.float32))
        for layer_index, (weight, bias) in enumerate(self._convolutions):
            np.matmul(windows, weight, out=update_by_product)
            if layer_index == 0:
                segment_biases = self._apply_linear("segment", means) + bias
                update[: padded_length - 1] += segment_biases[::-1].repeat(lengths[::-1] + 1, 0)
            else:
                update += bias
            inner_state += _apply_relu(update)
            state[padding_rows] = 0
        return self._apply_linear("output", state).take(token_rows, 0)

    def _apply_linear(self, layer_name: str, inputs: ScoreArray) -> ScoreArray:
        outputs = multiply_matrices(inputs, self._weights[f"{layer_name}.weight"])
        outputs += self._weights[f"{layer_name}.bias"]
        return outputs


def _quantize(values: ScoreArray) -> ScoreArray:
    values += _ROUNDING_CONSTANT
    values -= _ROUNDING_CONSTANT
    return values


def _apply_relu(values: ScoreArray) -> ScoreArray:
    # np.maximum is four times as fast with an array of zeros as with the scalar 0.
    return _quantize(np.maximum(values, np.zeros(values.shape, np.float32), out=values))
