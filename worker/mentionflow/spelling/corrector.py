"""Spelling correction and case restoration for a batch of tokens.

An entity may get its usual letter case, but is never replaced by another word.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mentionflow.ml.lexicon import find_keys, hash_word_32, hash_words_32
from mentionflow.ml.ner import EntitySpan
from mentionflow.ml.weights import Weights
from mentionflow.spelling.context import (
    IS_SINGLE_CHARACTER,
    IS_WORD,
    ContextFeatureExtractor,
    WordRecords,
    build_word_records,
    hash_bigrams,
)
from mentionflow.spelling.hashtags import HashtagSplitter
from mentionflow.spelling.ranker import CandidateTable, FeedForwardNetwork, is_correctable
from mentionflow.text.vocabulary import MAX_FORM_LENGTH, Indices, Segments, TokenBatch, TokenStrings, Word

# A start token, an exclusive end token, and the text that replaces those tokens in the normalized text.
type Replacement = tuple[int, int, str]

_HYPHEN_HASH = hash_word_32("-")
_HASHTAG_CACHE_SIZE = 20_000
_MAX_ACRONYM_LENGTH = 4
# An entity that is more likely wrong than right keeps its original case.
_MIN_RECASING_CONFIDENCE = 0.5
# A word without a known usual casing needs a more confident entity.
_MIN_UNKNOWN_WORD_RECASING_CONFIDENCE = 0.8
# Entities of these types are common nouns, which have no case to restore.
_COMMON_NOUN_TYPES = frozenset({"job_title"})


class SpellingCorrector:
    """The `spelling` component of a model. Apply it with `normalize_tokens`.

    Attributes:
        usual_casings: The usual casing of each word that is rarely written in lowercase, by its lowercase form.
        capitalizes_sentences: Whether the language's training corpus capitalizes the first word of a sentence.
        split_hashtag: `HashtagSplitter.split`, with a cache.
    """

    def __init__(self, weights: Weights) -> None:
        header = weights.header
        self._candidate_table = CandidateTable(weights)
        self.usual_casings: dict[str, str] = {form.lower(): form for form in header["names"] + header["sure_names"]}
        # The words that are almost never lowercase. They are recased even outside an entity.
        self._always_cased_words = frozenset(form.lower() for form in header["sure_names"])
        self.capitalizes_sentences: bool = header["capitalizes"]
        self._unchanged_bias: float = header["caution"]
        self._bigram_norms: dict[str, str] = header["joined"]
        word_hashes = hash_words_32([word for bigram in self._bigram_norms for word in bigram.split(" ")])
        self._bigram_hashes = np.sort(hash_bigrams(word_hashes[::2], word_hashes[1::2]))
        self._context_extractor = ContextFeatureExtractor(weights.arrays)
        self._context_network = FeedForwardNetwork(weights.arrays, "context")
        self._detector = weights.arrays["detector"].astype(np.float64)
        splitter = HashtagSplitter(self._candidate_table.generators.ranks, self.usual_casings)
        self.split_hashtag = lru_cache(_HASHTAG_CACHE_SIZE)(splitter.split)

    def correct_tokens(self, batch: TokenBatch, is_editable: NDArray[np.bool_]) -> Iterator[tuple[int, str]]:
        """Yield the index and norm of each editable token that changes on its own."""
        vocabulary, word_ids = batch.segments.vocabulary, batch.segments.word_ids
        is_context_free = vocabulary.get_cached_table(self._compute_context_free_mask)[word_ids]
        for index in (is_context_free & is_editable).nonzero()[0].tolist():
            _, cleaned, _, kind = batch.tokens[index]
            yield index, self.split_hashtag(cleaned) if kind == "hashtag" else self.usual_casings[cleaned]
        records = vocabulary.get_cached_table(self._compute_word_records)
        (indices,) = ((records["change_probability"][word_ids] > 0) & is_editable).nonzero()
        if not len(indices) or not len(indices := indices[~compute_word_fragment_mask(batch, records)[indices]]):
            return
        choices = self._predict_choices(records, batch.segments, indices)
        for index, choice in zip(indices.tolist(), choices.tolist(), strict=True):
            if choice:
                yield index, self._match_case(records["norms"][word_ids[index]][choice - 1], batch.tokens[index][1])

    def correct_bigrams(self, batch: TokenBatch, is_editable: NDArray[np.bool_]) -> Iterator[tuple[int, str]]:
        """Yield the first index and the norm of each two editable tokens that change together: gon+na, screen shot."""
        records = batch.segments.vocabulary.get_cached_table(self._compute_word_records)
        word_hashes = records["key"][batch.segments.word_ids]
        matches = find_keys(self._bigram_hashes, hash_bigrams(word_hashes[:-1], word_hashes[1:]))
        previous_end = 0
        for index in matches.nonzero()[0].tolist():
            first_text, second_text = batch.tokens[index][1], batch.tokens[index + 1][1]
            norm = self._bigram_norms.get(f"{first_text} {second_text}".lower())
            is_adjacent = 0 <= batch.starts[index + 1] - batch.ends[index] <= 1 and index + 1 not in batch.offsets
            if norm and is_adjacent and index >= previous_end and is_editable[index] and is_editable[index + 1]:
                previous_end = index + 2
                yield index, self._match_case(norm, first_text + second_text)

    def _predict_choices(self, records: WordRecords, segments: Segments, token_indices: Indices) -> Indices:
        _, features, scores, detector_buckets = self._context_extractor.extract_context_features(
            records, segments.word_ids, segments.offsets, token_indices
        )
        is_choice = np.isfinite(scores)
        embeddings = np.add.reduce(self._detector.take(detector_buckets, 0), 1).take(is_choice.nonzero()[0], 0)
        inputs = np.concatenate([features[is_choice], embeddings], axis=1)
        scores[is_choice] += self._context_network.compute_scores(inputs)
        scores[:, 0] += self._unchanged_bias
        choices: Indices = scores.argmax(axis=1)
        return choices

    def _match_case(self, norm: str, original: str) -> str:
        if norm in self._always_cased_words:
            return self.usual_casings[norm]
        if len(original) > 1 and original.isupper():
            return norm.upper()
        is_capitalized = len(original) > 1 and original[0].isupper()
        return norm[0].upper() + norm[1:] if is_capitalized else norm

    def _compute_word_records(self, words: Sequence[Word]) -> WordRecords:
        word_hashes = hash_words_32([form.lower() for form, _ in words])
        is_seen = self._candidate_table.is_seen(word_hashes)
        ranked_by_index = self._candidate_table.get_candidates(word_hashes)
        unseen_forms = {
            index: form
            for index in (~is_seen).nonzero()[0].tolist()
            if words[index].kind == "word" and _should_rank_unseen_word(form := words[index].form)
        }
        ranked_by_form = self._candidate_table.rank_unseen_words(list(unseen_forms.values()))
        ranked_by_index |= {
            index: ranked_by_form[form]
            for index, form in unseen_forms.items()
            if form in ranked_by_form and index not in ranked_by_index
        }
        return build_word_records(words, word_hashes, is_seen, ranked_by_index)

    def _compute_context_free_mask(self, words: Sequence[Word]) -> NDArray[np.bool_]:
        names = self._always_cased_words
        return np.array([kind == "hashtag" or (kind == "word" and form in names) for form, kind in words], np.bool_)


def _should_rank_unseen_word(form: str) -> bool:
    # An unseen word with an uppercase letter is more often a name than a misspelling.
    return form == form.lower() and len(form) < MAX_FORM_LENGTH and is_correctable(form)


def compute_word_fragment_mask(batch: TokenBatch, records: WordRecords) -> NDArray[np.bool_]:
    """Mark the tokens that are not words on their own: the parts of ca+n't and of u-turn, and the letter of :d."""
    word_ids = batch.segments.word_ids
    is_word, is_hyphen = records["flags"][:, IS_WORD][word_ids], records["key"][word_ids] == _HYPHEN_HASH
    # These two have one element per token boundary: element i is the boundary before token i.
    is_adjacent = np.zeros(len(word_ids) + 1, np.bool_)
    is_adjacent[1:-1] = batch.ends[:-1] == batch.starts[1:]
    is_adjacent[batch.offsets] = False
    is_word_internal = is_adjacent.copy()
    is_word_part = is_word | (is_hyphen & is_adjacent[:-1] & is_adjacent[1:])
    is_single_character = records["flags"][:, IS_SINGLE_CHARACTER][word_ids[1:]]
    is_word_internal[1:-1] &= (is_word_part[:-1] & is_word_part[1:]) | is_single_character
    return is_word_internal[:-1] | is_word_internal[1:]


@dataclass(frozen=True)
class NormalizedTokenBatch(TokenBatch):
    """A token batch with final norms.

    Attributes:
        replacements: The edits that give the normalized text, in token order. Two tokens that change together are one.
    """

    replacements: list[Replacement]


def normalize_tokens(
    batch: TokenBatch,
    entities: Sequence[EntitySpan],
    corrector: SpellingCorrector | None = None,
    get_canonical_name: Callable[[str], str] = str,
    linked_names: Mapping[int, str] | None = None,
    is_model_language: NDArray[np.bool_] | None = None,
) -> NormalizedTokenBatch:
    """Compute the final norm of every token.

    Args:
        batch: The tokens, with their context-independent norms.
        entities: The spans in which only the letter case may change.
        corrector: Without one, tokens outside entities keep their context-independent norms.
        get_canonical_name: Restores the case of a name that the corrector does not know.
        linked_names: The catalog's spelling of linked entities, by start token.
        is_model_language: Whether each token is in the corrector's language. Other tokens are not corrected.
    """
    tokens = batch.tokens
    is_editable = np.ones(len(tokens), np.bool_) if is_model_language is None else is_model_language.copy()
    for entity in entities:
        is_editable[entity.start_token : entity.end_token] = False
    norms, indices = {}, batch.normalized_indices
    for index, is_editable_token in zip(indices.tolist(), is_editable[indices].tolist(), strict=True):
        _, cleaned, initial_norm, _ = tokens[index]
        # The corrector gets only a truncated form of a very long word, so that word keeps its initial norm.
        keeps_initial_norm = is_editable_token and (not corrector or len(cleaned) >= MAX_FORM_LENGTH)
        norms[index] = initial_norm if keeps_initial_norm else cleaned
    bigram_norms: dict[int, str] = {}
    if corrector and tokens:
        norms.update(corrector.correct_tokens(batch, is_editable))
        norms.update(_restore_entity_case(tokens, entities, corrector, get_canonical_name, linked_names or {}))
        bigram_norms.update(corrector.correct_bigrams(batch, is_editable))
        if corrector.capitalizes_sentences:
            for index in (_compute_sentence_start_mask(batch) & is_editable).nonzero()[0].tolist():
                target_norms = bigram_norms if index in bigram_norms else norms
                if (norm := target_norms.get(index, tokens[index][1])).islower():
                    target_norms[index] = norm[0].upper() + norm[1:]
    return _apply_norms(batch, norms, bigram_norms)


def _apply_norms(batch: TokenBatch, norms: dict[int, str], bigram_norms: dict[int, str]) -> NormalizedTokenBatch:
    replacement_texts = norms | bigram_norms
    for index, norm in bigram_norms.items():
        # Each token gets one word of the norm (going to), or both get its only word (screenshot).
        first_norm, _, second_norm = norm.rpartition(" ")
        norms[index], norms[index + 1] = first_norm or second_norm, second_norm
        replacement_texts.pop(index + 1, None)
    tokens = list(batch.tokens)
    for index, norm in norms.items():
        text, cleaned, _, kind = tokens[index]
        tokens[index] = text, cleaned, norm, kind
    replacements = [
        (index, index + 1 + (index in bigram_norms), replacement_texts[index]) for index in sorted(replacement_texts)
    ]
    fields: dict[str, Any] = {**vars(batch), "tokens": tokens, "replacements": replacements}
    return NormalizedTokenBatch(**fields)


def _restore_entity_case(
    tokens: Sequence[TokenStrings],
    entities: Sequence[EntitySpan],
    corrector: SpellingCorrector,
    get_canonical_name: Callable[[str], str],
    linked_names: Mapping[int, str],
) -> Iterator[tuple[int, str]]:
    """Yield the index and norm of entity tokens. Mixed case is assumed intentional, unless the catalog differs."""
    for entity in entities:
        linked_name = linked_names.get(entity.start_token)
        should_recase = entity.type not in _COMMON_NOUN_TYPES and entity.confidence >= _MIN_RECASING_CONFIDENCE
        for index in range(entity.start_token, entity.end_token):
            _, word, _, kind = tokens[index]
            if linked_name and (linked_word := _find_word(word, linked_name)):
                yield index, linked_word
            elif kind == "hashtag":
                name = linked_name or (get_canonical_name(word) if word.islower() or word.isupper() else "")
                is_same_name = name.replace(" ", "").lower() == word[1:].lower()
                yield index, name if is_same_name else corrector.split_hashtag(word)
            elif (word.islower() or word.isupper()) and kind == "word" and should_recase:
                lowercase_word, is_non_acronym = word.lower(), word.isalpha() and len(word) > _MAX_ACRONYM_LENGTH
                cased = corrector.usual_casings.get(lowercase_word, word)
                is_confident = entity.confidence >= _MIN_UNKNOWN_WORD_RECASING_CONFIDENCE
                if cased is word and is_confident and word[0].isalnum() and (word == lowercase_word or is_non_acronym):
                    # The dummy first word keeps a word such as "of" lowercase inside a name.
                    is_first = index == entity.start_token
                    cased = get_canonical_name(word) if is_first else get_canonical_name(f"x {word}")[2:]
                if cased != word and cased.lower() == lowercase_word:
                    yield index, cased


def _find_word(word: str, name: str) -> str | None:
    """Return the word of `name` that equals `word` apart from letter case."""
    return next((name_word for name_word in name.split() if name_word.lower() == word.lower()), None)


def _compute_sentence_start_mask(batch: TokenBatch) -> NDArray[np.bool_]:
    """Mark the words that start a text, or that follow sentence-final punctuation or a text's leading handle."""
    flags = batch.segments.vocabulary.get_cached_table(_compute_sentence_flags)
    is_word, is_sentence_end, is_handle = flags[batch.segments.word_ids].T
    is_start = np.zeros(len(is_word) + 1, np.bool_)
    is_start[batch.offsets] = True
    is_start[1:-1] |= (is_sentence_end | (is_handle & is_start[:-1]))[:-1] & (batch.starts[1:] > batch.ends[:-1])
    mask: NDArray[np.bool_] = is_start[:-1] & is_word
    return mask


def _compute_sentence_flags(words: Sequence[Word]) -> NDArray[np.bool_]:
    flags = [(kind == "word", kind == "punct" and form[0] in ".!?…", kind == "handle") for form, kind in words]
    return np.array(flags, np.bool_).reshape(-1, 3)
