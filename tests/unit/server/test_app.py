"""The HTTP server's routes, concurrency and access control, in process."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
from prometheus_client import Gauge

from mentionflow.errors import MentionflowError, SettingsError
from tests.support.http_client import send_request
from tests.support.live_page import serve_live_page

TOKEN = "0123456789abcdef"
POST_ROUTES = (("feed", None), ("try", "hello"))


@pytest.fixture
def server(enricher):
    with serve_live_page(enricher) as server:
        yield server


def test_probes_return_status_and_reason(server):
    responses = [send_request(server.url + path) for path in ("healthz", "readyz?probe=1")]
    assert [(response.status, response.text) for response in responses] == [(200, "ok\n"), (503, "starting\n")]


def test_metrics_negotiate_format_and_filter_by_name(server):
    for name in ("first", "second"):
        Gauge(name, "A gauge.", registry=server.service.registry).set(7)
    assert {"first 7.0", "second 7.0"} <= set(send_request(f"{server.url}metrics").text.splitlines())
    response = send_request(f"{server.url}metrics?name%5B%5D=second", Accept="application/openmetrics-text")
    assert response.text.splitlines()[-2:] == ["second 7.0", "# EOF"]
    assert "first" not in response.text


def test_live_page_disabled_has_no_routes(enricher):
    with serve_live_page(enricher, live_page=False) as server:
        assert {send_request(server.url + path, body).status for path, body in (("", None), *POST_ROUTES)} == {404}


def test_probes_respond_while_page_and_metrics_requests_block(server):
    entered, released = threading.Semaphore(0), threading.Event()

    def block(*arguments):
        entered.release()
        return released.wait(120)

    server.service.try_text = block
    Gauge("slow", "Blocks.", registry=server.service.registry).set_function(block)
    with ThreadPoolExecutor(41) as clients:
        try:
            pending = [clients.submit(send_request, f"{server.url}try", "hello") for _ in range(40)]
            pending.append(clients.submit(send_request, f"{server.url}metrics"))
            assert all(entered.acquire(timeout=60) for _ in range(5))  # The page's four threads, and the collector.
            assert send_request(f"{server.url}healthz").status == 200
            assert not any(future.done() for future in pending)
        finally:
            released.set()
    assert {future.result().status for future in pending} == {200}


def test_port_in_use_raises_settings_error(server, enricher):
    port = urlsplit(server.url).port
    with pytest.raises(SettingsError, match="--http-port"), serve_live_page(enricher, http_port=port):
        pass


def test_server_exit_releases_port_with_open_connection(enricher):
    with serve_live_page(enricher) as server:
        port = urlsplit(server.url).port
        connection = socket.create_connection(("127.0.0.1", port))
    with connection, serve_live_page(enricher, http_port=port) as server:
        assert send_request(f"{server.url}healthz").status == 200


@pytest.mark.parametrize("host", ["0.0.0.0", "0", ""])
def test_live_page_beyond_loopback_without_token_is_refused(enricher, host):
    with pytest.raises(SettingsError, match="MENTIONFLOW_LIVE_PAGE_TOKEN"), serve_live_page(enricher, http_host=host):
        pass


@pytest.mark.parametrize("host", ["127.0.0.1", "0.0.0.0"])
def test_token_protects_every_route_that_returns_posts(enricher, host):
    with serve_live_page(enricher, http_host=host, live_page_token=TOKEN) as server:
        server.service.feed.add_records(enricher.enrich([{"id": 1, "content": "hello"}]))
        for path, body in POST_ROUTES:
            assert send_request(f"{server.url}{path}?token={TOKEN}", body).status == 401
            for value in ("", "Bearer", "Bearer é", f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}0", f"Basic {TOKEN}"):
                response = send_request(server.url + path, body, Authorization=value)
                assert (response.status, response.headers["WWW-Authenticate"]) == (401, "Bearer")
            response = send_request(server.url + path, body, Authorization=f"Bearer {TOKEN}", Host="proxy.example")
            assert (response.status, "hello" in response.text) == (200, True)
        for path in ("", "metrics", "healthz"):
            response = send_request(server.url + path)
            assert (response.status, "hello" in response.text, TOKEN in response.text) == (200, False, False)


def test_live_page_without_token_rejects_other_hosts_and_origins(server):
    for path, body in (("", None), *POST_ROUTES):
        for host in ("localhost:9464", "[::1]:9464", "127.0.0.1"):
            assert send_request(server.url + path, body, Host=host).status == 200
        for host in ("site.example", "localhost.site.example:9464", "127.0.0.1.site.example", ""):
            assert send_request(server.url + path, body, Host=host).status == 403
    for origin in ("http://site.example", "http://127.0.0.1:1", "null"):
        assert send_request(f"{server.url}try", "hello", Origin=origin).status == 403
    headers = send_request(f"{server.url}feed").headers
    assert "Access-Control-Allow-Origin" not in headers
    assert "frame-ancestors 'none'" in headers["Content-Security-Policy"]


def test_try_rejects_oversized_or_malformed_body(server):
    assert send_request(f"{server.url}try", "😍" * 2000).status == 200
    assert send_request(f"{server.url}try", "a" * 2001).status == 413
    assert send_request(f"{server.url}try", "", **{"Content-Length": str(10**12)}).status == 413
    assert send_request(f"{server.url}try", "", **{"Content-Length": "-1"}).status == 400


def test_try_worker_error_returns_503(server):
    def fail(text):
        raise MentionflowError("the worker is not running")

    server.service.try_text = fail
    response = send_request(f"{server.url}try", "hello")
    assert (response.status, response.text) == (503, "the worker is not running\n")
