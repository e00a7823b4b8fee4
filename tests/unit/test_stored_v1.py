"""The model directories and enriched records that release 0.1.0 stored."""

import json
import shutil
from importlib.resources import files
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from mentionflow import Enricher

STORED = Path(__file__).parents[1] / "cases" / "stored-v1"
SCHEMA = Path(__file__).parents[2] / "schemas" / "enriched-mention.schema.json"
# A trained model holds copies of these files of the bundled en-1. The manifest has their checksums.
INHERITED_FILES = ("lexicon.safetensors", "pos.safetensors", "replacements.json", "spelling.safetensors")


def read_json_lines(name):
    return [json.loads(line) for line in (STORED / name).read_bytes().splitlines()]


@pytest.mark.parametrize(
    ("name", "language", "inherited_files"), [("it-tiny", "it", ()), ("en-own", "en", INHERITED_FILES)]
)
def test_stored_model_reproduces_stored_output(tmp_path, name, language, inherited_files):
    directory = shutil.copytree(STORED / "models" / name, tmp_path / name)
    for file_name in inherited_files:
        shutil.copy(files("mentionflow") / "models" / "en" / file_name, directory)
    records = Enricher(model=directory, languages=language).enrich(read_json_lines(f"inputs/texts-{language}.jsonl"))
    assert len(records) == 10
    assert records == read_json_lines(f"models/{name}.output.jsonl")


def test_stored_enriched_records_satisfy_schema():
    kafka_records = read_json_lines("topics/enriched.jsonl") + read_json_lines("topics/filtered.jsonl")
    records = [json.loads(record["value"]) for record in kafka_records if record["value"] is not None]
    records += read_json_lines("models/it-tiny.output.jsonl") + read_json_lines("models/en-own.output.jsonl")
    assert {record["enrichment"]["status"] for record in records} == {"enriched", "filtered"}
    validator = Draft202012Validator(json.loads(SCHEMA.read_text()))
    assert [error.message for record in records for error in validator.iter_errors(record)] == []
