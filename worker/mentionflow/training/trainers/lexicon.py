"""Training the word tables: the lexicon, the replacements, the casing of names and the code-switching frequencies."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mentionflow.errors import require_torch
from mentionflow.lang.code_switching import extract_words
from mentionflow.ml.lexicon import Lexicon, hash_words_32
from mentionflow.ml.weights import Weights
from mentionflow.text.cleaning import clean_text
from mentionflow.text.tokenizer import Tokenizer
from mentionflow.text.vocabulary import MAX_FORM_LENGTH
from mentionflow.training.corpus.lexical import read_spelling_dictionary
from mentionflow.training.datasets import DatasetLoader
from mentionflow.training.recipe import CodeSwitchingConfig, LexiconConfig, ReplacementsConfig
from mentionflow.training.trainers.word_counts import WordCounts, count_words, tokenize_to_forms

# Frequencies are stored as 10 * log10(occurrences per billion), so one bucket is a factor of ten.
_FREQUENCY_BUCKET_WIDTH = 10
# The interpolation weight of posts against wordfreq. They add slang, but also words of the other language.
_POST_FREQUENCY_WEIGHT = 0.3
_MAX_CODE_SWITCHING_WORDS = 80_000

_MIN_AGREEMENT = 0.75
# In the lexicon's unit of 10 * log10: a normal form must be ten times as frequent as its misspelling.
_MIN_FREQUENCY_MARGIN = 10
_WORD = re.compile(r"(?<![@/.\w])#?\w+(?:[&']\w+)*")


def train_lexicon(config: LexiconConfig, loader: DatasetLoader, seed: int) -> Weights:
    """Select the vocabulary, and compute its frequencies and, if `config.embeddings` is set, vectors and classes."""
    counts = count_words(config, loader)
    words, frequencies = _select_vocabulary(counts, config.size)
    classes: dict[str, NDArray[Any]] = {"frequency": frequencies // _FREQUENCY_BUCKET_WIDTH}
    codes, codebooks = np.zeros((len(words), 0), np.int32), np.zeros((0, 1, 1), np.float32)
    if config.embeddings:
        with require_torch("A lexicon with embeddings"):
            from mentionflow.training.trainers.word_vectors import train_word_vectors
        classes, codes, codebooks = train_word_vectors(words, frequencies, counts, config.embeddings, seed)
        loader.record_pretrained_models(config.embeddings)
    # On a hash collision, np.unique keeps the first word, which has the higher priority.
    hashes, indices = np.unique(hash_words_32(words), return_index=True)
    columns: dict[str, NDArray[Any]] = {
        "keys": hashes,
        "codes": codes[indices].astype(np.uint8),
        "classes": np.stack(list(classes.values()), axis=1)[indices].astype(np.uint16) + 1,
        "frequencies": frequencies[indices],
    }
    # Row 0 stands for unknown words.
    arrays = {name: np.concatenate([np.zeros_like(array[:1]), array]) for name, array in columns.items()}
    return Weights({"classes": list(classes)}, {**arrays, "codebooks": codebooks.astype(np.float16)})


def train_code_switching(language: str, config: CodeSwitchingConfig, loader: DatasetLoader) -> Weights:
    """Tabulate each word's log frequency in `language`, in `config.partner`, and at most in `config.others`."""
    languages = [language, config.partner]
    primary, secondary = (
        _interpolate_frequencies(loader.load_word_frequencies(code), config.texts.get(code, []), loader)
        for code in languages
    )
    others = [
        _interpolate_frequencies(loader.load_word_frequencies(code, "small"), [], loader) for code in config.others
    ]
    background = {word: max(other.get(word, 0) for other in others) for word in set().union(*others)}
    # Only the most frequent words of the other languages are needed: a word outside the table is evidence for them.
    priority = {word: max(primary.get(word, 0), secondary.get(word, 0)) for word in primary.keys() | secondary.keys()}
    priority |= {word: max(frequency / 50, priority.get(word, 0)) for word, frequency in background.items()}
    words = sorted(priority, key=lambda word: (-priority[word], word))[:_MAX_CODE_SWITCHING_WORDS]
    hashes, indices = np.unique(hash_words_32(words), return_index=True)
    columns = primary, secondary, background
    rows = [[_quantize_frequency(1e9 * column.get(word, 0)) for column in columns] for word in words]
    return Weights({"languages": languages}, {"keys": hashes, "frequencies": np.array(rows, np.uint8)[indices]})


def train_replacements(
    config: ReplacementsConfig, loader: DatasetLoader, lexicon: Lexicon
) -> dict[str, dict[str, str]]:
    """Return the content of replacements.json: `replacements` (word to normal form) and `names` (word to casing)."""

    def compute_margin(word: str, norm: str) -> int:
        frequencies = lexicon.frequencies[lexicon.get_indices([word, *norm.split()])].tolist()
        return int(min(frequencies[1:], default=0) - frequencies[0])

    texts = set(map(clean_text, loader.load_training_texts(config.texts)))
    posts = [_WORD.findall(text) for text in sorted(texts)]
    edited_texts = loader.load_training_texts(config.edited)
    edited_counts = Counter(word for text in edited_texts for word in _WORD.findall(text.lower()))
    post_counts = Counter(word for words in posts for word in words)
    norm_counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for word, norm in chain(*map(read_spelling_dictionary, loader.get_training_files(config.corpora))):
        norm_counts[word][norm] += 1
    # Candidate dictionaries are noisy. Accept an entry only if the word is mostly lowercase in posts, is much rarer
    # than its normal form, and has the same word class.
    word_classes = lexicon.classes[:, 0]  # Column 0 is the finest clustering.
    for word, norm in chain(*map(read_spelling_dictionary, loader.get_training_files(config.candidates))):
        word_id, norm_id = lexicon.get_indices([word, norm])
        if (
            word not in norm_counts
            and post_counts[word] > post_counts[word.title()]
            and compute_margin(word, norm) >= 2 * _MIN_FREQUENCY_MARGIN
            and word_classes[word_id] == word_classes[norm_id]
        ):
            norm_counts[word][norm] += 1

    replacements = {}
    edited_weight = sum(counts.total() for counts in norm_counts.values()) / max(edited_counts.total(), 1)
    for word, counts in sorted(norm_counts.items()):
        ((norm, count),) = counts.most_common(1)
        # An occurrence in edited text is evidence that the word is already standard.
        negative_count = counts.total() - count + edited_counts[word] * max(edited_weight, 1 / count)
        is_name = post_counts[word.title()] > max(post_counts[word], 2)
        # A single annotation may be an error or a style choice, so the word must also resemble a misspelling.
        is_supported = count > 1 or (
            compute_margin(word, norm) >= _MIN_FREQUENCY_MARGIN and SequenceMatcher(None, word, norm).ratio() > 0.7
        )
        is_consistent = norm not in ("", word) and count / (count + negative_count) >= _MIN_AGREEMENT
        if is_consistent and is_supported and _is_single_word(word, loader.tokenizer) and not is_name:
            replacements[word] = norm
    return {"replacements": replacements, "names": _find_canonical_casing(posts, config.particles)}


def _quantize_frequency(per_billion: float) -> int:
    return round(10 * math.log10(1 + per_billion))


def _select_vocabulary(counts: WordCounts, size: int) -> tuple[list[str], NDArray[np.uint8]]:
    """Return the `size` words with the highest frequency plus gazetteer bonus, and their quantized frequencies."""
    per_billion: defaultdict[str, float] = defaultdict(float)
    for counter in (counts.unigrams, counts.external):
        scale = 0.5e9 / max(counter.total(), 1)
        for word, count in counter.items():
            per_billion[word] += (count - 0.9) * scale  # Absolute discounting: singletons are unreliable.
    priority = dict(per_billion)
    for (_, position), counter in counts.in_gazetteers.items():
        # Small gazetteers get more weight, because they list only well-known names.
        weight = {"whole": 12, "joined": 2}.get(position, 6) * max(1, 30_000 / len(counter)) ** 0.7
        for word, count in counter.items():
            priority[word] = priority.get(word, 0) + weight * count
    eligible = (
        word for word in priority if 0 < len(word) <= MAX_FORM_LENGTH and word[0] != "<" and "/" not in word[1:]
    )
    words = sorted(eligible, key=lambda word: (-priority[word], word))[:size]
    return words, np.array([_quantize_frequency(per_billion[word]) for word in words], np.uint8)


def _interpolate_frequencies(
    list_frequencies: Mapping[str, float], datasets: Sequence[str], loader: DatasetLoader
) -> dict[str, float]:
    """Interpolate a frequency list with the relative frequencies in the posts of `datasets`."""
    texts = tokenize_to_forms(set(loader.load_training_texts(datasets)), loader.tokenizer)
    counts: Counter[str] = Counter()
    for form, count in Counter(form for forms in texts for form in forms).items():
        if not form.startswith("@"):
            counts.update(dict.fromkeys(extract_words(form), count))
    total = counts.total()
    frequencies = {word: _POST_FREQUENCY_WEIGHT * (count - 1) / total for word, count in counts.items() if count > 1}
    for form, frequency in list_frequencies.items():
        for word in extract_words(form):
            frequencies[word] = frequencies.get(word, 0) + (1 - _POST_FREQUENCY_WEIGHT * bool(total)) * frequency
    return frequencies


def _is_single_word(text: str, tokenizer: Tokenizer) -> bool:
    return [token.kind for token in tokenizer.tokenize(text)] == ["word"] and text not in tokenizer.contraction_parts


def _find_canonical_casing(posts: Sequence[Sequence[str]], particles: Sequence[str]) -> dict[str, str]:
    """Return the forms that `str.capitalize` would get wrong: BMW, iPhone, and New York for #newyork."""
    form_counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    hashtag_counts = Counter(word[1:].lower() for words in posts for word in words if word[0] == "#")
    for words in posts:
        if sum(word.isupper() for word in words) >= len(words) / 3:
            continue
        for index, word in enumerate(words):
            if word[0] != "#":
                form_counts[word.lower()][word] += 1
                for ngram in (words[index : index + 2], words[index : index + 3]):
                    is_title = len(ngram) > 1 and all(map(str.istitle, ngram))
                    if is_title and hashtag_counts[key := "".join(ngram).lower()] > 1:
                        form_counts[key][" ".join(ngram)] += 1
    canonical = {word: word for word in particles}
    for word, counts in sorted(form_counts.items()):
        # Lowercase is never canonical. Its count is a threshold, so that rare emphatic uppercase does not win.
        lowercase_count = counts.pop(word, 0)
        for form, count in counts.most_common(1):
            if form != word.capitalize() and count >= max(2, lowercase_count / 2):
                canonical[word] = form
    return canonical
