"""The spelling corrector of the bundled English model."""

import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mentionflow import Enricher, Settings
from mentionflow.errors import ModelError
from mentionflow.mention import create_mention
from mentionflow.ml.model import Model, get_bundled_model_directory
from mentionflow.ml.ner import EntitySpan
from mentionflow.pipeline import Pipeline
from mentionflow.pipeline.isolation import StageFailure
from mentionflow.spelling.corrector import SpellingCorrector, normalize_tokens
from mentionflow.text.vocabulary import Vocabulary

WORDS = st.sampled_from(["u", "r", "2", "wit", "gonna", "screen", "shot", "sooooo", "goverment", "#ab", "N", "ur", "."])
TEXTS = st.lists(WORDS | st.text(max_size=4) | st.text("aeglnorst", max_size=9), max_size=70).map(" ".join)


@pytest.fixture(scope="module")
def model():
    return Model(get_bundled_model_directory("en"))


@pytest.fixture(scope="module")
def shared_vocabulary():
    return Vocabulary()


def enrich_text(enricher, text):
    return enricher.enrich([{"id": 1, "content": text}])[0]["enrichment"]


def compute_norms(model, texts, entities=(), vocabulary=None, linked_names=None):
    batch = (vocabulary or Vocabulary()).tokenize(texts)
    get_canonical_name = model.feature_extractor.normalizer.get_canonical_name
    normalized = normalize_tokens(batch, entities, model.spelling_corrector, get_canonical_name, linked_names)
    return [norm for _, _, norm, _ in normalized.tokens]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("luv my nissan", "love my Nissan"),
        ("the parcel should come 2morow", "the parcel should come tomorrow"),
        ("i wanna go wit you", "i want to go with you"),
        ("we have 2 kids and 4 dogs", "we have 2 kids and 4 dogs"),
        ("just bought a NISSAN from the dealer", "just bought a Nissan from the dealer"),
        ("he made a u-turn at the lights", "he made a u-turn at the lights"),
        ("the headphone jack is broken", "the headphone jack is broken"),
        ("listening on deezer with my WH-1000XM4", "listening on Deezer with my WH-1000XM4"),
        ("tell @u_plz about http://ex.am/plz/u today", "tell @u_plz about http://ex.am/plz/u today"),
        ("waiting for an hour #BadService #neveragain", "waiting for an hour Bad Service never again"),
    ],
)
def test_enrich_corrects_only_nonstandard_words(enricher, text, expected):
    assert enrich_text(enricher, text)["normalized"]["content"] == expected


def test_corrections_exclude_blocked_words(model):
    header = model.load_weights("spelling").header
    blocked_words = header["never"]
    correction_words = {word for norm in header["normals"][header["standard"] :] for word in norm.split()}
    assert blocked_words
    assert correction_words.isdisjoint(blocked_words)
    elongated_text = " ".join(word + word[-1] * 6 for word in blocked_words)
    assert set(compute_norms(model, [elongated_text])).isdisjoint(blocked_words)


def test_split_and_merged_tokens_keep_offsets(enricher):
    result = enrich_text(enricher, "gonna send a screen shot bc idk")
    tokens = [(token["start"], token["end"], token["norm"]) for token in result["tokens"]]
    assert tokens[:2] == [(0, 3, "going"), (3, 5, "to")]
    assert tokens[4:6] == [(13, 19, "screenshot"), (20, 24, "screenshot")]
    assert result["normalized"]["content"].startswith("going to send a screenshot because")


def test_normalize_tokens_in_entity_changes_only_case(model):
    assert compute_norms(model, ["i love lil wayne"])[2] == "little"
    assert compute_norms(model, ["i love lil wayne"], [EntitySpan(2, 4, "media", 1)])[2:] == ["Lil", "Wayne"]
    assert compute_norms(model, ["ask jack"]) == ["ask", "jack"]
    assert compute_norms(model, ["ask jack"], [EntitySpan(1, 2, "person", 1)]) == ["ask", "Jack"]
    assert compute_norms(model, ["a nurse"], [EntitySpan(1, 2, "job_title", 1)]) == ["a", "nurse"]
    assert compute_norms(model, ["my plz"], [EntitySpan(1, 2, "product", 1)], linked_names={1: "pLZ"}) == ["my", "pLZ"]


def test_normalize_tokens_does_not_merge_across_texts(model):
    assert compute_norms(model, ["screen", "       shot", "gon", "   na"])[:2] == ["screen", "shot"]


@settings(max_examples=80)
@given(texts=st.lists(TEXTS, max_size=5))
def test_norms_are_independent_of_batch_and_cache(model, shared_vocabulary, texts):
    batch_norms = compute_norms(model, texts, vocabulary=shared_vocabulary)
    assert batch_norms == [norm for text in texts for norm in compute_norms(model, [text])]
    assert all(batch_norms)


def test_corrector_exception_fails_only_its_mention(monkeypatch):
    def raise_on_poison(self, batch, is_editable):
        if any(token[0] == "poison" for token in batch.tokens):
            raise ValueError("poison")
        return []

    monkeypatch.setattr(SpellingCorrector, "correct_tokens", raise_on_poison)
    mentions = [create_mention({"id": 1, "content": text}) for text in ("it is poison", "it is fine")]
    failure, record = Pipeline(Settings()).process(mentions)
    assert isinstance(failure, StageFailure)
    assert (failure.stage, record["enrichment"]["normalized"]) == ("respell", {"content": "it is fine"})


def test_spelling_component_is_optional_but_verified_at_startup(model, tmp_path):
    directory = shutil.copytree(model.directory, tmp_path / "model")
    (directory / "spelling.safetensors").write_bytes(b"truncated")
    with pytest.raises(ModelError, match=r"spelling\.safetensors is damaged"):
        Enricher(model=directory)
    manifest = json.loads((directory / "model.json").read_text())
    del manifest["parts"]["spelling"]
    (directory / "model.json").write_text(json.dumps(manifest))
    result = enrich_text(Enricher(model=directory), "ppl like #NewThings")
    assert result["normalized"]["content"] == "people like #NewThings"
