"""The columnar storage that the stages fill in. `Doc`, `Token` and `Entity` are views over it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from mentionflow.linking.linker import EntityLink
from mentionflow.mention import Mention
from mentionflow.ml.decoding import Probabilities
from mentionflow.ml.model import Model
from mentionflow.ml.ner import EntitySpan
from mentionflow.text.vocabulary import Indices, TokenBatch


class LanguagePrediction(NamedTuple):
    """A mention's language code and its confidence, and whether the mention passes the language filter."""

    code: str
    confidence: float
    is_accepted: bool


@dataclass
class LanguageBatch:
    """The distinct texts of a batch that are routed to one model, with their analysis as flat columns."""

    model: Model | None
    """None for a language without a model, whose texts are only tokenized."""
    text_indices: dict[str, int]
    """The index of each distinct text."""
    tokens: TokenBatch
    token_languages: dict[int, list[str]] = field(default_factory=dict)
    """The language of each token of the code-switched texts, by text index."""

    pos_tags: Indices = field(init=False)
    """Each token's index in `UNIVERSAL_POS`."""

    entities: list[EntitySpan] = field(default_factory=list)
    """The entities, in token order."""
    links: dict[int, EntityLink] = field(default_factory=dict)
    """The catalog entry or correction that an entity is linked to, by the entity's start token."""
    marginals: Probabilities = field(init=False)
    """For each token, the probability of each NER label."""
    best_label_probabilities: Probabilities = field(init=False)
    """For each token, the probability of the predicted NER label."""


@dataclass
class Batch:
    """Mentions that pass through the stages together. Each stage assigns its fields here or in the language batches."""

    mentions: list[Mention]

    languages: list[LanguagePrediction] = field(init=False)

    language_batches: list[LanguageBatch] = field(init=False)
    language_batch_indices: list[int | None] = field(init=False)
    """For each mention, the index of its language batch, or None if it is filtered."""

    versions: dict[str, str] = field(default_factory=dict)
    """The versions of the catalog, the corrections and the accurate tier, by their key in `enrichment`."""
    annotations: dict[int, bytes] = field(default_factory=dict)
    """The custom stages' annotations as JSON, by mention index. Mentions without annotations have no entry."""
