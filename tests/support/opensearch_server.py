"""A real OpenSearch on loopback, for tests and benchmarks. It is downloaded from conda-forge once."""

import json
import os
import shutil
import urllib.error
import urllib.request
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import orjson

from tests.support.cache import CACHE, install_conda_package
from tests.support.servers import Server, find_free_port, run_server

VERSION = "3.5.0"
INSTALL_DIRECTORY = CACHE / f"opensearch-{VERSION}"
# The other modules only slow the startup.
MODULES = ("analysis-common", "lang-painless", "transport-netty4")
NOBODY_UID = 65534


class OpenSearch(Server):
    """One node, without the security plugin."""

    name = "OpenSearch"

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        self.port = find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        # OpenSearch refuses to run as root, and another user may be unable to read the checkout.
        self._user = NOBODY_UID if os.geteuid() == 0 else None
        self._create_home(install_conda_package(INSTALL_DIRECTORY, f"opensearch={VERSION}"))

    @staticmethod
    def find_missing_tools() -> list[str]:
        return [] if INSTALL_DIRECTORY.exists() or shutil.which("micromamba") else ["micromamba"]

    def launch(self) -> None:
        java = ["runtime/jvm/bin/java", "-Xms512m", "-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"]
        java += ["-javaagent:agent/opensearch-agent.jar", "-Dlog4j2.disable.jmx=true", "-cp", "lib/*"]
        java += [f"-Djava.io.tmpdir={self._directory}/tmp", "-Dopensearch.distribution.type=tar"]
        java += [f"-Dopensearch.path.home={self._directory}", f"-Dopensearch.path.conf={self._directory}/config"]
        self._spawn([*java, "org.opensearch.bootstrap.OpenSearch"], cwd=self._directory, env={}, user=self._user)

    def request(self, method: str, path: str, body: object = None) -> Any:
        """Return the response's JSON body, for any status code."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"}, method=method)
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
                return orjson.loads(response.read())
        except urllib.error.HTTPError as error:
            with error:
                return orjson.loads(error.read())

    def get_documents(self, index: str) -> dict[str, Any]:
        """Refresh the index and return all of its documents by `_id`. A missing index has none."""
        if "error" in self.request("POST", f"/{index}/_refresh"):
            return {}
        documents: dict[str, Any] = {}
        page = self.request("POST", f"/{index}/_search?scroll=1m", {"size": 5000, "sort": "_doc"})
        while hits := page["hits"]["hits"]:
            documents |= {hit["_id"]: hit["_source"] for hit in hits}
            page = self.request("POST", "/_search/scroll", {"scroll": "1m", "scroll_id": page["_scroll_id"]})
        self.request("DELETE", "/_search/scroll", {"scroll_id": page["_scroll_id"]})
        return documents

    def _is_responding(self) -> bool:
        return self.request("GET", "/_cluster/health?wait_for_status=yellow&timeout=1s").get("timed_out") is False

    def _create_home(self, install_directory: Path) -> None:
        distribution = install_directory / "libexec" / "opensearch"
        shutil.copytree(
            install_directory / "lib", self._directory / "runtime", symlinks=True, copy_function=_link_or_copy
        )
        for part in ("lib", "agent", *(f"modules/{name}" for name in MODULES)):
            shutil.copytree(distribution / part, self._directory / part, copy_function=_link_or_copy)
        self._directory.chmod(0o755)
        for name in ("bin", "config", "data", "extensions", "logs", "plugins", "tmp"):
            (self._directory / name).mkdir()
            if self._user:
                os.chown(self._directory / name, self._user, -1)
        shutil.copy(distribution / "config" / "log4j2.properties", self._directory / "config")
        settings = {
            "discovery.type": "single-node",
            "network.host": "127.0.0.1",
            "node.attr.zone": "a",
            "http.port": self.port,
            "transport.port": find_free_port(),
            "cluster.routing.allocation.disk.threshold_enabled": "false",
            "indices.breaker.total.use_real_memory": "false",
        }
        (self._directory / "config" / "opensearch.yml").write_text("".join(f"{k}: {v}\n" for k, v in settings.items()))


def run_opensearch() -> AbstractContextManager[OpenSearch]:
    """Return a context manager that starts a node in a temporary directory."""
    return run_server(OpenSearch)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
