"""Regression tests of the bundled models: frozen outputs and minimum F1 scores.

Each line of `tests/cases/golden.jsonl.zst` is a scenario: `settings` for `Enricher`, the text of the `files` that
settings name, and the expected output `records`. A record without its `enrichment` is the input.

After an intended change of results, rewrite the expected outputs from the repository root:

    python -m tests.unit.test_golden
"""

import json
import re
import tempfile
from compression import zstd
from pathlib import Path

import pytest

from mentionflow import Enricher

ROOT = Path(__file__).parents[2]
GOLDEN_PATH = ROOT / "tests/cases/golden.jsonl.zst"
POSTS_DIRECTORY = ROOT / "worker/mentionflow/training/posts"
# Confidences are rounded to 3 decimals, and another CPU's float arithmetic may change the last one.
FLOAT_TOLERANCE = 0.0025
LABEL_PATTERN = re.compile(r"\[([^\[\]]+)\]\(([a-z_]+)\)")
SCENARIOS = [json.loads(line) for line in zstd.decompress(GOLDEN_PATH.read_bytes()).splitlines()]


def enrich_scenario(scenario, directory):
    settings = dict(scenario["settings"])
    for setting, (file_name, text) in scenario["files"].items():
        settings[setting] = directory / file_name
        settings[setting].write_text(text, encoding="utf-8")
    inputs = [{key: value for key, value in record.items() if key != "enrichment"} for record in scenario["records"]]
    return Enricher(**settings).enrich(inputs)


def iter_differences(actual, expected, location):
    if isinstance(actual, dict) and isinstance(expected, dict) and list(actual) == list(expected):
        for key in expected:
            yield from iter_differences(actual[key], expected[key], f"{location}.{key}")
    elif isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        for index, expected_item in enumerate(expected):
            yield from iter_differences(actual[index], expected_item, f"{location}[{index}]")
    elif type(actual) is not type(expected) or (
        abs(actual - expected) > FLOAT_TOLERANCE if isinstance(expected, float) else actual != expected
    ):
        yield f"{location}: expected {expected!r}, got {actual!r}"


def parse_labeled_post(line):
    """Return the text of a line with `[text](type)` labels, and its set of (start, end, type)."""
    spans = set()
    for match in LABEL_PATTERN.finditer(line):
        start = len(LABEL_PATTERN.sub(r"\1", line[: match.start()]))
        spans.add((start, start + len(match[1]), match[2]))
    return LABEL_PATTERN.sub(r"\1", line), spans


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario["name"])
def test_enricher_output_equals_golden(scenario, tmp_path):
    differences = [
        difference
        for actual, expected in zip(enrich_scenario(scenario, tmp_path), scenario["records"], strict=True)
        for difference in iter_differences(actual, expected, expected["id"])
    ]
    assert differences[:10] == []


@pytest.mark.parametrize(
    ("language", "path", "min_f1"),
    [
        pytest.param("en", ROOT / "benchmarks/data/brand-posts.txt", 0.84, id="en"),
        pytest.param("nl", POSTS_DIRECTORY / "nl-dev.txt", 0.61, id="nl"),
        pytest.param("es", POSTS_DIRECTORY / "es-dev.txt", 0.69, id="es"),
    ],
)
def test_bundled_model_f1_on_held_out_posts_meets_minimum(language, path, min_f1):
    """The posts are model-labelled and not in the training data. Each minimum is 1 to 2 points below the score."""
    posts = [parse_labeled_post(line) for line in path.read_text(encoding="utf-8").splitlines()]
    records = Enricher(languages=language).enrich(
        [{"id": index, "content": text} for index, (text, _) in enumerate(posts)]
    )
    expected = {(index, *span) for index, (_, spans) in enumerate(posts) for span in spans}
    predicted = {
        (index, entity["start"], entity["end"], entity["type"])
        for index, record in enumerate(records)
        for entity in record["enrichment"]["entities"]
    }
    assert 2 * len(expected & predicted) / (len(expected) + len(predicted)) >= min_f1


def regenerate_golden_file():
    with tempfile.TemporaryDirectory() as directory:
        scenarios = [scenario | {"records": enrich_scenario(scenario, Path(directory))} for scenario in SCENARIOS]
    text = "".join(json.dumps(scenario) + "\n" for scenario in scenarios)
    GOLDEN_PATH.write_bytes(zstd.compress(text.encode(), 19))


if __name__ == "__main__":
    regenerate_golden_file()
