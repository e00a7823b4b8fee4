"""Mastodon: statuses, notifications, search results and streaming events."""

import html
import re
from collections.abc import Iterator
from typing import Any

from mentionflow.io.platforms.events import (
    Event,
    Post,
    Skipped,
    format_repost,
    get_id,
    get_list,
    get_nested,
    get_string,
    make_deletion_event,
    remove_nested,
)
from mentionflow.mention import dump_json, load_json

# As in a browser, an unclosed tag extends to the end. The pattern therefore never backtracks and runs in linear time,
# which html.parser does not.
_MARKUP = re.compile(
    r"""<!--.*?(?:-->|\Z) | <(/?[a-z][^\s/>]*+)(?:[^>=]++|=\s*+(?:"[^"]*+"?|'[^']*+'?)?)*+>?""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
_BLOCK_TAGS = ("p", "div", "blockquote", "pre", "ul", "ol", "h1", "h2", "h3", "h4", "h5", "h6", "td", "th")
_LINE_BREAK_TAGS = frozenset({"br", "hr", "li", *_BLOCK_TAGS, *(f"/{tag}" for tag in _BLOCK_TAGS)})
# Not a valid code point, and `html.unescape` raises ValueError on a reference with thousands of digits.
_OVERLONG_CHARACTER_REFERENCE = re.compile(r"&#\d{20,}+;?")
_CUSTOM_EMOJI = re.compile(r"(?<![^\W_]):([A-Za-z0-9_]{2,}+):(?![^\W_]) ?")

# An allow list, because forks add visibilities such as "local" and "list". None is a status without the field.
_PUBLIC_VISIBILITIES = ("public", "unlisted", None)
_SKIPPED_NOTIFICATIONS = {"favourite": Skipped("like"), "reblog": Skipped("repost"), "follow": Skipped("follow")}
_POST_NOTIFICATIONS = ("mention", "status", "update", "quote")
# The keys through which a notification or a status can embed a quoted status.
_EMBEDDING_KEYS = ("status", "reblog", "quote", "pleroma")


def read_events(value: Any) -> Iterator[Event]:
    """Yield the events in one status, notification, search result or streaming event.

    Raises:
        InvalidMention: A streaming event's `payload` string is not JSON.
    """
    if isinstance(page := get_nested(value, "statuses"), list):
        yield from map(_read_entity, page)
    elif (event := get_string(value, "event")) is None:
        yield _read_entity(value)
    elif event == "delete":
        yield make_deletion_event(get_id(value, "payload"))
    elif event in ("update", "status.update", "notification"):
        yield _read_streaming_event(value)
    else:
        yield Skipped("private" if event == "conversation" else "notice")


def convert_html_to_text(markup: str) -> str:
    """Return the text that the author typed. Links, handles and hashtags that tags split up are joined again."""
    text = _MARKUP.sub(lambda tag: "\n" if (tag[1] or "").lower() in _LINE_BREAK_TAGS else "", markup)
    return html.unescape(_OVERLONG_CHARACTER_REFERENCE.sub("\ufffd", text)).strip("\n")


def _read_streaming_event(message: dict[str, Any]) -> Event:
    payload = message.get("payload")
    entity = load_json(payload.encode()) if isinstance(payload, str) else payload
    event = _read_entity(entity)
    if not isinstance(event, Post):
        return event
    if event.raw is not entity:
        message = message | {"payload": dump_json(event.raw).decode() if isinstance(payload, str) else event.raw}
    return event._replace(raw=message)


def _read_entity(entity: Any) -> Event:
    entity = _remove_quoted_statuses(entity)
    if get_nested(entity, "last_status") is not None:  # A conversation of direct messages.
        return Skipped("private")
    notification_type = get_string(entity, "type")
    if notification_type is None or get_string(entity, "content") is not None or entity.get("account") is None:
        return _read_status(entity, entity)
    if notification_type in _POST_NOTIFICATIONS and (status := entity.get("status")):
        return _read_status(status, entity)
    return _SKIPPED_NOTIFICATIONS.get(notification_type, Skipped("notice"))


def _remove_quoted_statuses(value: Any) -> Any:
    """Return `value` without the statuses that it quotes. `value` itself is returned if it has none."""
    if not isinstance(value, dict):
        return value
    # Mastodon's `quote` has the status in `quoted_status`. In Akkoma, Fedibird and Pleroma it is the status itself.
    if get_string(value, "quote", "content") is not None:
        value = remove_nested(value, "quote")
    value = remove_nested(value, "quoted_status")
    for key in _EMBEDDING_KEYS:
        if (child := value.get(key)) and (stripped_child := _remove_quoted_statuses(child)) is not child:
            value = value | {key: stripped_child}
    return value


def _read_status(status: Any, raw: Any) -> Event:
    reblog = get_nested(status, "reblog")
    original = reblog or status
    if not (_is_public(status) and _is_public(original)):
        return Skipped("private")
    status_id, markup = get_id(status, "id"), get_string(original, "content")
    if status_id is None or markup is None:
        return None
    text = _remove_custom_emoji(convert_html_to_text(markup), original)
    if reblog:
        text = format_repost((get_string(reblog, "account", "acct") or "").partition("@")[0], text)
    return Post(
        status_id,
        raw,
        text,
        title=_remove_custom_emoji(get_string(original, "spoiler_text") or "", original) or None,
        author=get_string(status, "account", "acct") or get_string(status, "account", "username"),
        url=get_string(status, "url") or get_string(original, "url") or get_string(status, "uri"),
        created_at=get_string(status, "created_at"),
        author_id=get_id(status, "account", "id"),
        repost_of=get_id(reblog, "id"),
        repost_of_author_id=get_id(reblog, "account", "id"),
    )


def _is_public(status: Any) -> bool:
    return get_nested(status, "visibility") in _PUBLIC_VISIBILITIES and not get_nested(status, "local_only")


def _remove_custom_emoji(text: str, status: Any) -> str:
    """Remove the `:shortcode:`s that render as images: those in the status's `emojis`, or all if it has no list."""
    if ":" not in text:
        return text
    shortcodes = {get_string(emoji, "shortcode") for emoji in get_list(status, "emojis")}
    has_list = isinstance(get_nested(status, "emojis"), list)
    result = _CUSTOM_EMOJI.sub(lambda match: match[0] if has_list and match[1] not in shortcodes else "", text)
    return text if result == text else result.strip()
