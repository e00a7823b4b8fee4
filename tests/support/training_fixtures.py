"""Tiny corpora and command runners for the training tests."""

import io
import json
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import pytest

import mentionflow.training
from mentionflow.cli import main
from mentionflow.training.datasets import DatasetLoader
from mentionflow.training.papers.feature_tables import build_feature_tables
from mentionflow.training.recipe import CrfConfig, read_recipe

__all__ = ["build_tables", "drug_corpus", "feature_data_directory", "write_recipe"]

POSTS_DIRECTORY = Path(mentionflow.training.__file__).parent / "posts"
REPOSITORY_ROOT = Path(__file__).parents[2]

_TEMPLATES = [
    "i take {} every morning",
    "the doctor put me on {} again",
    "ran out of {} in Leeds",
    "is {} safe with wine?",
]
_DRUGS = ["zolpirex", "Amtavir", "cortexol", "Lumiprazole", "fenoxital", "Dravinex", "metaprolin", "Quinzepam"]
_TOWN_CORPUS = "".join(f"we drove to [{town}](town) today\n" for town in ("Oakby", "Elm Cross", "Ashby", "Yew Cross"))
_MAIN_WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "sklearn", "wordfreq"]))
from mentionflow.cli import main
main()
"""


def run_command(*arguments, expected_status=0):
    """Run `mentionflow` in this process, check its exit status, and return its output."""
    argv, stdout, stderr = ["mentionflow", *map(str, arguments)], io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", argv),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
        pytest.raises(SystemExit) as exit_info,
    ):
        main()
    status = exit_info.value.code or 0
    if isinstance(status, str):
        print(status, file=stderr)
        status = 1
    assert status == expected_status, stderr.getvalue()
    return subprocess.CompletedProcess(argv, status, stdout.getvalue(), stderr.getvalue())


def run_command_without_extras(*arguments, expected_status=0):
    """Run `mentionflow` in a subprocess in which the torch extra cannot be imported."""
    command = [sys.executable, "-c", _MAIN_WITHOUT_EXTRAS, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == expected_status, process.stderr
    assert "Traceback" not in process.stderr
    return process


def predict_entities(enricher, text):
    """Return the `(text, type)` of each entity in `text`."""
    (record,) = enricher.enrich([{"id": 1, "content": text}])
    return [(entity["text"], entity["type"]) for entity in record["enrichment"]["entities"]]


@pytest.fixture(scope="session")
def drug_corpus(tmp_path_factory):
    """A JSON Lines corpus with the custom type `drug`. Its locations are not annotated."""
    path = tmp_path_factory.mktemp("corpus") / "drugs.jsonl"
    records = [
        {"content": template.format(drug), "entities": [[template.index("{"), template.index("{") + len(drug), "drug"]]}
        for template in _TEMPLATES
        for drug in _DRUGS
    ]
    records.append({"content": "i take the bus every morning", "entities": []})
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture(scope="session")
def feature_data_directory(tmp_path_factory):
    """A directory with a tiny dataset for each feature table, declared in `sources.toml`."""
    directory = tmp_path_factory.mktemp("sources")
    files = {
        "clusters": "0010110\tthe\t90\n0010111\tmy\t70\n1101000011\tzolpirex\t3\n1101000011\tveltrazine\t2\n",
        "drugs.txt": "Zolpirex\nVeltrazine\nNight Owl Forte\n",
        "birds.txt": "owl\nnight owl\nzolpirex\n",
        "news.txt": "the night is long\nthe night was short\nthe day is long\nthe day was short\n",
        "tags.conll": "Run\tVB\nthe\tDT\nrun\tNN\n\nrun\tVB\n",
        "index.noun": "  1 A licence would stand here.\nrun n 3 1 @ 3 0 01 02 03\ncity n 2 1 @ 2 0 04 05\n",
        "index.verb": "run v 4 1 @ 4 0 06 07 08 09\nbake v 1 1 @ 1 0 10\n",
        "sources.toml": """
            datasets.brown = { files = ["clusters"] }
            datasets.names = { files = ["drugs.txt", "birds.txt"], labels = { "drugs*" = "drug", "birds*" = "bird" } }
            datasets.ngrams = { files = ["news.txt"], format = "text" }
            datasets.word2vec = { like = "ngrams" }
            datasets.treebank = { files = ["tags.conll"] }
            datasets.wordnet = { files = ["index.*"] }
        """,
    }
    for name, content in files.items():
        (directory / name).write_text(content)
    return directory


@pytest.fixture(scope="session")
def build_tables(feature_data_directory):
    """A function that builds the feature tables of the given feature groups."""

    def build(groups):
        recipe = read_recipe(feature_data_directory / "sources.toml")
        config = CrfConfig(features=groups, sources={name: [name] for name in recipe.datasets})
        return build_feature_tables(config, DatasetLoader(recipe, feature_data_directory), seed=1)

    return build


@pytest.fixture
def write_recipe(feature_data_directory, drug_corpus, tmp_path):
    """A function that writes `recipe.toml` and returns its recipe and loader.

    The recipe has the feature datasets, `drugs`, `towns`, and one dataset for each keyword argument.
    """

    def write(text, **files):
        header = f'include = "{feature_data_directory}/sources.toml"\ndatasets.drugs.files = ["{drug_corpus}"]\n'
        for name, content in {"towns": _TOWN_CORPUS, **files}.items():
            (tmp_path / name).write_text(content)
            header += f'datasets.{name}.files = ["./{name}"]\n'
        (tmp_path / "recipe.toml").write_text(header + text)
        recipe = read_recipe(tmp_path / "recipe.toml")
        return recipe, DatasetLoader(recipe, feature_data_directory)

    return write
