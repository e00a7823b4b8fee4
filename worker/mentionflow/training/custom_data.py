"""Creating recipes from a user's labelled files, for the commands that are run without a recipe."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

from mentionflow.errors import InputFileError
from mentionflow.ml.labels import OUTSIDE_LABEL, map_entity_types
from mentionflow.ml.model import Engine, Model
from mentionflow.pipeline import Pipeline
from mentionflow.training.corpus.document import CorpusTask, Document, Span, collect_labels, find_overlapping
from mentionflow.training.corpus.lexical import read_spelling_corpus
from mentionflow.training.corpus.readers import read_corpora, read_corpus
from mentionflow.training.datasets import DatasetLoader
from mentionflow.training.evaluation.metrics import create_model_pipeline, enrich_documents, extract_entities
from mentionflow.training.progress import log_progress
from mentionflow.training.recipe import DatasetConfig, NerConfig, PosConfig, Recipe, SpellingConfig
from mentionflow.training.trainers.taggers import check_engine_installed

# These dataset names are stored in model.json.
_TRAINING_DATASET, _DEV_DATASET, _SPELLING_DATASET = "own-data", "own-dev", "own-pairs"
_REHEARSAL_DATASET = "rehearsal"

_REHEARSAL_DIRECTORY = Path(__file__).parent / "posts"
_REHEARSAL_ORIGIN = "posts written for mentionflow, model-labelled by the base model"
_REHEARSAL_WEIGHTS: dict[Engine, float] = {"crf": 1, "neural": 1, "transformer": 0.3, "filters": 1}
# A small corpus is oversampled to this many documents per epoch, or there would be too few updates.
_MIN_EPOCH_SIZES: dict[Engine, int] = {"crf": 300, "neural": 2000, "transformer": 500, "filters": 1}


class CustomRecipeBuilder:
    """Creates NER recipes for a user's documents.

    Args:
        base_model: Supplies all components except the entity recognizer.
        engine: The NER engine to train.
        fine_tune: Whether to keep the base model's entity types. Bundled posts are then rehearsed, to prevent
            catastrophic forgetting.
        label_map: Renames the documents' types. Its keys are lowercase.
    """

    def __init__(self, base_model: Model, engine: Engine, fine_tune: bool, label_map: Mapping[str, str]) -> None:
        check_engine_installed(engine)
        self._base_model, self._engine, self._fine_tune, self._label_map = base_model, engine, fine_tune, label_map
        self._base_types = base_model.ner.types if fine_tune else []

    def build_recipe(
        self, documents: Sequence[Document], origin: str, dev_documents: Sequence[Document]
    ) -> tuple[Recipe, DatasetLoader]:
        """Return a recipe and a loader that holds its datasets in memory.

        Args:
            documents: The training documents.
            origin: Their description, for the model card.
            dev_documents: Documents to score and calibrate on. May be empty.

        Raises:
            InputFileError: `documents` contain no entities.
        """
        base_types = self._base_types
        documents = _map_entity_types(documents, base_types, self._label_map)
        dev_documents = _map_entity_types(dev_documents, base_types, self._label_map)
        if not (custom_types := sorted(collect_labels(documents))):
            raise InputFileError(f"There are no entities to train on in {origin}.")
        log_progress(f"Training on {len(documents):,} documents with the types {', '.join(custom_types)}")

        weight = max(1.0, _MIN_EPOCH_SIZES[self._engine] / len(documents))
        types = list(dict.fromkeys([*base_types, *custom_types]))
        ner = NerConfig(engine=self._engine, types=types, corpora={_TRAINING_DATASET: weight})
        recipe, loader = _create_recipe(self._base_model)
        recipe.ner = ner
        if self._fine_tune:
            ner.warm_start = True
            if self._base_model.get_component("ner").engine == "neural":
                ner.neural.epochs, ner.neural.learning_rate = 5, 0.001
            if rehearsal := self._load_rehearsal_documents(documents):
                loader.add_dataset(_REHEARSAL_DATASET, rehearsal, DatasetConfig(files=[], origin=_REHEARSAL_ORIGIN))
                ner.corpora[_REHEARSAL_DATASET] = _REHEARSAL_WEIGHTS[self._engine]
        if unannotated_types := [name for name in base_types if name not in custom_types]:
            # Otherwise a corpus that annotates only products would be negative evidence for locations.
            documents = self._add_pseudo_labels(documents, unannotated_types)
        loader.add_dataset(_TRAINING_DATASET, list(documents), DatasetConfig(files=[], origin=origin))
        if dev_documents:
            dev_types = collect_labels(dev_documents)
            config = DatasetConfig(files=[], unmarked=[name for name in types if name not in dev_types])
            loader.add_dataset(_DEV_DATASET, list(dev_documents), config)
            ner.dev = [_DEV_DATASET]
        return recipe, loader

    @cached_property
    def _base_pipeline(self) -> Pipeline:
        return create_model_pipeline(self._base_model)

    def _load_rehearsal_documents(self, documents: Sequence[Document]) -> list[Document]:
        """Pseudo-label the bundled posts, except those with an entity of `documents`, whose labels could conflict."""
        names = {_split_words(document.text[start:end]) for document in documents for start, end, _ in document.spans}
        posts = [
            Document(post.text)
            for path in sorted(_REHEARSAL_DIRECTORY.glob(f"{self._base_model.manifest.language}-*.txt"))
            for post in read_corpus(path, file_format="inline")
            if not any(_split_words(post.text[start:end]) in names for start, end, _ in post.spans)
            and not any((word,) in names for word in _split_words(post.text))
        ]
        return self._add_pseudo_labels(posts, self._base_types)

    def _add_pseudo_labels(self, documents: Sequence[Document], types: Sequence[str]) -> list[Document]:
        """Add the base model's predictions of `types` that do not overlap a gold span."""
        labelled = []
        for document, enrichment in zip(documents, enrich_documents(self._base_pipeline, documents), strict=True):
            gold, predicted = document.spans, extract_entities(enrichment)
            added = [span for span in predicted if span.label in types and not gold[find_overlapping(span, gold)]]
            labelled.append(Document(document.text, sorted([*gold, *added])))
        return labelled


def build_cross_validation_recipe(
    paths: Sequence[Path], task: CorpusTask, base_model: Model, label_map: Mapping[str, str]
) -> tuple[Recipe, DatasetLoader]:
    """Return a recipe and loader that cross-validate a CRF on the corpus files alone."""
    recipe, loader = _create_recipe(base_model)
    documents = read_corpora(paths, task)
    if task == "pos":
        recipe.pos = PosConfig(corpora={_TRAINING_DATASET: 1})
    else:
        documents = _map_entity_types(documents, [], label_map)
        recipe.ner = NerConfig(engine="crf", corpora={_TRAINING_DATASET: 1})
    loader.add_dataset(_TRAINING_DATASET, documents, DatasetConfig(files=[path.name for path in paths]))
    return recipe, loader


def build_spelling_recipe(paths: Sequence[Path], base_model: Model) -> tuple[Recipe, DatasetLoader]:
    """Return a recipe and loader that add the pairs in `.norm` files to the spelling corrector of `base_model`."""
    for path in paths:
        read_spelling_corpus(path)  # Validate now, so that an error shows the path as the user gave it.
    recipe, loader = _create_recipe(base_model)
    recipe.spelling = SpellingConfig(corpora=[_SPELLING_DATASET], warm_start=True)
    files, origin = [str(path.resolve()) for path in paths], ", ".join(path.name for path in paths)
    recipe.datasets[_SPELLING_DATASET] = DatasetConfig(files=files, origin=origin)
    return recipe, loader


def _create_recipe(base_model: Model) -> tuple[Recipe, DatasetLoader]:
    recipe = Recipe(language=base_model.manifest.language, base=base_model.directory)
    return recipe, DatasetLoader(recipe, Path())


def _map_entity_types(
    documents: Sequence[Document], model_types: Sequence[str], label_map: Mapping[str, str]
) -> list[Document]:
    """Rename entity types to their equivalents in `model_types`, and drop the spans that map to O."""
    type_map = map_entity_types(collect_labels(documents), model_types, label_map)
    for source, target in sorted(type_map.items()):
        if source != target:
            log_progress(f"Mapping entity type {source} to {target}")
    return [
        Document(
            document.text,
            [
                Span(start, end, type_map[label])
                for start, end, label in document.spans
                if type_map[label] != OUTSIDE_LABEL
            ],
        )
        for document in documents
    ]


def _split_words(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\w+", text.lower()))
