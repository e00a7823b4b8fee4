"""The `respell` stage: lexical normalization. It runs after linking, so that entities keep their spelling."""

import numpy as np

from mentionflow.batch import Batch, LanguageBatch
from mentionflow.lang.registry import ModelRegistry
from mentionflow.pipeline.stage import BuiltinStage
from mentionflow.spelling.corrector import NormalizedTokenBatch, SpellingCorrector, normalize_tokens


class NormalizationStage(BuiltinStage):
    """Assigns each token's published norm."""

    name = "respell"
    requires = ("tokens", "entities")
    assigns = ("normalized",)

    def __init__(self, registry: ModelRegistry) -> None:
        # Loaded now, so that a corrupt component fails at startup.
        self._correctors = {model: model.spelling_corrector for model in registry.models.values()}

    def process_batch(self, batch: Batch) -> None:
        """Replace each language batch's tokens with normalized tokens."""
        for language_batch in batch.language_batches:
            corrector = self._correctors[language_batch.model] if language_batch.model else None
            language_batch.tokens = normalize_language_batch(language_batch, corrector)


def normalize_language_batch(
    language_batch: LanguageBatch, corrector: SpellingCorrector | None
) -> NormalizedTokenBatch:
    """Return the tokens with their final norms, without modifying `language_batch`.

    Without a `corrector`, the preliminary norms are final, except inside entities.
    """
    model, tokens, entities = language_batch.model, language_batch.tokens, language_batch.entities
    if not model:
        return normalize_tokens(tokens, entities)
    # In a code-switched post, the English "to" is not an abbreviation of the Spanish "todo".
    is_model_language = np.ones(len(tokens.tokens), np.bool_)
    for text_index, codes in language_batch.token_languages.items():
        token_range = slice(*tokens.offsets[text_index : text_index + 2])
        is_model_language[token_range] = [code == model.manifest.language for code in codes]
    linked_names = {start_token: link.name for start_token, link in language_batch.links.items()}
    return normalize_tokens(
        tokens,
        entities,
        corrector,
        model.feature_extractor.normalizer.get_canonical_name,
        linked_names,
        is_model_language,
    )
