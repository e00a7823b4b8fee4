"""Serves /metrics, /healthz, /readyz and the live page.

The server has its own thread and event loop, so it responds while a stage blocks the worker's loop.
"""

import asyncio
import errno
import logging
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from ipaddress import ip_address
from typing import Protocol

from aiohttp import hdrs, web
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from mentionflow.errors import SettingsError
from mentionflow.server.live_page import LivePage, PageSource
from mentionflow.settings import Settings

log = logging.getLogger(__name__)

_IDLE_TIMEOUT_SECONDS = 10
_SHUTDOWN_TIMEOUT_SECONDS = 0.1

type Probe = Callable[[], str | None]
"""Returns the reason for failing, or None. It may block, and is called from any thread."""


class MonitoredService(PageSource, Protocol):
    """A worker, or the supervisor of several worker processes."""

    registry: CollectorRegistry

    def check_health(self) -> str | None:
        """Return why the service needs a restart, or None."""
        ...

    def check_readiness(self) -> str | None:
        """Return why the service cannot process records now, or None."""
        ...


def serve_service_endpoints(settings: Settings, service: MonitoredService) -> AbstractContextManager[str]:
    """Serve a worker's metrics and probes, and its live page if enabled. See `serve_endpoints`."""
    probes = {"/healthz": service.check_health, "/readyz": service.check_readiness}
    live_page = LivePage(service, settings.http_host, settings.live_page_token) if settings.live_page else None
    return serve_endpoints(settings.http_host, settings.http_port, service.registry, probes, live_page)


@contextmanager
def serve_endpoints(
    host: str, port: int, registry: CollectorRegistry, probes: Mapping[str, Probe], live_page: LivePage | None = None
) -> Iterator[str]:
    """Run the HTTP server in a background thread.

    Args:
        host: The bind address.
        port: The port, or 0 for any free one.
        registry: The metrics to serve at /metrics.
        probes: The probe for each path.
        live_page: The page to serve at /, if any.

    Yields:
        The server's base URL.

    Raises:
        SettingsError: The address cannot be bound, or it is not loopback and `live_page` has no token.
    """
    app = web.Application()
    app.router.add_get("/metrics", partial(_handle_metrics, registry))
    for path, probe in probes.items():
        app.router.add_get(path, partial(_handle_probe, probe))

    with _bind_socket(host, port) as listener:
        address, port = listener.getsockname()[:2]
        if live_page:
            # The bound address decides, because `host` may be a name.
            if not (live_page.has_token or ip_address(address).is_loopback):
                raise SettingsError(
                    f"--live-page shows posts, and --http-host {host} is not a loopback address. "
                    "Set MENTIONFLOW_LIVE_PAGE_TOKEN, for example to the output of `openssl rand -hex 16`."
                )
            live_page.add_routes(app)
        with _run_in_thread(app, listener):
            log.info("Serving /metrics, %s on %s port %d", ", ".join(probes), host, port)
            url = f"http://{f'[{host}]' if ':' in host else host}:{port}/"
            if live_page:
                log.info("Serving the live page at %s", url)
            yield url


def _bind_socket(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except OSError as error:
        remedy = "--http-port (0 selects a free one)" if error.errno == errno.EADDRINUSE else "--http-host or port"
        raise SettingsError(f"cannot serve on {host}:{port}: {error.strerror}. Choose another {remedy}.") from None


@contextmanager
def _run_in_thread(app: web.Application, listener: socket.socket) -> Iterator[None]:
    stop_requested: Future[None] = Future()

    async def serve_until_stopped() -> None:
        runner = web.AppRunner(
            app,
            access_log=None,
            keepalive_timeout=_IDLE_TIMEOUT_SECONDS,
            shutdown_timeout=_SHUTDOWN_TIMEOUT_SECONDS,
        )
        await runner.setup()
        await web.SockSite(runner, listener).start()
        await asyncio.wrap_future(stop_requested)
        await runner.cleanup()

    # The socket is listening already, so clients need not wait for the thread to start.
    thread = threading.Thread(target=lambda: asyncio.run(serve_until_stopped()), name="http-server", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_requested.set_result(None)
        thread.join()


async def _handle_metrics(registry: CollectorRegistry, request: web.Request) -> web.Response:
    """Collect in a thread. prometheus_client's handler collects on the loop, where a slow collector blocks probes."""
    encode, content_type = choose_encoder(request.headers.get(hdrs.ACCEPT, ""))
    names = request.query.getall("name[]", None)
    body = await asyncio.to_thread(encode, registry.restricted_registry(names) if names else registry)
    response = web.Response(body=body, headers={hdrs.CONTENT_TYPE: content_type})
    response.enable_compression()
    return response


async def _handle_probe(probe: Probe, request: web.Request) -> web.Response:
    if reason := await asyncio.to_thread(probe):
        raise web.HTTPServiceUnavailable(text=f"{reason}\n")
    return web.Response(text="ok\n")
