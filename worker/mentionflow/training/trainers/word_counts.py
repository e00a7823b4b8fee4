"""Corpus statistics for the lexicon, from unlabelled posts, gazetteers, Brown clusters and frequency lists."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from mentionflow.text.tokenizer import Tokenizer
from mentionflow.text.vocabulary import Vocabulary
from mentionflow.training.corpus.lexical import read_brown_clusters
from mentionflow.training.datasets import DatasetLoader
from mentionflow.training.recipe import LexiconConfig

# Relative frequencies from wordfreq are converted to counts in a corpus of this many tokens.
_WORDFREQ_TOKEN_COUNT = 1e9


@dataclass
class WordCounts:
    """Statistics keyed by lowercased word.

    Attributes:
        unigrams: Occurrences in the texts.
        bigrams: Occurrences of adjacent words. An empty string marks the start or end of a text.
        mid_sentence: Occurrences after a lowercase word.
        capitalized: The mid-sentence occurrences that are not lowercase.
        uppercase: The mid-sentence occurrences that are all uppercase.
        in_gazetteers: Occurrences in names, by gazetteer type and position (whole, joined, first or later).
        external: Counts from the Brown cluster files and from wordfreq.
        brown_clusters: Each word's cluster bit string.
    """

    unigrams: Counter[str] = field(default_factory=Counter)
    bigrams: Counter[tuple[str, str]] = field(default_factory=Counter)
    mid_sentence: Counter[str] = field(default_factory=Counter)
    capitalized: Counter[str] = field(default_factory=Counter)
    uppercase: Counter[str] = field(default_factory=Counter)
    in_gazetteers: dict[tuple[str, str], Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    external: Counter[str] = field(default_factory=Counter)
    brown_clusters: dict[str, str] = field(default_factory=dict)


def count_words(config: LexiconConfig, loader: DatasetLoader) -> WordCounts:
    """Collect the statistics from the datasets that `config` names."""
    counts = WordCounts()
    _count_texts(counts, tokenize_to_forms(set(loader.load_training_texts(config.texts)), loader.tokenizer))
    _count_gazetteers(counts, loader.load_gazetteers(config.names), loader.tokenizer)
    for path in loader.get_training_files(config.clusters):
        for cluster, word, count in read_brown_clusters(path):
            counts.brown_clusters[word], counts.external[word] = cluster, count
    for language, weight in config.wordfreq.items():
        frequencies = loader.load_word_frequencies(language)
        counts.external.update(
            {word: round(weight * frequency * _WORDFREQ_TOKEN_COUNT) for word, frequency in frequencies.items()}
        )
    return counts


def tokenize_to_forms(texts: Iterable[str], tokenizer: Tokenizer) -> list[list[str]]:
    """Return the token forms of each text, without a leading #. The texts are sorted, for determinism."""
    tokens = Vocabulary(tokenizer=tokenizer).tokenize(sorted(texts))
    forms = [form.removeprefix("#") for form, _ in tokens.segments.vocabulary.words]
    word_ids = tokens.segments.word_ids
    return [[forms[word_id] for word_id in word_ids[start:end]] for start, end in pairwise(tokens.offsets)]


def _count_texts(counts: WordCounts, texts: Iterable[Sequence[str]]) -> None:
    for forms in texts:
        counts.bigrams.update(pairwise(["", *map(str.lower, forms), ""]))
        counts.unigrams.update(form.lower() for form in forms)
        # Case is informative only after a lowercase word, which rules out sentence starts and headlines.
        mid_sentence = [form for previous, form in pairwise(forms) if previous.islower() and previous.isalpha()]
        counts.mid_sentence.update(form.lower() for form in mid_sentence)
        counts.capitalized.update(form.lower() for form in mid_sentence if not form.islower())
        counts.uppercase.update(form.lower() for form in mid_sentence if form.isupper())


def _count_gazetteers(counts: WordCounts, gazetteers: Mapping[str, Sequence[str]], tokenizer: Tokenizer) -> None:
    for name_type, names in gazetteers.items():
        for forms in tokenize_to_forms({name.lower() for name in names}, tokenizer):
            if 0 < len(forms) <= 2:  # A two-word name is also counted concatenated, as in a hashtag.
                counts.in_gazetteers[name_type, "whole" if len(forms) == 1 else "joined"]["".join(forms)] += 3
            if len(forms) > 1:
                counts.in_gazetteers[name_type, "first"][forms[0]] += 1
                counts.in_gazetteers[name_type, "later"].update(forms[1:])
