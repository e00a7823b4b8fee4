"""Training a model for a new language from a recipe. Hebrew is written right to left and has no letter case."""

import pytest

from mentionflow import Enricher
from tests.support.training_fixtures import run_command_without_extras

# "I bought a new phone from X", "the service of X is very bad", "we are going to Y tomorrow", "I live in the city Y"
TEMPLATES = {
    "company": ["קניתי/VERB טלפון/NOUN חדש/ADJ של/ADP {}/PROPN", "השירות/NOUN של/ADP {}/PROPN גרוע/ADJ מאוד/ADV"],
    "location": ["אנחנו/PRON נוסעים/VERB אל/ADP {}/PROPN מחר/ADV", "אני/PRON גר/VERB בעיר/NOUN {}/PROPN"],
}
NAMES = {"company": ["סמסונג", "נוקיה", "סוני", "בזק", "סלקום"], "location": ["חיפה", "אילת", "נתניה", "אשדוד", "עכו"]}
RECIPE = """
    language = "he"
    tokens = { abbreviations = ["פרופ"] }
    datasets.tags = { files = ["./tags.conll"] }
    datasets.names = { files = ["./names.txt"], format = "inline" }
    pos = { corpora = { tags = 1 } }
    ner = { engine = "crf", corpora = { names = 3 } }
"""


@pytest.fixture(scope="module")
def hebrew_enricher(tmp_path_factory):
    directory = tmp_path_factory.mktemp("hebrew")
    pos_documents, ner_documents = [], []
    for entity_type, templates in TEMPLATES.items():
        for template in templates:
            untagged = " ".join(word.partition("/")[0] for word in template.split())
            for name in NAMES[entity_type]:
                pos_documents.append(template.format(name).replace(" ", "\n").replace("/", "\t"))
                ner_documents.append(untagged.format(f"[{name}]({entity_type})"))
    (directory / "tags.conll").write_text("\n\n".join(pos_documents), "utf-8")
    (directory / "names.txt").write_text("\n".join(ner_documents), "utf-8")
    (directory / "he.toml").write_text(RECIPE, "utf-8")
    run_command_without_extras("train", directory / "he.toml", "-o", directory / "model")
    return Enricher(model=directory / "model", languages="en,he")


def test_enricher_new_language_routes_each_text_to_its_model(hebrew_enricher):
    texts = ["\u200fהשירות של מוטורולה גרוע מאוד", "the service at Motorola is very bad"]
    hebrew, english = (
        record["enrichment"] for record in hebrew_enricher.enrich([{"id": 1, "content": text} for text in texts])
    )
    assert (hebrew["language"]["code"], hebrew["model"][:3], english["model"][:3]) == ("he", "he-", "en-")
    assert [token["pos"] for token in hebrew["tokens"]] == ["NOUN", "ADP", "PROPN", "ADJ", "ADV"]
    (entity,) = hebrew["entities"]
    assert (texts[0][entity["start"] : entity["end"]], entity["type"]) == ("מוטורולה", "company")


def test_enricher_new_language_uses_recipe_token_rules(hebrew_enricher):
    (record,) = hebrew_enricher.enrich([{"id": 1, "content": "פרופ. כהן קנה אתמול טלפון חדש אצל McDonald's"}])
    first, *_, last = record["enrichment"]["tokens"]
    assert (first["text"], last["text"]) == ("פרופ.", "McDonald's")
