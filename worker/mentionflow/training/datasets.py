"""Loading a recipe's datasets by name, with hold-out filtering and provenance tracking."""

import copy
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property
from glob import glob
from pathlib import Path
from typing import Self

from mentionflow.errors import InputFileError, SettingsError, require_torch
from mentionflow.ml.labels import OUTSIDE_LABEL
from mentionflow.ml.model import DatasetProvenance
from mentionflow.text.patterns import TokenRules
from mentionflow.text.tokenizer import Tokenizer, get_tokenizer
from mentionflow.training.corpus.document import CorpusLabelMap, CorpusTask, Document, Span, map_label
from mentionflow.training.corpus.lexical import read_gazetteer, read_spelling_corpus
from mentionflow.training.corpus.readers import apply_standoff_labels, read_corpus
from mentionflow.training.recipe import DatasetConfig, Recipe

_WORDFREQ_PROVENANCE = DatasetProvenance(
    origin="Speer 2022, github.com/rspeer/wordfreq, from Wikipedia, OpenSubtitles, SUBTLEX, Google Books and others",
    licence="data CC BY-SA 4.0, code Apache 2.0",
)
_WORD = re.compile(r"\w+")
_MID_SENTENCE_WORD = re.compile(r"(?<=[^\W\d_][ -])\w+")
# A particle is a short, frequent word such as "of" or "van", which stays lowercase inside a name.
_MAX_PARTICLE_LENGTH = 3
_MIN_PARTICLE_COUNT = 100


class DatasetLoader:
    """Loads a recipe's datasets, and records the provenance of those used for training, for the model card."""

    def __init__(self, recipe: Recipe, data_directory: Path) -> None:
        self._provenance: dict[str, DatasetProvenance] = {}
        self._recipe = recipe
        self._data_directory = data_directory
        self._in_memory: dict[str, list[Document]] = {}
        # Several datasets and components may read the same file.
        self._read_corpus = cache(read_corpus)

    @cached_property
    def token_rules(self) -> TokenRules:
        """The tokenizer rules of the model being trained, which training data must be tokenized with."""
        return self._recipe.resolve_token_rules()

    @property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer for `token_rules`."""
        return get_tokenizer(self.token_rules)

    def add_dataset(self, name: str, documents: list[Document], config: DatasetConfig) -> None:
        """Register an in-memory dataset, and add its `config` to the recipe."""
        self._recipe.datasets[name] = config
        self._in_memory[name] = documents

    def exclude_documents(self, documents: Iterable[Document]) -> Self:
        """Return a copy of this loader that also holds out `documents`."""
        loader = copy.copy(self)
        loader._held_out_keys = self._held_out_keys | {document.compute_dedup_key() for document in documents}
        return loader

    def get_config(self, name: str) -> DatasetConfig:
        """Return the recipe's `[datasets.NAME]` table."""
        if name not in self._recipe.datasets:
            raise SettingsError(f"The recipe has no dataset {name!r}. Add a [datasets.{name}] table.")
        return self._recipe.datasets[name]

    def find_files(self, name: str) -> list[Path]:
        """Expand a dataset's file patterns, without recording provenance. Each pattern must match a file."""
        paths, root = [], self._data_directory
        for pattern in self.get_config(name).files:
            literal_path = root / pattern
            # Path.glob does not accept an absolute pattern.
            matches = [pattern] if literal_path.is_file() else glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207
            if not matches:
                raise InputFileError(f"Dataset {name}: no file matches {literal_path}. Check --data.")
            paths += sorted(root / match for match in matches)
        return paths

    def get_training_files(self, names: Sequence[str]) -> list[Path]:
        """Return the files of the named datasets, and record their provenance."""
        self.record_datasets(names)
        return [path for name in names for path in self.find_files(name)]

    def load_training_documents(self, name: str, task: CorpusTask = "ner") -> list[Document]:
        """Return a dataset's documents except the held-out ones, and record its provenance."""
        self.record_datasets([name])
        held_out = self._held_out_keys
        documents = self.load_documents(name, task)
        return [document for document in documents if not held_out or document.compute_dedup_key() not in held_out]

    def load_training_texts(self, names: Iterable[str]) -> list[str]:
        """Return the texts of the named datasets' training documents, ignoring their labels."""
        return [document.text for name in names for document in self.load_training_documents(name, "text")]

    def load_documents(self, name: str, task: CorpusTask = "ner") -> list[Document]:
        """Return all of a dataset's documents, including held-out ones, without recording provenance."""
        if name in self._in_memory:
            return self._in_memory[name]
        config = self.get_config(name)
        if config.case_from and task == "text":
            task = "ner"  # Truecasing needs the entity spans.
        documents: list[Document] = []
        for path in self.find_files(name):
            if config.format == "norm":
                documents += map(_label_non_entities, read_spelling_corpus(path))
            else:
                documents += self._read_corpus(path, "text" if config.standoff else task, config.format, config.only)
        if config.case_from:
            documents = truecase_documents(documents, self.load_training_texts(config.case_from), config.labels)
        return list(apply_standoff_labels(documents, config.standoff)) if config.standoff else documents

    def load_gazetteers(self, datasets: Iterable[str]) -> dict[str, list[str]]:
        """Return the sorted gazetteer entries by type. A gazetteer's `labels` maps file name patterns to types."""
        entries: defaultdict[str, set[str]] = defaultdict(set)
        for name in datasets:
            config = self.get_config(name)
            if not config.labels:
                raise SettingsError(f'Gazetteer {name} has no type. Set one, as in labels = {{ "*" = "brand" }}.')
            for path in self.get_training_files([name]):
                for pattern, name_type in config.labels.items():
                    if path.match(pattern):
                        entries[str(name_type)] |= read_gazetteer(path, config.columns)
        return {name_type: sorted(values) for name_type, values in entries.items()}

    def load_word_frequencies(self, language: str, wordlist: str = "best") -> dict[str, float]:
        """Return the relative word frequencies of `language` from the wordfreq package, and record its provenance."""
        with require_torch("Training on word frequency lists"):
            import wordfreq
        if language not in wordfreq.available_languages(wordlist):
            available = ", ".join(sorted(wordfreq.available_languages(wordlist)))
            raise SettingsError(f"wordfreq has no list for {language!r}. Available languages: {available}.")
        self._provenance["wordfreq"] = _WORDFREQ_PROVENANCE
        return wordfreq.get_frequency_dict(language, wordlist)

    def record_datasets(self, names: Iterable[str]) -> None:
        """Record the origin and licence of the named datasets."""
        for name in names:
            config = self.get_config(name)
            self._provenance[name] = DatasetProvenance(origin=config.origin, licence=config.licence)

    def record_pretrained_models(self, names: Iterable[str]) -> None:
        """Record the named pretrained models, with the licences from the recipe's `model_licences`."""
        for name in names:
            licence = self._recipe.model_licences.get(name, "see its card")
            self._provenance[Path(name).name] = DatasetProvenance(origin="pretrained model " + name, licence=licence)

    def inherit_provenance(self, provenance: Mapping[str, DatasetProvenance]) -> None:
        """Record the provenance of a base or teacher model. A name already used for other data gets a prefix."""
        for name, entry in provenance.items():
            while self._provenance.get(name, entry) != entry:
                name = f"earlier {name}"
            self._provenance[name] = entry

    def pop_provenance(self) -> dict[str, DatasetProvenance]:
        """Return and clear the provenance recorded since the last call."""
        provenance, self._provenance = self._provenance, {}
        return provenance

    @cached_property
    def _held_out_keys(self) -> set[str]:
        documents = (document for name in self._recipe.hold_out for document in self.load_documents(name, "text"))
        return {document.compute_dedup_key() for document in documents} - {""}


def truecase_documents(
    documents: Sequence[Document], cased_texts: Iterable[str], label_map: CorpusLabelMap
) -> list[Document]:
    """Restore capitalization in a lowercased corpus, so that a model can learn case features from it.

    Each word gets its most frequent mid-sentence casing in `cased_texts`. The first word and entities are capitalized,
    except entities whose label can map to O under `label_map`.
    """
    casings: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for text in cased_texts:
        for word in () if text.isupper() else _MID_SENTENCE_WORD.findall(text):
            casings[word.lower()][word] += 1
    best_casing = {word: counts.most_common(1)[0][0] for word, counts in casings.items()}
    particles = {
        word
        for word, counts in casings.items()
        if len(word) <= _MAX_PARTICLE_LENGTH and counts[word] >= _MIN_PARTICLE_COUNT
    }
    optional_labels = {label for label in label_map if OUTSIDE_LABEL in map_label(label, label_map)}

    def truecase_document(document: Document) -> Document:
        entities = [span for span in document.spans if span.label not in optional_labels]

        def truecase_word(match: re.Match[str]) -> str:
            word, offset = best_casing.get(match[0], match[0]), match.start()
            in_entity = any(
                offset == start or (start < offset < end and word not in particles) for start, end, _ in entities
            )
            word = word.capitalize() if word.islower() and (in_entity or offset == 0) else word
            return word if len(word) == len(match[0]) else match[0]  # A change in length would invalidate offsets.

        return Document(_WORD.sub(truecase_word, document.text), document.spans, document.token_offsets)

    return list(map(truecase_document, documents))


def _label_non_entities(document: Document) -> Document:
    """Label as O each word whose normal form is lowercase, and each corrected word that starts a sentence."""
    spans, is_sentence_start = [], True
    for start, end, norm in document.spans:
        is_corrected = norm.lower() != document.text[start:end].lower()
        if norm.islower() or (is_sentence_start and is_corrected):
            spans.append(Span(start, end, OUTSIDE_LABEL))
        is_sentence_start = norm.endswith((".", "!", "?")) or (is_sentence_start and norm.startswith("@"))
    return Document(document.text, spans)
