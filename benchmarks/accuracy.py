"""Scores the bundled English model from raw text: `python -m benchmarks.accuracy --data DIRECTORY`."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from threadpoolctl import threadpool_limits

from benchmarks.inputs import FIXTURE_DIRECTORY
from benchmarks.reporting import DataDirectory, Measurement, print_measurements
from mentionflow.pipeline import Pipeline
from mentionflow.settings import Settings
from mentionflow.training.corpus.document import Document
from mentionflow.training.corpus.readers import read_corpus
from mentionflow.training.evaluation.metrics import (
    SpanComparison,
    compare_pos_tags,
    compare_to_corpus,
    compute_calibration_curve,
    compute_tag_accuracy,
    score_exact_matches,
)

TRAINING_POST_DIRECTORY = Path(__file__).parent.parent / "worker" / "mentionflow" / "training" / "posts"
CORPORA = ("tweebank-v2", "tweebank-ner", "wnut-2016", "wnut-2017")
BRAND_TYPES = ("company", "product")
_TRANSFORMER_THRESHOLDS = (0.5, 0.8, 0.95)


def run_benchmark(data_directory: Path) -> list[Measurement]:
    """Score POS tags and entities, on splits that were used for neither training nor model selection."""
    pipeline = Pipeline(Settings())

    def compare_documents(documents: Sequence[Document]) -> list[SpanComparison]:
        return compare_to_corpus(pipeline, documents, {})

    tags = compare_pos_tags(pipeline, read_corpus(data_directory / "tweebank-v2/en-ud-tweet-dev.conllu", "pos"))
    wnut_2016, wnut_2017, tweebank = (
        compare_documents(read_corpus(data_directory / name))
        for name in ("wnut-2016/test", "wnut-2017/emerging.test.annotated", "tweebank-ner/dev.bio")
    )
    posts = read_corpus(FIXTURE_DIRECTORY / "brand-posts.txt", file_format="inline")
    brands = compare_documents(posts)
    lowercase, uppercase = (
        compare_documents([Document(convert_case(post.text), post.spans) for post in posts])
        for convert_case in (str.lower, str.upper)
    )
    return [
        Measurement("Tweebank dev, UPOS of words", compute_tag_accuracy(tags), "%", minimum=91),
        Measurement("WNUT-2016 test, mapped to the model's types", compute_f1(wnut_2016), "F1", minimum=55),
        Measurement("  untyped", compute_f1(wnut_2016, typed=False), "F1", minimum=66),
        Measurement("  precision at confidence 0.9", _compute_confident_precision(wnut_2016), "%"),
        Measurement("WNUT-2017 test, mapped to the model's types", compute_f1(wnut_2017), "F1"),
        Measurement("  untyped", compute_f1(wnut_2017, typed=False), "F1", minimum=60),
        Measurement("Tweebank-NER dev, untyped", compute_f1(tweebank, typed=False), "F1", minimum=70),
        Measurement("Brand posts, companies and products", score_exact_matches(brands, BRAND_TYPES).f1, "F1", 80),
        Measurement("  as one type", compute_brand_f1(brands), "F1", minimum=80),
        Measurement("  as one type, lower case", compute_brand_f1(lowercase), "F1"),
        Measurement("  as one type, upper case", compute_brand_f1(uppercase), "F1"),
        Measurement("  recall of brands that no written training post has", _compute_unseen_recall(brands), "%"),
        Measurement("Brand posts, job titles", score_exact_matches(brands, ["job_title"]).f1, "F1"),
        Measurement("Brand posts, precision at confidence 0.9", _compute_confident_precision(brands), "%"),
    ]


def measure_transformers(data_directory: Path, models: list[str]) -> list[Measurement]:
    """Score and time each `--accurate` model at several thresholds, on two dev splits and one core."""
    posts = [
        *read_corpus(data_directory / "wnut-2016/dev_2015"),
        *read_corpus(data_directory / "wnut-2017/emerging.dev.conll"),
    ]
    configurations = {"No transformer": Settings()} | {
        f"{model} below {threshold}": Settings(accurate=model, accurate_below=threshold)
        for model in models
        for threshold in _TRANSFORMER_THRESHOLDS
    }
    measurements = []
    for name, settings in configurations.items():
        pipeline = Pipeline(settings)
        with threadpool_limits(1):
            start_time = time.process_time()
            comparisons = compare_to_corpus(pipeline, posts, {})
            seconds = time.process_time() - start_time
        measurements += [
            Measurement(name, compute_f1(comparisons), "F1"),
            Measurement("  untyped", compute_f1(comparisons, typed=False), "F1"),
            Measurement("  throughput", len(posts) / seconds, "posts/s"),
        ]
    return measurements


def compute_f1(comparisons: Sequence[SpanComparison], typed: bool = True) -> float:
    """Return the exact-match F1 over all entity types."""
    return score_exact_matches(comparisons, typed=typed).f1


def compute_brand_f1(comparisons: Sequence[SpanComparison]) -> float:
    """Return the exact-match F1 of companies and products, merged into one type."""
    return score_exact_matches(comparisons, BRAND_TYPES, typed=False).f1


def _compute_unseen_recall(comparisons: Sequence[SpanComparison]) -> float:
    """Return the recall of the brands that occur in no model-written training post."""
    paths = TRAINING_POST_DIRECTORY.glob("en-*.txt")
    posts = (post for path in paths for post in read_corpus(path, file_format="inline"))
    seen_names = {post.text[start:end].lower().lstrip("#") for post in posts for start, end, _ in post.spans}
    hits = [
        any(span._replace(label=label) in comparison.predicted for label in BRAND_TYPES)
        for comparison in comparisons
        for span in comparison.gold
        if span.label in BRAND_TYPES and comparison.text[span.start : span.end].lower() not in seen_names
    ]
    return 100 * sum(hits) / len(hits)


def _compute_confident_precision(comparisons: Sequence[SpanComparison]) -> float:
    curve = compute_calibration_curve(comparisons)
    return next(100 * precision for confidence, _, precision in curve if confidence == 0.9)


def main(
    data_directory: DataDirectory,
    accurate: Annotated[
        list[str] | None, typer.Option(help="Measure this transformer model instead. Repeatable. Requires torch.")
    ] = None,
) -> None:
    """Score the English model."""
    print_measurements(measure_transformers(data_directory, accurate) if accurate else run_benchmark(data_directory))


if __name__ == "__main__":
    typer.run(main)
