"""The event types that platform readers yield, and accessors for JSON of unknown shape."""

import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

_NON_WORD_CHARACTER = re.compile(r"\W")


class Post(NamedTuple):
    """A public post. All ids are the platform's own, without the prefix that the decoder adds.

    Attributes:
        raw: The original JSON, without the text of other posts, which can be deleted independently of this one.
        repost_of: For a repost, the id of the original, whose text `content` and `raw` include.
        repost_of_author_id: For a repost, the id of the original's author.
        version_ids: For an edited post whose versions have different ids, all of them in order.
    """

    id: str
    raw: Any
    content: str
    title: str | None = None
    author: str | None = None
    url: str | None = None
    created_at: str | None = None
    author_id: str | None = None
    repost_of: str | None = None
    repost_of_author_id: str | None = None
    version_ids: Sequence[str] = ()


class Deletion(NamedTuple):
    """The deletion of the post `id`, or of all posts of the account `id` if `is_account` is set."""

    id: str
    is_account: bool = False


class Skipped(NamedTuple):
    """A valid event without a public post. `kind` is one of a few fixed values, and so is safe as a metric label."""

    kind: Literal["like", "repost", "follow", "account", "private", "notice", "empty-page", "other"]


type Event = Post | Deletion | Skipped | None
"""None stands for an item that is not in the platform's format."""


def get_nested(value: Any, *keys: str) -> Any:
    """Return the value at the path `keys`, or None if the path does not exist."""
    for key in keys:
        if not isinstance(value, dict):
            return None
        value = value.get(key)
    return value


# The typed accessors repeat the loop of `get_nested`: a post takes dozens of calls, and delegating doubles their cost.
def get_string(value: Any, *keys: str) -> str | None:
    """Return the string at the path `keys`, or None if there is no string."""
    for key in keys:
        if not isinstance(value, dict):
            return None
        value = value.get(key)
    return value if isinstance(value, str) else None


def get_list(value: Any, *keys: str) -> list[Any]:
    """Return the list at the path `keys`, or an empty list if there is no list."""
    for key in keys:
        if not isinstance(value, dict):
            return []
        value = value.get(key)
    return value if isinstance(value, list) else []


def get_id(value: Any, *keys: str) -> str | None:
    """Return the string or integer at the path `keys` as a string. A float has lost digits, and gives None."""
    for key in keys:
        if not isinstance(value, dict):
            return None
        value = value.get(key)
    return str(value) if type(value) in (str, int) and value != "" else None


def remove_nested(value: Any, key: str, *keys: str) -> Any:
    """Return `value` without the item at the path, copying only the objects on that path.

    `value` itself is returned if the path does not exist.
    """
    if not isinstance(value, dict) or key not in value:
        return value
    if not keys:
        return {name: item for name, item in value.items() if name != key}
    child = remove_nested(value[key], *keys)
    return value if child is value[key] else value | {key: child}


def make_deletion_event(target_id: str | None, is_account: bool = False) -> Deletion | None:
    """Return the deletion of `target_id`, or None for an event that names no target."""
    return Deletion(target_id, is_account) if target_id else None


def format_repost(author: str | None, text: str) -> str:
    """Format a repost as a retweet, which gives it the `repost` flag and the original's fingerprint."""
    return f"RT @{_NON_WORD_CHARACTER.sub('_', author or 'unknown')}: {text}"


def convert_to_iso(timestamp: object, parse: Callable[[str], datetime]) -> str | None:
    """Return `timestamp` as ISO 8601 in UTC. A value that `parse` rejects is kept, so that the post is not lost."""
    if not isinstance(timestamp, (str, int, float)):
        return None
    try:
        return parse(str(timestamp)).astimezone(UTC).isoformat().replace("+00:00", "Z")
    except ValueError, OverflowError, OSError:
        return str(timestamp)
