"""Candidate generation and context-free candidate features, with the resources that only training has."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from math import log1p
from typing import Any

import numpy as np
from rapidfuzz.distance import Prefix

from mentionflow.ml.lexicon import hash_words_32
from mentionflow.spelling.candidates import (
    GENERATOR_BITS,
    MAX_REWRITE_LENGTH,
    CandidateFeatureExtractor,
    CandidateGenerator,
    CandidateGenerators,
    Candidates,
    GeneratorName,
    Matrix,
    compute_common_affix_lengths,
    generate_candidates,
    get_edit_keys,
    select_generators,
)
from mentionflow.spelling.context import ContextFeatureExtractor, hash_bigrams
from mentionflow.spelling.ranker import WORD_STATISTICS_SCALE, get_max_rank, is_allowed_norm, is_correctable
from mentionflow.training.recipe import SpellingConfig
from mentionflow.training.trainers.spelling.examples import NormCounts
from mentionflow.training.trainers.spelling.statistics import PROBABLE_NAME_RATE, SpellingStatistics

_NO_COUNTS = Counter[str]()
_MIN_REWRITE_COUNT = 3
_MIN_EDIT_COUNT = 6
# In log10: how much rarer than the word an unlabelled candidate may be.
_MAX_FREQUENCY_DROP = 0.3


class CandidateFeaturizer:
    """Generates candidates and their features. Features are leave-one-out: a word's own label never affects them.

    Attributes:
        standard_words: The words that can be corrections, most frequent first.
        standard_features: Their word features, followed by a row of zeros for all other words.
        labelled_candidates: The candidates of all labelled words.
    """

    def __init__(self, config: SpellingConfig, statistics: SpellingStatistics, norm_counts: NormCounts) -> None:
        self._config, self._statistics, self._norm_counts = config, statistics, norm_counts
        self._blocklist = frozenset(config.never)
        majority_norms = {word: counts.most_common(1)[0][0] for word, counts in sorted(norm_counts.items())}
        self._variants = {word: norm for word, norm in majority_norms.items() if norm != word}
        # A word that the corpus usually corrects, and never uses as a correction, is not standard.
        misspellings = {word for word in self._variants if norm_counts[word].total() > 1} - {*majority_norms.values()}
        standard_words = [word for word in statistics.log_frequencies if word not in misspellings]
        self.standard_words = standard_words[: config.standard]
        self._rewrites = _extract_affix_rewrites(self._variants)
        self._generators = CandidateGenerators(self.standard_words, config.sounds, self._variants, self._rewrites)
        self._get_word_features = cache(statistics.compute_word_features)
        self.standard_features = np.array(list(map(self._get_word_features, [*self.standard_words, ""])), np.uint8)
        self._context = ContextFeatureExtractor(statistics.ngram_arrays)

        self._corrected_by_cluster, self._labelled_by_cluster = Counter[str](), Counter[str]()
        for word in majority_norms:
            if (cluster := statistics.brown_clusters.get(word)) is not None:
                self._labelled_by_cluster[cluster] += 1
                self._corrected_by_cluster[cluster] += word in self._variants

        lookups: dict[GeneratorName, CandidateGenerator] = {
            "learned": self._get_labelled_norms,
            "listed": self._get_listed_norms,
        }
        generators = lookups | select_generators(self._generators, config.proposers)
        self._known_word_generators = {name: generators[name] for name in config.proposers}
        self._unseen_word_generators = {
            name: generators[name] for name in config.proposers if name in ("learned", *config.unseen)
        }
        self.labelled_candidates = self.generate_candidates(sorted(norm_counts))
        self._edit_counts = self._count_edits()
        self._extractor = CandidateFeatureExtractor(self._edit_counts, self._variants)

    def export_header(self) -> dict[str, Any]:
        """Return the header entries that inference needs to generate and featurize candidates for unseen words."""
        return {
            "standard": len(self.standard_words),
            "sounds": self._config.sounds,
            "never": self._config.never,
            "unseen": list(self._unseen_word_generators),
            "variants": self._variants,
            "rewrites": self._rewrites,
            "edits": self._edit_counts,
        }

    def generate_candidates(self, words: Sequence[str]) -> Candidates:
        """Return the candidates of each word, the first of which is the word itself."""
        return generate_candidates(
            words, self._generators.compute_phonetic_keys(words), self._select_generators, self._is_acceptable
        )

    def extract_features(self, candidates: Candidates) -> Matrix:
        """Return one feature row per candidate, without the features of `extract_count_features`."""
        ranks = self._generators.ranks
        word_features = self.standard_features[[get_max_rank(norm, ranks) for norm in candidates.norms]]
        word_features[candidates.group_starts] = [
            self._get_word_features(candidates.words[row]) for row in candidates.group_starts.tolist()
        ]
        contributions = map(
            self._get_edit_contribution, candidates.words, candidates.norms, candidates.generator_masks, strict=True
        )
        features = self._extractor.extract_features(
            candidates, word_features / WORD_STATISTICS_SCALE, np.array(list(contributions))
        )
        cluster_features = list(map(self._compute_cluster_features, candidates.words, candidates.norms, strict=True))
        return np.column_stack([features, np.array(cluster_features), self._get_split_bigram_counts(candidates)])

    def _select_generators(self, word: str) -> Mapping[GeneratorName, CandidateGenerator]:
        statistics = self._statistics
        is_known = word in statistics.log_frequencies
        is_name = word in statistics.gazetteer or statistics.get_capitalization_rate(word) >= PROBABLE_NAME_RATE
        if not is_correctable(word) or (is_name and is_known):
            # Restoring diacritics is allowed, because it does not turn a name into a different word.
            return {"learned": self._get_labelled_norms, "sound": self._restore_diacritics}
        return self._known_word_generators if is_known else self._unseen_word_generators

    def _is_acceptable(self, word: str, norm: str) -> bool:
        frequencies = self._statistics.log_frequencies
        is_frequent = frequencies.get(norm, 9) >= frequencies.get(word, 0) - _MAX_FREQUENCY_DROP
        return (is_frequent or norm in self._norm_counts.get(word, ())) and is_allowed_norm(norm, self._blocklist)

    def _get_labelled_norms(self, word: str, phonetic_key: str) -> Iterable[str]:
        return self._norm_counts.get(word, ())

    def _get_listed_norms(self, word: str, phonetic_key: str) -> Iterable[str]:
        return self._statistics.dictionary.get(word, ())

    def _restore_diacritics(self, word: str, phonetic_key: str) -> Iterable[str]:
        homophones = self._generators.generate_homophones(word, phonetic_key)
        return [other for other in homophones if word.isascii() and not other.isascii() and len(other) == len(word)]

    def _get_edit_contribution(self, word: str, norm: str, generator_mask: int) -> tuple[int, int]:
        """Return what this candidate adds to its edits' counts of correct and of generated candidates: 0 or 1 each."""
        is_counted = word in self._norm_counts and generator_mask > GENERATOR_BITS["learned"]
        return is_counted and self._variants.get(word) == norm, is_counted

    def _count_edits(self) -> dict[str, tuple[int, int]]:
        correct, generated = Counter[str](), Counter[str]()
        for word, norm, generator_mask in zip(*self.labelled_candidates[:3], strict=True):
            is_correct, is_counted = self._get_edit_contribution(word, norm, generator_mask)
            for edit in get_edit_keys(word, norm) if is_counted else ():
                correct[edit] += is_correct
                generated[edit] += 1
        return {
            edit: (correct[edit], count)
            for edit, count in generated.items()
            if correct[edit] or count >= _MIN_EDIT_COUNT
        }

    def _compute_cluster_features(self, word: str, norm: str) -> tuple[float, ...]:
        cluster = self._statistics.brown_clusters.get(word)
        if cluster is None or word not in self._statistics.log_frequencies:
            return 0, 0, 0, 0
        norm_cluster = self._statistics.brown_clusters.get(norm, "")
        corrected_count = self._corrected_by_cluster[cluster] - (word in self._variants)
        labelled_count = self._labelled_by_cluster[cluster] - (word in self._norm_counts)
        similarity = Prefix.similarity(cluster, norm_cluster) / len(cluster)
        return cluster == norm_cluster, similarity, corrected_count / (labelled_count + 1), log1p(corrected_count)

    def _get_split_bigram_counts(self, candidates: Candidates) -> Matrix:
        """Return the log count of the first bigram of each multiword candidate, and 0 for other candidates."""
        counts = np.zeros(len(candidates.words))
        known = self._statistics.log_frequencies
        rows = [row for row, norm in enumerate(candidates.norms) if " " in norm and candidates.words[row] in known]
        hashes = hash_words_32([word for row in rows for word in candidates.norms[row].split(" ")[:2]])
        counts[rows] = self._context.get_log_counts(hash_bigrams(hashes[::2], hashes[1::2]))
        return counts


def extract_count_features(candidates: Candidates, norm_counts: NormCounts) -> Matrix:
    """Return features of how often each candidate is its word's label in `norm_counts`."""
    counters = (norm_counts.get(word, _NO_COUNTS) for word in candidates.words)
    rows = [(counts[norm], counts.total()) for counts, norm in zip(counters, candidates.norms, strict=True)]
    count, total = np.array(rows, np.float64).T
    return np.column_stack([np.log1p(count), np.log1p(total - count), count / (total + 0.5), count > 0, total > 0])


def _extract_affix_rewrites(variants: Mapping[str, str]) -> dict[str, list[str]]:
    """Return the prefix and suffix rewrites that several words share, such as `in$` to `ing`."""
    counts = Counter[tuple[str, str]]()
    for word, norm in variants.items():
        prefix_length = min(compute_common_affix_lengths(word, norm)[0], len(word) - 1)
        suffix_length = min(compute_common_affix_lengths(word[::-1], norm[::-1])[0], len(word) - 1)
        if prefix_length and len(word) - prefix_length <= MAX_REWRITE_LENGTH:
            counts[word[prefix_length:] + "$", norm[prefix_length:]] += 1
        if suffix_length and len(word) - suffix_length <= MAX_REWRITE_LENGTH:
            counts["^" + word[:-suffix_length], norm[:-suffix_length]] += 1
    rewrites: dict[str, list[str]] = {}
    for (affix, replacement), count in counts.most_common():
        if count >= _MIN_REWRITE_COUNT:
            rewrites.setdefault(affix, []).append(replacement)
    return rewrites
