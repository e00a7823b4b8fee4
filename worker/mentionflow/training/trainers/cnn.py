"""Training the CNN entity tagger with a CRF output layer, on gold labels and a teacher's soft labels."""

import random
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from mentionflow.ml.blas import limit_blas_threads
from mentionflow.ml.cnn import EMBEDDING_SCALE, WEIGHT_SCALE
from mentionflow.ml.decoding import Lattice, ScoreArray
from mentionflow.ml.features import FeatureExtractor, FeatureIndex
from mentionflow.ml.labels import build_bio_constraints
from mentionflow.ml.lexicon import OOV_INDEX
from mentionflow.ml.weights import Weights
from mentionflow.text.vocabulary import Indices, Segments, Vocabulary, Word, compute_padded_indices
from mentionflow.training.progress import log_progress, track_progress
from mentionflow.training.recipe import CnnConfig
from mentionflow.training.trainers.examples import AugmentingSampler, Example

_EMBEDDING_WIDTH = 40
_HIDDEN_WIDTH = 320
# `norm` must come first: word dropout zeroes column 0.
_EMBEDDED_FEATURES = ("norm", "shape", "kind", "prefix1", "prefix3", "suffix1", "suffix2", "suffix3", "suffix4")
_MAX_VALUES_PER_FEATURE = 40_000
_BATCH_SIZE = 64
# New brands are out of vocabulary, so training drops word embeddings and lexicon entries at random.
_WORD_DROPOUT = 0.3
_LEXICON_DROPOUT = 0.08
_WARMUP_FRACTION = 0.03
_WEIGHT_DECAY = 0.05


class CnnShape(NamedTuple):
    """The architecture's dimensions. The field names are keys of `[ner.neural]` and of the weights' header."""

    width: int
    shared: int
    layers: int


class _ExampleBatch(NamedTuple):
    examples: Sequence[Example]
    has_soft_labels: bool


class _TransposedLinear(nn.Module):
    """A linear layer whose weight has the shape (inputs, outputs), as at inference time."""

    def __init__(self, input_width: int, output_width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(input_width, output_width) * (2 * input_width) ** -0.5)
        self.bias = nn.Parameter(torch.zeros(output_width))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return torch.addmm(self.bias, inputs, self.weight)


class CnnModule(nn.Module):
    """The trainable torch equivalent of the served CNN tagger. Parameter names are the stored tensor names."""

    def __init__(self, index: FeatureIndex, labels: list[str], lexicon_width: int, shape: CnnShape) -> None:
        super().__init__()
        self.index = index
        self.labels = labels
        self.dropout = 0.0
        width, shared_width, layer_count = self._shape = shape
        self.embeddings = nn.Parameter(0.05 * torch.randn(index.size, _EMBEDDING_WIDTH))
        self.word_hidden = _TransposedLinear(_EMBEDDING_WIDTH + lexicon_width, _HIDDEN_WIDTH)
        self.word_vector = _TransposedLinear(_HIDDEN_WIDTH, width)
        self.segment = _TransposedLinear(width, width)
        input_width = width + 2 * shared_width
        self.convolutions = nn.ModuleList(_TransposedLinear(input_width, width) for _ in range(layer_count))
        self.output = _TransposedLinear(width, len(labels))
        self.transitions = nn.Parameter(torch.zeros(len(labels), len(labels)))

    def forward(
        self, feature_ids: torch.Tensor, lexicon_vectors: torch.Tensor, word_ids: Indices, offsets: Indices
    ) -> torch.Tensor:
        """Return the emission scores, with the shape (tokens, labels).

        Args:
            feature_ids: The embedding ids of each distinct word.
            lexicon_vectors: The lexicon vector of each distinct word.
            word_ids: Each token's index among the distinct words.
            offsets: The token offsets of the segments.
        """
        embedded = functional.embedding_bag(feature_ids, self.embeddings, mode="sum")
        hidden = self.word_hidden(self._apply_dropout(torch.cat([embedded, lexicon_vectors], 1))).relu()
        vectors = self.word_vector(self._apply_dropout(hidden)).index_select(0, torch.from_numpy(word_ids))

        lengths = torch.from_numpy(np.diff(offsets))
        segment_means = torch.segment_reduce(vectors, "mean", lengths=lengths)
        token_indices, padded_length = compute_padded_indices(offsets, 1)
        indices = torch.from_numpy(token_indices)
        token_mask = torch.zeros(padded_length, 1).index_fill(0, indices, 1)
        state = torch.zeros(padded_length, vectors.shape[1]).index_copy(0, indices, vectors)
        shared_width = self._shape.shared
        for layer_index, convolution in enumerate(self.convolutions):
            inputs = self._apply_dropout(state)
            update = convolution(torch.cat([inputs[1:-1], inputs[:-2, :shared_width], inputs[2:, -shared_width:]], 1))
            if layer_index == 0:
                segment_context = self.segment(self._apply_dropout(segment_means))
                update = update + segment_context.repeat_interleave(lengths + 1, 0)[:-1]
            state = state + functional.pad(update.relu(), (0, 0, 1, 1)) * token_mask
        return self.output(self._apply_dropout(state.index_select(0, indices)))

    def export_weights(self) -> Weights:
        """Return the quantized weights: int8 embeddings, and int16 for all other parameters."""
        arrays = {name: parameter.detach().numpy() for name, parameter in self.named_parameters()}
        embeddings = (arrays.pop("embeddings") / EMBEDDING_SCALE).round().clip(-127, 127).astype(np.int8)
        arrays = {
            name: (array / WEIGHT_SCALE).round().clip(-32767, 32767).astype(np.int16) for name, array in arrays.items()
        }
        header = {"labels": self.labels, "features": self.index.values_by_feature, **self._shape._asdict()}
        return Weights(header, {"embeddings": embeddings, **arrays})

    @torch.no_grad()
    def load_weights(self, weights: Weights) -> None:
        """Initialize from a trained model's quantized weights, matching labels and feature values by name."""
        state = {
            name: torch.from_numpy(array.astype(np.float32)) * WEIGHT_SCALE for name, array in weights.arrays.items()
        }
        source_ids = FeatureIndex(weights.header["features"]).ids_by_feature
        rows = [
            source_ids[name].get(value, 0) for name, values in self.index.values_by_feature.items() for value in values
        ]
        state["embeddings"] = state["embeddings"][[0, *rows]] * (EMBEDDING_SCALE / WEIGHT_SCALE)
        # A new entity type copies the last type (`other` in the bundled model), with its bias lowered by 1.
        source_labels = weights.header["labels"]
        columns = [
            source_labels.index(label) if label in source_labels else -2 if label[0] == "B" else -1
            for label in self.labels
        ]
        is_new = torch.tensor([label not in source_labels for label in self.labels])
        state["output.weight"] = state["output.weight"][:, columns]
        state["output.bias"] = state["output.bias"][columns] - is_new.float()
        state["transitions"] = state["transitions"][columns][:, columns]
        for name, parameter in self.named_parameters():
            parameter.copy_(state[name])

    def _apply_dropout(self, values: torch.Tensor) -> torch.Tensor:
        if not self.dropout:
            return values
        # On a CPU this is several times faster than torch.nn.functional.dropout.
        return values * torch.rand(values.shape).ge_(self.dropout).div_(1 - self.dropout)


def train_cnn(
    sampler: AugmentingSampler,
    soft_examples: Sequence[Example],
    features: FeatureExtractor,
    config: CnnConfig,
    seed: int,
    initial_weights: Weights | None = None,
) -> Weights:
    """Train the CNN, and return its quantized weights.

    Args:
        sampler: The source of gold examples.
        soft_examples: Examples whose targets are a teacher's probabilities.
        features: The model's feature extractor.
        config: The architecture and hyperparameters.
        seed: The random seed.
        initial_weights: Weights for a warm start. Their architecture overrides that of `config`.
    """
    torch.manual_seed(seed)
    rng = random.Random(seed)
    index = _build_feature_index([*sampler.sample_epoch(), *soft_examples], features, initial_weights)
    dimensions = initial_weights.header if initial_weights else dict(config)
    shape = CnnShape(*(dimensions[name] for name in CnnShape._fields))
    module = CnnModule(index, sampler.labels, features.lexicon.width, shape)
    if initial_weights:
        module.load_weights(initial_weights)
    module.dropout = config.dropout
    trainer = _CnnTrainer(module, features, config.learning_rate, seed)
    for epoch in range(config.epochs):
        epoch_data = (sampler.sample_epoch(), False), (sampler.augment_case(soft_examples), True)
        batches = [
            _ExampleBatch(examples[start : start + _BATCH_SIZE], has_soft_labels)
            for examples, has_soft_labels in epoch_data
            for start in range(0, len(examples), _BATCH_SIZE)
        ]
        rng.shuffle(batches)
        description = f"CNN epoch {epoch + 1} of {config.epochs}"
        with limit_blas_threads():
            errors = [
                trainer.train_step(batch, progress=(epoch + step / (len(batches) + 1)) / config.epochs)
                for step, batch in enumerate(track_progress(batches, len(batches), description), 1)
            ]
        log_progress(f"{description}: expected token error {np.mean(errors):.4f}")
    weights = module.export_weights()
    weights.arrays["output.bias"][0] += round(config.outside_bias / WEIGHT_SCALE)
    return weights


def _build_feature_index(
    examples: Sequence[Example], features: FeatureExtractor, initial_weights: Weights | None
) -> FeatureIndex:
    """Index the feature values of `initial_weights`, and those frequent enough in `examples` to generalize."""
    word_counts = Counter(word for example in examples for word in example.words)
    values = features.extract_features(list(word_counts)).values
    vocabularies = {}
    for feature in _EMBEDDED_FEATURES:
        counts: Counter[str] = Counter()
        for value, count in zip(values[feature], word_counts.values(), strict=True):
            counts[value] += count
        min_count = 2 if feature == "norm" else 5
        frequent = [value for value, count in counts.most_common(_MAX_VALUES_PER_FEATURE) if count >= min_count]
        inherited = initial_weights.header["features"][feature] if initial_weights else []
        vocabularies[feature] = dict.fromkeys([*inherited, *frequent])
    return FeatureIndex(vocabularies)


class _CnnTrainer:
    def __init__(self, module: CnnModule, features: FeatureExtractor, learning_rate: float, seed: int) -> None:
        self._module = module
        self._features = features
        self._learning_rate = learning_rate
        self._rng = np.random.default_rng(seed)
        self._vocabulary = Vocabulary()
        self._transition_mask = build_bio_constraints(len(module.labels))
        self._optimizer = torch.optim.AdamW(
            module.parameters(), betas=(0.9, 0.98), weight_decay=_WEIGHT_DECAY, fused=True
        )

    def train_step(self, batch: _ExampleBatch, progress: float) -> float:
        """Update on one batch at `progress` (0 to 1), and return the mean probability mass on wrong labels."""
        segments = Segments.from_sequences([example.words for example in batch.examples], self._vocabulary)
        emissions = self._compute_emissions(segments)
        target = np.concatenate([example.target for example in batch.examples])
        emission_gradient, transition_gradient = self._compute_gradients(
            segments.offsets, emissions.detach().numpy(), target, batch.has_soft_labels
        )
        self._optimizer.zero_grad()
        scale = 1 / _BATCH_SIZE
        emissions.backward(torch.from_numpy(emission_gradient * scale))
        self._module.transitions.grad = torch.from_numpy(transition_gradient * scale)
        self._optimizer.param_groups[0]["lr"] = self._learning_rate * min(progress / _WARMUP_FRACTION, 1 - progress)
        self._optimizer.step()
        return float(emission_gradient.clip(0).sum() / len(emission_gradient))

    def _compute_emissions(self, segments: Segments) -> torch.Tensor:
        unique_ids, word_ids = np.unique(segments.word_ids, return_inverse=True)
        encoded = self._vocabulary.get_cached_table(self._encode_words)[unique_ids]
        feature_ids, lexicon_ids = encoded[:, :-1], encoded[:, -1]
        # Dropout is per distinct word, so its rate is divided by the word's count in the batch.
        draws = self._rng.random(len(unique_ids)) * np.bincount(word_ids)
        feature_ids[draws < _WORD_DROPOUT, 0] = 0
        lexicon_ids[draws < _LEXICON_DROPOUT] = OOV_INDEX
        lexicon_vectors = torch.from_numpy(self._features.lexicon.get_vectors(lexicon_ids))
        return self._module(torch.from_numpy(feature_ids.copy()), lexicon_vectors, word_ids, segments.offsets)

    def _encode_words(self, words: Sequence[Word]) -> Indices:
        """Return one row per word: its feature ids, followed by its lexicon id."""
        values, lexicon_ids = self._features.extract_features(words)
        return np.vstack([self._module.index.get_ids(values), lexicon_ids]).T

    def _compute_gradients(
        self, offsets: Indices, emissions: ScoreArray, target: ScoreArray, has_soft_labels: bool
    ) -> tuple[ScoreArray, ScoreArray]:
        """Return the CRF loss gradients for emissions and transitions: model expectations minus target ones."""
        lattice = Lattice(offsets)
        transitions = self._module.transitions.detach().numpy() + self._transition_mask
        emissions = emissions.copy()
        emissions[offsets[:-1], 2::2] = -np.inf  # A segment cannot start with an I label.
        predicted = lattice.run_forward_backward(emissions, transitions)
        with np.errstate(divide="ignore"):
            log_target = np.log(target, dtype=np.float32)
        log_target[offsets[:-1], 2::2] = -np.inf
        if has_soft_labels:
            gold = lattice.run_forward_backward(log_target, self._transition_mask)
        else:  # Marginal likelihood: the model's posterior, constrained to the permitted labels.
            gold = lattice.run_forward_backward(emissions + log_target, transitions)
        return (
            (predicted.compute_marginals() - gold.compute_marginals()).astype(np.float32),
            (predicted.compute_transition_counts() - gold.compute_transition_counts()).astype(np.float32),
        )
