"""Measures linking, a large catalog and corrections: `python -m benchmarks.linking --data DIRECTORY`."""

import csv
import statistics
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import typer

from benchmarks import inputs
from benchmarks.reporting import DataDirectory, Measurement, print_measurements
from benchmarks.timing import Subject, time_interleaved
from mentionflow import Enricher, Settings
from mentionflow.kafka.changelog import get_catalog_topic
from mentionflow.linking.catalog import CatalogEntry, fold_text
from mentionflow.linking.corrections import parse_correction
from mentionflow.ml.labels import map_entity_types
from mentionflow.pipeline import Pipeline
from mentionflow.training.corpus.document import Document
from mentionflow.training.corpus.readers import read_corpus
from mentionflow.training.evaluation.metrics import compare_to_corpus, enrich_documents, score_exact_matches
from tests.support.kafka_broker import Broker
from tests.support.kafka_harness import MENTIONFLOW, Deployment
from tests.support.servers import run_server, wait_until

CORRECTION_COUNT = 1000


def run_benchmark(data_directory: Path) -> list[Measurement]:
    """Score homonyms and corrections, and time a large catalog and a catalog update."""
    return [
        *score_homonyms("test"),
        *measure_large_catalog(data_directory),
        *measure_update_latency(),
        *measure_corrections(read_corpus(data_directory / "wnut-2016" / "test"), CORRECTION_COUNT),
    ]


def score_homonyms(split: str) -> list[Measurement]:
    """Score the disambiguation of brand names that are also common words, on the `dev` or `test` split."""
    with (inputs.FIXTURE_DIRECTORY / f"homonyms-{split}.tsv").open(encoding="utf-8") as file:
        cases = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    hits: dict[str, list[bool]] = {"yes": [], "no": []}
    for case in Enricher(catalog=inputs.FIXTURE_DIRECTORY / f"homonyms-{split}.csv").enrich(cases):
        is_linked = any(entity.get("id") == case["id"] for entity in case["enrichment"]["entities"])
        hits[case["linked"]].append(is_linked == (case["linked"] == "yes"))
    return [
        Measurement("Homonyms: accuracy", 100 * statistics.mean(hits["yes"] + hits["no"]), "%", minimum=90),
        Measurement("  brand sense linked", 100 * statistics.mean(hits["yes"]), "%"),
        Measurement("  other sense not linked", 100 * statistics.mean(hits["no"]), "%"),
    ]


def measure_large_catalog(data_directory: Path) -> list[Measurement]:
    """Measure the load time, the time per tweet and the memory that 100,000 entries add."""
    mentions = inputs.load_everyday_tweets(data_directory)
    with tempfile.TemporaryDirectory() as directory:
        path = inputs.write_catalog(data_directory, Path(directory) / "catalog.csv")
        baseline, timing = time_interleaved(
            Subject(Enricher, mentions), Subject(partial(Enricher, catalog=path), mentions)
        )
    return [
        Measurement("Catalog of 100,000: load time", timing.load_seconds - baseline.load_seconds, "s", maximum=5),
        Measurement(
            "  additional time per tweet", 100 * (baseline.throughput / timing.throughput - 1), "%", maximum=25
        ),
        Measurement("  additional memory", timing.peak_megabytes - baseline.peak_megabytes, "MB", maximum=300),
    ]


def measure_update_latency() -> list[Measurement]:
    """Time a catalog entry from the start of its push until a running worker has applied it."""
    with (
        run_server(Broker) as broker,
        tempfile.TemporaryDirectory() as directory,
        closing(Deployment(broker.address, Path(directory))) as kafka,
    ):
        worker = kafka.start_process([*MENTIONFLOW, "run"]).wait_until_ready()
        topic = get_catalog_topic(Settings(bootstrap_servers=kafka.address, namespace=kafka.namespace))
        seconds = []
        for count in range(1, 6):
            start_time = time.perf_counter()
            topic.send_changes({str(count): CatalogEntry(str(count), f"Zolpirex {count}", "product")})
            wait_until(
                lambda count=count: worker.get_metric("mentionflow_known", kind="catalog") == count,
                "the catalog update",
            )
            seconds.append(time.perf_counter() - start_time)
    return [Measurement("Latency of a pushed entry, maximum of 5", max(seconds), "s", maximum=5)]


def measure_corrections(documents: Sequence[Document], correction_count: int) -> list[Measurement]:
    """Correct the first `correction_count` documents in turn, and score the others before and after."""
    pipeline = Pipeline(Settings())
    types = map_entity_types(
        {span.label for document in documents for span in document.spans}, pipeline.entity_types, {}
    )

    def score_remaining() -> float:
        return score_exact_matches(
            compare_to_corpus(pipeline, documents[correction_count:], {}), set(types.values())
        ).f1

    before, seconds = score_remaining(), []
    for index, document in enumerate(documents[:correction_count]):
        (enrichment,) = enrich_documents(pipeline, [document])
        entities = [
            [start, end, types[label]] for start, end, label in document.spans if fold_text(document.text[start:end])
        ]
        correction = parse_correction(
            {"id": index, "content": document.text, "enrichment": enrichment, "entities": entities}
        )
        start_time = time.process_time()
        pipeline.linking_state.corrections.set_item(correction.id, correction)
        seconds.append(time.process_time() - start_time)
    after = score_remaining()
    return [
        Measurement("Remaining tweets, without corrections", before, "F1"),
        Measurement("  with corrections", after, "F1"),
        Measurement("  gain", after - before, "points", minimum=0),
        Measurement("Time to learn a correction, mean", 1000 * statistics.mean(seconds), "ms", maximum=1),
    ]


def main(data_directory: DataDirectory) -> None:
    """Measure the catalog and corrections."""
    print_measurements(run_benchmark(data_directory))


if __name__ == "__main__":
    typer.run(main)
