"""Building the lookup tables that CRF feature groups read, from the datasets in a recipe's `crf.sources`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from mentionflow.errors import SettingsError, require_extra
from mentionflow.ml.features import get_lookup_form
from mentionflow.ml.papers.features import (
    MAX_GAZETTEER_NAME_LENGTH,
    MAX_NGRAM_LENGTH,
    HashedTable,
    Hashes64,
    hash_ngrams,
    hash_strings_64,
)
from mentionflow.text.vocabulary import Segments, TokenBatch, Vocabulary
from mentionflow.training.corpus.lexical import read_brown_clusters, read_wordnet_index
from mentionflow.training.datasets import DatasetLoader
from mentionflow.training.papers.feature_groups import get_required_tables
from mentionflow.training.recipe import CrfConfig

# The hyperparameters of Jain et al. (2018).
_WORD2VEC_PARAMETERS = {"vector_size": 100, "window": 7, "min_count": 2}
_WORD2VEC_CLUSTER_COUNT = 40
_INFLECTION_SUFFIXES = {"n": ("s",), "v": ("s", "ed", "ing")}


def build_feature_tables(config: CrfConfig, loader: DatasetLoader, seed: int) -> dict[str, HashedTable]:
    """Build each table that `config.features` requires, keyed by table name.

    Raises:
        SettingsError: A required table has no datasets in `config.sources`, or comes out empty.
    """
    builders: dict[str, Callable[[list[str], DatasetLoader], HashedTable]] = {
        "brown": _build_brown_table,
        "names": _build_gazetteer_table,
        "ngrams": _build_ngram_table,
        "treebank": _build_treebank_table,
        "wordnet": _build_wordnet_table,
        "word2vec": partial(_build_word2vec_table, seed=seed),
    }
    sources = {str(name): datasets for name, datasets in config.sources.items() if datasets}
    group_by_table = {name: group for group in config.features for name in sorted(get_required_tables(group))}
    for name, group in group_by_table.items():
        if name not in sources:
            raise SettingsError(f"Feature group {group} requires data. List its datasets in crf.sources.{name}.")
    tables = {name: builders[name](sources[name], loader) for name in group_by_table}
    for name, table in tables.items():
        if not len(table.keys):
            raise SettingsError(
                f"crf.sources.{name} yields an empty table. Evaluation texts are excluded from it, so add other data."
            )
    return tables


def _build_brown_table(datasets: Sequence[str], loader: DatasetLoader) -> HashedTable:
    paths = loader.get_training_files(datasets)
    return HashedTable.from_words({word: cluster for path in paths for cluster, word, _ in read_brown_clusters(path)})


def _build_treebank_table(datasets: Sequence[str], loader: DatasetLoader) -> HashedTable:
    """Map each word to its POS tags, in descending order of frequency."""
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for document in (document for name in datasets for document in loader.load_training_documents(name, "pos")):
        for start, end, tag in document.spans:
            counts[document.text[start:end].lower()][tag] += 1
    return HashedTable.from_words(
        {word: " ".join(sorted(tags, key=lambda tag: (-tags[tag], tag))) for word, tags in counts.items()}
    )


def _build_wordnet_table(datasets: Sequence[str], loader: DatasetLoader) -> HashedTable:
    """Map each lemma and its regular inflections to the sense count."""
    sense_counts: Counter[str] = Counter()
    for path in loader.get_training_files(datasets):
        for lemma, pos, count in read_wordnet_index(path):
            if "_" not in lemma:
                for form in (lemma, *(_inflect(lemma, suffix) for suffix in _INFLECTION_SUFFIXES.get(pos, ()))):
                    sense_counts[form] += count
    return HashedTable.from_words({word: str(count) for word, count in sense_counts.items()})


def _inflect(lemma: str, suffix: str) -> str:
    if lemma.endswith("y") and lemma[-2:-1] not in "aeiou" and suffix != "ing":
        return lemma[:-1] + ("ies" if suffix == "s" else "ied")
    if suffix == "s":
        return lemma + ("es" if lemma.endswith(("s", "x", "z", "ch", "sh")) else "s")
    return lemma.removesuffix("e") + suffix


def _build_ngram_table(datasets: Sequence[str], loader: DatasetLoader) -> HashedTable:
    segments = _tokenize_unique(loader.load_training_texts(datasets), loader).segments
    index_in_segment = np.arange(len(segments.word_ids)) - np.repeat(segments.offsets[:-1], np.diff(segments.offsets))
    hashes_by_length = enumerate(hash_ngrams(_hash_tokens(segments), segments.offsets, MAX_NGRAM_LENGTH), 1)
    keys = np.unique(np.concatenate([hashes[index_in_segment >= length - 1] for length, hashes in hashes_by_length]))
    return HashedTable(keys, np.arange(len(keys) + 1, dtype=np.uint32).clip(max=1), ["", "known"])


def _build_gazetteer_table(datasets: Sequence[str], loader: DatasetLoader) -> HashedTable:
    """Map each name to the types of the gazetteers that contain it."""
    types_by_hash: dict[int, str] = {}
    for name_type, names in sorted(loader.load_gazetteers(datasets).items()):
        tokens = _tokenize_unique([name.lower() for name in names], loader)
        lengths, last_tokens = np.diff(tokens.offsets), tokens.offsets[1:] - 1
        for length, hashes in enumerate(
            hash_ngrams(_hash_tokens(tokens.segments), tokens.offsets, MAX_GAZETTEER_NAME_LENGTH), 1
        ):
            for name_hash in np.unique(hashes[last_tokens[lengths == length]]).tolist():
                types_by_hash[name_hash] = f"{types_by_hash.get(name_hash, '')} {name_type}".lstrip()
    return HashedTable.from_hashes(types_by_hash)


def _build_word2vec_table(datasets: Sequence[str], loader: DatasetLoader, seed: int) -> HashedTable:
    """Map each word to the k-means cluster of its word2vec vector."""
    with require_extra("methods", "The feature group word2vec"):
        from scipy.cluster.vq import kmeans2

        from mentionflow.training.papers.word2vec import train_word2vec
    segments = _tokenize_unique(loader.load_training_texts(datasets), loader).segments
    sentences = [[get_lookup_form(*word) for word in words] for words in segments.to_sequences()]
    vocabulary, vectors = train_word2vec(sentences, **_WORD2VEC_PARAMETERS, seed=seed)
    if not vocabulary:
        return HashedTable.from_hashes({})
    _, clusters = kmeans2(vectors, min(_WORD2VEC_CLUSTER_COUNT, len(vectors)), minit="++", seed=seed)
    return HashedTable.from_words(dict(zip(vocabulary, map(str, clusters.tolist()), strict=True)))


def _tokenize_unique(texts: Iterable[str], loader: DatasetLoader) -> TokenBatch:
    return Vocabulary(tokenizer=loader.tokenizer).tokenize(list(dict.fromkeys(texts)))


def _hash_tokens(segments: Segments) -> Hashes64:
    return hash_strings_64(get_lookup_form(*word) for word in segments.vocabulary.words)[segments.word_ids]
