"""Cascades a deletion to its dependents: the post's reposts and other version IDs, or the account's posts.

The deletions index has two kinds of document:

- A tombstone entry, under the mention's `_id`, for each mention whose latest version is a deletion or a retraction.
- A link entry, under `@filtered:` and the ID, with the `Links` of each mention on the filtered topic.

A deletion is stored before its dependents are searched for, and a mention is stored before its links are looked up for
the last time. So of two indexers that write a deletion and a dependent concurrently, at least one sees the other.
Dependents are published to the input topic as deletions, from which the workers tombstone them on both output topics.
"""

from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from itertools import batched, chain
from typing import Any

from aiokafka import ConsumerRecord

from mentionflow.kafka.links import (
    AUTHOR_FIELDS,
    MAX_CLOCK_SKEW_MS,
    POST_FIELDS,
    DeletionTimes,
    Links,
    extract_links,
    is_parent_deleted,
    list_parent_ids,
)
from mentionflow.kafka.ordering import Position, Version, is_retraction
from mentionflow.mention import dump_json, get_deleted_author_id
from mentionflow.search.documents import (
    VERSION_FIELD,
    encode_version,
    parse_filtered_links,
    to_document_id,
)
from mentionflow.search.store import BulkAction, DocumentStore, Hit

ENTRY_FIELDS = [VERSION_FIELD, "deleted", "id", "version", "position", "version_ids"]
"""The fields to read from the deletions index. Release 0.1.0 wrote `id`, `version` and `position`."""

PAGE_SIZE = 1000
# OpenSearch allows 1,024 clauses in a query, and each account needs up to 6.
_ACCOUNTS_PER_QUERY = 100
_LINK_ENTRY_PREFIX = "@filtered:"


def encode_entry(document_id: str, version: Version) -> bytes:
    """Return the tombstone entry for a deletion or retraction."""
    return dump_json({"id": document_id, "deleted": version.is_deletion, VERSION_FIELD: encode_version(version)})


def decode_version(source: dict[str, Any]) -> Version | None:
    """Return the version in a document or tombstone entry, or None if release 0.1.0 or another client wrote it."""
    encoded = source.get(VERSION_FIELD, {})
    position = Position.decode(encoded.get("position", ""))
    return position and Version(position, Position.decode(encoded.get("origin", "")), source.get("deleted", False))


def get_deletion_times(entries: Mapping[str, Hit], parent_ids: Mapping[str, str]) -> dict[str, int]:
    """Return the `DeletionTimes` of the parents that have a deletion in `entries`. See `get_parent_ids`."""
    versions = {
        parent_ids[key]: decode_version(entry["_source"]) for key, entry in entries.items() if key in parent_ids
    }
    return {key: version.timestamp for key, version in versions.items() if version and version.is_deletion}


def get_parent_ids(all_links: Iterable[Links]) -> dict[str, str]:
    """Return, by document ID, the IDs whose deletion can cascade to a mention with one of `all_links`."""
    parent_ids = set(chain.from_iterable(map(list_parent_ids, all_links)))
    return {to_document_id(parent_id): parent_id for parent_id in parent_ids}


class DeletionCascade:
    """Finds the dependents of deletions, publishes their deletions, and removes them from the index."""

    def __init__(self, store: DocumentStore, publish_deletions: Callable[[Collection[str]], Awaitable[None]]) -> None:
        """Create the cascade.

        Args:
            store: The indexes.
            publish_deletions: Writes a deletion of each mention ID to the input topic, and waits for the brokers.
        """
        self._store = store
        self._publish_deletions = publish_deletions

    async def publish_dependents(self, dependents: Iterable[Links], deleted_posts: Iterable[Links] = ()) -> None:
        """Publish the deletion of each of `dependents`, and of the other version IDs of those and of `deleted_posts`.

        A repost or a late edit may refer to a post by any of its version IDs. Call this before removing the documents,
        so that a crash in between repeats the deletions instead of losing them.
        """
        mention_ids = {version_id for links in deleted_posts for version_id in links.get("version_ids", ())}
        for links in dependents:
            mention_ids.update((links["id"], *links.get("version_ids", ())))
        if mention_ids:
            await self._publish_deletions(sorted(mention_ids))

    async def read_deletion_times(self, parent_ids: Mapping[str, str]) -> dict[str, int]:
        """Return the `DeletionTimes` of those `parent_ids` that are deleted."""
        return get_deletion_times(
            await self._store.get_documents(self._store.deletions_index, parent_ids, ENTRY_FIELDS), parent_ids
        )

    async def delete_dependents(self, deletion_times: DeletionTimes) -> None:
        """Delete the stored dependents of deletions that are already stored."""
        for query in _build_queries(deletion_times):
            hit_count = PAGE_SIZE
            while hit_count == PAGE_SIZE:
                hits = await self._store.search_documents(query, ["id", "version_ids"], PAGE_SIZE)
                hit_count = len(hits)
                await self.publish_dependents(extract_links(hit["_source"]) or hit["_source"] for hit in hits)
                for index in (self._store.index, self._store.deletions_index):
                    actions = [BulkAction(hit["_id"], None) for hit in hits if hit["_index"] == index]
                    await self._store.write_documents(index, actions)

    async def write_link_entries(self, records: list[ConsumerRecord]) -> None:
        """Mirror records of the filtered topic in link entries, so that deletions cascade to that topic too."""
        latest = {record.key: record for record in records if record.key}
        links_by_entry: dict[str, Links] = {}
        unlinked_entry_ids = []
        deleted_keys = set()
        for key, record in latest.items():
            if record.value and (links := parse_filtered_links(record)):
                links_by_entry[_get_link_entry_id(key)] = links
            else:
                unlinked_entry_ids.append(_get_link_entry_id(key))
                if record.value is None and not is_retraction(record):
                    deleted_keys.add(key)
        # Nearly every record without links is the retraction of an enriched mention, which must not cost a write.
        index = self._store.deletions_index
        obsolete = await self._store.get_documents(index, unlinked_entry_ids, ENTRY_FIELDS)
        if deleted_keys:
            stored = [entry["_source"] for key in deleted_keys if (entry := obsolete.get(_get_link_entry_id(key)))]
            unstored = filter(None, (parse_filtered_links(record) for record in records if record.key in deleted_keys))
            await self.publish_dependents((), [*stored, *unstored])

        actions = [BulkAction(entry_id, dump_json(links)) for entry_id, links in links_by_entry.items()]
        await self._store.write_documents(index, actions + [BulkAction(entry_id, None) for entry_id in obsolete])
        if deletion_times := await self.read_deletion_times(get_parent_ids(links_by_entry.values())):
            await self.publish_dependents(
                links for links in links_by_entry.values() if is_parent_deleted(links, deletion_times)
            )


def _get_link_entry_id(key: bytes) -> str:
    return to_document_id(_LINK_ENTRY_PREFIX + key.decode(errors="replace"))


def _build_queries(deletion_times: DeletionTimes) -> list[dict[str, Any]]:
    """Return queries that together match the mentions for which `is_parent_deleted` holds."""
    post_ids, account_queries = [], []
    for mention_id, timestamp in deletion_times.items():
        if author_id := get_deleted_author_id(mention_id):
            account_queries.append(_build_account_query(author_id, timestamp))
        else:
            post_ids.append(mention_id)
    groups = [list(group) for group in batched(account_queries, _ACCOUNTS_PER_QUERY, strict=False)]
    if post_ids:
        groups.append([{"terms": {name: post_ids}} for name in POST_FIELDS])
    return [{"bool": {"should": group}} for group in groups]


def _build_account_query(author_id: str, timestamp: int) -> dict[str, Any]:
    matches: dict[str, Any] = {name: {"term": {name: author_id}} for name in AUTHOR_FIELDS}
    if author_id.isdecimal():
        matches["author"] = {"bool": {"filter": matches["author"], "must_not": {"exists": {"field": "author_id"}}}}
    is_created_later = {"range": {"created_at": {"gt": timestamp + MAX_CLOCK_SKEW_MS, "format": "epoch_millis"}}}
    return {"bool": {"should": list(matches.values()), "minimum_should_match": 1, "must_not": is_created_later}}
