"""The record format: validation of input mentions and deletions, and JSON decoding and encoding."""

import json
import math
import re
from dataclasses import dataclass
from typing import Any, NoReturn

import orjson

from mentionflow.errors import InvalidMention

type Record = dict[str, Any]

MAX_BYTES = 5_000_000
MAX_DEPTH = 100

ACCOUNT_ID_PREFIX = "@account:"
"""Precedes the author id in the id of an account deletion. A post's id cannot start with it."""

DELETION_FLAGS = ("deleted", "__deleted", "account_deleted")
"""The fields that make a record a deletion. Debezium's ExtractNewRecordState transform writes `__deleted`."""

# What Debezium writes for a long PostgreSQL value that an update did not change.
_UNAVAILABLE_VALUE = "__debezium_unavailable_value"
_FLAG_VALUES = dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), True)
_FLAG_VALUES |= dict.fromkeys(("false", "f", "no", "n", "0", "0.0", "", "none", "null"), False)
_SURROGATE = re.compile("[\ud800-\udfff]")
# Maps every digit to "0" and every opening bracket to "[", so that substring searches can measure a record.
_CHARACTER_CLASSES = bytes.maketrans(b"123456789{", b"000000000[")
_JSON_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "float",
    str: "string",
    list: "array",
    dict: "object",
}


@dataclass(slots=True)
class Mention:
    """A validated record.

    Attributes:
        id: The record's id as a string.
        record: The output object, without `enrichment`.
        fields: The texts to analyse by field name, title first. Empty for a deletion.
        deleted: Whether the record is the deletion of a post or of an account.
    """

    id: str
    record: Record
    fields: dict[str, str]
    deleted: bool = False


def parse_mention(data: bytes) -> Mention:
    """Decode and validate one JSON object.

    Raises:
        InvalidMention: `data` is not JSON, or not a valid mention.
    """
    return validate_mention(load_json(data))


def create_mention(record: Record) -> Mention:
    """Validate a copy of `record`, leaving the original unchanged.

    Raises:
        InvalidMention: `record` is not a valid mention.
    """
    mention = validate_mention(replace_surrogates(record))
    check_text_length(sum(map(len, mention.fields.values())))
    return mention


def validate_mention(record: Any) -> Mention:
    """Validate a decoded JSON value in place. The returned mention owns it.

    A deletion keeps only its identifying fields, because any other field may hold the deleted text.

    Raises:
        InvalidMention: `record` is not a valid mention.
    """
    if not isinstance(record, dict):
        raise InvalidMention("not-an-object", f"a mention must be a JSON object, got {_get_type_name(record)}")
    if is_deletion(record):
        return _validate_deletion(record)
    record["id"] = mention_id = _read_id(record, "id")
    if mention_id.startswith(ACCOUNT_ID_PREFIX):
        raise InvalidMention("invalid-id", f'the "id" prefix {ACCOUNT_ID_PREFIX} is reserved for account deletions')
    record.pop("enrichment", None)
    return Mention(mention_id, record, _read_text_fields(record))


def is_deletion(record: Record) -> bool:
    """Return whether one of the record's `DELETION_FLAGS` is set.

    Raises:
        InvalidMention: A flag's value is neither true nor false.
    """
    if record.keys().isdisjoint(DELETION_FLAGS):
        return False
    return any(parse_flag(record.get(name), name) for name in DELETION_FLAGS)


def parse_flag(value: object, name: str) -> bool:
    """Read a deletion flag as databases and spreadsheets export booleans: `true`, `"true"`, `1`, `"Y"` and so on.

    Args:
        value: The flag's value. Null and the empty string are false.
        name: The field's name, for the error message.

    Raises:
        InvalidMention: The value is neither true nor false. Such a record is neither published nor deleted.
    """
    flag = _FLAG_VALUES.get(str(value).strip().lower())
    if flag is None:
        raise InvalidMention("invalid-deleted", f'"{name}" must be true or false, got {value!r:.30}')
    return flag


def make_deletion(mention_id: str) -> Record:
    """Return the record that deletes the mention `mention_id`."""
    return {"id": mention_id, "deleted": True}


def make_account_deletion(author_id: str) -> Record:
    """Return the record that deletes every mention whose `author_id` field equals `author_id`."""
    return make_deletion(ACCOUNT_ID_PREFIX + author_id) | {"author_id": author_id, "account_deleted": True}


def get_deleted_author_id(mention_id: str) -> str | None:
    """Return the author id if `mention_id` is the id of an account deletion, else None."""
    return mention_id.removeprefix(ACCOUNT_ID_PREFIX) or None if mention_id.startswith(ACCOUNT_ID_PREFIX) else None


def check_text_length(character_count: int) -> None:
    """Raise `InvalidMention` if `character_count` exceeds the limit for one record's text."""
    if character_count > MAX_BYTES:
        raise InvalidMention("too-large", f"the text is longer than the limit of {MAX_BYTES:,} characters")


def load_json(data: bytes) -> Any:
    """Decode one JSON value of any type, keeping every digit of large integers.

    Raises:
        InvalidMention: `data` is not UTF-8 JSON, or exceeds `MAX_BYTES` or `MAX_DEPTH`.
    """
    if len(data) > MAX_BYTES:
        raise InvalidMention("too-large", f"the record is larger than the limit of {MAX_BYTES:,} bytes")
    if _is_orjson_safe(data):
        try:
            return orjson.loads(data)
        except orjson.JSONDecodeError:
            pass  # orjson also rejects a byte-order mark and a lone surrogate, which the record format allows.
    return replace_surrogates(_load_with_standard_library(data))


def dump_json(value: object) -> bytes:
    """Encode a value as one line of UTF-8 JSON, without the line terminator."""
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:
        return orjson.dumps(_encode_big_integers(value))


def replace_surrogates(value: Any, depth: int = 1) -> Any:
    """Copy a JSON value, replacing each lone surrogate with U+FFFD.

    UTF-8 cannot encode surrogates. The replacement is one for one, so offsets are unchanged.

    Raises:
        InvalidMention: The value is nested deeper than `MAX_DEPTH`.
    """
    if isinstance(value, str):
        return value if value.isascii() else _SURROGATE.sub("\ufffd", value)
    if not isinstance(value, (dict, list)):
        return value
    if depth > MAX_DEPTH:
        _raise_depth_error()
    if isinstance(value, list):
        return [replace_surrogates(item, depth + 1) for item in value]
    return {replace_surrogates(key): replace_surrogates(item, depth + 1) for key, item in value.items()}


def _validate_deletion(record: Record) -> Mention:
    if parse_flag(record.get("account_deleted"), "account_deleted"):
        deletion = make_account_deletion(_read_id(record, "author_id"))
    elif author_id := get_deleted_author_id(mention_id := _read_id(record, "id")):
        deletion = make_account_deletion(author_id)
    else:
        deletion = make_deletion(mention_id)
    if isinstance(source := record.get("source"), str):
        deletion["source"] = source
    return Mention(deletion["id"], deletion, {}, deleted=True)


def _read_id(record: Record, name: str) -> str:
    value = record.get(name)
    if value is None or value == "":
        raise InvalidMention("missing-id", f'the mention has no "{name}"')
    if isinstance(value, bool) or not isinstance(value, (str, int)):
        raise InvalidMention("invalid-id", f'"{name}" must be a string or an integer, got {_get_type_name(value)}')
    return str(value)


def _read_text_fields(record: Record) -> dict[str, str]:
    name = "content" if record.get("content") is not None else "text"
    text = record.get(name)
    if text is None:
        raise InvalidMention("missing-text", 'the mention has no "content" (or "text")')
    if not isinstance(text, str):
        raise InvalidMention("invalid-text", f'"{name}" must be a string, got {_get_type_name(text)}')
    title = record.get("title")
    if _UNAVAILABLE_VALUE in (text, title):
        raise InvalidMention(
            "missing-text", "Debezium omitted an unchanged text: set the table's REPLICA IDENTITY to FULL"
        )
    # The title is optional, so a non-string title passes through unanalysed instead of invalidating the mention.
    return {"title": title, name: text} if isinstance(title, str) else {name: text}


def _get_type_name(value: object) -> str:
    return _JSON_TYPE_NAMES.get(type(value), type(value).__name__)


def _is_orjson_safe(data: bytes) -> bool:
    """Rule out deep nesting, and integers over 64 bits, which orjson rounds. A false negative only costs time."""
    classes = data.translate(_CHARACTER_CLASSES)
    return classes.count(b"[") <= MAX_DEPTH and b"0" * 20 not in classes and b"-" + b"0" * 19 not in classes


def _load_with_standard_library(data: bytes) -> Any:
    try:
        return json.loads(data.decode("utf-8-sig"), parse_float=_parse_finite, parse_constant=_raise_number_error)
    except UnicodeDecodeError as error:
        raise InvalidMention("invalid-utf8", f"not UTF-8 at byte {error.start + 1}: save it as UTF-8") from None
    except json.JSONDecodeError as error:
        reason = error.msg.removesuffix(" at")
        raise InvalidMention("invalid-json", f"not valid JSON: {reason} at character {error.pos + 1}") from None
    except ValueError:
        raise InvalidMention("invalid-json", "an integer has too many digits: send it as a string") from None
    except RecursionError:
        _raise_depth_error()


def _parse_finite(literal: str) -> float:
    number = float(literal)
    return number if math.isfinite(number) else _raise_number_error(literal)


def _raise_number_error(literal: str) -> NoReturn:
    raise InvalidMention("invalid-json", f"{literal[:30]} is not a finite number: send null or a string")


def _raise_depth_error() -> NoReturn:
    raise InvalidMention("too-deep", f"the record is nested deeper than the limit of {MAX_DEPTH} levels") from None


def _encode_big_integers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _encode_big_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_encode_big_integers(item) for item in value]
    return orjson.Fragment(str(value)) if type(value) is int else value
