"""Hashtag segmentation."""

from collections.abc import Container, Mapping
from math import inf, log

import regex

from mentionflow.text.patterns import ALTERNATIONS

# An acronym, a capitalized or lowercase word, a number, or a letter of a script without case.
_PART_PATTERN = regex.compile(
    rf"\p{{Lu}}{{2,}}s?(?!\p{{Ll}})|\p{{Lu}}?[\p{{Ll}}\p{{M}}]+|\d+(?:{ALTERNATIONS['ordinal_suffixes']})?|[^\W\d_]"
)
# The range of lengths in which a hashtag without case boundaries is segmented.
_MIN_SEGMENTED_LENGTH, _MAX_SEGMENTED_LENGTH = 6, 40
_MAX_WORD_LENGTH = 14
_PREFIX_LENGTH = 3
# Almost any two or three letters are some rare word, so a short word must be frequent.
_MAX_RANK_BY_LENGTH = {1: 20, 2: 150, 3: 3000}
_COST_PER_WORD = 2.5


class HashtagSplitter:
    """Splits hashtags into words.

    Args:
        ranks: The frequency rank of each lowercase standard word.
        names: Lowercase names that are never split.
    """

    def __init__(self, ranks: Mapping[str, int], names: Container[str]) -> None:
        self._ranks = ranks
        self._names = names
        # Words with the same prefix have few distinct lengths, so most substrings need no lookup.
        lengths_by_prefix: dict[str, set[int]] = {}
        for word in ranks:
            if _PREFIX_LENGTH <= len(word) <= _MAX_WORD_LENGTH:
                lengths_by_prefix.setdefault(word[:_PREFIX_LENGTH], {*range(1, _PREFIX_LENGTH)}).add(len(word))
        self._lengths_by_prefix = {prefix: tuple(sorted(lengths)) for prefix, lengths in lengths_by_prefix.items()}

    def split(self, hashtag: str) -> str:
        """Return the words of `hashtag`, without the `#` and separated by spaces.

        It is split at case changes, digits and underscores, or else into frequent words. A known word or name is not
        split.
        """
        body = hashtag[1:]
        lowercase_body = body.lower()
        if lowercase_body in self._ranks or lowercase_body in self._names:
            return body
        if body.isalpha() and (body.isupper() or body[1:] == lowercase_body[1:]):
            is_in_range = _MIN_SEGMENTED_LENGTH <= len(body) == len(lowercase_body) <= _MAX_SEGMENTED_LENGTH
            return self._split_by_frequency(body, lowercase_body) if is_in_range else body
        parts: list[str] = _PART_PATTERN.findall(body)
        # A single letter probably belongs to a product name (#PS4, #iPadPro) or to a script without case.
        if min(map(len, parts[:1] if body.isalpha() and body[0].islower() else parts), default=0) < 2:
            return " ".join(body.replace("_", " ").split()) or body
        return " ".join(parts)

    def _split_by_frequency(self, body: str, lowercase_body: str) -> str:
        """Find the segmentation of least cost by dynamic programming. If there is none, return `body`."""
        ranks, body_length = self._ranks, len(lowercase_body)
        costs, backpointers = [0.0] + [inf] * body_length, [0] * (body_length + 1)
        for start in range(body_length):
            if costs[start] < inf:
                prefix = lowercase_body[start : start + _PREFIX_LENGTH]
                for length in self._lengths_by_prefix.get(prefix, range(1, _PREFIX_LENGTH)):
                    if (end := start + length) > body_length:
                        break
                    rank = ranks.get(lowercase_body[start:end])
                    if rank is not None and rank <= _MAX_RANK_BY_LENGTH.get(length, rank):
                        cost = costs[start] + log(rank + 1) + _COST_PER_WORD
                        if cost < costs[end]:
                            costs[end], backpointers[end] = cost, start
        words, end = [], body_length
        while end:
            words.append(body[backpointers[end] : end])
            end = backpointers[end]
        return " ".join(reversed(words))
