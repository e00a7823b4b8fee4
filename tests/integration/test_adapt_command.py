"""`mentionflow adapt`, on a small CRF that knows only locations and on posts about drugs."""

import json

import pytest

from mentionflow import Enricher

TEMPLATES = ["i take {} every morning", "the doctor put me on {} again", "ran out of {} today", "is {} safe with wine?"]
DRUGS = ["zolpirex", "amtavir", "cortexol", "lumiprazole"]
LOCATION_EXAMPLE = {"content": "we flew to Oslo", "entities": [[11, 15, "location"]]}


@pytest.fixture
def run_adapt(cli, tmp_path):
    """A function that adapts the model `base` into `adapted` with one dev example, and returns standard output."""

    def write_jsonl(name, records):
        (tmp_path / name).write_text("".join(json.dumps(record) + "\n" for record in records))
        return tmp_path / name

    training_path = write_jsonl("train.jsonl", [LOCATION_EXAMPLE])
    training = cli("train", training_path, "-o", tmp_path / "base", "--engine", "crf", "--from-scratch")
    assert training.returncode == 0, training.stderr
    posts = [{"id": 1, "content": template.format(drug)} for template in TEMPLATES for drug in DRUGS]
    catalog = [{"id": drug, "name": drug, "type": "drug"} for drug in DRUGS]

    def run_adapt(dev_example):
        inputs = [write_jsonl("posts.jsonl", posts), "--catalog", write_jsonl("catalog.jsonl", catalog)]
        models = ["--model", tmp_path / "base", "-o", tmp_path / "adapted"]
        result = cli("adapt", *inputs, *models, "--dev", write_jsonl("dev.jsonl", [dev_example]), "--rounds", 1)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run_adapt


def test_adapt_catalog_matches_improve_model(run_adapt, tmp_path):
    output = run_adapt({"content": "ran out of amtavir again", "entities": [[11, 18, "drug"]]})
    assert "0.0 before, 100.0 after" in output
    (record,) = Enricher(model=tmp_path / "adapted").enrich([{"id": 1, "content": "i take zolpirex"}])
    assert [(entity["type"], entity["source"]) for entity in record["enrichment"]["entities"]] == [("drug", "model")]
    assert "self-labelled" in json.dumps(json.loads((tmp_path / "adapted/model.json").read_text())["parts"]["ner"])


def test_adapt_without_improvement_writes_no_model(run_adapt, tmp_path):
    assert "100.0 before" in run_adapt(LOCATION_EXAMPLE)
    assert not (tmp_path / "adapted").exists()
