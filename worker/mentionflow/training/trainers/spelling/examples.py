"""Aligning spelling corpora with the model's tokens, and counting their normal forms."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from mentionflow.text.tokenizer import Tokenizer
from mentionflow.training.corpus.document import Document, Span, find_overlapping
from mentionflow.training.corpus.lexical import read_spelling_corpus
from mentionflow.training.datasets import DatasetLoader
from mentionflow.training.recipe import SpellingConfig

# For each word, how often it is labelled with each normal form.
type NormCounts = Mapping[str, Counter[str]]


class NormalizationExample(NamedTuple):
    """A post in the model's tokens, lowercased.

    Attributes:
        text: The raw text.
        words: The tokens.
        norms: Each token's normal form, or None if the corpus's label cannot be aligned with the token.
        merges: Two-token corrections, as the space-separated tokens and their normal form.
    """

    text: str
    words: list[str]
    norms: list[str | None]
    merges: list[tuple[str, str]]


def load_held_out_keys(config: SpellingConfig, loader: DatasetLoader) -> set[str]:
    """Return the deduplication keys of the posts in `config.hold_out`."""
    paths = (path for name in config.hold_out for path in loader.find_files(name))
    return {document.compute_dedup_key() for path in paths for document in read_spelling_corpus(path)} - {""}


def load_spelling_documents(config: SpellingConfig, loader: DatasetLoader) -> list[Document]:
    """Return the posts in `config.corpora` that are not in `config.hold_out`."""
    held_out = load_held_out_keys(config, loader)
    paths = loader.get_training_files(config.corpora)
    return [
        document
        for path in paths
        for document in read_spelling_corpus(path)
        if document.compute_dedup_key() not in held_out
    ]


def build_normalization_example(document: Document, tokenizer: Tokenizer) -> NormalizationExample:
    """Project a document's normal forms onto the tokens of `tokenizer`."""
    tokens = tokenizer.tokenize(document.text)
    words = [token.clean_text.lower() for token in tokens]
    example = NormalizationExample(document.text, words, list(words), [])
    offsets = [(token.start, token.end) for token in tokens]
    for span in _merge_continuations(document.spans):
        indices = list(range(len(tokens))[find_overlapping(span, offsets)])
        raw_text, norm = document.text[span.start : span.end].lower(), span.label.lower()
        # The tokenizer already restores apostrophes: "dont" becomes "do" and "n't".
        if norm == raw_text or (" " not in raw_text and norm == "".join(words[index] for index in indices)):
            continue
        while len(indices) > 1 and tokens[indices[-1]].kind == "punct" and norm.endswith(words[indices[-1]]):
            norm = norm.removesuffix(words[indices.pop()])
        if len(indices) == 1 and norm:
            example.norms[indices[0]] = norm
            continue
        if len(indices) == 2 and norm:
            example.merges.append((" ".join(words[index] for index in indices), norm))
        for index in indices:
            example.norms[index] = None
    return example


def count_norms(examples: Iterable[NormalizationExample]) -> dict[str, Counter[str]]:
    """Count the normal forms of each alphanumeric word, including the occurrences that stay unchanged."""
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for example in examples:
        for word, norm in zip(example.words, example.norms, strict=True):
            if norm is not None and word.replace("'", "").replace("/", "").rstrip(".").isalnum():
                counts[word][norm] += 1
    return dict(counts)


def count_bigrams(examples: Iterable[NormalizationExample]) -> Counter[str]:
    """Count adjacent tokens, keyed as in `NormalizationExample.merges`."""
    return Counter(" ".join(bigram) for example in examples for bigram in pairwise(example.words))


def select_merges(examples: Sequence[NormalizationExample]) -> dict[str, str]:
    """Return the merges that apply to most occurrences of a bigram. A singleton must be a plain concatenation."""
    bigram_counts = count_bigrams(examples)
    merge_counts = Counter(merge for example in examples for merge in example.merges)
    return {
        bigram: norm
        for (bigram, norm), count in sorted(merge_counts.items())
        if count > bigram_counts[bigram] / 2 and (count > 1 or norm == bigram.replace(" ", ""))
    }


def _merge_continuations(spans: Sequence[Span]) -> list[Span]:
    """Merge each span that has an empty normal form into the previous span."""
    merged: list[Span] = []
    for span in spans:
        merged.append(span if span.label or not merged else merged.pop()._replace(end=span.end))
    return merged
