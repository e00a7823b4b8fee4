"""Times `Enricher` against the peer on one core: `python -m benchmarks.library --data DIRECTORY`."""

import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import typer

from benchmarks import inputs
from benchmarks.reporting import DataDirectory, Limit, Measurement, print_measurements
from benchmarks.timing import Subject, SupportsEnrich, time_interleaved
from mentionflow import Enricher
from mentionflow.mention import Record

# The peer gets one in ten mentions, which takes it longer than mentionflow takes for all of them.
PEER_STRIDE = 10
_PEER_BATCH_SIZE = 128
_LATENCY_SAMPLE_COUNT = 3000
_RANDOMIZED_TWEET_COUNT = 5000


def run_benchmark(data_directory: Path, limit: int | None = None) -> list[Measurement]:
    """Measure throughput and latency. The peer supports only English, and has no catalog."""
    tweets = inputs.load_everyday_tweets(data_directory)[:limit]
    reviews = inputs.load_reviews(data_directory)[:limit]
    with tempfile.TemporaryDirectory() as directory:
        catalog = inputs.write_catalog(data_directory, Path(directory) / "catalog.csv")
        return [
            *_compare_with_peer(
                "Everyday tweets",
                Subject(Enricher, tweets),
                min_speedup=25,
                variants={
                    "in batches of 100": Subject(Enricher, tweets, 100),
                    "with a catalog of 100,000": Subject(partial(Enricher, catalog=catalog), tweets),
                },
            ),
            *_compare_with_peer(
                "Brand tweets", Subject(Enricher, inputs.load_brand_tweets(data_directory)[:limit]), min_speedup=25
            ),
            *_compare_with_peer(
                "Tweets of random words",
                Subject(partial(Enricher, languages="all"), inputs.randomize_words(tweets[:_RANDOMIZED_TWEET_COUNT])),
            ),
            *_compare_with_peer("Reviews", Subject(Enricher, reviews, 200), min_speedup=25),
            *_compare_with_peer("Posts of 100 kB", Subject(Enricher, inputs.concatenate_posts(reviews), 1)),
            *_compare_languages(data_directory, tweets),
            *_measure_latency(tweets[:_LATENCY_SAMPLE_COUNT], catalog),
        ]


def load_peer() -> SupportsEnrich:
    """Create the peer. The import is local, so that only the peer's process loads spaCy."""
    from benchmarks.peer import Peer

    return Peer()


def _compare_with_peer(
    name: str, subject: Subject, min_speedup: float | None = None, variants: dict[str, Subject] | None = None
) -> list[Measurement]:
    """Time `subject`, its `variants` and the peer in one interleaved run."""
    variants = variants or {}
    sample = inputs.sample_by_length(subject.mentions, PEER_STRIDE)
    peer = Subject(load_peer, sample, min(subject.batch_size, _PEER_BATCH_SIZE))
    timing, peer_timing, *variant_timings = time_interleaved(subject, peer, *variants.values())
    measurements = [
        Measurement(f"{name} ({len(subject.mentions):,})", timing.throughput, "posts/s"),
        Measurement("  peer", peer_timing.throughput, "posts/s"),
        Measurement("  speedup", timing.throughput / peer_timing.throughput, "x", minimum=min_speedup),
    ]
    for variant, variant_timing in zip(variants, variant_timings, strict=True):
        measurements += [
            Measurement(f"  {variant}", variant_timing.throughput, "posts/s"),
            Measurement("    speedup", variant_timing.throughput / peer_timing.throughput, "x"),
        ]
    return measurements


def _compare_languages(data_directory: Path, english: list[Record]) -> list[Measurement]:
    """Time the same number of tweets in each language, so that the caches are equally cold."""
    dutch = inputs.load_dutch_tweets(data_directory)
    count = min(len(english), len(dutch))
    cases = {
        "English tweets": ("en", english, None),
        "Dutch tweets": ("nl", dutch, 70),
        "Spanish tweets": ("es", inputs.load_spanish_tweets(data_directory), 70),
        "Five languages, three enabled": ("en,nl,es", inputs.load_multilingual_tweets(data_directory), None),
    }
    subjects = [Subject(partial(Enricher, languages=codes), mentions[:count]) for codes, mentions, _ in cases.values()]
    rates = [timing.throughput for timing in time_interleaved(*subjects)]
    lengths = [statistics.fmean(len(mention["content"]) for mention in subject.mentions) for subject in subjects]
    measurements = []
    for (name, (*_, minimum)), rate, length in zip(cases.items(), rates, lengths, strict=True):
        measurements += [
            Measurement(f"{name} ({count:,})", rate, "posts/s"),
            Measurement("  relative to English, in posts", 100 * rate / rates[0], "%", minimum=minimum),
            Measurement("  relative to English, in characters", 100 * rate * length / (rates[0] * lengths[0]), "%"),
        ]
    return measurements


def _measure_latency(mentions: list[Record], catalog: Path) -> list[Measurement]:
    """Time one call for each mention. The first third of the calls is the warm-up."""
    factories: dict[str, Callable[[], SupportsEnrich]] = {
        "One tweet": Enricher,
        "One tweet, catalog of 100,000": partial(Enricher, catalog=catalog),
        "One tweet, peer": load_peer,
    }
    timings = time_interleaved(*(Subject(factory, mentions, batch_size=1) for factory in factories.values()))
    measurements = []
    for (name, factory), timing in zip(factories.items(), timings, strict=True):
        percentiles = statistics.quantiles(timing.batch_seconds[len(mentions) // 3 :], n=100)
        measurements += [
            Measurement(f"{name}: median", percentiles[49] * 1000, "ms", maximum=1 if factory is Enricher else None),
            Measurement("  p99", percentiles[98] * 1000, "ms"),
        ]
    return measurements


def main(data_directory: DataDirectory, limit: Limit = None) -> None:
    """Time the library."""
    print_measurements(run_benchmark(data_directory, limit))


if __name__ == "__main__":
    typer.run(main)
