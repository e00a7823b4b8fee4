"""Readers for the corpus formats that only the teacher learns from, most of them for sentiment."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from itertools import batched, groupby
from pathlib import Path
from typing import Literal, NamedTuple
from xml.etree import ElementTree

import orjson

from mentionflow.ml.labels import convert_tags_to_spans
from mentionflow.training.corpus.document import Document, Span, detokenize
from mentionflow.training.corpus.readers import read_corpus
from mentionflow.training.corpus.text_files import read_lines, read_text, split_blocks

type TeacherFormat = Literal[
    "sentiment-inline", "csv", "semeval", "semeval-topics", "dong", "mitchell", "newsmtsc", "mams", "finentity",
    "tsa-md", "xml-text", "anercorp", "qcri-pos",
]  # fmt: skip

_PLACEHOLDERS = {"-url-": "TURLURL", "-user-": "@someone", "-lrb-": "(", "-rrb-": ")", "`": "'", "''": '"', "``": '"'}
# In a word of several segments, the stem's tag is the first of these that it has.
_ARABIC_STEM_TAGS = ("V", "NOUN", "ADJ", "NUM", "ADV", "PREP", "PART", "PRON")


class CorpusItem(NamedTuple):
    """A text with the labels of its corpus, as the corpus spells them.

    Attributes:
        document: The text, with its entities or its parts of speech.
        sentiment: The sentiment of the text.
        targets: Spans with the sentiment toward each.
    """

    document: Document
    sentiment: str | None = None
    targets: tuple[Span, ...] = ()


def read_csv_items(path: Path, columns: list[str], encoding: str) -> Iterator[CorpusItem]:
    """Read the text column and the optional label column, given by name or, without a header, by 1-based number."""
    rows = csv.reader(io.StringIO(read_text(path) if encoding == "utf-8" else path.read_text(encoding)))
    header = [] if columns[0].isdigit() else next(rows)
    text_index, *label_indices = (header.index(column) if header else int(column) - 1 for column in columns)
    for row in filter(None, rows):
        text = " ".join(row[text_index].split()).strip('"')
        yield CorpusItem(Document(text), row[label_indices[0]] if label_indices else None)


def read_parallel_items(text_path: Path, label_path: Path) -> Iterator[CorpusItem]:
    """Read a file with one text a line, and a file with the sentiment of each line."""
    line_pairs = zip(read_lines(text_path), read_lines(label_path), strict=True)
    labels = (label.strip() for (_, text), (_, label) in line_pairs if text.strip())
    return map(CorpusItem, read_corpus(text_path, "text", "text"), labels, strict=True)


def _read_sentiment_inline(path: Path) -> Iterator[CorpusItem]:
    """Each line is a sentiment, a tab, and a text marked as in `my [nissan](company-negative)`."""
    for document in read_corpus(path, "ner", "inline"):
        sentiment, text = document.text.split("\t", 1)
        shift = len(sentiment) + 1
        spans = [(start - shift, end - shift, label.partition("-")) for start, end, label in document.spans]
        entities = [Span(start, end, entity_type) for start, end, (entity_type, _, _) in spans]
        targets = tuple(Span(start, end, label) for start, end, (_, _, label) in spans)
        yield CorpusItem(Document(text, entities), sentiment, targets)


def _read_semeval_rows(path: Path) -> Iterator[tuple[Document, list[str]]]:
    rows = (line.split("\t") for _, line in read_lines(path) if line.strip())
    return zip(read_corpus(path, "text", "text"), rows, strict=True)


def _read_semeval(path: Path) -> Iterator[CorpusItem]:
    return (CorpusItem(document, row[1]) for document, row in _read_semeval_rows(path))


def _read_semeval_topics(path: Path) -> Iterator[CorpusItem]:
    """The topic is a search term. A text in which it is not written is left out."""
    for document, (_, topic, label, *_) in _read_semeval_rows(path):
        pattern = r"(?<!\w)" + r"\W?".join(map(re.escape, topic.split())) + r"(?!\w)"
        if match := re.search(pattern, document.text, re.IGNORECASE):
            yield CorpusItem(document, targets=(Span(*match.span(), label),))


def _read_dong(path: Path) -> Iterator[CorpusItem]:
    for template, target, label in batched((line.strip() for _, line in read_lines(path) if line), 3, strict=True):
        words = template.replace("$T$", " $T$ ").split()
        text, offsets = detokenize(target if word == "$T$" else _PLACEHOLDERS.get(word.lower(), word) for word in words)
        yield CorpusItem(Document(text), targets=(Span(*offsets[words.index("$T$")], label),))


def _read_mitchell(path: Path) -> Iterator[CorpusItem]:
    for block in split_blocks(read_lines(path)):
        words, _, tags = zip(*(line.split("\t") for _, line in block), strict=True)
        text, offsets = detokenize(_PLACEHOLDERS.get(word, word) for word in words)
        spans = convert_tags_to_spans([tag.capitalize() for tag in tags])
        targets = tuple(Span(offsets[start][0], offsets[end - 1][1], label) for start, end, label in spans)
        yield CorpusItem(Document(text), targets=targets)


def _read_newsmtsc(path: Path) -> Iterator[CorpusItem]:
    for record in (orjson.loads(line) for _, line in read_lines(path) if line):
        targets = tuple(Span(item["from"], item["to"], f"{item['polarity']:.0f}") for item in record["targets"])
        yield CorpusItem(Document(record["sentence_normalized"]), targets=targets)


def _read_mams(path: Path) -> Iterator[CorpusItem]:
    for sentence in ElementTree.fromstring(read_text(path)):
        terms = (term.attrib for term in sentence.iter("aspectTerm"))
        targets = tuple(Span(int(term["from"]), int(term["to"]), term["polarity"]) for term in terms)
        yield CorpusItem(Document(sentence.findtext("text", "")), targets=targets)


def _read_finentity(path: Path) -> Iterator[CorpusItem]:
    """Annotations whose offsets do not hold their value are left out."""
    for record in orjson.loads(read_text(path)):
        text = record["content"]
        valid = (item for item in record["annotations"] if text[item["start"] : item["end"]] == item["value"])
        yield CorpusItem(Document(text), targets=tuple(Span(item["start"], item["end"], item["tag"]) for item in valid))


def _read_tsa_md(path: Path) -> Iterator[CorpusItem]:
    for record in orjson.loads(read_text(path)):
        targets = (Span(t["location"]["begin"], t["location"]["end"], t["sentiment"]) for t in record["targets"])
        yield CorpusItem(Document(record["text"]), targets=tuple(targets))


def _read_xml_text(path: Path) -> Iterator[CorpusItem]:
    elements = ElementTree.fromstring(read_text(path)).iter()
    return (CorpusItem(Document(e.text)) for e in elements if e.tag in ("text", "TweetText") and e.text)


def _read_anercorp(path: Path) -> Iterator[CorpusItem]:
    """The file has no sentence breaks, so a sentence ends at a full stop outside an entity."""
    rows: list[list[str]] = []
    for row in (line.split() for _, line in read_lines(path)):
        if len(row) == 2:
            rows.append(row)
        if row == [".", "O"]:
            text, offsets = detokenize(word for word, _ in rows)
            spans = convert_tags_to_spans([tag for _, tag in rows])
            entities = [Span(offsets[start][0], offsets[end - 1][1], label) for start, end, label in spans]
            yield CorpusItem(Document(text, entities))
            rows = []


def _read_qcri_pos(path: Path) -> Iterator[CorpusItem]:
    rows = [line.split("\t") for _, line in read_lines(path)[1:] if line.strip()]
    for _, sentence in groupby(rows, lambda row: row[2]):
        tokens = [(row[4], row[6].strip().split("+")) for row in sentence if row[6].strip() != "EOS"]
        text, offsets = detokenize(word for word, _ in tokens)
        tags = [next((tag for tag in _ARABIC_STEM_TAGS if tag in segments), segments[-1]) for _, segments in tokens]
        yield CorpusItem(Document(text, [Span(*span, tag) for span, tag in zip(offsets, tags, strict=True)]))


READERS: dict[str, Callable[[Path], Iterator[CorpusItem]]] = {
    "sentiment-inline": _read_sentiment_inline,
    "semeval": _read_semeval,
    "semeval-topics": _read_semeval_topics,
    "dong": _read_dong,
    "mitchell": _read_mitchell,
    "newsmtsc": _read_newsmtsc,
    "mams": _read_mams,
    "finentity": _read_finentity,
    "tsa-md": _read_tsa_md,
    "xml-text": _read_xml_text,
    "anercorp": _read_anercorp,
    "qcri-pos": _read_qcri_pos,
}
