"""The CRF feature groups that a recipe can select. Each group is a list of feature templates."""

from collections.abc import Collection, Iterable

from mentionflow.ml.features import ORTHOGRAPHIC_FEATURES, POS_FEATURE
from mentionflow.ml.papers.features import (
    BROWN_PREFIX_LENGTHS,
    MAX_AFFIX_LENGTH,
    MAX_TREEBANK_TAG_COUNT,
    TABLE_BY_CONTEXT_FEATURE,
    TABLE_FEATURES,
    FeatureTemplate,
)

_WINDOW_3, _WINDOW_5 = (-1, 0, 1), (-2, -1, 0, 1, 2)
# A lexicon trained without embeddings has only the frequency class.
_LEXICON_CLASSES = ("frequency", "usage_fine", "usage_coarse", "meaning", "names")


def _make_unigrams(columns: Iterable[str], offsets: Collection[int] = (0,)) -> list[FeatureTemplate]:
    return [((column, offset),) for column in columns for offset in offsets]


def _make_ngrams(column: str, *offset_groups: Iterable[int]) -> list[FeatureTemplate]:
    return [tuple((column, offset) for offset in offsets) for offsets in offset_groups]


def _list_affixes(max_length: int) -> list[str]:
    return [f"{side}{length}" for side in ("start", "end") for length in range(1, max_length + 1)]


def _make_window_ngrams(column: str) -> list[FeatureTemplate]:
    pairs = ((-1, 0), (0, 1), (-2, 0), (0, 2))
    ngrams = _make_ngrams(column, *pairs, (-2, -1, 0), _WINDOW_3, (0, 1, 2), _WINDOW_5)
    return _make_unigrams([column], _WINDOW_5) + ngrams


_TIAN_WORD_TEMPLATES = _make_unigrams(["form"], _WINDOW_5) + _make_ngrams("form", (-1, 0), (0, 1), (-1, 1))
_TREEBANK_TEMPLATES = _make_unigrams([f"tag{rank + 1}" for rank in range(MAX_TREEBANK_TAG_COUNT)], _WINDOW_5)

FEATURE_GROUPS: dict[str, list[FeatureTemplate]] = {
    "standard": [
        *_make_unigrams([*ORTHOGRAPHIC_FEATURES, *_LEXICON_CLASSES]),
        *_make_unigrams(["norm", "shape", "suffix3", "usage_fine", "usage_coarse", "names"], (-1, 1)),
        *_make_unigrams(["norm", "shape", "usage_coarse"], (-2, 2)),
    ],
    "pos": _make_unigrams([POS_FEATURE], _WINDOW_5),
    "class-pairs": [(("norm", 0), ("usage_coarse", offset)) for offset in (-1, 1)]
    + _make_ngrams("usage_coarse", (-1, 0), (0, 1)),
    # Tian 2019
    "constant1": [
        *_TIAN_WORD_TEMPLATES,
        *_make_unigrams(["lower", "has_dash", "has_digit", "is_title", "is_upper", *_list_affixes(4)]),
        *_TREEBANK_TEMPLATES,
    ],
    "constant2": _TIAN_WORD_TEMPLATES
    + _make_unigrams(["is_title", "is_upper", "is_digits", "is_marks", *_list_affixes(3)], _WINDOW_5),
    "nooralahzadeh": [
        *_make_window_ngrams("form"),
        *_make_window_ngrams("brown16"),
        *_make_unigrams(["has_mark", "is_long_marks", "has_digit", "is_digits", "is_upper", "is_title"], _WINDOW_3),
        *_make_unigrams(
            ["is_abbreviation", "kind", "long_shape", "capitals", *_list_affixes(MAX_AFFIX_LENGTH)], _WINDOW_3
        ),
    ],
    "treebank-tags": _TREEBANK_TEMPLATES,
    "brown": _make_unigrams([f"brown{depth}" for depth in BROWN_PREFIX_LENGTHS])
    + _make_unigrams(["brown4", "brown8", "brown12"], (-1, 1)),
    "token-classes": _make_unigrams(["kind"], _WINDOW_3),
    "non-standard": _make_unigrams(["non_standard"], _WINDOW_5),
    "normal-form": _make_unigrams(["norm"], _WINDOW_5),
    # Le, Mallek and Sadat 2016
    "orthographic": _make_unigrams(_list_affixes(4)) + _make_unigrams(["capitals", "has_mark", "has_digit"], _WINDOW_3),
    "lexical": _make_unigrams(["lower", "word_count", "norm_count"]),
    "pos-window": _make_unigrams([POS_FEATURE], _WINDOW_5)
    + [(("form", offset), (POS_FEATURE, offset)) for offset in _WINDOW_5],
    "polysemy": _make_unigrams(["senses"], _WINDOW_3),
    "longest-ngram": _make_unigrams(["known_ngram"], _WINDOW_3),
    "syntax": _make_unigrams(["relation", "depth"], _WINDOW_3),
    "unigrams": _make_unigrams(["form"], _WINDOW_3),
    "bigrams": _make_ngrams("form", (-1, 0), (0, 1)),
    "trigrams": _make_ngrams("form", _WINDOW_3),
    # Jain et al. 2018
    "words": _make_unigrams(["lower", "is_title", "start4", "end4"]) + _make_unigrams(["form"], _WINDOW_5),
    "shapes": _make_unigrams(
        ["long_shape", "short_shape", "is_upper", "has_mark", "is_letters", "is_alphanumeric"], _WINDOW_5
    ),
    "word2vec": _make_unigrams(["word2vec"]),
    "name-lists": _make_unigrams(["listed_name"]),
    "emoji": _make_unigrams(["emoji", "emoji_gist"], _WINDOW_5),
    "language": _make_unigrams(["language"], _WINDOW_3),
}


def validate_feature_groups(groups: list[str]) -> list[str]:
    """Return `groups` without duplicates.

    Raises:
        ValueError: `groups` is empty or contains an unknown name.
    """
    for group in groups or [""]:
        if group not in FEATURE_GROUPS:
            raise ValueError(f"unknown feature group {group!r}. Available groups: {', '.join(FEATURE_GROUPS)}")
    return list(dict.fromkeys(groups))


def select_templates(
    groups: Iterable[str], lexicon_classes: Collection[str], has_pos_tags: bool
) -> list[FeatureTemplate]:
    """Return the distinct templates of `groups`, except those that need a missing lexicon class or missing POS tags."""
    missing = set(_LEXICON_CLASSES).difference(lexicon_classes) | (set() if has_pos_tags else {POS_FEATURE})
    templates = dict.fromkeys(template for group in groups for template in FEATURE_GROUPS[group])
    return [template for template in templates if missing.isdisjoint(column for column, _ in template)]


def reduce_templates(templates: Iterable[FeatureTemplate]) -> list[FeatureTemplate]:
    """Return the subset for out-of-domain examples: word and POS unigrams in a window of three tokens."""
    allowed = set(_make_unigrams(["form", "lower", "word", "norm", POS_FEATURE], _WINDOW_3))
    return [template for template in templates if template in allowed]


def get_required_tables(group: str) -> set[str]:
    """Return the names of the lookup tables that `group` reads. They are keys of a recipe's `crf.sources`."""
    table_by_column = {column: table for column, (table, _) in TABLE_FEATURES.items()} | TABLE_BY_CONTEXT_FEATURE
    columns = {column for template in FEATURE_GROUPS[group] for column, _ in template}
    return {table for column, table in table_by_column.items() if column in columns}
