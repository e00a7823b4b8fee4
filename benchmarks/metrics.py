"""Measures the CPU overhead of the worker's metrics: `python -m benchmarks.metrics --data DIRECTORY`.

The overhead is below the variance of a topic-to-topic run, so it is timed separately, in CPU time. The baseline is
decoding, enrichment and serialization. It excludes the Kafka clients, so the result is an upper bound.
"""

import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import orjson
import typer
from aiokafka import ConsumerRecord
from prometheus_client import generate_latest

from benchmarks import inputs
from benchmarks.reporting import DataDirectory, Measurement, print_measurements
from mentionflow.kafka.admin import DEFAULT_MAX_MESSAGE_BYTES, get_output_topics
from mentionflow.kafka.producer import AssignmentLease
from mentionflow.linking.catalog import parse_entry
from mentionflow.mention import Mention, Record
from mentionflow.observability.lag import POLL_INTERVAL_SECONDS, LagMonitor
from mentionflow.observability.metrics import TextMetrics, WorkerMetrics
from mentionflow.pipeline import Pipeline
from mentionflow.runtime import configure_gc
from mentionflow.settings import Settings
from mentionflow.worker.routing import RecordBatch, Router
from mentionflow.worker.worker import MAX_BATCH_RECORDS
from tests.support.kafka_broker import Broker
from tests.support.kafka_harness import Deployment
from tests.support.servers import run_server

BRANDS = ("Apple", "Google", "Microsoft", "Twitter", "iPad", "iPhone", "Android", "Amazon", "Samsung")
SCRAPE_INTERVAL_SECONDS = 15
REPEAT_COUNT = 50


class CpuTimer:
    """Accumulates CPU time in `seconds`, by section name."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)

    @contextmanager
    def time_section(self, name: str) -> Iterator[None]:
        """Add the CPU time of the `with` block to the section `name`."""
        start_time = time.process_time()
        yield
        self.seconds[name] += time.process_time() - start_time


def run_benchmark(data_directory: Path) -> list[Measurement]:
    """Process the tweets once, with cold caches and a catalog of common brands."""
    mentions, metrics, timer = inputs.load_everyday_tweets(data_directory), WorkerMetrics(), CpuTimer()
    _process_mentions(mentions, metrics, timer)
    with timer.time_section("scrape"):
        for _ in range(REPEAT_COUNT):
            generate_latest(metrics.registry)
    _poll_lag(timer)
    scrape, lag = timer.seconds["scrape"] / REPEAT_COUNT, timer.seconds["lag"] / REPEAT_COUNT
    overhead = (
        timer.seconds["count"] / (timer.seconds["work"] + timer.seconds["count"])
        + scrape / SCRAPE_INTERVAL_SECONDS
        + lag / POLL_INTERVAL_SECONDS
    )
    return [
        Measurement("Processing, without Kafka", timer.seconds["work"] / len(mentions) * 1e6, "µs/post"),
        Measurement("Updating the metrics", timer.seconds["count"] / len(mentions) * 1e6, "µs/post"),
        Measurement(f"Scrape, every {SCRAPE_INTERVAL_SECONDS} s", scrape * 1000, "ms"),
        Measurement(f"Lag poll, every {POLL_INTERVAL_SECONDS} s", lag * 1000, "ms"),
        Measurement("Overhead in a saturated worker", overhead * 100, "%", maximum=3),
    ]


def _process_mentions(mentions: list[Record], metrics: WorkerMetrics, timer: CpuTimer) -> None:
    settings = Settings()
    pipeline = Pipeline(settings)
    router = Router(settings, dict.fromkeys(get_output_topics(settings), DEFAULT_MAX_MESSAGE_BYTES))
    for name in BRANDS:
        pipeline.linking_state.catalog.set_item(name, parse_entry({"id": name, "name": name, "type": "company"}))
    text_metrics = TextMetrics(pipeline, metrics.registry)
    now = int(time.time() * 1000)
    records = [ConsumerRecord("raw", 0, 0, now, 0, None, orjson.dumps(mention), None, 0, 0, ()) for mention in mentions]
    configure_gc()
    for start in range(0, len(records), MAX_BATCH_RECORDS):
        batch = RecordBatch(AssignmentLease(0), records[start : start + MAX_BATCH_RECORDS], {})
        with timer.time_section("work"):
            router.decode_batch(batch)
            state = pipeline.create_batch([item for item in batch.decoded if isinstance(item, Mention)])
            for stage in pipeline.stages:
                pipeline.run_stage(stage, state)
            results = [result for result in pipeline.iter_results(state) if isinstance(result, dict)]
            router.route_batch(batch, results)
        with timer.time_section("count"):
            for agent in ("receive", *(stage.name for stage in pipeline.stages), "publish", "observe"):
                with metrics.time_stage(agent):
                    pass
            text_metrics(state.batch, results)
            metrics.count_batch(batch)


def _poll_lag(timer: CpuTimer) -> None:
    with (
        run_server(Broker) as broker,
        tempfile.TemporaryDirectory() as directory,
        closing(Deployment(broker.address, Path(directory))) as kafka,
    ):
        kafka.create_topic("raw", partitions=6)
        kafka.sum_committed_offsets()  # Waits for the group's coordinator.
        monitor = LagMonitor(Settings(), kafka.get_topic_name("raw"), kafka.get_topic_name("workers"))
        monitor.partitions = set(range(6))
        with timer.time_section("lag"):
            for _ in range(REPEAT_COUNT):
                monitor.poll_offsets(kafka.admin)


def main(data_directory: DataDirectory) -> None:
    """Measure the overhead of the metrics."""
    print_measurements(run_benchmark(data_directory))


if __name__ == "__main__":
    typer.run(main)
