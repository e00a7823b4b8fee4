"""The HTTP server and live page over an in-process `Enricher`, with no broker."""

from contextlib import contextmanager
from types import SimpleNamespace

from prometheus_client import CollectorRegistry

from mentionflow.server.app import MonitoredService, serve_service_endpoints
from mentionflow.server.live_page import Feed, create_view
from mentionflow.settings import Settings


class FakeService(MonitoredService):
    def __init__(self, enricher):
        self.registry = CollectorRegistry()
        self.feed = Feed()
        self._enricher = enricher

    def check_health(self):
        return None

    def check_readiness(self):
        return "starting"

    def get_snapshots(self):
        return [self.feed.take_snapshot()]

    def try_text(self, text):
        return create_view(*self._enricher.enrich([{"id": 1, "content": text}]))


@contextmanager
def serve_live_page(enricher, **settings):
    """Yield the service and the loopback URL of a server on a free port."""
    service = FakeService(enricher)
    with serve_service_endpoints(Settings(**{"http_port": 0, "live_page": True} | settings), service) as url:
        yield SimpleNamespace(url=url.replace("0.0.0.0", "127.0.0.1"), service=service)
