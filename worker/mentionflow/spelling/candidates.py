"""Candidate corrections of a word, and their context-independent features. Training and inference share this code."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray
from rapidfuzz.distance import OSA, JaroWinkler, LCSseq, Postfix, Prefix

from mentionflow.text.edit_distance import EditDistanceIndex
from mentionflow.text.vocabulary import ELONGATION_PATTERN, Indices

type Matrix = NDArray[np.float64]
# Takes a word and its phonetic key, and returns candidate norms.
type CandidateGenerator = Callable[[str, str], Iterable[str]]

# The values of the recipe key `proposers`. "learned" and "listed" need the labeled pairs and the word lists, so they
# exist only in training. This is not a `type` statement, because `get_args` reads it.
GeneratorName = Literal["learned", "listed", "variant", "rewrite", "sound", "edit", "split"]
GENERATOR_BITS: dict[GeneratorName, int] = {name: 1 << index for index, name in enumerate(get_args(GeneratorName))}

MAX_REWRITE_LENGTH = 4
_COMBINING_ACCENT_PATTERN = re.compile("[\u0300-\u036f]")
_REPEATED_CHARACTER_PATTERN = re.compile(r"(.)(?=\1)")
_MAX_GROUP_SIZE = 3
_MIN_FUZZY_KEY_LENGTH = 3
_UNSEEN_EDIT_COUNTS = (0, 0)


class CandidateGenerators:
    """Finds the standard words that a word may be a misspelling of. Each `generate_*` is a `CandidateGenerator`.

    Args:
        words: The standard words, most frequent first.
        phonetic_rules: Pairs of a regular expression and its replacement, applied in order to give a phonetic key.
        variants: Maps a misspelling to its learned correction.
        rewrites: Maps a `^prefix` or `suffix$` to its learned replacements.

    Attributes:
        ranks: The zero-based frequency rank of each standard word.
    """

    def __init__(
        self,
        words: Sequence[str],
        phonetic_rules: Sequence[Sequence[str]],
        variants: Mapping[str, str],
        rewrites: Mapping[str, Sequence[str]],
    ) -> None:
        self.ranks = dict(zip(words, range(len(words)), strict=True))
        self._phonetic_rules = [(re.compile(pattern, re.MULTILINE), sound) for pattern, sound in phonetic_rules]
        self._variants = variants
        self._prefix_rewrites = {affix[1:]: targets for affix, targets in rewrites.items() if affix.startswith("^")}
        self._suffix_rewrites = {affix[:-1]: targets for affix, targets in rewrites.items() if affix.endswith("$")}
        self._words_by_key = _group_by_key(self.compute_phonetic_keys(words), words)
        self._key_index = EditDistanceIndex(key for key in self._words_by_key if len(key) >= _MIN_FUZZY_KEY_LENGTH - 1)
        self._variants_by_key = _group_by_key(self.compute_phonetic_keys(list(variants)), variants)

    def compute_phonetic_keys(self, words: Sequence[str]) -> list[str]:
        """Return keys that are equal for words that differ only in accents, repeats or the spelling of a sound."""
        text = _COMBINING_ACCENT_PATTERN.sub("", unicodedata.normalize("NFD", "\n".join(words)))
        text = _REPEATED_CHARACTER_PATTERN.sub("", text)
        for pattern, sound in self._phonetic_rules:
            text = pattern.sub(sound, text)
        return _REPEATED_CHARACTER_PATTERN.sub("", text).split("\n") if words else []

    def generate_variants(self, word: str, phonetic_key: str) -> Iterable[str]:
        """Return the corrections of known misspellings with the same phonetic key: plzzz gets that of plz."""
        return [self._variants[variant] for variant in self._variants_by_key.get(phonetic_key, ()) if variant != word]

    def generate_rewrites(self, word: str, phonetic_key: str) -> Iterable[str]:
        """Rewrite the prefix or suffix of `word`, with and without its repeats, and correct the result."""
        rewritten_texts = []
        for form in dict.fromkeys((word, _REPEATED_CHARACTER_PATTERN.sub("", word))):
            for length in range(1, min(MAX_REWRITE_LENGTH, len(form)) + 1):
                for prefix in self._prefix_rewrites.get(form[:length], ()):
                    rewritten_texts.append(prefix + form[length:])
                for suffix in self._suffix_rewrites.get(form[-length:], ()):
                    rewritten_texts.append(form[:-length] + suffix)
        for text in rewritten_texts:
            norm = " ".join(
                part if part in self.ranks or part == word else self._variants.get(part, part)
                for part in text.split(" ")
            )
            if all(map(self.ranks.__contains__, norm.split(" "))):
                yield norm

    def generate_homophones(self, word: str, phonetic_key: str) -> Iterable[str]:
        """Return the most frequent standard words with the same phonetic key."""
        return self._words_by_key.get(phonetic_key, ())

    def generate_edits(self, word: str, phonetic_key: str) -> Iterable[str]:
        """Return the most frequent standard words whose phonetic key is one edit away."""
        keys = self._key_index.find_neighbors(phonetic_key) if len(phonetic_key) >= _MIN_FUZZY_KEY_LENGTH else ()
        groups = sorted(map(self._words_by_key.__getitem__, keys), key=lambda group: self.ranks[group[0]])
        group_count = _MAX_GROUP_SIZE + (phonetic_key not in self._words_by_key)
        return [norm for group in groups[:group_count] for norm in group[:2]]

    def generate_splits(self, word: str, phonetic_key: str) -> Iterable[str]:
        """Return the split into two standard words whose rarer word is most frequent, if there is one."""
        ranks = self.ranks
        boundaries = [index for index in range(1, len(word) - 1) if word[:index] in ranks and word[index:] in ranks]
        boundaries.sort(key=lambda index: max(ranks[word[:index]], ranks[word[index:]]))
        return [f"{word[:index]} {word[index:]}" for index in boundaries[:1]]


def _group_by_key(keys: Iterable[str], words: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """Keep the first `_MAX_GROUP_SIZE` words of each key, in tuples, which the garbage collector stops tracking."""
    groups: dict[str, tuple[str, ...]] = {}
    for key, word in zip(keys, words, strict=True):
        if len(group := groups.get(key, ())) < _MAX_GROUP_SIZE:
            groups[key] = (*group, word)
    return groups


def select_generators(
    generators: CandidateGenerators, names: Iterable[GeneratorName]
) -> dict[GeneratorName, CandidateGenerator]:
    """Return the generator for each of `names`, omitting those that exist only in training."""
    methods: dict[GeneratorName, CandidateGenerator] = {
        "variant": generators.generate_variants,
        "rewrite": generators.generate_rewrites,
        "sound": generators.generate_homophones,
        "edit": generators.generate_edits,
        "split": generators.generate_splits,
    }
    return {name: methods[name] for name in names if name in methods}


class Candidates(NamedTuple):
    """The candidates of several words, as parallel lists with one element per candidate.

    Attributes:
        words: The word that the candidate is for.
        norms: The candidate itself.
        generator_masks: The `GENERATOR_BITS` of the generators that produced it.
        group_starts: The index of each word's first candidate, which is the unchanged word.
    """

    words: list[str]
    norms: list[str]
    generator_masks: list[int]
    group_starts: Indices


def generate_candidates(
    words: Sequence[str],
    phonetic_keys: Sequence[str],
    get_generators: Callable[[str], Mapping[GeneratorName, CandidateGenerator]],
    is_allowed: Callable[[str, str], bool],
) -> Candidates:
    """Collect the distinct candidates of each word.

    Args:
        words: Lowercase words.
        phonetic_keys: The phonetic key of each word.
        get_generators: Returns the generators to run for a word.
        is_allowed: Takes a word and a candidate, and returns whether to keep the candidate.
    """
    source_words: list[str] = []
    norms: list[str] = []
    generator_masks: list[int] = []
    group_starts = []
    for word, phonetic_key in zip(words, phonetic_keys, strict=True):
        mask_by_norm = {word: 0}
        for name, generator in get_generators(word).items():
            for norm in generator(word, phonetic_key):
                if norm != word and is_allowed(word, norm):
                    mask_by_norm[norm] = mask_by_norm.get(norm, 0) | GENERATOR_BITS[name]
        group_starts.append(len(source_words))
        source_words += [word] * len(mask_by_norm)
        norms += mask_by_norm
        generator_masks += mask_by_norm.values()
    return Candidates(source_words, norms, generator_masks, np.array(group_starts, np.intp))


def compute_common_affix_lengths(word: str, norm: str) -> tuple[int, int]:
    """Return the length of the strings' common prefix, and of the common suffix of what remains."""
    prefix_length = Prefix.similarity(word, norm)
    return prefix_length, Postfix.similarity(word[prefix_length:], norm[prefix_length:])


def get_edit_keys(word: str, norm: str) -> tuple[str, str]:
    """Return two keys for the edit from `word` to `norm`: without and with its neighboring letters."""
    start, suffix_length = compute_common_affix_lengths(word, norm)
    end = len(word) - suffix_length
    replacement = norm[start : len(norm) - suffix_length]
    edit = f"{'' if start else '^'}{word[start:end]}>{replacement}{'' if suffix_length else '$'}"
    return edit, f"{word[start - 1 : start]}({edit}){word[end : end + 1]}"


class CandidateFeatureExtractor:
    """Computes the ranker's input features.

    Args:
        edit_counts: For each key of `get_edit_keys`: for how many labeled words that edit was correct, and for how
            many it was generated.
        variants: Maps a misspelling to its learned correction.
    """

    def __init__(self, edit_counts: Mapping[str, Sequence[int]], variants: Mapping[str, str]) -> None:
        self._edit_counts = edit_counts
        self._variants = variants
        self._variant_counts = Counter(variants.values())

    def extract_features(
        self, candidates: Candidates, word_statistics: Matrix, held_out_counts: NDArray[np.int64] | None = None
    ) -> Matrix:
        """Return one row of features per candidate.

        Args:
            candidates: The candidates of one or more words.
            word_statistics: The corpus statistics of each candidate norm.
            held_out_counts: In training, what each candidate's own label added to `edit_counts`. It is subtracted, so
                that the features do not leak the label.
        """
        group_sizes = np.diff(candidates.group_starts, append=len(candidates.words))
        original_indices = np.repeat(candidates.group_starts, group_sizes)
        is_original = original_indices == np.arange(len(original_indices))
        pair_rows = map(self._compute_pair_features, candidates.words, candidates.norms, strict=True)
        pair_features = np.array(list(pair_rows), np.float64)
        edit_counts, lengths, lcs_lengths = pair_features[:, :4], pair_features[:, 4:6], pair_features[:, 6:7]
        if held_out_counts is not None:
            edit_counts = np.maximum(edit_counts - np.tile(held_out_counts, 2), 0)
        shapes = [_compute_shape_features(candidates.words[start]) for start in candidates.group_starts.tolist()]
        columns = [
            is_original[:, None],
            np.array(candidates.generator_masks)[:, None] & np.array(list(GENERATOR_BITS.values())[1:]) > 0,
            word_statistics,
            word_statistics[original_indices],
            np.log1p(pair_features[:, 4:]),
            np.log1p(edit_counts[:, ::2]),
            np.log((edit_counts[:, ::2] + 0.1) / (edit_counts[:, 1::2] + 4)),
            lcs_lengths == lengths,
            lcs_lengths / lengths,
            np.repeat(np.array(shapes, np.float64), group_sizes, axis=0),
            np.repeat(np.log(group_sizes), group_sizes)[:, None],
        ]
        return np.hstack(columns)

    def _compute_pair_features(self, word: str, norm: str) -> tuple[float, ...]:
        if word == norm:
            return 0, 0, 0, 0, len(word), len(word), len(word), 0, 0, 0, 0, 0, 0
        edit_key, contextual_edit_key = get_edit_keys(word, norm)
        return (
            *self._edit_counts.get(edit_key, _UNSEEN_EDIT_COUNTS),
            *self._edit_counts.get(contextual_edit_key, _UNSEEN_EDIT_COUNTS),
            len(word),
            len(norm),
            LCSseq.similarity(word, norm),
            OSA.distance(word, norm),
            JaroWinkler.distance(word, norm),
            word[0] != norm[0],
            word[-1] != norm[-1],
            " " in norm,
            self._variant_counts.get(norm, 0) - (self._variants.get(word) == norm),
        )


def _compute_shape_features(word: str) -> tuple[float, ...]:
    is_elongated = bool(ELONGATION_PATTERN.search(word))
    return word.isalpha(), "'" in word, is_elongated, word[-1] == word[-2:-1], len(set(word)) / len(word)
