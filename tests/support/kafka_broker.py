"""A real Apache Kafka on loopback, for tests and benchmarks. Its jars come from Maven Central, once."""

import hashlib
import shutil
import signal
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.cache import CACHE, ensure_cached
from tests.support.servers import Server, find_free_port

POM = Path(__file__).with_name("pom.xml")
SASL_USER, SASL_PASSWORD = "listener", "a-test-password"
LIMITED_USER = "limited"
"""Has the same password, and only the permissions that a test grants it."""


def make_certificate(path: Path, name: str, key_password: str | None = None) -> Path:
    """Write a self-signed certificate for 127.0.0.1, and beside it its key, ending in .key."""
    request = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-days", "2"]
    request += ["-passout", f"pass:{key_password}"] if key_password else ["-nodes"]
    request += ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    _run_program([*request, "-out", path, "-keyout", path.with_suffix(".key")])
    return path


class Node(Server):
    """One KRaft node, both broker and controller."""

    name = "Kafka"

    def __init__(self, directory: Path, node_id: int, controllers: dict[int, str]) -> None:
        super().__init__(directory)
        self.node_id = node_id
        self.address = f"127.0.0.1:{find_free_port()}"
        self._config = directory / "server.properties"
        self._listeners = {"PLAINTEXT": self.address}
        self._controller = controllers[node_id]
        self.properties: dict[str, object] = {
            "process.roles": "broker,controller",
            "node.id": node_id,
            "controller.quorum.voters": ",".join(f"{voter}@{address}" for voter, address in controllers.items()),
            "controller.listener.names": "CONTROLLER",
            "log.dirs": directory / "data",
            "log.cleaner.dedupe.buffer.size": 4_000_000,
            "log.cleaner.backoff.ms": 500,
            "log.segment.delete.delay.ms": 1000,
            "auto.create.topics.enable": "false",
            "group.initial.rebalance.delay.ms": 0,
            "group.min.session.timeout.ms": 1000,
            "quota.window.num": 2,
            "default.replication.factor": len(controllers),
            "offsets.topic.num.partitions": 1,
            "offsets.topic.replication.factor": len(controllers),
            "transaction.state.log.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
        }

    @staticmethod
    def find_missing_tools() -> list[str]:
        required = {"Java": "java", "OpenSSL": "openssl"} | ({} if _get_jar_directory().exists() else {"Maven": "mvn"})
        return [name for name, command in required.items() if not shutil.which(command)]

    def format_storage(self, *options: str) -> None:
        listeners = ",".join(f"{name}://{address}" for name, address in self._listeners.items())
        properties = {"listeners": f"{listeners},CONTROLLER://{self._controller}", "advertised.listeners": listeners}
        self._config.write_text("".join(f"{name}={value}\n" for name, value in (self.properties | properties).items()))
        _run_program(
            [
                *_build_java_command("kafka.tools.StorageTool"),
                "format",
                "-t",
                "bWVudGlvbmZsb3ctdGVzdA",
                "-c",
                self._config,
                *options,
            ]
        )

    def launch(self) -> None:
        self._spawn([*_build_java_command("kafka.Kafka"), self._config])

    @contextmanager
    def freeze_process(self) -> Iterator[None]:
        """Suspend the process, which keeps its connections open and does not respond."""
        assert self._process
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    @contextmanager
    def throttle_writes(self, client_id: str, bytes_per_second: int) -> Iterator[None]:
        """Set a produce quota for one client ID."""
        alter = [*_build_java_command("kafka.admin.ConfigCommand"), "--bootstrap-server", self.address, "--alter"]
        _run_program([*alter, "--client", client_id, "--add-config", f"producer_byte_rate={bytes_per_second}"])
        try:
            yield
        finally:
            _run_program([*alter, "--client", client_id, "--delete-config", "producer_byte_rate"])

    def _is_responding(self) -> bool:
        # The port opens early, so ask for the API versions, which only a started broker answers.
        host, port = self.address.split(":")
        with socket.create_connection((host, int(port)), timeout=5) as connection:
            connection.sendall(bytes.fromhex("0000000a 0012 0000 00000001 ffff"))
            return bool(connection.recv(1))


class Broker(Node):
    """A single-node cluster with a listener for each security protocol."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory, 1, {1: f"127.0.0.1:{find_free_port()}"})
        self.certificate = make_certificate(directory / "broker.pem", "test-broker")
        self.client_certificate = make_certificate(directory / "client.pem", SASL_USER, SASL_PASSWORD)
        keystore = directory / "keystore.pem"
        keystore.write_text(self.certificate.with_suffix(".key").read_text() + self.certificate.read_text())
        protocols = {"SSL": "SSL", "MTLS": "SSL", "SASL_SSL": "SASL_SSL", "SASL_PLAINTEXT": "SASL_PLAINTEXT"}
        self._listeners |= {name: f"127.0.0.1:{find_free_port()}" for name in protocols}
        protocols |= {"PLAINTEXT": "PLAINTEXT", "CONTROLLER": "PLAINTEXT"}
        self.properties |= {
            "listener.security.protocol.map": ",".join(map(":".join, protocols.items())),
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": keystore,
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": self.client_certificate,
            "listener.name.mtls.ssl.client.auth": "required",
            "sasl.enabled.mechanisms": ",".join(_LOGINS),
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": f"User:ANONYMOUS;User:{SASL_USER};User:CN={SASL_USER}",
        }
        for mechanism, login in _LOGINS.items():
            for listener in ("sasl_ssl", "sasl_plaintext"):
                name = f"listener.name.{listener}.{mechanism.lower()}.sasl.jaas.config"
                self.properties[name] = f"org.apache.kafka.common.security.{login};"
        self.format_storage(
            *(f"--add-scram=SCRAM-SHA-{bits}=[name={SASL_USER},password={SASL_PASSWORD}]" for bits in (256, 512))
        )

    def get_secured_settings(self, listener: str = "SASL_SSL", **overrides: object) -> dict[str, object]:
        """Return the settings for the listener SSL, MTLS, SASL_SSL or SASL_PLAINTEXT."""
        protocol = "SSL" if listener == "MTLS" else listener
        settings: dict[str, object] = {"bootstrap_servers": self._listeners[listener], "security_protocol": protocol}
        if protocol.endswith("SSL"):
            settings["ssl_ca_location"] = self.certificate
        if protocol.startswith("SASL"):
            settings |= {"sasl_username": SASL_USER, "sasl_password": SASL_PASSWORD}
        if listener == "MTLS":
            settings["ssl_certificate_location"] = self.client_certificate
            settings["ssl_key_location"] = self.client_certificate.with_suffix(".key")
            settings["ssl_key_password"] = SASL_PASSWORD
        return settings | overrides


_USERS = " ".join(f'user_{user}="{SASL_PASSWORD}"' for user in (SASL_USER, LIMITED_USER))
_LOGINS = {
    "PLAIN": f"plain.PlainLoginModule required {_USERS}",
    "SCRAM-SHA-256": "scram.ScramLoginModule required",
    "SCRAM-SHA-512": "scram.ScramLoginModule required",
}


@contextmanager
def run_cluster() -> Iterator[list[Node]]:
    """Run three nodes. A topic has three replicas by default, and a write needs two of them."""
    controllers = {node_id: f"127.0.0.1:{find_free_port()}" for node_id in (1, 2, 3)}
    with ExitStack() as stack:
        nodes = []
        for node_id in controllers:
            directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="mentionflow-kafka-"))
            nodes.append(node := Node(Path(directory), node_id, controllers))
            stack.callback(node.kill)
            node.properties |= {"min.insync.replicas": 2, "broker.heartbeat.interval.ms": 500}
            node.properties["broker.session.timeout.ms"] = 5000
            node.format_storage()
        for node in nodes:
            node.launch()
        for node in nodes:
            node.wait_until_serving()
        yield nodes


def _build_java_command(main_class: str) -> list[str]:
    tuning = [
        "-Xmx512m",
        "-XX:+UseSerialGC",
        "-XX:TieredStopAtLevel=1",
        "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    ]
    return ["java", *tuning, "-cp", f"{_fetch_jars()}/*", main_class]


def _get_jar_directory() -> Path:
    return CACHE / "kafka" / hashlib.sha256(POM.read_bytes()).hexdigest()[:12]


def _fetch_jars() -> Path:
    copy = ["mvn", "-B", "-q", "-f", POM, "dependency:copy-dependencies"]
    return ensure_cached(_get_jar_directory(), lambda partial: _run_program([*copy, f"-DoutputDirectory={partial}"]))


def _run_program(command: list[str | Path]) -> None:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{result.stdout[-2000:]}{result.stderr[-2000:]}")
