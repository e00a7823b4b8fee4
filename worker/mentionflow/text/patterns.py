"""Token kinds, the regular expression of each, and the rules that differ between languages.

The patterns run on clean text without whitespace. Every repetition is bounded, or is possessive and always followed by
a match, so scanning takes linear time.
"""

from collections.abc import Iterable
from typing import Annotated

import regex
from pydantic import BaseModel, ConfigDict, StringConstraints

from mentionflow.lang.resources import load_resource

_RuleWord = Annotated[str, StringConstraints(pattern=r"^[\w/']+$", to_lower=True)]
_Punctuation = Annotated[str, StringConstraints(pattern=r"^[^\w\s]+$")]
_Clitic = Annotated[str, StringConstraints(pattern=r"^\w*'\w+$", to_lower=True)]
_Contraction = Annotated[str, StringConstraints(pattern=r"^\w+\+[\w']+$", to_lower=True)]


class TokenRules(BaseModel):
    """A language's tokenizer exceptions: the `tokens` section of a recipe and of a model's manifest.

    With the defaults, text is split only at whitespace, punctuation and symbols.

    Attributes:
        abbreviations: Words that keep their trailing period.
        kept_whole: Words that contain a slash or start with an apostrophe, and are one token.
        clitics: Suffixes with an apostrophe that are separate tokens.
        contractions: Words that are two tokens even without an apostrophe, with `+` at the boundary.
        marks: Punctuation sequences that are one token.
        joins_hyphens: Whether every hyphenated compound is one token.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    abbreviations: tuple[_RuleWord, ...] = ()
    kept_whole: tuple[_RuleWord, ...] = ()
    clitics: tuple[_Clitic, ...] = ()
    contractions: tuple[_Contraction, ...] = ()
    marks: tuple[_Punctuation, ...] = ()
    joins_hyphens: bool = False


ENGLISH_RULES = TokenRules(**load_resource("tokenizer", "en"))

# Each word list of lang/xx/tokenizer.toml as a regular expression without an enclosing group.
ALTERNATIONS = {name: "|".join(items) for name, items in load_resource("tokenizer").items()}

_LETTER = r"[[\p{L}\p{M}]--[\ufe0e\ufe0f\u20e3\u2139]]"
_ALNUM = rf"[{_LETTER}\p{{Nd}}]"
_END = rf"(?!{_ALNUM})"
_START = rf"(?<!{_ALNUM})"
_AMOUNT = r"(?:\d{1,15}+(?:[.,]\d{1,15}+){0,5}|\.\d{1,6}+)"
_URL_CHARACTER = r"[[\p{L}\p{M}\p{N}!-~]--[<>\"()\[\]{}\ufe0f]]"
_URL_TAIL = rf"(?:{_URL_CHARACTER}|\({_URL_CHARACTER}{{0,200}}+\))*(?<![.,;:!?'*\-])"
_PICTOGRAPH = r"[\p{Extended_Pictographic}\p{Emoji_Modifier}][\p{Emoji_Modifier}\ufe0e\ufe0f\U000e0020-\U000e007f]*+"

# The first pattern that matches wins. These come first, then the word pattern, then `_FALLBACK_PATTERNS`.
_PRIORITY_PATTERNS = {
    "email": r"(?<![\w.+\-])\w[\w.+\-]{0,63}+@(?:[\w\-]{1,63}+\.){1,5}\p{L}{2,24}+",
    "url": rf"""(?i:https?://|{_START}www\.(?=\w))(?:…|{_URL_TAIL})
        | (?<![\w.\-])(?:[A-Za-z0-9\-]{{1,63}}+\.){{1,4}}
          (?:[a-z]{{2,6}}/(?=\w){_URL_TAIL}|(?:{ALTERNATIONS["domain_suffixes"]}|COM){_END}(?!\.[a-z]{{2}}\b)/?)""",
    "handle": rf"""{_START}@\w++(?:(?:\.[a-z0-9\-]{{1,63}}+){{2,4}}|@(?:[\w\-]{{1,63}}+\.){{1,5}}\p{{L}}{{2,24}}+)?
        | {_START}/?u/[\w\-]{{3,20}}+""",
    "hashtag": rf"\#(?=[\d_]{{0,30}}+\p{{L}})[{_ALNUM}_]++",
    "emoji": rf"""\p{{Regional_Indicator}}{{1,2}} | [\d\#*]\ufe0f?\u20e3
        | (?![™©®](?!\ufe0f)){_PICTOGRAPH}(?:\u200d(?:{_PICTOGRAPH})?)*+""",
    "emoticon": rf"""</?3++(?![\d.,]?\d) | ¯\\_\(ツ\)_/¯ | \\[om]/
        | >?[:;=]['\-^]?(?:\)++|\(++|[\]\[]|(?:D++|[PpOoSsxX3]|[/\\|*$@](?![/\\])){_END})
        | {_START}(?:\(-?[:;]|[xX]D++|D:|\^[_.\-]{{0,9}}\^|[\->=;*T]_{{1,9}}[\-<=;*T]|-\.-|>\.<|[oO0][_.][oO]){_END}""",
    "money": rf"""(?:US|AU|CA|NZ|[ACR])?\p{{Sc}}{_AMOUNT}(?:(?i:{ALTERNATIONS["magnitudes"]}){_END})?
        | {_AMOUNT}[kK]?(?:\p{{Sc}}(?!\d)|(?i:{ALTERNATIONS["currencies"]}){_END})""",
    "phone": rf"""(?:\+\d{{1,3}}(?:[\-.]?\d){{7,12}}
        | (?:1[\-.])?(?:\(\d{{3}}\)-?|\d{{3}}[\-.])\d{{3}}[\-.]\d{{4}}){_END}""",
    "date": rf"""(?:\d{{4}}-\d\d-\d\d | \d\d?/\d\d?/(?:\d\d){{1,2}} | \d\d?-\d\d?-(?:\d\d){{1,2}}
        | \d\d?\.\d\d?\.\d{{4}} | \d\d?-?(?i:{ALTERNATIONS["months"]})(?:-?(?:\d\d){{1,2}})?){_END}""",
    "time": rf"""(?:[012]?\d(?:[:.][0-5]\d)?(?i:[ap]m|[ap]\.m\.?) | [012]?\d(?::[0-5]\d){{1,2}}
        | [012]?\dh[0-5]\d){_END}""",
    "age": rf"\d{{1,3}}-?(?i:{ALTERNATIONS['age_suffixes']}){_END}",
    "score": rf"(?:\d\d?-\d\d? | \d\d?(?:\.\d)?/(?:5|10|100)){_END}(?![\-/.:]\d)",
    # 2G to 6G are mobile networks, not grams.
    "quantity": rf"(?![2-6]G){_AMOUNT}(?:(?i:{ALTERNATIONS['units']}){_END}|°[CFcf]?)",
    "number": rf"(?:\d\d?/\d\d?|{_START}{_AMOUNT}[kK]?|\d++){_END} | \p{{No}}",
}
_NUMERIC_START = r"[\d.+(\p{Sc}\p{No}] | [A-Z]{1,2}\p{Sc}"
_FALLBACK_PATTERNS = {
    "punct": r"[.…]++(?![!?]) | [.…!?]++ | -++ | ,++ | \*++ | _++ | [\p{P}--[\#%&@]]",
    "symbol": r"(?P<repeated>\S)(?P=repeated)*+",
}
TOKEN_KINDS = (*_PRIORITY_PATTERNS, "word", *_FALLBACK_PATTERNS, "retweet")


def compile_token_pattern(rules: TokenRules) -> regex.Pattern[str]:
    """Compile the pattern that matches one token. The name of the matching group is the token's kind."""
    patterns = [*_PRIORITY_PATTERNS.items(), ("word", _build_word_regex(rules)), *_FALLBACK_PATTERNS.items()]
    if rules.marks:
        patterns.insert(TOKEN_KINDS.index("punct"), ("punct", build_alternation(rules.marks)))
    if rules.joins_hyphens:  # 24-jarige is one word, so this must precede the number pattern.
        patterns.insert(TOKEN_KINDS.index("number"), ("word", rf"\d{{1,4}}+(?:-\p{{L}}{_ALNUM}*+)++"))
    groups = [f"(?P<{kind}>{pattern})" for kind, pattern in patterns]
    # One lookahead skips all numeric kinds, which account for most of the matching time.
    numeric_groups = slice(TOKEN_KINDS.index("money"), TOKEN_KINDS.index("number") + 1 + rules.joins_hyphens)
    groups[numeric_groups] = [f"(?={_NUMERIC_START})(?:{'|'.join(groups[numeric_groups])})"]
    # (?-f) disables full case folding (ß = ss), which is slow and not needed.
    return regex.compile(f"(?-f){'|'.join(groups)}", regex.VERBOSE | regex.V1)


def build_alternation(words: Iterable[str]) -> str:
    """Build a case-insensitive regular expression that matches any of `words`, and nothing if there are none."""
    return f"(?i:{'|'.join(map(regex.escape, words)) or '(?!)'})"


def _build_word_regex(rules: TokenRules) -> str:
    joiners = r"'\u200c\u200d" + (r"\-" if rules.joins_hyphens else "")
    abbreviation, kept_whole = build_alternation(rules.abbreviations), build_alternation(rules.kept_whole)
    bound_prefix = ALTERNATIONS["bound_prefixes"]
    return rf"""(?:\p{{L}}\.){{2,8}}{_END} | \p{{Lu}}(?:\.\p{{Lu}}){{1,7}}{_END} | {abbreviation}\.(?!\.)
        | [vV]\d{{1,4}}(?:\.\d{{1,4}}){{1,3}}{_END} | {kept_whole}{_END} | [wW]/ | [CF](?:\+\+|\#){_END}
        | (?i:(?:{bound_prefix})-(?=\p{{L}}{{2}}))? (?:{_ALNUM}{{1,4}}+&(?={_ALNUM}{{1,2}}+{_END}))?
          {_ALNUM}++ (?:[{joiners}]{_ALNUM}++ | \*{{1,4}}+\p{{Ll}}++ | (?<=\p{{Lu}})-\d++{_ALNUM}*+)*+"""
