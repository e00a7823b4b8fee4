"""The live page: its routes, their access control, and its feed of recent mentions in bounded memory."""

import asyncio
import base64
import hashlib
import hmac
import math
import re
import threading
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from ipaddress import ip_address
from operator import itemgetter
from typing import NamedTuple, Protocol

import orjson
from aiohttp import hdrs, web
from pydantic import SecretStr

from mentionflow.errors import MentionflowError
from mentionflow.kafka.links import MAX_LINK_LENGTH, DeletionTimes, Links, extract_links, is_parent_deleted
from mentionflow.mention import Record

MAX_MENTIONS = 20
MAX_TEXT_LENGTH = 2000
MAX_DELETIONS = 2000

_MAX_TOP_ENTITIES = 10
_MAX_ENTITIES_PER_SECOND = 200
_MAX_LABEL_LENGTH = 80
_WINDOW_SECONDS = 60
_RATE_WINDOW_SECONDS = 5

type EntityCounts = Counter[tuple[str, str]]
"""Counts by entity name and type."""
type _Highlight = tuple[int, int, Record]


class Snapshot(NamedTuple):
    """One process's feed over the last minute.

    Attributes:
        mentions: The arrival time, links and view of each of the latest mentions.
        entity_counts: The most frequent entities.
        counts_by_second: The mention count for each Unix second.
        total_count: The mention count since the process started.
        deletion_times: The latest deletions, whose mentions may be in the feed of another process.
        evicted_at: The arrival time of the last deletion that was evicted from `deletion_times`.
    """

    mentions: list[tuple[float, Links, Record]]
    entity_counts: EntityCounts
    counts_by_second: Counter[int]
    total_count: int
    deletion_times: DeletionTimes
    evicted_at: float


class _Bucket(NamedTuple):
    second: int
    mention_count: int
    entity_counts: EntityCounts


class Feed:
    """A thread-safe sliding window over a worker's output."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest: dict[str, tuple[float, Record]] = {}
        self._buckets: deque[_Bucket] = deque(maxlen=_WINDOW_SECONDS + 1)
        self._total_count = 0
        self._deletion_times: OrderedDict[str, int] = OrderedDict()
        self._evicted_at = 0.0

    def add_records(self, records: Sequence[Record], deleted: Collection[str] = ()) -> None:
        """Add enriched records, replacing earlier versions of them, and remove the mentions whose ids are `deleted`."""
        now = time.time()
        entities = (entity for record in records for entity in record["enrichment"]["entities"])
        entity_counts = Counter((_format_label(entity["name"]), entity["type"]) for entity in entities)
        with self._lock:
            self._total_count += len(records)
            self._update_bucket(int(now), len(records), entity_counts)
            for mention_id in self._latest.keys() & {*deleted, *(record["id"] for record in records)}:
                del self._latest[mention_id]
            for record in records[-MAX_MENTIONS:]:
                if record["id"] not in deleted:
                    self._latest[record["id"]] = (now, record)
            self._latest = dict(list(self._latest.items())[-MAX_MENTIONS:])
            self._add_deletions(deleted, now)

    def take_snapshot(self) -> Snapshot:
        """Return a picklable copy of the current window."""
        entity_counts: EntityCounts = Counter()
        counts_by_second: Counter[int] = Counter()
        with self._lock:
            latest, total_count = list(self._latest.values()), self._total_count
            deletion_times, evicted_at = dict(self._deletion_times), self._evicted_at
            for bucket in self._buckets:
                if bucket.second >= time.time() - _WINDOW_SECONDS:
                    counts_by_second[bucket.second] += bucket.mention_count
                    entity_counts.update(bucket.entity_counts)
        mentions = [
            (arrival_time, extract_links(record) or {"id": record["id"]}, create_view(record))
            for arrival_time, record in latest
        ]
        top_entities = _keep_most_common(entity_counts)
        return Snapshot(mentions, top_entities, counts_by_second, total_count, deletion_times, evicted_at)

    def _add_deletions(self, mention_ids: Collection[str], now: float) -> None:
        for mention_id in mention_ids:
            if len(mention_id) <= 2 * MAX_LINK_LENGTH:  # Bounds the memory, and allows for an account's prefix.
                self._deletion_times[mention_id] = math.ceil(now * 1000)
                self._deletion_times.move_to_end(mention_id)
        while len(self._deletion_times) > MAX_DELETIONS:
            self._evicted_at = self._deletion_times.popitem(last=False)[1] / 1000

    def _update_bucket(self, second: int, mention_count: int, entity_counts: EntityCounts) -> None:
        if self._buckets and self._buckets[-1].second == second:
            bucket = self._buckets.pop()
            mention_count += bucket.mention_count
            entity_counts.update(bucket.entity_counts)
        self._buckets.append(_Bucket(second, mention_count, _keep_most_common(entity_counts)))


def merge_snapshots(snapshots: Sequence[Snapshot]) -> Record:
    """Merge the snapshots of all processes into the body of `/feed`, with the newest mention first.

    A mention is omitted if any process has read its deletion or its parent's, or may have evicted such a deletion.
    """
    deletion_times = {key: value for snapshot in snapshots for key, value in snapshot.deletion_times.items()}
    evicted_at = max((snapshot.evicted_at for snapshot in snapshots), default=0)
    mentions = [
        (arrival_time, view)
        for snapshot in snapshots
        for arrival_time, links, view in snapshot.mentions
        if arrival_time > evicted_at
        and links["id"] not in deletion_times
        and not is_parent_deleted(links, deletion_times)
    ]
    mentions.sort(key=itemgetter(0))
    entity_counts = sum((snapshot.entity_counts for snapshot in snapshots), Counter[tuple[str, str]]())
    counts_by_second = sum((snapshot.counts_by_second for snapshot in snapshots), Counter[int]())
    now = int(time.time())
    history = [counts_by_second[second] for second in range(now - _WINDOW_SECONDS + 1, now)]
    return {
        "mentions": [view for _, view in reversed(mentions[-MAX_MENTIONS:])],
        "entities": [
            {"name": name, "type": entity_type, "count": count}
            for (name, entity_type), count in entity_counts.most_common(_MAX_TOP_ENTITIES)
        ],
        "history": history,
        "rate": sum(history[-_RATE_WINDOW_SECONDS:]) / _RATE_WINDOW_SECONDS,
        "total": sum(snapshot.total_count for snapshot in snapshots),
    }


def create_view(record: Record) -> Record:
    """Convert an enriched record to what the page renders.

    Texts are split into segments here, because JavaScript indexes strings by UTF-16 code unit and not by code point.
    """
    enrichment = record["enrichment"]
    fields = ["title", "content" if record.get("content") is not None else "text"]
    return {
        **{name: _format_label(record.get(name)) for name in ("id", "author", "source")},
        "language": enrichment["language"]["code"],
        "status": enrichment["status"],
        "repost": enrichment["repost"],
        "texts": [
            _create_text_view(record[field], field, enrichment)
            for field in fields
            if isinstance(record.get(field), str)
        ],
    }


def _create_text_view(text: str, field: str, enrichment: Record) -> Record:
    normalized = enrichment["normalized"].get(field, text)
    return {
        "field": field,
        "segments": list(_split_text(_truncate_text(text, MAX_TEXT_LENGTH), _find_highlights(field, enrichment))),
        "normalized": None if normalized == text else _truncate_text(normalized, MAX_TEXT_LENGTH),
    }


def _find_highlights(field: str, enrichment: Record) -> list[_Highlight]:
    """Return entities and corrected tokens by start offset. The stable sort puts an entity before its first token."""
    entities = [
        (entity["start"], entity["end"], {key: entity[key] for key in ("type", "name", "confidence", "source")})
        for entity in enrichment["entities"]
        if entity["field"] == field and entity["end"] <= MAX_TEXT_LENGTH
    ]
    corrected_tokens = [
        (token["start"], token["end"], {"norm": token["norm"]})
        for token in enrichment["tokens"]
        if token["end"] <= MAX_TEXT_LENGTH and token["field"] == field and token["norm"] != token["text"]
    ]
    return sorted(entities + corrected_tokens, key=itemgetter(0))


def _split_text(text: str, highlights: list[_Highlight]) -> Iterator[Record]:
    offset = 0
    for start, end, attributes in highlights:
        if start >= offset:
            yield {"text": text[offset:start]}
            yield {"text": text[start:end], **attributes}
            offset = end
    yield {"text": text[offset:]}


def _keep_most_common(entity_counts: EntityCounts) -> EntityCounts:
    return Counter(dict(entity_counts.most_common(_MAX_ENTITIES_PER_SECOND)))


def _format_label(value: object) -> str:
    return _truncate_text(value, _MAX_LABEL_LENGTH) if isinstance(value, str) else ""


def _truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else text[:max_length] + "…"


_MAX_BODY_BYTES = 4 * MAX_TEXT_LENGTH
_BODY_TIMEOUT_SECONDS = 10
_THREAD_COUNT = 4


class PageSource(Protocol):
    """The worker behind the page. Both methods may block, and are called from any thread."""

    def get_snapshots(self) -> Sequence[Snapshot]:
        """Return a snapshot of each worker process's feed."""
        ...

    def try_text(self, text: str) -> Record:
        """Enrich `text` without publishing it, and return its view.

        Raises:
            MentionflowError: The worker is not running or is busy, or a stage failed.
        """
        ...


class LivePage:
    """Serves the static page at `/`, the latest mentions at `/feed`, and the enrichment of one text at `/try`.

    Args:
        source: The worker behind the page.
        host: The server's bind address. Without a token, requests must use it, `localhost` or an IP address.
        token: The bearer token that `/feed` and `/try` require, if any.
    """

    def __init__(self, source: PageSource, host: str, token: SecretStr | None = None) -> None:
        self._source = source
        self._allowed_hosts = {"localhost", host.lower()}
        self._token = token
        # Separate from the loop's default executor, so that requests waiting for a busy worker cannot delay probes.
        self._executor = ThreadPoolExecutor(_THREAD_COUNT, "live-page")
        self._html = files("mentionflow.server").joinpath("live_page.html").read_text("utf-8")
        script_hash, style_hash = (_hash_element(self._html, tag) for tag in ("script", "style"))
        self._security_headers = {
            "Content-Security-Policy": (
                f"default-src 'none'; script-src {script_hash}; style-src {style_hash}; "
                "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
            ),
            "Cross-Origin-Resource-Policy": "same-origin",
            "X-Content-Type-Options": "nosniff",
            "Cache-Control": "no-store",
        }

    @property
    def has_token(self) -> bool:
        """Whether the routes that return posts require a token."""
        return self._token is not None

    def add_routes(self, app: web.Application) -> None:
        """Register the page's routes, response headers and cleanup with `app`."""
        app.router.add_get("/", self._handle_page)
        app.router.add_get("/feed", self._handle_feed)
        app.router.add_post("/try", self._handle_try)
        app.on_response_prepare.append(self._add_security_headers)
        app.on_cleanup.append(self._shut_down_executor)

    async def _handle_page(self, request: web.Request) -> web.Response:
        if not self.has_token:
            self._check_host(request)
        return web.Response(text=self._html, content_type="text/html")

    async def _handle_feed(self, request: web.Request) -> web.Response:
        self._authorize_request(request)
        return await self._create_json_response(lambda: merge_snapshots(self._source.get_snapshots()))

    async def _handle_try(self, request: web.Request) -> web.Response:
        self._authorize_request(request)
        text = await _read_text(request)
        return await self._create_json_response(lambda: self._source.try_text(text))

    def _authorize_request(self, request: web.Request) -> None:
        """Require the token if there is one. Otherwise reject requests that another site makes through a browser."""
        if self._token is not None:
            scheme, _, token = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
            is_valid = token.isascii() and hmac.compare_digest(token, self._token.get_secret_value())
            if scheme.lower() != "bearer" or not is_valid:
                raise web.HTTPUnauthorized(
                    text="expected the header Authorization: Bearer TOKEN, with the worker's live_page_token\n",
                    headers={hdrs.WWW_AUTHENTICATE: "Bearer"},
                )
            return
        self._check_host(request)
        origin = request.headers.get(hdrs.ORIGIN)
        if origin is not None and origin.partition("://")[2] != request.headers[hdrs.HOST]:
            raise web.HTTPForbidden(text="cross-origin requests are not allowed\n")

    def _check_host(self, request: web.Request) -> None:
        """Prevent DNS rebinding, by which another site's name resolves to this address and becomes same-origin."""
        host = re.sub(r":\d+$", "", request.headers.get(hdrs.HOST, "").lower()).strip("[]")
        try:
            ip_address(host)
        except ValueError:
            if host not in self._allowed_hosts:
                raise web.HTTPForbidden(
                    text="unknown Host header: use localhost or an IP address, or set live_page_token\n"
                ) from None

    async def _create_json_response(self, get_body: Callable[[], Record]) -> web.Response:
        try:
            body = await asyncio.get_running_loop().run_in_executor(self._executor, get_body)
        except MentionflowError as error:
            raise web.HTTPServiceUnavailable(text=f"{error}\n") from None
        return web.Response(body=orjson.dumps(body), content_type="application/json")

    async def _add_security_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(self._security_headers)

    async def _shut_down_executor(self, app: web.Application) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)


async def _read_text(request: web.Request) -> str:
    byte_count = request.content_length or 0
    if byte_count <= _MAX_BODY_BYTES:
        try:
            async with asyncio.timeout(_BODY_TIMEOUT_SECONDS):
                body = await request.read()
        except TimeoutError, ConnectionError:
            raise web.HTTPRequestTimeout(text="the request body is incomplete\n") from None
        if len(text := body.decode(errors="replace")) <= MAX_TEXT_LENGTH:
            return text
    raise web.HTTPRequestEntityTooLarge(
        _MAX_BODY_BYTES, byte_count, text=f"the text exceeds {MAX_TEXT_LENGTH:,} characters\n"
    )


def _hash_element(html: str, tag: str) -> str:
    """Return the Content-Security-Policy hash of the content of the inline element `tag`."""
    content = html.partition(f"<{tag}>")[2].partition(f"</{tag}>")[0]
    return f"'sha256-{base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()}'"
