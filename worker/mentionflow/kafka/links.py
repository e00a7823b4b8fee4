"""The rule by which the deletion of a parent cascades to a mention.

A mention's parents are the post that it reposts, its other version IDs, and the accounts of its author and of the
reposted author. The indexer, `replay`, `reprocess` and the live page all apply `is_parent_deleted`.
"""

from collections.abc import Mapping
from typing import Any, TypeGuard

from mentionflow.io.dates import parse_date
from mentionflow.mention import ACCOUNT_ID_PREFIX, Record

AUTHOR_FIELDS = ("author", "author_id", "repost_of_author_id")
"""The fields through which the deletion of an account reaches a mention."""
POST_FIELDS = ("repost_of", "version_ids")
"""The fields through which the deletion of another ID reaches a mention."""
SCALAR_LINK_FIELDS = (*AUTHOR_FIELDS, "repost_of")

MAX_LINK_LENGTH = 2048
"""The `ignore_above` of these fields in the index template. A longer value cannot be searched for."""
MAX_VERSION_IDS = 100
MAX_CLOCK_SKEW_MS = 300_000
"""A post that was created more than this after its account's deletion belongs to the restored account, and is kept."""

type Links = dict[str, Any]
"""A mention's `id` and `created_at`, and its `AUTHOR_FIELDS` and `POST_FIELDS` as strings or a list of strings."""
type DeletionTimes = Mapping[str, int]
"""The timestamp in milliseconds of each deletion, by the deleted mention ID."""


def extract_links(record: Record) -> Links | None:
    """Return the fields through which the deletion of another ID reaches `record`, or None if it has none."""
    links: Links = {}
    for name in SCALAR_LINK_FIELDS:
        if name in record and _is_identifier(value := record[name]):
            links[name] = str(value)
    if "version_ids" in record and is_identifier_list(version_ids := record["version_ids"]):
        links["version_ids"] = [str(version_id) for version_id in version_ids if str(version_id) != record["id"]]
    if not links:
        return None
    links["id"], links["created_at"] = record["id"], record.get("created_at")
    return links


def is_identifier_list(value: object) -> TypeGuard[list[str | int]]:
    """Return whether `value` is a valid `version_ids`."""
    return isinstance(value, list) and len(value) <= MAX_VERSION_IDS and all(map(_is_identifier, value))


def list_parent_ids(links: Links) -> list[str]:
    """Return the IDs whose deletion can cascade to the mention."""
    parent_ids = [*links["version_ids"]] if "version_ids" in links else []
    if "repost_of" in links:
        parent_ids.append(links["repost_of"])
    for name in AUTHOR_FIELDS:
        # A numeric author name may be another account's ID, so it counts only for a mention without an author_id.
        if name in links and not (name == "author" and "author_id" in links and links[name].isdecimal()):
            parent_ids.append(ACCOUNT_ID_PREFIX + links[name])
    return parent_ids


def is_parent_deleted(links: Links, deletion_times: DeletionTimes) -> bool:
    """Return whether one of `deletion_times` cascades to the mention."""
    for parent_id in list_parent_ids(links):
        if parent_id in deletion_times:
            created_at = parse_date(links["created_at"]) if parent_id.startswith(ACCOUNT_ID_PREFIX) else None
            if not created_at or created_at.timestamp() * 1000 <= deletion_times[parent_id] + MAX_CLOCK_SKEW_MS:
                return True
    return False


def _is_identifier(value: object) -> bool:
    return 0 < len(value) <= MAX_LINK_LENGTH if type(value) is str else type(value) is int
