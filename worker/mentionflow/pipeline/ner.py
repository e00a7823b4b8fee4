"""The `ner` stage: named entity recognition."""

from mentionflow.batch import Batch
from mentionflow.lang.registry import ModelRegistry
from mentionflow.pipeline.stage import BuiltinStage


class NerStage(BuiltinStage):
    """Predicts entities with each language's model."""

    name = "ner"
    requires = ("tokens", "pos")
    assigns = ("entities",)

    def __init__(self, registry: ModelRegistry) -> None:
        self._recognizers = {model: model.ner for model in registry.models.values()}
        self.run_in_thread = any(model.has_slow_tagger("ner") for model in self._recognizers)

    def process_batch(self, batch: Batch) -> None:
        """Assign the entities and label probabilities of each language batch that has a model."""
        for language_batch in batch.language_batches:
            if language_batch.model:
                recognizer = self._recognizers[language_batch.model]
                output = recognizer.predict(language_batch.tokens.segments, language_batch.pos_tags)
                language_batch.entities, language_batch.marginals, language_batch.best_label_probabilities = output
