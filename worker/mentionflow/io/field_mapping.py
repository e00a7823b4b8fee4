"""The `fields` setting: maps paths in a record of any shape to mention fields."""

import re
from typing import Any

from xxhash import xxh3_128_hexdigest

from mentionflow.errors import InvalidMention, SettingsError
from mentionflow.mention import DELETION_FLAGS, Record, dump_json, is_deletion

HASH_PATH = "@hash"
TEXT_FIELDS = ("content", "text")
STANDARD_FIELDS = (
    *("id", *TEXT_FIELDS, "title", "source", "url", "author", "created_at"),
    *("author_id", "repost_of", "repost_of_author_id", "version_ids", *DELETION_FLAGS),
)

_BRACKETED_INDEX = re.compile(r"\[(\d+)\]")
_INDEX = re.compile(r"[0-9]{1,9}")


class FieldMapping:
    """A parsed list of FIELD=PATH pairs.

    Attributes:
        paths: The path of each mapped field.
        root_keys: The top-level keys that the paths start with.
    """

    def __init__(self, specification: str) -> None:
        """Parse `specification`.

        Raises:
            SettingsError: A pair is malformed, or its field is repeated or reserved.
        """
        self.paths: dict[str, str] = {}
        for pair in filter(str.strip, specification.split(",")):
            field, _, path = map(str.strip, pair.partition("="))
            if not (field and path):
                raise SettingsError(f"--fields: expected FIELD=PATH, as in id=post.id,content=post.body, got {pair!r}")
            if field in self.paths or field in ("raw", "enrichment"):
                raise SettingsError(f"--fields: the field {field!r} is repeated or reserved: choose another name")
            self.paths[field] = path
        self._steps = {
            path: _BRACKETED_INDEX.sub(r".\1", path).removeprefix("$.").split(".") for path in self.paths.values()
        }
        self.root_keys = {steps[0] for steps in self._steps.values()}
        self._text_field = next((field for field in TEXT_FIELDS if field in self.paths), None)
        mapped_fields = {*self.paths, *(TEXT_FIELDS if self._text_field else ())}
        self._unmapped_fields = [field for field in STANDARD_FIELDS if field not in mapped_fields]

    def get_id_key(self) -> str:
        """Return the key that holds the id in its enclosing object, such as `key` for `id=post.key`."""
        return self._steps[self.paths["id"]][-1] if "id" in self.paths else "id"

    def extract_fields(self, record: Any) -> Record:
        """Return the mapped fields whose paths resolve to a non-null value in `record`."""
        values = {field: self._resolve_path(record, path) for field, path in self.paths.items()}
        return {field: value for field, value in values.items() if value is not None}

    def convert_record(self, record: Record) -> Record:
        """Return the mapped fields, the unmapped standard fields under their own names, and the original as `raw`.

        Raises:
            InvalidMention: The path of the id or of the text does not resolve.
        """
        if self._is_converted(record):
            return record
        converted = self._map_fields(record)
        if "id" not in converted and "id" in self.paths:
            if converted.get("account_deleted") and is_deletion(converted):
                return converted
            if "id" in record and is_deletion(record):
                return record
            raise InvalidMention("missing-id", f"the record has no id at {self.paths['id']!r}")
        if self._text_field and self._text_field not in converted and not is_deletion(converted):
            raise InvalidMention("missing-text", f"the record has no text at {self.paths[self._text_field]!r}")
        return converted

    def _map_fields(self, record: Record) -> Record:
        unmapped = {field: record[field] for field in self._unmapped_fields if field in record}
        return {**unmapped, **self.extract_fields(record), "raw": record}

    def _is_converted(self, record: Record) -> bool:
        """Detect this mapping's own output, so that `send` and a worker can share their settings."""
        if not isinstance(original := record.get("raw"), dict):
            return False
        expected = self._map_fields(original)
        has_text = record.get("deleted") is True or not expected.keys().isdisjoint(TEXT_FIELDS)
        has_same_text = all(record.get(field) == expected.get(field) for field in TEXT_FIELDS)
        return "id" in expected and record.get("id") == str(expected["id"]) and has_text and has_same_text

    def _resolve_path(self, value: Any, path: str) -> Any:
        if path == HASH_PATH:
            return xxh3_128_hexdigest(dump_json(value))
        if isinstance(value, dict) and path in value:  # A key may contain dots, as column names often do.
            return value[path]
        for step in self._steps[path]:
            if isinstance(value, dict):
                value = value.get(step)
            elif isinstance(value, list) and _INDEX.fullmatch(step) and int(step) < len(value):
                value = value[int(step)]
            else:
                return None
        return value
