"""Reads and writes documents, retrying for as long as the cluster is unreachable, overloaded or full."""

import asyncio
import logging
import random
import re
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import orjson
from opensearchpy import AsyncOpenSearch

from mentionflow.search.client import PermanentError, RetryableError, classify_error, translate_errors
from mentionflow.search.schema import get_deletions_index, prepare_indexes

log = logging.getLogger(__name__)

MAX_BULK_BYTES = 5_000_000
SLOW_REQUEST_SECONDS = 5
_MAX_BACKOFF_SECONDS = 5
_EXTERNAL_VERSION = b',"version":%d,"version_type":"external"'
_VERSIONED_INDEX_LINES = b'{"index":{"_id":%b' + _EXTERNAL_VERSION + b"}}\n%b\n"
_CURRENT_VERSION_PATTERN = re.compile(r".*version conflict, current version \[(\d+)\]", re.DOTALL)
# OpenSearch reports these configuration errors with the same status and type as an invalid document.
_CONFIGURATION_ERROR_PHRASES = ("no write index", "pipeline with id", "number of documents in the")

type Hit = dict[str, Any]
"""A stored document, as OpenSearch returns it: `_id`, `_source`, and `_version` or `_index`."""


@dataclass(slots=True)
class BulkAction:
    """One item of a bulk request, and its result.

    Attributes:
        document_id: The `_id` to write.
        source: The JSON document, or None to delete it.
        version: The external version, which must exceed the stored one. None for an unconditional write.
        conflicting_version: Set to the stored version if `version` did not exceed it.
        error: Set to the reason if the cluster permanently rejected the document.
    """

    document_id: str
    source: bytes | None
    version: int | None = None
    conflicting_version: int | None = None
    error: str | None = None

    def encode(self) -> bytes:
        """Return the action's lines of the bulk request body."""
        if self.source and self.version:  # The usual case, in one formatting step.
            return _VERSIONED_INDEX_LINES % (orjson.dumps(self.document_id), self.version, self.source)
        version = b"" if self.version is None else _EXTERNAL_VERSION % self.version
        if self.source is None:
            return b'{"delete":{"_id":%b%b}}\n' % (orjson.dumps(self.document_id), version)
        return b'{"index":{"_id":%b%b}}\n%b\n' % (orjson.dumps(self.document_id), version, self.source)


class DocumentStore:
    """The mentions index and its deletions index. Methods raise `OpenSearchError` only for permanent failures.

    Attributes:
        index: The name of the mentions index.
        deletions_index: The name of the deletions index.
    """

    def __init__(
        self, client: AsyncOpenSearch, index: str, on_waiting: Callable[[bool], None], on_retry: Callable[[], None]
    ) -> None:
        """Create the store without sending a request.

        Args:
            client: The cluster's client.
            index: The name of the mentions index.
            on_waiting: Called with True when a request fails or exceeds `SLOW_REQUEST_SECONDS`, and with False when
                it completes or is cancelled.
            on_retry: Called before each retry.
        """
        self.index = index
        self.deletions_index = get_deletions_index(index)
        self._client = client
        self._on_waiting = on_waiting
        self._on_retry = on_retry

    async def prepare(self) -> None:
        """Create or migrate both indexes."""
        await self._retry_with_backoff(lambda: prepare_indexes(self._client, self.index))

    async def get_documents(self, index: str, document_ids: Collection[str], fields: list[str]) -> dict[str, Hit]:
        """Return the documents that exist by `_id`, with only `fields` in `_source`. Unrefreshed writes are visible."""

        async def send_request() -> dict[str, Hit]:
            response = await self._client.mget(
                index=index,
                body=orjson.dumps({"ids": list(document_ids)}),
                _source_includes=fields,
                filter_path="docs._id,docs._version,docs._source,docs.error",
            )
            hits = [hit for hit in response["docs"] if len(hit) > 1]  # A missing document has only its `_id`.
            if error := next((hit["error"] for hit in hits if "error" in hit), None):
                await prepare_indexes(self._client, self.index)  # The cluster may have restarted without its data.
                is_forbidden = error["type"] == "security_exception"
                status = HTTPStatus.FORBIDDEN if is_forbidden else HTTPStatus.SERVICE_UNAVAILABLE
                raise classify_error(status, error, f"the index {index}")
            return {hit["_id"]: hit for hit in hits}

        return await self._retry_with_backoff(send_request) if document_ids else {}

    async def search_documents(self, query: dict[str, Any], fields: list[str], size: int) -> list[Hit]:
        """Refresh both indexes, and return up to `size` of their documents that match `query`."""

        async def send_request() -> list[Hit]:
            indexes = [self.index, self.deletions_index]
            if failed_count := (await self._client.indices.refresh(index=indexes))["_shards"]["failed"]:
                raise RetryableError(f"{failed_count} shards of {self.index} failed to refresh")
            response = await self._client.search(
                index=indexes,
                body={"query": query, "_source": fields, "size": size, "track_total_hits": False},
                allow_partial_search_results=False,
                preference="_primary",  # With segment replication, a replica lags behind a refresh.
            )
            hits: list[Hit] = response["hits"]["hits"]
            return hits

        return await self._retry_with_backoff(send_request)

    async def write_documents(self, index: str, actions: list[BulkAction]) -> None:
        """Return when each action is durable, or has its `conflicting_version` or `error` set.

        The actions must have distinct document IDs, because a retry does not preserve their order.
        """
        pending = list(actions)

        async def send_request() -> None:
            body = b"".join(map(BulkAction.encode, pending))
            if len(body) > MAX_BULK_BYTES and len(pending) > 1:
                raise PermanentError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "", "the request exceeds MAX_BULK_BYTES")
            response = await self._client.bulk(
                index=index, body=body, filter_path="errors,items.*.status,items.*.error"
            )
            if response["errors"]:
                _handle_bulk_response(pending, response["items"], index)

        try:
            if pending:
                await self._retry_with_backoff(send_request)
        except PermanentError as error:
            if error.status != HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
                raise
            if middle := len(pending) // 2:
                await self.write_documents(index, pending[:middle])
                await self.write_documents(index, pending[middle:])
            else:
                pending[0].error = "the document exceeds the cluster's maximum request size (http.max_content_length)"

    async def _retry_with_backoff[T](self, send_request: Callable[[], Awaitable[T]]) -> T:
        slow_request_timer = asyncio.get_running_loop().call_later(SLOW_REQUEST_SECONDS, self._on_waiting, True)
        backoff_seconds = 0.1
        has_retried = False
        try:
            while True:
                try:
                    with translate_errors(self._client):
                        result = await send_request()
                except RetryableError as error:
                    log.warning("Retrying: %s", error)
                    self._on_waiting(True)
                    self._on_retry()
                    await asyncio.sleep(backoff_seconds * random.uniform(0.5, 1))
                    backoff_seconds, has_retried = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS), True
                else:
                    if has_retried:
                        log.info("OpenSearch is available again")
                    return result
        finally:
            slow_request_timer.cancel()
            self._on_waiting(False)


def _handle_bulk_response(pending: list[BulkAction], items: list[Any], index: str) -> None:
    """Record each action's result. If some are retryable, leave only those in `pending` and raise `RetryableError`."""
    retryable: list[tuple[BulkAction, RetryableError]] = []
    for action, item in zip(pending, items, strict=True):
        (result,) = item.values()
        if "error" not in result:
            continue
        error = classify_error(result["status"], result["error"], f"the index {index}")
        if isinstance(error, RetryableError):
            retryable.append((action, error))
        elif error.status == HTTPStatus.CONFLICT and (match := _CURRENT_VERSION_PATTERN.match(str(error))):
            action.conflicting_version = int(match[1])
        elif _is_document_error(error):
            action.error = str(error)
        else:
            raise error
    if retryable:
        pending[:] = [action for action, _ in retryable]
        raise retryable[0][1]


def _is_document_error(error: PermanentError) -> bool:
    if error.error_type == "illegal_argument_exception":
        return not any(phrase in str(error) for phrase in _CONFIGURATION_ERROR_PHRASES)
    return error.status == HTTPStatus.BAD_REQUEST
