"""The annotated document that every corpus reader returns, with its span and label utilities."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Literal, NamedTuple

from mentionflow.text.cleaning import clean_text

# The annotation layer to read: entities, POS tags, or none.
type CorpusTask = Literal["ner", "pos", "text"]
# Maps a label to one label, or to a list of alternatives that are all accepted.
type CorpusLabelMap = Mapping[str, str | list[str]]

_URL_PLACEHOLDER = re.compile(r"URL\d+|TURLURL|\{\{URL\}\}")
_NAME_PLACEHOLDER = re.compile(r"\{@(.+)@\}")
_NO_SPACE_BEFORE = re.compile(r"[.,!?:;…]+|[)\]}%”]|n['’]t|['’](?:s|m|d|re|ve|ll)", re.IGNORECASE)
_NO_SPACE_AFTER = {"(", "[", "$", "“", "#"}
_APOSTROPHES = {"'", "’", "´"}
_CLITIC_SUFFIXES = {"s", "m", "d", "re", "ve", "ll", "t"}
_CONTRACTION_STEMS = {"do", "ca", "wo", "did", "does", "is", "ai", "gon", "wan"}
_CONTRACTION_SUFFIXES = {"nt", "na"}
# The last alternative matches a single character: a longer match would consume the @ of a following handle.
_IGNORED_IN_DEDUP_KEY = re.compile(r"https?://\S+|@\w+|\brt\b|[\W_]")


class Span(NamedTuple):
    """A labelled character range. `end` is exclusive."""

    start: int
    end: int
    label: str


@dataclass(frozen=True, slots=True)
class Document:
    """A corpus text with its gold annotations.

    Attributes:
        text: The raw or detokenized text.
        spans: Entities, or words with their POS tags or normal forms, in text order.
        token_offsets: Character offsets of the corpus's original tokens, for scores that are comparable with papers.
    """

    text: str
    spans: Sequence[Span] = ()
    token_offsets: Sequence[tuple[int, int]] = ()

    def compute_dedup_key(self) -> str:
        """Return a deduplication key that ignores handles, URLs, case and punctuation."""
        return _IGNORED_IN_DEDUP_KEY.sub("", clean_text(self.text).lower())


def collect_labels(documents: Iterable[Document]) -> set[str]:
    """Return the distinct span labels in `documents`."""
    return {span.label for document in documents for span in document.spans}


def detokenize(tokens: Iterable[str], has_split_handles: bool = False) -> tuple[str, list[tuple[int, int]]]:
    """Join corpus tokens into natural text, and replace anonymization placeholders with realistic values.

    Args:
        tokens: The corpus's tokens.
        has_split_handles: Whether the corpus tokenizes a handle as "@" followed by the name.

    Returns:
        The text, and the character offsets of each token in it.
    """
    words = [_replace_placeholder(token) for token in tokens]
    text, offsets = "", []
    for index, word in enumerate(words):
        if index and not _attaches_to_previous(words, index) and not (has_split_handles and words[index - 1] == "@"):
            text += " "
        offsets.append((len(text), len(text) + len(word)))
        text += word
    return text, offsets


def map_label(label: str, *label_maps: CorpusLabelMap) -> list[str]:
    """Apply `label_maps` in order, and return all distinct labels that `label` maps to."""
    labels = [label]
    for label_map in label_maps:
        mapped = (label_map.get(label, label) for label in labels)
        labels = [new for value in mapped for new in ([value] if isinstance(value, str) else value)]
    return list(dict.fromkeys(labels))


def find_overlapping(span: Span, ranges: Sequence[tuple[int, int] | Span]) -> slice:
    """Return the slice of `ranges` that overlaps `span`. `ranges` must be sorted and disjoint."""
    return slice(bisect_right(ranges, span.start, key=itemgetter(1)), bisect_left(ranges, span.end, key=itemgetter(0)))


def _replace_placeholder(token: str) -> str:
    if _URL_PLACEHOLDER.fullmatch(token):
        return "https://t.co/a1B2c3D4e5"
    if match := _NAME_PLACEHOLDER.fullmatch(token):
        return match[1]
    return "@someone" if token == "{{USERNAME}}" else token


def _attaches_to_previous(words: Sequence[str], index: int) -> bool:
    previous_word, word = words[index - 1], words[index]
    next_word = words[index + 1].lower() if index + 1 < len(words) else ""
    return (
        (word in _APOSTROPHES and next_word in _CLITIC_SUFFIXES)
        or (previous_word in _APOSTROPHES and word.lower() in _CLITIC_SUFFIXES)
        or (word.lower() in _CONTRACTION_SUFFIXES and previous_word.lower() in _CONTRACTION_STEMS)
        or previous_word in _NO_SPACE_AFTER
        or bool(_NO_SPACE_BEFORE.fullmatch(word))
    )
