from itertools import pairwise, product

import numpy as np
import pytest

from mentionflow.ml.decoding import Lattice
from mentionflow.ml.labels import build_bio_constraints, build_bio_labels, convert_tags_to_spans
from mentionflow.ml.ner import Calibration, EntityRecognizer
from mentionflow.text.vocabulary import Segments, Word


def compute_path_probabilities(emissions, transitions):
    paths = list(product(range(len(transitions)), repeat=len(emissions)))
    path_scores = [
        emissions[range(len(path)), path].sum() + sum(transitions[pair] for pair in pairwise(path)) for path in paths
    ]
    potentials = np.exp(np.array(path_scores, float))
    return dict(zip(paths, potentials / potentials.sum(), strict=True))


@pytest.mark.parametrize("seed", range(5))
def test_lattice_matches_brute_force(seed):
    rng = np.random.default_rng(seed)
    offsets = np.cumsum([0, *rng.integers(1, 7, 1 + 3 * seed)])
    emissions, transitions = (rng.normal(size=(row_count, 3)).astype(np.float32) for row_count in (offsets[-1], 3))
    expected_path, expected_marginals, expected_counts = [], np.zeros(emissions.shape), np.zeros((3, 3))
    for start, end in pairwise(offsets):
        probabilities = compute_path_probabilities(emissions[start:end], transitions)
        expected_path += max(probabilities, key=probabilities.get)
        for path, probability in probabilities.items():
            expected_marginals[range(start, end), path] += probability
            for pair in pairwise(path):
                expected_counts[pair] += probability
    lattice = Lattice.from_offsets(offsets)
    posterior = lattice.run_forward_backward(emissions, transitions)
    assert lattice.decode_viterbi(emissions, transitions).tolist() == expected_path
    np.testing.assert_allclose(posterior.compute_marginals(), expected_marginals, atol=1e-5)
    np.testing.assert_allclose(posterior.compute_transition_counts(), expected_counts, atol=1e-4)


def test_forward_backward_with_many_forbidden_transitions_does_not_underflow():
    emissions = np.full((200, 5), -np.inf, np.float32)
    emissions[::2, 2] = emissions[1::2, 4] = 0
    posterior = Lattice(np.array([0, 200])).run_forward_backward(emissions, build_bio_constraints(5))
    np.testing.assert_allclose(posterior.compute_marginals().sum(1), 1)


@pytest.mark.parametrize("seed", range(5))
def test_entity_confidence_equals_exact_span_probability(seed):
    rng = np.random.default_rng(seed)
    emissions = rng.normal(0, 2, (5, 5)).astype(np.float32)
    emissions[0, 2::2] = -np.inf

    class StubTagger:
        labels = build_bio_labels(["a", "b"])
        transitions = rng.normal(size=(5, 5)).astype(np.float32)

        def compute_emissions(self, segments, pos_tags):
            return emissions.copy()

    segments = Segments.from_sequences([[Word("w", "word")] * 5])
    entities = EntityRecognizer(StubTagger(), Calibration()).predict(segments, np.zeros(5, np.intp)).entities
    probabilities = compute_path_probabilities(emissions, StubTagger.transitions + build_bio_constraints(5))
    assert entities
    for entity in entities:
        expected = sum(
            probability
            for path, probability in probabilities.items()
            if entity[:3] in convert_tags_to_spans([StubTagger.labels[label] for label in path])
        )
        assert entity.confidence == pytest.approx(expected, abs=1e-3)
