"""`mentionflow train`, and loading the model directories that it writes."""

import json
import shutil

import pytest

from mentionflow import Enricher, MentionflowError
from mentionflow.ml.model import get_bundled_model_directory
from tests.support.training_fixtures import predict_entities, run_command, run_command_without_extras

ENGINES = ["crf", pytest.param("neural", marks=pytest.mark.torch)]


@pytest.mark.parametrize("engine", ENGINES)
def test_train_from_scratch_is_reproducible_and_has_only_custom_types(engine, drug_corpus, cli, tmp_path):
    arguments = ("train", drug_corpus, "--engine", engine, "--from-scratch", "--epochs", 2, "-o")
    run_command(*arguments, tmp_path / "first")
    # A subprocess has another string hash seed, which exposes any dependence on set order.
    assert cli(*arguments, tmp_path / "second").returncode == 0
    assert (tmp_path / "first/model.json").read_text() == (tmp_path / "second/model.json").read_text()
    enricher = Enricher(model=tmp_path / "first")
    assert predict_entities(enricher, "ran out of Veltrazine in Paris") == [("Veltrazine", "drug")]
    assert "drugs.jsonl" in (tmp_path / "first/README.md").read_text()


@pytest.mark.parametrize("engine", ENGINES)
def test_train_fine_tuning_keeps_bundled_types(engine, drug_corpus, tmp_path):
    # The dev set annotates a type that the training file does not, and does not annotate companies.
    (dev := tmp_path / "dev.txt").write_text("ran out of [Amtavir](drug) in [Leeds](location)\nmy Samsung is broken\n")
    process = run_command(
        "train", drug_corpus, "-o", tmp_path / "model", "--engine", engine, "--epochs", 2, "--dev", dev
    )
    assert "F1 on own-dev: 100.0" in process.stderr
    enricher = Enricher(model=tmp_path / "model")
    assert predict_entities(enricher, "ran out of Amtavir in Leeds") == [("Amtavir", "drug"), ("Leeds", "location")]
    assert predict_entities(enricher, "my Samsung is broken") == [("Samsung", "company")]
    assert enricher.enrich([{"id": 1, "content": "hi"}])[0]["enrichment"]["model"] != "en-1"


def test_train_filters_engine_serves_entities(drug_corpus, tmp_path):
    flags = ("--engine", "filters", "--combination", "trm", "--from-scratch")
    run_command("train", drug_corpus, "-o", tmp_path / "model", *flags)
    assert predict_entities(Enricher(model=tmp_path / "model"), "we ran out of zolpirex today") == [
        ("zolpirex", "drug")
    ]


def test_train_recipe_builds_replacements_and_pos_tagger(tmp_path):
    (tmp_path / "pairs.norm").write_text("zzq\tsleep\nzzq\tsleep\n")
    (tmp_path / "tags.conll").write_text("dogs\tN\nbark\tV\n\ncats\tN\npurr\tV\n")
    (tmp_path / "recipe.toml").write_text("""
        name = "tiny"
        datasets.pairs = { files = ["pairs.norm"] }
        datasets.tags = { files = ["tags.conll"], labels = { N = "NOUN", V = "VERB" }, licence = "CC0" }
        replacements = { corpora = ["pairs"] }
        pos = { corpora = { tags = 5 } }
    """)
    run_command("train", tmp_path / "recipe.toml", "--data", tmp_path, "-o", tmp_path / "model")
    enrichment = Enricher(model=tmp_path / "model").enrich([{"id": 1, "content": "dogs zzq"}])[0]["enrichment"]
    assert enrichment["model"] == "tiny"
    assert [(token["norm"], token["pos"]) for token in enrichment["tokens"]] == [("dogs", "NOUN"), ("sleep", "VERB")]
    assert "| tags | pos |  | CC0 |" in (tmp_path / "model/README.md").read_text()


def test_train_invalid_arguments_fail_without_writing(drug_corpus, tmp_path):
    (recipe := tmp_path / "recipe.toml").write_text("[ner]\ncorpora = { a = 1 }\nepoch = 3\n")
    crf_arguments = (drug_corpus, "--engine", "crf", "--from-scratch", "-o")
    for arguments, message in [
        ((recipe, "-o", tmp_path / "model"), "ner.epoch: "),
        ((*crf_arguments, tmp_path), f"{tmp_path} exists"),
        ((*crf_arguments, recipe / "model"), f"Cannot write {recipe / 'model'}"),
        ((*crf_arguments, tmp_path / "model", "--combination", "trm"), "--combination requires engine filters"),
    ]:
        assert message in run_command("train", *arguments, expected_status=1).stderr
    assert list(tmp_path.iterdir()) == [recipe]


@pytest.mark.parametrize("command", ["train", "adapt"])
def test_neural_engine_without_torch_fails_fast_with_alternatives(command, drug_corpus, tmp_path):
    arguments = (command, drug_corpus, "--dev", drug_corpus, "-o", tmp_path / "model")
    (line,) = run_command_without_extras(*arguments, expected_status=1).stderr.splitlines()
    assert 'pip install ".[torch]"' in line and "--engine crf" in line


def test_train_output_equal_to_base_preserves_other_files(drug_corpus, tmp_path):
    directory = shutil.copytree(get_bundled_model_directory("en"), tmp_path / "model")
    (directory / "notes.txt").write_text("notes")
    run_command("train", drug_corpus, "--engine", "filters", "--from-scratch", "--base", directory, "-o", directory)
    assert predict_entities(Enricher(model=directory), "ran out of zolpirex") == [("zolpirex", "drug")]
    assert (directory / "notes.txt").read_text() == "notes"


@pytest.mark.parametrize(
    ("file_name", "corrupt", "message"),
    [
        ("ner.safetensors", lambda content: content[:-1], r"ner\.safetensors"),
        ("pos.safetensors", None, r"pos\.safetensors is missing"),
        ("model.json", None, r"model\.json: No such file"),
        ("model.json", lambda content: content.replace(b'"name"', b"name"), r"model\.json, line 3: .*JSON"),
        ("model.json", lambda content: content.replace(b'"name"', b'"nom"'), r"model\.json.*: name: "),
        ("model.json", lambda content: json.dumps({"format": 2}).encode(), r"model\.json has format.* 2"),
    ],
)
def test_enricher_corrupt_model_error_names_file(tmp_path, file_name, corrupt, message):
    path = shutil.copytree(get_bundled_model_directory("en"), tmp_path / "model") / file_name
    if corrupt:
        path.write_bytes(corrupt(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(MentionflowError, match=message):
        Enricher(model=path.parent)
