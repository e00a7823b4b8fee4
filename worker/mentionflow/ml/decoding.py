"""The tagger interface, and batched Viterbi and forward-backward decoding.

Sequences are sorted by length and packed in time-major order, as in PyTorch's `PackedSequence`. Each time step is then
one array operation over the sequences that have not ended.
"""

from collections.abc import Sequence
from functools import cache, cached_property, lru_cache
from itertools import cycle, pairwise
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from mentionflow.ml.blas import multiply_matrices
from mentionflow.text.vocabulary import Indices, Segments

type ScoreArray = NDArray[np.float32]
type Probabilities = NDArray[np.float64]

# The score of a forbidden label or transition: low enough never to be chosen, high enough that exp() is not zero.
FORBIDDEN_SCORE = -100.0
# Replaces -inf where BLAS might multiply it by zero, which would give NaN.
_MIN_FINITE_SCORE = np.float32(-1e30)
# One step multiplies a value by at least exp(FORBIDDEN_SCORE), so rescaling every third step prevents underflow.
_RESCALING_SCHEDULE = (False, False, True)
# Up to this many sequences, numpy's call overhead exceeds the arithmetic.
_MAX_SMALL_BATCH_SIZE = 4


class Tagger(Protocol):
    """A sequence model that scores labels. Each engine implements this."""

    @property
    def labels(self) -> Sequence[str]:
        """The label of each score column."""

    @property
    def transitions(self) -> ScoreArray:
        """The score of each transition, of shape (previous label, next label)."""

    @property
    def is_slow(self) -> bool:
        """Whether a batch may take seconds."""

    def compute_emissions(self, segments: Segments, pos_tags: Indices) -> ScoreArray:
        """Score each label at each token.

        Args:
            segments: The tokens to score.
            pos_tags: Each token's index in `UNIVERSAL_POS`. Empty for a part-of-speech tagger.

        Returns:
            A new array of shape (tokens, labels), which the caller may modify.
        """


def predict_pos_tags(tagger: Tagger, segments: Segments) -> Indices:
    """Return the index in `UNIVERSAL_POS` of each token's part-of-speech tag."""
    paths = []
    for _, subset in segments.iter_slices():
        emissions = tagger.compute_emissions(subset, np.empty(0, np.intp))
        paths.append(Lattice.from_offsets(subset.offsets).decode_viterbi(emissions, tagger.transitions))
    return np.concatenate(paths)


class Lattice:
    """The packed layout of a batch of sequences.

    Args:
        offsets: Sequence i has the tokens `offsets[i]:offsets[i + 1]`. No sequence may be empty.
    """

    def __init__(self, offsets: Indices) -> None:
        self.offsets = offsets
        lengths = offsets[1:] - offsets[:-1]
        by_length = (-lengths).argsort(kind="stable")
        time_steps = np.arange(lengths.max(initial=0))[:, None]
        is_active = time_steps < lengths[by_length]
        # The token index at each packed position, reading the sequences forward and backward.
        self._forward_order = (offsets[by_length] + time_steps)[is_active]
        self._backward_order = (offsets[by_length + 1] - 1 - time_steps)[is_active]
        step_offsets = np.append(0, is_active.sum(1).cumsum())
        self._final_positions = step_offsets[lengths[by_length] - 1] + np.arange(len(lengths))
        # For each time step after the first: the packed positions of its sequences one step earlier, and at this step.
        self._steps = [
            (slice(previous_start, previous_start + end - start), slice(start, end))
            for (previous_start, start), (_, end) in pairwise(pairwise(step_offsets.tolist()))
        ]

    @staticmethod
    def from_offsets(offsets: Indices) -> Lattice:
        """Return the lattice for `offsets`, from a cache if there is only one sequence.

        Building the layout takes a tenth of a single mention's time, and for one sequence depends only on its length.
        """
        return _get_single_sequence_lattice(offsets.item(1)) if len(offsets) == 2 else Lattice(offsets)

    def decode_viterbi(self, emissions: ScoreArray, transitions: ScoreArray) -> Indices:
        """Find the best path of each sequence.

        Args:
            emissions: Scores of shape (tokens, labels).
            transitions: Scores of shape (previous label, next label).

        Returns:
            The label index of each token.
        """
        best_scores = np.maximum(emissions.take(self._forward_order, 0), _MIN_FINITE_SCORE)
        incoming = transitions.T.copy()
        max_plus = _MaxPlusProduct(incoming, len(self._final_positions))
        for previous, current in self._steps:
            current_scores = best_scores[current]
            current_scores += max_plus.apply(best_scores[previous])
        packed_path = np.empty(len(best_scores), np.intp)
        packed_path[self._final_positions] = best_scores.take(self._final_positions, 0).argmax(1)
        for previous, current in reversed(self._steps):
            (best_scores[previous] + incoming.take(packed_path[current], 0)).argmax(1, packed_path[previous])
        path = np.empty_like(packed_path)
        path[self._forward_order] = packed_path
        return path

    def run_forward_backward(self, emissions: ScoreArray, transitions: ScoreArray) -> Posterior:
        """Compute the posterior distribution over paths. The arguments are those of `decode_viterbi`."""
        token_count, label_count = emissions.shape
        # On short rows, argmax is faster than max.
        max_emissions = emissions[np.arange(token_count), emissions.argmax(1), None]
        # float64 can represent a forbidden label after a forbidden transition.
        potentials = np.exp(np.maximum(emissions - max_emissions, FORBIDDEN_SCORE), dtype=np.float64)
        transition_potentials = np.exp(transitions, dtype=np.float64)
        # Both passes run at once: the left half of a row is the forward message, the right half the backward one.
        block_diagonal = np.zeros((2 * label_count, 2 * label_count))
        block_diagonal[:label_count, :label_count] = transition_potentials
        block_diagonal[label_count:, label_count:] = transition_potentials.T
        token_by_message, messages_by_token = self._message_indices
        messages = potentials.take(token_by_message, 0)
        message_pairs, half_sum_matrix = (
            messages.reshape(token_count, 2 * label_count),
            _get_half_sum_matrix(label_count),
        )
        for (previous, current), should_rescale in zip(self._steps, cycle(_RESCALING_SCHEDULE)):
            current_pairs = message_pairs[current]
            current_pairs *= multiply_matrices(message_pairs[previous], block_diagonal)
            if should_rescale:
                current_pairs /= multiply_matrices(current_pairs, half_sum_matrix)
        forward, backward = messages.take(messages_by_token, 0)
        return Posterior(self.offsets, forward, backward, transition_potentials)

    @cached_property
    def _message_indices(self) -> tuple[Indices, Indices]:
        """The token of each interleaved forward and backward message, and the inverse mapping of shape (2, tokens)."""
        token_indices = np.stack([self._forward_order, self._backward_order], axis=1)
        message_indices = np.empty((2, len(token_indices)), np.intp)
        message_indices[(0, 1), token_indices] = np.arange(token_indices.size).reshape(-1, 2)
        return token_indices.ravel(), message_indices


@lru_cache(256)
def _get_single_sequence_lattice(length: int) -> Lattice:
    return Lattice(np.array([0, length]))


class _MaxPlusProduct:
    """Computes, for each next label, the maximum over previous labels of their score plus the transition score.

    This is most of Viterbi's cost. Plain numpy broadcasting takes twice as long as either method here.
    """

    def __init__(self, incoming: ScoreArray, max_batch_size: int) -> None:
        label_count = len(incoming)
        self._incoming = incoming.reshape(1, -1)
        self._previous_labels, self._group_starts = _get_label_pair_indices(label_count)
        if max_batch_size > _MAX_SMALL_BATCH_SIZE:
            self._augmented_transitions = np.stack([np.ones_like(incoming), incoming.T], axis=2)
            self._augmented_scores = np.ones((label_count, 2, max_batch_size), np.float32)

    def apply(self, scores: ScoreArray) -> ScoreArray:
        if len(scores) <= _MAX_SMALL_BATCH_SIZE:
            return np.maximum.reduceat(scores.take(self._previous_labels, 1) + self._incoming, self._group_starts, 1)
        # The dot product of (1, transition) and (score, 1) is exactly their sum, so BLAS can compute all the sums.
        augmented_scores = self._augmented_scores[..., : len(scores)]
        augmented_scores[:, 0] = scores.T
        maxima: ScoreArray = np.maximum.reduce(self._augmented_transitions @ augmented_scores).T
        return maxima


@cache
def _get_label_pair_indices(label_count: int) -> tuple[Indices, Indices]:
    return np.tile(np.arange(label_count), label_count), np.arange(label_count) * label_count


@cache
def _get_half_sum_matrix(label_count: int) -> Probabilities:
    """Return the matrix whose product with a row replaces each element by the sum of its half of the row."""
    return np.kron(np.eye(2), np.ones((label_count, label_count))).astype(np.float64)


class Posterior(NamedTuple):
    """The distribution over paths that `Lattice.run_forward_backward` computes.

    Attributes:
        offsets: The lattice's sequence offsets.
        forward: The forward messages, of shape (tokens, labels). Each row includes its token's emission potential,
            and has an arbitrary scale.
        backward: The backward messages, in the same form.
        transition_potentials: The exponential of the transition scores.
    """

    offsets: Indices
    forward: Probabilities
    backward: Probabilities
    transition_potentials: Probabilities

    def compute_marginals(self) -> Probabilities:
        """Return the probability of each label at each token."""
        marginals = np.empty_like(self.backward)
        multiply_matrices(self.forward[:-1], self.transition_potentials, marginals[1:])
        marginals[self.offsets[:-1]] = 1
        marginals *= self.backward
        marginals /= multiply_matrices(marginals, np.ones((len(self.transition_potentials), 1)))
        return marginals

    def compute_transition_probabilities(
        self, token_indices: Indices, labels: Indices, next_labels: Indices
    ) -> Probabilities:
        """Return P(the next token has `next_labels[i]` | token `token_indices[i]` has `labels[i]`) for each i.

        The probability is zero for the last token of a sequence.
        """
        next_indices = token_indices + 1
        potentials = self.transition_potentials.take(labels, 0) * self.backward.take(next_indices, 0, mode="clip")
        has_next = next_indices < self.offsets[self.offsets.searchsorted(next_indices)]
        selected_potentials = potentials[np.arange(len(token_indices)), next_labels]
        probabilities: Probabilities = selected_potentials / np.add.reduce(potentials, 1) * has_next
        return probabilities

    def compute_transition_counts(self) -> Probabilities:
        """Return the expected count of each transition, of shape (previous label, next label). Training uses this."""
        non_initial_indices = np.setdiff1d(np.arange(self.offsets[-1]), self.offsets, assume_unique=True)
        forward, backward = self.forward[non_initial_indices - 1], self.backward[non_initial_indices]
        normalizers = (forward @ self.transition_potentials * backward).sum(1, keepdims=True)
        counts: Probabilities = (forward / normalizers).T @ backward * self.transition_potentials
        return counts
