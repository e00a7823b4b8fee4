"""Aligns a pipeline's predictions with a corpus's gold spans, and scores them.

The scores are precision, recall and F1 under the standard NER schemes, tag accuracy, and confidence calibration.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import Any, Literal, NamedTuple

import numpy as np
from nervaluate import entities as nervaluate_entities
from nervaluate.strategies import EntityTypeEvaluation, PartialEvaluation

from mentionflow.errors import StageError
from mentionflow.mention import create_mention
from mentionflow.ml.labels import OUTSIDE_LABEL, map_entity_types
from mentionflow.ml.model import Model
from mentionflow.ml.ner import Calibration, compute_log_odds
from mentionflow.pipeline import Pipeline, StageFailure
from mentionflow.settings import EnrichmentSettings
from mentionflow.training.corpus.document import (
    CorpusLabelMap,
    Document,
    Span,
    collect_labels,
    find_overlapping,
    map_label,
)
from mentionflow.training.progress import track_progress

BATCH_SIZE = 500

_NON_WORD_TOKEN = re.compile(r"[@#]\w.*|https?://.*|RT")
_HANDLE = re.compile(r"(?<!\w)@\w+")

ScoringScheme = Literal["conll", "untyped", "muc", "semeval-partial", "semeval-type", "surface"]

# The key of the micro-average over all entity types.
ALL_TYPES = "all"
_MIN_CALIBRATION_SAMPLES = 50


class SpanComparison(NamedTuple):
    """One document's gold spans, and its predicted spans with their confidences."""

    text: str
    gold: list[Span]
    predicted: dict[Span, float]


def create_pipeline(settings: EnrichmentSettings, model: Model | None = None) -> Pipeline:
    """Return a pipeline for scoring or labelling, without custom stages. `model` overrides `settings.model`."""
    return Pipeline(EnrichmentSettings.from_settings(settings, stages=()), model)


def create_model_pipeline(model: Model) -> Pipeline:
    """Return a pipeline that runs only `model`, ignoring the environment's catalog, corrections and accurate tier."""
    settings = EnrichmentSettings(languages=(model.manifest.language,), accurate=None, catalog=None, corrections=None)
    return create_pipeline(settings, model)


def enrich_documents(pipeline: Pipeline, documents: Sequence[Document]) -> Iterator[dict[str, Any]]:
    """Yield the `enrichment` object of each document.

    Raises:
        StageError: A stage fails on a document.
    """
    starts = range(0, len(documents), BATCH_SIZE)
    for start in track_progress(starts, len(starts), "Enriching batches"):
        texts = (document.text for document in documents[start : start + BATCH_SIZE])
        for result in pipeline.process([create_mention({"id": "0", "content": text}) for text in texts]):
            if isinstance(result, StageFailure):
                raise StageError(f"Cannot enrich a corpus document: {result}") from result.error
            yield result["enrichment"]


def extract_entities(enrichment: Mapping[str, Any]) -> dict[Span, float]:
    """Return the entities of an `enrichment` object, with their confidences."""
    entities = enrichment["entities"]
    return {Span(entity["start"], entity["end"], entity["type"]): entity["confidence"] for entity in entities}


def compare_spans(
    predictions: Iterable[Mapping[Span, float]],
    documents: Sequence[Document],
    gold_label_maps: Sequence[CorpusLabelMap],
    predicted_label_maps: Sequence[CorpusLabelMap],
    ignored_types: Collection[str],
    official: bool,
) -> list[SpanComparison]:
    """Normalize the labels and boundaries of gold and predicted entities, so that they can be compared.

    Args:
        predictions: Each document's predicted spans, with their confidences.
        documents: The gold documents.
        gold_label_maps: The label maps for the gold spans. A span that maps to O is dropped.
        predicted_label_maps: The same for the predicted spans.
        ignored_types: Predicted types to drop, because the corpus does not annotate them.
        official: Whether to snap spans to the corpus's tokens. Otherwise handles and a leading # are excluded.
    """
    comparisons = []
    for document, confidences in zip(documents, predictions, strict=True):
        handles = [match.span() for match in _HANDLE.finditer(document.text)]
        adjust = partial(_snap_to_tokens, document) if official else partial(_strip_markers, document.text, handles)
        predicted = {}
        for (start, end, label), confidence in confidences.items():
            span = adjust(Span(start, end, map_label(label, *predicted_label_maps)[0]))
            if span and span.label != OUTSIDE_LABEL and span.label not in ignored_types:
                predicted[span] = confidence
        mapped = (Span(start, end, map_label(label, *gold_label_maps)[0]) for start, end, label in document.spans)
        gold = [adjusted for span in mapped if span.label != OUTSIDE_LABEL and (adjusted := adjust(span))]
        comparisons.append(SpanComparison(document.text, gold, predicted))
    return comparisons


def compare_entities(
    pipeline: Pipeline,
    documents: Sequence[Document],
    gold_label_maps: Sequence[CorpusLabelMap] = (),
    predicted_label_maps: Sequence[CorpusLabelMap] = (),
    ignored_types: Collection[str] = (),
    official: bool = False,
) -> list[SpanComparison]:
    """Run `pipeline` on `documents`, and pass its entities and the other arguments to `compare_spans`."""
    predictions = map(extract_entities, enrich_documents(pipeline, documents))
    return compare_spans(predictions, documents, gold_label_maps, predicted_label_maps, ignored_types, official)


def compare_to_corpus(
    pipeline: Pipeline, documents: Sequence[Document], label_map: Mapping[str, str], official: bool = False
) -> list[SpanComparison]:
    """Compare entities after matching the corpus's type names to the model's. `label_map` has lowercase keys."""
    corpus_types = collect_labels(documents)
    type_map = map_entity_types(
        {*corpus_types, *pipeline.entity_types}, [] if official else pipeline.entity_types, label_map
    )
    # Few corpora annotate job titles. In the others, predicting one is not a false positive.
    ignored_types = {"job_title"} - {type_map[label] for label in corpus_types}
    return compare_entities(pipeline, documents, [type_map], [type_map], ignored_types, official)


def compare_pos_tags(
    pipeline: Pipeline, documents: Sequence[Document], tag_map: Mapping[str, str] | None = None
) -> list[SpanComparison]:
    """Compare POS tags, except those of handles, hashtags, URLs and RT. `tag_map` applies to gold and predictions."""

    def map_span(start: int, end: int, tag: str) -> Span:
        return Span(start, end, tag_map.get(tag, tag) if tag_map else tag)

    comparisons = []
    for document, enrichment in zip(documents, enrich_documents(pipeline, documents), strict=True):
        text = document.text
        gold = [
            map_span(*span) for span in document.spans if not _NON_WORD_TOKEN.fullmatch(text[span.start : span.end])
        ]
        gold_starts = {span.start for span in gold}
        tokens = (token for token in enrichment["tokens"] if token["start"] in gold_starts)
        predicted = {map_span(token["start"], token["end"], token["pos"]): 1.0 for token in tokens}
        comparisons.append(SpanComparison(text, gold, predicted))
    return comparisons


class PrfScore(NamedTuple):
    """The counts behind precision, recall and F1. A partial match adds 0.5 to `true_positives`."""

    true_positives: float
    predicted_count: int
    gold_count: int

    @property
    def precision(self) -> float:
        """Precision in percent."""
        return 100 * self.true_positives / max(self.predicted_count, 1)

    @property
    def recall(self) -> float:
        """Recall in percent."""
        return 100 * self.true_positives / max(self.gold_count, 1)

    @property
    def f1(self) -> float:
        """F1 in percent."""
        return 200 * self.true_positives / max(self.predicted_count + self.gold_count, 1)


def score_all_schemes(comparisons: Sequence[SpanComparison]) -> dict[str, dict[str, PrfScore]]:
    """Return scores keyed by scheme, and then by entity type or `ALL_TYPES`."""
    all_types = sorted({span.label for comparison in comparisons for span in (*comparison.gold, *comparison.predicted)})
    overlap_credit = _compute_overlap_credit(comparisons)
    by_scheme: dict[str, dict[str, PrfScore]] = {}
    for name, types in {ALL_TYPES: all_types, **{name: [name] for name in all_types}}.items():
        strict = score_exact_matches(comparisons, types)
        untyped = score_exact_matches(comparisons, types, typed=False)
        type_overlap = strict._replace(true_positives=overlap_credit.get((name, "type"), 0))
        scores = {
            "conll": strict,
            "untyped": untyped,
            # MUC awards one point for exact boundaries, and one for the correct type on an overlapping span.
            "muc": strict._replace(true_positives=(untyped.true_positives + type_overlap.true_positives) / 2),
            "semeval-partial": strict._replace(true_positives=overlap_credit.get((name, "partial"), 0)),
            "semeval-type": type_overlap,
            "surface": _score_surface_forms(comparisons, types),
        }
        for scheme, score in scores.items():
            by_scheme.setdefault(scheme, {})[name] = score
    return by_scheme


def score_exact_matches(
    comparisons: Sequence[SpanComparison], types: Collection[str] | None = None, typed: bool = True
) -> PrfScore:
    """Score spans by exact boundaries.

    Args:
        comparisons: The gold and predicted spans.
        types: The entity types to include. By default, all.
        typed: Whether the type must match too.
    """

    def collect_keys(spans_by_document: Iterable[Collection[Span]]) -> set[Hashable]:
        return {
            (document_index, start, end, typed and label)
            for document_index, spans in enumerate(spans_by_document)
            for start, end, label in spans
            if types is None or label in types
        }

    gold = collect_keys(comparison.gold for comparison in comparisons)
    predicted = collect_keys(comparison.predicted for comparison in comparisons)
    return PrfScore(len(gold & predicted), len(predicted), len(gold))


def compute_tag_accuracy(comparisons: Sequence[SpanComparison]) -> float:
    """Return the percentage of gold words that are predicted with the same boundaries and tag."""
    return 100 * float(np.mean([span in predicted for _, gold, predicted in comparisons for span in gold]))


def fit_calibration(comparisons: Sequence[SpanComparison]) -> Calibration | None:
    """Fit Platt scaling by Newton's method, with an L2 prior on the identity. Return None for too few predictions."""
    samples = list(_iter_prediction_results(comparisons))
    if len(samples) < _MIN_CALIBRATION_SAMPLES:
        return None
    confidences, is_correct = np.array(samples).T
    inputs = np.stack([compute_log_odds(confidences), np.ones(len(samples))], axis=1)
    parameters = np.zeros(2)
    for _ in range(20):
        calibrated = Calibration(*parameters).apply(confidences)
        hessian = (inputs.T * calibrated * (1 - calibrated)) @ inputs + np.eye(2)
        gradient = inputs.T @ (calibrated - is_correct) + parameters - Calibration()
        parameters -= np.linalg.solve(hessian, gradient)
    return Calibration(*parameters.round(4).tolist())


def compute_calibration_curve(comparisons: Sequence[SpanComparison]) -> list[tuple[float, int, float]]:
    """Return `(confidence, prediction count, fraction correct)` for each confidence, rounded to one decimal."""
    bins: dict[float, list[bool]] = {}
    for confidence, is_correct in _iter_prediction_results(comparisons):
        bins.setdefault(round(confidence, 1), []).append(is_correct)
    return [(confidence, len(results), sum(results) / len(results)) for confidence, results in sorted(bins.items())]


def _strip_markers(text: str, handles: Sequence[tuple[int, int]], span: Span) -> Span | None:
    """Return None for a span inside a handle, and otherwise the span without a leading #."""
    if any(start <= span.start and span.end <= end for start, end in handles[find_overlapping(span, handles)]):
        return None
    return span._replace(start=span.start + 1) if text.startswith("#", span.start, span.end - 1) else span


def _snap_to_tokens(document: Document, span: Span) -> Span | None:
    offsets = document.token_offsets[find_overlapping(span, document.token_offsets)]
    if len(offsets) > 1 and document.text[slice(*offsets[0])] == "#":
        offsets = offsets[1:]
    return Span(offsets[0][0], offsets[-1][1], span.label) if offsets else span


def _score_surface_forms(comparisons: Sequence[SpanComparison], types: Collection[str]) -> PrfScore:
    """Score as WNUT-2017 does: each distinct pair of surface form and type counts once."""
    correct_forms, predicted_forms, gold_forms = set[Hashable](), set[Hashable](), set[Hashable]()
    for text, gold, predicted in comparisons:
        correct = predicted.keys() & gold
        for forms, spans in ((correct_forms, correct), (predicted_forms, predicted), (gold_forms, gold)):
            forms.update((text[start:end], label) for start, end, label in spans if label in types)
    return PrfScore(len(correct_forms), len(predicted_forms), len(gold_forms))


def _iter_prediction_results(comparisons: Sequence[SpanComparison]) -> Iterator[tuple[float, bool]]:
    """Yield the confidence of each predicted span, and whether it is correct."""
    for comparison in comparisons:
        gold = set(comparison.gold)
        yield from ((confidence, span in gold) for span, confidence in comparison.predicted.items())


def _compute_overlap_credit(comparisons: Sequence[SpanComparison]) -> dict[tuple[str, str], float]:
    """Return true positives by type and strategy. nervaluate is quadratic in spans, so it runs per overlap group."""
    strategies = {"partial": PartialEvaluation(), "type": EntityTypeEvaluation()}
    credit: defaultdict[tuple[str, str], float] = defaultdict(float)
    for group in (group for comparison in comparisons for group in _group_overlapping(comparison) if all(group)):
        for name in {ALL_TYPES, *(span.label for span in group[0])}:
            # nervaluate's end offsets are inclusive.
            gold, predicted = (
                [
                    nervaluate_entities.Entity(label, start, end - 1)
                    for start, end, label in spans
                    if name in (ALL_TYPES, label)
                ]
                for spans in group
            )
            for strategy_name, strategy in strategies.items():
                counts, _ = strategy.evaluate(gold, predicted, [])
                credit[name, strategy_name] += counts.correct + counts.partial / 2
    return credit


def _group_overlapping(comparison: SpanComparison) -> Iterator[tuple[list[Span], list[Span]]]:
    """Yield the gold and predicted spans of each connected group of overlapping spans."""
    group: tuple[list[Span], list[Span]] = [], []
    group_end = 0
    for span, side in sorted([*zip(comparison.gold, repeat(0)), *zip(comparison.predicted, repeat(1))]):
        if span.start >= group_end:
            yield group
            group = [], []
        group[side].append(span)
        group_end = max(group_end, span.end)
    yield group
