"""CRF training schemes, and the equivalence of the served CRF with crfsuite's tagger."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import orjson
import pycrfsuite
import pytest

from mentionflow import Enricher
from mentionflow.ml.crf import CrfTagger
from mentionflow.ml.decoding import Lattice, predict_pos_tags
from mentionflow.ml.labels import UNIVERSAL_POS, build_bio_labels
from mentionflow.ml.model import Model, get_bundled_model_directory
from mentionflow.ml.papers.features import add_tables, read_tables
from mentionflow.ml.weights import Weights
from mentionflow.text.vocabulary import Segments
from mentionflow.training.builder import build_model
from mentionflow.training.corpus.readers import read_corpus
from mentionflow.training.custom_data import CustomRecipeBuilder
from mentionflow.training.papers.feature_groups import FEATURE_GROUPS, select_templates
from mentionflow.training.recipe import DatasetConfig
from mentionflow.training.trainers.crf import AttributeEncoder, convert_crfsuite_models, fit_crfsuite
from mentionflow.training.trainers.examples import build_ner_examples
from tests.support.kafka_harness import MENTIONFLOW
from tests.support.training_fixtures import POSTS_DIRECTORY, predict_entities, run_command

GROUPS_REQUIRING_EXTRA = ["syntax", "word2vec"]


@pytest.mark.parametrize(
    ("task", "groups"),
    [
        ("pos", ["standard"]),
        ("ner", ["standard", "pos"]),
        ("pos", ["trigrams"]),
        ("ner", [group for group in FEATURE_GROUPS if group not in GROUPS_REQUIRING_EXTRA]),
        pytest.param("ner", ["unigrams", *GROUPS_REQUIRING_EXTRA], marks=pytest.mark.methods),
    ],
)
def test_crf_tagger_converted_weights_match_crfsuite(task, groups, build_tables, tmp_path):
    model = Model(get_bundled_model_directory("es"))
    documents = read_corpus(POSTS_DIRECTORY / "en-goods.txt")[:200] + read_corpus(POSTS_DIRECTORY / "es-mixed.txt")
    examples = build_ner_examples(documents, DatasetConfig(files=[]), model.ner.types, {})
    train = Segments.from_sequences([example.words for example in examples[::2]])
    test = Segments.from_sequences([example.words for example in examples[1::2]])
    train_pos, test_pos = predict_pos_tags(model.pos, train), predict_pos_tags(model.pos, test)
    if task == "pos":
        labels, gold, train_pos, test_pos = UNIVERSAL_POS, train_pos, None, None
    else:
        labels, gold = (
            build_bio_labels(model.ner.types),
            np.concatenate([target for _, target in examples[::2]]).argmax(1),
        )
    columns = replace(model.create_feature_columns(build_tables(groups)), language="en")
    templates = select_templates(groups, model.lexicon.class_names, task == "ner")
    train_encoder, crfsuite_path = AttributeEncoder(train, columns, templates, train_pos), tmp_path / "model"
    sequences = map(train_encoder.encode_sequence, range(len(train.offsets) - 1))
    fit_crfsuite(zip(sequences, np.split(gold, train.offsets[1:-1]), strict=True), 0.01, 0.01, 25, crfsuite_path)

    converted = convert_crfsuite_models([crfsuite_path], train_encoder, labels)
    add_tables(converted, columns.tables).save(tmp_path / "weights")
    weights = Weights.load(tmp_path / "weights")
    tagger = CrfTagger(weights, replace(columns, tables=read_tables(weights)))
    emissions, lattice = tagger.compute_emissions(test, test_pos), Lattice(test.offsets)
    predicted = lattice.decode_viterbi(emissions, tagger.transitions)
    marginals = lattice.run_forward_backward(emissions, tagger.transitions).compute_marginals()

    reference = pycrfsuite.Tagger()
    reference.open(str(crfsuite_path))
    test_encoder = AttributeEncoder(test, columns, templates, test_pos, train_encoder.index)
    assert len(set(predicted.tolist())) > 3
    assert tagger.is_slow == ("syntax" in groups)
    for index, (start, end) in enumerate(pairwise(test.offsets)):
        expected = reference.tag(test_encoder.encode_sequence(index))
        assert list(map(str, predicted[start:end])) == expected
        assert marginals[start, int(expected[0])] == pytest.approx(reference.marginal(expected[0], 0), abs=1e-3)

    # No feature depends on the other texts in the batch.
    for words, (start, end) in list(zip(test.to_sequences(), pairwise(test.offsets), strict=True))[:20]:
        unbatched = tagger.compute_emissions(
            Segments.from_sequences([words]), None if test_pos is None else test_pos[start:end]
        )
        np.testing.assert_allclose(unbatched, emissions[start:end], atol=1e-4)


def test_crf_two_steps_with_feature_tables_serves_entities(write_recipe, tmp_path):
    recipe = """
        [ner]
        engine = "crf"
        corpora = { drugs = 2, towns = 6 }
        crf.features = ["constant2", "brown", "name-lists"]
        crf.sources = { brown = ["brown"], names = ["names"] }
        crf.two_steps = true
    """
    model = build_model(*write_recipe(recipe), tmp_path / "model")
    assert {"brown", "names"} <= model.get_component("ner").sources.keys()
    enricher = Enricher(model=tmp_path / "model")
    assert predict_entities(enricher, "ran out of Veltrazine in Leeds") == [("Veltrazine", "drug")]
    assert predict_entities(enricher, "we drove to Fir Cross today") == [("Fir Cross", "town")]
    assert predict_entities(enricher, "") == []


def test_train_features_flag_selects_crf_groups(drug_corpus, tmp_path):
    arguments = ("train", drug_corpus, "-o", tmp_path / "model", "--from-scratch", "--features", "unigrams,trigrams")
    assert "requires engine crf" in run_command(*arguments, "--engine", "filters", expected_status=1).stderr
    run_command(*arguments, "--engine", "crf")
    header = Model(tmp_path / "model").load_weights("ner").header
    assert header["templates"] == [[["form", -1], ["form", 0], ["form", 1]]]
    assert "form" in header["features"] and "suffix3" not in header["features"]


@pytest.mark.parametrize("reduced", ["true", "false"])
def test_crf_reduced_mix_omits_out_of_domain_affixes(reduced, write_recipe, tmp_path):
    recipe = f"""
        [pos]
        corpora = {{ tweets = 4 }}
        mix = {{ news = 3 }}
        crf = {{ features = ["constant2"], l1 = 0, reduced = {reduced} }}
    """
    files = {"tweets": "dogs NOUN\nbark VERB\n", "news": "very ADV\nquickly ADV\n"}
    features = build_model(*write_recipe(recipe, **files), tmp_path / "model").load_weights("pos").header["features"]
    assert "quickly" in features["form"] and "ark" in features["end3"]
    assert ("kly" in features["end3"]) == (reduced == "false")


def test_crf_grid_search_selects_best_penalty(write_recipe, tmp_path, capsys):
    recipe = 'ner = { engine = "crf", corpora = { drugs = 1 }, crf.l1 = [500, 0.01, 900] }'
    build_model(*write_recipe(recipe), tmp_path / "model")
    assert "Selected l1 = 0.01, l2 = 0.3" in capsys.readouterr().err
    enricher = Enricher(model=tmp_path / "model")
    assert predict_entities(enricher, "i take Amtavir every morning") == [("Amtavir", "drug")]


@pytest.mark.methods
def test_worker_syntax_features_matches_enricher(kafka, drug_corpus, tmp_path):
    """The dependency parser is slow, so the worker runs the NER stage in a thread."""
    builder = CustomRecipeBuilder(Model(get_bundled_model_directory("en")), "crf", fine_tune=False, label_map={})
    recipe, loader = builder.build_recipe(read_corpus(drug_corpus), "drugs", [])
    recipe.ner.crf.features = ["standard", "syntax", "lexical", "pos-window", "emoji"]
    build_model(recipe, loader, model_directory := tmp_path / "model")
    mentions = [{"id": index, "content": f"ran out of Veltrazine{index} in Leeds 😭"} for index in range(30)]
    worker = kafka.start_process([*MENTIONFLOW, "run"], model=model_directory).wait_until_ready()
    kafka.send_records(mentions)
    worker.wait_until_delivered(len(mentions))

    def get_entity_texts(records):
        return {record["id"]: [entity["text"] for entity in record["enrichment"]["entities"]] for record in records}

    published = get_entity_texts(orjson.loads(record.value) for record in kafka.read_topic("enriched"))
    assert published == get_entity_texts(Enricher(model=model_directory).enrich(mentions))
    assert published["7"] == ["Veltrazine7"]
