"""The corpus readers."""

import gzip
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mentionflow.errors import InputFileError
from mentionflow.training.corpus.document import Span, find_overlapping
from mentionflow.training.corpus.lexical import read_spelling_corpus
from mentionflow.training.corpus.readers import read_corpus

CONLL = "My\tO\nLand\tB-company\nRover\tI-company\n's\tO\nin\tO\nLeeds\tB-location\n.\tO\n"
CONLLU = "# text = x\n" + "".join(
    f"{token_id}\t{word}\t_\tX\t_\t_\t0\t_\t_\tNER={tag}\n"
    for token_id, (word, tag) in enumerate((line.split("\t") for line in CONLL.splitlines()), 1)
)
TEXT = "My Land Rover's in Leeds."


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.conll", CONLL),
        ("windows.txt", "\ufeff" + CONLL.replace("\n", "\r\n") + "\r\n\r\n"),
        ("spaces.conll", "-DOCSTART- -X- O\n\n" + CONLL.replace("\t", " NN ")),
        ("iob1.conll", CONLL.replace("B-", "I-")),
        ("bioes.conll", CONLL.replace("I-c", "E-c").replace("B-l", "S-l")),
        ("misc.conllu", CONLLU),
        ("lists.jsonl", f'\n{{"text": "{TEXT}", "entities": [[19, 24, "location"], [3, 13, "company"]]}}\n'),
        (
            "objects.jsonl",
            f'{{"content": "{TEXT}", "spans": [{{"start": 3, "end": 13, "label": "company"}}, '
            '{"start": 19, "end": 24, "type": "location"}]}',
        ),
        ("inline.txt", "My [Land Rover](company)'s in [Leeds](location).\n"),
    ],
)
def test_read_corpus_any_format_returns_same_document(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(content.encode()))
    (document,) = read_corpus(tmp_path / name)
    assert (document.text, document.spans) == (TEXT, [(3, 13, "company"), (19, 24, "location")])
    assert read_corpus(tmp_path / f"{name}.gz") == [document]


def test_read_corpus_late_hyphenated_label_detects_inline(tmp_path):
    (tmp_path / "posts.txt").write_text("nothing is named here\n" * 100 + "off to [Leeds](geo-loc)\n")
    assert read_corpus(tmp_path / "posts.txt")[-1].spans == [(7, 12, "geo-loc")]


@pytest.mark.parametrize("separator", ["\t", " "])
def test_read_corpus_markdown_link_token_detects_conll(tmp_path, separator):
    (tmp_path / "posts.txt").write_text("[this](link) O\nLeeds B-location\n".replace(" ", separator))
    assert [document.spans for document in read_corpus(tmp_path / "posts.txt")] == [[(13, 18, "location")]]


@pytest.mark.parametrize(("name", "content"), [("a.conll", "dogs N\nbark V\n"), ("a.jsonl", '{"text": "dogs bark"}')])
def test_read_corpus_text_task_ignores_labels(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert [(document.text, list(document.spans)) for document in read_corpus(tmp_path / name, "text")] == [
        ("dogs bark", [])
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.conll", b"one\tO\n\ntwo\n", "a.conll, line 3: .*two"),
        ("a.conll", b"one\tO\ntwo\tNOUN\n", "a.conll, line 2: .*NOUN"),
        ("a.conll", b"one\tO\ncaf\xe9\tO\n", "a.conll, line 2: .*UTF-8"),
        ("a.conllu", b"# c\n1\tone\n", "a.conllu, line 2: .*10 .*got 2"),
        ("a.jsonl", b'{"text": "a", "entities": []}\n{oops', "a.jsonl, line 2: invalid JSON"),
        ("a.jsonl", b'{"text": "ab", "entities": [[0, 3, "x"]]}', "line 1: span 0-3"),
        (
            "a.jsonl",
            b'{"text": "abc", "entities": [[0, 2, "x"], [1, 3, "x"]]}',
            "line 1: spans 0-2 and 1-3",
        ),
        (
            "a.jsonl",
            b'{"text": "ab", "entities": [{"start": 0, "end": 1, "type": "x", "text": "b"}]}',
            "line 1: span 0-1 covers 'a'.*'b'",
        ),
        ("a.jsonl", b'{"text": "ab"}', 'line 1: "entities"'),
        ("a.jsonl", b'{"text": "ab", "entities": [[0, 1, ""]]}', "a.jsonl: invalid label ''"),
        ("a.conll", b"one\tB-\x1b[2J\n", r"invalid label '\\x1b\[2J'"),
        ("a.conll", b"\n\n", "a.conll contains no documents"),
    ],
)
def test_read_corpus_malformed_file_error_names_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputFileError, match=message):
        read_corpus(tmp_path / name)


def test_read_corpus_conllu_surface_keeps_multiword_token(tmp_path):
    rows = ["1 Vengo VERB _", "2-3 del _ _", "2 de ADP _", "3 el DET _", "4 cine NOUN SpaceAfter=No", "5 . PUNCT _"]
    lines = ("{}\t{}\t_\t{}\t_\t_\t_\t_\t_\t{}\n".format(*row.split()) for row in rows)
    (tmp_path / "es.conllu").write_text("".join(lines))
    (document,) = read_corpus(tmp_path / "es.conllu", "pos", "conllu-surface")
    assert document.text == "Vengo del cine."
    assert document.spans == [(0, 5, "VERB"), (6, 9, "ADP"), (10, 14, "NOUN"), (14, 15, "PUNCT")]


def test_read_corpus_io_tags_groups_adjacent_tokens(tmp_path):
    (tmp_path / "io.txt").write_text("en O\nBuenos LOC\nAires LOC\nAna PER\n")
    (document,) = read_corpus(tmp_path / "io.txt", "ner", "conll-io")
    assert document.spans == [(3, 15, "LOC"), (16, 19, "PER")]


def test_read_corpus_column_filter_skips_other_lines(tmp_path):
    (tmp_path / "posts.tsv").write_text("nl\tmooi weer\nen\tnice nl weather\n")
    assert [document.text for document in read_corpus(tmp_path / "posts.tsv", "ner", "text", "nl")] == ["mooi weer"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.norm", "u\tyou\nplz please\n", r"a\.norm, line 2: .*'plz please'"),
        ("a.norm", "u\tyou\n\nshot\t\n", r"a\.norm, line 3: an empty normal form"),
        ("a.norm", "\n", r"a\.norm contains no"),
        ("a.json", '[{"input": ["u"], "output": []}]', r'a\.json: .*"input" and "output"'),
        ("a.json", "[\n{", r"a\.json, line 2: invalid JSON"),
    ],
)
def test_read_spelling_corpus_malformed_file_error_names_file(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputFileError, match=message):
        read_spelling_corpus(tmp_path / name)


@given(st.dictionaries(st.integers(0, 20), st.booleans()), st.integers(0, 20), st.integers(1, 20))
def test_find_overlapping_disjoint_ranges_matches_linear_scan(starts_range, start, length):
    ranges = [(left, right) for left, right in pairwise(sorted(starts_range)) if starts_range[left]]
    span = Span(start, start + length, "a")
    expected = [(left, right) for left, right in ranges if left < span.end and span.start < right]
    assert ranges[find_overlapping(span, ranges)] == expected
