"""Domain adaptation by self-training, after Tian (2019): fine-tuning a model on its own confident predictions."""

import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mentionflow.errors import InputFileError, SettingsError
from mentionflow.ml.model import Model
from mentionflow.pipeline import Pipeline
from mentionflow.settings import EnrichmentSettings
from mentionflow.training.builder import build_model, copy_model, validate_output_directory
from mentionflow.training.corpus.document import Document, collect_labels
from mentionflow.training.corpus.readers import read_corpora
from mentionflow.training.custom_data import CustomRecipeBuilder
from mentionflow.training.evaluation.metrics import (
    compare_to_corpus,
    create_model_pipeline,
    create_pipeline,
    enrich_documents,
    extract_entities,
    score_exact_matches,
)
from mentionflow.training.progress import log_progress


class SelfTrainingResult(NamedTuple):
    """Dev set F1 of the base model, and of the best round's model."""

    base_f1: float
    best_f1: float


@dataclass(frozen=True)
class SelfTrainer:
    """Runs rounds of pseudo-labelling and fine-tuning, with early stopping on dev set F1.

    Attributes:
        settings: Selects the base model. Its catalog, corrections and accurate tier label too, but are not scored.
        max_rounds: The maximum number of rounds.
        min_confidence: The confidence that every entity of a text must reach for the text to be used.
        epochs: The number of epochs per round, or None for the engine's default.
    """

    settings: EnrichmentSettings
    max_rounds: int
    min_confidence: float
    epochs: int | None = None

    def run(self, texts: Iterable[str], dev_paths: Sequence[Path], output_directory: Path) -> SelfTrainingResult:
        """Train on unlabelled `texts`, and write the best round's model only if it outscores the base model."""
        validate_output_directory(output_directory)
        base_pipeline = create_pipeline(self.settings)
        base_model = best_model = base_pipeline.model_registry.default_model
        # Each round restarts from the base model. Only labels carry over, which limits error accumulation.
        builder = CustomRecipeBuilder(
            base_model, base_model.get_component("ner").engine or "crf", fine_tune=True, label_map={}
        )
        dev_documents = read_corpora(dev_paths)
        if not collect_labels(dev_documents):
            raise InputFileError(f"{dev_paths[0]} contains no entities to evaluate on.")
        unlabelled = _deduplicate(texts, dev_documents)
        base_f1, best_f1 = _compute_f1(base_model, dev_documents), -1.0
        log_progress(f"Base model: F1 {base_f1:.1f}")
        selected: dict[str, Document] = {}
        with tempfile.TemporaryDirectory() as temporary_directory:
            for round_number in range(1, self.max_rounds + 1):
                pipeline = base_pipeline if best_model is base_model else create_pipeline(self.settings, best_model)
                labelled = self._pseudo_label(pipeline, unlabelled)
                if not labelled and not selected:
                    raise SettingsError(
                        f"No text has entities that all reach --confidence {self.min_confidence:g}. "
                        "Lower it, or pass a --catalog."
                    )
                if labelled.items() <= selected.items():
                    break  # No label changed, so the model would be the same.
                selected |= labelled
                directory = Path(temporary_directory, str(round_number))
                model = self._train(builder, list(selected.values()), dev_documents, directory)
                f1 = _compute_f1(model, dev_documents)
                log_progress(
                    f"Round {round_number}: trained on {len(selected):,} of {len(unlabelled):,} texts, F1 {f1:.1f}"
                )
                if f1 <= best_f1:
                    break
                best_model, best_f1 = model, f1
            if best_f1 > base_f1:
                copy_model(best_model.directory, output_directory)
        return SelfTrainingResult(base_f1, best_f1)

    def _pseudo_label(self, pipeline: Pipeline, documents: Sequence[Document]) -> dict[str, Document]:
        """Return, keyed by text, the documents with at least one entity and none below `min_confidence`."""
        labelled = {}
        for document, enrichment in zip(documents, enrich_documents(pipeline, documents), strict=True):
            text = document.text
            # Models do not tag handles, so those are excluded.
            entities = {span: score for span, score in extract_entities(enrichment).items() if text[span.start] != "@"}
            is_model_language = enrichment["model"] == pipeline.model_registry.default_model.manifest.name
            if entities and min(entities.values()) >= self.min_confidence and is_model_language:
                labelled[text] = Document(text, sorted(entities))
        return labelled

    def _train(
        self,
        builder: CustomRecipeBuilder,
        documents: Sequence[Document],
        dev_documents: Sequence[Document],
        directory: Path,
    ) -> Model:
        recipe, loader = builder.build_recipe(documents, "self-labelled mentions", dev_documents)
        if recipe.ner and self.epochs:
            recipe.ner.neural.epochs = recipe.ner.transformer.epochs = self.epochs
        return build_model(recipe, loader, directory)


def _deduplicate(texts: Iterable[str], dev_documents: Iterable[Document]) -> list[Document]:
    """Return one document per distinct text, excluding those in the dev set."""
    by_key = {document.compute_dedup_key(): document for document in map(Document, texts)}
    for document in dev_documents:
        by_key.pop(document.compute_dedup_key(), None)
    if not by_key:
        raise InputFileError("There are no mentions to train on after excluding those in the dev set.")
    return list(by_key.values())


def _compute_f1(model: Model, documents: Sequence[Document]) -> float:
    """Return F1 over the entity types that `documents` annotate."""
    comparisons = compare_to_corpus(create_model_pipeline(model), documents, {})
    return score_exact_matches(comparisons, {span.label for comparison in comparisons for span in comparison.gold}).f1
