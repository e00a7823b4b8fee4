"""The teacher's recipe and datasets, and their conversion to a self-contained job directory."""

import logging
import tomllib
from collections.abc import Iterator
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt

from mentionflow.errors import SettingsError
from mentionflow.ml.labels import UNIVERSAL_POS
from mentionflow.training.corpus.document import CorpusTask, Document, map_label
from mentionflow.training.corpus.readers import CorpusFormat
from mentionflow.training.corpus.text_files import read_text
from mentionflow.training.datasets import DatasetLoader
from mentionflow.training.recipe import DatasetConfig, Recipe, merge_datasets, read_recipe, translate_recipe_errors
from mentionflow.training.teacher.corpora import READERS, CorpusItem, TeacherFormat, read_csv_items, read_parallel_items
from mentionflow.training.teacher.examples import (
    NO_ENTITY,
    SENTIMENT_LABELS,
    AmbiguousSpan,
    JobSettings,
    TeacherExample,
    read_job_file,
    write_job_file,
)

type TeacherTask = Literal["entities", "pos", "sentiment"]

# Retweets and exports cut texts off, so two texts that start alike count as copies.
_DUPLICATE_KEY_LENGTH = 50
_READER_TASKS: dict[TeacherTask, CorpusTask] = {"entities": "ner", "pos": "pos", "sentiment": "text"}


class TeacherDatasetConfig(DatasetConfig):
    """A dataset of a model's recipe, with further formats and keys.

    Attributes:
        label_files: Files with the sentiment of each line of `files`.
        sentiment_labels: The sentiment that each of the corpus's labels stands for. Texts with another are left out.
        encoding: The encoding of a CSV file.
        slice: The start and end of the part to use, as fractions of each file, for a corpus without splits.
    """

    format: CorpusFormat | TeacherFormat | Literal["norm"] | None = None  # type: ignore[assignment]
    label_files: list[str] = Field(default_factory=list)
    sentiment_labels: dict[str, str] = Field(default_factory=lambda: {label: label for label in SENTIMENT_LABELS})
    encoding: str = "utf-8"
    slice: tuple[float, float] = (0, 1)


class TeacherRecipe(BaseModel):
    """What the teacher learns from, is scored on, and labels. docs/teacher.md describes the keys."""

    model_config = ConfigDict(extra="forbid")

    encoder: str
    types: list[str]
    fold: dict[str, str | list[str]] = {}
    batch_size: PositiveInt = 128
    learning_rate: PositiveFloat = 2.5e-5
    lowercase_rate: float = Field(default=0.08, ge=0, le=1)
    seed: NonNegativeInt = 1
    datasets: dict[str, TeacherDatasetConfig]
    hold_out: list[str] = []
    train: dict[TeacherTask, dict[str, PositiveFloat]]
    score: dict[TeacherTask, list[str]] = {}
    label: dict[str, NonNegativeInt] = {}


def read_teacher_recipe(path: Path) -> TeacherRecipe:
    """Read a recipe, with the datasets and the held-out splits of the files in its `include` list."""
    with translate_recipe_errors(path):
        table = tomllib.loads(read_text(path))
        included_datasets: dict[str, DatasetConfig] = {}
        for included in (read_recipe(path.parent / name) for name in table.pop("include", [])):
            included_datasets |= included.datasets
            table["hold_out"] = [*table.get("hold_out", []), *included.hold_out]
        datasets = merge_datasets(path, table.get("datasets", {}), included_datasets)
        return TeacherRecipe.model_validate(table | {"datasets": datasets}, context=path.parent.resolve())


def compute_duplicate_key(text: str) -> str:
    """Return what copies of a post share, whatever their handles, links, case, punctuation and truncation."""
    return Document(text).compute_dedup_key()[:_DUPLICATE_KEY_LENGTH]


class TeacherDatasetLoader:
    """Reads a teacher recipe's datasets from a data directory."""

    def __init__(self, recipe: TeacherRecipe, data_directory: Path) -> None:
        self._recipe = recipe
        self._data_directory = data_directory
        self._loader = DatasetLoader(Recipe.model_construct(datasets=dict(recipe.datasets)), data_directory)

    @cached_property
    def held_out_keys(self) -> set[str]:
        """The duplicate keys of every scored or held-out text."""
        names = {*self._recipe.hold_out, *(name for names in self._recipe.score.values() for name in names)}
        return {compute_duplicate_key(text) for name in names for text in self.read_texts(name)} - {""}

    def read_texts(self, name: str) -> list[str]:
        """Return every text of a dataset in order. Label files refer to the indices of this list."""
        return [item.document.text for item in self._read_items(name, "text")]

    def read_examples(self, name: str, task: TeacherTask) -> Iterator[TeacherExample]:
        """Yield a dataset's texts with their labels for `task`, and with any sentiment labels."""
        items = self._read_items(name, _READER_TASKS[task])
        dataset = self._recipe.datasets[name]
        sentiments = {raw: SENTIMENT_LABELS.index(label) for raw, label in dataset.sentiment_labels.items()}
        for document, sentiment, targets in items:
            example = TeacherExample(document.text, sentiment=sentiments.get(sentiment or ""))
            example.targets = [(start, end, sentiments[label]) for start, end, label in targets if label in sentiments]
            if task == "entities":
                example.entities = [self._map_entity(name, *span) for span in document.spans]
                example.unmarked_types = [new for old in dataset.unmarked for new in map_label(old, self._recipe.fold)]
            elif task == "pos":
                example.pos = [(start, end, map_label(tag, dataset.labels)) for start, end, tag in document.spans]
            if task != "sentiment" or example.sentiment is not None or example.targets:
                yield example

    def _map_entity(self, name: str, start: int, end: int, label: str) -> AmbiguousSpan:
        types = map_label(label, self._recipe.datasets[name].labels, self._recipe.fold)
        if unknown := set(types) - {NO_ENTITY, *self._recipe.types}:
            raise SettingsError(f"dataset {name} has the type {min(unknown)!r}: add it to types, fold or its labels")
        return start, end, types

    def _read_items(self, name: str, task: CorpusTask) -> list[CorpusItem]:
        paths = self._loader.find_files(name)
        dataset = self._recipe.datasets[name]
        if dataset.format == "csv":
            files = [list(read_csv_items(path, dataset.columns, dataset.encoding)) for path in paths]
        elif dataset.format in READERS:
            files = [list(READERS[dataset.format](path)) for path in paths]
        elif dataset.label_files:
            label_paths = (self._data_directory / file_name for file_name in dataset.label_files)
            files = [list(read_parallel_items(*pair)) for pair in zip(paths, label_paths, strict=True)]
        else:
            files = [list(map(CorpusItem, self._loader.load_documents(name, task)))]
        start, end = dataset.slice
        return [item for items in files for item in items[round(start * len(items)) : round(end * len(items))]]


log = logging.getLogger(__name__)

MAX_TEXT_LENGTH = 1000
"""Longer texts are left out, as they may not fit in the encoder's window."""


def write_job_data(recipe: TeacherRecipe, data_directory: Path, job_directory: Path) -> None:
    """Write the settings, and the texts to train on, score and label. No held-out text is trained on or labelled."""
    if job_directory.exists() and any(job_directory.iterdir()):
        raise SettingsError(f"the job directory {job_directory} is not empty")
    loader = TeacherDatasetLoader(recipe, data_directory)
    passes = {}
    for task, datasets in recipe.train.items():
        for name, pass_count in datasets.items():
            examples = [
                asdict(example)
                for example in loader.read_examples(name, task)
                if len(example.text) <= MAX_TEXT_LENGTH
                and compute_duplicate_key(example.text) not in loader.held_out_keys
            ]
            write_job_file(job_directory / "train" / f"{name}.{task}.xz", examples)
            passes[f"{name}.{task}"] = pass_count
            log.info("%s: %d examples for %s", name, len(examples), task)
    for task, names in recipe.score.items():
        for name in names:
            examples = list(map(asdict, loader.read_examples(name, task)))
            write_job_file(job_directory / "score" / f"{name}.{task}.xz", examples)
    excluded_keys = loader.held_out_keys | {""}
    for name, pos_count in recipe.label.items():
        selected = {}
        for index, text in enumerate(loader.read_texts(name)):
            if len(text) <= MAX_TEXT_LENGTH and (key := compute_duplicate_key(text)) not in excluded_keys:
                selected[index] = text
                excluded_keys.add(key)
        dataset = {"indices": list(selected), "texts": list(selected.values()), "pos_count": pos_count}
        write_job_file(job_directory / "label" / f"{name}.xz", dataset)
        log.info("%s: %d texts to label", name, len(selected))
    hyperparameters = recipe.model_dump(include={"batch_size", "learning_rate", "lowercase_rate", "seed"})
    settings = JobSettings(recipe.types, list(UNIVERSAL_POS), passes, **hyperparameters)
    write_job_file(job_directory / "settings.xz", asdict(settings))


def iter_job_texts(job_directory: Path) -> Iterator[str]:
    """Yield every text that the encoder may see when the job runs."""
    for path in job_directory.glob("train/*.xz"):
        for example in read_job_file(path):
            yield from (example["text"], example["text"].lower())
    for path in job_directory.glob("score/*.xz"):
        yield from (example["text"] for example in read_job_file(path))
    for path in job_directory.glob("label/*.xz"):
        yield from read_job_file(path)["texts"]
