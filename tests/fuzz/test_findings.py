"""Runs the fuzz targets, which hold the assertions, on their seed inputs and on every recorded finding."""

import gzip
import json

import pytest

from mentionflow import MentionflowError
from mentionflow.training.corpus.readers import read_corpus
from tests.fuzz.targets import CASES, TARGETS, get_seeds

FINDINGS = list(map(json.loads, (CASES / "fuzz-findings.jsonl").read_bytes().splitlines()))


@pytest.mark.parametrize("name", TARGETS)
def test_target_passes_on_seeds(name):
    for seed in get_seeds(name):
        TARGETS[name](seed)


@pytest.mark.parametrize("case", FINDINGS, ids=lambda case: case["finding"])
def test_target_passes_on_past_finding(case):
    TARGETS[case["target"]](case["input"].encode(errors="surrogateescape"))


def test_read_corpus_accepts_long_quoted_text(tmp_path):
    (path := tmp_path / "texts").write_text('"' + 'a ""b"" ' * 20_000 + 'c"')
    assert [document.text for document in read_corpus(path, file_format="text")] == ['a "b" ' * 20_000 + "c"]


def test_read_corpus_truncated_gzip_raises(tmp_path):
    (path := tmp_path / "corpus.gz").write_bytes(gzip.compress(b"a\tO\n")[:-4])
    with pytest.raises(MentionflowError, match=r"corpus\.gz"):
        read_corpus(path)
