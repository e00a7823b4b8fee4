"""Cross-validation, held-out evaluation and feature ablation of a recipe's tagger. No model is written."""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

from mentionflow.errors import InputFileError, SettingsError
from mentionflow.ml.decoding import Tagger, predict_pos_tags
from mentionflow.ml.labels import UNIVERSAL_POS
from mentionflow.ml.model import create_crf_tagger
from mentionflow.ml.ner import Calibration, EntityRecognizer, EntitySpan
from mentionflow.ml.papers.taggers import CountTagger
from mentionflow.text.vocabulary import Indices, TokenBatch
from mentionflow.training.corpus.document import CorpusLabelMap, CorpusTask, Document, Span, collect_labels, map_label
from mentionflow.training.datasets import DatasetLoader
from mentionflow.training.evaluation.metrics import (
    SpanComparison,
    compare_spans,
    compute_tag_accuracy,
    score_exact_matches,
)
from mentionflow.training.papers.feature_groups import get_required_tables
from mentionflow.training.papers.feature_tables import build_feature_tables
from mentionflow.training.papers.tagsets import TIAN_TAG_MAP, validate_tagset
from mentionflow.training.progress import log_progress
from mentionflow.training.recipe import NerConfig, PosConfig, Recipe
from mentionflow.training.trainers.examples import AugmentingSampler, align_spans, tokenize_documents
from mentionflow.training.trainers.taggers import train_feature_based_ner, train_pos_tagger


@dataclass
class ExperimentResult:
    """The pooled result of all folds.

    Attributes:
        task: The task that was scored.
        comparisons: The gold and predicted spans of all test documents.
        training_seconds: The mean CPU time to train one fold.
        cold_inference_seconds: The total CPU time to tag the test documents with empty per-word caches.
        warm_inference_seconds: The same with filled caches.
    """

    task: CorpusTask
    comparisons: list[SpanComparison] = field(default_factory=list)
    training_seconds: float = 0.0
    cold_inference_seconds: float = 0.0
    warm_inference_seconds: float = 0.0

    @property
    def score(self) -> float:
        """Accuracy for POS or F1 for NER, in percent."""
        if self.task == "pos":
            return compute_tag_accuracy(self.comparisons)
        return score_exact_matches(self.comparisons).f1


class Experiment:
    """Trains and scores a recipe's `[pos]` or `[ner]` tagger, as its `[experiment]` table specifies.

    The lexicon, the replacements and the POS features for NER come from the recipe's base model.
    """

    def __init__(self, recipe: Recipe, loader: DatasetLoader, task: CorpusTask) -> None:
        self.task, self.tagset = task, recipe.experiment.tagset
        config = recipe.ner if task == "ner" else recipe.pos
        if not config or (isinstance(config, NerConfig) and config.engine not in ("crf", "filters")):
            raise SettingsError('An experiment requires [pos], or [ner] with engine = "crf" or "filters".')
        recipe.validate_engine_options()
        self._config: PosConfig | NerConfig = config
        self._seed, self._model, self._loader = recipe.seed, recipe.load_base_model(), loader
        self._test_dataset = recipe.experiment.test or next(iter(config.corpora))
        names = dict.fromkeys([self._test_dataset, *config.corpora, *config.mix])
        for name in names:
            dataset = loader.get_config(name)
            if task == "pos" and self.tagset != "universal":
                dataset.labels = {**TIAN_TAG_MAP} if self.tagset == "tian" else {}
            loader.add_dataset(name, loader.load_documents(name, task), dataset)
        is_universal = self.tagset == "universal"
        self._tags = UNIVERSAL_POS if is_universal else sorted(set().union(*map(self._collect_tags, names)))
        documents = loader.load_documents(self._test_dataset)
        if not collect_labels(documents):
            raise InputFileError(f"Dataset {self._test_dataset} has no {task} labels to evaluate on.")
        fold_count = recipe.experiment.folds
        self._folds = [documents] if recipe.experiment.test else split_folds(documents, fold_count, recipe.seed)
        if task == "pos":
            validate_tagset(documents, loader.get_config(self._test_dataset).labels, self._tags)
        self._tables = build_feature_tables(config.crf, loader.exclude_documents(documents), recipe.seed)

    def run(self, feature_groups: Sequence[str] | None = None) -> ExperimentResult:
        """Train and score each fold, with a subset of the recipe's feature groups or, by default, with all."""
        crf = self._config.crf.model_copy(update={"features": feature_groups or self._config.crf.features})
        config, result = self._config.model_copy(update={"crf": crf}), ExperimentResult(self.task)
        _ = self._model.pos  # Load it now, so that the timings exclude loading.
        for fold_number, documents in enumerate(self._folds, 1):
            log_progress(f"Training fold {fold_number} of {len(self._folds)} ({len(documents):,} test documents)")
            start_time = time.process_time()
            tagger = self._train(config, self._loader.exclude_documents(documents))
            result.training_seconds += (time.process_time() - start_time) / len(self._folds)
            self._evaluate(tagger, documents, result)
        return result

    def run_ablation(self) -> dict[str, ExperimentResult]:
        """Run the first feature group alone, then with each other group, then all groups. Keys are row titles."""
        if isinstance(self._config, NerConfig) and self._config.engine != "crf":
            raise SettingsError(f"--ablate requires engine crf, but the engine is {self._config.engine}.")
        baseline, *others = self._config.crf.features
        variants = {baseline: [baseline], **{f"+ {group}": [baseline, group] for group in others}}
        if len(others) > 1:
            variants["all"] = [baseline, *others]
        results = {}
        for name, groups in variants.items():
            log_progress(f"Features: {', '.join(groups)}")
            results[name] = self.run(groups)
        return results

    def _collect_tags(self, name: str) -> set[str]:
        tag_map = self._loader.get_config(name).labels
        return {tag for label in collect_labels(self._loader.load_documents(name)) for tag in map_label(label, tag_map)}

    def _train(self, config: PosConfig | NerConfig, loader: DatasetLoader) -> Tagger:
        model = self._model
        tables = {name: self._tables[name] for group in config.crf.features for name in get_required_tables(group)}
        if isinstance(config, PosConfig):
            weights = train_pos_tagger(config, loader, model, tables, self._seed, self._tags)
        else:
            weights = train_feature_based_ner(config, AugmentingSampler(config, loader, self._seed), model, tables)
            if config.engine == "filters":
                return CountTagger(weights, model.feature_extractor)
        return create_crf_tagger(weights, model.create_feature_columns(tables))

    def _evaluate(self, tagger: Tagger, documents: Sequence[Document], result: ExperimentResult) -> None:
        dataset = self._loader.get_config(self._test_dataset)
        tokens = tokenize_documents(documents, self._loader.token_rules)
        if isinstance(self._config, NerConfig):
            pos_tags = predict_pos_tags(self._model.pos, tokens.segments)
            recognizer = EntityRecognizer(tagger, Calibration())
            entities = _time_inference(partial(recognizer.predict, tokens.segments, pos_tags), result).entities
            predictions, label_maps = _convert_to_spans(entities, tokens), [dataset.labels, self._config.fold]
            result.comparisons += compare_spans(predictions, documents, label_maps, [], dataset.unmarked, official=True)
        else:
            tag_ids = _time_inference(partial(predict_pos_tags, tagger, tokens.segments), result)
            result.comparisons += _compare_corpus_words(tag_ids, tagger.labels, tokens, documents, dataset.labels)


def split_folds(documents: Sequence[Document], fold_count: int, seed: int) -> list[list[Document]]:
    """Split into shuffled folds, keeping duplicates in one fold so that test texts do not leak into training."""
    duplicates: dict[str, list[Document]] = {}
    for document in documents:
        duplicates.setdefault(document.compute_dedup_key(), []).append(document)
    if len(duplicates) < fold_count:
        raise SettingsError(f"Cannot split {len(duplicates)} distinct texts into {fold_count} folds. Lower --folds.")
    groups = random.Random(seed).sample(list(duplicates.values()), len(duplicates))
    return [[document for group in groups[index::fold_count] for document in group] for index in range(fold_count)]


def _time_inference[T](predict: Callable[[], T], result: ExperimentResult) -> T:
    """Call `predict` twice, add the cold and warm CPU times to `result`, and return the prediction."""
    cold_start = time.process_time()
    prediction = predict()
    warm_start = time.process_time()
    predict()
    result.cold_inference_seconds += warm_start - cold_start
    result.warm_inference_seconds += time.process_time() - warm_start
    return prediction


def _convert_to_spans(entities: Sequence[EntitySpan], tokens: TokenBatch) -> list[dict[Span, float]]:
    """Convert batch token ranges to each document's character spans, with confidences."""
    spans: list[dict[Span, float]] = [{} for _ in pairwise(tokens.offsets)]
    for start_token, end_token, label, confidence in entities:
        span = Span(int(tokens.starts[start_token]), int(tokens.ends[end_token - 1]), label)
        spans[tokens.offsets.searchsorted(start_token, "right") - 1][span] = confidence
    return spans


def _compare_corpus_words(
    tag_ids: Indices, tags: Sequence[str], tokens: TokenBatch, documents: Sequence[Document], tag_map: CorpusLabelMap
) -> Iterator[SpanComparison]:
    """Compare every corpus word, using the predicted tag of the first token that overlaps it."""
    token_ranges = align_spans(documents, tokens)
    for document in documents:
        gold, predicted = [], {}
        for span, (start_token, end_token, label) in zip(document.spans, token_ranges, strict=False):
            tag = tags[tag_ids[start_token]] if start_token < end_token else ""
            permitted = map_label(label, tag_map)
            gold.append(span._replace(label=tag if tag in permitted else permitted[0]))
            predicted[span._replace(label=tag)] = 1.0
        yield SpanComparison(document.text, gold, predicted)
