"""Training the spelling corrector."""

import json

import pytest

from mentionflow.ml.model import Model
from mentionflow.spelling.corrector import normalize_tokens
from mentionflow.text.vocabulary import Vocabulary
from tests.support.training_fixtures import run_command


def write_norm_file(path, posts):
    """Write `posts` as spelling pairs. In a post, `raw>norm` is a correction, and + in `norm` is a space."""
    documents = ([(word.partition(">")[0], word.rpartition(">")[2]) for word in post.split()] for post in posts)
    blocks = ("".join(f"{raw}\t{norm.replace('+', ' ')}\n" for raw, norm in pairs) for pairs in documents)
    path.write_text("\n".join(blocks))
    return path


def predict_corrections(model_directory, text):
    """Run the corrector without NER, because a false positive entity would suppress a correction."""
    tokens = normalize_tokens(Vocabulary().tokenize([text]), [], Model(model_directory).spelling_corrector)
    return [norm for *_, norm in tokens.replacements]


def evaluate_spelling(*arguments):
    return json.loads(run_command("evaluate", "--json", *arguments).stdout)


def test_train_norm_file_updates_bundled_corrector(tmp_path):
    posts = ["the dlvy>delivery was late tho", "please send a new ccn>card+number", "my check>checkout out> failed"]
    pairs = write_norm_file(tmp_path / "custom.norm", posts)
    run_command("train", pairs, "-o", tmp_path / "model")
    text = "ppl say the dlvy is slow tho and ask for my ccn at check out"
    assert predict_corrections(tmp_path / "model", text) == ["people", "delivery", "card number", "checkout"]
    assert "custom.norm" in (tmp_path / "model/README.md").read_text()
    before, after = evaluate_spelling(pairs), evaluate_spelling(pairs, "--model", tmp_path / "model")
    assert (after["precision"], after["to_correct"], after["words"]) == (100, 4, 14)
    assert after["err"] > before["err"]


def test_train_norm_file_words_are_not_tagged_as_entities(tmp_path):
    pairs = write_norm_file(tmp_path / "custom.norm", ["the dlvy>delivery", "my shpmt>shipment"])
    run_command("train", pairs, "-o", tmp_path / "model")
    assert evaluate_spelling(pairs, "--model", tmp_path / "model")["err"] == 100


def test_model_card_repeated_training_lists_all_files(tmp_path):
    run_command("train", write_norm_file(tmp_path / "first.norm", ["the dlvy>delivery"]), "-o", tmp_path / "model")
    pairs = write_norm_file(tmp_path / "second.norm", ["my acct>account"])
    run_command("train", pairs, "--base", tmp_path / "model", "-o", tmp_path / "model")
    card = (tmp_path / "model/README.md").read_text()
    assert "first.norm" in card and "second.norm" in card


@pytest.mark.torch
def test_train_spelling_recipe_generalizes_to_unseen_words(tmp_path):
    verbs = ["walk", "talk", "read", "cook", "sing", "jump", "paint", "work", "rest", "wait", "call", "look", "drink"]
    templates = ["we are {} today", "they were {} at home", "she is {} now"]
    texts = [template.format(f"{verb}ing") for template in templates for verb in [*verbs, "sleep"]]
    (tmp_path / "texts.txt").write_text("\n".join(texts))
    posts = [templates[index % 3].format(f"{verb}in>{verb}ing") for index, verb in enumerate(verbs)]
    write_norm_file(tmp_path / "pairs.norm", posts)
    (tmp_path / "recipe.toml").write_text("""
        datasets.pairs.files = ["./pairs.norm"]
        datasets.texts = { files = ["./texts.txt"], format = "text" }
        spelling = { corpora = ["pairs"], texts = ["texts"] }
    """)
    run_command("train", tmp_path / "recipe.toml", "-o", tmp_path / "model")
    assert predict_corrections(tmp_path / "model", "they are sleepin at home now") == ["sleeping"]
