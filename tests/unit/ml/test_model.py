import subprocess
import sys

import pytest

from mentionflow.ml.model import get_bundled_model_directory, list_bundled_languages

MAX_BYTES_BY_LANGUAGE = {"en": 20 * 2**20, "es": 10 * 2**20, "nl": 10 * 2**20}
MAX_TOTAL_BYTES = 50_000_000


def get_model_size(language):
    return sum(path.stat().st_size for path in get_bundled_model_directory(language).rglob("*") if path.is_file())


@pytest.mark.parametrize("language", list_bundled_languages())
def test_bundled_model_is_within_size_limit(language):
    assert 0 < get_model_size(language) <= MAX_BYTES_BY_LANGUAGE[language]


def test_bundled_models_are_within_total_size_limit():
    assert list_bundled_languages() == list(MAX_BYTES_BY_LANGUAGE)
    assert sum(map(get_model_size, list_bundled_languages())) <= MAX_TOTAL_BYTES


def test_bundled_models_do_not_import_optional_methods():
    script = """
import sys
from mentionflow import Enricher
Enricher(languages="all").enrich([{"id": 1, "content": "luv my nissan"}])
print(*sys.modules)
"""
    modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "mentionflow.ml.crf" in modules
    assert modules.isdisjoint({"mentionflow.ml.papers", "mentionflow.ml.transformer", "spacy", "torch"})
