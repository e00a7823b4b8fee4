"""The bundled Dutch and Spanish models, and mentions that mix Spanish and English."""

import pytest

from mentionflow import Enricher
from mentionflow.lang.registry import ModelRegistry
from mentionflow.settings import Settings

ENGLISH = "I don't think my Samsung will last another week"
DUTCH = "De auto's van Toyota staan al weken in Utrecht"
SPANISH = "Ayer salí del trabajo y compré un Toyota en Valencia"
MIXED = "ayer fui a Walmart con mi hermana and then we drove to Chicago"
FRENCH = "mon colis n'est toujours pas arrivé, merci beaucoup"


@pytest.fixture(scope="module")
def multilingual_enricher():
    return Enricher(languages="en,nl,es")


def enrich_texts(enricher, *texts):
    return [record["enrichment"] for record in enricher.enrich([{"id": 1, "content": text} for text in texts])]


def get_text_pairs(items, key):
    return [(item["text"], item[key]) for item in items]


def test_multilingual_batch_matches_single_mentions(multilingual_enricher):
    texts = [DUTCH, ENGLISH, FRENCH, SPANISH, MIXED, DUTCH]
    results = enrich_texts(multilingual_enricher, *texts)
    assert [result["model"][:2] for result in results] == ["nl", "en", "en", "es", "es", "nl"]
    assert [result["status"] for result in results].index("filtered") == 2
    expected_tokens = [enrich_texts(multilingual_enricher, text)[0]["tokens"] for text in texts]
    assert [result["tokens"] for result in results] == expected_tokens


def test_dutch_model_predicts_tags_and_entities(multilingual_enricher):
    (result,) = enrich_texts(multilingual_enricher, DUTCH)
    expected_tags = [("De", "DET"), ("auto's", "NOUN"), ("van", "ADP"), ("Toyota", "PROPN")]
    assert get_text_pairs(result["tokens"], "pos")[:4] == expected_tags
    assert get_text_pairs(result["entities"], "type") == [("Toyota", "company"), ("Utrecht", "location")]


def test_spanish_model_predicts_tags_and_entities(multilingual_enricher):
    (result,) = enrich_texts(multilingual_enricher, SPANISH)
    assert get_text_pairs(result["tokens"], "pos")[1:4] == [("salí", "VERB"), ("del", "ADP"), ("trabajo", "NOUN")]
    assert get_text_pairs(result["entities"], "type") == [("Toyota", "company"), ("Valencia", "location")]
    assert not any("lang" in token for token in result["tokens"])


@pytest.mark.parametrize(
    "text", ["ik heb boerenkool en een nieuwe fiets gekocht", "compré leche, queso y una camiseta"]
)
def test_common_nouns_are_not_entities(multilingual_enricher, text):
    assert enrich_texts(multilingual_enricher, text)[0]["entities"] == []


@pytest.mark.parametrize(("languages", "expected_model"), [("en", "en"), ("es", "es"), ("nl,en", "en"), ("all", "es")])
def test_mixed_mention_with_either_language_enabled_is_enriched(languages, expected_model):
    (result,) = enrich_texts(Enricher(languages=languages), MIXED)
    assert (result["status"], result["model"][:2]) == ("enriched", expected_model)
    assert [token["lang"] for token in result["tokens"]] == ["es"] * 7 + ["en"] * 6
    assert {("Walmart", "company"), ("Chicago", "location")} <= set(get_text_pairs(result["entities"], "type"))


def test_mixed_mention_with_neither_language_enabled_is_filtered():
    assert enrich_texts(Enricher(languages="nl"), MIXED)[0]["status"] == "filtered"


def test_shared_title_has_token_languages_only_in_mixed_mention(multilingual_enricher):
    mentions = [{"id": 1, "title": "qué día tan largo", "content": text} for text in (MIXED, SPANISH)]
    records = multilingual_enricher.enrich(mentions)
    assert [record["enrichment"]["tokens"][0].get("lang") for record in records] == ["es", None]


def test_registry_contains_only_enabled_languages():
    assert list(ModelRegistry(Settings(languages=("nl",))).models) == ["nl"]
