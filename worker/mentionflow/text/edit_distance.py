"""An index for finding the words at edit distance 1 from a query, without comparing it to every word."""

from collections.abc import Iterable

from rapidfuzz import process
from rapidfuzz.distance import OSA


class EditDistanceIndex:
    """A mutable collection of words that supports fuzzy lookup.

    Only words with the same first letter as the query match, because typos rarely affect it.
    """

    def __init__(self, words: Iterable[str] = ()) -> None:
        self._buckets: dict[str, list[str]] = {}
        for word in words:
            self.add(word)

    def add(self, word: str) -> None:
        """Add a non-empty word."""
        for bucket_key in _get_bucket_keys(word, len(word)):
            self._buckets.setdefault(bucket_key, []).append(word)

    def remove(self, word: str) -> None:
        """Remove a word that was added before."""
        for bucket_key in _get_bucket_keys(word, len(word)):
            self._buckets[bucket_key].remove(word)

    def find_neighbors(self, word: str) -> set[str]:
        """Find the words that differ from `word` by one insertion, deletion, substitution or transposition.

        Args:
            word: The query, of at least three characters.
        """
        candidates: list[str] = []
        for length in (len(word) - 1, len(word), len(word) + 1):
            prefix_key, suffix_key = _get_bucket_keys(word, length)
            candidates += self._buckets.get(prefix_key, ())
            candidates += self._buckets.get(suffix_key, ())
        if not candidates:
            return set()
        matches = process.extract(word, candidates, scorer=OSA.distance, score_cutoff=1, limit=None)
        return {neighbor for neighbor, distance, _ in matches if distance}


def _get_bucket_keys(word: str, length: int) -> tuple[str, str]:
    """Return a prefix key and a suffix key. One edit to a word of `length` characters changes at most one of them."""
    half = length // 2
    return f"{length}{word[:half]}", f"{word[0]}{length}{word[half + 1 - length :]}"
