"""Lag, liveness and readiness: during a stall and an outage."""

import pytest

from tests.support.kafka_harness import FAULT_INJECTION_WORKER, make_post
from tests.support.servers import wait_until


@pytest.mark.parametrize("flags", [[], ["--thread"]], ids=["blocked loop", "blocked thread"])
def test_worker_stall_reports_lag_and_fails_liveness(kafka, tmp_path, flags):
    gate = tmp_path / "gate"
    worker = kafka.start_process(
        [*FAULT_INJECTION_WORKER, *flags], stall_seconds=1, session_timeout_ms=45_000
    ).wait_until_ready()
    kafka.send_records([make_post("held", f"HOLD {gate}")])
    wait_until((tmp_path / "gate.reached").exists, "the stall")
    kafka.send_records(make_post(number) for number in range(3000))

    wait_until(lambda: worker.get_metric("mentionflow_lag") == 3001, "the lag to include what came during the stall")
    wait_until(lambda: worker.get("/healthz")[0] == 503, "liveness to fail")
    gate.touch()
    wait_until(lambda: worker.get_metric("mentionflow_lag") == 0 and worker.get("/healthz")[0] == 200, "the recovery")


def test_worker_broker_outage_fails_readiness_only(broker, kafka, tmp_path):
    gate = tmp_path / "gate"
    worker = kafka.start_process([*FAULT_INJECTION_WORKER, "--thread"], stall_seconds=4).wait_until_ready()
    kafka.send_records([make_post("held", f"HOLD {gate}")])
    wait_until((tmp_path / "gate.reached").exists, "the worker to have work")
    with broker.freeze_process():
        gate.touch()
        wait_until(lambda: worker.get("/readyz")[0] == 503, "readiness to fail")
        assert worker.get("/healthz") == (200, "ok\n")
    worker.wait_until_ready()
    kafka.wait_until_caught_up()
