"""The files in deploy/, as far as they can be checked without a Docker engine or a cluster."""

import json
import re
import subprocess
import sys

import pytest
import yaml
from prometheus_client import CollectorRegistry

from mentionflow.cli import COMMANDS
from mentionflow.server.app import serve_endpoints
from mentionflow.settings import ENV_PREFIX, Settings
from tests.support.http_client import require_program
from tests.support.kafka_harness import build_environment
from tests.support.monitoring_stack import CHECKOUT, DEPLOY, load_deploy_file, read_compose_config, run_program

DOCKERFILE = (DEPLOY / "Dockerfile").read_text()


def parse_variables(variables):
    values = {name.removeprefix(ENV_PREFIX).lower(): value for name, value in variables.items()}
    assert values.keys() <= Settings.model_fields.keys()
    return Settings(**values)


IMAGE_SETTINGS = parse_variables(dict(re.findall(r"(MENTIONFLOW_\w+)=(\S+)", DOCKERFILE)))


def test_compose_file_is_valid_and_addresses_match():
    services = read_compose_config()["services"]
    assert services.keys() == {"kafka", "worker", "indexer", "opensearch", "prometheus", "grafana"}
    assert {port["host_ip"] for service in services.values() for port in service["ports"]} == {"127.0.0.1"}
    for service in services.values():
        bind_mounts = [volume for volume in service.get("volumes", []) if volume["type"] == "bind"]
        assert all((DEPLOY / mount["source"]).exists() for mount in bind_mounts)

    addresses = {f"{name}:{port['target']}" for name, service in services.items() for port in service["ports"]}
    for name in ("worker", "indexer"):
        assert services[name]["command"][0] in COMMANDS
        assert f"{name}:{IMAGE_SETTINGS.http_port}" in addresses
        settings = parse_variables(services[name]["environment"])
        assert f"://{settings.bootstrap_servers}," in services["kafka"]["environment"]["KAFKA_ADVERTISED_LISTENERS"]
    urls = [
        source["url"] for source in load_deploy_file("grafana/provisioning/datasources/mentionflow.yaml")["datasources"]
    ]
    assert {url.removeprefix("http://") for url in [*urls, settings.opensearch_url]} <= addresses


def test_image_has_pinned_default_install_and_non_root_user():
    python_version = (CHECKOUT / ".python-version").read_text().strip()
    assert set(re.findall(r"^FROM python:([\d.]+)", DOCKERFILE, re.MULTILINE)) == {python_version}
    assert re.findall(r"pip install .* --constraint constraints.txt (\S+)$", DOCKERFILE, re.MULTILINE) == ["."]
    assert re.search(r"^USER [1-9]\d*:", DOCKERFILE, re.MULTILINE)
    copied = {name for line in re.findall(r"^COPY (\w.*) \S+$", DOCKERFILE, re.MULTILINE) for name in line.split()}
    assert copied == set(re.findall("^!(.+)", (CHECKOUT / ".dockerignore").read_text(), re.MULTILINE))
    assert all((CHECKOUT / name).exists() for name in copied)


@pytest.mark.parametrize("reason", [None, "stuck"])
def test_image_health_check_follows_healthz(reason):
    _, *arguments = json.loads(re.search(r"^HEALTHCHECK .*? CMD (.+)", DOCKERFILE, re.MULTILINE)[1])
    with serve_endpoints("127.0.0.1", 0, CollectorRegistry(), {"/healthz": lambda: reason}) as url:
        variables = build_environment(http_port=url.rpartition(":")[2].strip("/"))
        assert subprocess.run([sys.executable, *arguments], env=variables).returncode == bool(reason)


def test_manifests_match_image_and_default_names():
    kustomization = load_deploy_file("kubernetes/kustomization.yaml")
    files = [(DEPLOY / "kubernetes" / name).read_text() for name in kustomization["resources"]]
    resources = [resource for text in files for resource in yaml.safe_load_all(text)]
    specs = {(resource["kind"], resource["metadata"]["name"]): resource["spec"] for resource in resources}
    variables = dict(literal.split("=") for literal in kustomization["configMapGenerator"][0]["literals"])
    settings = parse_variables(variables)
    subscriptions = {
        "mentionflow-worker": (settings.consumer_group, settings.input_topic),
        "mentionflow-indexer": (settings.index_group, settings.output_topic),
    }
    monitor = specs["PodMonitor", "mentionflow"]
    assert subscriptions.keys() == {
        job["job_name"] for job in load_deploy_file("prometheus/prometheus.yml")["scrape_configs"]
    }
    for name, group_and_topic in subscriptions.items():
        pod, scaling = specs["Deployment", name]["template"], specs["ScaledObject", name]
        [container], [trigger] = pod["spec"]["containers"], scaling["triggers"]
        assert container["ports"] == [{"name": "metrics", "containerPort": IMAGE_SETTINGS.http_port}]
        assert container["livenessProbe"]["httpGet"] == {"path": "/healthz", "port": "metrics"}
        assert container["readinessProbe"]["httpGet"] == {"path": "/readyz", "port": "metrics"}
        assert pod["metadata"]["labels"][monitor["jobLabel"]] == scaling["scaleTargetRef"]["name"] == name
        assert (trigger["metadata"]["consumerGroup"], trigger["metadata"]["topic"]) == group_and_topic
        assert trigger["metadata"]["bootstrapServersFromEnv"] in variables
        assert scaling["maxReplicaCount"] <= settings.partitions


def test_prometheus_config_is_valid_and_every_alert_is_tested():
    directory = DEPLOY / "prometheus"
    run_program(require_program("promtool"), "check", "config", directory / "prometheus.yml")
    run_program(require_program("promtool"), "test", "rules", directory / "alerts.test.yml")
    tested = re.findall(r'alertname="(\w+)"', (directory / "alerts.test.yml").read_text())
    assert set(tested) == {rule["alert"] for rule in load_deploy_file("prometheus/alerts.yml")["groups"][0]["rules"]}
