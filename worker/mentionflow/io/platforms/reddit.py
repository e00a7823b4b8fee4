"""Reddit: posts and comments, wrapped as in the API or bare as in dumps, and listings with their replies."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from mentionflow.io.platforms.events import (
    Event,
    Post,
    Skipped,
    convert_to_iso,
    get_id,
    get_list,
    get_nested,
    get_string,
    make_deletion_event,
    remove_nested,
)

# A post and a comment can have the same id, so only the fullname (kind and id) identifies either.
POST_FULLNAME = re.compile(r"t[13]_\w+")

_COMMENT_KIND, _POST_KIND = "t1", "t3"
_OTHER_KINDS = {"t2": Skipped("account"), "t4": Skipped("private")}
_FULLNAME = re.compile(r"(t\d)_\w+")
# Anyone can read these. None is an item without the field.
_PUBLIC_SUBREDDIT_TYPES = ("public", "restricted", "gold_restricted", "archived", "user", None)
# What Reddit substitutes for a removed text. Markdown may escape the brackets.
_REMOVAL_NOTICE = re.compile(
    r"\s*+\\?\[ ?(?:deleted|removed|deleted by user|removed by (?:reddit|moderator)\b[^\n]{0,300}) ?\\?\]\s*+",
    re.IGNORECASE,
)
# Replaces the body of a comment whose author has blocked the reader.
_BLOCKED_NOTICE = "[unavailable]"
# An inline GIF, emote, image or video, with an optional caption.
_INLINE_MEDIA = re.compile(r'!\[(?:gif|img|video)\]\([^()\s]*+(?: "([^"\n]*+)")?\)')


def read_events(value: Any) -> Iterator[Event]:
    """Yield the events in one post, comment or listing, including all nested replies."""
    kind, data = get_string(value, "kind"), get_nested(value, "data")
    if not (kind and isinstance(data, dict)):
        yield from _read_thread(value, None)
    elif kind == "Listing":
        for child in get_list(data, "children"):
            yield from read_events(child)
    else:
        yield from _read_thread(data, value)


def _read_thread(data: Any, wrapper: Any) -> Iterator[Event]:
    # Replies and a crosspost's original are separate mentions, whose text must not outlive them in this `raw`.
    replies = get_nested(data, "replies")
    if isinstance(replies, dict):
        data = remove_nested(data, "replies")
    data = remove_nested(data, "crosspost_parent_list")
    yield _read_item(data, get_string(wrapper, "kind"), wrapper | {"data": data} if wrapper else data)
    if isinstance(replies, dict):
        yield from read_events(replies)


def _read_item(data: Any, kind: str | None, raw: Any) -> Event:
    if not isinstance(data, dict):
        return None
    body, title = get_string(data, "body"), get_string(data, "title")
    name = get_string(data, "name") or ""
    fullname = name if _FULLNAME.fullmatch(name) else get_id(data, "id")
    if match := _FULLNAME.fullmatch(fullname or ""):
        kind = match[1]
    else:
        kind = kind or (_COMMENT_KIND if body is not None and title is None else _POST_KIND)
        fullname = fullname and f"{kind}_{fullname}"
    if kind not in (_COMMENT_KIND, _POST_KIND):
        return _OTHER_KINDS.get(kind, Skipped("other"))
    if _is_message(data):
        return Skipped("private")
    text = get_string(data, "selftext") if body is None else body
    if _is_removed(data, text, title):
        return make_deletion_event(fullname)
    if data.get("subreddit_type") not in _PUBLIC_SUBREDDIT_TYPES or text == _BLOCKED_NOTICE:
        return Skipped("private")
    if fullname is None or (text is None and title is None):
        return None
    author, permalink = get_string(data, "author"), get_string(data, "permalink")
    return Post(
        fullname,
        raw,
        _remove_inline_media(text or ""),
        title,
        author=None if _is_removal_notice(author) else author,
        url=f"https://www.reddit.com{permalink}" if permalink and permalink.startswith("/") else permalink,
        created_at=convert_to_iso(data.get("created_utc"), lambda seconds: datetime.fromtimestamp(float(seconds), UTC)),
        author_id=get_id(data, "author_fullname"),
    )


def _is_message(data: dict[str, Any]) -> bool:
    """Detect a private message or modmail without a kind. The inbox marks public replies with `was_comment`."""
    return "isInternal" in data or (bool(data.get("dest") or data.get("subject")) and not data.get("was_comment"))


def _is_removed(data: dict[str, Any], text: str | None, title: str | None) -> bool:
    return bool(
        data.get("removed_by_category")
        or get_nested(data, "_meta", "was_deleted_later")
        or _is_removal_notice(text)
        or _is_removal_notice(title)
    )


def _is_removal_notice(text: str | None) -> bool:
    return text is not None and _REMOVAL_NOTICE.fullmatch(text) is not None


def _remove_inline_media(text: str) -> str:
    result, count = _INLINE_MEDIA.subn(lambda media: media[1] or " ", text)
    return result.strip() if count else text
