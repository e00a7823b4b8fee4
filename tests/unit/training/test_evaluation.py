"""Metrics, experiments and `mentionflow evaluate`."""

import json
import re
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nervaluate import Evaluator

from mentionflow.errors import MentionflowError, SettingsError
from mentionflow.training.corpus.document import Document, Span
from mentionflow.training.evaluation.experiment import Experiment, split_folds
from mentionflow.training.evaluation.metrics import SpanComparison, fit_calibration, score_all_schemes
from mentionflow.training.evaluation.spelling import WordComparison, score_spelling
from mentionflow.training.papers.tagsets import TIAN_TAG_MAP
from tests.support.training_fixtures import run_command


@st.composite
def draw_disjoint_spans(draw):
    offsets = sorted(draw(st.sets(st.integers(0, 20), min_size=2, max_size=9)))
    spans = [Span(start, end, draw(st.sampled_from("abO"))) for start, end in pairwise(offsets)]
    return [span for span in spans if span.label != "O"] or [Span(*offsets[:2], "a")]


def test_score_all_schemes_each_error_kind_returns_expected_f1():
    gold = [Span(0, 3, "a"), Span(4, 7, "a"), Span(8, 11, "a"), Span(12, 15, "b"), Span(16, 19, "b")]
    # Two matches with one surface form, a type error, a boundary error, a false negative and a false positive.
    predicted = [Span(0, 3, "a"), Span(4, 7, "a"), Span(8, 11, "b"), Span(12, 14, "b"), Span(20, 23, "a")]
    scores = score_all_schemes([SpanComparison("one one two six ten new", gold, dict.fromkeys(predicted, 1.0))])
    f1 = {scheme: by_type["all"].f1 for scheme, by_type in scores.items()}
    assert f1 == {"conll": 40, "untyped": 60, "muc": 60, "semeval-partial": 70, "semeval-type": 60, "surface": 25}
    assert scores["conll"]["a"] == (2, 3, 3)


@given(draw_disjoint_spans(), draw_disjoint_spans())
def test_score_all_schemes_overlap_groups_match_nervaluate_on_whole_text(gold, predicted):
    scores = score_all_schemes([SpanComparison("x" * 20, gold, dict.fromkeys(predicted, 1.0))])
    inputs = (
        [[{"label": label, "start": start, "end": end - 1} for start, end, label in spans]]
        for spans in (gold, predicted)
    )
    results = Evaluator(*inputs, tags=["a", "b"], loader="dict").evaluate()
    for name, expected in {"all": results["overall"], **results["entities"]}.items():
        for scheme, counts in (("semeval-partial", expected["partial"]), ("semeval-type", expected["ent_type"])):
            assert scores[scheme][name] == (counts.correct + counts.partial / 2, counts.actual, counts.possible)


def test_fit_calibration_doubled_logits_returns_half_slope():
    rng, span = np.random.default_rng(0), Span(0, 1, "a")
    comparisons = [
        SpanComparison(
            "x", [span] if rng.random() < 1 / (1 + np.exp(-logit)) else [], {span: 1 / (1 + np.exp(-2 * logit))}
        )
        for logit in rng.normal(0, 1.5, 5000)
    ]
    assert fit_calibration(comparisons) == pytest.approx((0.5, 0), abs=0.07)


def test_score_spelling_each_error_kind_returns_expected_scores():
    correct, incorrect, undetected = ("u", "you", "you"), ("ur", "your", "you're"), ("r", "are", "r")
    words = [correct, correct, incorrect, undetected, ("wit", "wit", "with"), ("a", "a", "a")]
    scores = score_spelling([WordComparison(*word) for word in words])
    assert (scores.error_reduction, scores.corrections.f1, scores.detection.f1) == (25, 50, 75)


def test_evaluate_foreign_type_names_maps_them_and_lists_errors(tmp_path):
    corpus = tmp_path / "gold.conll"
    corpus.write_text(
        "we\tO\nflew\tO\nto\tO\n#Chicago\tB-LOC\nwith\tO\n@ann\tB-PER\n\nthe\tO\nbus\tB-ORG\nis\tO\nlate\tO\n"
    )
    scores = json.loads(run_command("evaluate", corpus, "--json", "--errors").stdout)["conll"]
    assert scores["all"] == {"precision": 100, "recall": 50, "f1": 66.67, "found": 1, "gold": 2}
    assert scores["location"]["f1"] == 100
    assert "text 2: expected 'bus' company, predicted nothing" in run_command("evaluate", corpus, "--errors").stdout


def test_evaluate_treebank_reports_upos_accuracy_without_custom_stages(tmp_path, monkeypatch):
    monkeypatch.setenv("MENTIONFLOW_STAGES", "missing_module:MissingStage")
    rows = [("@ann", "X"), ("the", "DET"), ("bus", "NOUN"), ("is", "AUX"), ("slow", "VERB")]
    corpus = tmp_path / "gold.conllu"
    corpus.write_text("".join(f"{n}\t{word}\t_\t{tag}\t_\t_\t0\t_\t_\t_\n" for n, (word, tag) in enumerate(rows, 1)))
    assert run_command("evaluate", corpus).stdout == "UPOS accuracy 75.0 on 4 words\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("penn.conll", "The DT\ndogs NNS\n", "tagset, such as 'DT'"),
        ("none.jsonl", '{"text": "dogs", "tokens": []}', "no tagged words"),
    ],
)
def test_evaluate_corpus_without_upos_tags_fails(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    assert message in run_command("evaluate", tmp_path / name, "--task", "pos", expected_status=1).stderr


def test_split_folds_covers_corpus_and_groups_duplicates():
    documents = [Document(f"{prefix}post number {index}") for index in range(11) for prefix in ("", "RT @ann: ")]
    folds = split_folds(documents, 4, seed=3)
    fold_texts = [document.text for fold in folds for document in fold]
    assert sorted(fold_texts) == sorted(document.text for document in documents)
    assert [len({document.compute_dedup_key() for document in fold}) for fold in folds] == [3, 3, 3, 2]
    with pytest.raises(SettingsError, match="11 distinct texts into 12 folds"):
        split_folds(documents, 12, seed=3)


def test_experiment_test_texts_do_not_leak_into_training(write_recipe):
    """Each word has a unique tag, so any leak through a duplicate or a feature table scores above zero."""
    corpus = "".join(f"{'bcdfghjklm'[index % 10]}{'aeiou'[index // 10]}x T{index}\n\n" for index in range(12))
    recipe = """
        experiment = { folds = 3, tagset = "own" }
        pos = { corpora = { words = 3, copy = 3 }, crf.features = ["unigrams"] }
    """
    result = Experiment(*write_recipe(recipe, words=corpus, copy=corpus), "pos").run()
    assert (len(result.comparisons), result.score) == (12, 0)
    leaky_recipe = recipe.replace('["unigrams"]', '["treebank-tags"], crf.sources.treebank = ["copy"]')
    with pytest.raises(SettingsError, match=r"crf\.sources\.treebank yields an empty table"):
        Experiment(*write_recipe(leaky_recipe, words=corpus, copy=corpus), "pos")


def test_experiment_tian_tagset_merges_penn_tags(write_recipe, tmp_path):
    assert len(set(TIAN_TAG_MAP.values())) == 17
    recipe = 'experiment = { test = "test", tagset = "%s" }\npos = { corpora = { train = 9 } }'
    files = {"train": "we PRP\nput VBD\nit PRP\n", "test": "they PRP\nput VBP\nit PRP\ndown PRP\n"}
    assert Experiment(*write_recipe(recipe % "own", **files), "pos").run().comparisons[0].gold[1].label == "VBP"
    ((_, gold, predicted),) = Experiment(*write_recipe(recipe % "tian", **files), "pos").run().comparisons
    assert gold[1].label == "VB" and gold[1] in predicted
    (tmp_path / "penn").write_text("The DT\ndogs NNS\nwill MD\nbark VB\nin IN\nLondon JJ\n")
    process = run_command("evaluate", tmp_path / "penn", "--tagset", "tian", "--json")
    assert json.loads(process.stdout) == {"accuracy": 83.33, "words": 6}


def test_evaluate_ablate_isolates_informative_group(tmp_path):
    """The label of "bath" is the XOR of its two neighbors, so only a trigram can predict it."""
    phrases = ["to [bath](place) spa", "a [bath](place) mat", "to bath mat", "a bath spa"]
    corpus = tmp_path / "places.txt"
    corpus.write_text("".join(f"{phrase} number {index}\n" for phrase in phrases for index in range(12)))
    arguments = ("evaluate", corpus, "--ablate", "--folds", 2, "--features", "unigrams,emoji,trigrams")
    rows = json.loads(run_command(*arguments, "--json").stdout)
    assert list(rows) == ["unigrams", "+ emoji", "+ trigrams", "all"]
    assert rows["+ emoji"]["f1"] < 80 and rows["+ trigrams"]["f1"] == 100
    assert all(row["warm_us"] > 0 and row["cold_us"] > 0 for row in rows.values())
    assert re.search(r"\+ trigrams +100\.0 +\+\d", run_command(*arguments).stdout)


@pytest.mark.parametrize("flags", [[], ["--engine", "crf"]])
def test_evaluate_recipe_either_engine_scores_all_folds(flags, write_recipe, tmp_path):
    write_recipe('ner = { engine = "filters", corpora = { drugs = 1 } }')
    scores = json.loads(run_command("evaluate", tmp_path / "recipe.toml", "--json", *flags).stdout)["conll"]["drug"]
    assert scores["gold"] == 32 and scores["f1"] > 80


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('crf.features = ["browne"]', "'browne'. Available groups: standard, "),
        ("crf.features = []", "unknown feature group ''"),
        ('crf.features = ["brown"]', "group brown .*crf.sources.brown"),
        ('crf = { features = ["brown"], sources.brown = ["ngrams"] }', "news.txt, line 1: .*cluster"),
        ('crf = { features = ["polysemy"], sources.wordnet = ["ngrams"] }', "news.txt, line 1: .*WordNet"),
        ("crf.l2 = [0.1, -1]", "ner.crf.l2.1: "),
        ("crf.reduced = true", "crf.reduced requires .*mix"),
        ("mix = { towns = 1 }", "towns is in both"),
    ],
)
def test_experiment_invalid_crf_option_error_names_key(text, message, write_recipe):
    recipe = f'experiment.folds = 2\n[ner]\nengine = "crf"\ncorpora = {{ towns = 1 }}\n{text}'
    with pytest.raises(MentionflowError, match=message):
        Experiment(*write_recipe(recipe), "ner")
