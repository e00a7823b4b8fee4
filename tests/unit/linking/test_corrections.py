from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mentionflow.errors import InputFileError
from mentionflow.linking.corrections import CorrectionModel, CorrectionSpan, parse_correction
from mentionflow.ml.model import Model, get_bundled_model_directory

CATALOG_PATH = Path(__file__).parents[2] / "cases" / "catalog.csv"
MODEL = Model(get_bundled_model_directory("en"))


def make_correction(content, entity_type, *texts):
    return {"content": content, "entities": [{"text": text, "type": entity_type} for text in texts]}


def test_correction_missed_entity_is_found_in_new_texts(make_corrected_enricher, get_entities):
    enricher = make_corrected_enricher(make_correction("my blorp wizzle broke", "product", "blorp wizzle"))
    for raw_text in ("blorp wizzle", "BLORP WIZZLE", "#BlorpWizzle"):
        entities = get_entities(enricher, f"is the {raw_text} any good", "text", "type", "name", "source")
        assert entities == [(raw_text, "product", "Blorp Wizzle", "feedback")]


def test_correction_common_word_matches_same_case_only(make_corrected_enricher, get_entities):
    enricher = make_corrected_enricher(make_correction("we signed up with Often today", "company", "Often"))
    assert get_entities(enricher, "is anyone else on Often yet", "text", source="feedback") == [("Often",)]
    assert get_entities(enricher, "it often rains here", "text") == []


def test_correction_changed_type_keeps_catalog_id(make_corrected_enricher, get_entities):
    enricher = make_corrected_enricher(
        make_correction("Nissan and London", "venue", "Nissan", "London"), catalog=CATALOG_PATH
    )
    entities = get_entities(enricher, "from London to Nissan", "type", "id", "source")
    assert entities == [("venue", None, "feedback"), ("venue", "nissan", "feedback")]


@pytest.mark.parametrize("labels", [{"wrong": ["London"]}, {"entities": []}])
def test_correction_false_positive_is_removed(make_corrected_enricher, enricher, get_entities, labels):
    text = "flying from London to Paris"
    assert get_entities(enricher, text, "text") == [("London",), ("Paris",)]
    assert get_entities(make_corrected_enricher({"content": "we call the cat London", **labels}), text, "text") == [
        ("Paris",)
    ]


def test_correction_rejected_catalog_entity_is_kept_in_other_contexts(make_corrected_enricher, get_entities):
    enricher = make_corrected_enricher(
        {"content": "sleeping in a Nissan hut", "wrong": ["Nissan"]}, catalog=CATALOG_PATH
    )
    assert get_entities(enricher, "they restored the Nissan hut", "id", source="catalog") == []
    assert get_entities(enricher, "my Nissan broke down", "id") == [("nissan",)]


def test_parse_correction_unlisted_prediction_is_rejected():
    predicted = {"entities": [[0, 3, "person"], [8, 12, "location"], {"field": "title", "start": 0, "end": 99}]}
    correction = parse_correction(
        {"id": 1, "enrichment": predicted, **make_correction("May saw Oslo", "facility", "Oslo")}
    )
    assert (correction.entities, correction.rejected_spans) == (
        (CorrectionSpan(8, 12, "facility"),),
        (CorrectionSpan(0, 3),),
    )
    assert parse_correction(correction.to_record()) == correction


@pytest.mark.parametrize(
    ("correction", "pattern"),
    [
        ({"content": "hi"}, '"entities"'),
        (make_correction("hi there", "x", "her"), "'her'"),
        (make_correction("New York", "x", "New York", "York"), "0-8 and 4-8"),
        ({"content": "hi", "entities": [[0, 9, "x"]]}, "start=0, end=9"),
        ({"content": "hi", "entities": ["hi"]}, '"type"'),
        ({"content": "hi", "entities": [{"start": 0, "end": 1, "text": "hi", "type": "x"}]}, "'h'.*'hi'"),
        ({"entities": []}, '"content"'),
    ],
)
def test_read_corrections_invalid_record_error_names_line_and_value(make_corrected_enricher, correction, pattern):
    with pytest.raises(InputFileError, match=f"line 2: .*{pattern}"):
        make_corrected_enricher(make_correction("fine", "x"), correction)


CORRECTIONS = [
    make_correction("the Blorp is here", "product", "Blorp"),
    make_correction("#blorp Bank again", "company", "#blorp Bank"),
    make_correction("Blorp Bank is a blorp", "facility", "Blorp Bank"),
    {"content": "the Blorp is nothing", "wrong": ["Blorp"]},
]


@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from([None, *CORRECTIONS])), max_size=8))
def test_correction_model_state_is_independent_of_update_history(updates):
    def get_state(model: CorrectionModel):
        counts = {label: dict(counts) for label, counts in model.count_model.counts.items() if counts}
        return model.version, counts, dict(model.rejected_term_counts), model.catalog.items

    updated = CorrectionModel(MODEL)
    for mention_id, record in updates:
        updated.set_item(mention_id, record and parse_correction({"id": mention_id, **record}))
    assert get_state(updated) == get_state(CorrectionModel(MODEL, sorted(updated.items.values())))
