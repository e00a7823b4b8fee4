"""Text cleaning (HTML entities, styled letters, invisible characters), and the fingerprint of a cleaned post."""

import html
import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from html.entities import html5

import regex
from xxhash import xxh3_64_hexdigest

HANDLE_REGEX = r"@\w++"

_CLEANING_PATTERN = regex.compile(
    r"""
      (?P<surrogate_pair>&\#(5[56]\d{3});&\#(5[67]\d{3});)
    | (?P<html_entity>&(?:amp;){0,3}(?:\#\d{1,7}|\#[xX][0-9a-fA-F]{1,6}|[A-Za-z][A-Za-z0-9]{1,30});)
    # Joiners are kept in emoji and in Persian and Indic words. Tag characters are kept in regional flags.
    | (?P<invisible>
        [[\p{Cc}\p{Cf}\u034f\u115f\u1160\u3164\uffa0]--[\s\x1c-\x1f\u200c\u200d\U000e0020-\U000e007f]]
      | (?<![[^\x00-\u052f]--[\p{Cf}\p{P}\U0001d400-\U0001d7ff]])[\u200c\u200d\U000e0020-\U000e007f]
        (?<![\U000e0020-\U000e007f]{2})
      | (?<![[\p{Emoji}]--[\x00-\x7f]])[\ufe0e\ufe0f](?!\u20e3)
      | [\u0332-\u0338]
      )
    | (?P<styled>[[\p{dt=font}\p{dt=wide}\u24b6-\u24e9\U0001f130-\U0001f149\ufb00-\ufb06]--[\u2139]])
    | (?P<accented>\p{Latin}[\u0300-\u0331]{1,4})
    | (?P<apostrophe>[‘’ʼ]|(?<=\p{L})[´`](?=\p{L}))
    """,
    regex.VERBOSE | regex.V1,
)
_SAFE_ASCII = bytes(range(ord(" "), ord("~") + 1)).translate(None, b"&`")
# Matches from the first character that may need cleaning to the end of its word.
_UNSAFE_WORD_PATTERN = re.compile(f"[^{re.escape(_SAFE_ASCII.decode())}][^ ]*+")
_MAX_CACHED_WORD_LENGTH = 40

# Faster and less strict than the tokenizer's patterns: these serve language identification and fingerprints.
_HANDLE_PATTERN = re.compile(HANDLE_REGEX)
_URL_PATTERN = re.compile(r"https?://\S*+")
_SCHEMELESS_URL_PATTERN = re.compile(r"(?<![\w.-])(?:www\.|(?:[a-z0-9-]++\.){1,4}[a-z]{2,6}/)\S*+")

_REPOST_PREFIX = re.compile(rf"\s*+(?:rt\s*+:?\s*+{HANDLE_REGEX}\s*+:?\s*+)++", re.IGNORECASE)
_ASCII_WHITESPACE = bytes(code_point for code_point in range(128) if chr(code_point).isspace())


def clean_text(text: str) -> str:
    """Decode HTML entities, normalize styled letters, accents and apostrophes, and remove invisible characters.

    Unlike NFKC normalization, this keeps symbols such as ™ and ½.
    """
    if text.isascii() and not text.encode().translate(None, _SAFE_ASCII):
        return text
    # `_CLEANING_PATTERN` is slow, so it runs only on words that contain a character outside `_SAFE_ASCII`.
    parts: list[str] = []
    position = 0
    while match := _UNSAFE_WORD_PATTERN.search(text, position):
        start = text.rfind(" ", position, match.start()) + 1
        word = text[start : match.end()]
        clean_word = _clean_word_cached if len(word) < _MAX_CACHED_WORD_LENGTH else _clean_word
        parts += text[position:start], clean_word(word)
        position = match.end()
    return "".join(parts) + text[position:]


def clean_with_offsets(text: str) -> tuple[str, list[int], list[int]]:
    """Clean `text` and align the result with it.

    Returns:
        The clean text, and the start and end offset in `text` of each of its characters.
    """
    characters, starts, ends = [], [], []
    for character, start, end in _iter_clean_characters(text):
        characters.append(character)
        starts.append(start)
        ends.append(end)
    return "".join(characters), starts, ends


def remove_urls(lowercase_text: str) -> str:
    """Remove URLs, including truncated ones. A bare domain is kept, because it may be a name (booking.com)."""
    text = _URL_PATTERN.sub("", lowercase_text) if "://" in lowercase_text else lowercase_text
    if "/" not in text and "www." not in text:
        return text
    # This pattern has no literal prefix to search for, so it is too slow to run on every word.
    words = text.split(" ")
    return " ".join(
        [_SCHEMELESS_URL_PATTERN.sub("", word) if "/" in word or "www." in word else word for word in words]
    )


def remove_handles(text: str) -> str:
    """Remove @handles."""
    return _HANDLE_PATTERN.sub("", text) if "@" in text else text


def is_repost(text: str) -> bool:
    """Return whether `text` starts with "RT @name". A comment before that prefix makes it an original post."""
    return _REPOST_PREFIX.match(text) is not None


def compute_fingerprint(content: str, title: str = "") -> str:
    """Return 16 hex digits that are equal for posts that differ only in a retweet prefix, links, case or whitespace.

    A post that consists of links only is identified by those links.
    """
    key = _build_key(title) + _build_key(content) if title else _build_key(content)
    return xxh3_64_hexdigest(key or _build_key(title, keep_links=True) + _build_key(content, keep_links=True))


def _clean_word(word: str) -> str:
    return _CLEANING_PATTERN.sub(_get_replacement, word)


_clean_word_cached = lru_cache(20_000)(_clean_word)


def _iter_clean_characters(text: str) -> Iterator[tuple[str, int, int]]:
    position = 0
    for match in _CLEANING_PATTERN.finditer(text):
        start, end = match.span()
        replacement = _get_replacement(match)
        if replacement != match[0]:
            yield from ((text[index], index, index + 1) for index in range(position, start))
            yield from ((character, start, end) for character in replacement)
            position = end
    yield from ((text[index], index, index + 1) for index in range(position, len(text)))


def _get_replacement(match: regex.Match[str]) -> str:
    match match.lastgroup:
        case "surrogate_pair":
            surrogates = chr(int(match[2])) + chr(int(match[3]))
            return surrogates.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        case "html_entity":
            return _decode_html_entity(match[0])
        case "invisible":
            return ""
        case "apostrophe":
            return "'"
        case _:
            return unicodedata.normalize("NFKC", match[0])


def _decode_html_entity(html_entity: str) -> str:
    # Feeds often escape twice: &amp;amp; is one ampersand.
    name = html_entity[1:-1].rpartition(";")[2]
    if name.startswith("#") or f"{name};" in html5:
        return _CLEANING_PATTERN.sub(_get_replacement, html.unescape(f"&{name};"))
    return html_entity.replace("amp;", "")


def _build_key(text: str, keep_links: bool = False) -> bytes:
    if prefix := _REPOST_PREFIX.match(text):
        text = text[prefix.end() :]
    is_ascii = text.isascii()
    # Upper case first, because Turkish ı and i have the same capital but different folded forms.
    text = text.lower() if is_ascii else text.upper().casefold()
    if not keep_links:
        text = remove_urls(text)
    return text.encode().translate(None, _ASCII_WHITESPACE) if is_ascii else "".join(text.split()).encode()
