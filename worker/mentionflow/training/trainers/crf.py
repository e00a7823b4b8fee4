"""CRF training with crfsuite: partial annotations, domain mixing, two-step NER and a grid search over penalties."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pycrfsuite
from numpy.typing import NDArray

from mentionflow.errors import SettingsError
from mentionflow.ml.crf import BOUNDARY_FEATURE, WINDOW_OFFSETS, CrfTagger
from mentionflow.ml.decoding import FORBIDDEN_SCORE, Lattice, predict_pos_tags
from mentionflow.ml.features import POS_FEATURE, WINDOW_RADIUS, FeatureColumns, FeatureIndex
from mentionflow.ml.labels import UNIVERSAL_POS, convert_tags_to_spans, get_entity_types
from mentionflow.ml.lexicon import hash_word_32
from mentionflow.ml.model import create_crf_tagger
from mentionflow.ml.ner import Calibration, EntityRecognizer
from mentionflow.ml.papers.features import ContextFeatureHasher, FeatureTemplate, add_tables, is_word_template
from mentionflow.ml.papers.taggers import BIO_PREFIXES, get_bio_prefix_indices
from mentionflow.ml.weights import Weights
from mentionflow.text.patterns import TOKEN_KINDS
from mentionflow.text.vocabulary import Indices, Segments
from mentionflow.training.papers.feature_groups import reduce_templates, select_templates
from mentionflow.training.progress import log_progress
from mentionflow.training.recipe import CrfConfig
from mentionflow.training.trainers.examples import Example

# The grid search validates on one of this many hash buckets of the examples.
_VALIDATION_BUCKET_COUNT = 5

type PosPredictor = Callable[[Segments], Indices]

# Each token's attribute names, and each token's label id.
type LabelledSequence = tuple[list[list[str]], Indices]

_NO_TRAINING_DATA_MESSAGE = (
    "The CRF has no training examples. Check its corpora, and that hold_out does not cover them."
)

_HASHED_PREFIX = "k"
_LOG_INTERVAL_ITERATIONS = 25


def train_crf(
    examples: Sequence[Example],
    labels: Sequence[str],
    columns: FeatureColumns,
    config: CrfConfig,
    predict_pos: PosPredictor | None = None,
    out_of_domain: Sequence[Example] = (),
) -> Weights:
    """Train a CRF, and return its weights together with its feature tables.

    Args:
        examples: The in-domain training examples.
        labels: The labels, in the order of the examples' target columns.
        columns: The source of feature values.
        config: The feature groups and hyperparameters.
        predict_pos: For NER, the function that supplies POS features. None trains a POS tagger.
        out_of_domain: The examples from the recipe's `mix`.
    """
    if not examples:
        raise SettingsError(_NO_TRAINING_DATA_MESSAGE)
    trainer = _CrfTrainer(examples, out_of_domain, labels, columns, config, predict_pos)
    grid = list(product(config.l1, config.l2))
    penalties = trainer.search_grid(grid) if len(grid) > 1 else grid[0]
    return add_tables(trainer.train(range(len(examples) + len(out_of_domain)), *penalties), columns.tables)


class _CrfTrainer:
    def __init__(
        self,
        in_domain: Sequence[Example],
        out_of_domain: Sequence[Example],
        labels: Sequence[str],
        columns: FeatureColumns,
        config: CrfConfig,
        predict_pos: PosPredictor | None,
    ) -> None:
        templates = select_templates(
            config.features, columns.feature_extractor.lexicon.class_names, predict_pos is not None
        )
        if not templates:
            groups = ", ".join(config.features)
            raise SettingsError(f"The feature groups {groups} give this tagger no features. Add another group.")
        self._examples, self._in_domain_count = [*in_domain, *out_of_domain], len(in_domain)
        self._labels, self._columns, self._config, self._predict_pos = labels, columns, config, predict_pos
        self._segments = segments = Segments.from_sequences([example.words for example in self._examples])
        self._pos_tags = pos_tags = predict_pos(segments) if predict_pos else np.zeros_like(segments.word_ids)
        self._encoder = self._out_of_domain_encoder = AttributeEncoder(segments, columns, templates, pos_tags)
        if config.reduced:
            if not (reduced := reduce_templates(templates)):
                raise SettingsError("crf.reduced requires word or POS features. Add a group such as unigrams.")
            self._out_of_domain_encoder = AttributeEncoder(segments, columns, reduced, pos_tags, self._encoder.index)

    def train(self, indices: Sequence[int], l1: float, l2: float) -> Weights:
        """Train on the examples at `indices`.

        crfsuite requires one label per token. A preliminary model, trained on the unambiguous examples, resolves the
        ambiguous labels by constrained decoding.
        """
        targets = np.concatenate([example.target for example in self._examples])
        label_ids, iterations = targets.argmax(1), self._config.iterations
        unambiguous = [index for index in indices if self._examples[index].target.sum(1).max() == 1]
        if 0 < len(unambiguous) < len(indices):
            weights = self._fit([self._encode(unambiguous, label_ids)], self._labels, l1, l2, iterations // 2 + 1)
            preliminary = CrfTagger(weights, self._columns)
            emissions = preliminary.compute_emissions(self._segments, self._pos_tags)
            emissions[targets == 0] = -np.inf
            label_ids = Lattice(self._segments.offsets).decode_viterbi(emissions, preliminary.transitions)
        if not self._config.two_steps:
            return self._fit([self._encode(indices, label_ids)], self._labels, l1, l2, iterations)
        detection_data = self._encode(indices, get_bio_prefix_indices(label_ids))
        classification_data = _iter_entity_tokens(self._encode(indices, label_ids))
        labels = [*BIO_PREFIXES, *get_entity_types(self._labels)]
        weights = self._fit([detection_data, classification_data], labels, l1, l2, iterations)
        return Weights(weights.header | {"two_steps": True}, weights.arrays)

    def search_grid(self, grid: Sequence[tuple[float, float]]) -> tuple[float, float]:
        """Return the `(l1, l2)` with the best validation score. The split is by hash, so duplicates do not leak."""
        in_domain = self._examples[: self._in_domain_count]
        hashes = (hash_word_32(" ".join(form.lower() for form, _ in example.words)) for example in in_domain)
        validation = {index: in_domain[index] for index, key in enumerate(hashes) if not key % _VALIDATION_BUCKET_COUNT}
        if not 0 < len(validation) < len(in_domain):
            raise SettingsError(
                f"{len(in_domain)} examples are too few for a grid search. Set crf.l1 and crf.l2 to single values."
            )
        training_indices = [index for index in range(len(self._examples)) if index not in validation]
        scores = {}
        for l1, l2 in grid:
            scores[l1, l2] = self._evaluate(self.train(training_indices, l1, l2), list(validation.values()))
            log_progress(f"l1 = {l1:g}, l2 = {l2:g}: {scores[l1, l2]:.2f} on {len(validation):,} validation examples")
        l1, l2 = max(scores, key=scores.__getitem__)
        log_progress(f"Selected l1 = {l1:g}, l2 = {l2:g}")
        return l1, l2

    def _evaluate(self, weights: Weights, examples: Sequence[Example]) -> float:
        """Return accuracy for POS or F1 for NER, in percent."""
        tagger, segments = (
            create_crf_tagger(weights, self._columns),
            Segments.from_sequences([example.words for example in examples]),
        )
        targets = np.concatenate([example.target for example in examples])
        if not self._predict_pos:
            return 100 * float(targets[np.arange(len(targets)), predict_pos_tags(tagger, segments)].mean())
        predicted = EntityRecognizer(tagger, Calibration()).predict(segments, self._predict_pos(segments)).entities
        gold = set(convert_tags_to_spans([self._labels[label_id] for label_id in targets.argmax(1).tolist()]))
        return 200 * sum(entity[:3] in gold for entity in predicted) / max(len(predicted) + len(gold), 1)

    def _encode(self, indices: Iterable[int], label_ids: Indices) -> Iterator[LabelledSequence]:
        labels_by_example = np.split(label_ids, self._segments.offsets[1:-1])
        for index in indices:
            encoder = self._encoder if index < self._in_domain_count else self._out_of_domain_encoder
            yield encoder.encode_sequence(index), labels_by_example[index]

    def _fit(
        self, steps: Sequence[Iterable[LabelledSequence]], labels: Sequence[str], l1: float, l2: float, iterations: int
    ) -> Weights:
        """Fit one crfsuite model on the sequences of each step, and merge the models."""
        with tempfile.TemporaryDirectory() as directory:
            paths = [Path(directory, str(index)) for index in range(len(steps))]
            for sequences, path in zip(steps, paths, strict=True):
                fit_crfsuite(sequences, l1, l2, iterations, path)
            return convert_crfsuite_models(paths, self._encoder, labels)


def _iter_entity_tokens(sequences: Iterable[LabelledSequence]) -> Iterator[LabelledSequence]:
    """Yield each entity token as a sequence of length 1, labelled with its type. Type ids follow the BIO prefixes."""
    for attributes, label_ids in sequences:
        for index in np.flatnonzero(label_ids).tolist():
            yield attributes[index : index + 1], len(BIO_PREFIXES) + (label_ids[index : index + 1] - 1) // 2


class AttributeEncoder:
    """Encodes segments as crfsuite attribute strings.

    The name of a per-word attribute is its flat index in a table of feature ids by window offsets. The name of any
    other attribute is its hash, with a prefix.

    Args:
        segments: The sequences to encode.
        columns: The source of feature values.
        templates: The feature templates.
        pos_tags: Each token's POS tag id, or None when training the POS tagger.
        index: A feature index to reuse. By default one is built from `segments`.
    """

    def __init__(
        self,
        segments: Segments,
        columns: FeatureColumns,
        templates: Sequence[FeatureTemplate],
        pos_tags: Indices | None,
        index: FeatureIndex | None = None,
    ) -> None:
        self._terms = {template[0] for template in templates if is_word_template(template)}
        self._terms |= {(BOUNDARY_FEATURE, offset) for template in templates for _, offset in template if offset}
        names = sorted({"kind", *(name for name, _ in self._terms)} - {BOUNDARY_FEATURE, POS_FEATURE})
        values = columns.compute_columns(names, segments.vocabulary.words)
        closed_sets = {"kind": list(TOKEN_KINDS), BOUNDARY_FEATURE: [""], POS_FEATURE: list(UNIVERSAL_POS)}
        observed = {name: sorted(set(column) - {""}) for name, column in values.items()}
        self.index = index or FeatureIndex(observed | closed_sets)
        self.hashed_templates = [template for template in templates if not is_word_template(template)]
        self._segments = segments
        self._pos_tags = np.zeros(len(segments.word_ids), np.intp) if pos_tags is None else pos_tags
        self._hashes = ContextFeatureHasher(columns, self.hashed_templates).compute_keys(segments, self._pos_tags).T
        self._word_attributes = self._encode_by_offset(values)
        self._padding_attributes = self._encode_by_offset({BOUNDARY_FEATURE: [""]})[0]
        self._tag_attributes = self._encode_by_offset({POS_FEATURE: list(UNIVERSAL_POS)})

    def encode_sequence(self, segment_index: int) -> list[list[str]]:
        """Return the attribute names of each token in one segment."""
        token_slice = slice(*self._segments.offsets[segment_index : segment_index + 2].tolist())
        attributes = [self._word_attributes[word_id] for word_id in self._segments.word_ids[token_slice].tolist()]
        if (POS_FEATURE, 0) in self._terms:
            tag_attributes = (self._tag_attributes[tag] for tag in self._pos_tags[token_slice].tolist())
            attributes = [
                list(map(list.__add__, by_word, by_tag, strict=True))
                for by_word, by_tag in zip(attributes, tag_attributes, strict=True)
            ]
        padding = [self._padding_attributes] * WINDOW_RADIUS
        padded = padding + attributes + padding
        return [
            [name for slot in range(len(WINDOW_OFFSETS)) for name in padded[token_index + slot][slot]]
            + [f"{_HASHED_PREFIX}{feature_hash}" for feature_hash in hashes]
            for token_index, hashes in enumerate(self._hashes[token_slice].tolist())
        ]

    def _encode_by_offset(self, values: dict[str, list[str]]) -> list[list[list[str]]]:
        """Return attribute names, indexed by row of `values` and then by window slot."""
        feature_ids = self.index.get_ids(values)
        names = [name for name in self.index.ids_by_feature if name in values]
        by_slot = []
        for slot, offset in enumerate(WINDOW_OFFSETS):
            rows = feature_ids[np.array([(name, offset) in self._terms for name in names])].T.tolist()
            by_slot.append(
                [[str(feature_id * len(WINDOW_OFFSETS) + slot) for feature_id in row if feature_id] for row in rows]
            )
        return [list(slots) for slots in zip(*by_slot, strict=True)]


class _LoggingCrfsuiteTrainer(pycrfsuite.Trainer):
    def message(self, message: str) -> None:
        if self.logparser.feed(message) == "iteration":
            iteration = self.logparser.last_iteration
            if iteration["num"] % _LOG_INTERVAL_ITERATIONS == 0:
                log_progress(f"CRF iteration {iteration['num']}: loss {iteration['loss']:.0f}")


def fit_crfsuite(sequences: Iterable[LabelledSequence], l1: float, l2: float, max_iterations: int, path: Path) -> None:
    """Fit a CRF with L-BFGS and elastic net penalties, and write the crfsuite model to `path`."""
    trainer, is_empty = _LoggingCrfsuiteTrainer(), True
    for attributes, label_ids in sequences:
        trainer.append(attributes, list(map(str, label_ids.tolist())))
        is_empty = False
    if is_empty:
        raise SettingsError(_NO_TRAINING_DATA_MESSAGE)
    trainer.set_params({"c1": l1, "c2": l2, "max_iterations": max_iterations, "feature.possible_transitions": True})
    trainer.train(str(path))


def convert_crfsuite_models(paths: Iterable[Path], encoder: AttributeEncoder, labels: Sequence[str]) -> Weights:
    """Merge crfsuite models over disjoint subsets of `labels` into sparse weights, dropping all-zero features."""
    index = encoder.index
    transitions = np.zeros((len(labels), len(labels)), np.float32)
    table = np.zeros((index.size * len(WINDOW_OFFSETS), len(labels)), np.float32)
    hashed_weights: dict[tuple[int, int], float] = {}
    is_unseen = np.ones(len(labels), bool)
    for path in paths:
        with (tagger := pycrfsuite.Tagger()).open(str(path)):
            model = tagger.info()
        is_unseen[list(map(int, model.labels))] = False
        for (from_label, to_label), weight in model.transitions.items():
            transitions[int(from_label), int(to_label)] = weight
        for (attribute, label), weight in model.state_features.items():
            if attribute.startswith(_HASHED_PREFIX):
                hashed_weights[int(attribute[1:]), int(label)] = weight
            else:
                table[int(attribute), int(label)] = weight
    by_feature = table.reshape(index.size, len(WINDOW_OFFSETS), len(labels))
    # crfsuite has no weights for labels absent from the data. Every token has a `kind` feature, so it can mask them.
    transitions[:, is_unseen] = transitions[is_unseen] = FORBIDDEN_SCORE / 2
    for feature_id in index.ids_by_feature["kind"].values():
        by_feature[feature_id, WINDOW_RADIUS, is_unseen] = FORBIDDEN_SCORE / 2
    is_kept = np.asarray(by_feature.any((1, 2)))
    is_kept[0] = True
    kept_values = {
        name: [value for value, feature_id in feature_ids.items() if is_kept[feature_id]]
        for name, feature_ids in index.ids_by_feature.items()
    }
    features = {name: values for name, values in kept_values.items() if values}
    header: dict[str, Any] = {"labels": list(labels), "features": features}
    arrays = {"transitions": transitions, **_convert_to_sparse(by_feature[is_kept])}
    if hashed_weights:
        hashes, rows = np.unique(np.array([key for key, _ in hashed_weights], np.uint64), return_inverse=True)
        by_hash = np.zeros((1 + len(hashes), len(labels)), np.float32)
        by_hash[1 + rows, [label for _, label in hashed_weights]] = list(hashed_weights.values())
        header["templates"] = encoder.hashed_templates
        arrays |= {"keys": hashes, **_convert_to_sparse(by_hash, "key_")}
    return Weights(header, arrays)


def _convert_to_sparse(table: NDArray[np.float32], prefix: str = "") -> dict[str, NDArray[Any]]:
    indices = np.flatnonzero(table).astype(np.uint32)
    return {f"{prefix}places": indices, f"{prefix}weights": table.ravel()[indices]}
