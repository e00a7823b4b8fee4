import gc
import multiprocessing
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice

import pytest
from threadpoolctl import OpenBLASController, threadpool_limits

from mentionflow import Enricher, FatalStageError, InvalidMention, Settings, SettingsError, Stage
from tests.support.stages import BrokenEntityStage, VerbStage

POST = {"id": "1", "content": "I love my Zorblat phone"}
MIXED_RECORDS = [
    POST,
    {"content": "no id"},
    {"id": 3, "deleted": True},
    {"id": 4, "content": "POISON"},
    POST | {"id": 5},
]


@pytest.fixture(scope="module")
def verb_enricher():
    return Enricher(stages=[VerbStage()])


def test_enrich_invalid_mention_error_has_cause_and_index(enricher):
    with pytest.raises(InvalidMention, match=r"mentions\[1\]") as raised:
        enricher.enrich(MIXED_RECORDS)
    assert raised.value.cause == "missing-id"
    assert pickle.loads(pickle.dumps(raised.value)).cause == "missing-id"


@pytest.mark.parametrize("batch_size", [1, 2, 1000])
def test_pipe_on_error_raises_returns_or_skips(verb_enricher, batch_size):
    results = list(verb_enricher.pipe(MIXED_RECORDS, on_error="return", batch_size=batch_size))
    labels = [result.cause if isinstance(result, InvalidMention) else result["id"] for result in results]
    assert labels == ["1", "missing-id", "3", "stage-failed", "5"]
    assert str(results[3]).startswith("mentions[3]: stage 'verbs'")
    assert isinstance(results[3].__cause__, ValueError)
    assert results[0]["enrichment"]["annotations"] == {"verbs": ["love"]}
    assert list(verb_enricher.pipe(MIXED_RECORDS, on_error="skip", batch_size=batch_size)) == results[::2]
    raising = verb_enricher.pipe(MIXED_RECORDS, batch_size=batch_size)
    assert next(raising) == results[0]
    with pytest.raises(InvalidMention):
        next(raising)


def test_pipe_systematic_failure_raises_despite_skip():
    with pytest.raises(FatalStageError, match="label"):
        list(Enricher(stages=[BrokenEntityStage()]).pipe([{"id": 1, "content": "flying to Paris"}], on_error="skip"))


@pytest.mark.parametrize("batch_size", [1, 1000])
def test_pipe_frequent_failure_or_canary_word_affects_only_those_posts(batch_size):
    class NissanStage(Stage):
        name = "nissan"

        def process(self, doc):
            if "nissan" in doc.text:  # One canary contains this word too.
                raise ValueError

    records = [{"id": index, "content": f"luv my {'nissan' if index % 8 else 'bike'} {index}"} for index in range(160)]
    results = Enricher(stages=[NissanStage()]).pipe(records, on_error="return", batch_size=batch_size)
    causes = [result.cause if isinstance(result, InvalidMention) else None for result in results]
    assert causes == ["stage-failed" if index % 8 else None for index in range(160)]


@pytest.mark.parametrize(
    ("content", "expected_read_count"), [("hello", 10), ("hello " * 20_000, 3)], ids=["short", "long"]
)
def test_pipe_infinite_input_reads_one_batch_ahead(enricher, content, expected_read_count):
    ids = count()
    results = enricher.pipe(({"id": index, "content": content} for index in ids), batch_size=10)
    assert [result["id"] for result in islice(results, 2)] == ["0", "1"]
    assert next(ids) == expected_read_count
    assert enricher.enrich([POST])[0]["id"] == "1", "a suspended iterator must not hold the lock"


def test_pipe_failing_input_yields_earlier_records_first(enricher):
    def read_records():
        record = dict(POST)
        for record["id"] in "ab":
            yield record
        raise OSError

    results = enricher.pipe(read_records())
    assert [result["id"] for result in islice(results, 2)] == ["a", "b"]
    with pytest.raises(OSError):
        next(results)


@pytest.mark.parametrize(
    ("arguments", "error_type"),
    [({"records": POST}, TypeError), ({"on_error": "ignore"}, SettingsError), ({"batch_size": 0}, SettingsError)],
)
def test_pipe_invalid_argument_raises_before_iteration(enricher, arguments, error_type):
    with pytest.raises(error_type):
        enricher.pipe(**{"records": []} | arguments)


@pytest.mark.parametrize(
    "overrides", [{"langauges": "en"}, {"accurate_below": 2}, {"stages": VerbStage()}, {"settings": "en"}]
)
def test_enricher_invalid_setting_raises_settings_error(overrides):
    with pytest.raises(SettingsError, match=f"(?i){next(iter(overrides))}"):
        Enricher(**overrides)


def test_enricher_environment_applies_stages_and_ignores_kafka(monkeypatch):
    settings = Settings(namespace="other")
    monkeypatch.setenv("MENTIONFLOW_SASL_USERNAME", "ada")
    monkeypatch.setenv("MENTIONFLOW_PARTITIONS", "many")
    monkeypatch.setenv("MENTIONFLOW_STAGES", "tests.support.stages:VerbStage")
    assert "annotations" in Enricher(settings).enrich([POST])[0]["enrichment"]
    assert (
        "annotations" not in Enricher(stages=[], namespace="other", sasl_username="ada").enrich([POST])[0]["enrichment"]
    )


def test_enricher_pickle_keeps_settings_and_stages(tmp_path, monkeypatch):
    (tmp_path / "catalog.csv").write_text("id,name,type\nzorblat,Zorblat,company\n")
    monkeypatch.chdir(tmp_path)
    original = Enricher(catalog="catalog.csv", stages=[VerbStage()])
    [expected] = original.enrich([POST])
    monkeypatch.chdir(tmp_path.parent)
    monkeypatch.setenv("MENTIONFLOW_LANGUAGES", "nl")
    assert pickle.loads(pickle.dumps(original)).enrich([POST]) == [expected]
    assert expected["enrichment"]["entities"][0]["id"] == "zorblat"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_enricher_fork_during_call_works_in_child():
    entered, release = threading.Event(), threading.Event()

    class BlockingStage(Stage):
        name = "blocking"

        def process(self, doc):
            if doc.id == "block":
                entered.set()
                release.wait()

    enricher = Enricher(stages=[BlockingStage()])
    expected = enricher.enrich([POST])
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe()
    child = context.Process(target=lambda: sender.send(enricher.enrich([POST])))
    with ThreadPoolExecutor() as executor:
        call = executor.submit(enricher.enrich, [POST | {"id": "block"}])
        entered.wait()
        child.start()
        release.set()
    try:
        assert receiver.poll(60)
        assert receiver.recv() == expected
    finally:
        child.kill()
        child.join()
    assert call.result()[0]["id"] == "block"


def test_enricher_shared_between_threads_gives_same_results(enricher):
    batches = [[{"id": index, "content": f"word{batch}x{index} in Paris"} for index in range(50)] for batch in range(8)]
    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(enricher.enrich, batches)) == list(map(enricher.enrich, batches))


def test_enricher_leaves_garbage_collector_and_blas_threads_unchanged(tmp_path, monkeypatch):
    (tmp_path / "catalog.csv").write_text("id,name,type\nzorblat,Zorblat,company\n")
    calls = []
    with threadpool_limits(2), monkeypatch.context() as patch:
        for name in ("disable", "enable", "collect", "freeze", "set_threshold"):
            patch.setattr(gc, name, lambda *_, name=name: calls.append(name))
        patch.setattr(OpenBLASController, "set_num_threads", lambda *_: calls.append("set_num_threads"))
        Enricher(catalog=tmp_path / "catalog.csv").enrich([POST, {"id": 2, "content": "c u 2morow"}])
    assert calls == []
