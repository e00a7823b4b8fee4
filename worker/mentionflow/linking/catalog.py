"""Catalog entries: their validation, the match keys by which names are compared, and the index of surface forms."""

import re
import unicodedata
from bisect import insort
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

from mentionflow.lang.resources import load_resource
from mentionflow.linking.store import ItemStore, get_required_string
from mentionflow.mention import Record
from mentionflow.ml.count_model import update_counter
from mentionflow.text.cleaning import clean_text
from mentionflow.text.edit_distance import EditDistanceIndex

BUILT_IN_TYPES = ("company", "product", "person", "location", "facility", "media", "sports_team", "job_title", "other")
MAX_NAME_LENGTH = 300

# Unicode has no decomposition for these letters, but users type them as ASCII.
_TRANSLITERATIONS = {"ø": "o", "ł": "l", "đ": "d", "ı": "i", "æ": "ae", "œ": "oe"}
_REPLACEMENTS = {"&": " and ", "+": " plus ", "#": " sharp ", "'": ""} | _TRANSLITERATIONS

_HANDLE_AFFIXES = load_resource("linking")
_HANDLE_PREFIX_PATTERN = re.compile("|".join(_HANDLE_AFFIXES["handle_prefixes"]))
_HANDLE_SUFFIXES = frozenset(_HANDLE_AFFIXES["handle_support_suffixes"] + _HANDLE_AFFIXES["handle_region_suffixes"])
_HANDLE_CODE_SUFFIXES = frozenset(_HANDLE_AFFIXES["handle_code_suffixes"])
_SUFFIX_LENGTHS_BY_FINAL_BIGRAM = {
    bigram: sorted({len(suffix) for suffix in _HANDLE_SUFFIXES if suffix.endswith(bigram)})
    for bigram in {suffix[-2:] for suffix in _HANDLE_SUFFIXES}
}
_DELIMITED_CODE_PATTERN = re.compile(r"(?:_[A-Za-z]{2}|[a-z0-9][A-Z][A-Za-z]|[A-Z]{2})_*$")
_MIN_HANDLE_NAME_LENGTH = 3
# A name of this length is unlikely to match by chance, so a code after it needs no delimiter.
_MIN_UNDELIMITED_NAME_LENGTH = 6
_MAX_HANDLE_SUFFIX_COUNT = 3

REQUIRED_COLUMNS = ("id", "name", "type")
# A column whose name has this prefix is a comment: it is neither stored nor published.
COMMENT_COLUMN_PREFIX = "_"
# Shorter tokens have too many neighbors at edit distance 1 to be matched fuzzily.
MIN_FUZZY_TOKEN_LENGTH = 5

_MAX_ATTRIBUTE_DEPTH = 20
_MIN_LENGTH_WITHOUT_AMPERSAND = 3
_ENTRY_COLUMNS = frozenset({*REQUIRED_COLUMNS, "aliases", "context"})
_COLUMN_ALIASES = {"alias": "aliases", "context words": "context", "context_words": "context"}
_ALIAS_SEPARATOR_PATTERN = re.compile(r"[|;\n]")
_CONTEXT_SEPARATOR_PATTERN = re.compile(r"[|;,\s]")
_HANDLE_PATTERN = re.compile(r"@[\w.@-]+")


class _FoldingTable(dict[int, str]):
    """A table for `str.translate` that computes each code point's replacement on first use."""

    def __missing__(self, code_point: int) -> str:
        character = chr(code_point).casefold()
        if character in _REPLACEMENTS:
            folded = _REPLACEMENTS[character]
        elif unicodedata.category(character[0])[0] in "LMN":
            folded = "".join(
                part for part in unicodedata.normalize("NFKD", character) if not "\u0300" <= part <= "\u036f"
            )
        else:
            folded = " "
        self[code_point] = folded
        return folded


_FOLDING_TABLE = _FoldingTable()


def fold_words(text: str) -> list[str]:
    """Return the words of `text` without case, accents, punctuation or a hashtag's `#`, and with "and" for `&`."""
    return clean_text(text).replace(" #", " ").removeprefix("#").translate(_FOLDING_TABLE).split()


def fold_text(text: str) -> str:
    """Concatenate the folded words of `text`, so that `Land Rover`, `land-rover` and `#LandRover` are equal."""
    return text.lower() if text.isascii() and text.isalnum() else "".join(fold_words(text))


def compute_match_key(name: str) -> str:
    """Return the key by which `name` is compared. A handle is an identifier, so only its case is folded."""
    return name.lower() if name.startswith("@") else fold_text(name)


def validate_name(name: str) -> None:
    """Check that `name` can be matched.

    Raises:
        ValueError: `name` is longer than `MAX_NAME_LENGTH`, or has no letter or digit.
    """
    if len(name) > MAX_NAME_LENGTH:
        raise ValueError(f"the name {name[:40]!r}… has {len(name):,} characters; the maximum is {MAX_NAME_LENGTH}")
    if not fold_text(name):
        raise ValueError(f"the name {name!r} must contain a letter or a digit")


def normalize_entity_type(raw_type: str) -> str:
    """Convert a user's spelling of an entity type to snake case: `Sports Team` becomes `sports_team`."""
    return "_".join(unicodedata.normalize("NFKC", raw_type).lower().split()).rstrip(".") or raw_type


def find_name_in_handle(handle: str, match_keys: Container[str]) -> str:
    """Find the name in a handle such as `@AskDeezer` or `@Nissan_UK`.

    Args:
        handle: The handle in its original case.
        match_keys: The folded names to look for.

    Returns:
        The longest of `match_keys` that equals the handle without its support and region affixes, or an empty string.
    """
    folded = fold_text(handle.removeprefix("@"))
    if folded in match_keys:
        return folded
    stems = [folded, folded[prefix.end() :]] if (prefix := _HANDLE_PREFIX_PATTERN.match(folded)) else [folded]
    candidates = stems[1:]
    if folded[-2:] in _HANDLE_CODE_SUFFIXES:
        is_delimited = _DELIMITED_CODE_PATTERN.search(handle)
        without_code = [stem[:-2] for stem in stems if is_delimited or len(stem) - 2 >= _MIN_UNDELIMITED_NAME_LENGTH]
        candidates += without_code
        stems += without_code
    for _ in range(_MAX_HANDLE_SUFFIX_COUNT):
        stems = [
            stem[:-length]
            for stem in stems
            for length in _SUFFIX_LENGTHS_BY_FINAL_BIGRAM.get(stem[-2:], ())
            if stem[-length:] in _HANDLE_SUFFIXES
        ]
        if not stems:
            break
        candidates += stems
    matches = (key for key in candidates if len(key) >= _MIN_HANDLE_NAME_LENGTH and key in match_keys)
    return max(matches, key=len, default="")


class CatalogEntry(NamedTuple):
    """One entity of the catalog. The field names are the keys of the stored record.

    Attributes:
        id: The user's identifier, which linked entities carry.
        name: The canonical name.
        type: The entity type, in snake case.
        aliases: Other names and handles.
        context: Words that support a match when the name is ambiguous.
        attributes: The remaining columns, which linked entities carry.
    """

    id: str
    name: str
    type: str
    aliases: tuple[str, ...] = ()
    context: tuple[str, ...] = ()
    attributes: Mapping[str, Any] = {}

    def to_record(self) -> Record:
        """Return the entry as a JSON object without its empty fields. `parse_entry` is the inverse."""
        return {key: value for key, value in zip(self._fields, self, strict=True) if value}


class SurfaceForm(NamedTuple):
    """A name or alias of an entry. Of the forms with one match key, the first in sort order is linked.

    Attributes:
        rank: 0 for a name, 1 for an alias, 2 for either without its ampersand.
        entry_id: The id of the entry.
        raw_text: The form as the catalog spells it.
        words: Its folded words, whose concatenation is the match key.
    """

    rank: int
    entry_id: str
    raw_text: str
    words: tuple[str, ...]


class Catalog(ItemStore[CatalogEntry]):
    """Entries indexed by surface form. The cost of an update does not depend on the number of entries.

    Attributes:
        surface_forms: The sorted surface forms of each match key.
        prefix_counts: The concatenated first n words of every surface form, for each n.
        term_counts: The keys that one token can match: each word of a surface form, and its whole match key.
        fuzzy_index: The terms that are long enough to match at edit distance 1.
    """

    def __init__(self, initial_items: Iterable[CatalogEntry] = ()) -> None:
        self.surface_forms: dict[str, list[SurfaceForm]] = {}
        self.prefix_counts: Counter[str] = Counter()
        self.term_counts: Counter[str] = Counter()
        self.fuzzy_index = EditDistanceIndex()
        super().__init__(initial_items)

    def _update_index(self, item: CatalogEntry, delta: int) -> None:
        for surface_form in _iter_surface_forms(item):
            key = "".join(surface_form.words)
            homonyms = self.surface_forms.setdefault(key, [])
            insort(homonyms, surface_form) if delta > 0 else homonyms.remove(surface_form)
            if not homonyms:
                del self.surface_forms[key]
            if not key.startswith("@"):
                update_counter(self.prefix_counts, accumulate(surface_form.words), delta)
                self._update_terms({key, *surface_form.words}, delta)

    def _update_terms(self, terms: set[str], delta: int) -> None:
        update_counter(self.term_counts, terms, delta)
        for term in terms:
            is_added_or_removed = self.term_counts.get(term, 0) == max(delta, 0)
            if is_added_or_removed and len(term) > MIN_FUZZY_TOKEN_LENGTH and term.isalpha():
                self.fuzzy_index.add(term) if delta > 0 else self.fuzzy_index.remove(term)


def find_alias_conflicts(entries: Iterable[CatalogEntry]) -> Iterator[tuple[CatalogEntry, str, CatalogEntry]]:
    """Find the names and aliases whose match key belongs to an earlier entry.

    Yields:
        The later entry, its conflicting name or alias, and the earlier entry.
    """
    entries_by_key: dict[str, CatalogEntry] = {}
    for entry in entries:
        for name in (entry.name, *entry.aliases):
            if (earlier_entry := entries_by_key.setdefault(compute_match_key(name), entry)) is not entry:
                yield entry, name, earlier_entry


def normalize_column_name(raw_name: str) -> str:
    """Lowercase a CSV column name or JSON key, collapse its whitespace, and resolve variants such as `alias`."""
    name = " ".join(raw_name.lower().split())
    return _COLUMN_ALIASES.get(name, name)


def parse_entry(record: Record) -> CatalogEntry:
    """Parse a CSV row or a JSON object. Unknown keys become attributes, except comment columns.

    Raises:
        ValueError: A required key is missing, or a value is invalid.
    """
    entry_id, name, entity_type = (get_required_string(record, key) for key in REQUIRED_COLUMNS)
    aliases = _get_string_list(record, "aliases", _ALIAS_SEPARATOR_PATTERN)
    for raw_text in (name, *aliases):
        if raw_text.startswith("@") and not _HANDLE_PATTERN.fullmatch(raw_text):
            raise ValueError(f"invalid handle {raw_text!r}: separate multiple aliases with |")
        validate_name(raw_text)
    attributes = {
        key: value
        for key, value in record.items()
        if key not in _ENTRY_COLUMNS and not key.startswith(COMMENT_COLUMN_PREFIX) and value not in ("", None)
    }
    if isinstance(attributes.get("attributes"), dict):
        attributes |= attributes.pop("attributes")
    if not _is_within_depth(attributes, _MAX_ATTRIBUTE_DEPTH):
        raise ValueError(f"the attributes exceed the maximum nesting depth of {_MAX_ATTRIBUTE_DEPTH}")
    context = _get_string_list(record, "context", _CONTEXT_SEPARATOR_PATTERN)
    return CatalogEntry(entry_id, name, normalize_entity_type(entity_type), aliases, context, attributes)


def _iter_surface_forms(entry: CatalogEntry) -> Iterator[SurfaceForm]:
    for index, raw_text in enumerate((entry.name, *entry.aliases)):
        words = (raw_text.lower(),) if raw_text.startswith("@") else tuple(fold_words(raw_text))
        yield SurfaceForm(min(index, 1), entry.id, raw_text, words)
        if "&" in raw_text:  # Handles and hashtags cannot contain an ampersand.
            key = "".join(word for word in words if word != "and")
            if len(key) >= _MIN_LENGTH_WITHOUT_AMPERSAND:
                yield SurfaceForm(2, entry.id, raw_text, (key,))


def _is_within_depth(value: object, max_depth: int) -> bool:
    if not isinstance(value, (dict, list)):
        return True
    children = value.values() if isinstance(value, dict) else value
    return max_depth > 0 and all(_is_within_depth(child, max_depth - 1) for child in children)


def _get_string_list(record: Record, key: str, separator_pattern: re.Pattern[str]) -> tuple[str, ...]:
    if not (value := record.get(key)):
        return ()
    items = separator_pattern.split(value) if isinstance(value, str) else value
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise ValueError(f'"{key}" must be a list of strings or a |-separated string, got {value!r:.40}')
    return tuple(filter(None, (" ".join(item.split()) for item in items)))
