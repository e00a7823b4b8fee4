"""Updating a trained spelling corrector with new pairs. This needs neither torch nor the original training data."""

from collections import Counter

import numpy as np

from mentionflow.errors import InputFileError
from mentionflow.ml.lexicon import hash_words_32
from mentionflow.ml.model import Model
from mentionflow.ml.weights import Weights
from mentionflow.spelling.ranker import MAX_RANKED_CANDIDATES, CandidateTable, RankedCandidates, encode_candidate_table
from mentionflow.training.datasets import DatasetLoader
from mentionflow.training.progress import log_progress
from mentionflow.training.recipe import SpellingConfig
from mentionflow.training.trainers.spelling.examples import (
    build_normalization_example,
    count_bigrams,
    count_norms,
    load_spelling_documents,
    select_merges,
)

# The base model's distribution is a prior with this pseudocount.
_PRIOR_COUNT = 0.5
_MIN_COUNT_TO_OVERRIDE_STANDARD_WORD = 3


def update_spelling_corrector(
    config: SpellingConfig, loader: DatasetLoader, base_model: Model
) -> tuple[Weights, dict[str, str]]:
    """Merge the pairs in `config.corpora` into the precomputed corrections of `base_model`.

    Returns:
        The updated weights, and the new corrections that apply in every context.
    """
    documents = load_spelling_documents(config, loader)
    examples = [build_normalization_example(document, loader.tokenizer) for document in documents]
    loader.inherit_provenance(base_model.get_component("spelling").sources)
    base = base_model.load_weights("spelling")
    norm_counts, merges = count_norms(examples), select_merges(examples)
    if not norm_counts and not merges:
        raise InputFileError("The spelling pairs contain no alphanumeric words to train on.")
    table, hashes = CandidateTable(base), hash_words_32(list(norm_counts))
    priors = table.get_candidates(hashes)
    standard_words = {word for word in norm_counts if word in table.generators.ranks or len(word) == 1}
    corrections = {
        word: _compute_posterior(word, counts, priors.get(index, []), word in standard_words)
        for index, (word, counts) in enumerate(norm_counts.items())
    }
    unambiguous = {
        word: ranked[0][0]
        for word, ranked in corrections.items()
        if ranked and len(norm_counts[word]) == 1 and word not in standard_words
    }
    corrected_count = sum(map(bool, corrections.values())) + len(merges)
    log_progress(f"Read {len(examples):,} posts, which correct {corrected_count:,} distinct words")

    norms = list(base.header["normals"])
    is_unchanged = ~np.isin(base.arrays["option_keys"], hashes)
    columns = {
        name: np.append(base.arrays[name][is_unchanged], new_rows)
        for name, new_rows in encode_candidate_table(corrections, norms).items()
    }
    order = np.argsort(columns["option_keys"], kind="stable")
    arrays = {name: column[order] for name, column in columns.items()}
    arrays["known"] = np.union1d(base.arrays["known"], hashes)
    bigram_counts = count_bigrams(examples)
    merges |= {bigram: norm for bigram, norm in base.header["joined"].items() if bigram not in bigram_counts}
    return Weights(base.header | {"normals": norms, "joined": merges}, base.arrays | arrays), unambiguous


def _compute_posterior(word: str, counts: Counter[str], prior: RankedCandidates, is_standard: bool) -> RankedCandidates:
    """Combine label counts with the prior. Unanimous labels override it, but correcting a standard word takes more."""
    has_enough_evidence = word in counts or not is_standard or counts.total() >= _MIN_COUNT_TO_OVERRIDE_STANDARD_WORD
    if len(counts) == 1 and has_enough_evidence:
        return [(norm, 1.0) for norm in counts if norm != word]
    weights = {norm: float(count) for norm, count in counts.items() if norm != word}
    for norm, probability in prior:
        weights[norm] = weights.get(norm, 0) + probability * _PRIOR_COUNT
    posterior = [(norm, weight / (counts.total() + _PRIOR_COUNT)) for norm, weight in weights.items()]
    return sorted(posterior, key=lambda correction: -correction[1])[:MAX_RANKED_CANDIDATES]
