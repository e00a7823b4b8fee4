"""Applies index operations in the order that `Version.supersedes` defines, under any batching and redelivery.

That order is not a single integer, so OpenSearch cannot enforce it. The writer reads each mention's stored version,
decides, and writes with an external version one above what it read. A concurrent write, such as that of a partition's
previous owner, then causes a version conflict, and the writer reads and decides again.

OpenSearch keeps a deleted document's version only in memory and only for `index.gc_deletes`, so each removal is also
stored as a tombstone entry in the deletions index.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from mentionflow.errors import InvalidMention
from mentionflow.kafka.links import Links, extract_links, is_parent_deleted
from mentionflow.kafka.ordering import Position, Version
from mentionflow.search.deletions import (
    ENTRY_FIELDS,
    DeletionCascade,
    decode_version,
    encode_entry,
    get_deletion_times,
    get_parent_ids,
)
from mentionflow.search.documents import VERSION_FIELD, IndexOperation
from mentionflow.search.store import BulkAction, DocumentStore, Hit

_DOCUMENT_FIELDS = [VERSION_FIELD, "id", "version_ids"]


@dataclass(slots=True)
class _MentionState:
    """The operations of a batch on one document ID, and what is stored under it."""

    operations: list[IndexOperation]
    external_version: int = 0
    document: Hit | None = None
    entry: Hit | None = None


class IndexWriter:
    """Writes batches of operations, and cascades their deletions."""

    def __init__(
        self, store: DocumentStore, cascade: DeletionCascade, enriched_topic: str, filtered_topic: str
    ) -> None:
        self._store = store
        self._cascade = cascade
        self._enriched_topic = enriched_topic
        self._filtered_topic = filtered_topic

    async def write(self, operations: list[IndexOperation]) -> None:
        """Return when every operation is durable, superseded or rejected, with its `outcome` and `error` set."""
        states: dict[str, _MentionState] = {}
        for operation in operations:
            if state := states.get(operation.document_id):
                state.operations.append(operation)
            else:
                states[operation.document_id] = _MentionState([operation])
        while states:
            retry_ids = await self._write_latest(states)
            states = {document_id: states[document_id] for document_id in retry_ids}

    async def _write_latest(self, states: dict[str, _MentionState]) -> set[str]:
        """Write each mention's latest operation. Return the document IDs that must be read and decided again."""
        parent_ids = get_parent_ids(
            operation.links for state in states.values() for operation in state.operations if operation.links
        )
        deletion_times = await self._read_states(states, parent_ids)
        latest = [operation for state in states.values() if (operation := self._select_latest(state))]
        deletions = [operation for operation in latest if operation.version.is_deletion]
        orphans = _convert_orphans_to_deletions(latest, deletion_times)
        deleted_posts = [links for deletion in deletions for links in _list_known_links(states[deletion.document_id])]
        await self._cascade.publish_dependents(orphans, deleted_posts)

        retry_ids = await self._write_operations(latest, states)

        # Another indexer may have stored a deletion since the first lookup, and searched before this write.
        if deletion_times := await self._cascade.read_deletion_times(parent_ids):
            retry_ids.update(
                operation.document_id
                for operation in latest
                if operation.links and not operation.error and is_parent_deleted(operation.links, deletion_times)
            )
        await self._cascade.delete_dependents(
            {operation.mention_id: operation.version.timestamp for operation in deletions}
        )
        return retry_ids

    async def _read_states(self, states: dict[str, _MentionState], parent_ids: dict[str, str]) -> dict[str, int]:
        """Read each mention's document and tombstone entry, and return the deletion times of `parent_ids`."""
        entries = await self._store.get_documents(self._store.deletions_index, {*parent_ids, *states}, ENTRY_FIELDS)
        documents = await self._store.get_documents(self._store.index, states, _DOCUMENT_FIELDS)
        for document_id, state in states.items():
            state.document, state.entry = documents.get(document_id), entries.get(document_id)
            if state.document:
                state.external_version = max(state.external_version, state.document["_version"])
            if state.entry:
                state.external_version = max(state.external_version, state.entry["_version"])
        return get_deletion_times(entries, parent_ids)

    def _select_latest(self, state: _MentionState) -> IndexOperation | None:
        """Return the operation that neither the stored versions nor another operation supersedes, if there is one."""
        if len(state.operations) == 1 and not state.external_version and not state.operations[0].error:
            return state.operations[0]
        latest = None
        for operation in state.operations:
            if operation.error:
                continue
            operation.outcome = "superseded"
            version = operation.version
            others = self._get_stored_versions(state, version.position) + ([latest.version] if latest else [])
            if version.position.topic == self._filtered_topic:
                # A copy on the enriched topic with the same timestamp was reprocessed later. The entry that this very
                # record wrote does not count, because the indexer may have crashed before it removed the document.
                is_latest = all(version == other or version.supersedes(other) for other in others)
            else:
                is_latest = not any(other.supersedes(version) for other in others)
            if is_latest:
                latest = operation
        return latest

    def _get_stored_versions(self, state: _MentionState, position: Position) -> list[Version]:
        """Return the versions of the stored document and entry, to compare with the record at `position`."""
        versions = []
        if document := state.document:
            # Release 0.1.0 stored only the timestamp, as the external version. Any offset is later than -1.
            legacy_version = Version(Position(self._enriched_topic, position.partition, -1, document["_version"]))
            versions.append(decode_version(document.get("_source", {})) or legacy_version)
        if state.entry:
            entry = state.entry["_source"]
            if version := decode_version(entry):
                versions.append(version)
            elif entry.get("position"):
                partition, offset = entry["position"]
                versions.append(
                    Version(Position(self._enriched_topic, partition, offset, entry["version"]), None, True)
                )
            elif "version" in entry:  # A filtered mention, stored with its timestamp minus 1.
                versions.append(Version(Position(self._filtered_topic, 0, 0, entry["version"] + 1)))
        return versions

    async def _write_operations(self, operations: list[IndexOperation], states: dict[str, _MentionState]) -> set[str]:
        """Write entries, then documents, then remove obsolete entries. Return the document IDs whose write failed."""
        retry_ids: set[str] = set()

        async def write_bulk(index: str, writes: Sequence[tuple[IndexOperation, bytes | None]]) -> None:
            writes = [(operation, source) for operation, source in writes if operation.document_id not in retry_ids]
            actions = [
                BulkAction(operation.document_id, source, states[operation.document_id].external_version + 1)
                for operation, source in writes
            ]
            await self._store.write_documents(index, actions)
            for (operation, _), action in zip(writes, actions, strict=True):
                if action.error:
                    operation.error, operation.outcome = InvalidMention("index-refused", action.error), "dead-letter"
                    retry_ids.add(action.document_id)  # An earlier operation of the batch is now the latest usable one.
                elif action.conflicting_version is not None:
                    # A lookup does not return the version of a deleted document.
                    states[action.document_id].external_version = action.conflicting_version
                    operation.outcome = "superseded"
                    retry_ids.add(action.document_id)

        entry_writes, document_writes, entry_removals = [], [], []
        for operation in operations:
            state = states[operation.document_id]
            if operation.source:
                operation.outcome = "indexed"
                if state.entry:
                    entry_removals.append((operation, None))
            else:
                operation.outcome = "deleted" if operation.version.is_deletion else "filtered"
                entry_writes.append((operation, encode_entry(operation.document_id, operation.version)))
            # Few retracted mentions were ever indexed, and OpenSearch keeps every delete in memory for a while.
            if operation.outcome != "filtered" or state.document or len(state.operations) > 1:
                document_writes.append((operation, operation.source))
        await write_bulk(self._store.deletions_index, entry_writes)
        await write_bulk(self._store.index, document_writes)
        await write_bulk(self._store.deletions_index, entry_removals)
        return retry_ids


def _convert_orphans_to_deletions(operations: list[IndexOperation], deletion_times: dict[str, int]) -> list[Links]:
    """Replace each write whose post or account is deleted by a deletion, and return the links of those writes."""
    for operation in operations:
        if operation.version.is_deletion:
            deletion_times[operation.mention_id] = operation.version.timestamp
        elif operation.mention_id in deletion_times:
            del deletion_times[operation.mention_id]  # A later record restores the post.
    orphans = []
    for operation in operations if deletion_times else ():
        if operation.links and is_parent_deleted(operation.links, deletion_times):
            orphans.append(operation.links)
            operation.source, operation.links = None, None
            operation.version = operation.version._replace(is_deletion=True)
    return orphans


def _list_known_links(state: _MentionState) -> list[Links]:
    """Return the links of the stored document and of the batch's operations."""
    stored_links = extract_links(state.document.get("_source", {})) if state.document else None
    return [links for links in (stored_links, *(operation.links for operation in state.operations)) if links]
