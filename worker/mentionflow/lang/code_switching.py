"""Word-level language identification for text that mixes two languages, from word frequencies.

Frequencies and scores are in decibels: a difference of 10 points means odds of 10 to 1.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from mentionflow.ml.lexicon import hash_word_32
from mentionflow.ml.weights import Weights
from mentionflow.text.vocabulary import BoundedCache, TokenStrings, collapse_repeats

_WORD_PATTERN = re.compile(r"[^\W\d_]+(?:'[^\W\d_]+)*")
_BUCKET_BITS = 16
# The frequency lists end at about these values, so a word that is missing from a list may be this frequent.
_MIN_SCORE = 22
_MIN_OTHER_SCORE = 28
# The stored "other" frequency is the maximum over all other languages, which overestimates any single one of them.
_OTHER_PENALTY = 7
# Caps the evidence of a single word, which may be a name or a loanword.
_MAX_WORD_MARGIN = 30
# In mixed text, the language switches after about one word in ten.
_SWITCH_PENALTY = 10


def extract_words(text: str) -> list[str]:
    """Return the alphabetic words of `text` as the model looks them up: lowercase, with elongation removed."""
    return _WORD_PATTERN.findall(collapse_repeats(text.lower()))


class LanguageScores(NamedTuple):
    """The score of a word sequence under four hypotheses. Higher is more likely.

    Attributes:
        primary: All words are in the primary language.
        secondary: All words are in the secondary language.
        mixed: The words switch between the two languages, along the best path.
        other: The words are in another language.
    """

    primary: int
    secondary: int
    mixed: int
    other: int


class CodeSwitchingModel:
    """Scores words against two languages that are mixed in posts. Words are looked up by hash.

    Attributes:
        primary_language: The language of the model that contains this component.
        secondary_language: The language that is mixed with it.
        languages: Both codes, in that order.
    """

    def __init__(self, weights: Weights) -> None:
        self.languages: tuple[str, str] = tuple(weights.header["languages"])
        self.primary_language, self.secondary_language = self.languages
        keys = weights.arrays["keys"]
        self._keys = keys.data
        # Hashes are uniformly distributed, so their high bits narrow the binary search to a few keys.
        bucket_sizes = np.bincount(keys >> _BUCKET_BITS, minlength=1 << _BUCKET_BITS)
        self._bucket_offsets = np.append(0, bucket_sizes.cumsum()).data
        frequencies = np.append(weights.arrays["frequencies"], [[0, 0, 0]], axis=0).astype(np.int16)
        primary, secondary, other = frequencies.T
        min_scores = np.maximum(np.maximum(np.maximum(primary, secondary), other) - _MAX_WORD_MARGIN, _MIN_SCORE)
        other[:] = np.maximum(other - _OTHER_PENALTY, _MIN_OTHER_SCORE)
        # Three scores per word. The last three are for unknown words.
        self._score_table: bytes = np.maximum(frequencies, min_scores[:, None]).astype(np.uint8).tobytes()
        self._get_cached_scores = BoundedCache(self._get_scores).__getitem__

    def score_words(self, words: Iterable[str]) -> LanguageScores:
        """Score a sequence of words, which must be normalized as by `extract_words`."""
        primary = secondary = other = 0
        # Viterbi scores: the best path so far that ends in each language.
        primary_path = secondary_path = 0
        for primary_score, secondary_score, other_score in map(self._get_cached_scores, words):
            primary, secondary, other = primary + primary_score, secondary + secondary_score, other + other_score
            if primary_path < secondary_path - _SWITCH_PENALTY:
                primary_path = secondary_path - _SWITCH_PENALTY
            elif secondary_path < primary_path - _SWITCH_PENALTY:
                secondary_path = primary_path - _SWITCH_PENALTY
            primary_path, secondary_path = primary_path + primary_score, secondary_path + secondary_score
        return LanguageScores(primary, secondary, max(primary_path, secondary_path), other)

    def compute_secondary_margin(self, word: str) -> int:
        """Return the score of `word` in the secondary language, minus its best score in any other language."""
        primary, secondary, other = self._get_scores(word)
        return secondary - max(primary, other)

    def predict_token_languages(self, tokens: Sequence[TokenStrings]) -> list[str]:
        """Return the language code of each token of one text, by two-state Viterbi decoding.

        A token that carries no evidence, such as punctuation, gets the language of the words before it.
        """
        margins = [0]
        for _, cleaned, _, kind in tokens:
            has_evidence = kind in ("word", "hashtag") and not cleaned.startswith("'")
            scores = map(self._get_cached_scores, extract_words(cleaned) if has_evidence else ())
            previous_margin = max(-_SWITCH_PENALTY, min(margins[-1], _SWITCH_PENALTY))
            margins.append(previous_margin + sum(primary - secondary for primary, secondary, _ in scores))
        is_primary, languages = margins[-1] >= 0, []
        for margin in reversed(margins[1:]):
            is_primary = margin > 0 if abs(margin) >= _SWITCH_PENALTY else is_primary
            languages.append(self.primary_language if is_primary else self.secondary_language)
        return languages[::-1]

    def _get_scores(self, word: str) -> bytes:
        key = hash_word_32(word)
        bucket_end = self._bucket_offsets[(key >> _BUCKET_BITS) + 1]
        index = bisect_left(self._keys, key, self._bucket_offsets[key >> _BUCKET_BITS], bucket_end)
        if index < bucket_end and self._keys[index] == key:
            return self._score_table[3 * index : 3 * index + 3]
        return self._score_table[-3:]
