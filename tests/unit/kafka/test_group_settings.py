"""Recording, adopting and comparing the workers' settings."""

import os

from mentionflow.cli.options import ENRICHMENT, INPUT
from mentionflow.kafka.group_settings import (
    RECORDED_SETTINGS,
    SettingsSnapshot,
    adopt_worker_settings,
    find_mismatches,
)
from mentionflow.settings import Settings


def make_snapshot(**values):
    return SettingsSnapshot.model_validate_json(SettingsSnapshot.from_settings(Settings(**values)).encode())


def get_mismatched_flags(settings, snapshots):
    mismatches = find_mismatches(adopt_worker_settings(settings, snapshots), snapshots)
    return [next(word for word in mismatch.split() if word.startswith("--")).strip(",") for mismatch in mismatches]


def test_recorded_settings_cover_enrichment_flags():
    assert {*ENRICHMENT, *INPUT} <= set(RECORDED_SETTINGS)


def test_adopt_unset_settings_take_worker_values(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "model.json").write_text("{}")
    snapshots = [make_snapshot(languages="nl,en", format="reddit", model="model", catalog_topic="brands")] * 2
    monkeypatch.chdir(tmp_path.parent)
    settings = adopt_worker_settings(Settings(), snapshots)
    assert (settings.languages, settings.format, settings.catalog_topic) == (("nl", "en"), "reddit", "brands")
    assert settings.model == tmp_path / "model"
    assert find_mismatches(settings, snapshots) == []


def test_adopt_code_settings_are_compared_but_not_taken():
    snapshots = [make_snapshot(stages="package:Stage", accurate="some/model")]
    assert sorted(get_mismatched_flags(Settings(), snapshots)) == ["--accurate", "--stages"]
    assert get_mismatched_flags(Settings(stages="package:Stage", accurate="some/model"), snapshots) == []


def test_mismatch_files_are_compared_by_content(tmp_path):
    original, copy = tmp_path / "original.csv", tmp_path / "copy.csv"
    original.write_text("id,name,type\n")
    snapshots = [make_snapshot(catalog=original)]
    original.rename(copy)
    assert get_mismatched_flags(Settings(), snapshots) == ["--catalog"]
    assert get_mismatched_flags(Settings(catalog=copy), snapshots) == []
    assert get_mismatched_flags(Settings(catalog=copy), [make_snapshot()]) == ["--catalog"]
    copy.write_text("changed")
    assert get_mismatched_flags(Settings(catalog=copy), snapshots) == ["--catalog"]


def test_mismatch_pipe_is_not_read(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    assert get_mismatched_flags(Settings(catalog=pipe), [make_snapshot(catalog=pipe)]) == ["--catalog"]


def test_mismatch_workers_disagree():
    snapshots = [make_snapshot(languages="en"), make_snapshot(languages="en,nl")]
    assert get_mismatched_flags(Settings(), snapshots) == ["--languages"]


def test_encode_long_values_keeps_only_digests():
    fields = "content=" + "x" * 5000
    assert len(SettingsSnapshot.from_settings(Settings(fields=fields)).encode()) < 1000
    assert get_mismatched_flags(Settings(), [make_snapshot(fields=fields)]) == ["--fields"]
    assert get_mismatched_flags(Settings(fields=fields), [make_snapshot(fields=fields)]) == []
