"""Bluesky: Jetstream v1 and v2 events, and the post views that searches and feeds return."""

import re
from collections.abc import Iterator
from typing import Any

from mentionflow.io.platforms.events import Deletion, Event, Post, Skipped, get_nested, get_string, remove_nested

POST_URI = re.compile(r"at://([^/]++)/app\.bsky\.feed\.post/([^/]++)")

_POST_COLLECTION = "app.bsky.feed.post"
_OTHER_COLLECTIONS = {
    "app.bsky.feed.like": Skipped("like"),
    "app.bsky.feed.repost": Skipped("repost"),  # It references the post and has no text.
    "app.bsky.graph.follow": Skipped("follow"),
    "app.bsky.actor.profile": Skipped("account"),
}
_V2_TYPE_PREFIX = "network.bsky.jetstream.subscribeEvents#"
# The other statuses of an inactive account, such as "deactivated" and "throttled", are temporary.
_REMOVED_ACCOUNT_STATUSES = ("deleted", "takendown")
# Where a view embeds the text of the parent, root or quoted post. The post's own record keeps the references.
_OTHER_POST_PATHS = (("reply",), ("embed", "record"), ("post", "embed", "record"))


def read_events(value: Any) -> Iterator[Event]:
    """Yield the events in one Jetstream message, post view or response page."""
    value_type = get_string(value, "$type") or ""
    event = get_nested(value, "payload") if value_type == "message" else value
    if (event_type := get_string(event, "$type") or "").startswith(_V2_TYPE_PREFIX):
        # v2 has the commit's fields in the event itself, where v1 nests them.
        yield _read_stream_event(event_type.removeprefix(_V2_TYPE_PREFIX), event, event, value)
    elif value_type == "error":
        yield Skipped("notice")
    elif get_string(value, "did") and (kind := _get_v1_kind(value)):
        yield _read_stream_event(kind, value, value.get("commit"), value)
    elif isinstance(page := get_nested(value, "posts"), list) or isinstance(page := get_nested(value, "feed"), list):
        yield from map(_read_view, page)
    elif value_type.startswith("chat.bsky."):
        yield Skipped("private")
    else:
        yield _read_view(value)


def _get_v1_kind(event: dict[str, Any]) -> str | None:
    for key in ("commit", "identity", "account"):
        if event.get(key):
            return key
    return get_string(event, "kind")


def _read_stream_event(kind: str, event: Any, commit: Any, raw: Any) -> Event:
    if kind == "info":
        return Skipped("notice")
    if not (did := get_string(event, "did")):
        return None
    if kind == "commit":
        return _read_commit(did, commit, raw)
    account = get_nested(event, "account")
    if not get_nested(account, "active") and get_string(account, "status") in _REMOVED_ACCOUNT_STATUSES:
        return Deletion(did, is_account=True)
    return Skipped("account" if kind in ("account", "identity") else "other")


def _read_commit(did: str, commit: Any, raw: Any) -> Event:
    collection = get_string(commit, "collection")
    if collection and collection != _POST_COLLECTION:
        return _OTHER_COLLECTIONS.get(collection, Skipped("other"))
    uri = f"at://{did}/{collection}/{get_string(commit, 'rkey') or ''}"
    if get_string(commit, "operation") == "delete":
        return Deletion(uri) if POST_URI.fullmatch(uri) else None
    return _read_post(uri, get_nested(commit, "record"), raw)


def _read_view(item: Any) -> Event:
    view = get_nested(item, "post") or item
    for path in _OTHER_POST_PATHS:
        item = remove_nested(item, *path)
    handle = get_string(view, "author", "handle")
    return _read_post(get_string(view, "uri") or "", get_nested(view, "record"), item, handle)


def _read_post(uri: str, record: Any, raw: Any, handle: str | None = None) -> Event:
    match, text = POST_URI.fullmatch(uri), get_string(record, "text")
    if not match or text is None:
        return None
    did, record_key = match.groups()
    url = f"https://bsky.app/profile/{did}/post/{record_key}"
    return Post(
        uri, raw, text, author=handle or did, url=url, created_at=get_string(record, "createdAt"), author_id=did
    )
