"""The fault scenarios. Each starts its processes and injects its faults, and `runner` audits the result."""

import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tests.support.kafka_broker import LIMITED_USER, Node
from tests.support.kafka_harness import WorkerProcess

from .scenario_run import INDEX, INDEXED, SESSION_TIMEOUT_SECONDS, ScenarioRun


def kill_worker(run: ScenarioRun) -> None:
    kill_count = 20 if run.is_full else 2
    for _ in range(kill_count):
        worker = run.start_process()
        run.wait_until_busy(1 / (kill_count + 1), after_restart=True)
        run.stop_supervising(worker).kill()
    run.start_process()


def terminate_worker(run: ScenarioRun) -> None:
    stop_count, seconds = 5 if run.is_full else 1, []
    for _ in range(stop_count):
        worker = run.start_process()
        run.wait_until_busy(1 / (stop_count + 1), after_restart=True)
        seconds.append(run.terminate_process(worker))
    run.notes.append(f"slowest exit {max(seconds):.1f} s")
    if max(seconds) >= 10:
        run.problems.append("a worker took 10 s or more to stop")
    run.start_process()


def add_and_remove_workers(run: ScenarioRun) -> None:
    workers = [run.start_process().wait_until_ready()]
    for _ in range(2):
        workers.append(worker := run.start_process())
        # Sent any sooner, the load would be gone before the worker has loaded its models.
        for line, fraction in (("Caught up", 0.15), ("Reading", 0.15), ("Joined the group", 0)):
            run.wait_until(lambda worker=worker, line=line: line in worker.log, "a worker to join")
            run.load.send(int(fraction * run.load.count))
        run.backlogs.append(run.get_backlog())
    for worker in workers[:2]:
        run.wait_until_busy(0.2)
        run.terminate_process(worker)


def freeze_worker(run: ScenarioRun) -> None:
    """The other worker takes over and publishes later edits, which the first must not overwrite when it resumes."""
    workers = [run.start_process(), run.start_process()]
    freeze_count = 4 if run.is_full else 1
    for index in range(freeze_count):
        run.wait_until(
            lambda: [worker.get_metric("mentionflow_partitions") for worker in workers] == [3, 3], "an even assignment"
        )
        paused, other = workers[index % 2], workers[1 - index % 2]
        run.wait_until_busy(0.6 / freeze_count)
        with paused.freeze_process():
            run.load.send(int(run.load.count * 0.3 / freeze_count))
            run.wait_until(
                lambda other=other: other.get_metric("mentionflow_partitions") == 6, "the other to take over"
            )
            run.wait_for_commit("workers", run.load.sent_count)
    run.wait_until(
        lambda: [worker.get_metric("mentionflow_partitions") for worker in workers] == [3, 3], "an even assignment"
    )


def block_stage(run: ScenarioRun) -> None:
    """Block a stage for longer than the session timeout: in a thread, and then on the event loop."""
    pause_file = run.kafka.log_directory / "pause_file"
    for fraction, options in ((0.1, ["--thread"]), (0.8, [])):
        worker = run.start_process(run.build_slow_command("--pause", str(pause_file), *options))
        run.wait_until_busy(fraction, after_restart=True)
        pause_file.touch()
        time.sleep(SESSION_TIMEOUT_SECONDS + 2)
        pause_file.unlink()
        run.wait_for_commit("workers", run.load.sent_count)
        assert worker.get_metric("mentionflow_rebalances_total") == 1, "the worker lost its partitions"
        if options:
            run.terminate_process(worker)


def deny_writes(run: ScenarioRun) -> None:
    """Deny the Write permission. The error is permanent, so the worker exits until it is granted again."""
    kafka = run.kafka
    kafka.grant_permission("ALL")
    kafka.grant_permission("ALL", "GROUP")
    worker = run.start_process(**run.servers.broker.get_secured_settings("SASL_PLAINTEXT", sasl_username=LIMITED_USER))
    run.wait_until_busy(0.6)
    deny_acl = kafka.grant_permission("WRITE", suffix="enriched", permission="DENY")
    run.load.send(run.load.count // 5)
    run.wait_until(lambda: run.restart_count >= (2 if run.is_full else 1), "the worker to exit")
    kafka.admin.delete_acls([deny_acl])
    assert re.search(rf"{kafka.get_topic_name('enriched')}\[\d\] refused a write", worker.log), "the topic is not named"


def restart_broker(run: ScenarioRun) -> None:
    broker, worker = run.servers.broker, run.start_process()
    run.wait_until_busy(0.6)
    broker.kill()
    try:
        run.wait_until(lambda: worker.get("/readyz")[0] == 503, "readiness to fail")
        assert worker.get("/healthz")[0] == 200, "an outage of Kafka is no reason to restart the worker"
    finally:
        broker.start()


def kill_leader(run: ScenarioRun) -> None:
    """Kill the node that leads a third of each topic's partitions and coordinates the group."""
    run.start_process().wait_until_ready()
    (created,) = run.kafka.admin.describe_topics([run.kafka.get_topic_name("catalog")])
    assert len(created["partitions"][0]["replica_nodes"]) == 3, "the worker's topics lack the cluster's replication"
    failed_node = _find_coordinator(run)
    run.wait_until_busy(0.6)
    failed_node.kill()
    try:
        run.load.send(run.load.count // 5)
        run.wait_for_commit("workers", run.load.sent_count)
    finally:
        failed_node.start()


def kill_replica(run: ScenarioRun) -> None:
    """With min.insync.replicas=3, the enriched topic rejects every write while one node is down."""
    run.kafka.configure_topic("enriched", min_insync_replicas=3)
    worker = run.start_process().wait_until_ready()
    failed_node = next(node for node in run.servers.cluster if node is not _find_coordinator(run))
    run.wait_until_busy(0.6)
    failed_node.kill()
    try:
        run.load.send(run.load.count // 5)
        run.wait_until(lambda: "NotEnoughReplicas" in worker.log, "the topic to refuse a write")
        assert run.get_backlog() > 0, "refused records were committed"
    finally:
        failed_node.start()


def kill_indexer(run: ScenarioRun) -> None:
    """The output topics use LogAppendTime, so their timestamps say nothing about the order of a post's versions."""
    for suffix in INDEXED:
        run.kafka.configure_topic(suffix, message_timestamp_type="LogAppendTime")
    _fill_output(run)
    kill_count = 5 if run.is_full else 1
    for _ in range(kill_count):
        indexer = _start_indexer_under_load(run, 1 / kill_count)
        run.stop_supervising(indexer).kill()
    run.start_process(INDEX, opensearch_url=run.servers.opensearch.url)


def kill_opensearch(run: ScenarioRun) -> None:
    _fill_output(run)
    _start_indexer_under_load(run, 1)
    run.servers.opensearch.kill()
    run.servers.opensearch.start()


def run_soak_test(run: ScenarioRun) -> None:
    """Start with the whole load as backlog, throttle the output halfway, and compare the peak memory."""
    count = run.load.count
    run.load.send()
    worker = run.start_process(session_timeout_ms=45_000)

    def run_until_fraction(fraction: float) -> float:
        def get_delivered_count() -> float:
            time.sleep(0.5)
            return worker.get_metric("mentionflow_mentions_total")

        run.wait_until(
            lambda: get_delivered_count() >= min(1, fraction) * count,
            f"{fraction:.0%} of the soak",
            get_delivered_count,
        )
        return int(re.findall(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{worker.process.pid}/status").read_text())[0]) / 976.56

    warm_memory_mb = run_until_fraction(0.2)
    run_until_fraction(0.5)
    with run.servers.broker.throttle_writes("mentionflow", 2_000_000):
        run.backlogs.append(run.get_backlog())
        started, before = time.monotonic(), worker.get_metric("mentionflow_mentions_total")
        run_until_fraction(before / count + 0.01)
        rate = (worker.get_metric("mentionflow_mentions_total") - before) / (time.monotonic() - started)
    peak_memory_mb = run_until_fraction(1)
    run.notes.append(f"peak memory {warm_memory_mb:.0f} MB at 20%, {peak_memory_mb:.0f} MB at the end")
    run.notes.append(f"throttled to {rate:,.0f} records/s")
    if peak_memory_mb > 1.1 * warm_memory_mb:
        run.problems.append("memory grew by more than 10% after the warm-up")


def _find_coordinator(run: ScenarioRun) -> Node:
    (offsets,) = run.kafka.admin.describe_topics(["__consumer_offsets"])
    return next(node for node in run.servers.cluster if node.node_id == offsets["partitions"][0]["leader_id"])


def _fill_output(run: ScenarioRun) -> None:
    """Enrich the whole load with one SIGKILL, so that the output has duplicates."""
    worker = run.start_process()
    run.wait_until_busy(0.7)
    run.stop_supervising(worker).kill()
    run.start_process()
    run.finish_load()


def _start_indexer_under_load(run: ScenarioRun, fraction: float) -> WorkerProcess:
    indexer, end = (
        run.start_process(INDEX, opensearch_url=run.servers.opensearch.url),
        run.kafka.sum_end_offsets(*INDEXED),
    )
    run.wait_for_partial_progress(
        lambda: indexer.get_metric("mentionflow_index_records_total"),
        lambda: end - run.kafka.sum_committed_offsets("indexers"),
        fraction * run.load.count,
    )
    return indexer


class Scenario(NamedTuple):
    inject_faults: Callable[[ScenarioRun], None]
    may_repeat: bool = True
    on_cluster: bool = False
    indexes: bool = False
    records: int = 200_000


SCENARIOS = {
    "sigkill": Scenario(kill_worker),
    "sigterm": Scenario(terminate_worker, may_repeat=False),
    "join-and-leave": Scenario(add_and_remove_workers, may_repeat=False),
    "frozen-worker": Scenario(freeze_worker),
    "slow-stage": Scenario(block_stage, may_repeat=False),
    "write-denied": Scenario(deny_writes),
    "broker-restart": Scenario(restart_broker),
    "indexer-killed": Scenario(kill_indexer, indexes=True),
    "opensearch-killed": Scenario(kill_opensearch, indexes=True),
    "leader-lost": Scenario(kill_leader, on_cluster=True),
    "too-few-replicas": Scenario(kill_replica, on_cluster=True),
    "soak": Scenario(run_soak_test, may_repeat=False, records=5_000_000),
}
FAULTS = [name for name in SCENARIOS if name != "soak"]
