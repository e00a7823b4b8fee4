"""The `link` stage: applies the catalog to the predicted entities, and then the corrections."""

from mentionflow.batch import Batch
from mentionflow.lang.registry import ModelRegistry
from mentionflow.linking.linker import CatalogLinker, CorrectionApplier
from mentionflow.linking.loading import LinkingState
from mentionflow.linking.priors import WordPriors
from mentionflow.ml.model import Model
from mentionflow.pipeline.stage import BuiltinStage


class LinkingStage(BuiltinStage):
    """Links entities. The catalog takes precedence over the model, and corrections over both."""

    name = "link"
    requires = ("tokens", "pos", "entities")
    assigns = ("entities",)

    def __init__(self, registry: ModelRegistry, linking_state: LinkingState) -> None:
        self._linking_state = linking_state
        self._linkers: dict[Model | None, CatalogLinker] = {}
        self._correction_appliers: dict[Model | None, CorrectionApplier] = {}
        corrections = linking_state.corrections
        for model in (*registry.models.values(), None):
            effective_model = model or registry.default_model
            priors, has_model = WordPriors(effective_model), model is not None
            self._linkers[model] = CatalogLinker(linking_state.catalog, priors, has_model)
            correction_linker = CatalogLinker(corrections.catalog, priors, has_model, infer_handles=False)
            get_canonical_name = effective_model.feature_extractor.normalizer.get_canonical_name
            self._correction_appliers[model] = CorrectionApplier(corrections, correction_linker, get_canonical_name)

    def process_batch(self, batch: Batch) -> None:
        """Update each language batch's entities and links, and record the versions that were applied."""
        catalog, corrections = self._linking_state.catalog, self._linking_state.corrections
        with self._linking_state.lock:
            if catalog.items:
                batch.versions["catalog"] = catalog.version
                for language_batch in batch.language_batches:
                    self._linkers[language_batch.model].link_entities(language_batch)
            if corrections.items:
                batch.versions["corrections"] = corrections.version
                for language_batch in batch.language_batches:
                    self._correction_appliers[language_batch.model].apply_corrections(language_batch)
