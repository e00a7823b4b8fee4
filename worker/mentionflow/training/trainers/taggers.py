"""Training the POS tagger and the entity recognizer with the engine that a recipe selects."""

import random
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from mentionflow.errors import SettingsError, require_torch
from mentionflow.ml.count_model import FILTER_COMBINATIONS, CountModel
from mentionflow.ml.decoding import predict_pos_tags
from mentionflow.ml.features import FeatureExtractor
from mentionflow.ml.labels import UNIVERSAL_POS
from mentionflow.ml.model import Engine, Model
from mentionflow.ml.papers.features import HashedTable
from mentionflow.ml.papers.taggers import iter_token_features
from mentionflow.ml.weights import Weights
from mentionflow.text.vocabulary import Segments
from mentionflow.training.datasets import DatasetLoader
from mentionflow.training.papers.feature_tables import build_feature_tables
from mentionflow.training.recipe import DistillationConfig, NerConfig, PosConfig
from mentionflow.training.trainers.crf import train_crf
from mentionflow.training.trainers.examples import AugmentingSampler, Example, build_pos_examples


def check_engine_installed(engine: Engine) -> None:
    """Fail fast, before any data is read, if training with `engine` requires torch and it is missing."""
    if engine in ("neural", "transformer") and not find_spec("torch"):
        raise SettingsError(
            f'Training a {engine} model requires torch. In the checkout, run: pip install ".[torch]". '
            "Or train without torch: mentionflow train --engine crf."
        )


def train_pos_tagger(
    config: PosConfig,
    loader: DatasetLoader,
    model: Model,
    tables: Mapping[str, HashedTable],
    seed: int,
    tags: Sequence[str] = UNIVERSAL_POS,
) -> Weights:
    """Train a CRF over `tags`, with features from the lexicon of `model` and from `tables`."""

    def load_examples(name: str) -> list[Example]:
        documents = loader.load_training_documents(name, "pos")
        return build_pos_examples(documents, loader.get_config(name), tags, loader.token_rules)

    def resize(examples: Sequence[Example], count: float) -> list[Example]:
        return [examples[index % len(examples)] for index in range(round(count) if examples else 0)]

    in_domain, out_of_domain = [], []
    for name, weight in config.corpora.items():
        examples = load_examples(name)
        in_domain += resize(examples, weight * len(examples))
    for name, ratio in config.mix.items():
        examples = load_examples(name)
        out_of_domain += resize(random.Random(seed).sample(examples, len(examples)), ratio * len(in_domain))
    return train_crf(in_domain, tags, model.create_feature_columns(tables), config.crf, out_of_domain=out_of_domain)


def train_feature_based_ner(
    config: NerConfig, sampler: AugmentingSampler, model: Model, tables: Mapping[str, HashedTable]
) -> Weights:
    """Train an entity recognizer with the engine `crf` or `filters`. Neither requires torch."""
    if config.engine == "filters":
        return train_fs_ner(sampler.sample_epoch(), sampler.labels, model.feature_extractor, config.combination)
    in_domain, out_of_domain = sampler.sample_epoch(config.corpora), sampler.sample_epoch(config.mix)
    predict_pos = partial(predict_pos_tags, model.pos)
    return train_crf(
        in_domain, sampler.labels, model.create_feature_columns(tables), config.crf, predict_pos, out_of_domain
    )


class NerTrainer:
    """Trains the `ner` component with any engine.

    Args:
        config: The recipe's `[ner]` table.
        loader: The recipe's datasets.
        model: The model being built, which already has its other components.
        warm_start_model: A model with the same engine, whose weights initialize the training.
        seed: The random seed.
    """

    def __init__(
        self, config: NerConfig, loader: DatasetLoader, model: Model, warm_start_model: Model | None, seed: int
    ) -> None:
        self._config, self._loader, self._model, self._seed = config, loader, model, seed
        self._warm_start_model = warm_start_model

    def train(self) -> list[Path]:
        """Write the component's files to the model's directory, and return their paths."""
        config = self._config
        sampler = AugmentingSampler(config, self._loader, self._seed)
        if config.engine == "transformer":
            return self._train_transformer(sampler)
        if config.engine == "neural":
            weights = self._train_cnn(sampler)
        else:
            tables = build_feature_tables(config.crf, self._loader, self._seed)
            weights = train_feature_based_ner(config, sampler, self._model, tables)
        weights.save(path := self._model.directory / "ner.safetensors")
        return [path]

    def _train_cnn(self, sampler: AugmentingSampler) -> Weights:
        with require_torch("The neural engine"):
            from mentionflow.training.trainers.cnn import train_cnn
        config = self._config
        soft_examples = self._label_with_teacher(config.distil, sampler.labels) if config.distil else []
        initial_weights = None
        if self._warm_start_model:
            initial_weights = self._warm_start_model.load_weights("ner")
            self._loader.inherit_provenance(self._warm_start_model.get_component("ner").sources)
        return train_cnn(
            sampler, soft_examples, self._model.feature_extractor, config.neural, self._seed, initial_weights
        )

    def _label_with_teacher(self, config: DistillationConfig, labels: list[str]) -> list[Example]:
        with require_torch("Distillation"):
            from mentionflow.training.trainers.transformer import NerTeacher, sample_unlabelled_shards
        teacher = NerTeacher(config.teacher, self._loader.token_rules)
        examples = teacher.label_shards(sample_unlabelled_shards(config, self._loader), labels, self._config.fold)
        self._loader.inherit_provenance(teacher.provenance)
        return examples

    def _train_transformer(self, sampler: AugmentingSampler) -> list[Path]:
        with require_torch("The transformer engine"):
            from mentionflow.training.trainers.transformer import train_transformer
        encoder, directory = self._config.transformer.encoder, self._model.directory / "ner"
        if self._warm_start_model:
            encoder = str(self._warm_start_model.get_verified_files("ner")[0].parent)
            self._loader.inherit_provenance(self._warm_start_model.get_component("ner").sources)
        else:
            self._loader.record_pretrained_models([encoder])
        train_transformer(sampler, self._config.transformer, encoder, directory, self._seed)
        return sorted(directory.iterdir())


def train_fs_ner(
    examples: Sequence[Example], labels: Sequence[str], features: FeatureExtractor, combination: str
) -> Weights:
    """Fit FS-NER by counting labels for the filters in `combination`. An ambiguous token has its first label."""
    segments = Segments.from_sequences([example.words for example in examples])
    label_ids = np.concatenate([example.target for example in examples]).argmax(1).tolist()
    model = CountModel()
    for token_features, label_id in zip(iter_token_features(segments, features.lexicon), label_ids, strict=True):
        model.update_counts([token_features], FILTER_COMBINATIONS[combination], labels[label_id])
    return Weights({"labels": list(labels), "combination": combination, "counts": model.counts}, {})
