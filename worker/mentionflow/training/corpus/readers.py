"""Corpus readers: JSON Lines, the CoNLL variants, CoNLL-U, inline annotations and plain text."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Literal, NamedTuple

import orjson
import xxhash

from mentionflow.errors import InputFileError
from mentionflow.ml.labels import OUTSIDE_LABEL, convert_tags_to_spans
from mentionflow.training.corpus.document import CorpusTask, Document, Span, collect_labels, detokenize
from mentionflow.training.corpus.text_files import (
    CorpusError,
    NumberedLine,
    get_format_suffix,
    read_lines,
    split_blocks,
)

CorpusFormat = Literal["conll", "conll-io", "conllu", "conllu-surface", "conllu-xpos", "jsonl", "inline", "text"]

_FORMAT_BY_SUFFIX: dict[str, CorpusFormat] = {
    ".conllu": "conllu",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
}
_INLINE_SPAN = re.compile(r"\[([^\[\]]+)\]\(([\w-]+)\)")
# Unquotes like the csv module, but without its field size limit. Standoff labels are keyed by a hash of the result.
_QUOTED_FIELD = re.compile(r'^"((?:[^"]++|"")*+)"?')
_UNICODE_ESCAPE = re.compile(r"\\u(?![dD][89a-fA-F])([0-9a-fA-F]{4})")
_STANDOFF_SPAN = re.compile(r"([0-9]{1,9}),([0-9]{1,9}),([^,]+)")

_UPOS_COLUMN, _XPOS_COLUMN = 3, 4

_COMMENT = re.compile(r"# ?\w[\w .]*=|# id |# newdoc|# newpar|-DOCSTART-")
_ENTITY_TAG = re.compile(r"O|[BIESLU]-\S.*", re.IGNORECASE)
_CONLLU_ENTITY = re.compile(r"(?:^|\|)(?:NER?|name)=([^|]+)", re.IGNORECASE)
_UNPREFIXED_TAG = re.compile(r"(?<=\s)(?!O$)\S+$")


def read_corpus(
    path: Path, task: CorpusTask = "ner", file_format: CorpusFormat | None = None, column_filter: str | None = None
) -> list[Document]:
    """Read one corpus file.

    Args:
        path: The file, which may be gzipped.
        task: The annotation layer to read.
        file_format: The format. By default it is detected from the suffix and the content.
        column_filter: If given, only lines with this value in one of their tab-separated columns are read.

    Raises:
        InputFileError: The file is unreadable, malformed or empty.
    """
    lines = [line for line in read_lines(path) if column_filter is None or column_filter in line[1].split("\t")]
    documents = list(_READERS[file_format or _detect_format(path, lines, task)](path, lines, task))
    if not documents:
        raise InputFileError(f"{path} contains no documents.")
    for label in sorted(collect_labels(documents)):
        if not label.strip() or not label.isprintable():
            raise InputFileError(f"{path}: invalid label {label!r:.40}: a label must be non-empty and printable.")
    return documents


def read_corpora(paths: Iterable[Path], task: CorpusTask = "ner") -> list[Document]:
    """Read and concatenate corpus files, detecting the format of each."""
    return [document for path in paths for document in read_corpus(path, task)]


def apply_standoff_labels(documents: Iterable[Document], path: Path) -> Iterator[Document]:
    """Yield the documents that a standoff file labels, each once and with the file's spans.

    Each line of the file has the first 12 hex digits of a text's XXH64, followed by spans as `start,end,type`.
    """
    spans_by_hash = {}
    for line_number, line in read_lines(path):
        text_hash, *columns = line.split() or [""]
        matches = [match for column in columns if (match := _STANDOFF_SPAN.fullmatch(column))]
        if len(matches) < len(columns):
            raise CorpusError(path, line_number, f"expected a hash followed by start,end,type, got {line!r:.60}")
        spans_by_hash[text_hash] = [Span(int(match[1]), int(match[2]), match[3]) for match in matches]
    for document in documents:
        if (spans := spans_by_hash.pop(xxhash.xxh64_hexdigest(document.text.encode())[:12], None)) is not None:
            yield Document(document.text, spans)


def _detect_format(path: Path, lines: Sequence[NumberedLine], task: CorpusTask) -> CorpusFormat:
    if file_format := _FORMAT_BY_SUFFIX.get(get_format_suffix(path)):
        return file_format
    # A CoNLL token that is a Markdown link also matches the inline syntax. The tag column distinguishes them.
    inline_line = next((line for _, line in lines if _INLINE_SPAN.search(line)), None)
    return "inline" if inline_line and task != "pos" and not _is_conll_line(inline_line) else "conll"


def _read_jsonl(path: Path, lines: Sequence[NumberedLine], task: CorpusTask) -> Iterator[Document]:
    for line_number, line in lines:
        if line.strip():
            try:
                yield _parse_json_document(orjson.loads(line), task)
            except orjson.JSONDecodeError as error:
                raise CorpusError(path, line_number, f"invalid JSON: {error.msg}") from error
            except ValueError as error:
                raise CorpusError(path, line_number, str(error)) from error


def _parse_json_document(record: object, task: CorpusTask) -> Document:
    if not isinstance(record, dict) or not isinstance(text := record.get("content", record.get("text")), str):
        raise ValueError('expected an object with a "content" or "text" string')
    if task == "text":
        return Document(text)
    key, enrichment = "entities" if task == "ner" else "tokens", record.get("enrichment")
    items = record.get(key, record.get("spans", enrichment.get(key) if isinstance(enrichment, dict) else None))
    if not isinstance(items, list):
        raise ValueError(f'"{key}" must be a list (empty for a text without any)')
    spans = sorted(
        _parse_json_span(item, text) for item in items if not isinstance(item, dict) or item.get("field") != "title"
    )
    for left, right in pairwise(spans):
        if right.start < left.end:
            raise ValueError(f"spans {left.start}-{left.end} and {right.start}-{right.end} overlap")
    return Document(text, spans)


def _parse_json_span(item: object, text: str) -> Span:
    match item:
        case (
            [int(start), int(end), str(label)]
            | {"start": int(start), "end": int(end), "type": str(label)}
            | {"start": int(start), "end": int(end), "label": str(label)}
            | {"start": int(start), "end": int(end), "pos": str(label)}
        ):
            if not 0 <= start < end <= len(text):
                raise ValueError(f"span {start}-{end} is empty or out of range for a text of {len(text)} characters")
            if isinstance(item, dict) and item.get("text", text[start:end]) != text[start:end]:
                raise ValueError(f'span {start}-{end} covers {text[start:end]!r}, but its "text" is {item["text"]!r}')
            return Span(start, end, label)
    raise ValueError(f'a span requires integers "start" and "end" and a string "type", got {item!r:.80}')


def _read_inline(path: Path, lines: Sequence[NumberedLine], task: CorpusTask) -> Iterator[Document]:
    """Parse one document per line, annotated as in `my [nissan](company)`."""
    for _, line in lines:
        if line.strip():
            text, *parts = _INLINE_SPAN.split(line.strip())
            spans = []
            for entity_text, label, trailing_text in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
                spans.append(Span(len(text), len(text) + len(entity_text), label))
                text += entity_text + trailing_text
            yield Document(text, spans)


def _read_unlabelled(path: Path, lines: Sequence[NumberedLine], task: CorpusTask) -> Iterator[Document]:
    """Parse one document per line. If a line has tab-separated columns, the one with the most spaces is the text."""
    for _, line in lines:
        text = max(line.split("\t"), key=lambda column: column.count(" ")).strip()
        if text.startswith('"') and text.endswith('"'):
            text = _QUOTED_FIELD.sub(lambda match: match[1].replace('""', '"'), text)
        if text:
            yield Document(_UNICODE_ESCAPE.sub(lambda match: chr(int(match[1], 16)), text))


class _ConlluRow(NamedTuple):
    token_id: str
    form: str
    tag: str
    has_space_after: bool


def _is_conll_line(line: str) -> bool:
    """Return whether a non-blank line looks like a CoNLL comment or a token with its tag."""
    return bool("\t" in line.strip() or _COMMENT.match(line) or _ENTITY_TAG.fullmatch(line.split()[-1]))


def _read_conll(path: Path, lines: Sequence[NumberedLine], task: CorpusTask) -> Iterator[Document]:
    """Parse CoNLL with the token in the first column and its tag (BIO, IOB1, BIOES or BILOU) in the last."""
    # Some corpora split the @ from every handle. In the others, a standalone @ means "at".
    is_standalone = [line[1:2].isspace() for _, line in lines if line.startswith(("@", "{{USERNAME}}"))]
    has_split_handles = sum(is_standalone) > len(is_standalone) / 2
    for block in split_blocks(lines):
        rows = [
            _parse_conll_row(path, line_number, line, task) for line_number, line in block if not _COMMENT.match(line)
        ]
        if rows := [(token, tag) for token, tag in rows if token]:
            tokens, tags = zip(*rows, strict=True)
            yield _build_tagged_document(*detokenize(tokens, has_split_handles), tags, task)


def _read_conll_io(path: Path, lines: Sequence[NumberedLine], task: CorpusTask) -> Iterator[Document]:
    """Parse CoNLL with IO tags, which have no prefix: consecutive tokens of one type form one entity."""
    prefixed = [(line_number, _UNPREFIXED_TAG.sub(r"I-\g<0>", line.rstrip())) for line_number, line in lines]
    return _read_conll(path, prefixed, task)


def _read_conllu(
    path: Path, lines: Sequence[NumberedLine], task: CorpusTask, tag_column: int = _UPOS_COLUMN
) -> Iterator[Document]:
    """Parse CoNLL-U as syntactic words, skipping multiword token ranges and empty nodes."""
    for block in split_blocks(lines):
        if rows := [row for row in _parse_conllu_rows(path, block, task, tag_column) if row.token_id.isdigit()]:
            yield _build_tagged_document(*detokenize(row.form for row in rows), [row.tag for row in rows], task)


def _read_conllu_surface(path: Path, lines: Sequence[NumberedLine], task: CorpusTask) -> Iterator[Document]:
    """Parse CoNLL-U as surface text. A multiword token, such as Spanish "del", gets the tag of its first word."""
    for block in split_blocks(lines):
        text, offsets, tags, last_covered_id = "", [], [], 0
        rows = list(_parse_conllu_rows(path, block, task))
        for row, next_row in zip(rows, [*rows[1:], *rows[-1:]], strict=True):
            _, is_range, end_id = row.token_id.rpartition("-")
            if end_id.isdecimal() and len(end_id) < 10 and int(end_id) > last_covered_id:
                offsets.append((len(text), len(text) + len(row.form)))
                tags.append(next_row.tag if is_range else row.tag)
                text, last_covered_id = text + row.form + " " * row.has_space_after, int(end_id)
        if offsets:
            yield _build_tagged_document(text.rstrip(), offsets, tags, task)


def _parse_conll_row(path: Path, line_number: int, line: str, task: CorpusTask) -> tuple[str, str]:
    columns = [column.strip() for column in line.rstrip().split("\t")] if "\t" in line.rstrip() else line.split()
    if len(columns) < 2:
        raise CorpusError(path, line_number, f"expected a token and a tag separated by whitespace, got {line!r:.60}")
    if task == "pos":
        return columns[0], columns[-1]
    if len(columns) == 5 and columns[0].isdigit():  # Universal NER starts each row with a token id.
        columns = columns[1:3]
    return columns[0], _parse_entity_tag(path, line_number, columns[-1]) if task == "ner" else OUTSIDE_LABEL


def _parse_entity_tag(path: Path, line_number: int, tag: str) -> str:
    if not _ENTITY_TAG.fullmatch(tag):
        raise CorpusError(path, line_number, f"invalid entity tag {tag!r:.40}: expected O, B-type or I-type")
    return tag[0].upper() + tag[1:]


def _parse_conllu_rows(
    path: Path, block: Sequence[NumberedLine], task: CorpusTask, tag_column: int = _UPOS_COLUMN
) -> Iterator[_ConlluRow]:
    for line_number, line in block:
        if line.startswith("#"):
            continue
        columns = line.strip().split("\t")
        if len(columns) != 10:
            raise CorpusError(path, line_number, f"expected 10 tab-separated CoNLL-U columns, got {len(columns)}")
        if not columns[1].strip():
            raise CorpusError(path, line_number, "column 2 (FORM) is empty")
        if task == "pos":
            tag = columns[tag_column]
        else:
            entity = _CONLLU_ENTITY.search(columns[9]) if task == "ner" and columns[0].isdigit() else None
            tag = _parse_entity_tag(path, line_number, entity[1] if entity else OUTSIDE_LABEL)
        yield _ConlluRow(columns[0], columns[1], tag, "SpaceAfter=No" not in columns[9])


def _build_tagged_document(
    text: str, offsets: list[tuple[int, int]], tags: Sequence[str], task: CorpusTask
) -> Document:
    if task == "pos":
        return Document(text, [Span(start, end, tag) for (start, end), tag in zip(offsets, tags, strict=True)], offsets)
    spans = [
        Span(offsets[start_token][0], offsets[end_token - 1][1], label)
        for start_token, end_token, label in convert_tags_to_spans(tags)
    ]
    return Document(text, spans, offsets)


_READERS: dict[CorpusFormat, Callable[[Path, Sequence[NumberedLine], CorpusTask], Iterator[Document]]] = {
    "conll": _read_conll,
    "conll-io": _read_conll_io,
    "conllu": _read_conllu,
    "conllu-surface": _read_conllu_surface,
    "conllu-xpos": partial(_read_conllu, tag_column=_XPOS_COLUMN),
    "jsonl": _read_jsonl,
    "inline": _read_inline,
    "text": _read_unlabelled,
}
