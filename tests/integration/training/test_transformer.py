"""Transformer models: fine-tuning, distillation, and serving as the model or as the accurate tier."""

import pytest

from mentionflow import Enricher, MentionflowError
from mentionflow.ml.labels import build_bio_labels
from mentionflow.text.patterns import TokenRules
from mentionflow.training.corpus.document import Document
from tests.support.training_fixtures import predict_entities, run_command

pytestmark = pytest.mark.torch

NEWS_MODEL = "dslim/bert-base-NER"


@pytest.fixture(scope="module")
def accurate_enricher():
    """An enricher that sends every text to the accurate tier."""
    return Enricher(accurate=NEWS_MODEL, accurate_labels="LOC=place", accurate_below=1)


@pytest.fixture(scope="module")
def transformer_directory(tmp_path_factory, drug_corpus):
    directory = tmp_path_factory.mktemp("transformer") / "model"
    run_command("train", drug_corpus, "-o", directory, "--engine", "transformer", "--from-scratch", "--epochs", 1)
    return directory


def test_accurate_tier_maps_labels_and_keeps_other_types(accurate_enricher):
    entities = predict_entities(accurate_enricher, "the nurse said Angela Merkel dropped her iPhone")
    assert entities == [("nurse", "job_title"), ("Angela Merkel", "person"), ("iPhone", "product")]
    enrichment = accurate_enricher.enrich([{"id": 1, "content": ""}])[0]["enrichment"]
    assert enrichment["accurate"] == f"{NEWS_MODEL}@1"


def test_accurate_tier_long_text_tags_last_window(accurate_enricher):
    # Each word has many subwords, so that one segment exceeds the model's maximum input length.
    text = "the code is " + "zq7xk9vj3qz8wx " * 100 + "and it was sent by Angela Merkel"
    assert predict_entities(accurate_enricher, text)[-1] == ("Angela Merkel", "person")


def test_accurate_tier_zero_threshold_changes_nothing(transformer_directory, enricher):
    text = "the doctor put me on zolpirex again"
    tiered_enricher = Enricher(accurate=str(transformer_directory), accurate_below=0)
    assert predict_entities(tiered_enricher, text) == predict_entities(enricher, text)


def test_fine_tuned_transformer_serves_as_model(transformer_directory):
    enricher = Enricher(model=transformer_directory)
    assert predict_entities(enricher, "i take Veltrazine every morning") == [("Veltrazine", "drug")]


def test_fine_tuned_transformer_serves_as_accurate_tier(transformer_directory):
    enricher = Enricher(accurate=str(transformer_directory), accurate_labels="drug=product", accurate_below=1)
    assert predict_entities(enricher, "ran out of cortexol in Leeds") == [
        ("cortexol", "product"),
        ("Leeds", "location"),
    ]


def test_train_invalid_encoder_error_names_path(drug_corpus, tmp_path):
    flags = ("--engine", "transformer", "--from-scratch", "--encoder", tmp_path)
    stderr = run_command("train", drug_corpus, "-o", tmp_path / "model", *flags, expected_status=1).stderr
    assert "Cannot load" in stderr and str(tmp_path) in stderr


def test_teacher_uses_student_tokenizer_and_requires_student_types(transformer_directory):
    from mentionflow.training.trainers.transformer import NerTeacher

    teacher, shards = NerTeacher(transformer_directory, TokenRules(joins_hyphens=True)), [[Document("een e-bike")]]
    (example,) = teacher.label_shards(shards, build_bio_labels(["drug"]), {})
    assert [word.form for word in example.words] == ["een", "e-bike"]
    with pytest.raises(MentionflowError, match="entity type 'drug'"):
        teacher.label_shards(shards, build_bio_labels(["town"]), {})


def test_distillation_without_gold_entities_learns_teacher_type(transformer_directory, tmp_path):
    names = [stem + suffix for stem in ("Velo", "Zani", "Corti", "Luxa", "Bino") for suffix in ("xol", "vir", "zepam")]
    (tmp_path / "posts.txt").write_text("".join(f"i take {name} every morning\n" for name in names))
    (tmp_path / "none.conll").write_text("hello\tO\n")
    (tmp_path / "recipe.toml").write_text(f"""
        datasets.posts = {{ files = ["posts.txt"], format = "text" }}
        datasets.none = {{ files = ["none.conll"] }}
        [ner]
        types = ["drug"]
        corpora = {{ none = 1 }}
        neural = {{ epochs = 30 }}
        distil = {{ teacher = "{transformer_directory}", texts = {{ posts = 100 }} }}
    """)
    run_command("train", tmp_path / "recipe.toml", "--data", tmp_path, "-o", tmp_path / "model")
    enricher = Enricher(model=tmp_path / "model")
    assert predict_entities(enricher, "i take Travinol every morning") == [("Travinol", "drug")]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"accurate": "distilbert/distilroberta-base"}, "token classification"),
        ({"accurate": NEWS_MODEL, "accurate_labels": "BRAND=company"}, "'brand'.*loc, misc, org, per"),
        ({"accurate": NEWS_MODEL, "accurate_labels": "ORG"}, "LABEL=type"),
    ],
)
def test_accurate_tier_invalid_setting_error_names_value(settings, message):
    with pytest.raises(MentionflowError, match=message):
        Enricher(**settings)
