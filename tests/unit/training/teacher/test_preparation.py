"""The teacher's corpus readers, its hold-out rule and its label files."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mentionflow import InputFileError, SettingsError
from mentionflow.training.teacher.corpora import READERS
from mentionflow.training.teacher.examples import JobSettings, read_job_file, split_words
from mentionflow.training.teacher.labels import read_labels, write_labels
from mentionflow.training.teacher.recipe import compute_duplicate_key, read_teacher_recipe, write_job_data

RECIPE_DIRECTORY = Path(__file__).parents[4] / "recipes" / "teacher"
MAMS = """<sentences><sentence><text>The Zorbo is bad</text><aspectTerms>
<aspectTerm from="4" to="9" polarity="negative" term="Zorbo"/></aspectTerms></sentence></sentences>"""
FINENTITY = """[{"content": "The Zorbo is bad", "annotations": [
{"start": 4, "end": 9, "value": "Zorbo", "tag": "Negative"}, {"start": 0, "end": 2, "value": "bad", "tag": "x"}]}]"""


@pytest.mark.parametrize(
    ("corpus_format", "content", "expected_label"),
    [
        ("sentiment-inline", "negative\tThe [Zorbo](company-negative) is bad\n", "negative"),
        ("semeval-topics", "1\tzorbo\t-2\tThe Zorbo is bad\t\n2\tquux\t1\tNo topic in here\n", "-2"),
        ("dong", "The $T$ is bad\nZorbo\n-1\n", "-1"),
        ("mitchell", "The\to\to\nZorbo\tb-organization\tb-negative\nis\to\to\nbad\to\to\n", "negative"),
        (
            "newsmtsc",
            '{"sentence_normalized": "The Zorbo is bad", "targets": [{"from": 4, "to": 9, "polarity": 2.0}]}',
            "2",
        ),
        ("mams", MAMS, "negative"),
        ("finentity", FINENTITY, "Negative"),
        (
            "tsa-md",
            '[{"text": "The Zorbo is bad", "targets": [{"location": {"begin": 4, "end": 9}, "sentiment": "n"}]}]',
            "n",
        ),
    ],
)
def test_target_reader_returns_span_and_label(tmp_path, corpus_format, content, expected_label):
    (path := tmp_path / "corpus.txt").write_text(content)
    [item] = READERS[corpus_format](path)
    assert (item.document.text, item.targets) == ("The Zorbo is bad", ((4, 9, expected_label),))


def test_qcri_reader_tags_word_with_its_stem(tmp_path):
    rows = ["header", "1\tA\t1\t1\twalkitab\tw+al+kitab\tCONJ+DET+NOUN", "1\tA\t1\t2\tEOS\tEOS\tEOS"]
    (path := tmp_path / "corpus.txt").write_text("\n".join(rows))
    [item] = READERS["qcri-pos"](path)
    assert item.document.spans == [(0, 8, "NOUN")]


def test_split_words_keeps_links_handles_and_emoji_sequences_whole():
    text = "@ab_c a@b #x's 🤦‍♀️ https://t.co/x?y $AAPL"
    expected = ["@ab_c", "a", "@", "b", "#x", "'", "s", "🤦‍♀️", "https://t.co/x?y", "$AAPL"]
    assert [text[start:end] for start, end in split_words(text)] == expected


@given(st.text())
def test_split_words_returns_ordered_disjoint_spans(text):
    offsets = [offset for span in split_words(text) for offset in span]
    assert offsets == sorted(offsets)


def write_recipe(directory, entity_types='["company"]'):
    long_post = "the queue at the Zorbo counter went around the block twice this morning and nobody came"
    (directory / "dev.txt").write_text(f"negative\t{long_post}\npositive\tI love [Zorbo](company-positive)!\n")
    train = [f"negative\tRT @a1: {long_post[:70]}…", "positive\ti LOVE [zorbo](company-positive) https://t.co/x"]
    (directory / "train.txt").write_text("\n".join([*train, "neutral\tIs [Quux](company-neutral) open?"]))
    (directory / "pool.txt").write_text("@b2 I love Zorbo\nfirst new post\nFirst new post!\nsecond new post\n")
    (path := directory / "teacher.toml").write_text(f"""
        encoder = "unused"
        types = {entity_types}
        train.entities.train = 2
        score.entities = ["dev"]
        label.pool = 0
        datasets.train = {{ files = ["train.txt"], format = "sentiment-inline" }}
        datasets.dev = {{ like = "train", files = ["dev.txt"] }}
        datasets.pool = {{ files = ["pool.txt"], format = "text" }}
    """)
    return read_teacher_recipe(path)


def test_job_data_excludes_copies_of_scored_texts(tmp_path):
    write_job_data(write_recipe(tmp_path), tmp_path, tmp_path / "job")
    [example] = read_job_file(tmp_path / "job/train/train.entities.xz")
    assert (example["entities"], example["sentiment"], example["targets"]) == ([[3, 7, ["company"]]], 1, [[3, 7, 1]])
    assert read_job_file(tmp_path / "job/label/pool.xz")["indices"] == [1, 3]


def test_job_data_unknown_entity_type_raises(tmp_path):
    with pytest.raises(SettingsError, match="'company'"):
        write_job_data(write_recipe(tmp_path, '["person"]'), tmp_path, tmp_path / "job")


def test_project_recipe_trains_on_no_scored_dataset():
    recipe = read_teacher_recipe(RECIPE_DIRECTORY / "teacher.toml")
    used = {*recipe.label, *(name for names in recipe.train.values() for name in names)}
    scored = {*recipe.hold_out, *(name for names in recipe.score.values() for name in names)}
    assert used | scored <= recipe.datasets.keys()
    assert not used & scored


def test_project_dev_posts_are_not_training_posts():
    def read_keys(pattern):
        items = (item for path in RECIPE_DIRECTORY.glob(pattern) for item in READERS["sentiment-inline"](path))
        return {compute_duplicate_key(item.document.text) for item in items} - {""}

    dev_keys = read_keys("posts/*-dev.txt")
    assert len(dev_keys) > 400
    assert not dev_keys & read_keys("posts/*-train.txt")


def test_labels_round_trip_and_reject_other_texts(tmp_path):
    columns = {
        "sentiments": np.array([[0.75, 0.25, 0], [0, 0, 1]]),
        "entity_counts": np.array([0, 1]),
        "entity_offsets": np.array([[5, 10]]),
        "entity_types": np.array([[0.5, 0.25]]),
        "entity_sentiments": np.array([[0, 0.125, 0.875]]),
        "word_counts": np.array([2, 2]),
        "pos_tags": np.array([0, 1, 1, 1]),
    }
    settings = JobSettings(["company", "product"], ["ADJ", "NOUN"], {}, 1, 1, 0, 0)
    write_labels(path := tmp_path / "pool.npz", ["bad day", "love Zorbo"], [0, 2], columns, 1, settings)
    assert list(read_labels(path, ["bad day", "held out", "love Zorbo"])) == [
        ("bad day", (0.75, 0.25, 0), [], [(0, 3, "ADJ"), (4, 7, "NOUN")]),
        ("love Zorbo", (0, 0, 1), [(5, 10, {"company": 0.5, "product": 0.25}, (0, 0.125, 0.875))], []),
    ]
    with pytest.raises(InputFileError, match="checksum"):
        list(read_labels(path, ["bad day", "love Zorbo"]))
