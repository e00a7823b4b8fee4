"""`reprocess`: the workers' settings, and changes that arrive while it runs."""

import time

import orjson
import pytest

from mentionflow.errors import MentionflowError, SettingsError
from mentionflow.kafka.ordering import Version
from mentionflow.mention import make_account_deletion, make_deletion
from mentionflow.pipeline import Pipeline
from mentionflow.settings import Settings
from mentionflow.worker import reprocess
from tests.support.kafka_harness import MENTIONFLOW, make_post

NOW = int(time.time() * 1000)
DUTCH = "Ik heb gisteren een nieuwe Zorvex gekocht en ik ben er heel erg blij mee"


@pytest.fixture(scope="module")
def pipeline():
    return Pipeline(Settings())


def make_settings(kafka, **values):
    return Settings(bootstrap_servers=kafka.address, namespace=kafka.namespace, partitions=1, **values)


def make_reprocessor(kafka, pipeline, monkeypatch, before_first_batch):
    process, callbacks = pipeline.process, [before_first_batch]

    def process_after_callback(mentions):
        if callbacks:
            callbacks.pop()()
        return process(mentions)

    monkeypatch.setattr(pipeline, "process", process_after_callback)
    monkeypatch.setattr(reprocess, "MAX_BATCH_MENTIONS", 2)
    return reprocess.Reprocessor(make_settings(kafka), pipeline, NOW)


def read_history(kafka):
    """Return the contents that each ID has had on the enriched topic."""
    history = {}
    for record in kafka.read_topic("enriched"):
        history.setdefault(record.key.decode(), []).append(record.value and orjson.loads(record.value)["content"])
    return history


def test_reprocess_concurrent_edit_or_deletion_stays_last(kafka, pipeline, monkeypatch):
    kafka.send_records([make_post("earlier")], partition=0, timestamp_ms=NOW - 1)
    kafka.send_records(map(make_post, ["a", "b", "c", "d", "e", "skewed"]), partition=0, timestamp_ms=NOW)
    kafka.send_records([{"id": "skewed", "deleted": True}], partition=0, timestamp_ms=NOW - 1)

    def send_changes():
        deletions = [{"id": key, "deleted": True} for key in "bd"]
        kafka.send_records(
            [make_post("a", "edited"), make_post("c", "edited"), *deletions, make_post("new")], partition=0
        )

    make_reprocessor(kafka, pipeline, monkeypatch, send_changes).run()
    # "a" and "b" were in the first batch. "c" and "d" are left to the workers, like everything outside the period.
    assert read_history(kafka) == {"a": ["hello", "edited"], "b": ["hello", None], "e": ["hello"]}


def test_reprocess_stop_finishes_batch_and_raises(kafka, pipeline, monkeypatch):
    kafka.send_records(map(make_post, "abcde"), partition=0, timestamp_ms=NOW)
    reprocessor = make_reprocessor(kafka, pipeline, monkeypatch, lambda: reprocessor.stop())
    with pytest.raises(MentionflowError, match="stopped before the end"):
        reprocessor.run()
    assert read_history(kafka).keys() == {"a", "b"}


def test_reprocess_all_records_skipped_raises(kafka, pipeline):
    reprocess.Reprocessor(reprocess.resolve_settings(make_settings(kafka)), pipeline, NOW).run()  # An empty period.
    kafka.send_records([{"id": number, "body": "hello"} for number in range(3)], timestamp_ms=NOW)
    with pytest.raises(SettingsError, match="none of the 3 records"):
        reprocess.Reprocessor(make_settings(kafka), pipeline, NOW).run()


def test_reprocess_adopts_worker_settings_and_rejects_mismatch(kafka, tmp_path):
    catalog = tmp_path / "catalog.csv"
    catalog.write_text("id,name,type\nzorvex,Zorvex,company\n")
    kafka.send_records([{"id": "dutch", "body": DUTCH}, b"not JSON"])
    worker_settings = {"languages": "en,nl", "catalog": catalog, "fields": "content=body"}
    kafka.start_process([*MENTIONFLOW, "run"], **worker_settings)
    kafka.wait_until_caught_up()

    result = kafka.run_command("reprocess", "--since", "1h")
    assert result.returncode == 0, result.stderr
    original, copy = kafka.read_topic("enriched")
    assert copy.value == original.value
    assert "zorvex" in [entity.get("id") for entity in orjson.loads(copy.value)["enrichment"]["entities"]]
    assert Version.from_output(copy).origin == Version.from_output(original).origin

    with pytest.raises(SettingsError, match="the workers use --languages en,nl, and this command --languages en"):
        reprocess.resolve_settings(make_settings(kafka, languages="en"))
    forced = reprocess.resolve_settings(make_settings(kafka, languages="en"), force=True)
    assert (forced.languages, forced.catalog, forced.fields) == (("en",), catalog, "content=body")
    with pytest.raises(SettingsError, match="recorded no settings"):
        reprocess.resolve_settings(make_settings(kafka, consumer_group="misspelled"))

    catalog.write_text("id,name,type\n")
    result = kafka.run_command("reprocess", "--since", "1h")
    assert (result.returncode, kafka.sum_end_offsets("enriched")) == (1, 2)
    assert f"--catalog {catalog}" in result.stderr


def test_reprocess_deleted_parent_gives_tombstone(kafka, pipeline):
    links = {
        "by-account": {"author": "ada"},
        "repost": {"repost_of": "original"},
        "edited": {"version_ids": ["edited", "later-id"]},
        "other-account": {"author": "bob"},
    }
    kafka.send_records([make_post(key) | fields for key, fields in links.items()], timestamp_ms=NOW)
    deletions = [make_account_deletion("ada"), make_deletion("original"), make_deletion("later-id")]
    kafka.send_records(deletions, timestamp_ms=NOW + 1)
    kafka.send_records([make_post("sent-again") | {"author": "ada"}], timestamp_ms=NOW + 2)

    reprocess.Reprocessor(make_settings(kafka), pipeline, NOW).run()
    deleted_ids = ["by-account", "repost", "edited", *(deletion["id"] for deletion in deletions)]
    assert read_history(kafka) == {key: [None] for key in deleted_ids} | {
        "other-account": ["hello"],
        "sent-again": ["hello"],
    }
