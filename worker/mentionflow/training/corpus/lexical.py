"""Readers for word-level data: Brown clusters, WordNet indexes, gazetteers and normalization pairs."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import orjson

from mentionflow.errors import InputFileError
from mentionflow.training.corpus.document import Document, Span, detokenize
from mentionflow.training.corpus.text_files import CorpusError, get_format_suffix, read_lines, read_text, split_blocks

_PARENTHETICAL = re.compile(r"\s*\(.*")

_NORM_SUFFIX = ".norm"


def read_brown_clusters(path: Path) -> Iterator[tuple[str, str, int]]:
    """Yield `(cluster bit string, word, count)` for each line of a Brown cluster file."""
    for line_number, line in read_lines(path):
        match line.split("\t"):
            case [cluster, word, count] if count.strip().isdecimal():
                yield cluster, word, int(count)
            case _ if line.strip():
                raise CorpusError(path, line_number, "expected 3 tab-separated columns: cluster, word and count")


def read_wordnet_index(path: Path) -> Iterator[tuple[str, str, int]]:
    """Yield `(lemma, part of speech, sense count)` for each entry of a WordNet index file."""
    for line_number, line in read_lines(path):
        if line[:1].strip():  # Indented lines are the licence header.
            match line.split():
                case [lemma, pos, sense_count, *_] if sense_count.isdecimal():
                    yield lemma, pos, int(sense_count)
                case _:
                    raise CorpusError(path, line_number, "expected a WordNet index entry, as in index.noun")


def read_gazetteer(path: Path, columns: Sequence[str]) -> set[str]:
    """Return the names in a gazetteer, without parenthetical suffixes.

    Args:
        path: A text file with one name per line, a CSV or TSV table, or a name-suggestion-index JSON file.
        columns: For a table, the columns that contain names. Empty otherwise.
    """
    if get_format_suffix(path) == ".json":
        names = _read_name_suggestion_index(path)
    else:
        names = _read_columns(path, columns) if columns else read_text(path).splitlines()
    return {_PARENTHETICAL.sub("", name).strip() for name in names} - {""}


def are_spelling_corpora(paths: Sequence[Path]) -> bool:
    """Return whether `paths` are `.norm` files.

    Raises:
        InputFileError: Only some of them are.
    """
    is_norm = [get_format_suffix(path) == _NORM_SUFFIX for path in paths]
    if any(is_norm) and not all(is_norm):
        raise InputFileError(f"{_NORM_SUFFIX} files cannot be combined with other corpora. Pass them separately.")
    return any(is_norm)


def read_spelling_corpus(path: Path) -> list[Document]:
    """Read a `.norm` or LexNorm JSON file. Each span is a raw word, and its label is the normal form."""
    read_pairs = _read_json_pairs if get_format_suffix(path) == ".json" else _read_norm_pairs
    documents = [_build_document(pairs) for pairs in read_pairs(path)]
    if not documents:
        raise InputFileError(f"{path} contains no spelling pairs.")
    return documents


def read_spelling_dictionary(path: Path) -> Iterator[tuple[str, str]]:
    """Yield the lowercased `(word, normal form)` pair on each line, ignoring document boundaries."""
    return (_parse_pair(path, line_number, line.lower()) for line_number, line in read_lines(path) if line.strip())


def _read_name_suggestion_index(path: Path) -> list[str]:
    try:
        return [item["displayName"] for item in orjson.loads(read_text(path))["items"] if "displayName" in item]
    except (orjson.JSONDecodeError, KeyError, TypeError) as error:
        raise InputFileError(f"{path}: expected JSON in OpenStreetMap's name-suggestion-index format.") from error


def _read_columns(path: Path, columns: Sequence[str]) -> list[str]:
    dialect = "excel" if get_format_suffix(path) == ".csv" else "excel-tab"
    rows = csv.DictReader(io.StringIO(read_text(path)), dialect=dialect)
    if missing := [column for column in columns if column not in (rows.fieldnames or ())]:
        raise CorpusError(path, 1, f"the header has no column {missing[0]!r}")
    return [row[column] for row in rows for column in columns if row[column]]


def _parse_pair(path: Path, line_number: int, line: str) -> tuple[str, str]:
    match line.split("\t"):
        case [word, norm] if word.strip():
            return word.strip(), norm.strip()
    raise CorpusError(path, line_number, f"expected a word, a tab and its normal form, got {line!r:.60}")


def _build_document(pairs: Sequence[tuple[str, str]]) -> Document:
    text, offsets = detokenize(word for word, _ in pairs)
    # Some corpora write a multiword normal form with underscores.
    norms = [" ".join((norm if "_" in word else norm.replace("_", " ")).split()) for word, norm in pairs]
    return Document(text, [Span(start, end, norm) for (start, end), norm in zip(offsets, norms, strict=True)])


def _read_norm_pairs(path: Path) -> Iterator[list[tuple[str, str]]]:
    for block in split_blocks(read_lines(path)):
        pairs = [_parse_pair(path, *line) for line in block]
        if not pairs[0][1]:
            reason = "an empty normal form merges a word with the previous one, but this word is the document's first"
            raise CorpusError(path, block[0][0], reason)
        yield pairs


def _read_json_pairs(path: Path) -> Iterator[list[tuple[str, str]]]:
    try:
        for record in orjson.loads(read_text(path)):
            yield [(word.strip(), norm.strip()) for word, norm in zip(record["input"], record["output"], strict=True)]
    except orjson.JSONDecodeError as error:
        raise CorpusError(path, error.lineno, f"invalid JSON: {error.msg}") from error
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputFileError(
            f'{path}: each record requires "input" and "output" lists of strings with equal length.'
        ) from error
