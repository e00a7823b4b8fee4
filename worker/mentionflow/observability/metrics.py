"""The worker's Prometheus metrics of records, timing, languages, words and entities.

They are updated once per batch, and no label value comes from a post.
"""

import collections
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from typing import Protocol

import numpy as np
import xxhash
from aiokafka import ConsumerRecord
from numpy.typing import NDArray
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Info,
    ProcessCollector,
    disable_created_metrics,
)
from prometheus_client.core import HistogramMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from mentionflow.batch import Batch, LanguageBatch
from mentionflow.linking.loading import LinkingState
from mentionflow.mention import Record
from mentionflow.ml.lexicon import OOV_INDEX, Lexicon
from mentionflow.ml.model import Model
from mentionflow.pipeline import Pipeline
from mentionflow.text.vocabulary import Word

_OUTCOMES = ("enriched", "filtered", "deleted", "skipped", "dead-letter")
_LATENCY_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
_DELAY_BUCKETS = (*_LATENCY_BUCKETS, 300, 1800, 10_800, 86_400)
_SIZE_BUCKETS = (1, 2, 5, 10, 25, 50, 100, 250, 500)


class DeliveredBatch(Protocol):
    """The attributes of a worker's batch that are counted."""

    @property
    def records(self) -> Sequence[ConsumerRecord]:
        """The input records."""

    @property
    def fetched_at(self) -> float:
        """The `time.monotonic` of the fetch."""

    @property
    def outcome_counts(self) -> Mapping[tuple[str, str], int]:
        """The number of records by outcome and cause."""


class ArrayHistogram(Collector):
    """A histogram that observes an array at a time. prometheus-client's own takes a lock for each value."""

    def __init__(self, name: str, documentation: str, bounds: Sequence[float]) -> None:
        self._name = name
        self._documentation = documentation
        self._bounds = np.array([*bounds, np.inf])
        # Replaced as a whole, so that a scrape never sees a partial update.
        self._state = np.zeros(len(self._bounds), np.int64), 0.0

    def observe(self, values: NDArray[np.float64]) -> None:
        """Add each of `values`."""
        counts, total = self._state
        added = np.bincount(self._bounds.searchsorted(values), minlength=len(counts))
        self._state = counts + added, total + float(values.sum())

    def collect(self) -> Iterator[Metric]:
        """Yield the histogram."""
        counts, total = self._state
        buckets = list(zip(map(floatToGoString, self._bounds.tolist()), counts.cumsum().tolist(), strict=True))
        yield HistogramMetricFamily(self._name, self._documentation, buckets, total)


class WorkerMetrics:
    """The metrics of one worker process.

    Attributes:
        registry: The registry that holds them.
    """

    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]  # They would double the series.
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        Info("mentionflow_build", "The release that runs.", registry=registry).info({"version": version("mentionflow")})
        self._mentions = Counter("mentionflow_mentions", "Input records delivered.", ["outcome"], registry=registry)
        self._dead_letters = Counter("mentionflow_dead_letters", "Unusable records.", ["cause"], registry=registry)
        self._skipped = Counter("mentionflow_skipped", "Events that are not posts.", ["cause"], registry=registry)
        self._tokens_omitted = Counter(
            "mentionflow_tokens_omitted", "Outputs too large to keep their tokens.", registry=registry
        )
        self._stage_seconds = Counter(
            "mentionflow_stage_seconds", "Time spent in each agent.", ["stage"], registry=registry
        )
        self._batch_seconds = Histogram(
            "mentionflow_chunk_seconds",
            "From a fetch to its acknowledgement.",
            buckets=_LATENCY_BUCKETS,
            registry=registry,
        )
        self._batch_records = Histogram(
            "mentionflow_chunk_records", "Records enriched as one batch.", buckets=_SIZE_BUCKETS, registry=registry
        )
        self._delay = ArrayHistogram(
            "mentionflow_delay_seconds", "From a record's timestamp to its output's acknowledgement.", _DELAY_BUCKETS
        )
        registry.register(self._delay)
        self._partitions = Gauge("mentionflow_partitions", "Input partitions held.", registry=registry)
        self._rebalances = Counter("mentionflow_rebalances", "Times this worker joined its group.", registry=registry)
        self._changes = Counter(
            "mentionflow_changes", "Catalog and feedback records read.", ["kind", "outcome"], registry=registry
        )
        self._item_counts = Gauge(
            "mentionflow_known", "Catalog entries and corrections held.", ["kind"], registry=registry
        )
        for outcome in _OUTCOMES:
            self._mentions.labels(outcome)  # A series that starts at 0 has a correct rate from its first record.

    @contextmanager
    def time_stage(self, stage: str) -> Iterator[None]:
        """Add the duration of the block to the time of the agent `stage`."""
        started_at = time.perf_counter()
        yield
        self._stage_seconds.labels(stage).inc(time.perf_counter() - started_at)

    def count_batch(self, batch: DeliveredBatch) -> None:
        """Count a batch whose output the brokers have acknowledged."""
        for (outcome, cause), count in batch.outcome_counts.items():
            self._mentions.labels(outcome).inc(count)
            if outcome == "dead-letter":
                self._dead_letters.labels(cause).inc(count)
            elif outcome == "skipped":
                self._skipped.labels(cause).inc(count)
            elif cause == "tokens-omitted":
                self._tokens_omitted.inc(count)
        if batch.records:
            self._batch_seconds.observe(time.monotonic() - batch.fetched_at)
            self._batch_records.observe(len(batch.records))
            timestamps = np.array([record.timestamp for record in batch.records], np.float64)
            # A record may have no timestamp (-1), and a producer's clock may be ahead of this host's.
            self._delay.observe((time.time() - timestamps[timestamps >= 0] / 1000).clip(0))

    def track_linking_state(self, state: LinkingState) -> None:
        """Export the number of catalog entries and corrections in `state`."""
        for kind, items in (("catalog", state.catalog.items), ("feedback", state.corrections.items)):
            self._item_counts.labels(kind).set_function(items.__len__)
            for outcome in ("applied", "skipped"):
                self._changes.labels(kind, outcome)

    def count_change(self, kind: str, outcome: str) -> None:
        """Count one record of the catalog or the feedback topic."""
        self._changes.labels(kind, outcome).inc()

    def count_assignment(self, partition_count: int) -> None:
        """Count a rebalance that assigned `partition_count` partitions to this worker."""
        self._rebalances.inc()
        self._partitions.set(partition_count)


MAX_TYPE_SERIES = 50
MAX_ENTRY_SERIES = 200
OVERFLOW_LABEL = "(rest)"
LOW_CONFIDENCE_THRESHOLD = 0.7
_NON_WORD, _KNOWN_WORD, _UNKNOWN_WORD = range(3)


class TextMetrics:
    """Registers the content metrics of `pipeline` in `registry`. Call it with each batch."""

    def __init__(self, pipeline: Pipeline, registry: CollectorRegistry) -> None:
        counter = partial(Counter, registry=registry)
        self._languages = counter("mentionflow_languages", "Mentions by language.", ["language", "outcome"])
        self._types = _BoundedCounter(counter("mentionflow_entities", "Entities found.", ["type"]), MAX_TYPE_SERIES)
        self._entries = _BoundedCounter(
            counter("mentionflow_catalog_mentions", "Mentions that name a catalog entry.", ["entry"]), MAX_ENTRY_SERIES
        )
        self._low_confidence_entities = counter(
            "mentionflow_unsure_entities", f"Entities with a confidence below {LOW_CONFIDENCE_THRESHOLD}."
        )
        self._words = counter("mentionflow_words", "Words in distinct texts.", ["language"])
        self._unknown_words = counter("mentionflow_unknown_words", "Words not in the model's lexicon.", ["language"])
        self._cache_lookups = counter("mentionflow_cache_lookups", "Words and texts looked up.", ["cache"])
        self._cache_hits = counter("mentionflow_cache_hits", "Words and texts that were analyzed already.", ["cache"])
        # A vocabulary caches its tables by function, so each model needs one long-lived function.
        models = pipeline.model_registry.models
        self._word_classifiers = {model: partial(_classify_words, model.lexicon) for model in models.values()}
        model_info = Info("mentionflow_model", "The models in use.", ["language"], registry=registry)
        for language, model in models.items():
            model_info.labels(language).info({"name": model.manifest.name, "checksum": _compute_checksum(model)})
        registry.register(_LinkingVersionCollector(pipeline.linking_state))
        self._types.add_counts(dict.fromkeys(pipeline.entity_types, 0))

    def __call__(self, batch: Batch, records: Sequence[Record]) -> None:
        """Count one batch and its output records."""
        enrichments = [record["enrichment"] for record in records]
        outcomes = collections.Counter([(item["language"]["code"], item["status"]) for item in enrichments])
        for labels, count in outcomes.items():
            self._languages.labels(*labels).inc(count)
        entity_lists = [enrichment["entities"] for enrichment in enrichments]
        entities = [entity for entity_list in entity_lists for entity in entity_list]
        self._types.add_counts(collections.Counter([entity["type"] for entity in entities]))
        self._low_confidence_entities.inc(sum([entity["confidence"] < LOW_CONFIDENCE_THRESHOLD for entity in entities]))
        if batch.versions:
            links = {
                (index, entity["id"])
                for index, entity_list in enumerate(entity_lists)
                for entity in entity_list
                if "id" in entity
            }
            self._entries.add_counts(collections.Counter([entry_id for _, entry_id in links]))
        text_count = sum([len(enrichment["normalized"]) for enrichment in enrichments])
        distinct_count = sum(len(language_batch.text_indices) for language_batch in batch.language_batches)
        # The batch also holds the texts of mentions that failed in a custom stage, which have no record.
        self._count_cache("text", text_count, max(0, text_count - distinct_count))
        for language_batch in batch.language_batches:
            self._count_words(language_batch)

    def _count_words(self, language_batch: LanguageBatch) -> None:
        vocabulary, word_ids = language_batch.tokens.segments.vocabulary, language_batch.tokens.segments.word_ids
        self._count_cache("word", len(word_ids), len(word_ids) - language_batch.tokens.new_word_count)
        if model := language_batch.model:
            counts = np.bincount(
                vocabulary.get_cached_table(self._word_classifiers[model])[word_ids], minlength=3
            ).tolist()
            self._words.labels(model.manifest.language).inc(counts[_KNOWN_WORD] + counts[_UNKNOWN_WORD])
            self._unknown_words.labels(model.manifest.language).inc(counts[_UNKNOWN_WORD])

    def _count_cache(self, cache: str, lookup_count: int, hit_count: int) -> None:
        self._cache_lookups.labels(cache).inc(lookup_count)
        self._cache_hits.labels(cache).inc(hit_count)


class _BoundedCounter:
    """A counter whose first `max_series` label values get a series each, and whose later ones share one."""

    def __init__(self, counter: Counter, max_series: int) -> None:
        self._counter = counter
        self._max_series = max_series
        self._series: dict[str, Counter] = {}

    def add_counts(self, counts: dict[str, int]) -> None:
        for value, count in counts.items():
            if value not in self._series and len(self._series) < self._max_series:
                self._series[value] = self._counter.labels(value)
            (self._series.get(value) or self._counter.labels(OVERFLOW_LABEL)).inc(count)


class _LinkingVersionCollector(Collector):
    def __init__(self, state: LinkingState) -> None:
        self._state = state

    def collect(self) -> Iterator[Metric]:
        family = InfoMetricFamily("mentionflow_knowledge", "The versions that output records carry.", labels=["kind"])
        family.add_metric(["catalog"], {"version": self._state.catalog.version})
        family.add_metric(["feedback"], {"version": self._state.corrections.version})
        yield family


def _classify_words(lexicon: Lexicon, words: Sequence[Word]) -> NDArray[np.int8]:
    is_word = np.array([kind == "word" for _, kind in words], np.bool_)
    classes = np.full(len(words), _NON_WORD, np.int8)
    indices = lexicon.get_indices([form.lower() for form, kind in words if kind == "word"])
    classes[is_word] = np.where(indices == OOV_INDEX, _UNKNOWN_WORD, _KNOWN_WORD)
    return classes


def _compute_checksum(model: Model) -> str:
    """Distinguish two models with the same name. The manifest holds the checksum of each file."""
    return xxhash.xxh3_64_hexdigest(model.manifest.model_dump_json().encode())
