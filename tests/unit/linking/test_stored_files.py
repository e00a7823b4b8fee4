"""The catalog and correction files of release 0.1.0. Its topics are in tests/integration/test_stored_changelogs.py."""

import json
from pathlib import Path

import pytest

from mentionflow import Enricher
from mentionflow.linking.catalog import CatalogEntry
from mentionflow.linking.loading import read_catalog, read_corrections

STORED_DIRECTORY = Path(__file__).parents[2] / "cases/stored-v1"


def read_jsonl(name):
    return list(map(json.loads, (STORED_DIRECTORY / name).read_text(encoding="utf-8").splitlines()))


def test_read_catalog_stored_csv_returns_every_field():
    assert read_catalog(STORED_DIRECTORY / "catalog.csv") == [
        CatalogEntry("nissan", "Nissan", "company", ("@NissanUSA", "Datsun")),
        CatalogEntry(
            "nissan-leaf", "Leaf", "product", (), ("nissan", "car", "electric", "charge"), {"parent": "nissan"}
        ),
        CatalogEntry("loreal", "L'Oréal", "company", ("@LOrealParis",)),
        CatalogEntry("brightmart", "Brightmart", "retail_chain", ("Bright Mart", "@brightmart")),
    ]


@pytest.mark.parametrize(
    ("read_items", "name"), [(read_catalog, "catalog-list.jsonl"), (read_corrections, "feedback-list.jsonl")]
)
def test_stored_list_output_round_trips(read_items, name):
    records = [item.to_record() for item in read_items(STORED_DIRECTORY / name)]
    assert json.loads(json.dumps(records)) == read_jsonl(name)


@pytest.mark.parametrize(
    ("read_items", "name", "topic", "record_count"),
    [(read_catalog, "catalog-push.jsonl", "catalog", 2), (read_corrections, "corrections.jsonl", "feedback", 3)],
)
def test_stored_input_file_serializes_to_stored_topic_values(read_items, name, topic, record_count):
    values = [{"format": 1} | item.to_record() for item in read_items(STORED_DIRECTORY / "inputs" / name)]
    expected = [json.loads(record["value"]) for record in read_jsonl(f"topics/{topic}.jsonl")[:record_count]]
    assert json.loads(json.dumps(values)) == expected


def test_stored_items_have_stored_version_hashes(tmp_path):
    entries = read_catalog(STORED_DIRECTORY / "catalog.csv") + read_catalog(STORED_DIRECTORY / "catalog-list.jsonl")
    (tmp_path / "catalog.jsonl").write_text("\n".join(json.dumps(entry.to_record()) for entry in entries))
    enricher = Enricher(catalog=tmp_path / "catalog.jsonl", corrections=STORED_DIRECTORY / "feedback-list.jsonl")
    expected = next(json.loads(record["value"]) for record in read_jsonl("topics/enriched.jsonl") if record["value"])
    (actual,) = enricher.enrich([{"id": expected["id"], "text": expected["text"]}])
    for key in ("catalog", "corrections"):
        assert actual["enrichment"][key] == expected["enrichment"][key]
