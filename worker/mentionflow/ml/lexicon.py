"""The lexicon (each word's vector, classes and frequency), and the word normalizer that is based on it.

Words are looked up by hash. The lexicon file contains neither the words nor the lists that it was trained on.
"""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import product

import numpy as np
import xxhash
from numpy.typing import NDArray

from mentionflow.ml.weights import Weights
from mentionflow.text.cleaning import clean_text
from mentionflow.text.vocabulary import MAX_FORM_LENGTH, Indices

type Hashes32 = NDArray[np.uint32]

# The lexicon index of every out-of-vocabulary word.
OOV_INDEX = 0

_ELONGATED_LETTER_PATTERN = re.compile(r"([^\W\d_])\1{2,}", re.IGNORECASE)
_TRIPLE_CHARACTER_PATTERN = re.compile(r"(.)\1\1")  # A faster pre-check for the pattern above.
_NAME_WORD_PATTERN = re.compile(r"\w+(?:[&']\w+|\.\w+)*")
_MAX_ELONGATION_COUNT = 4
_MAX_ACRONYM_LENGTH = 4
_NAME_CACHE_SIZE = 20_000


def hash_word_32(word: str) -> int:
    """Return the 32-bit hash by which model files store `word`."""
    return xxhash.xxh32_intdigest(word.encode("utf-8", "replace"))


def hash_words_32(words: Sequence[str]) -> Hashes32:
    """Return `hash_word_32` of each word."""
    return np.array(list(map(hash_word_32, words)), np.uint32)


def find_keys(sorted_keys: NDArray[np.unsignedinteger], keys: NDArray[np.unsignedinteger]) -> Indices:
    """Return the one-based index of each of `keys` in `sorted_keys`, or 0 for a key that is absent."""
    if not len(sorted_keys):
        return np.zeros(keys.shape, np.intp)
    indices = sorted_keys.searchsorted(keys)
    one_based_indices: Indices = np.where(sorted_keys.take(indices, mode="clip") == keys, indices + 1, 0)
    return one_based_indices


class Lexicon:
    """Pretrained per-word data, addressed by the indices that `get_indices` returns.

    Attributes:
        class_names: The feature name of each column of `classes`.
        classes: Each word's cluster id in each clustering.
        frequencies: Ten times each word's Zipf frequency (the base-10 logarithm of its count per billion words).
        width: The number of dimensions of a word vector.
    """

    def __init__(self, weights: Weights) -> None:
        self.class_names: list[str] = weights.header["classes"]
        self.classes: NDArray[np.uint16] = weights.arrays["classes"]
        self.frequencies: NDArray[np.uint8] = weights.arrays["frequencies"]
        self._keys = weights.arrays["keys"]
        # Vectors are product-quantized: a word has one centroid code per subvector.
        self._codes = weights.arrays["codes"]
        subvector_count, centroid_count, subvector_width = weights.arrays["codebooks"].shape
        self._centroids = weights.arrays["codebooks"].reshape(-1, subvector_width).astype(np.float32)
        self._codebook_offsets = np.arange(subvector_count) * centroid_count
        self.width: int = subvector_count * subvector_width

    def get_indices(self, words: Sequence[str]) -> Indices:
        """Return the lexicon index of each lowercase word, or `OOV_INDEX` for an unknown one."""
        keys = hash_words_32(words)
        indices: Indices = self._keys.searchsorted(keys)
        indices[self._keys.take(indices, mode="clip") != keys] = OOV_INDEX
        return indices

    def get_vectors(self, indices: Indices) -> NDArray[np.float32]:
        """Return a new array with the word vector of each lexicon index. Unknown words get zeros."""
        centroid_indices = self._codes.take(indices, 0) + self._codebook_offsets
        vectors: NDArray[np.float32] = self._centroids.take(centroid_indices, axis=0)
        vectors[indices == OOV_INDEX] = 0
        return vectors.reshape(len(indices), self.width)


class Normalizer:
    """Normalizes words without context, by learned replacements and by collapsing elongated letters.

    Args:
        lexicon: Supplies the frequencies that choose between spellings.
        replacements: Maps a lowercase word to its norm.
        names: Maps a lowercase word to its usual casing, where that is not simple capitalization (iPhone).

    Attributes:
        get_canonical_name: Maps an entity's text to the name to group it by, which does not depend on letter case,
            spacing, elongation or a leading `#`. Results are cached.
    """

    def __init__(self, lexicon: Lexicon, replacements: Mapping[str, str], names: Mapping[str, str]) -> None:
        self._lexicon = lexicon
        self._replacements = replacements
        self._usual_casings = names
        self.get_canonical_name = lru_cache(_NAME_CACHE_SIZE)(self._compute_canonical_name)

    def get_norm(self, cleaned: str, kind: str) -> str:
        """Return the norm of a token, given its clean text and kind.

        Uncertain words are not changed, because a wrong correction is worse than a missed one.
        """
        if kind != "word":
            return cleaned
        if _TRIPLE_CHARACTER_PATTERN.search(cleaned.lower()):
            cleaned = self._collapse_elongation(cleaned)
        replacement = self._replacements.get(cleaned.lower())
        if replacement is None:
            return cleaned
        if cleaned.islower():
            return replacement
        # Uppercase letters indicate an acronym, an initial or a name more often than a misspelling.
        return replacement.capitalize() if cleaned.istitle() and len(cleaned) > 1 else cleaned

    def _compute_canonical_name(self, text: str) -> str:
        lowercase_name = " ".join(word.removeprefix("#") or word for word in clean_text(text).lower().split())
        return _NAME_WORD_PATTERN.sub(self._restore_case, lowercase_name)

    def _restore_case(self, match: re.Match[str]) -> str:
        word = self._collapse_elongation(match[0]) if _ELONGATED_LETTER_PATTERN.search(match[0]) else match[0]
        cased = self._usual_casings.get(word) or (
            word.capitalize() if word.isalpha() or len(word) > 5 else word.upper()
        )
        return cased.capitalize() if cased.islower() and match.start() == 0 else cased

    def _collapse_elongation(self, word: str) -> str:
        """Return the most frequent spelling that has one or two of each elongated letter."""
        elongations = list(_ELONGATED_LETTER_PATTERN.finditer(word))
        is_acronym = len(word) <= _MAX_ACRONYM_LENGTH and (word.isupper() or len(set(word)) == 1)
        if is_acronym or len(elongations) > _MAX_ELONGATION_COUNT or len(word) > 5 * MAX_FORM_LENGTH:
            return word
        fixed_parts = _ELONGATED_LETTER_PATTERN.split(word)[::2]
        spellings = [word]
        for repeats in product(*((match[0][:1], match[0][:2]) for match in elongations)):
            spellings.append("".join(part + letters for part, letters in zip(fixed_parts, (*repeats, ""), strict=True)))
        indices = self._lexicon.get_indices([spelling.lower() for spelling in spellings])
        return spellings[self._lexicon.frequencies[indices].argmax()]
