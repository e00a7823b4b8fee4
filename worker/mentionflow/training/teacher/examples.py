"""The teacher's unit of text, its training examples, and the job files that hold them."""

import json
import lzma
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import regex

SENTIMENT_LABELS = ("negative", "neutral", "positive")
NO_ENTITY = "O"

type AmbiguousSpan = tuple[int, int, list[str]]
"""A start, an end, and every label that the span may have."""

# Part of the label format: stored parts of speech have one tag for each match.
_WORD_PATTERN = regex.compile(r"https?://\S+|(?:(?<!\w)[@#$])?\w+|\X(?<!\s)")


def split_words(text: str) -> list[tuple[int, int]]:
    """Return the character spans of the links, handles, hashtags, runs of letters and other graphemes in `text`.

    These units are finer than any language's tokens, so the labels do not depend on a model's tokenizer.
    """
    return [match.span() for match in _WORD_PATTERN.finditer(text)]


@dataclass(slots=True)
class TeacherExample:
    """A text with the labels that its corpus has. A task whose field is `None` or empty adds no loss.

    Attributes:
        text: The text.
        entities: Entity spans.
        unmarked_types: Entity types that the corpus does not annotate, so that they may occur outside `entities`.
        pos: Tokens with their parts of speech.
        sentiment: The text's index in `SENTIMENT_LABELS`.
        targets: The start, the end and the index in `SENTIMENT_LABELS` of each span that has a sentiment.
    """

    text: str
    entities: list[AmbiguousSpan] | None = None
    unmarked_types: list[str] = field(default_factory=list)
    pos: list[AmbiguousSpan] | None = None
    sentiment: int | None = None
    targets: list[tuple[int, int, int]] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class JobSettings:
    """The label sets and hyperparameters of a job.

    Attributes:
        entity_types: The entity types, in the order of the head's outputs.
        pos_tags: The parts of speech, likewise.
        passes: How often training sees each example of a dataset. A fraction draws a sample.
        batch_size: Examples in a training step.
        learning_rate: The encoder's peak learning rate.
        lowercase_rate: The fraction of examples that training sees in lower case.
        seed: The seed of the example order and the heads' initial weights.
    """

    entity_types: list[str]
    pos_tags: list[str]
    passes: dict[str, float]
    batch_size: int
    learning_rate: float
    lowercase_rate: float
    seed: int


def write_job_file(path: Path, value: object) -> None:
    """Write `value` as xz-compressed JSON."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(lzma.compress(json.dumps(value, ensure_ascii=False).encode(), preset=2))


def read_job_file(path: Path) -> Any:
    """Read what `write_job_file` wrote."""
    return json.loads(lzma.decompress(path.read_bytes()))


def read_example_files(paths: Iterable[Path]) -> dict[str, list[TeacherExample]]:
    """Return the examples of each job file, by dataset name."""
    return {path.stem: [TeacherExample(**fields) for fields in read_job_file(path)] for path in sorted(paths)}
