import numpy as np
import pytest

from mentionflow.ml.count_model import FILTER_COMBINATIONS
from mentionflow.ml.labels import build_bio_labels
from mentionflow.ml.model import Model, get_bundled_model_directory
from mentionflow.ml.ner import Calibration, EntityRecognizer
from mentionflow.ml.papers.taggers import CountTagger
from mentionflow.ml.weights import Weights
from mentionflow.text.vocabulary import Vocabulary
from mentionflow.training.corpus.document import Document, Span
from mentionflow.training.recipe import DatasetConfig
from mentionflow.training.trainers.examples import build_ner_examples
from mentionflow.training.trainers.taggers import train_fs_ner

FEATURES = Model(get_bundled_model_directory("en")).feature_extractor
LOCATIONS = ["Nashville", "Knoxville", "New Blorp"]
CORPUS = [Document(f"we flew to {name} today", [Span(11, 11 + len(name), "location")]) for name in LOCATIONS]


def train_and_predict(combination, text, directory):
    examples = build_ner_examples(CORPUS, DatasetConfig(files=["locations"]), ["location"], {})
    train_fs_ner(examples, build_bio_labels(["location"]), FEATURES, combination).save(directory / "weights")
    recognizer = EntityRecognizer(CountTagger(Weights.load(directory / "weights"), FEATURES), Calibration())
    entities = recognizer.predict(Vocabulary().tokenize([text]).segments, np.empty(0, np.intp)).entities
    return [" ".join(text.split()[entity.start_token : entity.end_token]) for entity in entities]


@pytest.mark.parametrize("combination", FILTER_COMBINATIONS)
def test_fs_ner_seen_entity_is_found_by_every_combination(combination, tmp_path):
    assert train_and_predict(combination, "we flew to New Blorp today", tmp_path) == ["New Blorp"]


@pytest.mark.parametrize("combination", FILTER_COMBINATIONS)
def test_fs_ner_unseen_entity_is_found_except_by_term_combination(combination, tmp_path):
    assert train_and_predict(combination, "we flew to Zorbville today", tmp_path) == (
        [] if combination == "TRM" else ["Zorbville"]
    )
