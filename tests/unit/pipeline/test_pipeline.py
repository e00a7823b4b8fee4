import gc
import json
import weakref
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mentionflow import Enricher, MentionflowError, Settings
from mentionflow.mention import create_mention
from mentionflow.pipeline import Pipeline
from mentionflow.text import vocabulary

CASES = [json.loads(line) for line in (Path(__file__).parents[2] / "cases/texts.jsonl").read_text().splitlines()]


def enrich_texts(enricher, *texts):
    return [record["enrichment"] for record in enricher.enrich([{"id": 1, "content": text} for text in texts])]


def drop_confidences(enrichment):
    return enrichment | {"entities": [entity | {"confidence": None} for entity in enrichment["entities"]]}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["case"])
def test_pipeline_text_case_gives_expected_labels(enricher, case):
    (result,) = enrich_texts(enricher, case["content"])
    assert result["status"] == case.get("status", "enriched")
    assert result["language"]["code"] in case.get("language", [result["language"]["code"]])
    for key in ("entities", "tokens"):
        for expected in case.get(key, []):
            assert any(expected.items() <= span.items() for span in result[key]), result[key][:30]
        assert all(case["content"][span["start"] : span["end"]] == span["text"] for span in result[key])
    assert not [text for text in case.get("not_in_entities", []) for span in result["entities"] if text in span["text"]]


WORDS = st.sampled_from(["my", "Sony", "phone", "in", "new york", "#Paris", "@ann", "isn't", "&amp;", "sooo", "u", "."])
TEXTS = st.text() | st.lists(WORDS | st.text(max_size=3), max_size=90).map(" ".join)


@settings(derandomize=True, max_examples=120, deadline=None)
@given(texts=st.lists(TEXTS, min_size=1, max_size=6))
def test_pipeline_any_batch_gives_exact_offsets_and_same_results(enricher, texts):
    for text, batched in zip(texts, enrich_texts(enricher, *texts), strict=True):
        assert all(
            text[span["start"] : span["end"]] == span["text"] for span in batched["tokens"] + batched["entities"]
        )
        assert drop_confidences(batched) == drop_confidences(enrich_texts(enricher, text)[0])


def test_pipeline_vocabulary_rotation_gives_same_results(enricher, monkeypatch):
    texts = [case["content"] for case in CASES]
    expected = list(map(drop_confidences, enrich_texts(enricher, *texts)))
    monkeypatch.setattr(vocabulary, "_MAX_TOKEN_COUNT", 20)
    pipeline = Pipeline(Settings())
    # As in the worker, the batches are interleaved, so vocabularies rotate while batches are in progress.
    states = [pipeline.create_batch([create_mention({"id": 1, "content": text})]) for text in texts]
    for stage in pipeline.stages:
        for state in states:
            pipeline.run_stage(stage, state)
    assert (
        len(
            {
                id(language_batch.tokens.segments.vocabulary)
                for state in states
                for language_batch in state.batch.language_batches
            }
        )
        > 5
    )
    assert [drop_confidences(next(pipeline.iter_results(state))["enrichment"]) for state in states] == expected


def test_pipeline_title_is_analysed_separately(enricher):
    (record,) = enricher.enrich([{"id": 1, "title": "Stuck in Chicago", "text": "ppl here love Toyota"}])
    result = record["enrichment"]
    assert [(e["field"], e["text"], e["start"]) for e in result["entities"]] == [
        ("title", "Chicago", 9),
        ("text", "Toyota", 14),
    ]
    assert result["normalized"] == {"title": "Stuck in Chicago", "text": "people here love Toyota"}


def test_pipeline_duplicate_texts_share_no_objects(enricher):
    first, second = enrich_texts(enricher, "lost in London", "lost in London")
    first["tokens"][0]["text"] = first["entities"][0]["text"] = "changed"
    assert (second["tokens"][0]["text"], second["entities"][0]["text"]) == ("lost", "London")


def test_canonical_name_spelling_variants_are_equal():
    get_name = Pipeline(Settings()).model_registry.default_model.feature_extractor.normalizer.get_canonical_name
    assert {get_name(text) for text in ("toyota", "TOYOTA", "#Toyota", "toyotaaaa")} == {"Toyota"}
    assert {get_name(text) for text in ("new  york", "#NewYork")} == {"New York"}
    assert [get_name(text) for text in ("IPHONE", "at&amp;t", "bank of america")] == [
        "iPhone",
        "AT&T",
        "Bank of America",
    ]


@pytest.mark.parametrize(
    ("text", "normalized"),
    [
        ("Plz fix it, i dont care &amp; its baaaad", "Please fix it, i don't care & its bad"),
        ("it is a plc that sells vitamin d and AAA cells", "it is a plc that sells vitamin d and AAA cells"),
        ("this is goooood\u200b \u200bnews", "this is good news"),
    ],
)
def test_pipeline_nonstandard_text_is_normalized(enricher, text, normalized):
    assert enrich_texts(enricher, text)[0]["normalized"] == {"content": normalized}


def test_pipeline_hashtags_are_entities_and_handles_are_not(enricher):
    (result,) = enrich_texts(enricher, "@Toyota flying to #Chicago to pick up my new #Toyota")
    assert [(e["text"], e["type"]) for e in result["entities"]] == [("#Chicago", "location"), ("#Toyota", "company")]


def test_pipeline_language_without_model_error_lists_available():
    with pytest.raises(MentionflowError, match=r"no model for the language 'fi'.*en"):
        Enricher(languages="en,fi")


def test_pipeline_all_languages_without_model_gives_tokens_and_no_model_name():
    (result,) = enrich_texts(Enricher(languages="all"), "ostin eilen uuden puhelimen ja se on jo rikki")
    assert (result["status"], result["language"]["code"], result["entities"]) == ("enriched", "fi", [])
    assert result["model"] == "none"
    assert [(token["norm"], token["pos"]) for token in result["tokens"][:2]] == [("ostin", "X"), ("eilen", "X")]


def test_pipeline_huge_text_has_same_labels_in_every_slice(enricher):
    paragraph = (
        "Yesterday my sister drove her old Nissan from London to Paris, and then she bought a new iPhone there. "
    )
    [record] = enricher.enrich([{"id": 1, "content": paragraph * 2500}])
    entities, tokens = record["enrichment"]["entities"], record["enrichment"]["tokens"]
    assert [entity["text"] for entity in entities] == ["Nissan", "London", "Paris", "iPhone"] * 2500
    assert len({(token["text"], token["pos"]) for token in tokens}) == len({token["text"] for token in tokens})


def test_pipeline_vocabulary_is_freed_without_garbage_collector():
    pipeline = Pipeline(Settings())
    state = pipeline.create_batch([create_mention({"id": 1, "content": "luv my nissan 2morow #BadService"})])
    for stage in pipeline.stages:
        pipeline.run_stage(stage, state)
    vocabulary = weakref.ref(state.batch.language_batches[0].tokens.segments.vocabulary)
    gc.disable()
    try:
        del state, pipeline, stage
        assert vocabulary() is None
    finally:
        gc.enable()
