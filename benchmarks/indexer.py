"""Times the indexer between Apache Kafka and OpenSearch: `python -m benchmarks.indexer --data DIRECTORY`.

The CPU time is that of the indexer process, user and system, in all threads. Linux only.
"""

import tempfile
import time
from contextlib import closing
from pathlib import Path

import typer
from confluent_kafka import Producer

from benchmarks import inputs
from benchmarks.reporting import DataDirectory, Limit, Measurement, print_measurements
from mentionflow import Enricher
from mentionflow.kafka.ordering import ORIGIN_HEADER, RETRACTION_HEADER
from mentionflow.mention import Record, dump_json
from tests.support.kafka_broker import Broker
from tests.support.kafka_harness import Deployment
from tests.support.opensearch_server import run_opensearch
from tests.support.search_deployment import PARTITIONS, SearchDeployment
from tests.support.servers import run_server, wait_until


def run_benchmark(data_directory: Path, limit: int | None = None) -> list[Measurement]:
    """Index a backlog of enriched tweets, each with an author, a URL and a date in Twitter's format."""
    tweets = inputs.load_everyday_tweets(data_directory)[:limit]
    records = Enricher().enrich(_add_metadata(tweet, index) for index, tweet in enumerate(tweets))
    records = [record for record in records if record["enrichment"]["status"] == "enriched"]
    with (
        run_server(Broker) as broker,
        run_opensearch() as opensearch,
        tempfile.TemporaryDirectory() as directory,
        closing(Deployment(broker.address, Path(directory))) as kafka,
    ):
        deployment = SearchDeployment(kafka, opensearch)
        indexer = deployment.start_indexer(session_timeout_ms=45_000).wait_until_ready()
        producer = _produce_uncommitted(kafka, records)
        initial_cpu_seconds, start_time = indexer.get_metric("process_cpu_seconds_total"), time.monotonic()
        producer.commit_transaction()
        producer.close()
        # Each partition of both topics ends in a transaction marker, which the indexer commits only when it is idle.
        wait_until(
            lambda: indexer.check_alive() and deployment.get_lag() <= 2 * PARTITIONS, "the last commit", timeout=1800
        )
        seconds = time.monotonic() - start_time
        cpu_seconds = indexer.get_metric("process_cpu_seconds_total") - initial_cpu_seconds
        indexed_count = indexer.get_metric("mentionflow_index_records_total", outcome="indexed")
        if indexed_count != len(records):
            raise RuntimeError(f"expected {len(records):,} indexed mentions, got {indexed_count:,.0f}")
    return [
        Measurement(f"Indexer, {len(records):,} tweets, one OpenSearch node", len(records) / seconds, "posts/s"),
        Measurement("  CPU time", cpu_seconds / len(records) * 1e6, "µs/post", maximum=50),
    ]


def _produce_uncommitted(kafka: Deployment, records: list[Record]) -> Producer:
    """Write each record and its retraction, as the worker does, in a transaction that the caller must commit."""
    config = {"transactional.id": kafka.namespace, "transaction.timeout.ms": 600_000}
    producer = Producer({"bootstrap.servers": kafka.address, **config})
    producer.init_transactions()
    producer.begin_transaction()
    timestamp = int(time.time() * 1000)
    for offset, record in enumerate(records):
        origin = (ORIGIN_HEADER, f"input:0:{offset}:{timestamp}".encode())
        producer.produce(kafka.get_topic_name("enriched"), dump_json(record), record["id"], headers=[origin])
        producer.produce(kafka.get_topic_name("filtered"), None, record["id"], headers=[origin, RETRACTION_HEADER])
    producer.flush()
    return producer


def _add_metadata(tweet: Record, index: int) -> Record:
    created_at = time.strftime("%a %b %d %H:%M:%S +0000 %Y", time.gmtime(1_777_627_800 + index))
    return tweet | {"author": f"user{index}", "url": f"https://example.com/{index}", "created_at": created_at}


def main(data_directory: DataDirectory, limit: Limit = None) -> None:
    """Time the indexer."""
    print_measurements(run_benchmark(data_directory, limit))


if __name__ == "__main__":
    typer.run(main)
