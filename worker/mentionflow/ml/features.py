"""Context-independent word features. Training and inference share this code, so a change needs new weights."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, repeat
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mentionflow.lang.code_switching import CodeSwitchingModel
from mentionflow.ml.lexicon import OOV_INDEX, Lexicon, Normalizer
from mentionflow.text.vocabulary import ELONGATION_PATTERN, SHAPE_TABLE, Indices, Word

if TYPE_CHECKING:
    from mentionflow.ml.papers.features import HashedTable

ORTHOGRAPHIC_FEATURES = (
    *("word", "norm", "shape", "kind"),
    *("prefix1", "prefix3", "suffix1", "suffix2", "suffix3", "suffix4"),
)
# The name of the CRF feature that holds a token's part-of-speech tag.
POS_FEATURE = "pos"
# The number of tokens on each side of a token that a CRF's features may use.
WINDOW_RADIUS = 2


class WordFeatures(NamedTuple):
    """The features of a list of words.

    Attributes:
        values: Maps each feature name to its value for each word.
        lexicon_indices: Each word's index in the lexicon, or its norm's if the word itself is unknown.
    """

    values: dict[str, list[str]]
    lexicon_indices: Indices


class FeatureExtractor:
    """Computes the `ORTHOGRAPHIC_FEATURES` and the lexicon classes of words."""

    def __init__(self, lexicon: Lexicon, normalizer: Normalizer) -> None:
        self.lexicon = lexicon
        self.normalizer = normalizer
        self._class_id_strings = np.array([str(class_id) for class_id in range(lexicon.classes.max() + 1)], object)
        self._last_call: tuple[Sequence[Word], WordFeatures] | None = None

    def extract_features(self, words: Sequence[Word]) -> WordFeatures:
        """Return the features of `words`. The result may be shared with other callers, so do not modify it."""
        # The last result is cached, because each tagger in turn requests the same new words.
        if not (last_call := self._last_call) or last_call[0] != words:
            last_call = self._last_call = words, self._compute_features(words)
        return last_call[1]

    def _compute_features(self, words: Sequence[Word]) -> WordFeatures:
        lookup_forms = [get_lookup_form(form, kind) for form, kind in words]
        norms = [self.normalizer.get_norm(form, "word") for form in lookup_forms]
        lexicon_indices = self.lexicon.get_indices(lookup_forms)
        normalized_oov_indices = [
            index
            for index, lexicon_index in enumerate(lexicon_indices.tolist())
            if lexicon_index == OOV_INDEX and norms[index] != lookup_forms[index]
        ]
        if normalized_oov_indices:
            oov_norms = [norms[index] for index in normalized_oov_indices]
            lexicon_indices[normalized_oov_indices] = self.lexicon.get_indices(oov_norms)
        values = {
            "word": lookup_forms,
            "norm": norms,
            "shape": [_truncate_repeats(form.translate(SHAPE_TABLE)) for form, _ in words],
            "kind": [kind for _, kind in words],
            **{f"prefix{length}": [form[:length] for form in lookup_forms] for length in (1, 3)},
            **{f"suffix{length}": [form[-length:] for form in lookup_forms] for length in (1, 2, 3, 4)},
        }
        class_values = self._class_id_strings.take(self.lexicon.classes.take(lexicon_indices, 0).T).tolist()
        values |= zip(self.lexicon.class_names, class_values, strict=True)
        return WordFeatures(values, lexicon_indices)


@lru_cache(4096)
def _truncate_repeats(shape: str) -> str:
    return ELONGATION_PATTERN.sub(r"\1\1", shape)


def get_lookup_form(form: str, kind: str) -> str:
    """Return the lowercase form to look a word up by: without a hashtag's `#`, or a domain's `www.` and suffix."""
    if kind == "url":
        return form.lower().removeprefix("www.").partition(".")[0]
    return (form[1:] if kind == "hashtag" else form).lower()


@dataclass(frozen=True)
class FeatureColumns:
    """The resources that a CRF's features are computed from. A column is one feature's value for each word.

    Attributes:
        feature_extractor: Computes the columns that the bundled models use.
        language: The model's language code.
        code_switching: The model's code-switching component, if it has one.
        tables: The lookup tables of optional feature groups, by name.
    """

    feature_extractor: FeatureExtractor
    language: str
    code_switching: CodeSwitchingModel | None
    tables: Mapping[str, HashedTable]

    def compute_columns(self, names: Iterable[str], words: Sequence[Word]) -> dict[str, list[str]]:
        """Return the value of each named feature for each word, in the order of `names`."""
        names = list(names)
        columns = self.feature_extractor.extract_features(words).values
        if optional_names := [name for name in names if name not in columns]:
            from mentionflow.ml.papers.features import compute_optional_columns

            columns = columns | compute_optional_columns(optional_names, words, columns, self.tables)
        return {name: columns[name] for name in names}


class FeatureIndex:
    """Assigns an id, starting from 1, to each feature value that a model has weights for. Other values have id 0.

    Attributes:
        values_by_feature: The known values of each feature, in the order of their ids.
        ids_by_feature: Maps each feature name and value to its id.
        size: The number of ids, including 0.
    """

    def __init__(self, values_by_feature: Mapping[str, Iterable[str]]) -> None:
        self.values_by_feature = {feature: list(values) for feature, values in values_by_feature.items()}
        self.ids_by_feature: dict[str, dict[str, int]] = {}
        self.size = 1
        for feature, values in self.values_by_feature.items():
            self.ids_by_feature[feature] = dict(zip(values, range(self.size, self.size + len(values)), strict=True))
            self.size += len(values)

    def get_ids(self, columns: Mapping[str, Sequence[str]]) -> Indices:
        """Map feature values to ids.

        Args:
            columns: Maps feature names to their value for each word. Features that are not in the index are ignored.

        Returns:
            An array of shape (features, words), with the features in the index's order.
        """
        rows = [map(ids.get, columns[name], repeat(0)) for name, ids in self.ids_by_feature.items() if name in columns]
        shape = len(rows), len(next(iter(columns.values())))
        return np.fromiter(chain(*rows), np.intp, shape[0] * shape[1]).reshape(shape)
