"""Candidate generation: finds the token spans that match a catalog's surface forms, exactly or fuzzily."""

import re
from collections.abc import Iterator
from itertools import accumulate, compress, count, product
from operator import add
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from mentionflow.lang.resources import load_resource
from mentionflow.linking.catalog import MIN_FUZZY_TOKEN_LENGTH, Catalog, SurfaceForm, find_name_in_handle, fold_text
from mentionflow.linking.priors import WordPriors
from mentionflow.text.vocabulary import Indices, TokenBatch, TokenStrings, Vocabulary

_ELONGATION_PATTERN = re.compile(r"([^\W\d])\1{2,}")
_MAX_ELONGATION_COUNT = 4
_NON_WORD_KINDS = frozenset({"punct", "emoji", "emoticon", "email", "retweet"})
_JOINING_PUNCTUATION = frozenset("-‐‑–'")
_CLITICS = frozenset(load_resource("linking", "en")["clitics"])
_MAX_MATCH_TOKENS = 16
_MAX_CACHE_SIZE = 60_000
# The lexicon includes frequent misspellings. On its log scale, a gap of 10 is a factor of ten.
_MIN_MISSPELLING_FREQUENCY_GAP = 10
_MAX_MISSPELLING_FREQUENCY = 28
_COMMON_WORD_FREQUENCY_THRESHOLD = 40
# A key's class is 0 if it is empty, this value if it is a whole surface form, and otherwise 1.
_FULL_MATCH = 2


class MatchKeys(NamedTuple):
    """The match keys of a batch's tokens.

    Attributes:
        keys: One key for each token, empty if the token cannot be a word of a name.
        word_indices: The tokens with a non-empty key.
        full_match_indices: The tokens whose key is a whole surface form.
    """

    keys: list[str]
    word_indices: Indices
    full_match_indices: Indices


class CatalogMatch(NamedTuple):
    """A token span that matches a surface form. `end_token` is exclusive."""

    start_token: int
    end_token: int
    surface_form: SurfaceForm


class CatalogMatchColumns(NamedTuple):
    """A batch's matches, stored by column because a large catalog matches several words of every text."""

    start_tokens: list[int]
    end_tokens: list[int]
    surface_forms: list[SurfaceForm]


class _TokenIds(dict[TokenStrings, int]):
    """Assigns consecutive ids to tokens, and collects those whose keys have not been computed."""

    def __init__(self) -> None:
        self.pending_tokens: list[TokenStrings] = []

    def __missing__(self, token: TokenStrings) -> int:
        self.pending_tokens.append(token)
        return self.setdefault(token, len(self))


class MatchKeyEncoder:
    """Maps each token to its match key: its folded text, or the catalog term that it elongates or misspells.

    Keys are cached until the catalog changes.

    Args:
        catalog: The catalog whose terms are matched.
        priors: The word statistics of the texts' language. Without them a misspelling cannot be distinguished from
            a correct word, so fuzzy matching is off.
        infer_handles: Whether a handle that the catalog does not list may match a name that it contains.
    """

    def __init__(self, catalog: Catalog, priors: WordPriors | None, infer_handles: bool) -> None:
        self._catalog = catalog
        self._priors = priors
        self._infer_handles = infer_handles
        self._clear_cache()

    def encode(self, tokens: TokenBatch) -> MatchKeys:
        """Return the match keys of a batch's tokens."""
        if self._catalog_version != self._catalog.version or len(self._keys) > _MAX_CACHE_SIZE:
            self._clear_cache()
        cache_ids = self._get_cache_ids(tokens)
        try:
            self._cache_tokens(self._cache_ids.pending_tokens)
        except Exception:
            self._clear_cache()  # Otherwise the failing token stays pending and fails later batches too.
            raise
        self._cache_ids.pending_tokens.clear()
        key_classes = self._key_classes[cache_ids]
        keys = self._keys[cache_ids].tolist()
        return MatchKeys(keys, np.flatnonzero(key_classes), np.flatnonzero(key_classes == _FULL_MATCH))

    def _get_cache_ids(self, tokens: TokenBatch) -> Indices:
        """Translate the vocabulary's token ids with an array, since hashing every token would be slow."""
        vocabulary, token_ids = tokens.segments.vocabulary, tokens.token_ids
        id_map = self._id_maps.get(vocabulary, np.empty(0, np.intp))
        if len(id_map) <= (max_id := token_ids.max(initial=-1)):
            id_map = self._id_maps[vocabulary] = np.append(id_map, np.full(max_id + 1, -1))
        unmapped = np.flatnonzero(id_map[token_ids] < 0)
        id_map[token_ids[unmapped]] = [self._cache_ids[tokens.tokens[index]] for index in unmapped.tolist()]
        return id_map.take(token_ids)

    def _clear_cache(self) -> None:
        self._id_maps: WeakKeyDictionary[Vocabulary, Indices] = WeakKeyDictionary()
        self._catalog_version = self._catalog.version
        self._cache_ids = _TokenIds()
        self._keys, self._key_classes = np.empty(0, object), np.empty(0, np.int8)

    def _cache_tokens(self, tokens: list[TokenStrings]) -> None:
        if not tokens:
            return
        keys, terms = list(map(self._compute_key, tokens)), self._catalog.term_counts
        unmatched = [key for key in {*keys} if len(key) >= MIN_FUZZY_TOKEN_LENGTH and key not in terms]
        keys = list(map(self._find_fuzzy_matches(unmatched).get, keys, keys, strict=True))
        key_classes = [_FULL_MATCH if key in self._catalog.surface_forms else bool(key) for key in keys]
        self._keys = np.append(self._keys, np.array(keys, object))
        self._key_classes = np.append(self._key_classes, np.array(key_classes, np.int8))

    def _compute_key(self, token: TokenStrings) -> str:
        _, cleaned, norm, kind = token
        if kind == "handle":
            if cleaned.lower() in self._catalog.surface_forms:
                return cleaned.lower()
            return find_name_in_handle(cleaned, self._catalog.surface_forms) if self._infer_handles else ""
        if (kind in _NON_WORD_KINDS and cleaned != "&") or (kind == "url" and "/" in cleaned):
            return ""
        key = fold_text(cleaned.removeprefix("#") or cleaned)
        if _ELONGATION_PATTERN.search(key) and key not in self._catalog.term_counts:
            candidates = self._iter_collapsed_forms(key, fold_text(norm))
            return next(filter(self._catalog.term_counts.__contains__, candidates), key)
        return key

    def _iter_collapsed_forms(self, elongated: str, norm: str) -> Iterator[str]:
        """Yield `norm` and, unless that is a common word, `elongated` with each repeat shortened to 1 or 2 letters."""
        yield norm
        parts = _ELONGATION_PATTERN.split(elongated)
        is_common_word = (
            self._priors
            and norm != elongated
            and self._priors.get_frequencies([norm])[0] > _COMMON_WORD_FREQUENCY_THRESHOLD
        )
        if len(parts) <= 2 * _MAX_ELONGATION_COUNT + 1 and not is_common_word:
            choices = ([part, part * 2] if index % 2 else [part] for index, part in enumerate(parts))
            yield from map("".join, product(*choices))

    def _find_fuzzy_matches(self, words: list[str]) -> dict[str, str]:
        """Map each misspelled word to the most frequent catalog term at edit distance 1. Correct words are omitted."""
        if not (priors := self._priors):
            return {}
        frequencies = dict(zip(words, priors.get_frequencies(words), strict=True))
        pairs = [
            (word, term)
            for word in words
            if frequencies[word] <= _MAX_MISSPELLING_FREQUENCY and word.isalpha()
            for term in self._catalog.fuzzy_index.find_neighbors(word)
            if term != word + "s"  # Many brands are a surname followed by "s".
        ]
        term_frequencies = priors.get_frequencies([term for _, term in pairs])
        candidates = sorted(
            (term_frequency, term, word)
            for (word, term), term_frequency in zip(pairs, term_frequencies, strict=True)
            if not frequencies[word] or term_frequency - frequencies[word] >= _MIN_MISSPELLING_FREQUENCY_GAP
        )
        return {word: term for _, term, word in candidates if not (frequencies[word] and priors.has_inflections(word))}


def find_matches(catalog: Catalog, tokens: TokenBatch, match_keys: MatchKeys) -> CatalogMatchColumns:
    """Return every token span that matches a surface form of `catalog`, including overlapping spans."""
    keys, indices = match_keys.keys, match_keys.full_match_indices
    start_tokens = indices.tolist()
    surface_forms = [catalog.surface_forms[keys[index]][0] for index in start_tokens]
    matches = CatalogMatchColumns(start_tokens, (indices + 1).tolist(), surface_forms)
    for start_token, end_token, surface_form in _iter_multi_token_matches(catalog, tokens, match_keys):
        matches.start_tokens.append(start_token)
        matches.end_tokens.append(end_token)
        matches.surface_forms.append(surface_form)
    return matches


def _iter_multi_token_matches(catalog: Catalog, tokens: TokenBatch, match_keys: MatchKeys) -> Iterator[CatalogMatch]:
    keys, word_indices, _ = match_keys
    words = list(filter(None, keys))
    # For each token, whether it follows the previous token without whitespace.
    is_attached = b"\0" + (tokens.starts[1:] == tokens.ends[:-1]).tobytes() + b"\0"
    # The bigram lookup runs in C and eliminates nearly every start position.
    bigrams = map(add, words, words[1:], strict=False)
    for start_word in compress(count(), map(catalog.prefix_counts.__contains__, bigrams)):
        key, start_token = words[start_word], word_indices.item(start_word)
        for last_word in range(start_word + 1, min(start_word + _MAX_MATCH_TOKENS, len(words))):
            key += words[last_word]
            end_token = word_indices.item(last_word) + 1
            if (homonyms := catalog.surface_forms.get(key)) and _has_valid_boundaries(
                homonyms[0], tokens, keys, is_attached, range(start_token, end_token)
            ):
                yield CatalogMatch(start_token, end_token, homonyms[0])
            if not is_attached[end_token] and key not in catalog.prefix_counts:
                break


def _has_valid_boundaries(
    surface_form: SurfaceForm, tokens: TokenBatch, keys: list[str], is_attached: bytes, span: range
) -> bool:
    """Return whether `span` lies in one text and is separated as `surface_form` allows.

    Whitespace is allowed only between the form's words, and punctuation only if it joins words or the form has it.
    """
    word_offsets = {0, *accumulate(map(len, surface_form.words))}
    offset = 0
    for index in span:
        _, cleaned, _, kind = tokens.tokens[index]
        if not (is_attached[index] or offset in word_offsets) or kind == "handle":
            return False
        if not keys[index]:
            is_joining = is_attached[index] and (
                cleaned in _JOINING_PUNCTUATION or (cleaned == "." and len(keys[index - 1]) <= 2)
            )
            if not (is_joining or cleaned in surface_form.raw_text):
                return False
        elif cleaned.lower() in _CLITICS and len(surface_form.words) == 1:
            return False
        offset += len(keys[index])
    ends_in_detached_symbol = tokens.tokens[span[-1]][3] == "symbol" and not is_attached[span[-1]]
    return not ends_in_detached_symbol and span.stop <= tokens.offsets[tokens.offsets.searchsorted(span.start, "right")]
