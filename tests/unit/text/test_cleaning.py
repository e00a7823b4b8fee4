import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mentionflow.text.cleaning import clean_text, clean_with_offsets, compute_fingerprint, is_repost

POST = "Große Freude: my new kettle is here!"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("H&amp;amp;M", "H&M"),
        ("&#55357;&#56832;", "😀"),
        ("&#55357;", "\ufffd"),
        ("&notanescape;", "&notanescape;"),
        ("So\u00adny\u200e", "Sony"),
        ("𝓢𝓸𝓷𝔂 ＴＶ ⓞⓚ", "Sony TV ok"),
        ("x² ™ ½", "x² ™ ½"),
        ("e\u0301", "é"),
    ],
)
def test_clean_text_decodes_entities_and_normalizes_letters(text, expected):
    assert clean_text(text) == expected


def test_clean_text_fast_path_matches_full_pattern():
    rng = random.Random(0)
    parts = ["a", "b", " ", " ", "&", "amp;", "&lt;", "`", "’", "\u0301", "\u200b", "\u200d", "𝗯", "😀", "\n", "\x00"]
    for _ in range(3000):
        text = "".join(rng.choices(parts, k=rng.randint(0, 10)))
        assert clean_text(text) == " ".join(clean_with_offsets(word)[0] for word in text.split(" ")), text


@pytest.mark.parametrize(
    "variant",
    [
        f"RT @tea_ada: {POST}",
        f"rt @tea_ada {POST}",
        f"RT @tea_ada: RT @brew_bo: {POST}",
        f"{POST} https://example.org/a?b=1",
        f"{POST}HTTP://EXAMPLE.ORG",
        f"www.example.org {POST} pic.example.org/x1 https://…",
        POST.upper(),
        POST.replace(" ", " \n\u00a0"),
        POST.replace("!", " !"),
    ],
)
def test_fingerprint_copy_is_equal(variant):
    assert compute_fingerprint(variant) == compute_fingerprint(POST)


@pytest.mark.parametrize(
    "other",
    [POST.replace("new", "old"), f"@tea_ada {POST}", f"{POST} 😡", f"{POST} kettles.com", f"no! RT @ada: {POST}"],
)
def test_fingerprint_other_post_differs(other):
    assert compute_fingerprint(other) != compute_fingerprint(POST)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("RT @ada: hi", True), (" rt@ada hi", True), ("RT to win", False), ("art @ada", False), ("ha RT @ada: hi", False)],
)
def test_is_repost_requires_leading_prefix(text, expected):
    assert is_repost(text) is expected


@given(st.text())
def test_fingerprint_any_text_is_16_hex_digits_and_ignores_case(text):
    assert re.fullmatch("[0-9a-f]{16}", compute_fingerprint(text))
    assert compute_fingerprint(text.upper()) == compute_fingerprint(text.lower())


@settings(derandomize=True)
@given(text=st.text(st.characters(max_codepoint=127)))
def test_fingerprint_ascii_fast_path_gives_same_result(text):
    assert compute_fingerprint(text) == compute_fingerprint(text + "\u00a0")


def test_fingerprint_distinct_titles_and_link_only_posts_differ(enricher):
    posts = [
        {"title": "Kettle recalled", "content": "https://example.org/a"},
        {"title": "Toaster recalled", "content": "https://example.org/a"},
        {"title": "Kettle", "content": "Five stars"},
        {"title": "Toaster", "content": "Five stars"},
        {"title": "Toaster", "content": "One star"},
        {"content": "https://example.org/a"},
        {"content": "https://example.org/b"},
        {"title": "https://example.org/c", "content": ""},
    ]
    records = enricher.enrich([{"id": 1, **post} for post in posts])
    assert len({record["enrichment"]["fingerprint"] for record in records}) == len(posts)


def test_fingerprint_copy_of_titled_or_link_only_post_is_equal():
    assert compute_fingerprint("https://example.org/a", POST) == compute_fingerprint("www.example.org", POST.upper())
    assert compute_fingerprint("", POST) == compute_fingerprint(POST)
    assert compute_fingerprint("RT @ada: https://example.org/a") == compute_fingerprint("https://example.org/a")
