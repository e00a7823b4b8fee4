"""The feature columns and templates of the CRF's feature groups."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mentionflow import MentionflowError
from mentionflow.ml.model import Model, get_bundled_model_directory
from mentionflow.ml.papers.features import ContextFeatureHasher, DependencyParser, is_word_template
from mentionflow.text.vocabulary import Segments, Vocabulary, Word
from mentionflow.training.papers.feature_groups import FEATURE_GROUPS, reduce_templates
from tests.support.training_fixtures import REPOSITORY_ROOT

ENGLISH, SPANISH = Model(get_bundled_model_directory("en")), Model(get_bundled_model_directory("es"))
MANUAL = (REPOSITORY_ROOT / "docs/methods.md").read_text()


def tokenize_to_segments(*texts):
    return Vocabulary().tokenize(texts).segments


def encode_as_letters(values):
    """Replace each distinct value with a letter, in order of first occurrence."""
    distinct = list(dict.fromkeys(values))
    return "".join(chr(ord("a") + distinct.index(value)) for value in values)


@pytest.mark.parametrize(
    ("column", "text", "expected"),
    [
        ("long_shape", "iPhone7 McCoy", ["xXxxxx0", "XxXxx"]),
        ("short_shape", "iPhone7 McCoy", ["xXx0", "XxXx"]),
        ("capitals", "I NASA Ann eBay dog 7", ["one", "all", "first", "mixed", "none", "none"]),
        ("end3", "Cats at", ["ats", ""]),
        ("is_abbreviation", "U.N. NATO Nato", ["1", "1", ""]),
        ("is_long_marks", "!!! ! a", ["1", "", ""]),
        ("non_standard", "luv love sooooo", ["1", "", "1"]),
        ("emoji", "😭 :) 👍🏽", ["LOUDLY CRYING FACE", "", "THUMBS UP SIGN"]),
        ("emoji_gist", "😊 😍 😂", ["SMILING", "SMILING", "TEARS"]),
        ("brown4", "The my #Zolpirex dog", ["0010", "0010", "1101", "none"]),
        ("tag1", "RUN the dog", ["VB", "DT", "none"]),
        ("tag2", "run the dog", ["NN", "", ""]),
        ("senses", "run runs cities baking licence", ["7", "7", "2", "1", "0"]),
    ],
)
def test_word_column_returns_expected_values(column, text, expected, build_tables):
    columns = ENGLISH.create_feature_columns(build_tables(["brown", "treebank-tags", "polysemy"]))
    assert columns.compute_columns([column], tokenize_to_segments(text).get_words()) == {column: expected}


@pytest.mark.parametrize(
    ("column", "texts", "expected"),
    [
        ("word_count", ["Go go now", "go"], "aabb"),
        ("norm_count", ["u and you"], "aba"),
        # The lengths are 1, 2, 3, 3, 0. No n-gram crosses a text boundary.
        ("known_ngram", ["the night is long ago", "the", "night"], "abccdaa"),
        # Unlisted; B and I of a drug; a one-word bird; in both gazetteers; B and I of a bird.
        ("listed_name", ["a Night Owl forte owl zolpirex night owl", "night", "owl"], "abccdefgad"),
        ("language", ["no quiero ir mañana because they never answer"], "aaaabbbb"),
        pytest.param("depth", ["The dog chased the cat"], "abcab", marks=pytest.mark.methods),
        pytest.param("relation", ["The dog chased the cat"], "abcad", marks=pytest.mark.methods),
    ],
)
def test_context_column_distinguishes_expected_tokens(column, texts, expected, build_tables):
    columns = (SPANISH if column == "language" else ENGLISH).create_feature_columns(
        build_tables(["name-lists", "longest-ngram"])
    )
    (keys,) = ContextFeatureHasher(columns, [((column, 0),)]).compute_keys(tokenize_to_segments(*texts), np.empty(0))
    assert encode_as_letters(keys.tolist()) == expected


@given(st.lists(st.lists(st.sampled_from(["a", "b", "ab", "A"]), min_size=1, max_size=6), min_size=1, max_size=4))
def test_ngram_hashes_equal_only_for_equal_ngrams(sequences):
    templates = [
        template for template in FEATURE_GROUPS["nooralahzadeh"] if len(template) > 1 and template[0][0] == "form"
    ]
    segments = Segments.from_sequences([[Word(form, "word") for form in forms] for forms in sequences])
    ngrams = [
        (template, *(forms[index + offset] if 0 <= index + offset < len(forms) else None for _, offset in template))
        for template in templates
        for forms in sequences
        for index in range(len(forms))
    ]
    keys = (
        ContextFeatureHasher(ENGLISH.create_feature_columns({}), templates)
        .compute_keys(segments, np.empty(0))
        .ravel()
        .tolist()
    )
    assert len(set(keys)) == len(set(ngrams)) == len(set(zip(keys, ngrams, strict=True)))


def test_reduce_templates_keeps_adjacent_word_and_pos_unigrams():
    reduced = reduce_templates(FEATURE_GROUPS["constant2"] + FEATURE_GROUPS["pos"])
    assert reduced == [((name, offset),) for name in ("form", "pos") for offset in (-1, 0, 1)]


@pytest.mark.parametrize("group", FEATURE_GROUPS)
def test_manual_per_word_column_matches_templates(group):
    (row,) = (line for line in MANUAL.split("\n") if line.startswith(f"| `{group}` |") and line.count("|") == 5)
    assert row.endswith("| yes |" if all(map(is_word_template, FEATURE_GROUPS[group])) else "| no |")


def test_feature_group_missing_dependency_error_names_it():
    with pytest.raises(MentionflowError, match=r"\[mixing\]"):
        ContextFeatureHasher(ENGLISH.create_feature_columns({}), FEATURE_GROUPS["language"])
    with pytest.raises(MentionflowError, match=r'"\.\[methods\]".*xx_core_news_sm'):
        DependencyParser("xx")
