"""The OpenSearch client against servers that redirect or do not complete a connection."""

import asyncio
import socket

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from mentionflow.search import client as client_module
from mentionflow.search.client import PermanentError, RetryableError, open_client, translate_errors
from mentionflow.settings import Settings


async def send_bulk(url):
    settings = Settings(opensearch_url=url, opensearch_username="ada", opensearch_password="a-test-password")
    async with open_client(settings) as client:
        with translate_errors(client):
            await client.bulk(index="mentions", body=b'{"index":{}}\n{"content":"hello"}\n')


@pytest.mark.parametrize("status", [301, 302, 307, 308])
def test_client_redirect_is_not_followed(status):
    forwarded_requests = []

    async def record_request(request):
        forwarded_requests.append(request)
        return web.json_response({})

    async def send_through_redirect():
        async def redirect_request(request):
            return web.Response(status=status, headers={"Location": str(target.make_url("/"))})

        async with RawTestServer(record_request) as target, RawTestServer(redirect_request) as source:
            await send_bulk(str(source.make_url("/")))

    with pytest.raises(PermanentError, match="redirect") as raised:
        asyncio.run(send_through_redirect())
    assert (raised.value.status, forwarded_requests) == (status, [])


def test_client_incomplete_connection_fails_after_connect_timeout(monkeypatch):
    monkeypatch.setattr(client_module, "CONNECT_TIMEOUT_SECONDS", 0.2)
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,  # It never accepts, so the TLS handshake gets no response.
        pytest.raises(RetryableError, match="ConnectionTimeoutError"),
    ):
        asyncio.run(send_bulk(f"https://127.0.0.1:{listener.getsockname()[1]}"))
