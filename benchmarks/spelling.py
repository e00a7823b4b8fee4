"""Scores the normalizer and its effect on the taggers: `python -m benchmarks.spelling --data DIRECTORY`."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from statistics import fmean
from typing import Annotated

import typer

from benchmarks.accuracy import TRAINING_POST_DIRECTORY, compute_f1
from benchmarks.inputs import FIXTURE_DIRECTORY, RECIPE_DIRECTORY
from benchmarks.languages import build_monolingual_pipeline
from benchmarks.reporting import DataDirectory, Measurement, print_measurements
from mentionflow.errors import require_torch
from mentionflow.ml.model import Model
from mentionflow.pipeline import Pipeline
from mentionflow.settings import Settings
from mentionflow.spelling.corrector import SpellingCorrector, normalize_tokens
from mentionflow.text.vocabulary import Vocabulary
from mentionflow.training.corpus.document import Document, Span
from mentionflow.training.corpus.lexical import read_spelling_corpus
from mentionflow.training.corpus.readers import read_corpus
from mentionflow.training.corpus.text_files import read_text
from mentionflow.training.datasets import DatasetLoader
from mentionflow.training.evaluation.metrics import (
    SpanComparison,
    compare_pos_tags,
    compare_to_corpus,
    compute_tag_accuracy,
)
from mentionflow.training.evaluation.spelling import (
    WordComparison,
    compare_spelling,
    extract_replacements,
    lowercase_comparisons,
    score_spelling,
)
from mentionflow.training.recipe import read_recipe
from mentionflow.training.trainers.spelling.statistics import collect_spelling_statistics

DUTCH_TAGS_PATH = FIXTURE_DIRECTORY / "nl-posts-pos.txt"
_FOLD_COUNT = 5
_UNPROTECTED_LABEL = "  without entity protection"
_ERROR_ANNOTATION_PATTERN = re.compile(r"Typo=Yes|Abbr=Yes|Style=|Correct(?:Form|SpaceAfter)")

Split = tuple[Sequence[Document], Sequence[Document]]


def run_benchmark(data_directory: Path, models: Path | None = None) -> list[Measurement]:
    """Score the bundled normalizers, or those in `models`. LexNorm2015 and Spanish train their own, with torch."""
    english, dutch, spanish = (
        Pipeline(Settings(languages=(code,), model=models / code if models else None)) for code in ("en", "nl", "es")
    )
    # Tweebank has placeholders for its links, which only the default format replaces.
    tweebank = read_corpus(data_directory / "tweebank-v2/en-ud-tweet-dev.conllu", "pos")
    alpino = read_corpus(data_directory / "ud-dutch-alpino/nl_alpino-ud-test.conllu", "pos", "conllu-surface")
    gsd = read_corpus(data_directory / "ud-spanish-gsd/es_gsd-ud-test.conllu", "pos", "conllu-surface")
    return [
        *_score_english(english, data_directory),
        *_score_lexnorm(english, data_directory),
        *_score_dutch(dutch, data_directory),
        *_score_spanish(spanish, data_directory),
        *_score_taggers(english, "English", tweebank, data_directory / "tweebank-ner/dev.bio"),
        *_score_noisy_dutch_pos(dutch, data_directory),
        *_score_taggers(dutch, "Dutch", alpino, TRAINING_POST_DIRECTORY / "nl-dev.txt"),
        *_score_taggers(spanish, "Spanish", gsd, TRAINING_POST_DIRECTORY / "es-dev.txt"),
    ]


def _score_english(pipeline: Pipeline, data_directory: Path) -> Iterator[Measurement]:
    posts = read_spelling_corpus(data_directory / "multilexnorm/en/test.norm")
    model = pipeline.model_registry.default_model
    comparisons = compare_spelling(pipeline, posts, model.spelling_corrector)
    yield _measure_error_reduction("MultiLexNorm English test", comparisons, minimum=74.5)
    blocked_words = model.load_weights("spelling").header["never"]
    yield _measure_error_reduction(
        "  excluding blocked normal forms", [word for word in comparisons if word.expected not in blocked_words]
    )
    yield _measure_error_reduction("  replacement table only", compare_spelling(pipeline, posts, None))
    yield _measure_error_reduction(
        _UNPROTECTED_LABEL, compare_spelling(pipeline, posts, model.spelling_corrector, protect_entities=False)
    )
    yield Measurement("  precision", score_spelling(comparisons).corrections.precision, "%")
    yield Measurement("  detection", score_spelling(comparisons).detection.f1, "F1")
    yield from _count_changed_words(pipeline, data_directory / "ud-english-ewt/en_ewt-ud-dev.conllu")


def _count_changed_words(pipeline: Pipeline, treebank: Path) -> Iterator[Measurement]:
    """Count the changed words in EWT, which is web text with annotated typos and abbreviations."""
    sentences = [
        Document(gold.text, [Span(start, end, gold.text[start:end].lower()) for start, end, _ in gold.spans])
        for gold in read_corpus(treebank, "pos", "conllu-surface")
    ]
    blocks = read_text(treebank).strip().split("\n\n")
    clean_sentences = [
        sentence
        for sentence, block in zip(sentences, blocks, strict=True)
        if not _ERROR_ANNOTATION_PATTERN.search(block)
    ]
    for name, documents, maximum in (
        ("EWT dev, changed words", sentences, 3),
        ("  in sentences without an annotated error", clean_sentences, None),
    ):
        comparisons = compare_spelling(pipeline, documents, pipeline.model_registry.default_model.spelling_corrector)
        is_changed = [predicted != raw for raw, _, predicted in comparisons if any(map(str.isalnum, raw))]
        yield Measurement(name, 1000 * fmean(is_changed), "per 1,000", maximum=maximum)


def _score_lexnorm(pipeline: Pipeline, data_directory: Path) -> Iterator[Measurement]:
    train, test = (
        read_spelling_corpus(data_directory / f"lexnorm2015/{name}.json") for name in ("train_data", "test_truth")
    )
    test_keys = {post.compute_dedup_key() for post in test}
    split = [post for post in train if post.compute_dedup_key() not in test_keys], test
    scores = score_spelling(_train_and_compare(pipeline, data_directory, [split]))
    yield Measurement("LexNorm2015 test, trained on its training split", scores.corrections.f1, "F1", minimum=85)
    yield Measurement("  detection", scores.detection.f1, "F1", minimum=91.5)


def _score_dutch(pipeline: Pipeline, data_directory: Path) -> Iterator[Measurement]:
    posts = read_spelling_corpus(data_directory / "multilexnorm/nl/dev.norm")
    comparisons = compare_spelling(pipeline, posts, pipeline.model_registry.default_model.spelling_corrector)
    yield _measure_error_reduction("MultiLexNorm Dutch dev", comparisons, minimum=50)
    yield _measure_error_reduction(
        _UNPROTECTED_LABEL,
        compare_spelling(
            pipeline, posts, pipeline.model_registry.default_model.spelling_corrector, protect_entities=False
        ),
    )
    yield _measure_error_reduction("  case-insensitive", lowercase_comparisons(comparisons))
    yield _measure_error_reduction("  replacement table only", compare_spelling(pipeline, posts, None))


def _score_spanish(pipeline: Pipeline, data_directory: Path) -> Iterator[Measurement]:
    posts = read_spelling_corpus(data_directory / "multilexnorm/es/train.norm")
    splits = [
        ([post for index, post in enumerate(posts) if index % _FOLD_COUNT != fold], posts[fold::_FOLD_COUNT])
        for fold in range(_FOLD_COUNT)
    ]
    yield _measure_error_reduction(
        "MultiLexNorm Spanish, five folds", _train_and_compare(pipeline, data_directory, splits), minimum=45
    )


def _measure_error_reduction(
    name: str, comparisons: Sequence[WordComparison], minimum: float | None = None
) -> Measurement:
    return Measurement(name, score_spelling(comparisons).error_reduction, "ERR", minimum)


def _train_and_compare(pipeline: Pipeline, data_directory: Path, splits: Sequence[Split]) -> list[WordComparison]:
    """Train a corrector on each split and compare its test set, without the recipe's `caution` and `never`."""
    with require_torch("This benchmark"):
        from mentionflow.training.trainers.spelling.corrector import train_spelling_corrector
    recipe = read_recipe(RECIPE_DIRECTORY / f"{pipeline.model_registry.default_model.manifest.language}-spelling.toml")
    recipe.base = pipeline.model_registry.default_model.directory.resolve()
    assert recipe.spelling
    section = recipe.spelling.model_copy(update={"never": [], "caution": 0})
    statistics = collect_spelling_statistics(section, DatasetLoader(recipe, data_directory))
    comparisons = []
    for train, test in splits:
        words = {token.clean_text.lower() for post in test for token in statistics.tokenizer.tokenize(post.text)}
        comparisons += compare_spelling(
            pipeline, test, SpellingCorrector(train_spelling_corrector(section, statistics, train, recipe.seed, words))
        )
    return comparisons


def _score_taggers(
    pipeline: Pipeline, language: str, tagged: Sequence[Document], entities: Path
) -> Iterator[Measurement]:
    """Score the taggers on the raw text and on the normalized text."""
    for name, normalized in ((f"{language} UPOS, raw", False), ("  normalized", True)):
        yield Measurement(name, compute_tag_accuracy(_compare_tags(pipeline, tagged, normalized)), "%")
    entity_documents = read_corpus(entities)
    for name, documents in (
        (f"{language} entities, untyped, raw", entity_documents),
        ("  normalized", _normalize_documents(pipeline, entity_documents)),
    ):
        yield Measurement(name, compute_f1(compare_to_corpus(pipeline, documents, {}), typed=False), "F1")


def _score_noisy_dutch_pos(pipeline: Pipeline, data_directory: Path) -> Iterator[Measurement]:
    """Repeat Schuur's comparison of POS accuracy on raw, normalized and gold-normalized posts."""
    posts = read_spelling_corpus(data_directory / "multilexnorm/nl/dev.norm")
    raw, gold = [], []
    for index, *tags in (line.split() for line in read_text(DUTCH_TAGS_PATH).splitlines() if not line.startswith("#")):
        post = posts[int(index)]
        words = [span._replace(label=tag) for span, tag in zip(post.spans, tags, strict=True) if tag != "_"]
        raw.append(Document(post.text, words))
        gold.append(_apply_changes(raw[-1], [span for span in post.spans if span.label]))
    yield Measurement(
        "Dutch UPOS on 100 model-labelled posts, raw", _compute_first_tag_accuracy(_compare_tags(pipeline, raw)), "%"
    )
    yield Measurement("  normalized", _compute_first_tag_accuracy(_compare_tags(pipeline, raw, normalized=True)), "%")
    yield Measurement("  gold normalization", _compute_first_tag_accuracy(_compare_tags(pipeline, gold)), "%")


def _compare_tags(pipeline: Pipeline, documents: Sequence[Document], normalized: bool = False) -> list[SpanComparison]:
    """Tag the raw or the normalized tokens, overriding the model's manifest."""
    model = Model(pipeline.model_registry.default_model.directory)
    model.get_component("pos").normalized = normalized
    return compare_pos_tags(build_monolingual_pipeline(model.manifest.language, model), documents)


def _compute_first_tag_accuracy(comparisons: Sequence[SpanComparison]) -> float:
    """Score each word by the tag of its first token, so that a word that is split can be correct."""
    hits = []
    for _, gold, predicted in comparisons:
        tags = {start: tag for start, _, tag in predicted}
        hits += [tags.get(start) == tag for start, _, tag in gold]
    return 100 * fmean(hits)


def _normalize_documents(pipeline: Pipeline, documents: Sequence[Document]) -> list[Document]:
    """Normalize without entity protection, like a normalizer that runs before the taggers."""
    model = pipeline.model_registry.default_model
    tokens = Vocabulary(tokenizer=model.tokenizer).tokenize([document.text for document in documents])
    normalized_tokens = normalize_tokens(tokens, [], model.spelling_corrector)
    return [
        _apply_changes(document, extract_replacements(normalized_tokens, index))
        for index, document in enumerate(documents)
    ]


def _apply_changes(document: Document, changes: Sequence[Span]) -> Document:
    """Replace the text of each change with its label, and shift the document's spans accordingly."""
    text, ends = document.text, [change.end for change in changes]
    shifts = [0, *accumulate(len(new) - (end - start) for start, end, new in changes)]
    for start, end, new in reversed(changes):
        text = text[:start] + new + text[end:]
    spans = [
        Span(*(offset + shifts[bisect_right(ends, offset)] for offset in span[:2]), span.label)
        for span in document.spans
    ]
    return Document(text, spans)


def main(
    data_directory: DataDirectory,
    models: Annotated[Path | None, typer.Option(help="A directory of models named en, nl and es.")] = None,
) -> None:
    """Score the normalizer."""
    print_measurements(run_benchmark(data_directory, models))


if __name__ == "__main__":
    typer.run(main)
