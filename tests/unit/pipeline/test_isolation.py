import asyncio
import threading
import time

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mentionflow import FatalStageError, InvalidMention, Stage, StageError
from mentionflow.mention import create_mention
from mentionflow.ml.labels import UNIVERSAL_POS
from mentionflow.pipeline import StageFailure
from mentionflow.pipeline.isolation import FAILURE_WINDOW, MAX_FAILURES, build_canaries
from mentionflow.pipeline.stage import BuiltinStage
from mentionflow.text.patterns import TOKEN_KINDS
from mentionflow.worker.agents import AsyncStageRunner


class FailingStage(Stage):
    def __init__(self, should_fail, name="failing"):
        self.name = name
        self.should_fail = should_fail

    def process(self, doc):
        doc.annotations[self.name] = doc.annotations.get(self.name, 0) + 1
        if self.should_fail(doc):
            raise ValueError(f"cannot process {doc.text} by {doc.record.get('author')}")


class FailingBatchStage(FailingStage):
    def process_batch(self, docs):
        super().process_batch(docs)


class FailingBuiltinStage(BuiltinStage):
    def __init__(self, should_fail, name="failing"):
        self.name = name
        self.should_fail = should_fail

    def process_batch(self, batch):
        if self.should_fail(batch):
            raise ValueError


def make_mentions(*texts, **fields):
    return [create_mention({"id": index, "content": text, **fields}) for index, text in enumerate(texts)]


def get_failed_stages(results):
    return [result.stage if isinstance(result, StageFailure) else None for result in results]


def contains_word(word):
    return lambda batch: any(word in text for mention in batch.mentions for text in mention.fields.values())


def is_poison(doc):
    return "poison" in doc.text


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(words=st.lists(st.sampled_from(["early", "late", "single", "batched", "fine", "nice"]), max_size=10))
def test_isolation_any_mix_of_failures_affects_only_those_mentions(pipeline, words):
    builtin_stages = [stage for stage in pipeline.stages if not hasattr(stage, "should_fail")]
    mentions = make_mentions(*(f"see you in Paris, it is _{word}_" for word in words))
    pipeline.stages = list(builtin_stages)
    expected_records = pipeline.process(mentions)
    pipeline.stages.insert(2, FailingBuiltinStage(contains_word("_early_"), "early"))
    pipeline.stages += [
        FailingBuiltinStage(contains_word("_late_"), "late"),
        FailingStage(lambda doc: "_single_" in doc.text, "single"),
        FailingBatchStage(lambda doc: "_batched_" in doc.text, "batched"),
    ]
    results = pipeline.process(mentions)
    assert get_failed_stages(results) == [None if word in ("fine", "nice") else word for word in words]
    for result, expected in zip(results, expected_records, strict=True):
        if isinstance(result, dict):
            assert result["enrichment"].pop("annotations") == {"single": 1, "batched": 1}
            assert result == expected


def has_token(**attributes):
    return lambda doc: any(all(getattr(token, k) == v for k, v in attributes.items()) for token in doc.tokens)


@pytest.mark.parametrize("stage_class", [FailingStage, FailingBatchStage])
@pytest.mark.parametrize(
    ("should_fail", "record"),
    [
        pytest.param(lambda doc: True, {"content": "fine"}, id="always"),
        pytest.param(lambda doc: doc.entities, {"content": "flying to Paris"}, id="entity"),
        pytest.param(lambda doc: not doc.entities, {"content": "fine"}, id="no-entity"),
        pytest.param(lambda doc: any(e.id for e in doc.entities), {"content": "I love Zorblat"}, id="catalog"),
        pytest.param(has_token(kind="hashtag"), {"content": "so #tired"}, id="hashtag"),
        pytest.param(has_token(lang="es"), {"content": "I really want to go pero no tengo dinero"}, id="code-switched"),
        pytest.param(lambda doc: doc.title, {"title": "Hi", "content": "fine"}, id="title"),
        pytest.param(lambda doc: "text" in doc.record, {"text": "fine"}, id="text-field"),
        pytest.param(lambda doc: "url" in doc.record, {"content": "fine", "url": "x"}, id="metadata"),
        pytest.param(lambda doc: doc.language == "nl", {"content": "mijn fiets is gisteren gestolen"}, id="language"),
        pytest.param(lambda doc: not doc.text.isascii(), {"content": "it’s fine"}, id="non-ascii"),
        pytest.param(lambda doc: "\n" in doc.text, {"content": "fine\nthanks"}, id="newline"),
        pytest.param(lambda doc: len(doc.tokens) > 100, {"content": "it is fine. " * 30}, id="long"),
    ],
)
def test_isolation_failure_on_ordinary_property_is_fatal(pipeline, stage_class, should_fail, record):
    pipeline.stages.append(stage_class(should_fail))
    with pytest.raises(FatalStageError, match="'failing'"):
        pipeline.process([*make_mentions("ok then"), create_mention({"id": 1, **record})])


@pytest.mark.parametrize(
    ("should_fail", "text"),
    [
        pytest.param(
            lambda batch: any(part.entities for part in batch.language_batches), "flying to Paris", id="entity"
        ),
        pytest.param(lambda batch: any(part.links for part in batch.language_batches), "I love Zorblat", id="link"),
        pytest.param(lambda batch: None in batch.language_batch_indices, "mein Paket ist nicht da", id="filtered"),
    ],
)
def test_isolation_builtin_failure_on_ordinary_property_is_fatal(pipeline, should_fail, text):
    pipeline.stages.append(FailingBuiltinStage(should_fail))
    with pytest.raises(FatalStageError):
        pipeline.process(make_mentions("fine", text))


def test_isolation_builtin_failure_only_in_batches_is_fatal(pipeline):
    pipeline.stages.append(FailingBuiltinStage(lambda batch: len(batch.mentions) > 1))
    with pytest.raises(FatalStageError):
        pipeline.process(make_mentions("fine", "nice"))


def test_canaries_cover_token_kinds_pos_tags_and_entity_types(pipeline):
    records = pipeline.process(list(map(create_mention, build_canaries(pipeline.linking_state, "en"))))
    tokens = [token for record in records for token in record["enrichment"]["tokens"]]
    entities = [entity for record in records for entity in record["enrichment"]["entities"]]
    assert {token["kind"] for token in tokens} == set(TOKEN_KINDS)
    assert {token["pos"] for token in tokens} == set(UNIVERSAL_POS)
    assert {entity["type"] for entity in entities} == set(pipeline.entity_types)


@pytest.mark.parametrize("batch_size", [1, 7, 1000])
@pytest.mark.parametrize("is_builtin", [False, True])
def test_isolation_frequent_failure_without_canary_is_fatal(pipeline, batch_size, is_builtin):
    pipeline.stages.append(FailingBuiltinStage(contains_word("poison")) if is_builtin else FailingStage(is_poison))
    mentions = make_mentions(*(f"this is {'poison' if index % 4 else 'fine'} {index}" for index in range(200)))
    failure_count = 0
    with pytest.raises(FatalStageError):
        for start in range(0, len(mentions), batch_size):
            failure_count += get_failed_stages(pipeline.process(mentions[start : start + batch_size])).count("failing")
    assert failure_count <= (0 if batch_size == 1000 else MAX_FAILURES)


def test_isolation_minority_or_duplicate_failures_are_not_fatal(pipeline):
    pipeline.stages.append(FailingStage(is_poison))
    interval = FAILURE_WINDOW // MAX_FAILURES
    texts = [f"this is {'fine' if index % interval else 'poison'} {index}" for index in range(100 * interval)]
    assert get_failed_stages(pipeline.process(make_mentions(*texts))).count("failing") == 100
    pipeline.process(make_mentions(*["fine"] * FAILURE_WINDOW))
    reposts = [f"RT @user{index}: this is poison" for index in range(FAILURE_WINDOW)]
    assert get_failed_stages(pipeline.process(make_mentions(*reposts))) == ["failing"] * FAILURE_WINDOW


def test_isolation_deliberate_rejection_is_never_fatal(pipeline):
    def reject(doc):
        raise InvalidMention("spam", "rejected")

    pipeline.stages.append(FailingStage(reject))
    results = pipeline.process(make_mentions(*(f"this is post {index}" for index in range(50))))
    assert [result.error.cause for result in results] == ["spam"] * 50


def test_isolation_transient_failure_is_retried(pipeline):
    outcomes = iter([False, True, True])
    pipeline.stages.append(FailingStage(lambda doc: next(outcomes, False)))
    results = pipeline.process(make_mentions("one", "two", "three", "four"))
    assert [result["enrichment"]["annotations"] for result in results] == [{"failing": 1}] * 4


def test_isolation_missing_custom_field_fails_only_that_mention(pipeline):
    seen_ids = []
    pipeline.stages.append(FailingStage(lambda doc: seen_ids.append(doc.id) or not doc.record["client"]))
    assert get_failed_stages(pipeline.process(make_mentions("fine", client="acme"))) == [None]
    assert get_failed_stages(pipeline.process([create_mention({"id": "bad", "content": "fine"})])) == ["failing"]
    assert seen_ids.count("0") == 1, "a canary must not have a real mention's id"


def test_isolation_lookup_by_id_fails_only_missing_mention(pipeline):
    scores = {"0": 0, "2": 0}
    pipeline.stages.append(FailingStage(lambda doc: scores[doc.id]))
    assert get_failed_stages(pipeline.process(make_mentions("one", "two", "three"))) == [None, "failing", None]
    scores.clear()
    with pytest.raises(FatalStageError):
        pipeline.process(make_mentions("one"))


def test_isolation_failure_on_odd_ids_fails_only_those_mentions(pipeline):
    pipeline.stages.append(FailingStage(lambda doc: int(doc.id) % 2))
    assert get_failed_stages(pipeline.process(make_mentions("one", "two", "three"))) == [None, "failing", None]


def test_isolation_fatal_message_omits_user_data(pipeline):
    pipeline.stages.append(FailingStage(lambda doc: doc.record["client"] and doc.entities))
    with pytest.raises(FatalStageError) as raised:
        pipeline.process(make_mentions("secret", "secret trip to Paris", client="acme", author="secret"))
    assert "secret" not in f"{raised.value} {raised.value.__cause__} {raised.value.__context__}"
    assert "ValueError" in str(raised.value)


def nest_lists(depth):
    return [nest_lists(depth - 1)] if depth else 1


@pytest.mark.parametrize(
    "value",
    [{1}, object(), b"bytes", float("nan"), np.float32("nan"), "\ud83d", {(1, 2): 3}, nest_lists(98)],
    ids=["set", "object", "bytes", "nan", "numpy-nan", "surrogate", "tuple-key", "too-deep"],
)
def test_isolation_unserializable_annotation_fails_only_that_mention(pipeline, value):
    pipeline.stages.append(FailingBatchStage(lambda doc: doc.annotations.update(score=value if is_poison(doc) else 1)))
    record, failure = pipeline.process(make_mentions("fine", "poison"))
    assert record["enrichment"]["annotations"] == {"failing": 1, "score": 1}
    assert isinstance(failure.error, StageError)
    assert "doc.annotations['score']" in str(failure)


def test_isolation_numpy_annotation_is_converted(pipeline):
    values = [np.float32(0.5), np.int64(3), np.True_, np.eye(2, dtype=int)]
    pipeline.stages.append(FailingStage(lambda doc: doc.annotations.update(values=values)))
    [record] = pipeline.process(make_mentions("fine"))
    assert repr(record["enrichment"]["annotations"]["values"]) == "[0.5, 3, True, [[1, 0], [0, 1]]]"


def test_isolation_annotations_too_large_together_fail_only_that_mention(pipeline):
    large = dict.fromkeys("ab", "x" * 3_000_000)
    pipeline.stages.append(FailingStage(lambda doc: is_poison(doc) and doc.annotations.update(large)))
    assert get_failed_stages(pipeline.process(make_mentions("fine", "poison"))) == [None, "failing"]


def test_isolation_in_worker_never_calls_stage_concurrently(pipeline):
    running, overlaps, inline_threads = [], [], set()

    def run_slowly(doc):
        running.append(doc)
        overlaps.append(len(running) > 1)
        time.sleep(0.05 if doc.text == "hold" else 0)
        running.pop()

    slow = FailingStage(run_slowly, "slow")
    final_stage = FailingStage(lambda doc: "venom" in doc.text, "last")
    slow.run_in_thread = final_stage.run_in_thread = True
    inline = FailingStage(lambda doc: inline_threads.add(threading.current_thread()) or is_poison(doc), "inline")
    pipeline.stages += [slow, inline, final_stage]

    async def process_concurrently():
        runner = AsyncStageRunner(pipeline)
        return await asyncio.gather(
            *map(runner.process_mention, make_mentions(*["poison", "hold", "venom", "hold"] * 3))
        )

    assert get_failed_stages(asyncio.run(process_concurrently())) == ["inline", None, "last", None] * 3
    assert not any(overlaps)
    assert inline_threads == {threading.current_thread()}
