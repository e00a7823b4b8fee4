"""Configures the opensearch-py client, and classifies its errors as retryable or permanent."""

import base64
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote, urlsplit

import aiohttp
import opensearchpy
from opensearchpy import AIOHttpConnection, AsyncOpenSearch
from opensearchpy.serializer import TextSerializer

from mentionflow.errors import OpenSearchError, SettingsError
from mentionflow.settings import Settings

# OpenSearch waits 60 s for an unavailable shard before it responds.
_REQUEST_TIMEOUT_SECONDS = 90
CONNECT_TIMEOUT_SECONDS = 10
_DEFAULT_PORTS = {"http": 80, "https": 443}
# These have the status 400, 403 or 404, but end when an operator frees disk space or shards, or opens the index.
_RETRYABLE_ERROR_TYPES = {
    "cluster_block_exception",
    "index_create_block_exception",
    "index_closed_exception",
    "validation_exception",
}


class RetryableError(OpenSearchError):
    """The cluster is unreachable, overloaded or full."""


class PermanentError(OpenSearchError):
    """The cluster would reject the same request again.

    Attributes:
        status: The HTTP status code.
        error_type: OpenSearch's error type, such as `index_not_found_exception`, or "" if the response has none.
    """

    def __init__(self, status: int, error_type: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.error_type = error_type


class _RejectingSerializer(TextSerializer):
    """Fails on a plain-text response, which opensearch-py would otherwise return in place of the JSON object."""

    def loads(self, s: str) -> Any:
        """Raise `SerializationError`."""
        raise opensearchpy.SerializationError("expected JSON")


class _Session:
    """The part of `aiohttp.ClientSession` that opensearch-py uses, with a connect timeout and without redirects."""

    def __init__(self, ssl_context: ssl.SSLContext) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=ssl_context),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("accept", "accept-encoding"),
        )

    def request(self, method: str, url: Any, *, data: Any, headers: Any, timeout: Any, **_: Any) -> Any:
        timeout = aiohttp.ClientTimeout(total=timeout.total, connect=CONNECT_TIMEOUT_SECONDS)
        return self._session.request(method, url, data=data, headers=headers, timeout=timeout, allow_redirects=False)

    async def close(self) -> None:
        await self._session.close()


class _Connection(AIOHttpConnection):
    """Replaces the session, because `AIOHttpConnection.perform_request` of opensearch-py 3.2 has no option for either.

    It follows redirects, and after a 307 or 308 aiohttp sends the body, with its posts, to whichever host is named.
    It also passes only a total timeout, so an unreachable node would take `_REQUEST_TIMEOUT_SECONDS` to fail.
    """

    def __init__(self, *, ssl_context: ssl.SSLContext, **options: Any) -> None:
        super().__init__(ssl_context=ssl_context, **options)
        self.session: Any = _Session(ssl_context)


@asynccontextmanager
async def open_client(settings: Settings) -> AsyncIterator[AsyncOpenSearch]:
    """Yield a client for the nodes in `settings.opensearch_url`. A request tries each node at most once.

    Raises:
        SettingsError: A URL, the credentials or the CA file is invalid.
    """
    try:
        ssl_context = ssl.create_default_context(cafile=settings.opensearch_ca_location)
    except OSError as error:
        raise SettingsError(
            f"cannot read certificates from {settings.opensearch_ca_location} (--opensearch-ca-location): "
            f"{error.strerror}"
        ) from None
    hosts = [_parse_host(url.strip(), settings) for url in settings.opensearch_url.split(",")]
    async with AsyncOpenSearch(
        hosts,
        connection_class=_Connection,
        ssl_context=ssl_context,
        timeout=_REQUEST_TIMEOUT_SECONDS,
        max_retries=len(hosts) - 1,
        retry_on_timeout=True,
        serializers={TextSerializer.mimetype: _RejectingSerializer()},
    ) as client:
        yield client


@contextmanager
def translate_errors(client: AsyncOpenSearch) -> Iterator[None]:
    """Convert the exceptions of `client` to `RetryableError`, `PermanentError` or, for TLS, `OpenSearchError`."""
    try:
        yield
    except opensearchpy.ConnectionError as error:
        raise _classify_connection_error(error.info, _describe_cluster(client)) from None
    except opensearchpy.TransportError as error:
        body = error.info.get("error") if isinstance(error.info, dict) else None
        raise classify_error(int(error.status_code), body, _describe_cluster(client)) from None
    except opensearchpy.SerializationError:
        raise classify_error(HTTPStatus.OK, None, _describe_cluster(client)) from None


def classify_error(status: int, error: Any, subject: str) -> RetryableError | PermanentError:
    """Create the exception for a failed request or bulk item.

    Args:
        status: The HTTP status code.
        error: The `error` member of the response, if it has one.
        subject: The cluster or index to name in the message.
    """
    cause = (error.get("root_cause") or [error])[0] if isinstance(error, dict) else {}
    error_type = cause.get("type", "")
    message = f"{subject} returned status {status}" + (f", {error_type}: {cause.get('reason')}" if error_type else "")
    is_overloaded = status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS) or status >= 500
    if is_overloaded or error_type in _RETRYABLE_ERROR_TYPES:
        return RetryableError(message)
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        message += ". Check --opensearch-username, its password and its permissions."
    elif HTTPStatus.MULTIPLE_CHOICES <= status < HTTPStatus.BAD_REQUEST:
        message += ", a redirect, which is not followed. Set --opensearch-url to the cluster's own address."
    elif not error_type:
        message += " with a body that is not an OpenSearch response. Check --opensearch-url."
    return PermanentError(status, error_type, message)


def _classify_connection_error(cause: object, subject: str) -> OpenSearchError:
    if isinstance(cause, aiohttp.ClientConnectorCertificateError):
        return OpenSearchError(
            f"the certificate of {subject} is not trusted: {cause.certificate_error}. "
            "Check the host name and --opensearch-ca-location."
        )
    if isinstance(cause, aiohttp.ClientSSLError) and not isinstance(cause.os_error, ssl.SSLEOFError):
        return OpenSearchError(f"the TLS handshake with {subject} failed: {cause.os_error}. Check --opensearch-url.")
    # The text of other aiohttp errors can include the request's Authorization header.
    reason = cause.strerror if isinstance(cause, OSError) and cause.strerror else type(cause).__name__
    return RetryableError(f"no response from {subject}: {reason}. Check that it is running, and the URL's scheme.")


def _describe_cluster(client: AsyncOpenSearch) -> str:
    return "OpenSearch at " + ",".join(connection.host for connection in client.transport.seed_connections)


def _parse_host(url: str, settings: Settings) -> dict[str, Any]:
    """Return the connection options of one node. No error quotes `url`, which may contain a password."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in _DEFAULT_PORTS and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or "@" in parts.path or parts.query or parts.fragment:
        raise SettingsError("invalid --opensearch-url: expected https://HOST:9200, with commas between nodes")
    if settings.opensearch_ca_location and parts.scheme == "http":
        raise SettingsError("--opensearch-ca-location requires an --opensearch-url that starts with https://")
    username = settings.opensearch_username or unquote(parts.username or "")
    secret = settings.opensearch_password
    password = secret.get_secret_value() if secret else unquote(parts.password or "")
    if bool(username) != bool(password):
        raise SettingsError("--opensearch-username and --opensearch-password must be given together")
    # The `http_auth` option encodes credentials as Latin-1, but the security plugin decodes them as UTF-8.
    credentials = base64.b64encode(f"{username}:{password}".encode()).decode()
    return {
        "host": parts.hostname,
        "port": parts.port or _DEFAULT_PORTS[parts.scheme],
        "use_ssl": parts.scheme == "https",
        "url_prefix": parts.path.rstrip("/"),
        "headers": {"authorization": f"Basic {credentials}"} if username else {},
    }
