"""Word statistics for the spelling corrector, from unlabelled text and word lists. None depends on the labels."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from math import log10
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mentionflow.errors import SettingsError
from mentionflow.ml.lexicon import Hashes32, hash_words_32
from mentionflow.spelling.context import BOUNDARY_HASH, LOG_COUNT_SCALE, UNIGRAM_HASH, hash_bigrams
from mentionflow.spelling.ranker import WORD_STATISTICS_SCALE, is_correctable
from mentionflow.text.tokenizer import Tokenizer
from mentionflow.text.vocabulary import Vocabulary
from mentionflow.training.corpus.lexical import read_brown_clusters, read_spelling_dictionary
from mentionflow.training.datasets import DatasetLoader
from mentionflow.training.recipe import SpellingConfig
from mentionflow.training.trainers.spelling.examples import load_held_out_keys

_EDITED_SAMPLE_SIZE = 4000
_MIN_CASED_FORM_COUNT = 3
# The capitalization rates from which a word is a probable name, and a certain one.
PROBABLE_NAME_RATE, _CERTAIN_NAME_RATE = 0.6, 0.9


@dataclass
class SpellingStatistics:
    """Statistics keyed by lowercased word.

    Attributes:
        tokenizer: The model's tokenizer.
        source_frequencies: Occurrences per billion in posts, edited text, Brown clusters and each wordfreq list.
        log_frequencies: The vocabulary, most frequent first, with the log10 of its weighted mean frequency.
        cased_forms: How often each casing of a word occurs mid-sentence.
        gazetteer: The single-word names.
        brown_clusters: Each word's cluster bit string.
        dictionary: The normal forms that the recipe's `candidates` list for each word.
        ngram_arrays: The hashes and quantized log counts of unigrams and bigrams, as they are stored.
        edited_sample: A sample of the edited texts.
    """

    tokenizer: Tokenizer
    source_frequencies: list[dict[str, float]] = field(default_factory=list)
    log_frequencies: dict[str, float] = field(default_factory=dict)
    cased_forms: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    gazetteer: set[str] = field(default_factory=set)
    brown_clusters: dict[str, str] = field(default_factory=dict)
    dictionary: dict[str, list[str]] = field(default_factory=dict)
    ngram_arrays: dict[str, NDArray[Any]] = field(default_factory=dict)
    edited_sample: list[str] = field(default_factory=list)

    def compute_word_features(self, word: str) -> tuple[int, ...]:
        """Return quantized frequency, capitalization and gazetteer features. All are zero for an unknown word."""
        if word not in self.log_frequencies:
            return (0,) * (len(self.source_frequencies) + 3)
        by_source = (log10(1 + frequencies.get(word, 0)) for frequencies in self.source_frequencies)
        values = (*by_source, self.log_frequencies[word], self.get_capitalization_rate(word), word in self.gazetteer)
        return tuple(round(value * WORD_STATISTICS_SCALE) for value in values)

    def get_capitalization_rate(self, word: str) -> float:
        """Return the smoothed fraction of a word's mid-sentence occurrences that are not lowercase."""
        counts = self.cased_forms.get(word)
        return (counts.total() - counts[word]) / (counts.total() + 1) if counts else 0

    def find_names(self) -> tuple[list[str], list[str]]:
        """Return the most frequent casing of the probable names, and of the certain ones."""
        probable: list[str] = []
        certain: list[str] = []
        for word, counts in sorted(self.cased_forms.items()):
            ((form, count),) = counts.most_common(1)
            rate = self.get_capitalization_rate(word)
            if len(word) > 2 and count >= _MIN_CASED_FORM_COUNT and rate >= PROBABLE_NAME_RATE and form != word:
                (certain if rate >= _CERTAIN_NAME_RATE and not form.isupper() else probable).append(form)
        return probable, certain


def collect_spelling_statistics(config: SpellingConfig, loader: DatasetLoader) -> SpellingStatistics:
    """Collect the statistics from the datasets that `config` names, excluding its held-out posts.

    Raises:
        SettingsError: The datasets yield no vocabulary.
    """
    statistics = SpellingStatistics(loader.tokenizer)
    held_out = load_held_out_keys(config, loader)

    def load_texts(names: Sequence[str]) -> list[str]:
        documents = (document for name in names for document in loader.load_training_documents(name, "text"))
        return sorted({document.text for document in documents if document.compute_dedup_key() not in held_out})

    posts, edited_texts = load_texts(config.texts), load_texts(config.edited)
    statistics.edited_sample = edited_texts[:: len(edited_texts) // _EDITED_SAMPLE_SIZE + 1]
    ngram_hashes = [_count_texts(statistics, texts) for texts in (posts, edited_texts)]
    hashes, counts = np.unique(np.concatenate([np.zeros(1, np.uint32), *ngram_hashes]), return_counts=True)
    indices = np.sort(np.argsort(-counts, kind="stable")[: config.word_pairs])
    quantized = (np.log1p(counts[indices]) * LOG_COUNT_SCALE).round().clip(max=255).astype(np.uint8)
    statistics.ngram_arrays = {"pair_keys": hashes[indices], "pair_counts": quantized}

    cluster_word_counts = Counter[str]()
    for cluster, word, count in chain(*map(read_brown_clusters, loader.get_training_files(config.clusters))):
        statistics.brown_clusters[word], cluster_word_counts[word] = cluster, count
    statistics.source_frequencies.append(_scale_per_billion(cluster_word_counts))
    for language in config.wordfreq:
        frequencies = loader.load_word_frequencies(language)
        statistics.source_frequencies.append({word: frequency * 1e9 for word, frequency in frequencies.items()})
    for word, norm in chain(*map(read_spelling_dictionary, loader.get_training_files(config.candidates))):
        if norm:
            statistics.dictionary.setdefault(word, []).append(norm)
    names = chain.from_iterable(loader.load_gazetteers(config.names).values())
    statistics.gazetteer = {name.lower() for name in names if " " not in name}
    statistics.log_frequencies = _select_vocabulary(statistics, config)
    return statistics


def _select_vocabulary(statistics: SpellingStatistics, config: SpellingConfig) -> dict[str, float]:
    """Return the log frequencies of the `config.size` most frequent words, and of all gazetteer entries."""
    means = defaultdict(float, dict.fromkeys([*statistics.gazetteer, *statistics.dictionary], 10.0))
    weights = [float(bool(source)) for source in statistics.source_frequencies[:3]] + list(config.wordfreq.values())
    for frequencies, weight in zip(statistics.source_frequencies, weights, strict=True):
        for word, frequency in frequencies.items():
            means[word] += frequency * weight / sum(weights)
    eligible = (word for word in means if word.isalpha() or is_correctable(word))
    if not (words := sorted(eligible, key=lambda word: (-means[word], word))):
        raise SettingsError("[spelling] has no vocabulary. Set at least one of texts, edited, clusters and wordfreq.")
    selected = [*words[: config.size], *(word for word in words[config.size :] if word in statistics.gazetteer)]
    return {word: log10(1 + means[word]) for word in selected}


def _count_texts(statistics: SpellingStatistics, texts: Sequence[str]) -> Hashes32:
    """Add the frequencies and casings in `texts` to `statistics`, and return the hash of every unigram and bigram."""
    segments = Vocabulary(tokenizer=statistics.tokenizer).tokenize(texts).segments
    words, word_ids = segments.vocabulary.words, segments.word_ids
    is_lowercase = np.array([kind == "word" and form.islower() for form, kind in words], np.bool_)
    total_counts = np.bincount(word_ids, minlength=len(words)).tolist()
    mid_sentence_counts = np.bincount(word_ids[1:][is_lowercase[word_ids[:-1]]], minlength=len(words)).tolist()
    counts = Counter[str]()
    for (form, kind), count, mid_sentence_count in zip(words, total_counts, mid_sentence_counts, strict=True):
        if kind == "word":
            counts[form.lower()] += count
            if mid_sentence_count:
                statistics.cased_forms[form.lower()][form] += mid_sentence_count
    statistics.source_frequencies.append(_scale_per_billion(counts))
    hashes = np.insert(hash_words_32([form.lower() for form, _ in words])[word_ids], segments.offsets, BOUNDARY_HASH)
    return np.concatenate([hash_bigrams(hashes, UNIGRAM_HASH), hash_bigrams(hashes[:-1], hashes[1:])])


def _scale_per_billion(counts: Counter[str]) -> dict[str, float]:
    """Convert counts to occurrences per billion, with absolute discounting because singletons are unreliable."""
    scale = 1e9 / max(counts.total(), 1)
    return {word: (count - 0.95) * scale for word, count in counts.items()}
