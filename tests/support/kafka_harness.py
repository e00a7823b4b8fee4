"""Runs workers as subprocesses, and reads their topics with an independent client."""

import os
import re
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import orjson
from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition
from kafka.admin import (
    ACL,
    ACLFilter,
    ACLOperation,
    ACLPermissionType,
    ACLResourcePatternType,
    ConfigResource,
    ConfigResourceType,
    OffsetSpec,
    ResourcePattern,
    ResourceType,
)
from kafka.errors import RetriableError
from prometheus_client.parser import text_string_to_metric_families

from tests.support.kafka_broker import LIMITED_USER
from tests.support.servers import wait_until

MENTIONFLOW = [sys.executable, "-m", "mentionflow"]
FAULT_INJECTION_WORKER = [sys.executable, str(Path(__file__).with_name("fault_injection_worker.py"))]
FRENCH = "Je ne comprends pas pourquoi mon colis n'est toujours pas arrivé."


def build_environment(**settings: object) -> dict[str, str]:
    """Return the environment with `settings` in place of any inherited MENTIONFLOW_ variable."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("MENTIONFLOW_")}
    # `make` installs without bytecode. If no process cached it, each would spend two seconds compiling the libraries.
    inherited.pop("PYTHONDONTWRITEBYTECODE", None)
    return inherited | {f"MENTIONFLOW_{name.upper()}": str(value) for name, value in settings.items()}


def make_post(mention_id: object, content: str = "hello") -> dict[str, object]:
    return {"id": mention_id, "content": content}


def _convert_config_names(configs: dict[str, object]) -> dict[str, str]:
    return {name.replace("_", "."): str(value) for name, value in configs.items()}


class WorkerProcess:
    def __init__(self, command: list[str], variables: dict[str, str], log_path: Path) -> None:
        self._log_path = log_path
        with log_path.open("wb") as log:
            self.process = subprocess.Popen(command, env=variables, stdout=log, stderr=log)

    @property
    def log(self) -> str:
        return self._log_path.read_text()

    def get(self, path: str) -> tuple[int, str]:
        port = wait_until(lambda: self.check_alive() and re.search(r"port (\d+)", self.log), "the worker to serve")[1]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(f"http://127.0.0.1:{port}{path}", timeout=30) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            with error:
                return error.code, error.read().decode()

    def get_metric(self, name: str, **labels: str) -> float:
        """Return the sum of the samples that have these labels."""
        families = text_string_to_metric_families(self.get("/metrics")[1])
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def wait_until_ready(self) -> Self:
        wait_until(lambda: self.get("/readyz")[0] == 200, "the worker to be ready")
        return self

    def wait_until_delivered(self, count: int) -> None:
        wait_until(lambda: self.get_metric("mentionflow_mentions_total") >= count, f"{count} mentions")

    def stop(self) -> int:
        self.process.terminate()
        return self.wait()

    def kill(self) -> None:
        self.process.kill()
        self.wait()

    @contextmanager
    def freeze_process(self) -> Iterator[None]:
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def wait(self) -> int:
        return self.process.wait(timeout=120)

    def check_alive(self) -> bool:
        if self.process.poll() is not None:
            raise RuntimeError(f"the worker exited with {self.process.returncode}:\n{self.log}")
        return True


class Deployment:
    """One namespace on a broker: its topics, its group and its workers."""

    def __init__(self, address: str, directory: Path) -> None:
        self.address = address
        self.namespace = f"test-{uuid.uuid4().hex[:8]}"
        self.admin = self._open_admin()
        self.workers: list[WorkerProcess] = []
        self.log_directory = directory

    def close(self) -> None:
        for worker in self.workers:
            worker.kill()
        self.admin.close()

    def get_topic_name(self, suffix: str) -> str:
        return f"{self.namespace}.{suffix}"

    def create_topic(self, suffix: str, partitions: int = 3, max_bytes: int | None = None, **configs: object) -> None:
        """Create a topic. The names in `configs` have underscores for dots."""
        configs |= {"max_message_bytes": max_bytes} if max_bytes else {}
        requested = {
            self.get_topic_name(suffix): {"num_partitions": partitions, "configs": _convert_config_names(configs)}
        }
        self.admin.create_topics(requested, wait_for_metadata=True)

    def configure_topic(self, suffix: str, **configs: object) -> None:
        self.admin.alter_configs(
            [ConfigResource(ConfigResourceType.TOPIC, self.get_topic_name(suffix), _convert_config_names(configs))]
        )

    def grant_permission(
        self, operation: str, kind: str = "TOPIC", suffix: str = "", permission: str = "ALLOW"
    ) -> ACLFilter:
        """Add an ACL for `LIMITED_USER` on the topics or groups with this prefix, and return it for `delete_acls`."""
        pattern = ResourcePattern(ResourceType[kind], self.get_topic_name(suffix), ACLResourcePatternType.PREFIXED)
        acl = ACL(f"User:{LIMITED_USER}", "*", ACLOperation[operation], ACLPermissionType[permission], pattern)
        assert not self.admin.create_acls([acl])["failed"]
        return acl

    def start_process(self, command: list[str] = FAULT_INJECTION_WORKER, **settings: object) -> WorkerProcess:
        worker = WorkerProcess(
            command, self._build_environment(settings), self.log_directory / f"worker-{len(self.workers)}.log"
        )
        self.workers.append(worker)
        return worker

    def run_command(self, *arguments: str, stdin: str = "", **settings: object) -> subprocess.CompletedProcess[str]:
        variables = self._build_environment(settings)
        return subprocess.run(
            [*MENTIONFLOW, *arguments], env=variables, input=stdin, capture_output=True, encoding="utf-8", timeout=120
        )

    def send_records(self, values: Iterable[dict[str, Any] | bytes | None], **fields: Any) -> None:
        """Write records to the input topic. `fields` go to `KafkaProducer.send`. The default key is the ID."""
        with KafkaProducer(bootstrap_servers=self.address, batch_size=64_000, linger_ms=20) as producer:
            futures = []
            for value in values:
                record = {"value": value}
                if isinstance(value, dict):
                    record = {"key": str(value["id"]).encode(), "value": orjson.dumps(value)}
                futures.append(producer.send(self.get_topic_name("raw"), **(record | fields)))
            producer.flush()
        assert all(future.succeeded() for future in futures)

    def read_topic(self, suffix: str) -> list[Any]:
        """Return every record that the topic holds now."""
        with KafkaConsumer(
            bootstrap_servers=self.address, auto_offset_reset="earliest", fetch_max_wait_ms=20
        ) as reader:
            end_offsets = self._get_end_offsets(suffix)
            reader.assign(list(end_offsets))
            records: list[Any] = []
            while any(reader.position(partition) < end for partition, end in end_offsets.items()):
                for partition_records in reader.poll(timeout_ms=200, max_records=10_000).values():
                    records += partition_records
            return records

    def sum_end_offsets(self, *suffixes: str) -> int:
        """Return the sum of these topics' end offsets."""
        return sum(self._get_end_offsets(*suffixes).values())

    def sum_committed_offsets(self, suffix: str = "workers") -> int:
        """Return the sum of the group's committed offsets."""
        group = self.get_topic_name(suffix)
        try:
            return sum(entry.offset for entry in self.admin.list_group_offsets(group)[group].values())
        except RetriableError:  # There is no coordinator yet, or it has moved, and the client caches it.
            time.sleep(0.2)
            previous_admin, self.admin = self.admin, self._open_admin()
            previous_admin.close()
            return self.sum_committed_offsets(suffix)

    def wait_until_caught_up(self, end: int | None = None) -> None:
        """Wait until the committed offsets add up to `end`: by default, to the input topic's end offsets."""
        end = self.sum_end_offsets("raw") if end is None else end
        running = [worker for worker in self.workers if worker.process.poll() is None]
        wait_until(
            lambda: all(worker.check_alive() for worker in running) and self.sum_committed_offsets() == end,
            "the last commit",
        )

    def _open_admin(self) -> KafkaAdminClient:
        return KafkaAdminClient(bootstrap_servers=self.address.split(","), reconnect_backoff_max_ms=500)

    def _get_end_offsets(self, *suffixes: str) -> dict[TopicPartition, int]:
        topics = self.admin.describe_topics(list(map(self.get_topic_name, suffixes)))
        partitions = [TopicPartition(topic["name"], n) for topic in topics for n in range(len(topic["partitions"]))]
        end_offsets = self.admin.list_partition_offsets(dict.fromkeys(partitions, OffsetSpec.LATEST))
        return {partition: end.offset for partition, end in end_offsets.items()}

    def _build_environment(self, settings: dict[str, object]) -> dict[str, str]:
        defaults = {"bootstrap_servers": self.address, "namespace": self.namespace, "http_port": 0, "partitions": 3}
        return build_environment(**(defaults | {"session_timeout_ms": 6000} | settings))
