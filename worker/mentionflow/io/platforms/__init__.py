"""Readers for the social platforms' own JSON formats, one module per platform."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from mentionflow.io.platforms import bluesky, mastodon, reddit, twitter
from mentionflow.io.platforms.events import Event


class Platform(NamedTuple):
    """An input format.

    Attributes:
        read_events: Yields the events in one decoded JSON value.
        id_pattern: Matches every post id, where the platform's ids have a recognizable form.
        id_description: Describes that form in error messages.
    """

    read_events: Callable[[Any], Iterator[Event]]
    id_pattern: re.Pattern[str] | None = None
    id_description: str = ""


PLATFORMS = {
    "twitter": Platform(twitter.read_events),
    "mastodon": Platform(mastodon.read_events),
    "bluesky": Platform(bluesky.read_events, bluesky.POST_URI, "at:// URI"),
    "reddit": Platform(reddit.read_events, reddit.POST_FULLNAME, "fullname, starting with t1_ or t3_"),
}
