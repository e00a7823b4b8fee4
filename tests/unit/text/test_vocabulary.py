import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from mentionflow.text import vocabulary
from mentionflow.text.tokenizer import tokenize_english
from mentionflow.text.vocabulary import BoundedCache, Vocabulary

EDGE_CASE_TEXTS = st.lists(
    st.text(max_size=4)
    | st.sampled_from(["&amp;", "&#", "&fjlig;", "&nvlt;", ";", "\u200d", "ﬁ", "'", " ", "\x1c", "n't"])
).map("".join)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(EDGE_CASE_TEXTS, max_size=4))
def test_tokenize_batch_matches_single_texts_without_overlap(texts):
    batch = Vocabulary().tokenize(texts)
    for text_index, text in enumerate(texts):
        token_range = slice(*batch.offsets[text_index : text_index + 2])
        spans = list(zip(batch.starts[token_range].tolist(), batch.ends[token_range].tolist(), strict=True))
        assert spans == [span[:2] for span in tokenize_english(text)]
        assert [token[0] for token in batch.tokens[token_range]] == [text[start:end] for start, end in spans]
        character_offsets = [offset for span in spans for offset in span]
        assert character_offsets == sorted(character_offsets)
        assert all(start < end for start, end in spans)


def test_tokenize_long_text_splits_segments_at_sentence_ends():
    sentence = "the parcel came late and the box was wet . "
    sequences = Vocabulary().tokenize([sentence * 50, "", "word " * 500]).segments.to_sequences()
    assert sum(map(len, sequences)) == 1000
    assert all(0 < len(words) <= 120 for words in sequences)
    assert all(words[-1].form == "." for words in sequences if words[0].form == "the")


def test_rotate_keeps_words_and_tables_until_word_limit(monkeypatch):
    monkeypatch.setattr(vocabulary, "_MAX_TOKEN_COUNT", 10)
    computed_forms = []

    def compute_lengths(words):
        computed_forms.extend(word.form for word in words)
        return np.array([len(word.form) for word in words], int)

    original = Vocabulary()
    original.tokenize([f"kettle https://example.org/{index}" for index in range(20)])
    original.get_cached_table(compute_lengths)
    assert original.is_full

    rotated = original.rotate()
    batch = rotated.tokenize(["tea kettle"])
    assert not rotated.is_full
    assert rotated.get_cached_table(compute_lengths)[batch.segments.word_ids].tolist() == [3, 6]
    assert (computed_forms, batch.new_word_count) == (["kettle", "http", "tea"], 1)

    rotated.tokenize([f"word{letter}" for letter in "abcdefghij"])
    assert rotated.is_full
    assert rotated.rotate().words == []


def test_bounded_cache_stays_within_max_size():
    cache = BoundedCache(str.upper, max_size=3)
    assert [cache[word] for word in "abcdab"] == list("ABCDAB")
    assert len(cache) <= 3
