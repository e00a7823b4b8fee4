"""Scores the teacher's predictions on a dataset's labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import f1_score, recall_score

from mentionflow.training.teacher.examples import NO_ENTITY, JobSettings, TeacherExample, split_words
from mentionflow.training.teacher.labels import PredictionColumns


def compute_scores(
    examples: Sequence[TeacherExample], columns: PredictionColumns, settings: JobSettings
) -> dict[str, float]:
    """Return the percentages for each task that `examples` have labels for."""
    scores: dict[str, float] = {}
    if examples[0].sentiment is not None:
        scores |= _score_classes("sentiment", [example.sentiment for example in examples], columns["sentiments"])
    if target_labels := [label for example in examples for *_, label in example.targets]:
        scores |= _score_classes("target", target_labels, columns["target_sentiments"])
    if examples[0].entities is not None:
        scores |= _score_entities(examples, columns, settings.entity_types)
    if examples[0].pos is not None:
        scores["pos_accuracy"] = _score_pos(examples, columns, settings.pos_tags)
    return {name: round(100 * float(score), 1) for name, score in scores.items()}


def _score_classes(task: str, expected: Sequence[int | None], probabilities: NDArray[Any]) -> dict[str, float]:
    options = {"labels": np.unique(np.array(expected)), "average": "macro", "zero_division": 0}
    return {
        f"{task}_macro_f1": f1_score(expected, probabilities.argmax(1), **options),
        f"{task}_macro_recall": recall_score(expected, probabilities.argmax(1), **options),
    }


def _score_entities(
    examples: Sequence[TeacherExample], columns: PredictionColumns, types: Sequence[str]
) -> dict[str, float]:
    """Compare character spans, without handles, a leading # or $, and job titles.

    A missed span that may be no entity, and a predicted one of a type that the corpus does not mark, are no errors.
    """
    boundaries = columns["entity_counts"].cumsum()[:-1]
    offsets, probabilities = (np.split(columns[name], boundaries) for name in ("entity_offsets", "entity_types"))
    typed_count = untyped_count = error_count = 0
    for example, text_offsets, text_probabilities in zip(examples, offsets, probabilities, strict=True):
        spans = zip(text_offsets.tolist(), text_probabilities, strict=True)
        predicted = _index_spans(example.text, [(*span, [types[p.argmax()]]) for span, p in spans if p.sum() >= 0.5])
        expected = _index_spans(example.text, example.entities or [])
        matches = predicted.keys() & expected.keys()
        untyped_count += len(matches)
        typed_count += sum(predicted[span][0] in expected[span] for span in matches)
        error_count += sum(predicted[span][0] not in example.unmarked_types for span in predicted.keys() - matches)
        error_count += sum(NO_ENTITY not in expected[span] for span in expected.keys() - matches)
    total = max(2 * untyped_count + error_count, 1)
    return {"entity_typed_f1": 2 * typed_count / total, "entity_untyped_f1": 2 * untyped_count / total}


def _index_spans(text: str, spans: Sequence[Any]) -> dict[tuple[int, int], list[str]]:
    return {
        (start + (text[start] in "#$"), end): types
        for start, end, types in spans
        if "@" not in text[max(start - 1, 0) : start + 1] and types != ["job_title"]
    }


def _score_pos(examples: Sequence[TeacherExample], columns: PredictionColumns, tags: Sequence[str]) -> float:
    """A corpus token takes the tag of the last word that starts in it. Handles, hashtags, links and RT are left out."""
    correct = []
    for example, predicted in zip(
        examples, np.split(columns["pos_tags"], columns["word_counts"].cumsum()[:-1]), strict=True
    ):
        word_starts = np.array([start for start, _ in split_words(example.text)])
        for start, end, allowed in example.pos or []:
            token = example.text[start:end]
            if token != "RT" and not token.startswith(("@", "#", "http")):
                correct.append(tags[predicted[word_starts.searchsorted(end) - 1]] in allowed)
    return float(np.mean(correct))
