"""`run --processes 2`, with the bundled model."""

import os
import re
import signal
import subprocess
from contextlib import suppress

import orjson
import pytest

from tests.support.http_client import send_request
from tests.support.kafka_harness import MENTIONFLOW, make_post
from tests.support.servers import wait_until


def is_running(pid):
    """Return False for a zombie too: in a container, PID 1 may not reap an orphan."""
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return state[:1] not in ("", "Z")


@pytest.fixture
def start_supervisor(kafka):
    child_pids = []

    def start_processes(**settings):
        parent = kafka.start_process([*MENTIONFLOW, "run", "--processes", "2"], session_timeout_ms=45_000, **settings)
        parent.wait_until_ready()
        child_pids.extend(int(pid) for pid in re.findall(r"the pid (\d+)", parent.log))
        wait_until(
            lambda: all(parent.get_metric("mentionflow_partitions", process=n) for n in "01"),
            "both processes to have partitions",
        )
        return parent, child_pids

    yield start_processes
    for pid in filter(is_running, child_pids):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def test_supervisor_aggregates_and_drains_workers(kafka, start_supervisor):
    parent, pids = start_supervisor(log_format="json", live_page=True)
    kafka.send_records(
        [*(make_post(number, "flying to London tomorrow") for number in range(100)), b"a private remark"]
    )
    parent.wait_until_delivered(101)

    assert all(parent.get_metric("mentionflow_mentions_total", process=number) > 0 for number in "01")
    assert parent.get_metric("mentionflow_entities_total", type="location") == 100
    assert parent.get("/metrics")[1].count("# TYPE mentionflow_mentions_total") == 1
    feed = orjson.loads(parent.get("/feed")[1])
    assert (feed["total"], feed["entities"][0]) == (100, {"name": "London", "type": "location", "count": 100})
    port = re.search(r"port (\d+)", parent.log)[1]
    assert '"name":"Paris"' in send_request(f"http://127.0.0.1:{port}/try", "flying to Paris tomorrow").text

    kafka.send_records(make_post(number, f"flying to London in {number} days") for number in range(100, 5000))
    assert parent.stop() == 0
    assert not any(map(is_running, pids))
    keys = [record.key for record in kafka.read_topic("enriched")]
    assert len(keys) == len(set(keys)) == kafka.sum_committed_offsets() - 1
    lines = [orjson.loads(line) for line in parent.log.splitlines()]
    assert {line["process"] for line in lines if line["message"] == "Stopped"} == {0, 1}
    assert "Dead letter" in parent.log
    assert not re.search("private remark|London", parent.log)


def test_supervisor_frozen_worker_fails_checks_and_dead_worker_stops_all(start_supervisor):
    parent, (first, second) = start_supervisor(stall_seconds=1)
    os.kill(second, signal.SIGSTOP)
    wait_until(lambda: parent.get("/healthz") == (503, "process 1: does not answer\n"), "liveness to fail")
    assert parent.get("/readyz")[0] == 503
    assert parent.get_metric("mentionflow_process_up", process="1") == 0
    os.kill(second, signal.SIGCONT)
    wait_until(
        lambda: parent.get("/healthz")[0] == 200 and parent.get_metric("mentionflow_process_up") == 2, "recovery"
    )

    os.kill(second, signal.SIGKILL)
    assert parent.wait() == 1
    assert "mentionflow: worker process 1 was ended by signal 9" in parent.log
    assert not is_running(first)


def test_supervisor_killed_leaves_no_orphan(start_supervisor):
    parent, pids = start_supervisor()
    parent.process.kill()
    wait_until(lambda: not any(map(is_running, pids)), "the workers to end")
    assert parent.log.count("Stopped") == 2


def test_supervisor_startup_failure_names_cause(kafka):
    result = kafka.run_command("run", "--processes", "2", "--languages", "xx")
    assert result.returncode == 1
    assert "no model for the language 'xx'" in result.stderr
    assert "exited with 1" in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
