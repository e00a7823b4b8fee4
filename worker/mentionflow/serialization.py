"""Conversion of an analysed batch to output records."""

import json
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np
import orjson

from mentionflow.batch import Batch, LanguageBatch
from mentionflow.errors import InvalidMention, StageError
from mentionflow.mention import MAX_BYTES, Record, load_json
from mentionflow.ml.labels import UNIVERSAL_POS
from mentionflow.ml.model import Model
from mentionflow.ml.ner import EntitySpan
from mentionflow.spelling.corrector import NormalizedTokenBatch
from mentionflow.text.cleaning import clean_text, compute_fingerprint, is_repost

SCHEMA_VERSION = 1
NO_MODEL = "none"
"""The `model` of a mention that is enriched in a language without a model."""

_POS_NAMES = np.array(UNIVERSAL_POS, object)


class _AnnotationEncoder(json.JSONEncoder):
    def default(self, value: object) -> Any:
        """Convert numpy's scalars and arrays, which are what most models predict."""
        return value.tolist() if isinstance(value, (np.number, np.bool_, np.ndarray)) else super().default(value)


class _TokenKeys:
    def __init__(self) -> None:
        self.field = "content"
        self.start = self.end = self.text = self.norm = self.pos = self.kind = None


# Not orjson, which would silently write NaN as null.
_ANNOTATION_ENCODER = _AnnotationEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))
# Copies of an instance's dict share its keys (PEP 412), which halves their size and their allocation time. CPython
# reserves up to 30 more slots in a class's first instances, so this takes a later one.
_TOKEN_TEMPLATE = [vars(_TokenKeys()) for _ in range(32)][-1]


def iter_records(batch: Batch, default_model: Model, preallocate: bool = False) -> Iterator[Record]:
    """Yield the output record of each mention. No two records share a mutable part of `enrichment`.

    Args:
        batch: A batch that has passed all built-in stages.
        default_model: The model that filtered records name.
        preallocate: Whether to allocate all token dicts at once, which is faster if the caller keeps the records.
    """
    all_columns = [TextColumns(language_batch, default_model) for language_batch in batch.language_batches]
    for text_columns in all_columns if preallocate else ():
        text_columns.preallocate_tokens()
    rows = zip(batch.mentions, batch.languages, batch.language_batch_indices, strict=True)
    for index, (mention, language, language_batch_index) in enumerate(rows):
        columns = None if language_batch_index is None else all_columns[language_batch_index]
        fields = mention.fields
        content = get_content(fields)
        normalized: dict[str, str] = {}
        entities: list[dict[str, Any]] = []
        tokens: list[dict[str, Any]] = []
        if columns:
            for field, text in fields.items():
                text_index = columns.text_indices[text]
                normalized[field] = columns.build_normalized_text(text, text_index)
                for span in columns.get_entity_spans(text_index):
                    entities.append(columns.build_entity(field, text, span))
                tokens += columns.build_tokens(field, text_index)
        enrichment: dict[str, Any] = {
            "schema": SCHEMA_VERSION,
            "model": columns.model_name if columns else default_model.manifest.name,
            **batch.versions,
            "status": "enriched" if columns else "filtered",
            "language": {"code": language.code, "confidence": language.confidence},
            "repost": is_repost(content),
            "fingerprint": compute_fingerprint(content, fields.get("title", "")),
            "normalized": normalized,
            "entities": entities,
        }
        if index in batch.annotations:
            enrichment["annotations"] = load_json(batch.annotations[index])
        enrichment["tokens"] = tokens  # Must be the last key: the indexer cuts it off without parsing it.
        yield {**mention.record, "enrichment": enrichment}


def get_content(fields: Mapping[str, str]) -> str:
    """Return a mention's main text, whether it arrived as `content` or as `text`."""
    return fields["content"] if "content" in fields else fields["text"]


def encode_annotations(annotations: Mapping[str, Any]) -> bytes:
    """Return a mention's annotations as JSON.

    Raises:
        StageError: An annotation is not JSON-serializable or exceeds a record's limits.
    """
    members = []
    for key, value in annotations.items():
        try:
            member = _ANNOTATION_ENCODER.encode({key: value}).encode()
            load_json(b"[[%b]]" % member)  # Checks the size and the depth that it has inside a record.
        except (TypeError, ValueError, RecursionError, InvalidMention) as error:
            raise StageError(
                f"doc.annotations[{key!r}] is not JSON-serializable: {error}. "
                "Use only str, int, finite float, bool, None, list, dict and their numpy equivalents."
            ) from None
        members.append(member[1:-1])
    encoded = b"{%b}" % b",".join(members)
    if len(encoded) > MAX_BYTES:
        raise StageError(f"doc.annotations has {len(encoded):,} bytes of JSON; the limit is {MAX_BYTES:,}")
    return encoded


class TextColumns:
    """A language batch's columns as Python lists, for access by text index and token index."""

    def __init__(self, language_batch: LanguageBatch, default_model: Model) -> None:
        model, tokens = language_batch.model, language_batch.tokens
        assert isinstance(tokens, NormalizedTokenBatch), "NormalizationStage must run before serialization"
        self.model_name = model.manifest.name if model else NO_MODEL
        self.text_indices = language_batch.text_indices
        self.token_languages = language_batch.token_languages
        self.strings = tokens.tokens
        self.offsets: list[int] = tokens.offsets.tolist()
        self.starts: list[int] = tokens.starts.tolist()
        self.ends: list[int] = tokens.ends.tolist()
        self.pos_tags: list[str] = _POS_NAMES[language_batch.pos_tags].tolist()
        self._get_canonical_name = (model or default_model).feature_extractor.normalizer.get_canonical_name
        self._links = language_batch.links
        self._entities = language_batch.entities
        self._entity_offsets = self._find_offsets(self._entities)
        self._replacements = tokens.replacements
        self._replacement_offsets = self._find_offsets(self._replacements)
        self._preallocated_tokens: list[dict[str, Any]] = []
        self._unclaimed_texts: set[int] = set()

    def get_entity_spans(self, text_index: int) -> list[EntitySpan]:
        """Return the entity spans of one text, in token order."""
        return self._entities[self._entity_offsets[text_index] : self._entity_offsets[text_index + 1]]

    def build_normalized_text(self, text: str, text_index: int) -> str:
        """Return `text` in standard spelling."""
        start, end = self._replacement_offsets[text_index], self._replacement_offsets[text_index + 1]
        if start == end:
            return clean_text(text)
        # Most texts have nothing to clean, and one check is cheaper than one for each part.
        needs_cleaning = not text.isascii() or clean_text(text) is not text
        parts, position = [], 0
        for start_token, end_token, replacement in self._replacements[start:end]:
            part = text[position : self.starts[start_token]]
            parts.append(clean_text(part) if needs_cleaning else part)
            parts.append(replacement)
            position = self.ends[end_token - 1]
        parts.append(clean_text(text[position:]) if needs_cleaning else text[position:])
        return "".join(parts)

    def build_entity(self, field: str, text: str, span: EntitySpan) -> dict[str, Any]:
        """Return the output object of one entity in `text`, which is the value of `field`."""
        start_token, end_token, entity_type, confidence = span
        start, end = self.starts[start_token], self.ends[end_token - 1]
        entity_text = text[start:end]
        link = self._links.get(start_token)
        entity = {
            "field": field,
            "start": start,
            "end": end,
            "text": entity_text,
            "type": entity_type,
            "confidence": confidence,
            "name": link.name if link else self._get_canonical_name(entity_text),
            "source": link.source if link else "model",
        }
        if link and link.entry:
            entity["id"] = link.entry.id
            if link.entry.attributes:
                entity["attributes"] = orjson.loads(orjson.dumps(link.entry.attributes))  # a fast deep copy
        return entity

    def preallocate_tokens(self) -> None:
        """Create the token objects of all texts now, for `build_tokens` to return."""
        self._preallocated_tokens = self._create_tokens(slice(None))
        self._unclaimed_texts = set(range(len(self.text_indices)))

    def build_tokens(self, field: str, text_index: int) -> list[dict[str, Any]]:
        """Return new output objects for the tokens of one text, which is the value of `field`."""
        token_range = slice(self.offsets[text_index], self.offsets[text_index + 1])
        if text_index in self._unclaimed_texts:
            self._unclaimed_texts.remove(text_index)
            tokens = self._preallocated_tokens[token_range]
        else:
            tokens = self._create_tokens(token_range)
        if field != "content":
            for token in tokens:
                token["field"] = field
        if text_index in self.token_languages:
            for token, language in zip(tokens, self.token_languages[text_index], strict=True):
                token["lang"] = language
        return tokens

    def _create_tokens(self, token_range: slice) -> list[dict[str, Any]]:
        strings = self.strings[token_range]
        # The garbage collector cannot start within this one C call. With a dict display for each token, it would start
        # every 2,000 tokens.
        tokens = list(map(dict.copy, repeat(_TOKEN_TEMPLATE, len(strings))))
        columns = strings, self.starts[token_range], self.ends[token_range], self.pos_tags[token_range]
        for token, (text, _, norm, kind), start, end, pos in zip(tokens, *columns):  # noqa: B905 (keywords are slow)
            token["start"] = start
            token["end"] = end
            token["text"] = text
            token["norm"] = norm
            token["pos"] = pos
            token["kind"] = kind
        return tokens

    def _find_offsets(self, spans: Sequence[tuple[Any, ...]]) -> list[int]:
        """Return, for each text and for the end, the index of the first span that starts at or after it."""
        return list(map(bisect_left, repeat([span[0] for span in spans]), self.offsets))
