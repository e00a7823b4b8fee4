from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mentionflow.mention import create_mention
from mentionflow.pipeline.language import LanguageStage

DUTCH = "mijn pakketje is na drie weken nog steeds niet bezorgd"
ENGLISH = "my parcel has still not arrived after three weeks"


@pytest.fixture(scope="module")
def identify_language():
    return LanguageStage(["en"]).identify_language


@pytest.mark.parametrize(
    ("text", "code"),
    [
        (DUTCH, "nl"),
        ("mon colis n'est toujours pas arrivé, merci beaucoup", "fr"),
        ("mein Paket ist immer noch nicht angekommen", "de"),
        ("mi paquete todavía no ha llegado", "es"),
        ("a minha encomenda ainda não chegou", "pt"),
        ("моя посылка до сих пор не пришла", "ru"),
        ("मेरा पार्सल अभी तक नहीं आया है", "hi"),
        ("荷物がまだ届いていません", "ja"),
    ],
)
def test_language_other_language_is_identified_and_filtered(identify_language, text, code):
    language = identify_language(text)
    assert (language.code, language.is_accepted) == (code, False)


@pytest.mark.parametrize(
    "variant",
    [
        ENGLISH.upper(),
        f"RT @der_die_das_und: {ENGLISH} https://example.org/waar-is-mijn-pakketje",
        f"{ENGLISH} 😡❤️ 12345 !!!",
        ENGLISH.replace("parcel", "𝗽𝗮𝗿𝗰𝗲𝗹").replace("still", "st\u200bill").replace(" not ", " &quot;not&quot;\n"),
        ENGLISH.replace("not", "noooooot"),
    ],
)
def test_language_markup_and_case_are_ignored(identify_language, variant):
    assert identify_language(variant) == identify_language(ENGLISH)
    assert identify_language(variant).code == "en"


@pytest.mark.parametrize("text", ["", " \n", "🙂🙂", "12:30", "@ada", "https://example.org/de/artikel"])
def test_language_text_without_words_is_undetermined_and_accepted(identify_language, text):
    assert identify_language(text) == ("und", 0.0, True)


@pytest.mark.parametrize("text", ["merci", "im done", "Aldi", "no no no"])
def test_language_very_short_text_is_accepted(identify_language, text):
    assert identify_language(text).is_accepted


@pytest.mark.parametrize("text", ["im sorry babe", "im ready now wbu"])
def test_language_english_slang_is_identified_by_frequency(identify_language, text):
    language = identify_language(text)
    assert (language.code, language.is_accepted) == ("en", True)


def test_language_only_dutch_enabled_filters_english():
    identify_language = LanguageStage(["nl"]).identify_language
    assert identify_language(DUTCH).is_accepted
    assert not identify_language(ENGLISH).is_accepted


def test_language_long_post_ignores_opening_quotation(identify_language):
    language = identify_language(f"{DUTCH}. " * 3 + f"{ENGLISH}. " * 2000)
    assert (language.code, language.is_accepted) == ("en", True)


def test_language_title_and_content_are_classified_together():
    records = [{"id": 1, "title": DUTCH, "content": "https://example.org"}, {"id": 2, "text": ENGLISH}]
    batch = SimpleNamespace(mentions=[create_mention(record) for record in records])
    LanguageStage(["en"]).process_batch(batch)
    assert [language.code for language in batch.languages] == ["nl", "en"]


@given(text=st.text())
def test_language_any_text_is_filtered_only_with_confidence(identify_language, text):
    code, confidence, is_accepted = identify_language(text)
    assert code == "und" or len(code) == 2
    assert 0 <= confidence <= 1
    assert is_accepted or (confidence >= 0.5 and code not in ("en", "und"))
