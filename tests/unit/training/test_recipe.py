"""Recipe files, and the loading and sampling of their datasets."""

from pathlib import Path

import pytest

from mentionflow.errors import InputFileError, SettingsError
from mentionflow.ml.model import get_bundled_model_directory
from mentionflow.training.builder import build_model
from mentionflow.training.corpus.document import Document, Span
from mentionflow.training.datasets import DatasetLoader, truecase_documents
from mentionflow.training.papers.feature_groups import get_required_tables
from mentionflow.training.recipe import read_recipe
from mentionflow.training.trainers.examples import AugmentingSampler
from tests.support.training_fixtures import REPOSITORY_ROOT

MODEL_RECIPES = [path for path in sorted(REPOSITORY_ROOT.glob("recipes/*.toml")) if not path.stem.startswith("teacher")]
PAPER_RECIPES = [path for path in sorted(REPOSITORY_ROOT.glob("recipes/papers/*.toml")) if path.stem != "datasets"]
FILES = {
    "penn": "The DT\ndogs NNS\nbark VBP\n+ SYM\n",
    "plain": "no O\nnames O\n",
    "towns": "we drove to [Oakby](town)\n",
    "cars.csv": "make,model\nAcme,Comet\n",
}
CRF = 'ner = { engine = "crf", corpora = { towns = 1 }, augment.names = ["list"] }\n'


@pytest.mark.parametrize("path", MODEL_RECIPES, ids=lambda path: path.stem)
def test_model_recipe_defines_all_referenced_datasets(path):
    recipe = read_recipe(path)
    referenced = {name for config in (recipe.pos, recipe.ner, recipe.spelling) if config for name in config.corpora}
    assert {*referenced, *recipe.hold_out} <= recipe.datasets.keys()


@pytest.mark.parametrize("path", PAPER_RECIPES, ids=lambda path: path.stem)
def test_paper_recipe_defines_all_datasets_and_table_sources(path):
    recipe = read_recipe(path)
    config = recipe.ner or recipe.pos
    referenced = {*config.corpora, *config.mix, *(name for names in config.crf.sources.values() for name in names)}
    assert referenced | {recipe.experiment.test} - {None} <= recipe.datasets.keys()
    assert {table for group in config.crf.features for table in get_required_tables(group)} == config.crf.sources.keys()


def test_read_recipe_include_resolves_paths_against_included_file(tmp_path):
    (directory := tmp_path / "shared [1]").mkdir()
    (directory / "a.conll").write_text("hello O\n")
    (directory / "sets.toml").write_text('seed = 7\ndatasets.included.files = ["./*.conll"]')
    (tmp_path / "main.toml").write_text('include = "shared [1]/sets.toml"\ndatasets.local.like = "included"')
    recipe = read_recipe(tmp_path / "main.toml")
    assert recipe.seed == 7
    assert DatasetLoader(recipe, Path("unused")).load_training_texts(["included", "local"]) == ["hello", "hello"]


@pytest.mark.parametrize(
    ("text", "error_type", "message"),
    [
        ('include = "recipe.toml"', SettingsError, "recipe.toml includes itself"),
        ("include = 3", SettingsError, "include: "),
        ('datasets.extra.like = "twons"', SettingsError, "datasets.extra.like: .*'twons'"),
        ("seed = -1", SettingsError, "seed: "),
        ("ner = { corpora = { towns = 1 }, augment.swap = 2 }", SettingsError, "ner.augment.swap: "),
        ("ner = { corpora = { towns = 1 }, neural.width = 16 }", SettingsError, r"shared \(32\).*width \(16\)"),
        ('spelling = { corpora = [], sounds = [["(", "f"]] }', SettingsError, r"spelling\.sounds: .*'\('"),
        ('language = "he"\npos.corpora = { penn = 1 }', SettingsError, r"for he, .*\[pos\] and \[ner\]"),
        ('language = "he"\ntokens = { contractions = ["dont"] }', SettingsError, "tokens.contractions.0"),
        ("pos.corpora = { penn = 1 }", InputFileError, "tagset, such as 'DT'"),
        ('hold_out = ["penn"]\npos.corpora = { penn = 1 }', SettingsError, "no training examples"),
        ('ner = { engine = "crf", corpora = { plain = 1 } }', InputFileError, "ner.corpora contain no entities"),
        (
            'ner = { engine = "crf", corpora = { towns = 1 }, distil = { teacher = "t", texts = {} } }',
            SettingsError,
            "ner.distil requires engine neural",
        ),
        (f"base = '{get_bundled_model_directory('nl')}'", SettingsError, 'language = "nl"'),
        (CRF + 'datasets.list.files = ["cars.csv"]', SettingsError, "Gazetteer list has no type"),
        (CRF + 'datasets.list = { files = ["bikes.*"], labels."*" = "bike" }', InputFileError, r"list: .*bikes\.\*"),
        (
            CRF + 'datasets.list = { files = ["cars.csv"], labels."*" = "car", columns = ["name"] }',
            InputFileError,
            "cars.csv, line 1: .*'name'",
        ),
        (
            'ner = { engine = "crf", corpora = { more = 1 } }\ndatasets.more = { like = "towns", standoff = "plain" }',
            InputFileError,
            "plain, line 1: .*start,end,type",
        ),
        ('replacements.corpora = ["plain"]', InputFileError, "plain, line 1: .*normal form"),
    ],
    ids=lambda value: value[:6] if isinstance(value, str) else None,
)
def test_build_model_invalid_recipe_error_names_key(text, error_type, message, tmp_path):
    for name, content in FILES.items():
        (tmp_path / name).write_text(content)
    datasets = "".join(f'datasets.{name}.files = ["{name}"]\n' for name in FILES if name.isalpha())
    (tmp_path / "recipe.toml").write_text(datasets + text)
    with pytest.raises(error_type, match=message):
        recipe = read_recipe(tmp_path / "recipe.toml")
        build_model(recipe, DatasetLoader(recipe, tmp_path), tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_truecase_documents_capitalizes_entities_and_proper_words():
    lowercased = Document("de nederlandse ans eet kaas", [Span(15, 18, "PER"), Span(23, 27, "PROD")])
    (cased,) = truecase_documents([lowercased], ["een Nederlandse film"], {"PROD": ["product", "O"]})
    assert cased == Document("De Nederlandse Ans eet kaas", lowercased.spans)


def test_sampler_mix_follows_ratio(write_recipe):
    recipe, loader = write_recipe("ner = { corpora = { towns = 2 }, mix = { drugs = 2.5 } }")
    sampler = AugmentingSampler(recipe.ner, loader, 1)
    assert (len(sampler.sample_epoch(["drugs"])), len(sampler.sample_epoch())) == (20, 28)
