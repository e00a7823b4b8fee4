"""Every command on every kind of secured listener, and the error for each invalid setting."""

import sys
import time
from collections.abc import Callable
from pathlib import Path

import orjson
import pytest

from mentionflow import cli
from mentionflow.kafka.clients import CONNECT_TIMEOUT_SECONDS
from tests.support.kafka_broker import LIMITED_USER, SASL_PASSWORD, Broker, make_certificate
from tests.support.kafka_harness import FRENCH, MENTIONFLOW, Deployment, make_post
from tests.support.servers import wait_until

RunCli = Callable[..., tuple[object, str]]


@pytest.fixture
def run_cli(kafka: Deployment, monkeypatch: pytest.MonkeyPatch, capfd: pytest.CaptureFixture[str]) -> RunCli:
    """Run a command in this process, which is faster, and return its exit status and its output."""

    def run_main(*arguments: str, **settings: object) -> tuple[object, str]:
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
            for name, value in ({"namespace": kafka.namespace} | settings).items():
                patch.setenv(f"MENTIONFLOW_{name.upper()}", str(value))
            patch.setattr(sys, "argv", ["mentionflow", *arguments])
            cli.main()
        return stop.value.code, "".join(capfd.readouterr()) + str(stop.value.code)

    return run_main


@pytest.mark.parametrize(
    ("listener", "mechanism"),
    [
        ("SSL", ""),
        ("MTLS", ""),
        ("SASL_SSL", "PLAIN"),
        ("SASL_SSL", "SCRAM-SHA-256"),
        ("SASL_PLAINTEXT", "SCRAM-SHA-512"),
    ],
)
def test_commands_secured_listener_connect_and_log_no_secret(
    kafka: Deployment, broker: Broker, opensearch, run_cli: RunCli, tmp_path: Path, listener: str, mechanism: str
) -> None:
    settings = broker.get_secured_settings(listener, sasl_mechanism=mechanism, opensearch_url=opensearch.url)
    processes = [kafka.start_process([*MENTIONFLOW, name], **settings) for name in ("run", "index")]
    outputs_seen = []

    def run_command(*arguments: str) -> str:
        status, output = run_cli(*arguments, **settings)
        assert status == 0, output
        outputs_seen.append(output)
        return output

    file = tmp_path / "mentions.jsonl"
    file.write_bytes(orjson.dumps(make_post(1, "this came over a secured connection")))
    run_command("send", str(file))
    kafka.send_records([b"junk"])
    kafka.wait_until_caught_up()
    assert "secured connection" in run_command("tail", "--no-follow")
    assert "Sent 1" in run_command("replay", "--force")
    run_command("catalog", "push", "--id", "z", "--name", "Zolpirex", "--type", "product")
    assert "Zolpirex" in run_command("catalog", "list")
    run_command("feedback", "--id", "c", "--text", "a blorp broke", "--entity", "blorp=gadget")
    wait_until(lambda: processes[0].get_metric("mentionflow_changes_total") == 2, "the changes")
    wait_until(lambda: processes[1].check_alive() and opensearch.get_documents(kafka.namespace), "the document")
    outputs_seen.append(kafka.run_command("reprocess", "--since", "2020-01-01", **settings).stderr)
    assert kafka.sum_end_offsets("enriched") == 2, outputs_seen[-1]
    outputs_seen += [process.get("/metrics")[1] + process.log for process in processes]
    assert SASL_PASSWORD not in "".join(outputs_seen)


WRONG_PASSWORD = "not-this-one"
NO_CLIENT_CERTIFICATE = dict.fromkeys(["ssl_certificate_location", "ssl_key_location", "ssl_key_password"], "")


@pytest.mark.parametrize(
    ("listener", "overrides", "hint"),
    [
        ("SASL_SSL", {"sasl_password": WRONG_PASSWORD}, "Invalid username or password"),
        ("SASL_SSL", {"sasl_password": WRONG_PASSWORD, "sasl_mechanism": "SCRAM-SHA-512"}, "Check --sasl-username"),
        ("SASL_PLAINTEXT", {"sasl_password": WRONG_PASSWORD}, "Invalid username or password"),
        ("SSL", {"ssl_ca_location": ""}, "Check --ssl-ca-location"),
        ("SSL", {"ssl_ca_location": "missing.pem"}, "cannot read certificates from missing.pem"),
        (
            "SSL",
            {"security_protocol": "SASL_SSL", "sasl_username": "a", "sasl_password": WRONG_PASSWORD},
            "does not use SASL",
        ),
        ("MTLS", NO_CLIENT_CERTIFICATE, "Check --ssl-certificate-location"),
        ("MTLS", {"ssl_key_password": WRONG_PASSWORD}, "needs its --ssl-key-password"),
        ("MTLS", {"ssl_key_password": ""}, "needs its --ssl-key-password"),
        ("MTLS", {"ssl_certificate_location": ""}, "--ssl-key-location needs"),
        ("MTLS", {"security_protocol": "PLAINTEXT"}, "needs --security-protocol SSL"),
    ],
)
def test_connect_wrong_setting_is_named_without_retries(
    broker: Broker, run_cli: RunCli, listener: str, overrides: dict[str, object], hint: str
) -> None:
    started_at = time.monotonic()
    status, output = run_cli("tail", "raw", "--no-follow", **broker.get_secured_settings(listener, **overrides))
    assert status != 0
    assert hint in output
    assert WRONG_PASSWORD not in output
    assert time.monotonic() - started_at < CONNECT_TIMEOUT_SECONDS


def test_connect_untrusted_or_mismatched_certificate_is_rejected(
    broker: Broker, run_cli: RunCli, tmp_path: Path
) -> None:
    untrusted = make_certificate(tmp_path / "untrusted.pem", "untrusted")
    settings = broker.get_secured_settings(
        "MTLS", ssl_certificate_location=untrusted, ssl_key_location=untrusted.with_suffix(".key")
    )
    assert "Check --ssl-certificate-location" in run_cli("tail", "raw", "--no-follow", **settings)[1]
    settings = broker.get_secured_settings("SSL")
    settings["bootstrap_servers"] = str(settings["bootstrap_servers"]).replace("127.0.0.1", "localhost")
    assert "Hostname mismatch" in run_cli("tail", "raw", "--no-follow", **settings)[1]


def test_worker_missing_permission_is_named_and_documented_set_suffices(kafka: Deployment, broker: Broker) -> None:
    def grant_and_start_worker(*permissions: tuple[str, ...]):
        for permission in permissions:
            kafka.grant_permission(*permission)
        return kafka.start_process(**broker.get_secured_settings(sasl_username=LIMITED_USER))

    def get_startup_error(*permissions: tuple[str, ...]) -> str:
        worker = grant_and_start_worker(*permissions)
        assert worker.wait() == 1
        assert "Traceback" not in worker.log
        return worker.log.splitlines()[-1]

    outputs, changelogs = ["enriched", "filtered", "dead-letter"], ["catalog", "feedback"]
    permissions = [("READ", "TOPIC", name) for name in ("raw", *changelogs)] + [
        ("WRITE", "TOPIC", name) for name in outputs
    ]
    assert f"these topics: {', '.join(map(kafka.get_topic_name, outputs + changelogs))}." in get_startup_error(
        *permissions
    )
    for name in outputs + changelogs:
        kafka.create_topic(name)
    assert kafka.get_topic_name("workers") in get_startup_error()
    grant_and_start_worker(("READ", "GROUP", "workers"))
    kafka.send_records([make_post(1), make_post(2, FRENCH), b"junk"])
    kafka.wait_until_caught_up()
    assert kafka.sum_end_offsets(*outputs) == 5  # Two of them are retractions.
