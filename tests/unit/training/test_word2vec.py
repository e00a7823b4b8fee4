"""The word2vec trainer."""

import random

import numpy as np
import pytest

pytestmark = pytest.mark.methods
PARAMETERS = {"vector_size": 20, "window": 7, "min_count": 2, "seed": 1}


def test_word2vec_is_deterministic_and_groups_words_by_context():
    from mentionflow.training.papers.word2vec import train_word2vec

    rng = random.Random(0)
    texts = [[f"{topic}{rng.randrange(100)}" for _ in range(10)] for topic in "abc" * 500] + [["rare"], []]
    words, vectors = train_word2vec(texts, **PARAMETERS)
    nearest_indices = np.argsort(-vectors @ vectors.T)[:, 1]
    assert len(words) == 300
    assert [words[index][0] for index in nearest_indices] == [word[0] for word in words]
    assert np.array_equal(train_word2vec(texts, **PARAMETERS)[1], vectors)
    assert train_word2vec([["rare"]], **PARAMETERS)[0] == []
    assert np.isfinite(train_word2vec([["same"] * 10] * 5000, **PARAMETERS)[1]).all()
