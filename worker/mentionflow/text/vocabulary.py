"""Batch tokenization with a cache of chunks, so that work is done per distinct word instead of per token.

A batch is stored as flat arrays. An `offsets` array divides them into sequences: sequence i has the tokens
`offsets[i]:offsets[i + 1]`.

A `Word` is the context-independent form of a token that models take as input, like spaCy's `Lexeme`.
"""

import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, repeat
from operator import itemgetter
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from mentionflow.text.tokenizer import ENGLISH_TOKENIZER, Tokenizer

MAX_FORM_LENGTH = 40
# Three or more repeats of one character, as in "sooo".
ELONGATION_PATTERN = re.compile(r"(.)\1\1+")
_DIGIT_PATTERN = re.compile(r"\d")
_LONG_REPEAT_PATTERN = re.compile(r"(.)\1{3,}")
_get_first_group = itemgetter(1)  # Faster than the replacement template r"\1".
_PLACEHOLDER_BY_KIND = {"url": "http", "email": "e@mail", "handle": "@user", "phone": "000-000-0000"}
_NUMERIC_KINDS = frozenset({"number", "money", "quantity", "date", "time", "score", "age"})

type Indices = NDArray[np.intp]
# A token's original text, clean text, norm and kind, shared by all its occurrences.
# The garbage collector stops tracking a plain tuple of strings, but not a named tuple.
type TokenStrings = tuple[str, str, str, str]

_MAX_WHITESPACE_CODE_POINT = 0x3000
_IS_WHITESPACE = np.array([chr(code_point).isspace() for code_point in range(_MAX_WHITESPACE_CODE_POINT + 2)])
_MAX_TOKEN_COUNT = 100_000
_MAX_CHARACTER_COUNT = 4_000_000
# Decoding needs about 1 kB per token, so a very long text is decoded in slices. An ordinary batch fits in one.
_SLICE_TOKEN_COUNT = 20_000

# Long texts are split into segments of about a post's length, which the models were trained on and decode fastest.
_MAX_UNSPLIT_LENGTH = 60
_MIN_SEGMENT_LENGTH = 20
_MAX_SEGMENT_LENGTH = 120


class Word(NamedTuple):
    """A vocabulary entry: a token's clean text or a placeholder for it, and the token's kind."""

    form: str
    kind: str


class EmojiWord(Word):
    """An emoji. It has the form and kind of the emoticon `:)`, but a vocabulary entry of its own.

    Attributes:
        character: The emoji's first code point, for the features that distinguish emoji.
    """

    character: str

    def __new__(cls, character: str) -> Self:
        """Create the word for the emoji `character`."""
        word = super().__new__(cls, ":)", "emoticon")
        word.character = character
        return word

    def __eq__(self, other: object) -> bool:
        return isinstance(other, EmojiWord) and other.character == self.character

    def __hash__(self) -> int:
        return hash(self.character)


# Words that are never part of a predicted entity. Handles are included because the corpora label them inconsistently.
NON_ENTITY_WORDS = frozenset(
    {Word("http", "url"), Word("e@mail", "email"), Word("@user", "handle"), Word("RT", "retweet")}
)


def make_word(cleaned: str, kind: str) -> Word:
    """Map a token's clean text and kind to its word.

    URLs, email addresses, handles and long numbers become placeholders, which keeps the per-word tables small.
    """
    if kind == "word" or kind == "hashtag" or (kind == "url" and "/" not in cleaned):  # Booking.com is a name.
        return tuple.__new__(Word, (cleaned[:MAX_FORM_LENGTH], kind))  # A third faster than Word(...).
    if kind == "emoji":
        return EmojiWord(cleaned[0])
    if kind in _PLACEHOLDER_BY_KIND:
        return Word(_PLACEHOLDER_BY_KIND[kind], kind)
    if kind in _NUMERIC_KINDS:
        return Word(cleaned if len(cleaned) <= 3 else _DIGIT_PATTERN.sub("0", cleaned[:MAX_FORM_LENGTH]), kind)
    return Word(_LONG_REPEAT_PATTERN.sub(r"\1\1\1", cleaned)[:MAX_FORM_LENGTH] if len(cleaned) > 3 else cleaned, kind)


def collapse_repeats(text: str) -> str:
    """Replace three or more repeats of a character by one."""
    return ELONGATION_PATTERN.sub(_get_first_group, text)


class _ShapeTable(dict[int, str]):
    def __missing__(self, code_point: int) -> str:
        character = chr(code_point)
        shape = "X" if character.isupper() else "x" if character.isalpha() else "0" if character.isdigit() else None
        self[code_point] = shape or (character if character.isascii() else "*")
        return self[code_point]


# A `str.translate` table that gives a word's shape: "iPhone-7" becomes "xXxxxx-0".
SHAPE_TABLE = _ShapeTable()


class BoundedCache[T](dict[str, T]):
    """A per-word cache that calls `compute` for a missing key, and is cleared when it reaches `max_size`.

    A hit takes half the time of an `lru_cache` hit, because there is no eviction order to update.
    """

    def __init__(self, compute: Callable[[str], T], max_size: int = 50_000) -> None:
        self._compute = compute
        self._max_size = max_size

    def __missing__(self, word: str) -> T:
        if len(self) >= self._max_size:
            self.clear()
        self[word] = value = self._compute(word)
        return value


class Vocabulary:
    """A cache of every chunk and word seen so far. It only grows: when `is_full`, its owner calls `rotate`.

    A batch keeps a reference to its vocabulary, so batches in progress stay valid after a rotation. An instance is not
    thread-safe.

    Args:
        get_norm: Maps a token's clean text and kind to its norm. By default the norm is the clean text.
        tokenizer: Tokenizes the chunks that are not cached.

    Attributes:
        words: The distinct words, indexed by word id.
    """

    def __init__(
        self,
        get_norm: Callable[[str, str], str] = lambda cleaned, kind: cleaned,
        tokenizer: Tokenizer = ENGLISH_TOKENIZER,
    ) -> None:
        self.words: list[Word] = []
        self._get_norm = get_norm
        self._tokenizer = tokenizer
        self._word_ids: dict[Word, int] = {}
        self._norms_and_word_ids: dict[tuple[str, str], tuple[str, int]] = {}
        self._chunk_ids: dict[str, int] = {}
        self._character_count = 0
        self._chunk_offsets = array("q", [0, 0])  # Chunk 0 is empty, so that the id of every real chunk is truthy.
        self._tokens: list[TokenStrings] = []
        # Four integers per token: its start and end in its chunk, its word id, and whether its norm is not its text.
        self._token_attributes = array("i")
        self._cached_tables: dict[object, tuple[NDArray[Any], int]] = {}

    @property
    def is_full(self) -> bool:
        """Whether the number of tokens, words or characters exceeds its limit."""
        entry_count = max(len(self._tokens), len(self.words))
        return entry_count > _MAX_TOKEN_COUNT or self._character_count > _MAX_CHARACTER_COUNT

    def rotate(self) -> Vocabulary:
        """Create the vocabulary that replaces this one, with an empty chunk cache.

        URLs and handles fill the chunk cache long before the words reach their limit. Words and their tables are
        expensive to recompute, so the new vocabulary takes them over while they are within that limit.
        """
        vocabulary = Vocabulary(self._get_norm, self._tokenizer)
        if len(self.words) <= _MAX_TOKEN_COUNT:
            vocabulary.words, vocabulary._word_ids = self.words, self._word_ids
            vocabulary._cached_tables = self._cached_tables
        return vocabulary

    def tokenize(self, texts: Sequence[str]) -> TokenBatch:
        """Tokenize a batch of texts, and add their new chunks and words to the vocabulary."""
        joined_text, old_word_count = " ".join(["", *texts]), len(self.words)
        chunk_ids = self._get_chunk_ids(joined_text.split())
        code_points = np.frombuffer(joined_text.encode("utf-32-le", "surrogatepass"), np.uint32)
        is_whitespace = _IS_WHITESPACE.take(code_points, mode="clip")
        (chunk_starts,) = (is_whitespace[:-1] > is_whitespace[1:]).nonzero()
        # The `frombuffer` views stay temporaries, because an `array` cannot grow while a view of it exists.
        first_token_ids = np.frombuffer(self._chunk_offsets, np.int64)[chunk_ids]
        token_counts = np.frombuffer(self._chunk_offsets, np.int64)[chunk_ids + 1] - first_token_ids
        token_ids = concatenate_ranges(first_token_ids, token_counts)
        attributes = np.frombuffer(self._token_attributes, np.int32).reshape(-1, 4).take(token_ids, 0)
        columns = attributes.T.astype(np.intp, "C")
        spans, word_ids, is_normalized = columns[:2], columns[2], columns[3]
        spans += chunk_starts.repeat(token_counts)
        text_starts = np.array([0, *accumulate([len(text) + 1 for text in texts])])
        offsets = spans[0].searchsorted(text_starts)
        spans -= text_starts[:-1].repeat(offsets[1:] - offsets[:-1])
        tokens = list(map(self._tokens.__getitem__, token_ids.tolist()))
        segments = Segments(self, word_ids, _compute_segment_offsets(offsets, lambda index: tokens[index][1]))
        normalized_indices, new_word_count = is_normalized.nonzero()[0], len(self.words) - old_word_count
        return TokenBatch(offsets, tokens, spans[0], spans[1], normalized_indices, segments, token_ids, new_word_count)

    def add_words(self, words: Iterable[Word]) -> Indices:
        """Add the words that are new, and return the id of every word."""
        return np.array([self._add_word(word) for word in words], np.intp)

    def get_cached_table(self, compute: Callable[[Sequence[Word]], NDArray[Any]]) -> NDArray[Any]:
        """Return a table of per-word values, indexed by word id. It may have unused rows at the end.

        Args:
            compute: Returns one row for each given word. It is also the cache key, and is called only with the words
                that were added since the previous call.
        """
        table, computed_count = self._cached_tables.get(compute) or (compute([]), 0)
        word_count = len(self.words)
        if computed_count < word_count:
            if word_count > len(table):
                resized_table = np.empty((2 * word_count, *table.shape[1:]), table.dtype)
                resized_table[:computed_count] = table[:computed_count]
                table = resized_table
            table[computed_count:word_count] = compute(self.words[computed_count:word_count])
            self._cached_tables[compute] = table, word_count
        return table

    def _add_word(self, word: Word) -> int:
        word_id = self._word_ids.setdefault(word, len(self.words))
        if word_id == len(self.words):
            self.words.append(word)
        return word_id

    def _get_chunk_ids(self, chunks: list[str]) -> Indices:
        chunk_ids = np.fromiter(map(self._chunk_ids.get, chunks, repeat(-1)), np.intp, len(chunks))
        (new_indices,) = (chunk_ids < 0).nonzero()
        new_chunks = map(chunks.__getitem__, new_indices.tolist())
        chunk_ids[new_indices] = [self._chunk_ids.get(chunk) or self._add_chunk(chunk) for chunk in new_chunks]
        return chunk_ids

    def _add_chunk(self, chunk: str) -> int:
        tokens: list[TokenStrings] = []
        attributes: list[int] = []
        for start, end, cleaned, kind in self._tokenizer.tokenize_chunk(chunk):
            if not (entry := self._norms_and_word_ids.get((cleaned, kind))):
                entry = self._get_norm(cleaned, kind), self._add_word(make_word(cleaned, kind))
                self._norms_and_word_ids[cleaned, kind] = entry
            text, (norm, word_id) = chunk[start:end], entry
            tokens.append((text, cleaned, norm, kind))
            attributes += start, end, word_id, norm != text
        self._tokens += tokens
        self._token_attributes.fromlist(attributes)
        self._chunk_offsets.append(len(self._tokens))
        self._character_count += len(chunk)
        self._chunk_ids[chunk] = chunk_id = len(self._chunk_offsets) - 2
        return chunk_id


@dataclass(frozen=True)
class Segments:
    """A tagger's input: non-empty sequences of words. Segment i is `word_ids[offsets[i]:offsets[i + 1]]`."""

    vocabulary: Vocabulary
    word_ids: Indices
    offsets: Indices

    @classmethod
    def from_sequences(cls, sequences: Sequence[Sequence[Word]], vocabulary: Vocabulary | None = None) -> Self:
        """Create one segment per sequence, and add the words to `vocabulary` or to a new one."""
        vocabulary = vocabulary or Vocabulary()
        word_ids = vocabulary.add_words(word for sequence in sequences for word in sequence)
        return cls(vocabulary, word_ids, np.cumsum([0, *map(len, sequences)]))

    def iter_slices(self, token_count: int = _SLICE_TOKEN_COUNT) -> Iterator[tuple[slice, Segments]]:
        """Divide the segments into one or more groups of about `token_count` tokens, without splitting a segment.

        Yields:
            Each group's range of tokens, and its segments.
        """
        if len(self.word_ids) <= token_count:
            yield slice(0, len(self.word_ids)), self
            return
        group_starts = self.offsets.searchsorted(range(0, len(self.word_ids), token_count)).tolist()
        for start_segment, end_segment in pairwise(sorted({*group_starts, len(self.offsets) - 1})):
            token_range = slice(self.offsets.item(start_segment), self.offsets.item(end_segment))
            offsets = self.offsets[start_segment : end_segment + 1] - token_range.start
            yield token_range, Segments(self.vocabulary, self.word_ids[token_range], offsets)

    def get_words(self) -> list[Word]:
        """Return the word of every token, as one list."""
        return list(map(self.vocabulary.words.__getitem__, self.word_ids.tolist()))

    def to_sequences(self) -> list[list[Word]]:
        """Return the words of each segment."""
        words = self.get_words()
        return [words[start:end] for start, end in pairwise(self.offsets.tolist())]


@dataclass(frozen=True)
class TokenBatch:
    """The tokens of several texts, concatenated.

    Attributes:
        offsets: The tokens of text i are `offsets[i]:offsets[i + 1]`.
        tokens: Each token's original text, clean text, norm and kind.
        starts: Each token's start offset in its text, in code points.
        ends: Each token's exclusive end offset in its text.
        normalized_indices: The indices of the tokens whose norm differs from their original text.
        segments: The same tokens as input for a tagger, with long texts split and empty texts omitted.
        token_ids: Each token's id in the vocabulary. Tokens with the same id have the same strings.
        new_word_count: The number of words that this batch added to the vocabulary.
    """

    offsets: Indices
    tokens: Sequence[TokenStrings]
    starts: Indices
    ends: Indices
    normalized_indices: Indices
    segments: Segments
    token_ids: Indices
    new_word_count: int


def concatenate_ranges(starts: Indices, lengths: Indices) -> Indices:
    """Concatenate `range(start, start + length)` for every pair of `starts` and `lengths`."""
    indices: Indices = (starts + lengths - lengths.cumsum()).repeat(lengths)
    indices += np.arange(len(indices))
    return indices


def compute_padded_indices(offsets: Indices, padding: int) -> tuple[Indices, int]:
    """Lay out segments in one array, with `padding` empty positions before each segment and after the last.

    Returns:
        Each token's index in the padded array, and that array's length.
    """
    shifts = np.arange(padding, padding * len(offsets), padding).repeat(offsets[1:] - offsets[:-1])
    return np.arange(len(shifts)) + shifts, len(shifts) + padding * len(offsets)


def _compute_segment_offsets(text_offsets: Indices, get_token_text: Callable[[int], str]) -> Indices:
    offsets = [0]
    for start, end in pairwise(text_offsets.tolist()):
        if end - start > _MAX_UNSPLIT_LENGTH:
            offsets += _find_segment_boundaries(start, end, get_token_text)
        if end > offsets[-1]:
            offsets.append(end)
    return np.array(offsets, np.intp)


def _find_segment_boundaries(start: int, end: int, get_token_text: Callable[[int], str]) -> Iterator[int]:
    while end - start > _MAX_UNSPLIT_LENGTH:
        min_end, max_end = start + _MIN_SEGMENT_LENGTH, min(start + _MAX_SEGMENT_LENGTH, end)
        sentence_ends = (index for index in range(min_end, max_end) if get_token_text(index - 1)[0] in ".!?…。")
        sentence_end = next(sentence_ends, None)
        if sentence_end is None and max_end == end:
            return
        # Without a sentence end in range, split between two lowercase words, where an entity is least likely.
        lowercase_boundaries = (
            index
            for index in range(max_end, min_end, -1)
            if get_token_text(index - 1).islower() and get_token_text(index).islower()
        )
        start = sentence_end or next(lowercase_boundaries, max_end)
        yield start
