"""FS-NER (Filter-Stream Named Entity Recognition): a count-based classifier that can add and remove examples online.

A filter is one group of features: the Term, its Context, its Affixes, its Dictionary class, or the capitalization of a
proper Noun. A chain of filters, such as "TC", counts the labels of each joint value of its features. A combination of
chains predicts the mean label distribution of the joint values that have been counted.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, product, repeat
from typing import NamedTuple

from mentionflow.ml.lexicon import OOV_INDEX, Lexicon

# Based on the term, the term with generalization, the noun, and the context.
FILTER_COMBINATIONS = {
    "TRM": ("T", "TC", "TN", "TCN"),
    "GTRM": ("T", "AC", "DN", "CN"),
    "NON": ("TN", "CN", "AN", "DN"),
    "CTX": ("C", "TC", "AC", "DC", "CN"),
}
# The values of `SpanFeatures.case`.
CAPITALIZED, UNCAPITALIZED = "A", "a"

# Each filter's fields of `SpanFeatures`, by the one-letter code that stored count keys use.
_FIELDS_BY_FILTER = {
    "T": {"t": "term"},
    "C": {"b": "previous_term", "a": "next_term"},
    "A": {"p": "prefix", "s": "suffix"},
    "D": {"l": "gazetteer_class"},
    "N": {"c": "case"},
}
_AFFIX_LENGTH = 3


class SpanFeatures(NamedTuple):
    """The features of a span of tokens. An empty string is a missing value."""

    term: str
    previous_term: str
    next_term: str
    prefix: str
    suffix: str
    gazetteer_class: str
    case: str


class SpanFeatureExtractor:
    """Extracts the features of spans within one text.

    Args:
        forms: Each token's text, with its letter case.
        terms: Each token's normalized text, by which tokens are compared.
        lexicon: Its last class is the dictionary filter. It groups words by the gazetteers that contain them.
    """

    def __init__(self, forms: Sequence[str], terms: Sequence[str], lexicon: Lexicon) -> None:
        self.terms = terms
        self._forms = forms
        lexicon_indices = lexicon.get_indices(terms)
        class_ids = lexicon.classes[lexicon_indices, -1].tolist()
        self._gazetteer_classes = [
            str(class_id) * (lexicon_index != OOV_INDEX)
            for class_id, lexicon_index in zip(class_ids, lexicon_indices.tolist(), strict=True)
        ]

    def extract_span_features(self, start_token: int, end_token: int) -> SpanFeatures:
        """Return the features of the tokens `start_token:end_token`."""
        terms = self.terms
        previous_term = terms[start_token - 1] if start_token else ""
        next_term = terms[end_token] if end_token < len(terms) else ""
        case = CAPITALIZED if self._forms[start_token].lstrip("#@")[:1].isupper() else UNCAPITALIZED
        term = "".join(terms[start_token:end_token])
        prefix, suffix = (term[:_AFFIX_LENGTH], term[-_AFFIX_LENGTH:]) if len(term) > _AFFIX_LENGTH else ("", "")
        return SpanFeatures(
            term, previous_term, next_term, prefix, suffix, self._gazetteer_classes[end_token - 1], case
        )


class CountModel:
    """Label counts by joint feature value.

    Attributes:
        counts: Maps each label to the count of each joint feature value.
    """

    def __init__(self) -> None:
        self.counts: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def update_counts(self, spans: Sequence[SpanFeatures], chains: tuple[str, ...], label: str, delta: int = 1) -> None:
        """Add (`delta` = 1) or remove (`delta` = -1) `spans` as examples of `label`, for each of `chains`."""
        update_counter(self.counts[label], _iter_count_keys(spans, chains), delta)

    def predict_proba(self, span: SpanFeatures, chains: tuple[str, ...]) -> dict[str, float]:
        """Return each label's relative frequency, averaged over the span's joint values that have counts.

        The result is empty if none has.
        """
        frequency_sums: defaultdict[str, float] = defaultdict(float)
        known_key_count = 0
        for key in _iter_count_keys([span], chains):
            label_counts = {label: counts[key] for label, counts in self.counts.items() if key in counts}
            if total := sum(label_counts.values()):
                known_key_count += 1
                for label, count in label_counts.items():
                    frequency_sums[label] += count / total
        return {label: frequency_sum / known_key_count for label, frequency_sum in frequency_sums.items()}


def update_counter[K: Hashable](counter: Counter[K], keys: Iterable[K], delta: int) -> None:
    """Increment (`delta` = 1) or decrement (`delta` = -1) the count of each key.

    A key whose count reaches zero is deleted, so `key in counter` means that its count is positive.
    """
    if delta > 0:
        counter.update(keys)
        return
    for key in keys:
        counter[key] -= 1
        if not counter[key]:
            del counter[key]


def _iter_count_keys(spans: Sequence[SpanFeatures], chains: tuple[str, ...]) -> Iterator[str]:
    """Yield each joint value that has no missing feature. It works by column, because one correction has hundreds."""
    columns = dict(zip(SpanFeatures._fields, zip(*spans, strict=True), strict=False))
    rows = (zip(repeat(key_prefix), *map(columns.__getitem__, fields)) for key_prefix, fields in _expand_chains(chains))
    return map(" ".join, filter(all, chain.from_iterable(rows if spans else ())))


@cache
def _expand_chains(chains: tuple[str, ...]) -> list[tuple[str, tuple[str, ...]]]:
    """Return every choice of one field per filter of a chain, with the key prefix that keeps its counts separate."""
    return [
        ("".join(code for code, _ in choice), tuple(field for _, field in choice))
        for filters in chains
        for choice in product(*(_FIELDS_BY_FILTER[name].items() for name in filters))
    ]
