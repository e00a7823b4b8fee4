import json
from functools import reduce
from itertools import product
from operator import getitem
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from mentionflow import Enricher, InvalidMention, Stage
from mentionflow.mention import create_mention, dump_json
from mentionflow.text.patterns import TOKEN_KINDS

SCHEMAS = Path(__file__).parents[2] / "schemas"
RAW, ENRICHED = (
    Draft202012Validator(json.loads((SCHEMAS / f"{name}-mention.schema.json").read_text()))
    for name in ("raw", "enriched")
)


def test_schemas_are_valid_and_list_every_token_kind():
    RAW.check_schema(RAW.schema)
    ENRICHED.check_schema(ENRICHED.schema)
    assert set(ENRICHED.schema["$defs"]["token"]["properties"]["kind"]["enum"]) == set(TOKEN_KINDS)


def test_raw_schema_accepts_same_records_as_decoder():
    values = ["absent", None, "", "a", 1, 1.5, True, []]
    for choice in product(values, repeat=4):
        fields = zip(("id", "content", "text", "deleted"), choice, strict=True)
        record = {name: value for name, value in fields if value != "absent"}
        try:
            accepted = bool(create_mention(record))
        except InvalidMention:
            accepted = False
        assert RAW.is_valid(record) == accepted, record


@pytest.mark.parametrize(
    "record",
    [
        {"content": "RT @ada: luv my Nissan 😍 paid $9,000 in #London at 10:30pm :) https://example.org"},
        {"title": "Samsung &amp; me", "text": "It doesn't charge, so I wrote to help@example.org"},
        {"content": "mijn pakketje is na drie weken nog steeds niet bezorgd"},
        {"content": ""},
    ],
)
def test_enriched_schema_accepts_real_output(enricher, record):
    [result] = enricher.enrich([{"id": 1, **record}])
    assert list(ENRICHED.iter_errors(json.loads(dump_json(result)))) == []


@pytest.mark.parametrize(("part", "key"), [("entities", "name"), ("entities", "start"), ("tokens", "norm")])
def test_enriched_schema_rejects_missing_key(enricher, part, key):
    [result] = json.loads(json.dumps(enricher.enrich([{"id": 1, "content": "flying to London tomorrow"}])))
    del result["enrichment"][part][0][key]
    assert not ENRICHED.is_valid(result)


@pytest.mark.parametrize("path", [(), ("language",), ("normalized",), ("entities", 0), ("tokens", 0)])
def test_enriched_schema_rejects_undeclared_key_inside_enrichment(enricher, path):
    [result] = enricher.enrich([{"id": 1, "content": "flying to London tomorrow", "undeclared": "allowed here"}])
    assert ENRICHED.is_valid(result)
    reduce(getitem, path, result["enrichment"])["undeclared"] = "x"
    assert not ENRICHED.is_valid(result)


def test_enriched_schema_accepts_every_optional_key(tmp_path):
    class LengthStage(Stage):
        name = "length"

        def process(self, doc):
            doc.annotations["length"] = {"tokens": [len(doc.tokens)]}

    catalog = tmp_path / "catalog.csv"
    catalog.write_text("id,name,type,country\nsamsung,Samsung,company,KR\n")
    enricher = Enricher(languages="all", catalog=catalog, stages=[LengthStage()])
    texts = [
        "I was going to call you yesterday pero mi teléfono de Samsung no funciona para nada",
        "ostin eilen uuden puhelimen ja se on jo rikki",
    ]
    results = enricher.enrich([{"id": 1, "content": text} for text in texts])
    enrichment = results[0]["enrichment"]
    assert {"annotations", "catalog", "attributes", "lang"} <= {
        *enrichment,
        *enrichment["entities"][0],
        *enrichment["tokens"][0],
    }
    assert [error for result in results for error in ENRICHED.iter_errors(result)] == []
    enrichment["annotations"] = {}
    assert not ENRICHED.is_valid(results[0])
