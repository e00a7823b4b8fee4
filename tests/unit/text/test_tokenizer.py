import random
import string

import pytest

from mentionflow.text.patterns import TOKEN_KINDS, TokenRules
from mentionflow.text.tokenizer import ENGLISH_TOKENIZER, Tokenizer

EXAMPLES_BY_KIND = {
    "word": ["AT&T", "e-mail", "U.S.", "Mr.", "F-150", "5G", "2nite", "O'Reilly", "v2.0.1", "C++", "नमस्ते", "می‌خواهم"],
    "number": ["7", "1,250.5", "4k", "3/4", "½"],
    "punct": ["...", "!!?", "--", "“"],
    "symbol": ["%", "™", "+", "&"],
    "emoji": ["👨‍👩‍👧", "🇧🇷", "❤️", "3️⃣", "👍🏿", "🏴\U000e0067\U000e0062\U000e0077\U000e006c\U000e0073\U000e007f"],
    "emoticon": [":D", ";-)", "</3", "xD", "^_^", "-_-", "&lt;3"],
    "url": ["http://example.org/a_(b)", "www.example.org", "example.org", "example.ly/x1", "https://…"],
    "email": ["first.last+tag@example.co.uk"],
    "handle": ["@a_b1", "@ana@example.social", "@ana.bsky.social", "u/some-one"],
    "hashtag": ["#2fast", "#été", "#new_york"],
    "retweet": ["RT"],
    "money": ["£1,200.50", "20€", "$5k", "US$30"],
    "quantity": ["64GB", "3.5mm", "30°C", "5km"],
    "date": ["2024-03-01", "12/03/2020", "5jan"],
    "time": ["9am", "23:59", "7.30pm"],
    "phone": ["555-010-4567", "+447700900123"],
    "score": ["3-1", "8/10"],
    "age": ["25yo", "6-year-old"],
}


def get_token_texts(text, tokenizer=ENGLISH_TOKENIZER):
    return [text[span.start : span.end] for span in tokenizer.tokenize(text)]


def assert_fast_path_matches_slow_path(chunk):
    assert ENGLISH_TOKENIZER.tokenize_chunk(chunk) == ENGLISH_TOKENIZER.tokenize_chunk_slow_path(chunk), chunk


def test_examples_cover_every_token_kind():
    assert set(EXAMPLES_BY_KIND) == set(TOKEN_KINDS)


@pytest.mark.parametrize(("kind", "text"), [(kind, text) for kind, texts in EXAMPLES_BY_KIND.items() for text in texts])
def test_tokenize_example_returns_one_token_of_its_kind(kind, text):
    assert [(span.start, span.end, span.kind) for span in ENGLISH_TOKENIZER.tokenize(text)] == [(0, len(text), kind)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("don't", "do n't"),
        ("CAN’T", "CA N’T"),
        ("dont im gonna", "do nt i m gon na"),
        ("were well its", "were well its"),
        ("Sony's,", "Sony 's ,"),
        ("well-known", "well - known"),
        ("(see example.org/a).", "( see example.org/a ) ."),
        ("https://example.org/ab…", "https://example.org/ab …"),
        ("late.again", "late . again"),
        ("fish&chips", "fish & chips"),
        ("#3", "# 3"),
        ("a&nbsp;b", "a b"),
        ("ok😂😂", "ok 😂 😂"),
    ],
)
def test_tokenize_english_splits_clitics_and_punctuation(text, expected):
    assert get_token_texts(text) == expected.split()


def test_tokenize_chunk_fast_path_matches_slow_path():
    rng = random.Random(1)
    bodies = [
        *("ok", "Mr", "approx", "xD", "XDD", "www", "RT", "dont", "it's", "o'clock", "@ann_1", "#tag", "don’t"),
        *("http://a.example/b_c?d=1#e", "https://example.org/", "oO", "TT", "US"),
    ]
    for _ in range(5000):
        body = rng.choice([*bodies, "".join(rng.choices(string.ascii_letters, k=rng.randint(1, 3)))])
        prefix = rng.choice(["", "", "(", '"', "“"])
        suffix = "".join(rng.choices('.,!?:;)"”…❤😀🏽☀\ufe0f', k=rng.randint(0, 3)))
        assert_fast_path_matches_slow_path(prefix + body + suffix)


def test_tokenize_chunk_accented_word_fast_path_matches_slow_path():
    for letter in map(chr, range(0xAA, 0x250)):
        for prefix in ("", "a", "xD"):
            assert_fast_path_matches_slow_path(f"{prefix}{letter}n")


@pytest.mark.parametrize(
    ("rules", "text", "expected"),
    [
        ({}, "auto's im gonna dr. Oost-Europa", "auto's im gonna dr . Oost - Europa"),
        ({"joins_hyphens": True}, "24-jarige Oost-Europa 3-0 mond- x--y", "24-jarige Oost-Europa 3-0 mond - x -- y"),
        ({"abbreviations": ["Bijv"]}, "bijv. BIJV. bijvoorbeeld.", "bijv. BIJV. bijvoorbeeld ."),
        ({"kept_whole": ["'t", "t/m"]}, "'t t/m 'top' a/b", "'t t/m ' top ' a / b"),
        ({"marks": ["''"]}, "zo'', 'n", "zo '' , ' n"),
        ({"clitics": ["'nden"], "contractions": ["zu+m"]}, "Ankara'nden zum don't", "Ankara 'nden zu m don't"),
    ],
)
def test_tokenize_custom_rules_replace_english_rules(rules, text, expected):
    assert get_token_texts(text, Tokenizer(TokenRules(**rules))) == expected.split()


@pytest.mark.parametrize("unit", ["a.", "a@", "1,", "-", "a'", "&", "www.", "(", "#", "a-", "\u200d", "http://"])
def test_tokenize_long_repetitive_chunk_terminates(unit):
    assert get_token_texts(unit * 10_000 + " end")[-1] == "end"
