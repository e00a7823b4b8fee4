import sys

import pytest

from mentionflow import Stage, StageError
from mentionflow.mention import create_mention, dump_json
from mentionflow.pipeline.stage import load_stage, validate_stages
from tests.support.stages import VerbStage


def make_stage(process=lambda self, doc: None, **attributes):
    return type("CustomStage", (Stage,), {"name": "custom", "process": process, **attributes})()


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    yield tmp_path
    sys.modules.pop("local_stages", None)


def test_doc_views_equal_output(pipeline):
    docs = []
    pipeline.stages.append(make_stage(lambda self, doc: docs.append(doc)))
    inputs = [
        {"id": 1, "title": "Stuck in New York", "text": "ppl here luv Zorblat &amp; #Toyota", "author": "ada"},
        {"id": 2, "content": "I was going to call you yesterday pero mi teléfono de Samsung no funciona para nada"},
        {"id": 3, "content": "mijn pakketje van Albert Heijn is nog steeds niet bezorgd"},
        {"id": 4, "content": ""},
    ]
    records = pipeline.process(list(map(create_mention, inputs)))
    for doc, record in zip(docs, records, strict=True):
        enrichment = record.pop("enrichment")
        assert (doc.id, doc.title, doc.record) == (record["id"], record.get("title"), record)
        assert doc.text == record.get("content", record.get("text"))
        assert (doc.language, doc.normalized) == (enrichment["language"]["code"], enrichment["normalized"])
        assert "annotations" not in enrichment
        for key, defaults in (("tokens", {"lang": None}), ("entities", {"id": None, "attributes": {}})):
            for view, values in zip(getattr(doc, key), enrichment[key], strict=True):
                assert {name: getattr(view, name) for name in defaults | values} == defaults | values
    assert [token.text for token in docs[0].entities[0].tokens] == ["New", "York"]
    assert docs[0].entities[1].attributes == {"country": "NL"}
    assert {token.lang for token in docs[1].tokens} == {"en", "es"}
    with pytest.raises(AttributeError):
        docs[0].tokens[0].pos = "X"
    with pytest.raises(TypeError):
        docs[0].record["author"] = "bob"


def test_annotations_belong_to_mention_and_precede_tokens(pipeline):
    shared = [10**30]

    def annotate(self, doc):
        if doc.id != "3":
            doc.annotations.update(id=doc.id, shared=shared, pair=(1, 2))

    pipeline.stages += [
        make_stage(annotate),
        make_stage(lambda self, doc: doc.id == "2" and doc.annotations["shared"].append(0), name="second"),
    ]
    inputs = [{"id": index, "content": "same text"} for index in (1, 2, 3)]
    inputs += [{"id": 4, "content": "mein Paket ist immer noch nicht angekommen"}, {"id": 5, "deleted": True}]
    records = pipeline.process(list(map(create_mention, inputs)))
    assert [record.get("enrichment", {}).get("annotations") for record in records] == [
        {"id": "1", "shared": [10**30], "pair": [1, 2]},
        {"id": "2", "shared": [10**30, 0], "pair": [1, 2]},
        None,
        None,
        None,
    ]
    assert list(records[0]["enrichment"])[-2:] == ["annotations", "tokens"]
    assert dump_json(records[0]).endswith(b"}]}}")


def test_warm_up_skips_custom_stages(pipeline):
    docs = []
    pipeline.stages.append(make_stage(lambda self, doc: docs.append(doc)))
    pipeline.warm_up()
    assert docs == []


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"name": None}, "CustomStage.name"),
        ({"name": "two words"}, "'two words'"),
        ({"name": "ner"}, "'ner'"),
        ({"name": "publish"}, "'publish'"),
        ({"name": "verbs"}, "'verbs'"),
        ({"requires": ("sentiment",)}, "'sentiment'.*language, tokens, pos, entities, normalized, verbs"),
        ({"requires": "pos"}, "CustomStage.requires"),
        ({"assigns": ["verbs"]}, "'verbs' and 'custom'"),
    ],
)
def test_validate_stages_invalid_declaration_names_value(pipeline, attributes, expected):
    with pytest.raises(StageError, match=expected):
        validate_stages([*pipeline.stages, VerbStage(), make_stage(**attributes)])


def test_validate_stages_requirement_depends_on_order(pipeline):
    consumer = make_stage(requires=["verbs", "entities"], assigns=["verbs"])
    validate_stages([*pipeline.stages, VerbStage(), consumer])
    with pytest.raises(StageError, match="'custom' requires 'verbs'"):
        validate_stages([*pipeline.stages, consumer, VerbStage()])


async def process_asynchronously(self, doc):
    pass


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        ("tests.support.stages", "module:Class"),
        ("stages.py/x:Verb", "module:Class"),
        ("absent_module:VerbStage", "'absent_module'"),
        ("tests.support.absent:VerbStage", "'tests.support.absent'"),
        ("tests.support.stages:Verbs", "'Verbs'.*VerbStage"),
        ("json:JSONDecoder", "'JSONDecoder'"),
        (VerbStage, r"VerbStage\(\)"),
        (print, "mentionflow.Stage"),
        (Stage(), "process"),
        (make_stage(process_asynchronously), "async"),
    ],
)
def test_load_stage_invalid_reference_names_value(working_directory, stage, expected):
    with pytest.raises(StageError, match=expected):
        load_stage(stage)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import absent_dependency", "ModuleNotFoundError.*absent_dependency"),
        ("def (", "SyntaxError"),
        ("import mentionflow\nclass Local(mentionflow.Stage):\n  def __init__(self, words): ...", "TypeError.*words"),
    ],
)
def test_load_stage_broken_module_in_working_directory_reports_cause(working_directory, source, expected):
    (working_directory / "local_stages.py").write_text(source)
    with pytest.raises(StageError, match=expected):
        load_stage("local_stages:Local")
