"""Times the worker from topic to topic on Apache Kafka: `python -m benchmarks.worker {peer,scaling} --data DIRECTORY`.

Each run starts new processes, so their caches are cold. Linux only.
"""

import os
import statistics
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import orjson
import typer
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaException, Producer, TopicPartition

from benchmarks import inputs
from benchmarks.library import PEER_STRIDE
from benchmarks.reporting import DataDirectory, Limit, Measurement, RoundCount, print_measurements
from benchmarks.timing import read_peak_megabytes
from mentionflow.mention import Record
from tests.support.kafka_broker import Broker
from tests.support.kafka_harness import MENTIONFLOW, Deployment, WorkerProcess
from tests.support.servers import run_server, wait_until

WORKER_COMMAND = [*MENTIONFLOW, "run"]
PEER_COMMAND = [sys.executable, "-m", "benchmarks.peer"]
PARTITION_COUNT = 6
ROUND_COUNT = 3
OUTPUT_SUFFIXES = ("enriched", "filtered", "dead-letter")
_IDLE_TIMEOUT_SECONDS = 120

app = typer.Typer(add_completion=False)


class RunningWorker(NamedTuple):
    """A worker or peer process that has joined its consumer group."""

    kafka: Deployment
    worker: WorkerProcess
    startup_seconds: float


class Arrival(NamedTuple):
    """The timestamp of an output record and the time at which it was read, in Unix seconds."""

    sent_at: float
    received_at: float


def run_benchmark(data_directory: Path, limit: int | None = None, round_count: int = ROUND_COUNT) -> list[Measurement]:
    """Time a backlog of tweets and one of reviews, and then the latency at half the tweets' throughput.

    The worker and the peer are pinned to one core. The broker, the producer and the consumer share the other cores.
    """
    tweets, reviews = inputs.load_everyday_tweets(data_directory)[:limit], inputs.load_reviews(data_directory)[:limit]
    with _reserve_core() as core, run_server(Broker) as broker:
        _warm_up_broker(broker.address, tweets, {core})
        measurements = _compare_with_peer("tweets", tweets, broker.address, core, round_count, min_speedup=20)
        measurements += _compare_with_peer("reviews", reviews, broker.address, core, round_count)
        with start_worker(WORKER_COMMAND, broker.address, {core}) as (kafka, _, _):
            percentiles = statistics.quantiles(_measure_latencies(kafka, tweets, measurements[0].value / 2), n=100)
    return [
        *measurements,
        Measurement("Latency at half load: median", percentiles[49] * 1000, "ms"),
        Measurement("  p99", percentiles[98] * 1000, "ms", maximum=250),
    ]


def measure_scaling(data_directory: Path, limit: int | None, round_count: int) -> list[Measurement]:
    """Compare `--processes 1` with `--processes 2`, with no process pinned.

    With fewer than four cores the second process competes with the broker and the consumer, so the CPU time per
    mention is reported too.
    """
    tweets = inputs.load_everyday_tweets(data_directory)[:limit]
    with run_server(Broker) as broker:
        _warm_up_broker(broker.address, tweets, os.sched_getaffinity(0))
        rounds = [
            [*_measure_processes(1, broker.address, tweets), *_measure_processes(2, broker.address, tweets)]
            for _ in range(round_count)
        ]
    medians = _compute_medians(rounds)
    serial, parallel = (measurement.value for measurement in medians if measurement.unit == "posts/s")
    return [*medians, Measurement("Speedup of 2 processes", parallel / serial, "x")]


@contextmanager
def start_worker(command: list[str], address: str, cores: Collection[int]) -> Iterator[RunningWorker]:
    """Run `command` on `cores`, with new topics on the broker at `address`, and wait until it is ready."""
    with tempfile.TemporaryDirectory() as directory, closing(Deployment(address, Path(directory))) as kafka:
        for suffix in ("raw", *OUTPUT_SUFFIXES):
            kafka.create_topic(suffix, PARTITION_COUNT)
        start_time = time.monotonic()
        taskset = ["taskset", "--cpu-list", ",".join(map(str, cores))]
        worker = kafka.start_process([*taskset, *command], session_timeout_ms=45_000)
        if command == PEER_COMMAND:
            wait_until(lambda: worker.check_alive() and "Joined the group" in worker.log, "the peer to join its group")
        else:
            worker.wait_until_ready()
        startup_seconds = time.monotonic() - start_time
        time.sleep(1)  # The consumer has not fetched its offsets yet.
        yield RunningWorker(kafka, worker, startup_seconds)


def measure_throughput(kafka: Deployment, mentions: list[Record]) -> float:
    """Return the mentions per second for a backlog. It is one transaction, so the time to produce it is excluded."""
    producer = Producer({"bootstrap.servers": kafka.address, "transactional.id": kafka.namespace})
    producer.init_transactions()
    producer.begin_transaction()
    for mention in mentions:
        producer.produce(kafka.get_topic_name("raw"), orjson.dumps(mention), mention["id"])
    producer.flush()
    with _open_output_consumer(kafka) as consumer:
        start_time = time.time()
        producer.commit_transaction()
        return len(mentions) / (_collect_arrivals(consumer, len(mentions))[-1].received_at - start_time)


def _warm_up_broker(address: str, mentions: list[Record], cores: Collection[int]) -> None:
    """Process one untimed backlog, during which the broker's JIT compiler runs."""
    with start_worker(WORKER_COMMAND, address, cores) as (kafka, _, _):
        measure_throughput(kafka, mentions)


def _compare_with_peer(
    name: str, mentions: list[Record], address: str, core: int, round_count: int, min_speedup: float | None = None
) -> list[Measurement]:
    rounds = []
    for _ in range(round_count):
        with start_worker(WORKER_COMMAND, address, {core}) as (kafka, worker, startup_seconds):
            throughput = measure_throughput(kafka, mentions)
            megabytes = read_peak_megabytes(worker.process.pid)
        with start_worker(PEER_COMMAND, address, {core}) as (kafka, _, _):
            peer_throughput = measure_throughput(kafka, inputs.sample_by_length(mentions, PEER_STRIDE))
        rounds.append(
            [
                Measurement(f"Topic to topic, {len(mentions):,} {name}", throughput, "posts/s"),
                Measurement("  peer", peer_throughput, "posts/s"),
                Measurement("  speedup", throughput / peer_throughput, "x", minimum=min_speedup),
                Measurement("  start-up", startup_seconds, "s", maximum=5),
                Measurement("  peak resident memory", megabytes, "MB", maximum=500),
            ]
        )
    return _compute_medians(rounds)


def _measure_processes(process_count: int, address: str, mentions: list[Record]) -> list[Measurement]:
    command = [*WORKER_COMMAND, "--processes", str(process_count)]
    with start_worker(command, address, os.sched_getaffinity(0)) as (kafka, worker, _):
        labels = {"process": "0"} if process_count > 1 else {}
        wait_until(
            lambda: worker.get_metric("mentionflow_partitions", **labels) == PARTITION_COUNT / process_count,
            "an even partition assignment",
        )
        worker.wait_until_ready()
        time.sleep(1)  # The consumers have not fetched their offsets yet.
        initial_cpu_seconds = worker.get_metric("process_cpu_seconds_total")
        throughput = measure_throughput(kafka, mentions)
        cpu_seconds = worker.get_metric("process_cpu_seconds_total") - initial_cpu_seconds
        megabytes = worker.get_metric("process_resident_memory_bytes") / process_count / 1e6
        worker.stop()
        record_size = statistics.fmean(len(record.value) for record in kafka.read_topic("enriched") if record.value)
    return [
        Measurement(f"--processes {process_count}, {len(mentions):,} tweets", throughput, "posts/s"),
        Measurement("  CPU time", cpu_seconds / len(mentions) * 1e6, "µs/post"),
        Measurement("  resident memory per process", megabytes, "MB"),
        Measurement("  mean size of an enriched record", record_size, "bytes"),
    ]


def _compute_medians(rounds: list[list[Measurement]]) -> list[Measurement]:
    return [
        samples[0]._replace(value=statistics.median(sample.value for sample in samples))
        for samples in zip(*rounds, strict=True)
    ]


@contextmanager
def _reserve_core() -> Iterator[int]:
    """Yield a core, and remove it from the affinity of this process and of the broker that it starts."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores - {max(cores)} or cores)
    try:
        yield max(cores)
    finally:
        os.sched_setaffinity(0, cores)


def _measure_latencies(kafka: Deployment, mentions: list[Record], rate: float) -> list[float]:
    """Return each mention's latency in seconds. It starts at the scheduled send time, to avoid coordinated omission."""
    topic = kafka.get_topic_name("raw")
    producer = Producer({"bootstrap.servers": kafka.address})
    producer.list_topics(topic)
    with _open_output_consumer(kafka) as consumer:
        start_time = time.time()
        schedule = deque((start_time + index / rate, mention) for index, mention in enumerate(mentions))

        def send_due_mentions() -> None:
            while schedule and schedule[0][0] <= time.time():
                send_time, mention = schedule.popleft()
                producer.produce(topic, orjson.dumps(mention), mention["id"], timestamp=int(send_time * 1000))

        arrivals = _collect_arrivals(consumer, len(mentions), before_poll=send_due_mentions)
    producer.flush()
    return [arrival.received_at - arrival.sent_at for arrival in arrivals]


@contextmanager
def _open_output_consumer(kafka: Deployment) -> Iterator[Consumer]:
    config = {
        "bootstrap.servers": kafka.address,
        "group.id": kafka.get_topic_name("audit"),
        "enable.auto.commit": False,
        "fetch.wait.max.ms": 20,
        "fetch.queue.backoff.ms": 10,
    }
    with closing(Consumer(config)) as consumer:
        topics = [kafka.get_topic_name(suffix) for suffix in OUTPUT_SUFFIXES]
        consumer.assign(
            [TopicPartition(topic, index, OFFSET_BEGINNING) for topic in topics for index in range(PARTITION_COUNT)]
        )
        consumer.poll(1)  # Connects before the timer starts.
        yield consumer


def _collect_arrivals(consumer: Consumer, count: int, before_poll: Callable[[], None] = lambda: None) -> list[Arrival]:
    """Consume until `count` distinct keys have a result. A retraction is not a result."""
    arrivals: dict[bytes | None, Arrival] = {}
    received_at = time.time()
    while len(arrivals) < count:
        before_poll()
        for message in consumer.consume(1000, timeout=0.002):
            if message.error():
                raise KafkaException(message.error())
            if message.value() is not None:
                received_at = time.time()
                arrivals.setdefault(message.key(), Arrival(message.timestamp()[1] / 1000, received_at))
        if time.time() - received_at > _IDLE_TIMEOUT_SECONDS:
            raise TimeoutError(f"no output for {_IDLE_TIMEOUT_SECONDS} s, after {len(arrivals):,} of {count:,} records")
    return list(arrivals.values())


@app.command("peer")
def report_peer(data_directory: DataDirectory, limit: Limit = None, round_count: RoundCount = ROUND_COUNT) -> None:
    """Time the worker against the peer."""
    print_measurements(run_benchmark(data_directory, limit, round_count))


@app.command("scaling")
def report_scaling(data_directory: DataDirectory, limit: Limit = None, round_count: RoundCount = ROUND_COUNT) -> None:
    """Time one worker process against two."""
    print_measurements(measure_scaling(data_directory, limit, round_count))


if __name__ == "__main__":
    app()
