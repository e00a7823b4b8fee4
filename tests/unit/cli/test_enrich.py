import bz2
import gzip
import json
import lzma
import os
import shutil
import stat
from compression import zstd
from pathlib import Path
from threading import Thread

import pytest

from mentionflow.cli import enrich as enrich_module
from mentionflow.cli.enrich import enrich_file
from mentionflow.errors import InputFileError, SettingsError
from mentionflow.io.output import OutputFileError, open_output
from mentionflow.pipeline import Pipeline
from mentionflow.settings import EnrichmentSettings

CASES_DIRECTORY = Path(__file__).parents[2] / "cases"
PLATFORM_CASES = json.loads((CASES_DIRECTORY / "platforms" / "expected.json").read_bytes())
LINE = b'{"id": "1", "content": "flying to London"}\n'
OLD_OUTPUT = b"the previous output\n"


@pytest.fixture(scope="module")
def pipeline():
    return Pipeline(EnrichmentSettings())


@pytest.fixture
def run_enrich(monkeypatch, pipeline, tmp_path):
    """Runs the command in this process on a file with the given content, sharing one pipeline."""
    monkeypatch.setattr(enrich_module, "Pipeline", lambda settings, strict: pipeline)
    monkeypatch.setattr(enrich_module, "configure_gc", lambda: None)

    def run(content, output_path, **settings):
        (tmp_path / "input").write_bytes(content)
        enrich_file(tmp_path / "input", output_path, EnrichmentSettings(processes=1, **settings))

    return run


@pytest.fixture
def existing_output(tmp_path):
    (tmp_path / "out.jsonl").write_bytes(OLD_OUTPUT)
    return tmp_path / "out.jsonl"


def parse_ids(data):
    return [json.loads(line)["id"] for line in data.splitlines()]


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.mark.parametrize("name", PLATFORM_CASES)
def test_enrich_platform_file_gives_expected_records(run_enrich, existing_output, name):
    case = PLATFORM_CASES[name]
    settings = {"format": case["args"][1]} if case["args"] else {}
    run_enrich((CASES_DIRECTORY / "platforms" / name).read_bytes(), existing_output, **settings)
    output = existing_output.read_text("utf-8")
    for line, expected in zip(output.splitlines(), case["records"], strict=True):
        assert {key: json.loads(line).get(key) for key in expected} == expected
    assert "absent" not in case or case["absent"] not in output


@pytest.mark.parametrize(
    "content",
    [
        b"Key,Body\n1,a\n",
        b'{"key": 1, "body": "a"}\n',
        gzip.compress(LINE)[:-8] + bytes(8),
        LINE.decode().encode("utf-16"),
    ],
    ids=["unknown columns", "only invalid records", "corrupt gzip", "UTF-16"],
)
def test_enrich_unusable_input_keeps_existing_output(run_enrich, existing_output, tmp_path, content):
    with pytest.raises(InputFileError):
        run_enrich(content, existing_output)
    assert existing_output.read_bytes() == OLD_OUTPUT
    assert list_names(tmp_path) == ["input", "out.jsonl"]


@pytest.mark.parametrize(
    "content",
    [b"[" + LINE + b', {"id', b'id,content\n1,a\n2,"open\n3,b\n', gzip.compress(LINE * 2)[:-11]],
    ids=["array", "CSV", "gzip"],
)
def test_enrich_truncated_input_writes_only_new_files(run_enrich, existing_output, tmp_path, capsys, content):
    for output_path in (existing_output, tmp_path / "new.jsonl"):
        with pytest.raises(InputFileError):
            run_enrich(content, output_path)
    [partial_path] = tmp_path.glob("*.partial")
    assert existing_output.read_bytes() == OLD_OUTPUT
    assert parse_ids(partial_path.read_bytes()) == parse_ids((tmp_path / "new.jsonl").read_bytes()) == ["1"]
    assert str(partial_path) in capsys.readouterr().err


def test_enrich_with_some_invalid_records_replaces_output(run_enrich, existing_output):
    with pytest.raises(InputFileError, match="1 of 2"):
        run_enrich(LINE + b"{oops\n", existing_output)
    assert parse_ids(existing_output.read_bytes()) == ["1"]


@pytest.mark.parametrize("setting", ["catalog", "corrections", "model"])
@pytest.mark.parametrize("make_alias", [os.symlink, os.link, None])
def test_enrich_output_equal_to_setting_file_is_rejected(run_enrich, tmp_path, setting, make_alias):
    (tmp_path / "data").mkdir()
    path = output_path = Path(shutil.copy(CASES_DIRECTORY / "catalog.csv", tmp_path / "data"))
    if make_alias:
        make_alias(path, output_path := tmp_path / "alias")
    with pytest.raises(SettingsError, match=f"--{setting}"):
        run_enrich(LINE, output_path, **{setting: path.parent if setting == "model" else path})
    assert path.read_bytes() == (CASES_DIRECTORY / "catalog.csv").read_bytes()


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("GZ", gzip), ("zst", zstd), ("bz2", bz2), ("xz", lzma)])
def test_enrich_output_is_compressed_by_suffix(run_enrich, tmp_path, suffix, module):
    run_enrich(LINE, tmp_path / f"out.jsonl.{suffix}")
    assert parse_ids(module.decompress((tmp_path / f"out.jsonl.{suffix}").read_bytes())) == ["1"]


@pytest.mark.parametrize("name", ["out.csv", "out.csv.gz", "out.parquet", "out.zip"])
def test_enrich_output_suffix_of_other_format_is_rejected(run_enrich, tmp_path, name):
    with pytest.raises(SettingsError, match="JSON Lines"):
        run_enrich(LINE, tmp_path / name)
    assert list_names(tmp_path) == ["input"]


def test_open_output_keeps_mode_and_symbolic_link(existing_output, tmp_path):
    existing_output.chmod(0o600)
    (link := tmp_path / "link").symlink_to(existing_output)
    with open_output(link, {}) as output:
        output.write(LINE)
        assert existing_output.read_bytes() == OLD_OUTPUT
        assert [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("*.partial")] == [0o600]
    assert (link.is_symlink(), existing_output.read_bytes()) == (True, LINE)
    assert stat.S_IMODE(existing_output.stat().st_mode) == 0o600
    assert list_names(tmp_path) == ["link", "out.jsonl"]


def test_open_output_interrupted_keeps_readable_partial_file(tmp_path):
    def write_and_interrupt():
        with open_output(tmp_path / "out.gz", {}) as output:
            output.write(LINE)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_and_interrupt()
    [partial_path] = tmp_path.iterdir()
    assert (partial_path.suffix, gzip.decompress(partial_path.read_bytes())) == (".partial", LINE)


def test_open_output_writes_named_pipe_in_place(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    received = []
    reader = Thread(target=lambda: received.append(fifo.read_bytes()), daemon=True)
    reader.start()
    with open_output(fifo, {}) as output:
        output.write(LINE)
    reader.join(60)
    assert (received, fifo.is_fifo()) == ([LINE], True)


def test_open_output_missing_directory_raises(tmp_path):
    with pytest.raises(OutputFileError, match="absent"), open_output(tmp_path / "absent" / "out.jsonl", {}):
        pass
