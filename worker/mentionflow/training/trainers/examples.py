"""Training examples: the model's tokens with their permitted labels, and their sampling and augmentation."""

import math
import random
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mentionflow.errors import InputFileError, SettingsError
from mentionflow.ml.labels import OUTSIDE_LABEL, UNIVERSAL_POS, build_bio_labels
from mentionflow.text.patterns import ENGLISH_RULES, TokenRules
from mentionflow.text.tokenizer import get_tokenizer
from mentionflow.text.vocabulary import NON_ENTITY_WORDS, TokenBatch, Vocabulary, Word
from mentionflow.training.corpus.document import CorpusLabelMap, Document, Span, collect_labels, map_label
from mentionflow.training.datasets import DatasetLoader
from mentionflow.training.papers.tagsets import validate_tagset
from mentionflow.training.recipe import DatasetConfig, NerConfig

type TargetMatrix = NDArray[np.float32]

# Treebanks disagree on these token kinds, so each gets a fixed tag that overrides the corpus.
_FIXED_TAG_BY_KIND = {"url": "X", "email": "X", "retweet": "X", "handle": "PROPN", "emoticon": "SYM"}

# The gazetteer type that supplies substitute names for each entity type.
_GAZETTEER_BY_ENTITY_TYPE = {"company": "brand", "product": "product", "job_title": "job_title"}
_MAX_SUBSTITUTE_LENGTH = 24


class Example(NamedTuple):
    """One training sequence.

    Attributes:
        words: The tokens.
        target: A matrix of tokens by labels: a multi-hot mask of the permitted labels, or a teacher's probabilities.
    """

    words: Sequence[Word]
    target: TargetMatrix


def tokenize_documents(documents: Sequence[Document], rules: TokenRules = ENGLISH_RULES) -> TokenBatch:
    """Tokenize the documents' texts as one batch, with a new vocabulary."""
    return Vocabulary(tokenizer=get_tokenizer(rules)).tokenize([document.text for document in documents])


def split_into_examples(tokens: TokenBatch, target: TargetMatrix) -> list[Example]:
    """Split a token batch and its target matrix into one example per segment."""
    words = tokens.segments.get_words()
    return [Example(words[start:end], target[start:end]) for start, end in pairwise(tokens.segments.offsets.tolist())]


def build_ner_examples(
    documents: Sequence[Document],
    dataset: DatasetConfig,
    types: Sequence[str],
    label_map: CorpusLabelMap,
    rules: TokenRules = ENGLISH_RULES,
) -> list[Example]:
    """Build examples with BIO targets. A token outside all spans may also have a type in `dataset.unmarked`.

    Args:
        documents: Documents whose spans are entities.
        dataset: The configuration of their dataset.
        types: The model's entity types, in label order.
        label_map: The recipe's `fold`, applied after `dataset.labels`.
        rules: The model's tokenizer rules.

    Raises:
        SettingsError: A mapped label is not in `types`.
    """

    def build_masks(entity_types: Sequence[str]) -> TargetMatrix:
        """Return the label masks for the first token (row 0) and later tokens (row 1) of a span of these types."""
        masks = np.zeros((2, 1 + 2 * len(types)), np.float32)
        for entity_type in entity_types:
            if entity_type == OUTSIDE_LABEL:
                masks[:, 0] = 1
            elif entity_type in types:
                masks[[0, 1], 1 + 2 * types.index(entity_type) + np.arange(2)] = 1
            else:
                raise SettingsError(
                    f"{dataset.files[0]} has entity type {entity_type!r}. Add it to the recipe's ner.types or ner.fold."
                )
        return masks

    masks = {label: build_masks(map_label(label, dataset.labels, label_map)) for label in collect_labels(documents)}
    unannotated = [mapped for label in dataset.unmarked for mapped in map_label(label, label_map) if mapped in types]
    tokens = tokenize_documents(documents, rules)
    target = np.tile(build_masks([OUTSIDE_LABEL, *unannotated]).max(0), (len(tokens.tokens), 1))
    is_always_outside = np.array([word in NON_ENTITY_WORDS for word in tokens.segments.get_words()], bool)
    for start_token, end_token, label in align_spans(documents, tokens):
        target[start_token:end_token] = masks[label][1]
        # A span restarts with B after a token that cannot be part of an entity.
        for index in range(start_token, end_token):
            if index == start_token or is_always_outside[index - 1]:
                target[index] = masks[label][0]
    target[is_always_outside] = build_masks([OUTSIDE_LABEL])[0]
    # A segment cannot start with I, so convert it to B.
    first_targets = target[tokens.segments.offsets[:-1]]
    first_targets[:, 1::2] = np.maximum(first_targets[:, 1::2], first_targets[:, 2::2])
    first_targets[:, 2::2] = 0
    target[tokens.segments.offsets[:-1]] = first_targets
    return split_into_examples(tokens, target)


def build_pos_examples(
    documents: Sequence[Document], dataset: DatasetConfig, tags: Sequence[str], rules: TokenRules
) -> list[Example]:
    """Build examples whose targets are over `tags`. A token without a known gold tag permits every tag."""
    validate_tagset(documents, dataset.labels, tags)
    tokens = tokenize_documents(documents, rules)
    words = tokens.segments.get_words()
    target = np.zeros((len(words), len(tags)), np.float32)
    for start_token, end_token, label in align_spans(documents, tokens):
        gold_tags = map_label(label, dataset.labels)
        for index in range(start_token, end_token):
            kind = words[index].kind
            fixed_tag = "PUNCT" if kind == "punct" and end_token - start_token > 1 else _FIXED_TAG_BY_KIND.get(kind)
            permitted = [fixed_tag] if fixed_tag and tags == UNIVERSAL_POS else gold_tags
            target[index, [tags.index(tag) for tag in permitted if tag in tags]] = 1
    target[~target.any(1)] = 1
    return split_into_examples(tokens, target)


def align_spans(documents: Sequence[Document], tokens: TokenBatch) -> Iterator[tuple[int, int, str]]:
    """Yield `(start_token, end_token, label)` for each span: the range of batch tokens that overlap it."""
    for document, (offset, next_offset) in zip(documents, pairwise(tokens.offsets.tolist()), strict=True):
        starts, ends = tokens.starts[offset:next_offset], tokens.ends[offset:next_offset]
        for start, end, label in document.spans:
            yield offset + int(ends.searchsorted(start, "right")), offset + int(starts.searchsorted(end)), label


class AugmentingSampler:
    """Samples each corpus by its weight, and augments examples by entity substitution and case changes.

    Attributes:
        labels: The BIO labels, in the order of the examples' target columns.
    """

    def __init__(self, config: NerConfig, loader: DatasetLoader, seed: int) -> None:
        self._config = config
        self._loader = loader
        self._rng = random.Random(seed)
        self._corpora = {name: loader.load_training_documents(name) for name in (*config.corpora, *config.mix)}
        self._types = config.types or self._infer_types()
        self.labels = build_bio_labels(self._types)
        self._examples = {name: self._build_examples(name, documents) for name, documents in self._corpora.items()}
        if not self._types or not any(self._examples[name] for name in config.corpora):
            raise InputFileError("ner.corpora contain no entities after held-out texts are excluded.")
        self._queues: dict[str, list[Example]] = {name: [] for name in self._corpora}
        in_domain_count = sum(weight * len(self._examples[name]) for name, weight in config.corpora.items())
        self._weights = config.corpora | {
            name: ratio * in_domain_count / max(len(self._examples[name]), 1) for name, ratio in config.mix.items()
        }
        self._gazetteers = {
            name_type: [name for name in names if name.isascii() and len(name) <= _MAX_SUBSTITUTE_LENGTH]
            for name_type, names in loader.load_gazetteers(config.augment.names).items()
        }

    def sample_epoch(self, corpora: Iterable[str] | None = None) -> list[Example]:
        """Return one epoch of shuffled, augmented examples from the named corpora, or from all."""
        examples: list[Example] = []
        for name in self._corpora if corpora is None else corpora:
            weight = self._weights[name]
            examples += self._sample(name, math.ceil(weight * len(self._examples[name])))
            eligible = [document for document in self._corpora[name] if any(map(self._get_substitutes, document.spans))]
            count = round(min(weight, 1) * self._config.augment.swap * len(eligible))
            augmented = [self._substitute_entities(document) for document in self._rng.sample(eligible, count)]
            examples += self._build_examples(name, augmented)
        return self.augment_case(examples)

    def augment_case(self, examples: Sequence[Example]) -> list[Example]:
        """Return `examples` shuffled, with the configured fractions lowercased and uppercased."""
        augment = self._config.augment
        augmented = []
        for words, target in examples:
            draw = self._rng.random()
            if draw < augment.lower + augment.upper:
                words = [_convert_case(word, draw >= augment.lower) for word in words]
            augmented.append(Example(words, target))
        self._rng.shuffle(augmented)
        return augmented

    def _build_examples(self, name: str, documents: Sequence[Document]) -> list[Example]:
        dataset = self._loader.get_config(name)
        return build_ner_examples(documents, dataset, self._types, self._config.fold, self._loader.token_rules)

    def _sample(self, name: str, count: int) -> list[Example]:
        """Sample without replacement, across epochs too, and reshuffle when the corpus is exhausted."""
        queue, examples = self._queues[name], self._examples[name]
        while len(queue) < count:
            queue += self._rng.sample(examples, len(examples))
        sampled, queue[:] = queue[:count], queue[count:]
        return sampled

    def _get_substitutes(self, span: Span) -> list[str]:
        return self._gazetteers.get(_GAZETTEER_BY_ENTITY_TYPE.get(span.label, ""), [])

    def _substitute_entities(self, document: Document) -> Document:
        text, spans, offset = "", [], 0
        for span in document.spans:
            name = original = document.text[span.start : span.end]
            if substitutes := self._get_substitutes(span):
                name = self._rng.choice(substitutes)
                name = name.lower() if original.islower() else name
                name = "#" + "".join(filter(str.isalnum, name)) if original.startswith("#") else name
            text += document.text[offset : span.start]
            spans.append(Span(len(text), len(text) + len(name), span.label))
            text, offset = text + name, span.end
        return Document(text + document.text[offset:], spans)

    def _infer_types(self) -> list[str]:
        types = {
            entity_type
            for name, documents in self._corpora.items()
            for label in collect_labels(documents)
            for entity_type in map_label(label, self._loader.get_config(name).labels, self._config.fold)
        }
        return sorted(types - {OUTSIDE_LABEL})


@cache
def _convert_case(word: Word, to_upper: bool) -> Word:
    form = word.form.upper() if to_upper else word.form.lower()
    return word if word in NON_ENTITY_WORDS or form == word.form else Word(form, word.kind)
