"""Runs the examples of docs/python-api.md, and custom stages in the `enrich` command."""

import json
import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

import mentionflow

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/python-api.md").read_text(encoding="utf-8")
CODE_BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)
EXAMPLES = [(code, output) for (_, code), (language, output) in pairwise(CODE_BLOCKS) if language == "text"]


@pytest.fixture
def run_in_example_directory(tmp_path):
    [source] = [code for _, code in CODE_BLOCKS if "class ProfanityStage" in code]
    (tmp_path / "profanity.py").write_text(source)

    def run(*command):
        return subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8", check=True).stdout

    return run


@pytest.mark.parametrize(("code", "expected"), EXAMPLES, ids=range(len(EXAMPLES)))
def test_python_example_prints_documented_output(run_in_example_directory, code, expected):
    assert run_in_example_directory(sys.executable, "-c", code) == expected


def test_shell_example_loads_stage_from_working_directory(run_in_example_directory):
    [command] = [code for language, code in CODE_BLOCKS if language == "sh"]
    # Like the console script, -P leaves the working directory out of sys.path.
    script = f'mentionflow() {{ "$0" -P -m mentionflow "$@"; }}; {command}'
    output = run_in_example_directory("sh", "-c", script, sys.executable)
    assert json.loads(output)["enrichment"]["annotations"] == {"profane": True}


def test_page_documents_every_public_name():
    names = set(mentionflow.__all__)
    for public_class in (
        mentionflow.Enricher,
        mentionflow.Stage,
        mentionflow.Doc,
        mentionflow.Token,
        mentionflow.Entity,
    ):
        names |= {name for name in dir(public_class) if not name.startswith("_")}
    assert {name for name in names if not re.search(rf"[`( ]{name}[`(]", PAGE)} == set()


def test_enrich_with_processes_runs_stages_and_isolates_failures(cli, tmp_path):
    path = tmp_path / "posts.jsonl"
    posts = [{"id": index, "content": "I love it", "padding": "x" * 500} for index in range(8000)]
    posts[7000]["content"] = "POISON"
    path.write_text("".join(json.dumps(post) + "\n" for post in posts))
    stages = "tests.support.stages:VerbStage,tests.support.stages:ProcessIdStage"
    result = cli("enrich", path, "--processes", 2, "--stages", stages)
    annotations = [json.loads(line)["enrichment"]["annotations"] for line in result.stdout.splitlines()]
    assert (result.returncode, len(annotations)) == (1, 7999)
    assert "verbs" in result.stderr
    assert all(values["verbs"] == ["love"] for values in annotations)
    assert len({values["process_id"] for values in annotations}) > 1


@pytest.mark.parametrize(
    ("class_name", "expected"), [("BrokenEntityStage", "'broken' fails systematically"), ("Absent", "VerbStage")]
)
def test_enrich_unusable_stage_exits_without_output_or_traceback(cli, class_name, expected):
    post = json.dumps({"id": 1, "content": "flying to Paris"})
    result = cli("enrich", "--stages", f"tests.support.stages:{class_name}", stdin=post)
    assert (result.returncode, result.stdout) == (1, "")
    assert expected in result.stderr
    assert "Traceback" not in result.stderr
