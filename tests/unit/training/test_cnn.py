"""The served CNN and its torch counterpart."""

import numpy as np
import pytest

from mentionflow.ml.features import FeatureIndex
from mentionflow.ml.model import Model, get_bundled_model_directory
from mentionflow.text.vocabulary import Segments
from mentionflow.training.corpus.readers import read_corpus
from mentionflow.training.trainers.examples import tokenize_documents
from tests.support.training_fixtures import POSTS_DIRECTORY

MODEL = Model(get_bundled_model_directory("en"))
SEGMENTS = tokenize_documents(read_corpus(POSTS_DIRECTORY / "en-goods.txt")[:200]).segments


def test_cnn_emissions_any_batch_are_bit_identical():
    batched = MODEL.ner.tagger.compute_emissions(SEGMENTS, None)
    unbatched = [
        MODEL.ner.tagger.compute_emissions(Segments.from_sequences([words]), None) for words in SEGMENTS.to_sequences()
    ]
    np.testing.assert_array_equal(batched, np.concatenate(unbatched))


@pytest.mark.torch
def test_cnn_module_bundled_weights_matches_served_emissions():
    import torch

    from mentionflow.training.trainers.cnn import CnnModule, CnnShape

    weights = MODEL.load_weights("ner")
    index, shape = FeatureIndex(weights.header["features"]), CnnShape(*map(weights.header.get, CnnShape._fields))
    module = CnnModule(index, weights.header["labels"], MODEL.lexicon.width, shape)
    module.load_weights(weights)
    values, lexicon_ids = MODEL.feature_extractor.extract_features(SEGMENTS.vocabulary.words)
    inputs = torch.from_numpy(index.get_ids(values).T.copy()), torch.from_numpy(MODEL.lexicon.get_vectors(lexicon_ids))
    expected = module(*inputs, SEGMENTS.word_ids, SEGMENTS.offsets).detach().numpy()
    np.testing.assert_allclose(MODEL.ner.tagger.compute_emissions(SEGMENTS, None), expected, atol=0.25)
