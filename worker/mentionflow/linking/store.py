"""The versioned key-value store that underlies the catalog and the corrections, and the parsing that both share."""

from collections.abc import Iterable
from typing import Protocol

import orjson
import xxhash

from mentionflow.mention import Record


class StoreItem(Protocol):
    """An item of an `ItemStore`: a catalog entry or a correction."""

    @property
    def id(self) -> str:
        """The item's key in the store and on its topic."""

    def to_record(self) -> Record:
        """Return the item as a JSON object in the format of its file."""


class ItemStore[Item: StoreItem]:
    """Items by id. Subclasses maintain an index of the items by overriding `_update_index`.

    Args:
        initial_items: The items from a file, which changelog records may override.

    Attributes:
        items: The current items by id. Do not modify it directly.
    """

    def __init__(self, initial_items: Iterable[Item] = ()) -> None:
        self.items: dict[str, Item] = {}
        self._digest = 0
        self._initial_items = {item.id: item for item in initial_items}
        for item_id, item in self._initial_items.items():
            self.set_item(item_id, item)

    @property
    def version(self) -> str:
        """A hash of the current items in 16 hex digits, independent of the order of updates."""
        return f"{self._digest:016x}"

    def set_item(self, item_id: str, item: Item | None) -> None:
        """Add or replace the item with this id, or remove it if `item` is None."""
        if (previous := self.items.pop(item_id, None)) is not None:
            self._digest ^= _hash_item(previous)
            self._update_index(previous, -1)
        if item is not None:
            self.items[item_id] = item
            self._digest ^= _hash_item(item)
            self._update_index(item, 1)

    def revert_item(self, item_id: str) -> None:
        """Restore the initial item with this id, or remove the id if there was none."""
        self.set_item(item_id, self._initial_items.get(item_id))

    def _update_index(self, item: Item, delta: int) -> None:
        """Add `item` to the subclass's index if `delta` is 1, or exactly undo that if it is -1."""


def _hash_item(item: StoreItem) -> int:
    return xxhash.xxh3_64_intdigest(orjson.dumps(item.to_record(), option=orjson.OPT_SORT_KEYS))


def parse_json_object(line: str | bytes) -> Record:
    """Parse one line of a JSON Lines file, or one changelog record's value.

    Raises:
        ValueError: `line` is not a JSON object.
    """
    try:
        record = orjson.loads(line)
    except orjson.JSONDecodeError as error:
        raise ValueError(f"expected one JSON object per line, got invalid JSON: {error.msg}") from None
    if not isinstance(record, dict):
        raise ValueError(f"expected one JSON object per line, got {type(record).__name__}")
    return record


def get_required_string(record: Record, key: str) -> str:
    """Return `record[key]`, a string or an integer, as a string with its whitespace collapsed.

    Raises:
        ValueError: The value is missing, blank or of another type.
    """
    value = record.get(key)
    if value is not None and type(value) not in (str, int):
        raise ValueError(f'"{key}" must be a string, got {type(value).__name__} ({value!r:.40})')
    if value is None or not (text := " ".join(str(value).split())):
        raise ValueError(f'"{key}" is missing')
    return text
