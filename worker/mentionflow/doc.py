"""`Doc`, `Token` and `Entity`: lazy, read-only views over a batch's columns. Only custom stages create them."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from mentionflow.batch import Batch
from mentionflow.mention import load_json
from mentionflow.ml.ner import EntitySpan
from mentionflow.serialization import TextColumns, get_content


class Token:
    """One token of a `Doc`. Its attributes equal the keys of a token in the output."""

    __slots__ = ("_columns", "_field", "_index", "_text_index")

    def __init__(self, columns: TextColumns, field: str, text_index: int, index: int) -> None:
        self._columns = columns
        self._field = field
        self._text_index = text_index
        self._index = index

    @property
    def field(self) -> str:
        """The field that contains the token: `title`, `content` or `text`."""
        return self._field

    @property
    def start(self) -> int:
        """The offset of the first code point in the field."""
        return self._columns.starts[self._index]

    @property
    def end(self) -> int:
        """The offset after the last code point in the field."""
        return self._columns.ends[self._index]

    @property
    def text(self) -> str:
        """The token as it was written."""
        return self._columns.strings[self._index][0]

    @property
    def norm(self) -> str:
        """The token in standard spelling."""
        return self._columns.strings[self._index][2]

    @property
    def pos(self) -> str:
        """The Universal POS tag."""
        return self._columns.pos_tags[self._index]

    @property
    def kind(self) -> str:
        """The lexical class, such as `word`, `hashtag` or `url`."""
        return self._columns.strings[self._index][3]

    @property
    def lang(self) -> str | None:
        """The token's language code in a code-switched text, otherwise None."""
        languages = self._columns.token_languages.get(self._text_index)
        return languages[self._index - self._columns.offsets[self._text_index]] if languages else None

    def __repr__(self) -> str:
        return f"Token({self.text!r}, pos={self.pos!r})"


class Entity:
    """One named entity of a `Doc`. Its attributes equal the keys of an entity in the output, plus `tokens`."""

    __slots__ = ("_columns", "_span", "_text_index", "_values")

    def __init__(self, columns: TextColumns, field: str, text: str, span: EntitySpan) -> None:
        self._columns = columns
        self._span = span
        self._text_index = columns.text_indices[text]
        self._values = columns.build_entity(field, text, span)

    @property
    def field(self) -> str:
        """The field that contains the entity: `title`, `content` or `text`."""
        return str(self._values["field"])

    @property
    def start(self) -> int:
        """The offset of the first code point in the field."""
        return int(self._values["start"])

    @property
    def end(self) -> int:
        """The offset after the last code point in the field."""
        return int(self._values["end"])

    @property
    def text(self) -> str:
        """The entity as it was written."""
        return str(self._values["text"])

    @property
    def type(self) -> str:
        """The entity type, such as `company`."""
        return self._span.type

    @property
    def confidence(self) -> float:
        """The confidence, from 0 to 1."""
        return self._span.confidence

    @property
    def name(self) -> str:
        """The canonical name, to group by."""
        return str(self._values["name"])

    @property
    def source(self) -> str:
        """What produced the entity: `feedback`, `catalog` or `model`."""
        return str(self._values["source"])

    @property
    def id(self) -> str | None:
        """The id of the linked catalog entry, or None."""
        return self._values.get("id")

    @property
    def attributes(self) -> dict[str, Any]:
        """A copy of the linked catalog entry's additional columns. Empty if there are none."""
        return self._values.get("attributes") or {}

    @property
    def tokens(self) -> tuple[Token, ...]:
        """The tokens that the entity spans."""
        indices = range(self._span.start_token, self._span.end_token)
        return tuple(Token(self._columns, self.field, self._text_index, index) for index in indices)

    def __repr__(self) -> str:
        return f"Entity({self.text!r}, type={self.type!r})"


class Doc:
    """One analysed mention, as a custom stage receives it. Everything but `annotations` is read-only."""

    __slots__ = ("_annotations", "_columns", "_entities", "_language", "_mention", "_tokens")

    def __init__(self, batch: Batch, index: int, columns: TextColumns) -> None:
        self._mention = batch.mentions[index]
        self._language = batch.languages[index]
        self._columns = columns
        self._annotations: dict[str, Any] = load_json(batch.annotations[index]) if index in batch.annotations else {}
        self._tokens: tuple[Token, ...] | None = None
        self._entities: tuple[Entity, ...] | None = None

    @property
    def id(self) -> str:
        """The mention's id."""
        return self._mention.id

    @property
    def record(self) -> Mapping[str, Any]:
        """The mention as it will be written, without `enrichment`. Do not modify its nested values."""
        return MappingProxyType(self._mention.record)

    @property
    def text(self) -> str:
        """The mention's `content`, or its `text` if it has no content. The title is not included."""
        return get_content(self._mention.fields)

    @property
    def title(self) -> str | None:
        """The mention's title, or None."""
        return self._mention.fields.get("title")

    @property
    def language(self) -> str:
        """The ISO 639-1 code of the mention's language, or `und`."""
        return self._language.code

    @property
    def normalized(self) -> dict[str, str]:
        """Each analysed field in standard spelling, by field name."""
        columns = self._columns
        return {
            field: columns.build_normalized_text(text, columns.text_indices[text])
            for field, text in self._mention.fields.items()
        }

    @property
    def tokens(self) -> tuple[Token, ...]:
        """The tokens in text order, the title's first."""
        if self._tokens is None:
            columns = self._columns
            tokens: list[Token] = []
            for field, text in self._mention.fields.items():
                text_index = columns.text_indices[text]
                indices = range(columns.offsets[text_index], columns.offsets[text_index + 1])
                tokens += [Token(columns, field, text_index, index) for index in indices]
            self._tokens = tuple(tokens)
        return self._tokens

    @property
    def entities(self) -> tuple[Entity, ...]:
        """The entities in text order, the title's first."""
        if self._entities is None:
            columns = self._columns
            self._entities = tuple(
                Entity(columns, field, text, span)
                for field, text in self._mention.fields.items()
                for span in columns.get_entity_spans(columns.text_indices[text])
            )
        return self._entities

    @property
    def annotations(self) -> dict[str, Any]:
        """The values that custom stages assign to this mention. They must be JSON-serializable."""
        return self._annotations

    def __repr__(self) -> str:
        return f"Doc(id={self.id!r})"
