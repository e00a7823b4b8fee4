"""A worker's startup errors, readiness and metrics."""

import socket
from pathlib import Path

import pytest

from tests.support.kafka_harness import (
    FAULT_INJECTION_WORKER,
    FRENCH,
    Deployment,
    WorkerProcess,
    build_environment,
    make_post,
)
from tests.support.servers import wait_until


def test_worker_metrics_count_delivered_records(kafka: Deployment) -> None:
    kafka.send_records([make_post(1), make_post(2), make_post(3, FRENCH), {"id": 1, "deleted": True}, b"[]"])
    worker = kafka.start_process(partitions=2).wait_until_ready()
    assert len(kafka.admin.describe_topics([kafka.get_topic_name("enriched")])[0]["partitions"]) == 2
    kafka.wait_until_caught_up()

    outcomes = {"enriched": 2, "filtered": 1, "deleted": 1, "dead-letter": 1}
    assert {name: worker.get_metric("mentionflow_mentions_total", outcome=name) for name in outcomes} == outcomes
    for agent in ("receive", "language", "scripted", "publish"):
        assert worker.get_metric("mentionflow_stage_seconds_total", stage=agent) > 0
    assert worker.get_metric("mentionflow_partitions") == 3
    assert worker.get_metric("mentionflow_dead_letters_total", cause="not-an-object") == 1
    assert (
        worker.get_metric("mentionflow_chunk_records_sum") == worker.get_metric("mentionflow_delay_seconds_count") == 5
    )
    no_lag = f'mentionflow_lag{{partition="0",topic="{kafka.get_topic_name("raw")}"}} 0.0'
    wait_until(lambda: no_lag in worker.get("/metrics")[1], "the lag to be read")
    assert worker.get("/healthz") == worker.get("/readyz?probe=1") == (200, "ok\n")
    assert worker.get("/")[0] == worker.get("/feed")[0] == 404
    assert "on 127.0.0.1 port" in worker.log


def test_worker_without_partition_is_ready(kafka: Deployment) -> None:
    kafka.create_topic("narrow", partitions=1)
    workers = [kafka.start_process(input_topic=kafka.get_topic_name("narrow")) for _ in range(2)]
    wait_until(lambda: any("on standby" in worker.log for worker in workers), "one worker to stand by")
    assert [worker.wait_until_ready().stop() for worker in workers] == [0, 0]


def test_worker_missing_topics_are_listed_if_creation_disabled(kafka: Deployment) -> None:
    worker = kafka.start_process(create_topics=False)
    assert worker.wait() == 1
    missing = map(kafka.get_topic_name, ["enriched", "filtered", "dead-letter", "catalog", "feedback"])
    assert f"missing topics: {', '.join(missing)}." in worker.log


def test_worker_rejected_session_timeout_is_named(kafka: Deployment) -> None:
    worker = kafka.start_process(session_timeout_ms=500)
    assert worker.wait() == 1
    assert "InvalidSessionTimeout" in worker.log.splitlines()[-1]
    assert "Traceback" not in worker.log


@pytest.mark.parametrize("busy_port", [True, False])
def test_worker_busy_port_or_unreachable_broker_is_named(tmp_path: Path, busy_port: bool) -> None:
    with socket.socket() as bound_socket, socket.create_server(("127.0.0.1", 0)) as busy:
        bound_socket.bind(("127.0.0.1", 0))  # It refuses connections, because it never listens.
        address = f"127.0.0.1:{bound_socket.getsockname()[1]}"
        port = busy.getsockname()[1] if busy_port else 0
        worker = WorkerProcess(
            FAULT_INJECTION_WORKER, build_environment(bootstrap_servers=address, http_port=port), tmp_path / "log"
        )
        assert worker.wait() == 1
    expected = f"cannot serve on 127.0.0.1:{port}" if busy_port else f"cannot connect to Kafka at {address}"
    assert f"mentionflow: {expected}" in worker.log
    assert "Traceback" not in worker.log
