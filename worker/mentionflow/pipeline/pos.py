"""The `pos` stage: part-of-speech tagging."""

import numpy as np

from mentionflow.batch import Batch
from mentionflow.lang.registry import ModelRegistry
from mentionflow.ml.decoding import Tagger, predict_pos_tags
from mentionflow.ml.labels import UNIVERSAL_POS
from mentionflow.pipeline.normalization import normalize_language_batch
from mentionflow.pipeline.stage import BuiltinStage
from mentionflow.text.vocabulary import Indices, Segments, TokenBatch, concatenate_ranges


class PosStage(BuiltinStage):
    """Assigns a Universal POS tag to each token. In a language without a model, every tag is `X`."""

    name = "pos"
    requires = ("tokens",)
    assigns = ("pos",)

    def __init__(self, registry: ModelRegistry) -> None:
        self._taggers = {model: model.pos for model in registry.models.values()}
        self._correctors = {
            model: model.spelling_corrector for model in self._taggers if model.get_component("pos").normalized
        }
        self.run_in_thread = any(model.has_slow_tagger("pos") for model in self._taggers)

    def process_batch(self, batch: Batch) -> None:
        """Assign each language batch's POS tags."""
        for language_batch in batch.language_batches:
            model, tokens = language_batch.model, language_batch.tokens
            if not model:
                language_batch.pos_tags = np.full(len(tokens.tokens), UNIVERSAL_POS.index("X"))
            elif corrector := self._correctors.get(model):
                # These norms are not published: entities are not known yet, so they are not protected from correction.
                normalized = normalize_language_batch(language_batch, corrector)
                language_batch.pos_tags = _tag_normalized_tokens(self._taggers[model], normalized)
            else:
                language_batch.pos_tags = predict_pos_tags(self._taggers[model], tokens.segments)


def _tag_normalized_tokens(tagger: Tagger, tokens: TokenBatch) -> Indices:
    """Tag the tokens' norms. A token whose norm has several words gets the tag of the first."""
    vocabulary, word_ids = tokens.segments.vocabulary, tokens.segments.word_ids
    changed_norms = {
        index: norm
        for index, (_, cleaned, norm, kind) in enumerate(tokens.tokens)
        if norm != cleaned and kind != "hashtag"
    }
    norm_tokens = vocabulary.tokenize(list(changed_norms.values()))
    changed_indices, word_counts = np.array(list(changed_norms), np.intp), np.diff(norm_tokens.offsets)
    lengths = np.ones(len(word_ids), np.intp)
    lengths[changed_indices] = np.maximum(word_counts, 1)
    offsets = np.append(0, np.cumsum(lengths))
    normalized_ids = np.repeat(word_ids, lengths)
    normalized_ids[concatenate_ranges(offsets[changed_indices], word_counts)] = norm_tokens.segments.word_ids
    return predict_pos_tags(tagger, Segments(vocabulary, normalized_ids, offsets[tokens.segments.offsets])).take(
        offsets[:-1]
    )
