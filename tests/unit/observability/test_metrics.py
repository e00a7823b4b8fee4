"""The content metrics, and the bound on their number of series."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Histogram

from mentionflow.linking.catalog import parse_entry
from mentionflow.mention import create_mention
from mentionflow.observability.metrics import (
    LOW_CONFIDENCE_THRESHOLD,
    MAX_ENTRY_SERIES,
    MAX_TYPE_SERIES,
    OVERFLOW_LABEL,
    ArrayHistogram,
    TextMetrics,
)
from mentionflow.pipeline import Pipeline
from mentionflow.settings import Settings


class MeteredPipeline:
    def __init__(self):
        self.pipeline = Pipeline(Settings())
        self.registry = CollectorRegistry()
        self._metrics = TextMetrics(self.pipeline, self.registry)

    def enrich(self, *texts):
        state = self.pipeline.create_batch(
            [create_mention({"id": number, "content": text}) for number, text in enumerate(texts)]
        )
        for stage in self.pipeline.stages:
            self.pipeline.run_stage(stage, state)
        records = list(self.pipeline.iter_results(state))
        self._metrics(state.batch, records)
        return [record["enrichment"] for record in records]

    def add_entry(self, entry_id, name, entity_type="company"):
        self.pipeline.linking_state.catalog.set_item(
            entry_id, parse_entry({"id": entry_id, "name": name, "type": entity_type})
        )

    def get_value(self, name, **labels):
        return self.registry.get_sample_value(f"mentionflow_{name}", labels)

    def get_series(self, name):
        return [
            item for family in self.registry.collect() for item in family.samples if item.name == f"mentionflow_{name}"
        ]


@pytest.fixture
def metered():
    return MeteredPipeline()


def test_text_metrics_counts_match_output(metered):
    french = (
        "Franchement, le service client était très aimable et mon colis est arrivé avec deux jarray_histogram d'avance."
    )
    flight = "I am flying from London to Chicago with my sister tomorrow"
    enrichments = metered.enrich(flight, flight, french, "we had lunch at zorbo with kel and then saw the blix show")

    assert metered.get_value("languages_total", language="en", outcome="enriched") == 3
    assert metered.get_value("languages_total", language="fr", outcome="filtered") == 1
    entities = [entity for item in enrichments for entity in item["entities"]]
    assert (
        metered.get_value("entities_total", type="location")
        == sum(item["type"] == "location" for item in entities)
        >= 4
    )
    assert sum(sample.value for sample in metered.get_series("entities_total")) == len(entities)
    assert metered.get_value("unsure_entities_total") == sum(
        item["confidence"] < LOW_CONFIDENCE_THRESHOLD for item in entities
    )


def test_text_metrics_unknown_words_exclude_non_words(metered):
    metered.enrich("The house is qzxvbrk and very nice 😍 https://example.com/qq @some_handle 12345 !", "")
    assert metered.get_value("words_total", language="en") == 7
    assert metered.get_value("unknown_words_total", language="en") == 1


def test_text_metrics_cache_misses_first_occurrence_only(metered):
    metered.enrich("the dog and the cat", "the dog and the cat")
    assert (
        metered.get_value("cache_lookups_total", cache="text"),
        metered.get_value("cache_hits_total", cache="text"),
    ) == (
        2,
        1,
    )
    assert (
        metered.get_value("cache_lookups_total", cache="word"),
        metered.get_value("cache_hits_total", cache="word"),
    ) == (
        5,
        1,
    )
    metered.enrich("the cat and the bird")
    assert metered.get_value("cache_hits_total", cache="word") == 1 + 4


def test_text_metrics_catalog_entry_counts_once_per_mention(metered):
    metered.add_entry("zorblat", "Zorblat")
    enrichment, _ = metered.enrich("I love Zorblat, and Zorblat loves me", "we went to Zorblat again")
    assert metered.get_value("catalog_mentions_total", entry="zorblat") == 2
    assert metered.get_value("knowledge_info", kind="catalog", version=enrichment["catalog"]) == 1
    assert [sample.labels["name"] for sample in metered.get_series("model_info")] == [enrichment["model"]]


def test_text_metrics_series_are_bounded(metered):
    names = [f"Zorblat{first}{second}" for first in "abcdefghijklmnop" for second in "abcdefghijklmnop"]
    for name in names:
        metered.add_entry(name.lower(), name, entity_type=name.lower())
    metered.enrich(*(f"I really like my new {name} and would buy it again" for name in names))

    assert len(metered.get_series("catalog_mentions_total")) == MAX_ENTRY_SERIES + 1
    assert metered.get_value("catalog_mentions_total", entry=OVERFLOW_LABEL) == len(names) - MAX_ENTRY_SERIES
    assert len(metered.get_series("entities_total")) == MAX_TYPE_SERIES + 1


@given(st.lists(st.lists(st.sampled_from([0, 0.1, 0.5, 1, 1.5, 60, 1e9]))))
def test_array_histogram_matches_prometheus_histogram(batches):
    array_histogram, reference = (
        ArrayHistogram("h", "", (0.1, 1, 60)),
        Histogram("h", "", buckets=(0.1, 1, 60), registry=None),
    )
    for values in batches:
        array_histogram.observe(np.array(values, np.float64))
        for value in values:
            reference.observe(value)
    actual, expected = (
        {(item.name, item.labels.get("le")): item.value for family in histogram.collect() for item in family.samples}
        for histogram in (array_histogram, reference)
    )
    expected.pop(("h_created", None), None)
    assert actual == pytest.approx(expected)
