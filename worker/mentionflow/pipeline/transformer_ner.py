"""The `accurate` stage: predicts the entities of low-confidence segments again, with a transformer."""

from itertools import compress
from pathlib import Path

import numpy as np

from mentionflow.batch import Batch, LanguageBatch
from mentionflow.errors import ModelError, SettingsError, require_torch
from mentionflow.ml.labels import DEFAULT_LABEL_MAP, parse_label_map
from mentionflow.ml.model import MANIFEST_FILE_NAME, Model
from mentionflow.ml.ner import Calibration, EntityRecognizer, EntitySpan
from mentionflow.pipeline.stage import BuiltinStage
from mentionflow.text.vocabulary import Segments, concatenate_ranges


class TransformerNerStage(BuiltinStage):
    """Replaces the entities of segments in which a token's label probability is below a threshold.

    Args:
        model_name: A Hugging Face model's name or directory, or the directory of a trained transformer model.
        labels: The `accurate_labels` setting.
        threshold: The `accurate_below` setting. At 1, every segment is predicted again.
        base_model: Only texts that are routed to this model are processed.

    Attributes:
        entity_types: The types that the transformer predicts.
    """

    name = "accurate"
    requires = ("tokens", "pos", "entities")
    assigns = ("entities",)
    run_in_thread = True

    def __init__(self, model_name: str, labels: str | None, threshold: float, base_model: Model) -> None:
        with require_torch("--accurate"):
            from mentionflow.ml.transformer import TransformerTagger

        calibration = Calibration()
        self._version = model_name
        if (Path(model_name) / MANIFEST_FILE_NAME).is_file():
            trained = Model(Path(model_name))
            if trained.get_component("ner").engine != "transformer":
                raise ModelError(f"{model_name} is not a transformer model. Pass it as --model, not as --accurate.")
            model_name, self._version = str(trained.get_verified_files("ner")[0].parent), trained.manifest.name
            calibration = Calibration(*trained.get_component("ner").calibration)
        elif Path(model_name).is_dir():
            self._version = Path(model_name).resolve().name  # Records must not contain local paths.
        label_map = parse_label_map(labels or "", "--accurate-labels")
        tagger = TransformerTagger(model_name, DEFAULT_LABEL_MAP | label_map)
        if unknown := label_map.keys() - tagger.native_types:
            available = ", ".join(sorted(tagger.native_types))
            raise SettingsError(f"--accurate-labels: the model has no type {min(unknown)!r}. Available: {available}.")
        self._recognizer = EntityRecognizer(tagger, calibration)
        self.entity_types = self._recognizer.types
        self._threshold = threshold
        self._base_model = base_model

    def process_batch(self, batch: Batch) -> None:
        """Update the entities of the base model's language batches, and record the transformer's version."""
        batch.versions["accurate"] = f"{self._version}@{self._threshold:g}"
        for language_batch in batch.language_batches:
            if language_batch.model is self._base_model:
                self._update_entities(language_batch)

    def _update_entities(self, language_batch: LanguageBatch) -> None:
        # By segment, so that one uncertain token in a long review does not send all of it to the transformer.
        segments = language_batch.tokens.segments
        starts = segments.offsets[:-1]
        min_probabilities = np.minimum.reduceat(language_batch.best_label_probabilities, starts)
        is_uncertain = (min_probabilities < self._threshold) | (self._threshold == 1)
        token_indices = concatenate_ranges(starts[is_uncertain], np.diff(segments.offsets)[is_uncertain])
        # With a new vocabulary, because another thread may be adding to the batch's.
        uncertain_segments = Segments.from_sequences(list(compress(segments.to_sequences(), is_uncertain)))
        predicted = self._recognizer.predict(uncertain_segments, language_batch.pos_tags[token_indices]).entities

        is_replaceable = np.zeros(len(language_batch.pos_tags), bool)
        is_replaceable[token_indices] = True
        # Types that the transformer lacks are kept: a news model would relabel products as `other`.
        entities = [
            span
            for span in language_batch.entities
            if not is_replaceable[span.start_token] or span.type not in self.entity_types
        ]
        for span in entities:
            is_replaceable[span.start_token : span.end_token] = False
        for span in predicted:
            start_token, end_token = int(token_indices[span.start_token]), int(token_indices[span.end_token - 1]) + 1
            if is_replaceable[start_token:end_token].all():
                entities.append(EntitySpan(start_token, end_token, span.type, span.confidence))
        language_batch.entities = sorted(entities)
