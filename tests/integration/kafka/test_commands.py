"""`send`, `run`, `tail` and `demo` as a user runs them, with the bundled model."""

import subprocess
import sys
from pathlib import Path

import orjson
import pytest

from tests.support.kafka_harness import MENTIONFLOW, Deployment, build_environment, make_post
from tests.support.servers import find_free_port

SAMPLES = Path(__file__).parents[3] / "worker" / "mentionflow" / "cli" / "samples.jsonl"


def run_tail(kafka: Deployment, *arguments: str) -> list[dict]:
    result = kafka.run_command("tail", *arguments)
    assert result.returncode == 0, result.stderr
    return [orjson.loads(line) for line in result.stdout.splitlines()]


def remove_confidences(value: object) -> object:
    """Return `value` without confidences, whose rounding may differ between batches."""
    if isinstance(value, dict):
        return {key: remove_confidences(item) for key, item in value.items() if key != "confidence"}
    return list(map(remove_confidences, value)) if isinstance(value, list) else value


def test_worker_output_equals_library_output(kafka: Deployment, enricher) -> None:
    worker = kafka.start_process([*MENTIONFLOW, "run"]).wait_until_ready()
    assert kafka.run_command("send", str(SAMPLES)).returncode == 0
    kafka.wait_until_caught_up()
    assert worker.stop() == 0

    expected = enricher.enrich([orjson.loads(line) for line in SAMPLES.read_bytes().splitlines()])
    for status in ("enriched", "filtered"):
        expected_records = {record["id"]: record for record in expected if record["enrichment"]["status"] == status}
        actual = {record["id"]: record for record in run_tail(kafka, status, "--no-follow")}
        assert expected_records
        assert remove_confidences(actual) == remove_confidences(expected_records)


def test_send_invalid_lines_are_reported_and_rest_sent_unchanged(kafka: Deployment) -> None:
    kafka.create_topic("small", max_bytes=20_000)
    valid_lines = ['{"id": 123456789012345678901234567890,  "content": "a"}', '{"id": "b", "deleted": true}']
    lines = [valid_lines[0], "not JSON", orjson.dumps(make_post("long", "a" * 30_000)).decode(), valid_lines[1]]
    result = kafka.run_command("send", "-", stdin="\n".join(lines), input_topic=kafka.get_topic_name("small"))

    assert result.returncode == 1
    assert "line 2: not valid JSON" in result.stderr
    assert "line 3: too large" in result.stderr
    sent = {record.key: record.value.decode() for record in kafka.read_topic("small")}
    assert sent == {b"123456789012345678901234567890": valid_lines[0], b"b": '{"id":"b","deleted":true}'}


SEND_TO_STOPPED_BROKER_SCRIPT = """
from contextlib import ExitStack
from mentionflow import MentionflowError
from mentionflow.settings import Settings
from mentionflow.cli.demo import run_embedded_broker
from mentionflow.kafka import producer

with ExitStack() as broker:
    address = broker.enter_context(run_embedded_broker(["topic"]))
    with producer.open_sender(Settings(bootstrap_servers=address), "topic", 10_000) as send:
        assert send([("id", b"{}")]) == [None]
        broker.close()
        producer.KAFKA_TIMEOUT_SECONDS = 1
        try:
            send([("id", b"{}")])
        except MentionflowError as error:
            print(error)
"""


def test_sender_stopped_broker_reports_one_error() -> None:
    command = [sys.executable, "-c", SEND_TO_STOPPED_BROKER_SCRIPT]
    result = subprocess.run(command, env=build_environment(), capture_output=True, text=True, timeout=120)
    assert (result.stdout.endswith("has accepted no write for 1 s\n"), result.stderr) == (True, "")


def test_tail_formats_tombstones_and_dead_letters(kafka: Deployment) -> None:
    kafka.send_records([{"id": "gone", "deleted": True}, b"\x1b[2Jnot JSON"])
    kafka.start_process()
    kafka.wait_until_caught_up()

    assert run_tail(kafka, "--from-beginning", "-n", "1") == [{"id": "gone", "deleted": True}]
    [letter] = run_tail(kafka, "dead-letter", "--no-follow")
    assert (letter["error"]["cause"], letter["value"]) == ("invalid-json", "\x1b[2Jnot JSON")


@pytest.mark.parametrize("topic", ["raw", "dead-letter"])
def test_tail_terminal_output_has_no_escape_codes(kafka: Deployment, topic: str, monkeypatch) -> None:
    kafka.send_records([b"\x1b[2Jnot JSON"])
    kafka.start_process()
    kafka.wait_until_caught_up()
    monkeypatch.setenv("FORCE_COLOR", "1")
    output = kafka.run_command("tail", topic, "--no-follow").stdout
    assert " [2Jnot JSON" in output


def test_tail_missing_topic_error_names_it(kafka: Deployment) -> None:
    result = kafka.run_command("tail")
    assert result.returncode == 1
    assert f"there is no topic {kafka.get_topic_name('enriched')}" in result.stderr


def test_demo_shows_all_samples_and_ignores_cluster_settings(tmp_path: Path) -> None:
    cluster_settings = {"bootstrap_servers": f"127.0.0.1:{find_free_port()}", "security_protocol": "SASL_SSL"}
    variables = build_environment(
        **cluster_settings, sasl_username="user", sasl_password="password", ssl_certificate_location="a.pem"
    )
    result = subprocess.run(
        [*MENTIONFLOW, "demo"], env=variables, cwd=tmp_path, capture_output=True, encoding="utf-8", timeout=300
    )
    assert (result.returncode, result.stderr) == (0, "")
    headings = {line.split()[0] for line in result.stdout.splitlines() if line[:1].isdigit()}
    assert headings == {orjson.loads(line)["id"] for line in SAMPLES.read_bytes().splitlines()}
    assert "filtered" in result.stdout
    assert "LOCATION]" in result.stdout
    assert list(tmp_path.iterdir()) == []
