"""Faults with exact timing, which the scenarios in tests/faults would reproduce only at random."""

import asyncio
import math
import signal
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import orjson
import pytest
from aiokafka import AIOKafkaProducer

from mentionflow.errors import MentionflowError
from mentionflow.kafka.clients import get_connection_options
from mentionflow.kafka.patches.aiokafka import guard_writes
from mentionflow.kafka.producer import AssignmentLease, ProducerRecord, open_producer
from mentionflow.observability.metrics import WorkerMetrics
from mentionflow.settings import Settings
from mentionflow.worker import checkpoint
from tests.support.kafka_broker import Broker
from tests.support.kafka_harness import FAULT_INJECTION_WORKER, Deployment, make_post
from tests.support.servers import wait_until

THREADED_WORKER = [*FAULT_INJECTION_WORKER, "--thread"]


def count_ids(kafka: Deployment) -> Counter[str]:
    return Counter(record.key.decode() for record in kafka.read_topic("enriched"))


def make_id_counts(count: int) -> Counter[str]:
    return Counter(map(str, range(count)))


def wait_until_held(gate: Path) -> None:
    wait_until(Path(f"{gate}.reached").exists, "a worker to reach the gate")


def test_worker_long_posts_use_small_batches(kafka: Deployment) -> None:
    kafka.send_records(make_post(number, "a" * 100_000) for number in range(100))
    worker = kafka.start_process()
    kafka.wait_until_caught_up()
    assert worker.get_metric("mentionflow_chunk_seconds_count") >= 10
    assert count_ids(kafka) == make_id_counts(100)


def test_worker_sigterm_drains_without_duplicates(kafka: Deployment, tmp_path: Path) -> None:
    gate = tmp_path / "gate"
    kafka.send_records([make_post("held", f"HOLD {gate}"), *map(make_post, range(3000))], partition=0)
    first = kafka.start_process(THREADED_WORKER)
    wait_until_held(gate)
    first.process.terminate()
    wait_until(lambda: "Stopping" in first.log, "the drain to begin")
    assert first.get("/readyz") == (503, "stopping\n")
    gate.touch()
    assert first.wait() == 0
    assert 0 < kafka.sum_committed_offsets() == count_ids(kafka).total() < 3000

    kafka.start_process()
    kafka.wait_until_caught_up()
    assert count_ids(kafka) == make_id_counts(3000) + Counter(["held"])


def test_worker_frozen_does_not_overwrite_later_edit(kafka: Deployment, tmp_path: Path) -> None:
    gate = tmp_path / "gate"
    kafka.send_records([make_post("edited", f"HOLD {gate}")])
    frozen = kafka.start_process(THREADED_WORKER)
    wait_until_held(gate)
    frozen.process.send_signal(signal.SIGSTOP)
    gate.touch()
    kafka.send_records([make_post("edited", "newer")])
    kafka.start_process()
    kafka.wait_until_caught_up()

    frozen.process.send_signal(signal.SIGCONT)
    wait_until(lambda: frozen.get_metric("mentionflow_rebalances_total") == 2, "the frozen worker to rejoin")
    assert frozen.stop() == 0
    assert [orjson.loads(record.value)["content"] for record in kafka.read_topic("enriched")] == [
        f"HOLD {gate}",
        "newer",
    ]


def test_producer_queued_write_is_fenced_after_lease_ends(kafka: Deployment) -> None:
    kafka.create_topic("enriched", partitions=1)
    topic = kafka.get_topic_name("enriched")

    async def write() -> None:
        async with open_producer(Settings(bootstrap_servers=kafka.address), {topic: 100_000}) as producer:
            lease = AssignmentLease(1, expires_at=math.inf)
            await asyncio.gather(*await producer.send([ProducerRecord(topic, b"id", b"first", [], None)], lease))
            lease.expires_at = 0
            futures = await producer.send([ProducerRecord(topic, b"id", b"stale", [], None)], lease)
            assert not (await asyncio.wait(futures, timeout=0.5))[0]
            lease.is_active = False
            later = await producer.send(
                [ProducerRecord(topic, b"id", b"later", [], None)], AssignmentLease(2, expires_at=math.inf)
            )
            await asyncio.gather(*futures, *later)

    asyncio.run(write())
    assert [record.value for record in kafka.read_topic("enriched")] == [b"first", b"later"]


@pytest.mark.parametrize("listener", ["SASL_PLAINTEXT", "SSL"])
def test_guard_writes_aborts_request_after_pause(kafka: Deployment, broker: Broker, listener: str) -> None:
    ends_at_attempts: list[int] = []

    async def wait_until_allowed() -> None:
        ends_at_attempts.append(kafka.sum_end_offsets("raw"))

    async def write() -> None:
        options = get_connection_options(Settings(**broker.get_secured_settings(listener)))
        async with AIOKafkaProducer(**options, enable_idempotence=True) as producer:
            guard_writes(producer, wait_until_allowed, is_allowed=lambda: len(ends_at_attempts) > 2)
            await producer.send_and_wait(kafka.get_topic_name("raw"), b"value")

    asyncio.run(write())
    assert (ends_at_attempts, kafka.sum_end_offsets("raw")) == ([0, 0, 0], 1)


def test_commit_loop_join_timeout_raises(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(checkpoint, "KAFKA_TIMEOUT_SECONDS", 0.5)
    manager = checkpoint.OffsetManager(
        SimpleNamespace(lease=AssignmentLease(1, is_active=False)), Settings(), WorkerMetrics(), str, ""
    )
    with pytest.raises(MentionflowError, match="unable to join its group"):
        asyncio.run(asyncio.wait_for(manager.run_commit_loop(), 60))


def test_worker_broken_stage_exits_without_commit_or_dead_letter(kafka: Deployment) -> None:
    kafka.send_records([make_post(1, "FAULT"), *map(make_post, range(2000))], partition=0)
    worker = kafka.start_process()
    assert worker.wait() == 1
    assert "stage 'scripted' fails systematically" in worker.log
    assert kafka.sum_committed_offsets() == 0
    assert kafka.read_topic("enriched") == kafka.read_topic("dead-letter") == []


def test_worker_sigterm_with_unresponsive_broker_exits(kafka: Deployment, broker: Broker, tmp_path: Path) -> None:
    gate = tmp_path / "gate"
    kafka.send_records([make_post("held", f"HOLD {gate}")])
    worker = kafka.start_process(THREADED_WORKER)
    wait_until_held(gate)
    with broker.freeze_process():
        gate.touch()
        assert worker.stop() == 1
    assert "mentionflow: Kafka did not answer the last commit" in worker.log
    assert "Traceback" not in worker.log
