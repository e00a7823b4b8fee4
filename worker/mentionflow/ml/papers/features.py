"""The features of the optional CRF feature groups. Training and inference share this code.

A column is a per-word feature, possibly from a lookup table. A template depends on context: it combines columns, or
describes the whole segment, and gives each token a hash in a few array operations.
"""

import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby
from threading import Lock
from typing import Any, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from mentionflow.errors import SettingsError
from mentionflow.lang.resources import load_resource
from mentionflow.ml.features import POS_FEATURE, WINDOW_RADIUS, FeatureColumns
from mentionflow.ml.lexicon import find_keys
from mentionflow.ml.weights import Weights
from mentionflow.text.vocabulary import SHAPE_TABLE, EmojiWord, Indices, Segments, Word, compute_padded_indices

type Hashes64 = NDArray[np.uint64]

MAX_AFFIX_LENGTH = 9
MAX_TREEBANK_TAG_COUNT = 8
BROWN_PREFIX_LENGTHS = (4, 6, 8, 10, 12, 16)
_MAX_SENSE_COUNT = 12
_ABBREVIATION_PATTERN = re.compile(r"(?:[A-Z]\.?){2,}")
# The feature value of a word that is not in a table.
_OOV_VALUE = "none"

MAX_GAZETTEER_NAME_LENGTH = 6
MAX_NGRAM_LENGTH = 3
# The name of the table that a context feature reads, if it reads one.
TABLE_BY_CONTEXT_FEATURE = {"known_ngram": "ngrams", "listed_name": "names"}

_SYNTAX_FEATURES = ("relation", "depth")
# Maps each feature that depends on the segment to the per-word feature that it is computed from.
_CONTEXT_FEATURES = {
    "word_count": "word",
    "norm_count": "norm",
    "known_ngram": "word",
    "listed_name": "word",
    **dict.fromkeys(["language", *_SYNTAX_FEATURES], "kind"),
}
_MAX_REPEAT_COUNT = 4
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_PADDING_HASH = np.iinfo(np.uint64).max
_MAX_PARSE_DEPTH = 8
_UNUSED_SPACY_COMPONENTS = ["tagger", "morphologizer", "senter", "attribute_ruler", "lemmatizer", "ner"]

# The POS and NER taggers share one spaCy pipeline, and may run in different threads.
_parser_lock = Lock()

# A conjunction of terms. Each is a feature name and an offset from the token.
type FeatureTemplate = tuple[tuple[str, int], ...]


def hash_strings_64(values: Iterable[str]) -> Hashes64:
    """Return the 64-bit hash of each string."""
    return np.array([xxhash.xxh3_64_intdigest(value.encode(errors="replace")) for value in values], np.uint64)


@dataclass(frozen=True)
class HashedTable:
    """A read-only mapping from the hashes of words or n-grams to strings, such as cluster ids.

    Attributes:
        keys: The sorted hashes.
        codes: Indices into `values`: first that of a missing key, then that of each key.
        values: The distinct values. The first is the empty string.
    """

    keys: Hashes64
    codes: NDArray[np.uint32]
    values: list[str]

    @classmethod
    def from_hashes(cls, entries: Mapping[int, str]) -> Self:
        """Build a table from a mapping of hashes to values."""
        keys, values = sorted(entries), sorted({"", *entries.values()})
        code_by_value = {value: code for code, value in enumerate(values)}
        codes = [0, *(code_by_value[entries[key]] for key in keys)]
        return cls(np.array(keys, np.uint64), np.array(codes, np.uint32), values)

    @classmethod
    def from_words(cls, entries: Mapping[str, str]) -> Self:
        """Build a table from a mapping of words to values."""
        return cls.from_hashes(dict(zip(hash_strings_64(entries).tolist(), entries.values(), strict=True)))

    def get_codes(self, keys: Hashes64) -> NDArray[np.uint32]:
        """Return the index in `values` of each key's value, or 0 for a missing key."""
        return self.codes[find_keys(self.keys, keys)]

    def get_values(self, words: Iterable[str]) -> list[str]:
        """Return each word's value, or the empty string for a missing word."""
        return list(map(self.values.__getitem__, self.get_codes(hash_strings_64(words)).tolist()))


def add_tables(weights: Weights, tables: Mapping[str, HashedTable]) -> Weights:
    """Return a copy of `weights` that also stores `tables`."""
    header = {"tables": {name: table.values for name, table in tables.items()}} if tables else {}
    arrays = {f"{name}.{field}": getattr(table, field) for name, table in tables.items() for field in ("keys", "codes")}
    return Weights(weights.header | header, weights.arrays | arrays)


def read_tables(weights: Weights) -> dict[str, HashedTable]:
    """Return the tables that `add_tables` stored in `weights`."""
    return {
        name: HashedTable(weights.arrays[f"{name}.keys"], weights.arrays[f"{name}.codes"], values)
        for name, values in weights.header.get("tables", {}).items()
    }


def _is_punctuation_or_symbol(character: str) -> bool:
    return unicodedata.category(character)[0] in "PS"


def _classify_capitalization(form: str) -> str:
    if form.isupper():
        return "one" if len(form) == 1 else "all"
    return "first" if form.istitle() else "none" if form == form.lower() else "mixed"


def _make_binary_feature(predicate: Callable[[str], object]) -> Callable[[str], str]:
    return lambda form: "1" if predicate(form) else ""


def _get_prefix(length: int, form: str) -> str:
    return form[:length] if len(form) >= length else ""


def _get_suffix(length: int, form: str) -> str:
    return form[-length:] if len(form) >= length else ""


def _get_nth_tag(rank: int, tags: str) -> str:
    return "".join((tags or _OOV_VALUE).split()[rank : rank + 1])


def _get_cluster_prefix(length: int, cluster_path: str) -> str:
    return cluster_path[:length] or _OOV_VALUE


def _get_emoji_name(word: Word) -> str:
    return unicodedata.name(word.character, "") if isinstance(word, EmojiWord) else ""


# Model files store the feature names. An empty value means that the feature is inactive.
_FORM_FEATURES: dict[str, Callable[[str], str]] = {
    "form": str,
    "lower": str.lower,
    "capitals": _classify_capitalization,
    "long_shape": lambda form: form.translate(SHAPE_TABLE),
    "short_shape": lambda form: "".join(shape for shape, _ in groupby(form.translate(SHAPE_TABLE))),
    "is_title": _make_binary_feature(str.istitle),
    "is_upper": _make_binary_feature(str.isupper),
    "is_letters": _make_binary_feature(str.isalpha),
    "is_alphanumeric": _make_binary_feature(str.isalnum),
    "is_digits": _make_binary_feature(str.isdigit),
    "is_marks": _make_binary_feature(lambda form: all(map(_is_punctuation_or_symbol, form))),
    "is_long_marks": _make_binary_feature(lambda form: len(form) > 1 and all(map(_is_punctuation_or_symbol, form))),
    "is_abbreviation": _make_binary_feature(_ABBREVIATION_PATTERN.fullmatch),
    "has_dash": _make_binary_feature(lambda form: "-" in form),
    "has_digit": _make_binary_feature(lambda form: any(map(str.isdigit, form))),
    "has_mark": _make_binary_feature(lambda form: any(map(_is_punctuation_or_symbol, form))),
    **{f"start{length}": partial(_get_prefix, length) for length in range(1, MAX_AFFIX_LENGTH + 1)},
    **{f"end{length}": partial(_get_suffix, length) for length in range(1, MAX_AFFIX_LENGTH + 1)},
}
# For each feature: the name of the table that it reads, and the function from a word's table value to the feature's.
TABLE_FEATURES: dict[str, tuple[str, Callable[[str], str]]] = {
    "senses": ("wordnet", lambda count: str(min(int(count or 0), _MAX_SENSE_COUNT))),
    "word2vec": ("word2vec", lambda cluster: cluster or _OOV_VALUE),
    **{f"tag{rank + 1}": ("treebank", partial(_get_nth_tag, rank)) for rank in range(MAX_TREEBANK_TAG_COUNT)},
    **{f"brown{length}": ("brown", partial(_get_cluster_prefix, length)) for length in BROWN_PREFIX_LENGTHS},
}


def compute_optional_columns(
    names: Iterable[str],
    words: Sequence[Word],
    base_columns: Mapping[str, list[str]],
    tables: Mapping[str, HashedTable],
) -> dict[str, list[str]]:
    """Return the value of each named feature for each word.

    Args:
        names: Features that `FeatureExtractor` does not compute.
        words: The words to compute them for.
        base_columns: The features that `FeatureExtractor` computed for `words`.
        tables: The lookup tables of `TABLE_FEATURES`, by name.
    """
    # A plain dict, because creating a functools.cache per call would measurably slow down a single mention.
    values_by_table: dict[str, list[str]] = {}

    def compute_column(name: str) -> list[str]:
        if name in TABLE_FEATURES:
            table_name, convert_value = TABLE_FEATURES[name]
            if table_name not in values_by_table:
                values_by_table[table_name] = tables[table_name].get_values(base_columns["word"])
            return list(map(convert_value, values_by_table[table_name]))
        if name == "non_standard":
            return ["1" * (word != norm) for word, norm in zip(base_columns["word"], base_columns["norm"], strict=True)]
        if name == "emoji":
            return list(map(_get_emoji_name, words))
        if name == "emoji_gist":  # The first word of the Unicode name, such as SMILING or CRYING.
            return [_get_emoji_name(word).removeprefix("FACE WITH ").partition(" ")[0] for word in words]
        return [_FORM_FEATURES[name](form) for form, _ in words]

    return {name: compute_column(name) for name in names}


def _reset_parser_lock() -> None:
    """Replace the lock in a forked child, where the thread that may have held it does not exist."""
    global _parser_lock
    _parser_lock = Lock()


os.register_at_fork(after_in_child=_reset_parser_lock)


def is_word_template(template: FeatureTemplate) -> bool:
    """Return whether `template` depends on a single word, so that its weights can be cached per word."""
    return len(template) == 1 and template[0][0] not in _CONTEXT_FEATURES


def combine_hashes(left: Hashes64, right: Hashes64) -> Hashes64:
    """Return the hash of each ordered pair of hashes."""
    combined: Hashes64 = (left ^ (left >> np.uint64(29))) * _HASH_MULTIPLIER + right
    return combined


def hash_ngrams(word_hashes: Hashes64, offsets: Indices, max_length: int) -> Iterator[Hashes64]:
    """Yield, for n from 1 to `max_length`, the hash of the n-gram that ends at each token of the segments."""
    window, ngram_hashes = _SlidingWindow(offsets, max_length), np.zeros_like(word_hashes)
    for distance in range(max_length):
        ngram_hashes = combine_hashes(ngram_hashes, window.shift(word_hashes, -distance))
        yield ngram_hashes


class _SlidingWindow:
    """Reads each token's neighbors up to a distance of `radius`, without crossing a segment boundary."""

    def __init__(self, offsets: Indices, radius: int) -> None:
        self._padded_indices, self._padded_length = compute_padded_indices(offsets, radius)

    def shift(self, hashes: Hashes64, offset: int) -> Hashes64:
        if not offset:
            return hashes
        padded_hashes = np.full(self._padded_length, _PADDING_HASH, np.uint64)
        padded_hashes[self._padded_indices] = hashes
        return padded_hashes[self._padded_indices + offset]


class ContextFeatureHasher:
    """Hashes the value of each of `templates` at each token.

    Attributes:
        parser: The dependency parser, or None if no template uses a syntax feature.

    Raises:
        SettingsError: A template needs a code-switching model or a spaCy model that is not available.
    """

    def __init__(self, columns: FeatureColumns, templates: Sequence[FeatureTemplate]) -> None:
        names = {name for template in templates for name, _ in template}
        if "language" in names and not columns.code_switching:
            raise SettingsError("The feature group language needs a code-switching model. Add [mixing] to the recipe.")
        self.parser = DependencyParser(columns.language) if names.intersection(_SYNTAX_FEATURES) else None
        self._columns = columns
        self._templates = templates
        self._seeds = hash_strings_64(" ".join(f"{name}{offset:+}" for name, offset in terms) for terms in templates)
        word_feature_names = {"kind", *(_CONTEXT_FEATURES.get(name, name) for name in names)} - {POS_FEATURE}
        self._word_feature_names = sorted(word_feature_names)

    def compute_keys(self, segments: Segments, pos_tags: Indices) -> Hashes64:
        """Return the hashes, of shape (templates, tokens). `pos_tags` has each token's index in `UNIVERSAL_POS`."""
        get_column, window = (
            self._make_column_getter(segments, pos_tags),
            _SlidingWindow(segments.offsets, WINDOW_RADIUS),
        )
        get_term = cache(lambda name, offset: window.shift(get_column(name), offset))
        keys = np.repeat(self._seeds[:, None], len(segments.word_ids), axis=1)
        for row, template in zip(keys, self._templates, strict=True):
            for name, offset in template:
                row[:] = combine_hashes(row, get_term(name, offset))
        return keys

    def _hash_word_features(self, words: Sequence[Word]) -> Hashes64:
        columns = self._columns.compute_columns(self._word_feature_names, words)
        return np.stack(list(map(hash_strings_64, columns.values())), axis=1)

    def _make_column_getter(self, segments: Segments, pos_tags: Indices) -> Callable[[str], Hashes64]:
        word_hashes = segments.vocabulary.get_cached_table(self._hash_word_features).take(segments.word_ids, axis=0)
        columns: dict[str, NDArray[Any]] = dict(zip(self._word_feature_names, word_hashes.T, strict=True))
        columns[POS_FEATURE] = pos_tags
        if self.parser:
            relations, depths = self.parser.parse(segments.to_sequences())
            columns |= {"relation": hash_strings_64(relations), "depth": np.array(depths)}

        @cache
        def get_column(name: str) -> Hashes64:
            if name in columns:
                return columns[name].astype(np.uint64)
            return self._compute_context_column(name, columns[_CONTEXT_FEATURES[name]], segments).astype(np.uint64)

        return get_column

    def _compute_context_column(self, name: str, word_hashes: Hashes64, segments: Segments) -> NDArray[Any]:
        if name == "known_ngram":
            ngram_hashes = hash_ngrams(word_hashes, segments.offsets, MAX_NGRAM_LENGTH)
            return np.asarray(sum(map(self._columns.tables["ngrams"].get_codes, ngram_hashes)))
        if name == "listed_name":
            return self._match_gazetteers(word_hashes, segments.offsets)
        if name == "language" and (code_switching := self._columns.code_switching):
            texts = ([(form, form, form, kind) for form, kind in words] for words in segments.to_sequences())
            languages = (language for tokens in texts for language in code_switching.predict_token_languages(tokens))
            return np.array([language == code_switching.primary_language for language in languages])
        # word_count and norm_count: how often each token's value occurs in its segment.
        segment_ids = np.repeat(np.arange(len(segments.offsets) - 1, dtype=np.uint64), np.diff(segments.offsets))
        _, inverse, counts = np.unique(
            combine_hashes(word_hashes, segment_ids), return_inverse=True, return_counts=True
        )
        return counts[inverse].clip(max=_MAX_REPEAT_COUNT)

    def _match_gazetteers(self, word_hashes: Hashes64, offsets: Indices) -> Indices:
        """Encode, for the longest name over each token, its gazetteers and whether the token is U, B or I in it."""
        values = np.zeros(len(word_hashes), np.intp)
        for length, ngram_hashes in enumerate(hash_ngrams(word_hashes, offsets, MAX_GAZETTEER_NAME_LENGTH), 1):
            codes = self._columns.tables["names"].get_codes(ngram_hashes)
            last_tokens = np.flatnonzero(codes)
            for distance in range(length):
                values[last_tokens - distance] = 3 * codes[last_tokens] + (length > 1) + (distance < length - 1)
        return values


class DependencyParser:
    """spaCy's dependency parser for `language`. It requires the `methods` extra, and takes milliseconds per text.

    Raises:
        SettingsError: spaCy or its model for `language` is not installed.
    """

    def __init__(self, language: str) -> None:
        self._nlp = _load_spacy_model(load_resource("parser", language).get("spacy_model", f"{language}_core_news_sm"))

    def parse(self, sequences: Sequence[Sequence[Word]]) -> tuple[list[str], list[int]]:
        """Return every word's dependency relation, and its distance from the root."""
        from spacy.tokens import Doc

        docs = (Doc(self._nlp.vocab, words=[form for form, _ in words]) for words in sequences)
        # Outside a memory zone, spaCy's vocabulary grows without bound.
        with _parser_lock, self._nlp.memory_zone():
            tokens = [token for doc in self._nlp.pipe(docs) for token in doc]
            depths = [min(len(list(token.ancestors)), _MAX_PARSE_DEPTH) for token in tokens]
            return [token.dep_ for token in tokens], depths


@cache
def _load_spacy_model(name: str) -> Any:
    try:
        import spacy

        return spacy.load(name, exclude=_UNUSED_SPACY_COMPONENTS)
    except (ModuleNotFoundError, OSError) as error:
        raise SettingsError(
            f"The feature group syntax needs spaCy and its model {name}. "
            f'In the checkout, run: pip install ".[methods]" && python -m spacy download {name}'
        ) from error
