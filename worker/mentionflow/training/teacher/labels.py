"""The teacher's stand-off labels: one file for each dataset, without any of its text."""

import hashlib
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mentionflow.errors import InputFileError
from mentionflow.training.teacher.examples import JobSettings, split_words

type PredictionColumns = Mapping[str, NDArray[Any]]

# Probabilities are stored as multiples of the inverse.
_SENTIMENT_STEPS, _ENTITY_STEPS = 32, 16


class LabelledSpan(NamedTuple):
    """A span that is or may be an entity.

    Attributes:
        start: Its first code point, which is the sign of a handle, hashtag or cashtag.
        end: One past its last code point.
        types: The probability of each type. They sum to the probability that the span is an entity.
        sentiment: The probabilities of a negative, neutral and positive attitude toward it.
    """

    start: int
    end: int
    types: dict[str, float]
    sentiment: tuple[float, float, float]


class LabelledText(NamedTuple):
    """The teacher's labels for one text.

    Attributes:
        text: The text.
        sentiment: The probabilities of negative, neutral and positive.
        spans: The entities and candidate spans, in order.
        pos: The start, end and tag of each unit of `split_words`. Empty past the recipe's `pos_count`.
    """

    text: str
    sentiment: tuple[float, float, float]
    spans: list[LabelledSpan]
    pos: list[tuple[int, int, str]]


def write_labels(
    path: Path,
    texts: Sequence[str],
    indices: Sequence[int],
    columns: PredictionColumns,
    pos_count: int,
    settings: JobSettings,
) -> None:
    """Write the network's predictions as an LZMA-compressed `.npz` file.

    Args:
        path: The file, which is replaced only when complete.
        texts: The labelled texts.
        indices: The ascending index of each text in its dataset.
        columns: What `TeacherNetwork.predict` returns, for all of `texts`.
        pos_count: How many of the first texts keep their parts of speech, which are the largest column.
        settings: The job's label sets.
    """
    starts, ends = columns["entity_offsets"].T
    arrays = {
        "checksum": np.array(_compute_checksum(texts)),
        "type_names": np.array(settings.entity_types),
        "pos_names": np.array(settings.pos_tags),
        "index_deltas": _narrow(np.diff(indices, prepend=0)),
        "sentiments": _narrow(columns["sentiments"][:, ::2] * _SENTIMENT_STEPS),
        "entity_counts": _narrow(columns["entity_counts"]),
        "entity_starts": _narrow(starts),
        "entity_lengths": _narrow(ends - starts),
        "entity_types": _narrow(columns["entity_types"] * _ENTITY_STEPS),
        "entity_sentiments": _narrow(columns["entity_sentiments"][:, ::2] * _ENTITY_STEPS),
        "word_counts": _narrow(columns["word_counts"][:pos_count]),
        "pos_tags": _narrow(columns["pos_tags"][: columns["word_counts"][:pos_count].sum()]),
    }
    partial_path = path.with_suffix(".partial")
    with zipfile.ZipFile(partial_path, "w", zipfile.ZIP_LZMA) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w") as file:
                np.save(file, array)
    partial_path.replace(path)


def read_labels(path: Path, dataset_texts: Sequence[str]) -> Iterator[LabelledText]:
    """Yield the labels in `path`, joined with their texts.

    Args:
        path: A file that `write_labels` wrote.
        dataset_texts: Every text of the dataset in order, the held-out ones included.

    Raises:
        InputFileError: The texts are not those that were labelled.
    """
    with np.load(path) as archive:
        arrays = {name: array.tolist() for name, array in archive.items()}
    texts = [dataset_texts[index] for index in np.cumsum(arrays["index_deltas"]) if index < len(dataset_texts)]
    if _compute_checksum(texts) != arrays["checksum"]:
        raise InputFileError(f"{path} labels other texts than its dataset has: the checksums differ")
    span_columns = (arrays[f"entity_{name}"] for name in ("starts", "lengths", "types", "sentiments"))
    spans = (
        LabelledSpan(
            start,
            start + length,
            {name: steps / _ENTITY_STEPS for name, steps in zip(arrays["type_names"], types, strict=True) if steps},
            _expand_sentiment(sentiment, _ENTITY_STEPS),
        )
        for start, length, types, sentiment in zip(*span_columns, strict=True)
    )
    tags = (arrays["pos_names"][tag] for tag in arrays["pos_tags"])
    for index, text in enumerate(texts):
        words = split_words(text) if index < len(arrays["word_counts"]) else []
        if words and len(words) != arrays["word_counts"][index]:
            raise InputFileError(f"{path} has {arrays['word_counts'][index]} tags for {len(words)} words: {text!r}")
        yield LabelledText(
            text,
            _expand_sentiment(arrays["sentiments"][index], _SENTIMENT_STEPS),
            [next(spans) for _ in range(arrays["entity_counts"][index])],
            [(start, end, next(tags)) for start, end in words],
        )


def _compute_checksum(texts: Sequence[str]) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()


def _narrow(values: NDArray[Any]) -> NDArray[Any]:
    """Round to the smallest unsigned integer type that holds the values."""
    rounded = np.rint(values)
    narrowed: NDArray[Any] = rounded.astype(np.min_scalar_type(int(rounded.max(initial=0))))
    return narrowed


def _expand_sentiment(polar_steps: Sequence[int], step_count: int) -> tuple[float, float, float]:
    negative, positive = polar_steps
    total = max(step_count, negative + positive)
    return negative / total, (total - negative - positive) / total, positive / total
