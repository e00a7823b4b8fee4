"""Converts input records to mentions according to the `format` and `fields` settings. Every interface uses it.

It also unwraps the keys and values that Schema Registry serializers, Kafka Connect and Debezium write.
"""

import re
from collections.abc import Collection
from typing import Any

from mentionflow.errors import InvalidMention, SettingsError
from mentionflow.io.field_mapping import FieldMapping
from mentionflow.io.platforms import PLATFORMS
from mentionflow.io.platforms.events import Deletion, Post, Skipped, get_string
from mentionflow.mention import (
    ACCOUNT_ID_PREFIX,
    DELETION_FLAGS,
    Mention,
    Record,
    check_text_length,
    is_deletion,
    load_json,
    make_account_deletion,
    make_deletion,
    replace_surrogates,
    validate_mention,
)
from mentionflow.settings import EnrichmentSettings

__all__ = ["DecodeResult", "MentionDecoder", "Skipped"]

# Schema Registry framing is a zero byte, a 4-byte schema id, and the serialized data.
_MAGIC_BYTE = b"\0"
_FRAME_HEADER_SIZE = 5
# One digit is also a valid Avro integer. Three make an 8-byte key, which is also a big-endian long.
_UNAMBIGUOUS_FRAMED_INTEGER = re.compile(rb"\d{2}|\d{4,20}")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")
# What StringConverter writes for a Connect struct.
_STRUCT = re.compile(r"Struct\{(.*)\}")
_DEBEZIUM_OPERATIONS = ("c", "r", "u", "d")

type DecodeResult = Mention | Skipped | InvalidMention

_DELETION_FIELDS = frozenset({"id", "source", "author_id", *DELETION_FLAGS})


class MentionDecoder:
    """Decodes records.

    Each record gives at least one result, and a page of posts gives several. At most one of them is an
    `InvalidMention`, which is returned rather than raised.

    Attributes:
        platform: The name of the platform format, or None for native records.
        field_mapping: The parsed `fields` setting, if it is set.
        converts_records: Whether either setting applies, so that the mentions differ from the input records.
    """

    def __init__(self, settings: EnrichmentSettings) -> None:
        """Read the `format` and `fields` settings.

        Raises:
            SettingsError: `fields` is malformed, or maps the id of a platform format.
        """
        self.platform = settings.format if settings.format in PLATFORMS else None
        self.field_mapping = FieldMapping(settings.fields) if settings.fields else None
        self.converts_records = bool(self.platform or self.field_mapping)
        self._id_prefix = f"{self.platform}:" if self.platform else ""
        # With a platform format, the paths are relative to each post, not to the input record.
        self._mapped_keys = self.field_mapping.root_keys if self.field_mapping and not self.platform else set()
        if self.platform and self.field_mapping and "id" in self.field_mapping.paths:
            raise SettingsError(f"--fields cannot map the id with --format {self.platform}: deletions would miss it")

    def decode_json(self, data: bytes) -> list[DecodeResult]:
        """Decode one JSON value."""
        try:
            return self._convert(load_json(data))
        except InvalidMention as error:
            return [error]

    def decode_record(self, record: Any) -> list[DecodeResult]:
        """Decode a copy of a value that is already in memory."""
        try:
            results = self._convert(replace_surrogates(record))
            if isinstance(results[0], Mention):
                check_text_length(sum(map(len, results[0].fields.values())))
        except InvalidMention as error:
            return [error]
        return results

    def decode_message(self, key: bytes | None, value: bytes | None) -> list[DecodeResult]:
        """Decode a Kafka record. The key is read only for a tombstone, and may omit the platform's prefix."""
        try:
            if value is not None:
                record = load_message_value(value)
                # JsonConverter can represent a tombstone as an envelope with a null payload.
                if not (is_connect_envelope(record) and record["payload"] is None):
                    return self._convert(record)
            return [validate_mention(make_deletion(self._read_tombstone_id(key)))]
        except InvalidMention as error:
            return [error]

    def _read_tombstone_id(self, key: bytes | None) -> str:
        key_id = decode_tombstone_key(key, self.field_mapping.get_id_key() if self.field_mapping else "id")
        if not self.platform or key_id.startswith(ACCOUNT_ID_PREFIX):
            return key_id
        platform, post_id = PLATFORMS[self.platform], key_id.removeprefix(self._id_prefix)
        if platform.id_pattern and not platform.id_pattern.fullmatch(post_id):
            raise InvalidMention("invalid-id", f"a tombstone's key must be the post's {platform.id_description}")
        return self._id_prefix + post_id

    def _convert(self, value: Any) -> list[DecodeResult]:
        if not self.converts_records and isinstance(value, dict) and "id" in value:
            return [validate_mention(value)]
        value = unwrap_value(value, self._mapped_keys)
        if not self._is_native(value):
            if self.platform:
                return self._convert_page(self.platform, value if isinstance(value, list) else [value])
            if self.field_mapping and isinstance(value, dict):
                value = self.field_mapping.convert_record(value)
        mention = validate_mention(value)
        check_text_length(sum(map(len, mention.fields.values())))  # A mapping can repeat one text in two fields.
        return [mention]

    def _is_native(self, value: Any) -> bool:
        """Detect the records that `send`, `delete` and the indexer write, which no setting may reinterpret."""
        if not isinstance(value, dict):
            return False
        if self.platform and (get_string(value, "id") or "").startswith(self._id_prefix):
            return True
        return value.keys() <= _DELETION_FIELDS and is_deletion(value)

    def _convert_page(self, platform: str, values: list[Any]) -> list[DecodeResult]:
        results: list[DecodeResult] = []
        errors: list[InvalidMention] = []
        character_count = 0
        for event in (event for value in values for event in PLATFORMS[platform].read_events(value)):
            if isinstance(event, Post):
                # Many retweets can share one long text, which would expand a small page without bound.
                character_count += len(event.content) + len(event.title or "") + len(event.author or "")
                check_text_length(character_count)
            try:
                results.append(event if isinstance(event, Skipped) else validate_mention(self._build_record(event)))
            except InvalidMention as error:
                errors.append(error)
        if errors and (item_count := len(results) + len(errors)) > 1:
            message = f"{len(errors):,} of the page's {item_count:,} items: {errors[0]}"
            errors = [InvalidMention(errors[0].cause, message)]
        return [*results, *errors] or [Skipped("empty-page")]

    def _build_record(self, event: Post | Deletion | None) -> Record:
        if event is None:
            raise InvalidMention("wrong-format", f"not a {self.platform} post or event: check --format")
        mention_id = self._id_prefix + event.id
        if isinstance(event, Deletion):
            deletion = make_account_deletion(mention_id) if event.is_account else make_deletion(mention_id)
            return deletion | {"source": self.platform}
        record: Record = {"id": mention_id, "source": self.platform}
        for field in ("title", "content", "author", "url", "created_at"):
            if (value := getattr(event, field)) is not None:
                record[field] = value
        for field in ("author_id", "repost_of", "repost_of_author_id"):
            if (value := getattr(event, field)) is not None:
                record[field] = self._id_prefix + value
        if event.version_ids:
            record["version_ids"] = [self._id_prefix + version_id for version_id in event.version_ids]
        # A crawler or a change stream can mark the platform's own JSON as deleted.
        for flag in DELETION_FLAGS:
            if flag in event.raw:
                record[flag] = event.raw[flag]
        if self.field_mapping:
            record |= self.field_mapping.extract_fields(event.raw)
        record["raw"] = event.raw
        return record


def load_message_value(value: bytes) -> Any:
    """Decode a Kafka record's value: JSON, with or without Schema Registry framing.

    Raises:
        InvalidMention: The value is not JSON, or exceeds the limits of `load_json`.
    """
    if not value.startswith(_MAGIC_BYTE):
        return load_json(value)
    try:
        return load_json(value[_FRAME_HEADER_SIZE:])
    except InvalidMention as error:
        if error.cause not in ("invalid-json", "invalid-utf8"):
            raise
        raise InvalidMention(
            "invalid-json",
            "the value has Schema Registry framing but is not JSON: convert Avro or Protobuf values to JSON",
        ) from None


def is_connect_envelope(value: Any) -> bool:
    """Return whether `value` is what JsonConverter writes with `schemas.enable=true`."""
    return isinstance(value, dict) and len(value) == 2 and "schema" in value and "payload" in value


def unwrap_value(value: Any, mapped_keys: Collection[str] = ()) -> Any:
    """Return the record inside a Connect envelope or a Debezium change event. Return other values unchanged.

    Args:
        value: A decoded JSON value.
        mapped_keys: The top-level keys that the `fields` setting reads. An envelope that it reads is kept.

    Raises:
        InvalidMention: The payload of a string schema is not JSON.
    """
    if is_connect_envelope(value) and "payload" not in mapped_keys:
        value = value["payload"]
        if isinstance(value, str):  # The connector read the JSON as text.
            value = load_json(value.encode())
    if isinstance(value, dict) and "op" in value and "id" not in value and value["op"] in _DEBEZIUM_OPERATIONS:
        row = value.get("before" if value["op"] == "d" else "after")
        if isinstance(row, dict) and "after" not in mapped_keys and "before" not in mapped_keys:
            return row | {"__deleted": True} if value["op"] == "d" else row
    return value


def decode_tombstone_key(key: bytes | None, id_key: str) -> str:
    """Return the id that a tombstone's key names.

    Args:
        key: Plain text, or a JSON string, integer or object, optionally framed or in a Connect envelope.
        id_key: The name of the id in a key that is an object.

    Raises:
        InvalidMention: The key is missing or binary, or names no id unambiguously.
    """
    if not key:
        raise InvalidMention("missing-id", "a tombstone needs the mention's id as its key")
    if key.startswith(_MAGIC_BYTE):
        return _decode_framed_key(key[_FRAME_HEADER_SIZE:], id_key)
    try:
        text = key.decode()
    except UnicodeDecodeError:
        raise _make_key_error("is binary") from None
    if text.startswith(('"', "{", "[")):
        try:
            value = load_json(key)
        except InvalidMention:
            pass  # An id may start with a bracket, as a GUID in braces does.
        else:
            return _extract_id(value, id_key)
    if _CONTROL_CHARACTER.search(text):
        raise _make_key_error("is binary")
    if struct := _STRUCT.fullmatch(text):
        if "," in struct[1]:  # Values are not escaped, so the fields cannot be separated reliably.
            raise _make_key_error("is a Connect struct with several fields")
        name, _, field_value = struct[1].partition("=")
        return _extract_id({name: field_value}, id_key)
    return text


def _decode_framed_key(data: bytes, id_key: str) -> str:
    if data.startswith((b'"', b"{")) or _UNAMBIGUOUS_FRAMED_INTEGER.fullmatch(data):
        try:
            value = load_json(data)
        except InvalidMention:
            pass
        else:
            return _extract_id(value, id_key)
    raise _make_key_error("is binary, such as Avro, Protobuf or a big-endian integer")


def _extract_id(value: Any, id_key: str) -> str:
    if is_connect_envelope(value):
        value = value["payload"]
    if isinstance(value, dict):
        if id_key not in value:
            raise _make_key_error(f"is an object without the field {id_key!r}")
        value = value[id_key]
    if type(value) not in (str, int) or value == "":
        raise _make_key_error("is JSON without a string or integer id")
    return str(value)


def _make_key_error(problem: str) -> InvalidMention:
    return InvalidMention("invalid-id", f"the tombstone's key {problem}: send the mention's id as UTF-8 text")
