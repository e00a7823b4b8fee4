"""Word-level scoring of lexical normalization, as in the LexNorm and MultiLexNorm shared tasks."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import batched
from typing import NamedTuple

from mentionflow.batch import Batch, LanguageBatch, LanguagePrediction
from mentionflow.mention import create_mention
from mentionflow.pipeline import Pipeline
from mentionflow.pipeline.normalization import NormalizationStage, normalize_language_batch
from mentionflow.pipeline.stage import BuiltinStage
from mentionflow.spelling.corrector import NormalizedTokenBatch, SpellingCorrector
from mentionflow.text.cleaning import clean_text
from mentionflow.training.corpus.document import Document, Span
from mentionflow.training.evaluation.metrics import BATCH_SIZE, PrfScore


class WordComparison(NamedTuple):
    """A word's raw text, gold normal form and predicted normal form."""

    raw_text: str
    expected: str
    predicted: str


class SpellingScores(NamedTuple):
    """Normalization scores.

    Attributes:
        corrections: A changed word is a true positive if its normal form is correct.
        detection: A changed word is a true positive if it needed any correction.
        word_count: The number of words scored.
    """

    corrections: PrfScore
    detection: PrfScore
    word_count: int

    @property
    def error_reduction(self) -> float:
        """The error reduction rate (ERR) in percent: correct minus unnecessary changes, over the required changes."""
        unnecessary_count = self.detection.predicted_count - self.detection.true_positives
        return 100 * (self.corrections.true_positives - unnecessary_count) / max(self.corrections.gold_count, 1)


def compare_spelling(
    pipeline: Pipeline,
    documents: Sequence[Document],
    corrector: SpellingCorrector | None,
    protect_entities: bool = True,
) -> list[WordComparison]:
    """Normalize `documents` with the default model, and compare each word. Case counts only if the gold forms keep it.

    Args:
        pipeline: Supplies the tokens and entities. Language identification is skipped.
        documents: Documents whose span labels are normal forms.
        corrector: The spelling corrector to score, or None for the replacement dictionary alone.
        protect_entities: Whether predicted entities are protected from correction, as they are in serving.
    """
    comparisons: list[WordComparison] = []
    is_cased = _has_cased_norms(documents)
    for subset in batched(documents, BATCH_SIZE, strict=False):
        language_batch = _run_until_normalization(pipeline, subset)
        if not protect_entities:
            language_batch.entities = []
        tokens = normalize_language_batch(language_batch, corrector)
        for document in subset:
            text = document.text
            replacements = extract_replacements(tokens, language_batch.text_indices[text])
            if not is_cased:
                replacements = [
                    span for span in replacements if span.label.lower() != text[span.start : span.end].lower()
                ]
            comparisons += _compare_words(document, replacements)
    return comparisons if is_cased else lowercase_comparisons(comparisons)


def extract_replacements(tokens: NormalizedTokenBatch, text_index: int) -> list[Span]:
    """Return one text's replacements as character spans, except for hashtags, which the corpora do not segment."""
    token_range = tokens.offsets[text_index : text_index + 2].tolist()
    start, end = (bisect_left(tokens.replacements, (token_index,)) for token_index in token_range)
    return [
        Span(tokens.starts.item(start_token), tokens.ends.item(end_token - 1), norm)
        for start_token, end_token, norm in tokens.replacements[start:end]
        if tokens.tokens[start_token][3] != "hashtag"
    ]


def lowercase_comparisons(comparisons: Sequence[WordComparison]) -> list[WordComparison]:
    """Return `comparisons` with all fields lowercased, for case-insensitive scores."""
    return [WordComparison(*map(str.lower, comparison)) for comparison in comparisons]


def score_spelling(comparisons: Sequence[WordComparison]) -> SpellingScores:
    """Compute the correction and detection scores."""
    gold_count = sum(expected != raw_text for raw_text, expected, _ in comparisons)
    changed = [comparison for comparison in comparisons if comparison.predicted != comparison.raw_text]
    correct_count = sum(predicted == expected for _, expected, predicted in changed)
    detected_count = sum(raw_text != expected for raw_text, expected, _ in changed)
    return SpellingScores(
        corrections=PrfScore(correct_count, len(changed), gold_count),
        detection=PrfScore(detected_count, len(changed), gold_count),
        word_count=len(comparisons),
    )


def _run_until_normalization(pipeline: Pipeline, documents: Sequence[Document]) -> LanguageBatch:
    batch = Batch([create_mention({"id": "0", "content": document.text}) for document in documents])
    batch.languages = [LanguagePrediction(pipeline.model_registry.default_model.manifest.language, 1, True)] * len(
        documents
    )
    for stage in pipeline.stages:
        if isinstance(stage, BuiltinStage) and stage.name not in ("language", NormalizationStage.name):
            stage.process_batch(batch)
    (language_batch,) = batch.language_batches
    return language_batch


def _has_cased_norms(documents: Sequence[Document]) -> bool:
    """Check title-case words only, because a lowercased corpus may keep the case of URLs and handles."""
    pairs = [(document.text[start:end], norm) for document in documents for start, end, norm in document.spans]
    is_cased = [norm != norm.lower() for word, norm in pairs if word.istitle() and word.isalpha()]
    return sum(is_cased) > len(is_cased) / 2


def _compare_words(document: Document, replacements: Sequence[Span]) -> Iterator[WordComparison]:
    text, offset = document.text, 0
    for start, end, expected in document.spans:
        predicted, offset = "", max(offset, start)
        for replacement in replacements[bisect_left(replacements, (start,)) : bisect_left(replacements, (end,))]:
            predicted, offset = predicted + text[offset : replacement.start] + replacement.label, replacement.end
        predicted += text[offset:end]
        yield WordComparison(*map(clean_text, (text[start:end], expected, predicted)))
