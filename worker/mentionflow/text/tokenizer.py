"""A tokenizer for social media text that follows the Universal Dependencies conventions.

A chunk is a maximal sequence of non-whitespace characters. No token contains whitespace, so each chunk is tokenized
independently and the result can be cached.
"""

import re
from functools import cache, lru_cache
from typing import NamedTuple

from mentionflow.text.cleaning import clean_text, clean_with_offsets
from mentionflow.text.patterns import ENGLISH_RULES, TokenRules, build_alternation, compile_token_pattern

_CHUNK_PATTERN = re.compile(r"\S+")
_KIND_BY_PREFIX = {"@": "handle", "#": "hashtag"}
_SUFFIX_REGEX = '[.,!?:;)"”…\u2600-\u2767\U0001f300-\U0001faff\ufe0f]{0,8}'
_SIMPLE_URL_PATTERN = re.compile(r"https?://[\w./?=%#-]*[A-Za-z0-9/]", re.ASCII)
# The letters of Latin-1 and Latin Extended-A, none of which needs cleaning. An initial x may start the emoticon xD.
_LATIN_WORD_PATTERN = re.compile("[A-WYZa-wyzÀ-ÖØ-öø-ž][A-Za-zÀ-ÖØ-öø-ž]*+")


class TokenSpan(NamedTuple):
    """A token's character offsets in the original text, its clean text, and its kind (one of `TOKEN_KINDS`)."""

    start: int
    end: int
    clean_text: str
    kind: str


# The fields of `TokenSpan` as a plain tuple, which is faster to create.
type TokenSpanTuple = tuple[int, int, str, str]


class Tokenizer:
    """Splits text into tokens according to one language's rules. Use `get_tokenizer` to share instances.

    Attributes:
        contraction_parts: The tokens that the rules' contractions are split into, such as "gon" and "na".
    """

    def __init__(self, rules: TokenRules) -> None:
        self._token_pattern = compile_token_pattern(rules)
        # Fast path: most chunks are one word, handle or hashtag, with optional punctuation or emoji around it.
        word = rf"(?![xX]D|{build_alternation(rules.abbreviations)}\.)[A-Za-z]{{2,}}+[A-Za-z0-9]*+(?:'[a-z]++)?"
        self._simple_chunk_pattern = re.compile(rf"""([("“]?)([@#][A-Za-z][A-Za-z0-9_]*+|{word})({_SUFFIX_REGEX})""")
        self._clitic_pattern = re.compile(rf"(?<=\w){build_alternation(rules.clitics)}$")
        self._max_clitic_length = max(map(len, rules.clitics), default=0)
        self._contractions = {re.sub("[+']", "", rule): rule.split("+") for rule in rules.contractions}
        self.contraction_parts = frozenset(part for parts in self._contractions.values() for part in parts)
        self._tokenize_suffix = lru_cache(4096)(self.tokenize_chunk_slow_path)

    def tokenize(self, text: str) -> list[TokenSpan]:
        """Tokenize one text. `Vocabulary.tokenize` gives the same tokens for a batch, and is faster."""
        return [
            TokenSpan(chunk.start() + start, chunk.start() + end, cleaned, kind)
            for chunk in _CHUNK_PATTERN.finditer(text)
            for start, end, cleaned, kind in self.tokenize_chunk(chunk[0])
        ]

    def tokenize_chunk(self, chunk: str) -> list[TokenSpanTuple]:
        """Tokenize a string without whitespace. Offsets are relative to `chunk`."""
        if chunk.isalpha() and (chunk[0] not in "xX" if chunk.isascii() else _LATIN_WORD_PATTERN.fullmatch(chunk)):
            return self._split_word(chunk, 0)
        if not (match := self._simple_chunk_pattern.fullmatch(chunk.replace("’", "'"))):
            if _SIMPLE_URL_PATTERN.fullmatch(chunk):
                return [(0, len(chunk), chunk, "url")]
            return self.tokenize_chunk_slow_path(chunk)
        prefix, body, suffix = match.groups()
        start, end = match.span(2)
        spans = [(start, end, body, kind)] if (kind := _KIND_BY_PREFIX.get(body[0])) else self._split_word(body, start)
        if prefix:
            spans.insert(0, (0, 1, prefix, "punct"))
        for suffix_start, suffix_end, cleaned, kind in self._tokenize_suffix(suffix):
            spans.append((end + suffix_start, end + suffix_end, cleaned, kind))
        return spans

    def tokenize_chunk_slow_path(self, chunk: str) -> list[TokenSpanTuple]:
        """Tokenize a chunk with the full pattern. The fast paths of `tokenize_chunk` must give the same result."""
        if clean_text(chunk) == chunk:
            return self._tokenize_clean_chunk(chunk)
        clean_chunk, starts, ends = clean_with_offsets(chunk)
        spans: list[TokenSpanTuple] = []
        for start, end, cleaned, kind in self._tokenize_clean_chunk(clean_chunk):
            if spans and starts[start] < spans[-1][1]:
                # One HTML entity decoded to several tokens. Merge them, because token offsets must not overlap.
                previous_start, _, previous_text, previous_kind = spans.pop()
                spans.append((previous_start, ends[end - 1], previous_text + cleaned, previous_kind))
            else:
                spans.append((starts[start], ends[end - 1], cleaned, kind))
        return spans

    def _tokenize_clean_chunk(self, chunk: str) -> list[TokenSpanTuple]:
        spans = []
        for match in self._token_pattern.finditer(chunk):
            kind = match.lastgroup or "symbol"
            spans += self._split_word(match[0], match.start()) if kind == "word" else [(*match.span(), match[0], kind)]
        return spans

    def _split_word(self, word: str, start: int) -> list[TokenSpanTuple]:
        if parts := self._contractions.get(word.lower()):
            boundary = len(parts[0])
            suffix = parts[1].upper() if word.isupper() else parts[1]
        elif "'" in word and (clitic := self._clitic_pattern.search(word, max(len(word) - self._max_clitic_length, 1))):
            boundary, suffix = clitic.start(), clitic[0]
        else:
            return [(start, start + len(word), word, "retweet" if word == "RT" else "word")]
        middle = start + boundary
        return [(start, middle, word[:boundary], "word"), (middle, start + len(word), suffix, "word")]


@cache
def get_tokenizer(rules: TokenRules) -> Tokenizer:
    """Return the shared tokenizer for `rules`. It is cached, because compiling its patterns is slow."""
    return Tokenizer(rules)


ENGLISH_TOKENIZER = get_tokenizer(ENGLISH_RULES)
tokenize_english = ENGLISH_TOKENIZER.tokenize
