"""X (Twitter): v1.1 and v2 posts and pages, the activity APIs, and compliance events.

v2 has renamed "tweet" to "post" in its field names, and "retweeted" to "reposted". Both spellings are accepted.
"""

import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from mentionflow.io.platforms.events import (
    Event,
    Post,
    Skipped,
    convert_to_iso,
    format_repost,
    get_id,
    get_list,
    get_nested,
    get_string,
    make_deletion_event,
)

# Longest first: `text` is truncated when one of the others is present.
_TEXT_PATHS = (
    ("note_post", "text"),
    ("note_tweet", "text"),
    ("extended_tweet", "full_text"),
    ("full_text",),
    ("text",),
)
_REFERENCE_KEYS = ("referenced_posts", "referenced_tweets")
_INCLUDED_POST_KEYS = ("posts", "tweets")
_EMBEDDING_KEYS = frozenset(
    {"data", "payload", "includes", "retweeted_status", "quoted_status", *_REFERENCE_KEYS, *_INCLUDED_POST_KEYS}
)
_RETWEET_PREFIX = re.compile(r"RT @(\w+): ")

_DIRECT_MESSAGE_KEYS = frozenset({"dm_conversation_id", "sender_id", "direct_message", "message_create"})
_DIRECT_MESSAGE_TYPES = ("MessageCreate", "ParticipantsJoin", "ParticipantsLeave")
# X requires the removal of stored posts after each of these, although the last two can be reversed.
_ACCOUNT_REMOVAL_KEYS = ("user_delete", "user_protect", "user_suspend")
_ACCOUNT_CHANGE_KEYS = frozenset(
    {"user_undelete", "user_unprotect", "user_unsuspend", "user_withheld", "user_profile_modification"}
)
_NOTICE_KEYS = frozenset(
    {"limit", "warning", "disconnect", "errors", "error", "info", "warn", "scrub_geo", "tweet_edit", "post_edit"}
    | {"withheld", "status_withheld", "undrop"}
)
# The X Activity API's events, by the first component of `event_type`.
_ACTIVITY_CATEGORIES = {
    "like": Skipped("like"),
    "follow": Skipped("follow"),
    "profile": Skipped("account"),
    "dm": Skipped("private"),
    "chat": Skipped("private"),
}
_ACCOUNT_ACTIVITY_KEYS = {
    "favorite_events": Skipped("like"),
    "follow_events": Skipped("follow"),
    "direct_message_events": Skipped("private"),
}


def read_events(value: Any) -> Iterator[Event]:
    """Yield the events in one stream message, webhook delivery, response page or compliance result."""
    data = get_nested(value, "data")
    message = value if data is None else data
    if get_nested(value, "for_user_id") is not None:
        yield from _read_account_activity(value)
    elif (event_type := get_string(message, "event_type")) and "payload" in message:
        yield _read_activity(event_type, message, value)
    elif (page := _get_page(value)) is not None:
        includes = _Includes(value)
        yield from (_read_message(item, item, includes) for item in page)
    elif data is not None or get_nested(value, "meta", "result_count") != 0:
        yield _read_message(message, value, _Includes(value))


class _Includes:
    """The users and posts that a v2 response lists once and refers to by id."""

    def __init__(self, response: Any) -> None:
        self._users = self._index_by_id(response, "users")
        self._posts = self._index_by_id(response, *_INCLUDED_POST_KEYS)

    def get_author(self, post: Any) -> Any:
        return get_nested(post, "user") or get_nested(post, "author") or self._users.get(get_id(post, "author_id"))

    def get_username(self, post: Any) -> str | None:
        author = self.get_author(post)
        return get_string(author, "screen_name") or get_string(author, "username") or get_string(post, "username")

    def get_author_id(self, post: Any) -> str | None:
        return get_id(post, "author_id") or _get_exact_id(self.get_author(post))

    def get_original(self, post: Any) -> Any:
        """Return the post that `post` retweets, or None."""
        for key in _REFERENCE_KEYS:
            for reference in get_list(post, key):
                if _is_retweet_reference(reference):
                    # twarc merges the original into the reference.
                    return self._posts.get(get_id(reference, "id"), reference)
        return get_nested(post, "retweeted_status")

    def is_private(self, post: Any) -> bool:
        return bool(get_nested(self.get_author(post), "protected") or get_nested(post, "scopes", "followers"))

    @staticmethod
    def _index_by_id(response: Any, *keys: str) -> dict[str | None, Any]:
        items = [_unwrap_included(item) for key in keys for item in get_list(response, "includes", key)]
        return {item_id: item for item in items if (item_id := get_id(item, "id"))}


def _get_page(value: Any) -> list[Any] | None:
    for key in ("data", "statuses", "events"):
        if isinstance(page := get_nested(value, key), list):
            return page
    return None


def _read_account_activity(delivery: dict[str, Any]) -> Iterator[Event]:
    includes = _Includes(delivery)
    events = [_read_message(post, post, includes) for post in get_list(delivery, "tweet_create_events")]
    events += map(_read_deletion, get_list(delivery, "tweet_delete_events"))
    events += [skipped for key, skipped in _ACCOUNT_ACTIVITY_KEYS.items() if key in delivery]
    yield from events or [Skipped("notice")]


def _read_activity(event_type: str, message: dict[str, Any], raw: Any) -> Event:
    category, *_ = parts = event_type.split(".")
    if category == "post" and parts[-1] == "create":
        return _read_message(message["payload"], raw, _Includes(message))
    if event_type == "post.delete":
        return make_deletion_event(_get_exact_id(message["payload"]))
    return _ACTIVITY_CATEGORIES.get(category, Skipped("notice"))


def _read_message(message: Any, raw: Any, includes: _Includes) -> Event:
    if not isinstance(message, dict):
        return None
    if _is_direct_message(message):
        return Skipped("private")
    if (text := _get_full_text(message)) is not None:
        return _read_post(message, text, raw, includes)
    if removal := message.get("delete") or message.get("drop"):
        return Skipped("like") if get_nested(removal, "favorite") else _read_deletion(removal)
    if action := get_string(message, "action"):  # A batch compliance result.
        return make_deletion_event(_get_exact_id(message)) if action == "delete" else Skipped("notice")
    for key in _ACCOUNT_REMOVAL_KEYS:
        if key in message:
            user = get_nested(message, key, "user") or message[key]
            return make_deletion_event(_get_exact_id(user), is_account=True)
    if not _ACCOUNT_CHANGE_KEYS.isdisjoint(message):
        return Skipped("account")
    return None if _NOTICE_KEYS.isdisjoint(message) else Skipped("notice")


def _is_direct_message(message: dict[str, Any]) -> bool:
    return (
        any(map(message.get, _DIRECT_MESSAGE_KEYS))
        or message.get("event_type") in _DIRECT_MESSAGE_TYPES
        or get_nested(message, "event", "message_create") is not None
    )


def _read_deletion(event: Any) -> Event:
    post = get_nested(event, "status") or get_nested(event, "tweet") or get_nested(event, "post")
    return make_deletion_event(_get_exact_id(post))


def _read_post(post: dict[str, Any], text: str, raw: Any, includes: _Includes) -> Event:
    original = includes.get_original(post)
    if includes.is_private(post) or (original and includes.is_private(original)):
        return Skipped("private")
    # Each edit has a new id. Under the first version's id, it replaces the earlier versions.
    if not (post_id := _get_exact_id(post)):
        return None
    version_ids = _get_version_ids(post, post_id)
    original_id = _get_exact_id(original) if original else None
    if original and (original_text := _get_full_text(original)):
        prefix = _RETWEET_PREFIX.match(text)
        text = format_repost(prefix[1] if prefix else includes.get_username(original), original_text)
    username = includes.get_username(post)
    return Post(
        version_ids[0],
        _remove_other_posts(raw, {post_id, original_id}),
        text,
        author=username or get_id(post, "author_id"),
        url=f"https://x.com/{username or 'i'}/status/{post_id}",
        created_at=_read_created_at(post),
        author_id=includes.get_author_id(post),
        repost_of=_get_version_ids(original, original_id)[0] if original_id else None,
        repost_of_author_id=includes.get_author_id(original) if original else None,
        version_ids=version_ids if len(version_ids) > 1 else (),
    )


def _remove_other_posts(value: Any, kept_ids: set[str | None]) -> Any:
    """Return a post or a response without the quoted and replied-to posts that are embedded in it."""
    if not isinstance(value, dict) or not (keys := value.keys() & _EMBEDDING_KEYS):
        return value
    result = dict(value)
    for key in keys:
        if key == "quoted_status":
            del result[key]
        elif not isinstance(items := value[key], list):
            result[key] = _remove_other_posts(items, kept_ids)
        elif key in _INCLUDED_POST_KEYS:
            kept_posts = (post for post in items if get_id(_unwrap_included(post), "id") in kept_ids)
            result[key] = [_remove_other_posts(post, kept_ids) for post in kept_posts]
        elif key in _REFERENCE_KEYS:
            result[key] = [
                _remove_other_posts(reference, kept_ids)
                if _is_retweet_reference(reference)
                else {name: get_nested(reference, name) for name in ("type", "id")}
                for reference in items
            ]
    return result


def _unwrap_included(item: Any) -> Any:
    """The X Activity API wraps some included objects in `data`."""
    return get_nested(item, "data") or item


def _is_retweet_reference(reference: Any) -> bool:
    return get_string(reference, "type") in ("retweeted", "reposted")


def _get_version_ids(post: Any, post_id: str) -> list[str]:
    """Return the ids of all versions of `post`, oldest first."""
    history = (
        get_list(post, "edit_history_post_ids")
        or get_list(post, "edit_history_tweet_ids")
        or get_list(post, "edit_history", "edit_tweet_ids")
    )
    version_ids = [version_id for item in history if (version_id := get_id(item))]
    return version_ids if post_id in version_ids else [post_id]


def _get_exact_id(item: Any) -> str | None:
    """Prefer `id_str`, because JavaScript rounds the numeric `id`."""
    return get_id(item, "id_str") or get_id(item, "id")


def _get_full_text(post: Any) -> str | None:
    if isinstance(post, dict):
        for path in _TEXT_PATHS:
            if path[0] in post and (text := get_string(post, *path)) is not None:
                return text
    return None


def _read_created_at(post: Any) -> str | None:
    text = get_string(post, "created_at")
    if not text or text[0].isdigit():  # v2 already uses ISO 8601.
        return text
    return convert_to_iso(text, lambda text: datetime.strptime(text, "%a %b %d %H:%M:%S %z %Y"))
