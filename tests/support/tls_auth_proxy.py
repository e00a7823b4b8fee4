"""A TLS and basic-auth proxy with fault injection, because conda-forge's OpenSearch has no security plugin."""

import base64
import ssl
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.support.kafka_broker import make_certificate

USERNAME, PASSWORD = "indexer", "pässword:with/odd@signs"


class TlsAuthProxy(ThreadingHTTPServer):
    """Forwards authenticated requests to a port on loopback.

    Attributes:
        max_bulk_bytes: Larger bulk requests get the status 413.
        bulk_statuses: The statuses to return for the next bulk requests, instead of forwarding them.
        forwarding: While this is cleared, requests hang.
    """

    def __init__(self, target_port: int, directory: Path) -> None:
        super().__init__(("127.0.0.1", 0), _ProxyHandler)
        self.url = f"https://127.0.0.1:{self.server_port}"
        self.target_port = target_port
        self.certificate = make_certificate(directory / "proxy.pem", "proxy")
        self.max_bulk_bytes = 100_000_000
        self.bulk_statuses: list[int] = []
        self.forwarding = threading.Event()
        self.forwarding.set()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.certificate, self.certificate.with_suffix(".key"))
        self.socket = context.wrap_socket(self.socket, server_side=True)

    def get_client_settings(self) -> dict[str, object]:
        """Return the settings with which a client can connect."""
        credentials = {"opensearch_username": USERNAME, "opensearch_password": PASSWORD}
        return {"opensearch_url": self.url, "opensearch_ca_location": self.certificate, **credentials}


class _ProxyHandler(BaseHTTPRequestHandler):
    server: TlsAuthProxy

    def _handle_request(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.server.forwarding.wait()
        if self.headers["Authorization"] != "Basic " + base64.b64encode(f"{USERNAME}:{PASSWORD}".encode()).decode():
            self._send_response(401, b"Unauthorized")
        elif "_bulk" in self.path and len(body) > self.server.max_bulk_bytes:
            self._send_response(413, b"")
        elif "_bulk" in self.path and self.server.bulk_statuses:
            self._send_response(self.server.bulk_statuses.pop(0), b"not OpenSearch")
        else:
            with closing(HTTPConnection("127.0.0.1", self.server.target_port)) as target:
                target.request(self.command, self.path, body or None, {"Content-Type": self.headers["Content-Type"]})
                response = target.getresponse()
                self._send_response(response.status, response.read(), response.headers["Content-Type"])

    do_GET = do_POST = do_PUT = _handle_request  # noqa: N815 (http.server dispatches by these names)

    def _send_response(self, status: int, body: bytes, content_type: str = "text/plain") -> None:
        self.send_response_only(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@contextmanager
def run_proxy(target_port: int, directory: Path) -> Iterator[TlsAuthProxy]:
    """Serve a proxy from a thread. Its certificate is written to `directory`."""
    with TlsAuthProxy(target_port, directory) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.forwarding.set()
            proxy.shutdown()
