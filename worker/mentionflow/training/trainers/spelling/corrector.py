"""Training a spelling corrector from scratch: the candidate ranker, its precomputed table and the context ranker."""

from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from mentionflow.errors import InputFileError
from mentionflow.ml.lexicon import hash_words_32
from mentionflow.ml.weights import Weights
from mentionflow.spelling.candidates import GENERATOR_BITS, Candidates, Matrix
from mentionflow.spelling.context import DETECTOR_BUCKET_COUNT, IS_TITLE, ContextFeatureExtractor, build_word_records
from mentionflow.spelling.corrector import compute_word_fragment_mask
from mentionflow.spelling.ranker import (
    LAYER_NAMES,
    FeedForwardNetwork,
    RankedCandidates,
    encode_candidate_table,
    select_top_candidates,
)
from mentionflow.text.vocabulary import Indices, Vocabulary, concatenate_ranges
from mentionflow.training.corpus.document import Document
from mentionflow.training.progress import track_progress
from mentionflow.training.recipe import SpellingConfig
from mentionflow.training.trainers.spelling.candidates import CandidateFeaturizer, extract_count_features
from mentionflow.training.trainers.spelling.examples import (
    NormalizationExample,
    NormCounts,
    build_normalization_example,
    count_norms,
    select_merges,
)
from mentionflow.training.trainers.spelling.statistics import SpellingStatistics

_FOLD_COUNT = 10
_RANKING_BATCH_SIZE = 5000
# If the gold form is not a candidate, the unchanged word is the target. It beats a wrong correction, but is not right.
_MISSING_CANDIDATE_WEIGHT = 0.2
_EDITED_TEXT_WEIGHT = 0.3
_CONFIDENT_CORRECTION_PROBABILITY = 0.9
_DETECTOR_WIDTH = 8
_DETECTOR_WEIGHT_DECAY = 20
_MIN_DETECTOR_FEATURE_COUNT = 20
_GROUPS_PER_STEP = 256


class _RankingData(NamedTuple):
    """Listwise ranking data, with one row per candidate.

    Attributes:
        features: The dense features.
        targets: The weight of each candidate as the correct answer.
        group_starts: The first row of each group.
        log_priors: For the context ranker: the score that the network's output is added to.
        detector_ids: For the context ranker: the ids of the error detector's hashed features.
    """

    features: Matrix
    targets: Matrix
    group_starts: Indices
    log_priors: Matrix | None = None
    detector_ids: Indices | None = None


class _RankerHyperparameters(NamedTuple):
    tensor_prefix: str
    width: int
    step_count: int
    learning_rate: float
    weight_decay: float
    input_dropout: float


# The data is small and noisy, so more steps or wider layers overfit.
_CANDIDATE_RANKER = _RankerHyperparameters(
    "ranker", width=64, step_count=600, learning_rate=0.01, weight_decay=0.3, input_dropout=0.05
)
_CONTEXT_RANKER = _RankerHyperparameters(
    "context", width=32, step_count=250, learning_rate=0.005, weight_decay=0.1, input_dropout=0
)


def train_spelling_corrector(
    config: SpellingConfig,
    statistics: SpellingStatistics,
    documents: Sequence[Document],
    seed: int,
    vocabulary_subset: Collection[str] | None = None,
) -> Weights:
    """Train both rankers, and precompute the corrections of the vocabulary.

    Args:
        config: The recipe's `[spelling]` table.
        statistics: The statistics from unlabelled data.
        documents: The labelled posts.
        seed: The random seed.
        vocabulary_subset: If given, only these words are precomputed. That is faster, and gives the same results on
            texts that contain only these words.
    """
    examples = [build_normalization_example(document, statistics.tokenizer) for document in _augment_case(documents)]
    norm_counts = count_norms(examples)
    featurizer = CandidateFeaturizer(config, statistics, norm_counts)
    # Count features are out-of-fold. Otherwise they would leak the label, and the rankers would ignore the rest.
    folds = [examples[index::_FOLD_COUNT] for index in range(min(_FOLD_COUNT, len(examples)))]
    labelled = featurizer.labelled_candidates
    features = featurizer.extract_features(labelled)
    fold_data = [_build_out_of_fold_data(labelled, features, norm_counts, count_norms(fold)) for fold in folds]
    arrays = _fit_ranker(_concatenate([data for _, data in fold_data]), _CANDIDATE_RANKER, seed)
    ranker = FeedForwardNetwork(arrays, "ranker")

    edited = [build_normalization_example(Document(text), statistics.tokenizer) for text in statistics.edited_sample]
    vocabulary = words = list(dict.fromkeys([*statistics.log_frequencies, *norm_counts]))
    if vocabulary_subset is not None:
        required = {*vocabulary_subset, *(word for example in edited for word in example.words)}
        words = [word for word in vocabulary if word in required]
    corrections = _rank_candidates(words, featurizer, norm_counts, ranker)

    context_data = [
        _build_context_data(
            fold, select_top_candidates(candidates, ranker.compute_scores(data.features)), statistics, is_edited=False
        )
        for fold, (candidates, data) in zip(folds, fold_data, strict=True)
        if candidates.words
    ]
    context_data.append(_build_context_data(edited, corrections, statistics, is_edited=True))
    arrays |= _fit_ranker(_concatenate(context_data), _CONTEXT_RANKER, seed)

    norms = list(featurizer.standard_words)
    arrays |= encode_candidate_table(corrections, norms) | statistics.ngram_arrays
    arrays |= {"known": np.unique(hash_words_32(vocabulary)), "facts": featurizer.standard_features}
    probable_names, certain_names = statistics.find_names()
    header = {
        **featurizer.export_header(),
        "normals": norms,
        "names": probable_names,
        "sure_names": certain_names,
        "joined": select_merges(examples),
        "capitalizes": _capitalizes_first_word(documents),
        "caution": config.caution,
    }
    return Weights(header, arrays)


def _augment_case(documents: Sequence[Document]) -> list[Document]:
    """Recase part of a lowercased corpus. Otherwise only edited text has capitals, and they would imply no error."""
    if any(document.text != document.text.lower() for document in documents):
        return list(documents)
    augmented = []
    for index, document in enumerate(documents):
        text = document.text
        recased = text.upper() if index % 23 == 0 else text.capitalize() if index % 3 == 0 else text
        augmented.append(Document(recased, document.spans) if len(recased) == len(text) else document)
    return augmented


def _capitalizes_first_word(documents: Sequence[Document]) -> bool:
    """Return whether the corpus usually capitalizes the correction of a post's lowercase first word."""
    pairs = [(document.text[start:end], norm) for document in documents for start, end, norm in document.spans[:1]]
    is_capitalized = [norm[:1].isupper() for word, norm in pairs if word.islower() and norm.lower() != word]
    return sum(is_capitalized) > len(is_capitalized) / 2


def _build_out_of_fold_data(
    labelled: Candidates, features: Matrix, total_counts: NormCounts, fold_counts: NormCounts
) -> tuple[Candidates, _RankingData]:
    """Return the candidates and features that a fold's words have without the fold's labels, which are the targets."""
    other_counts = {word: total_counts[word] - counts for word, counts in fold_counts.items()}
    rows: list[int] = []
    targets, group_starts = [], []
    for start_row, end_row in pairwise([*labelled.group_starts.tolist(), len(labelled.words)]):
        if counts := fold_counts.get(word := labelled.words[start_row]):
            group = [
                row
                for row in range(start_row, end_row)
                if labelled.generator_masks[row] != GENERATOR_BITS["learned"] or other_counts[word][labelled.norms[row]]
            ]
            if len(group) > 1:
                label_counts = [float(counts[labelled.norms[row]]) for row in group]
                label_counts[0] += _MISSING_CANDIDATE_WEIGHT * (counts.total() - sum(label_counts))
                group_starts.append(len(rows))
                rows += group
                targets += [count / counts.total() ** 0.5 for count in label_counts]
    words, norms = ([column[row] for row in rows] for column in (labelled.words, labelled.norms))
    candidates = Candidates(
        words, norms, [labelled.generator_masks[row] for row in rows], np.array(group_starts, np.intp)
    )
    fold_features = np.hstack([features[rows], extract_count_features(candidates, other_counts)])
    return candidates, _RankingData(fold_features, np.array(targets), candidates.group_starts)


def _rank_candidates(
    words: Sequence[str], featurizer: CandidateFeaturizer, norm_counts: NormCounts, ranker: FeedForwardNetwork
) -> dict[str, RankedCandidates]:
    corrections: dict[str, RankedCandidates] = {}
    starts = range(0, len(words), _RANKING_BATCH_SIZE)
    for start in track_progress(starts, len(starts), "Ranking batches of candidates"):
        candidates = featurizer.generate_candidates(words[start : start + _RANKING_BATCH_SIZE])
        features = np.hstack([featurizer.extract_features(candidates), extract_count_features(candidates, norm_counts)])
        corrections |= select_top_candidates(candidates, ranker.compute_scores(features))
    return corrections


def _build_context_data(
    examples: Sequence[NormalizationExample],
    corrections: Mapping[str, RankedCandidates],
    statistics: SpellingStatistics,
    is_edited: bool,
) -> _RankingData:
    """Return one ranking group for each labelled token that has a candidate correction."""
    tokens = Vocabulary(tokenizer=statistics.tokenizer).tokenize([example.text for example in examples])
    words, word_ids = tokens.segments.vocabulary.words, tokens.segments.word_ids
    lowercased = [form.lower() for form, _ in words]
    is_known = np.array([word in statistics.log_frequencies for word in lowercased], np.bool_)
    corrections_by_id = {word_id: corrections[word] for word_id, word in enumerate(lowercased) if word in corrections}
    entries = build_word_records(words, hash_words_32(lowercased), is_known, corrections_by_id)
    change_probabilities = entries["change_probability"][word_ids]
    norms = [norm for example in examples for norm in example.norms]
    is_labelled = np.array([bool(norm) for norm in norms], np.bool_)
    is_selected = (change_probabilities > 0) & ~compute_word_fragment_mask(tokens, entries) & is_labelled
    if is_edited:
        # Edited text has a few unlabelled errors, so skip confident corrections, except on capitalized non-first words.
        is_name = entries["flags"][word_ids, IS_TITLE] & ~np.isin(np.arange(len(word_ids)), tokens.offsets)
        is_selected &= (change_probabilities < _CONFIDENT_CORRECTION_PROBABILITY) | is_name
    token_indices = np.flatnonzero(is_selected)
    _, features, log_priors, detector_ids = ContextFeatureExtractor(statistics.ngram_arrays).extract_context_features(
        entries, word_ids, tokens.segments.offsets, token_indices
    )
    targets = np.zeros(log_priors.shape)
    for target, index in zip(targets, token_indices.tolist(), strict=True):
        choices = [lowercased[word_ids[index]], *entries["norms"][word_ids[index]]]
        if norms[index] in choices:
            target[choices.index(norms[index])] = _EDITED_TEXT_WEIGHT if is_edited else 1
        else:
            target[0] = _MISSING_CANDIDATE_WEIGHT
    mask = np.isfinite(log_priors)
    group_ids, choice_indices = mask.nonzero()
    group_starts = np.flatnonzero(choice_indices == 0)
    return _RankingData(features[mask], targets[mask], group_starts, log_priors[mask], detector_ids[group_ids])


def _concatenate(parts: Sequence[_RankingData]) -> _RankingData:
    offsets = np.cumsum([0, *(len(part.targets) for part in parts)])
    if not offsets[-1]:
        raise InputFileError("spelling.corpora contain too few corrections to train on. Add more labelled posts.")
    shifted = [
        part._replace(group_starts=part.group_starts + offset) for part, offset in zip(parts, offsets, strict=False)
    ]
    columns = zip(*shifted, strict=True)
    return _RankingData._make(None if column[0] is None else np.concatenate(column) for column in columns)


def _fit_ranker(data: _RankingData, hyperparameters: _RankerHyperparameters, seed: int) -> dict[str, NDArray[Any]]:
    """Fit an MLP with a softmax loss per group. Return its tensors, and the detector's embeddings if it has any."""
    prefix, width, step_count, learning_rate, weight_decay, input_dropout = hyperparameters
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    mean, scale = data.features.mean(axis=0), data.features.std(axis=0) + 0.1
    features = torch.tensor((data.features - mean) / scale, dtype=torch.float32)
    targets = torch.tensor(data.targets, dtype=torch.float32)
    detector_width = 0 if data.detector_ids is None else _DETECTOR_WIDTH
    detector = nn.EmbeddingBag.from_pretrained(
        torch.zeros(DETECTOR_BUCKET_COUNT, _DETECTOR_WIDTH), freeze=False, mode="sum"
    )
    layers = [nn.Linear(len(mean) + detector_width, width), nn.Linear(width, width // 2), nn.Linear(width // 2, 1)]
    network = nn.Sequential(
        nn.Dropout(input_dropout), layers[0], nn.ReLU(), nn.Dropout(0.2), layers[1], nn.ReLU(), layers[2]
    )
    detector_group = {"params": detector.parameters(), "weight_decay": _DETECTOR_WEIGHT_DECAY}
    optimizer = torch.optim.AdamW([{"params": network.parameters()}, detector_group], weight_decay=weight_decay)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, learning_rate, total_steps=step_count)
    if data.detector_ids is not None:
        # Rare features would overfit, so they are masked and their embeddings stay zero.
        counts = np.bincount(data.detector_ids[data.group_starts].ravel(), minlength=DETECTOR_BUCKET_COUNT)
        frequency_mask = torch.tensor(counts >= _MIN_DETECTOR_FEATURE_COUNT, dtype=torch.float32)
    group_sizes = np.diff(data.group_starts, append=len(targets))
    for _ in range(step_count):
        batch = rng.integers(len(group_sizes), size=_GROUPS_PER_STEP)
        rows = concatenate_ranges(data.group_starts[batch], group_sizes[batch])
        inputs = features[rows]
        if data.detector_ids is not None:
            detector_ids = data.detector_ids[rows]
            embedded = detector(torch.tensor(detector_ids), per_sample_weights=frequency_mask[detector_ids])
            inputs = torch.cat([inputs, nn.functional.dropout(embedded, 0.3)], 1)
        scores = network(inputs)[:, 0]
        if data.log_priors is not None:
            scores = scores + torch.tensor(data.log_priors[rows], dtype=torch.float32)
        group_ids = torch.tensor(np.repeat(np.arange(len(batch)), group_sizes[batch]))
        normalizers = torch.zeros(len(batch)).index_add(0, group_ids, scores.clamp(-40, 40).exp())
        loss = (targets[rows] * (normalizers.log()[group_ids] - scores.clamp(-40, 40))).sum() / len(batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()

    arrays = {
        f"{prefix}.{layer_name}.{parameter_name}": parameter.detach().numpy()
        for layer_name, layer in zip(LAYER_NAMES, layers, strict=True)
        for parameter_name, parameter in layer.named_parameters()
    }
    # Fold the standardization into the first layer, so that inference can use raw features.
    weight = arrays[f"{prefix}.first.weight"][:, : len(mean)]
    weight /= scale
    arrays[f"{prefix}.first.bias"] -= weight @ mean
    return arrays | ({"detector": detector.weight.detach().numpy().astype(np.float16)} if detector_width else {})
