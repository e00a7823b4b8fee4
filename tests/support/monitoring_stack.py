"""Loads the files in deploy/, and runs Compose and Prometheus on them."""

import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlencode

import orjson
import yaml

from tests.support.cache import CACHE, install_conda_package
from tests.support.http_client import require_program, send_request
from tests.support.kafka_harness import build_environment
from tests.support.servers import find_free_port, wait_until

CHECKOUT = Path(__file__).parents[2]
DEPLOY = CHECKOUT / "deploy"


def load_deploy_file(name):
    return yaml.safe_load((DEPLOY / name).read_text())


def run_program(*command, stdin=None):
    result = subprocess.run(command, input=stdin, env=build_environment(), capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def read_compose_config():
    """Return compose.yaml as Compose resolves it. That needs no Docker engine."""
    return orjson.loads(
        run_program(*_find_compose_command(), "-f", DEPLOY / "compose.yaml", "config", "--format", "json")
    )


def _find_compose_command():
    with suppress(OSError):
        if subprocess.run(["docker", "compose", "version"], capture_output=True).returncode == 0:
            return ["docker", "compose"]
    require_program("micromamba")
    return [install_conda_package(CACHE / "compose", "docker-compose") / "bin" / "docker-compose"]


@contextmanager
def run_prometheus(directory, targets):
    """Run the bundled configuration with 1 s intervals and the addresses in `targets`. Yield an API client function."""
    config = load_deploy_file("prometheus/prometheus.yml")
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(DEPLOY / "prometheus" / name) for name in config["rule_files"]]
    for job in config["scrape_configs"]:
        for static in job["static_configs"]:
            static["targets"] = [targets[target] for target in static["targets"]]
    (directory / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{find_free_port()}"

    def call_api(path, **parameters):
        response = orjson.loads(send_request(f"http://{address}/api/v1/{path}?{urlencode(parameters)}").text)
        assert response["status"] == "success", (parameters, response)
        return response["data"]

    def is_ready():
        assert server.poll() is None, "Prometheus exited"
        with suppress(OSError):
            return send_request(f"http://{address}/-/ready").status == 200

    command = [
        require_program("prometheus"),
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        "--log.level=warn",
    ]
    with subprocess.Popen([*command, f"--web.listen-address={address}"], cwd=directory) as server:
        try:
            wait_until(is_ready, "Prometheus to start")
            yield call_api
        finally:
            server.kill()
