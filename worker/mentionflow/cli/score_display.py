"""Printing the results of `mentionflow evaluate`, as tables or JSON."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import orjson
import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from mentionflow.training.corpus.document import CorpusTask, find_overlapping
from mentionflow.training.evaluation.experiment import ExperimentResult
from mentionflow.training.evaluation.metrics import (
    ALL_TYPES,
    PrfScore,
    ScoringScheme,
    SpanComparison,
    compute_calibration_curve,
    compute_tag_accuracy,
    score_all_schemes,
)
from mentionflow.training.evaluation.spelling import WordComparison, score_spelling
from mentionflow.training.papers.tagsets import Tagset
from mentionflow.training.progress import log_progress

_CONTEXT_CHARACTERS = 40
_MICROSECONDS_PER_SECOND = 1e6
_METRICS = ("precision", "recall", "f1")
_ACCURACY_TITLES = {"universal": "UPOS accuracy", "tian": "Accuracy in Tian's 17 tags", "own": "Accuracy"}
_SPELLING_TEMPLATE = """{words:,} words, of which {to_correct:,} need correcting
ERR {err:.1f}, precision {precision:.1f}, recall {recall:.1f}, F1 {f1:.1f}, detection F1 {detection_f1:.1f}"""
_TIMINGS_TEMPLATE = "CPU time: training {training_s} s/fold, inference {warm_us:,.0f} µs/text ({cold_us:,.0f} uncached)"


@dataclass(frozen=True)
class ScorePrinter:
    """Prints scores to standard output.

    Attributes:
        as_json: Whether to print JSON instead of tables.
        list_errors: Whether to print each error too. With `as_json` they go to standard error.
    """

    as_json: bool
    list_errors: bool

    def print_entity_scores(self, comparisons: Sequence[SpanComparison], scheme: ScoringScheme) -> None:
        """Print the scores by type under `scheme`, the totals under every scheme, and the calibration curve."""
        scores = score_all_schemes(comparisons)
        if self.as_json:
            _print_json(
                {
                    scheme_name: {
                        name: _round_metrics(score) | {"found": score.predicted_count, "gold": score.gold_count}
                        for name, score in by_type.items()
                    }
                    for scheme_name, by_type in scores.items()
                }
            )
        else:
            _print_scores(f"type ({scheme})", scores[scheme])
            _print_scores("scheme", {name: by_type[ALL_TYPES] for name, by_type in scores.items()})
            curve = compute_calibration_curve(comparisons)
            rows = ((f"{confidence:.1f}", f"{count:,}", f"{fraction:.0%}") for confidence, count, fraction in curve)
            _print_table(("confidence", "entities", "correct"), rows)
        self._print_errors(_format_span_errors(comparisons))

    def print_pos_scores(self, comparisons: Sequence[SpanComparison], tagset: Tagset) -> None:
        """Print the tag accuracy and the word count."""
        accuracy = compute_tag_accuracy(comparisons)
        word_count = sum(len(comparison.gold) for comparison in comparisons)
        if self.as_json:
            _print_json({"accuracy": round(accuracy, 2), "words": word_count})
        else:
            print(f"{_ACCURACY_TITLES[tagset]} {accuracy:.1f} on {word_count:,} words")
        self._print_errors(_format_span_errors(comparisons))

    def print_spelling_scores(self, comparisons: Sequence[WordComparison]) -> None:
        """Print the error reduction rate, and the correction and detection scores."""
        scores = score_spelling(comparisons)
        values = {
            "err": round(scores.error_reduction, 2),
            **_round_metrics(scores.corrections),
            "detection_f1": round(scores.detection.f1, 2),
            "words": scores.word_count,
            "to_correct": scores.corrections.gold_count,
        }
        if self.as_json:
            _print_json(values)
        else:
            print(_SPELLING_TEMPLATE.format_map(values))
        self._print_errors(
            f"{raw_text!r}: expected {expected!r}, predicted {predicted!r}"
            for raw_text, expected, predicted in comparisons
            if predicted != expected
        )

    def print_ablation(self, task: CorpusTask, results: Mapping[str, ExperimentResult]) -> None:
        """Print each variant's score and timings, and their differences from the first variant."""
        metric = "accuracy" if task == "pos" else "f1"
        variants = {name: {metric: round(result.score, 2), **_get_timings(result)} for name, result in results.items()}
        if self.as_json:
            _print_json(variants)
            return
        rows, baseline = [], next(iter(variants.values()))
        for name, values in variants.items():
            score_delta, time_delta = (
                "" if values is baseline else f"{values[key] - baseline[key]:+,.1f}" for key in (metric, "warm_us")
            )
            score, warm, cold, training = (f"{value:,.1f}" for value in values.values())
            rows.append((name, score, score_delta, warm, time_delta, cold, training))
        _print_table(("groups", metric.capitalize(), "delta", "µs/text", "delta", "uncached", "training (s)"), rows)

    def _print_errors(self, lines: Iterable[str]) -> None:
        for line in lines if self.list_errors else ():
            print(line, file=sys.stderr if self.as_json else sys.stdout)


def log_timings(result: ExperimentResult) -> None:
    """Print an experiment's training and inference times to standard error."""
    log_progress(_TIMINGS_TEMPLATE.format_map(_get_timings(result)))


def _get_timings(result: ExperimentResult) -> dict[str, float]:
    text_count = len(result.comparisons)
    return {
        "warm_us": round(_MICROSECONDS_PER_SECOND * result.warm_inference_seconds / text_count, 1),
        "cold_us": round(_MICROSECONDS_PER_SECOND * result.cold_inference_seconds / text_count, 1),
        "training_s": round(result.training_seconds, 2),
    }


def _round_metrics(score: PrfScore) -> dict[str, float]:
    return {metric: round(getattr(score, metric), 2) for metric in _METRICS}


def _print_json(value: object) -> None:
    print(orjson.dumps(value, option=orjson.OPT_INDENT_2).decode())


def _print_scores(title: str, scores: Mapping[str, PrfScore]) -> None:
    rows = (
        (name, *(f"{getattr(score, metric):.1f}" for metric in _METRICS), f"{score.gold_count:,}")
        for name, score in scores.items()
    )
    _print_table((title, "precision", "recall", "F1", "support"), rows)


def _print_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    columns = (rich.table.Column(header, justify="right") for header in headers[1:])
    table = rich.table.Table(headers[0], *columns, box=box.SIMPLE)
    for row in rows:
        table.add_row(*map(Text, row))  # Text prevents a type name from being parsed as markup.
    Console().print(table)


def _format_span_errors(comparisons: Sequence[SpanComparison]) -> Iterator[str]:
    """Yield one line per error. `repr` escapes the newlines and terminal control codes in a text."""
    for text_number, (text, gold, predicted) in enumerate(comparisons, 1):
        false_negatives, false_positives = sorted({*gold} - {*predicted}), sorted({*predicted} - {*gold})
        pairs = [
            (span, next(iter(false_positives[find_overlapping(span, false_positives)]), None))
            for span in false_negatives
        ]
        unpaired = [(None, span) for span in sorted({*false_positives} - {span for _, span in pairs if span})]
        for pair in (*pairs, *unpaired):
            expected, actual = (f"{text[span.start : span.end]!r} {span.label}" if span else "nothing" for span in pair)
            start = max(min(span.start for span in pair if span) - _CONTEXT_CHARACTERS, 0)
            context = text[start : start + 3 * _CONTEXT_CHARACTERS]
            yield f"text {text_number}: expected {expected}, predicted {actual}, in {context!r}"
