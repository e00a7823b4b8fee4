import json
from itertools import pairwise
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mentionflow import Enricher
from mentionflow.linking.catalog import Catalog, CatalogEntry

CASES_DIRECTORY = Path(__file__).parents[2] / "cases"
SCHEMA_PATH = Path(__file__).parents[3] / "schemas" / "enriched-mention.schema.json"
EXTRA_CATALOG_ROWS = """ben,Ben & Jerry's,company,,
att,AT&T,company,,
walmart,Walmart,company,,
coke,Coca-Cola,company,,
plus,Disney+,product,,
shell,Shell,company,,petrol
google,Google,company,,
marc,Marc,company,,
booking,Booking.com,company,,
seven,7-Eleven,company,,
zolp,Zolpirex 2000,Drug,,
sunday,Sun Day,company,,
orsted,Ørsted,company,,
"""


@pytest.fixture(scope="module")
def catalog_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("catalog") / "catalog.csv"
    path.write_text((CASES_DIRECTORY / "catalog.csv").read_text("utf-8") + EXTRA_CATALOG_ROWS, "utf-8")
    return path


@pytest.fixture(scope="module")
def catalog_enricher(catalog_path):
    return Enricher(catalog=catalog_path)


def test_linker_cases_fail_on_at_most_one_homonym(get_entities):
    enricher, failed_cases = Enricher(catalog=CASES_DIRECTORY / "catalog.csv"), []
    for case in map(json.loads, (CASES_DIRECTORY / "linking.jsonl").read_text("utf-8").splitlines()):
        entities = get_entities(enricher, case["content"])
        has_all = all(
            any(expected.items() <= entity.items() for entity in entities) for expected in case.get("entities", [])
        )
        if not has_all or any(entity.get("id") in case.get("not_linked", []) for entity in entities):
            failed_cases.append(case["case"])
    assert len(failed_cases) <= 1 and all(name.startswith("homonym") for name in failed_cases), failed_cases


@pytest.mark.parametrize(
    ("raw_text", "entry_id"),
    [
        *((raw_text, "ben") for raw_text in ("Ben and Jerrys", "ben &amp; jerry’s", "#BenAndJerrys", "@benjerrys_uk")),
        *((raw_text, "att") for raw_text in ("AT&T", "AT & T", "@ATTCares")),
        *((raw_text, "coke") for raw_text in ("coca cola", "CocaCola", "COCA-COLA")),
        *(
            (raw_text, "nissan")
            for raw_text in ("@NissanUK", "@nissan_de", "@NissanUKHelp", "#nissannnn", "𝐍𝐢𝐬𝐬𝐚𝐧", "nisan")
        ),
        *((raw_text, "deezer") for raw_text in ("@AskDeezer", "@deezerhelp", "Dezeer")),
        *((raw_text, "land-rover") for raw_text in ("Land-Rover", "landrover", "land rover", "#LandRovr")),
        ("Wal-Mart", "walmart"),
        ("Disney Plus", "plus"),
        ("Disney+", "plus"),
        ("booking.com", "booking"),
        ("7 Eleven", "seven"),
        ("zolpirex 2000", "zolp"),
        ("Orsted", "orsted"),
        ("L’OREAL", "loreal"),
    ],
)
def test_linker_spelling_variant_is_linked(catalog_enricher, get_entities, raw_text, entry_id):
    assert get_entities(
        catalog_enricher, f"still waiting for {raw_text} to answer", "text", "id", source="catalog"
    ) == [(raw_text, entry_id)]


@pytest.mark.parametrize(
    "text",
    [
        "She'll get the petrol",
        "he was dunking biscuits and lost a goggle",
        "thanks @marcus and @nissanlover99",
        "see you on sunday",
        "they own the land. Rover is their dog",
        "we took zolpirex 3000 at first",
        "it was Disney + popcorn all night",
        "write to nissan@example.org about it",
    ],
)
def test_linker_similar_text_is_not_linked(catalog_enricher, get_entities, text):
    assert get_entities(catalog_enricher, text, "text", source="catalog") == []


def test_linker_match_does_not_cross_mentions(catalog_enricher):
    records = catalog_enricher.enrich(
        [{"id": 1, "content": "i like my Coca"}, {"id": 2, "content": "Cola is what I had"}]
    )
    assert not [entity for record in records for entity in record["enrichment"]["entities"] if "id" in entity]


def test_linker_output_has_entry_fields_and_catalog_version(tmp_path, enricher):
    (tmp_path / "catalog.csv").write_text("id,name,type,Parent,wikidata\nz,ZolpiRex,Drug,Acme,\n")
    mentions = [{"id": index, "content": "ran out of zolpirex"} for index in (1, 2)]
    first, second = Enricher(catalog=tmp_path / "catalog.csv").enrich(mentions)
    jsonschema.validate(first, json.loads(SCHEMA_PATH.read_text()))
    (entity,) = first["enrichment"]["entities"]
    expected = {"id": "z", "name": "ZolpiRex", "type": "drug", "source": "catalog", "attributes": {"parent": "Acme"}}
    assert entity.items() >= expected.items()
    assert entity["attributes"] is not second["enrichment"]["entities"][0]["attributes"]
    assert len(first["enrichment"]["catalog"]) == 16
    assert not {"catalog", "corrections"} & enricher.enrich(mentions)[0]["enrichment"].keys()


def test_linker_language_without_model_is_linked(catalog_path, get_entities):
    text = "Mein Nissan steht schon wieder in der Werkstatt, und @AskDeezer antwortet auch nicht"
    assert get_entities(Enricher(catalog=catalog_path, languages="all"), text, "id") == [("nissan",), ("deezer",)]


WORDS = "Nissan Leaf apple Music land Rover - 's & Deezeer @NissanUK the . car nissaaan #Apple Ben Jerry".split()  # noqa: SIM905


@settings(max_examples=25)
@given(st.lists(st.lists(st.sampled_from(WORDS), max_size=9).map(" ".join), min_size=2, max_size=4))
def test_linker_entities_are_disjoint_and_independent_of_batch(catalog_enricher, get_entities, texts):
    for record in catalog_enricher.enrich([{"id": 1, "content": text} for text in texts]):
        spans = [(entity["start"], entity["end"], entity.get("id")) for entity in record["enrichment"]["entities"]]
        assert all(left[1] <= right[0] for left, right in pairwise(spans))
        assert spans == get_entities(catalog_enricher, record["content"], "start", "end", "id")


NAMES = st.sampled_from(["Zolpirex", "Zolpirex Forte", "Q&A Press", "@zolp", "Forte"])


@given(st.lists(st.tuples(st.sampled_from("abc"), st.none() | st.lists(NAMES, min_size=1, max_size=3)), max_size=8))
def test_catalog_index_is_independent_of_update_history(updates):
    updated = Catalog()
    for entry_id, names in updates:
        updated.set_item(entry_id, names and CatalogEntry(entry_id, names[0], "product", tuple(names[1:])))
    rebuilt = Catalog(sorted(updated.items.values()))
    for attribute in ("version", "surface_forms", "prefix_counts", "term_counts"):
        assert getattr(updated, attribute) == getattr(rebuilt, attribute)
    assert updated.fuzzy_index.find_neighbors("zolpirx") == rebuilt.fuzzy_index.find_neighbors("zolpirx")


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("nl", "mijn nieuwe nissan staat alweer bij de garage, bedankt @NissanUK"),
        ("es", "mi coche nissan se ha roto otra vez y @NissanUK no me contesta"),
    ],
)
def test_linker_other_model_language_is_linked(get_entities, language, text):
    assert get_entities(Enricher(catalog=CASES_DIRECTORY / "catalog.csv", languages=language), text, "id") == [
        ("nissan",),
        ("nissan",),
    ]
