"""Context-free word statistics from a model: frequency, the prior of being an entity, and similarity to commerce."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mentionflow.lang.resources import load_resource
from mentionflow.ml.decoding import Probabilities, predict_pos_tags
from mentionflow.ml.lexicon import OOV_INDEX
from mentionflow.ml.model import Model
from mentionflow.text.vocabulary import Indices, Segments, Word, make_word

# All other types count as commercial: company, product and a catalog's custom types.
NON_COMMERCIAL_TYPES = frozenset({"person", "location", "facility", "media", "sports_team", "job_title", "other"})

# Frequencies are on the lexicon's log scale: 30 is once per million words, and 10 more is a factor of ten.
_MAX_RARE_FREQUENCY = 15
_MAX_UNCOMMON_FREQUENCY = 32
_CENTROID_FREQUENCY_THRESHOLD = 38
_MAX_INFLECTION_FREQUENCY_GAP = 12
_INFLECTION_SUFFIXES: tuple[str, ...] = tuple(load_resource("linking", "en")["inflection_suffixes"])
_MAX_CACHE_SIZE = 100_000


class EntityPrior(NamedTuple):
    """The context-free probability that a word is an entity.

    Attributes:
        commercial_probability: Of being an entity of a commercial type.
        entity_probability: Of being an entity of any type.
        is_likely_brand: Whether the word is uncommon and never inflected, which indicates a brand that the model
            does not know.
    """

    commercial_probability: float
    entity_probability: float
    is_likely_brand: bool = False

    def get_probability(self, is_commercial: bool, is_ambiguous: bool) -> float:
        """Return the probability that the word names an entity of a catalog entry's kind.

        Args:
            is_commercial: Whether the entry has a commercial type.
            is_ambiguous: Whether the entry has context words, which declares its name a homonym.
        """
        if self.is_likely_brand and not is_ambiguous:
            return 1.0
        return self.commercial_probability if is_commercial else self.entity_probability


class WordPriors:
    """Computes context-free statistics of folded words from one model, and caches the expensive ones."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._resource = load_resource("linking", model.manifest.language)
        self._entity_priors: dict[str, EntityPrior] = {}

    def get_frequencies(self, words: Sequence[str]) -> list[int]:
        """Return each word's frequency on the lexicon's log scale, which is 0 for an unknown word."""
        lexicon = self._model.lexicon
        frequencies: list[int] = lexicon.frequencies[lexicon.get_indices(words)].tolist()
        return frequencies

    def are_uncommon(self, words: Sequence[str]) -> NDArray[np.bool_]:
        """Return a mask of the words that occur less than about twice per million words."""
        distinct = list(set(words))
        frequencies = zip(distinct, self.get_frequencies(distinct), strict=True)
        uncommon = {word for word, frequency in frequencies if frequency <= _MAX_UNCOMMON_FREQUENCY}
        return np.fromiter(map(uncommon.__contains__, words), bool)

    def has_inflections(self, word: str) -> bool:
        """Return whether `word` is also frequent with a suffix added or removed, which indicates a common word."""
        stems = [word.removesuffix(suffix) for suffix in _INFLECTION_SUFFIXES if word.endswith(suffix)]
        forms = [*map(word.__add__, _INFLECTION_SUFFIXES), *stems, *(stem + "e" for stem in stems)]
        frequency, *form_frequencies = self.get_frequencies([word, *(form for form in forms if len(form) > 3)])
        min_frequency = max(frequency - _MAX_INFLECTION_FREQUENCY_GAP, _MAX_RARE_FREQUENCY)
        return len(word) < 3 or max(form_frequencies) >= min_frequency

    def get_entity_priors(self, words: Iterable[str]) -> dict[str, EntityPrior]:
        """Return the cache of priors by word, after adding `words` to it. Rare words count as entities."""
        if len(self._entity_priors) > _MAX_CACHE_SIZE:
            self._entity_priors = {}
        uncached = sorted(set(words).difference(self._entity_priors))
        self._entity_priors |= dict.fromkeys(uncached, EntityPrior(1.0, 1.0))
        frequencies = dict(zip(uncached, self.get_frequencies(uncached), strict=True))
        if probed := [word for word in uncached if frequencies[word] > _MAX_RARE_FREQUENCY or len(word) < 3]:
            commercial, entity = self._probe_model(probed)
            for word, commercial_probability, entity_probability in zip(
                probed, commercial.tolist(), entity.tolist(), strict=True
            ):
                is_likely_brand = (
                    frequencies[word] <= _MAX_UNCOMMON_FREQUENCY
                    and entity_probability - commercial_probability <= 0.5
                    and not self.has_inflections(word)
                )
                self._entity_priors[word] = EntityPrior(commercial_probability, entity_probability, is_likely_brand)
        return self._entity_priors

    def _probe_model(self, words: Sequence[str]) -> tuple[Probabilities, Probabilities]:
        """Tag each word inside the language's probe template, or alone if the language has none."""
        model = self._model
        template = self._resource.get("probe_template", [])
        left, right = template[:1], template[1:]
        segments = Segments.from_sequences(
            [[make_word(text, "word") for text in (*left, word, *right)] for word in words]
        )
        marginals = model.ner.predict(segments, predict_pos_tags(model.pos, segments)).marginals
        return compute_entity_probabilities(marginals[segments.offsets[:-1] + len(left)], model)

    def compute_commerce_similarity(self, words: Sequence[Word]) -> Probabilities:
        """Return each word's mean cosine similarity to the language's commerce keywords, with centered embeddings.

        The result is 0 for an unknown word, and for every word of a language without keywords.
        """
        if "commerce_keywords" not in self._resource:
            return np.zeros(len(words))
        lexicon_indices = self._model.lexicon.get_indices([text.lower() for text, _ in words])
        vectors = self._compute_unit_vectors(lexicon_indices)
        similarities: Probabilities = vectors @ self._commerce_vector * (lexicon_indices != OOV_INDEX)
        return similarities

    @cached_property
    def _commerce_vector(self) -> Probabilities:
        lexicon_indices = self._model.lexicon.get_indices(self._resource["commerce_keywords"])
        mean: Probabilities = self._compute_unit_vectors(lexicon_indices).mean(0, np.float64)
        return mean

    @cached_property
    def _centroid(self) -> NDArray[np.float32]:
        lexicon = self._model.lexicon
        vectors = lexicon.get_vectors(np.flatnonzero(lexicon.frequencies > _CENTROID_FREQUENCY_THRESHOLD))
        centroid: NDArray[np.float32] = vectors.sum(0) / max(len(vectors), 1)
        return centroid

    def _compute_unit_vectors(self, lexicon_indices: Indices) -> NDArray[np.float32]:
        vectors = self._model.lexicon.get_vectors(lexicon_indices) - self._centroid
        vectors /= np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None] + 1e-9
        return vectors


def compute_entity_probabilities(marginals: Probabilities, model: Model) -> tuple[Probabilities, Probabilities]:
    """Sum the NER label marginals of each token.

    Returns:
        Each token's probability of being in an entity of a commercial type, and of being in any entity.
    """
    is_commercial = [False, *(label[2:] not in NON_COMMERCIAL_TYPES for label in model.ner.tagger.labels[1:])]
    return marginals @ np.array(is_commercial, float), 1 - marginals[:, 0]
