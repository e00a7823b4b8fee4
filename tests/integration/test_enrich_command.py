import gzip
import json
import os
import pickle
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from threading import Thread

import pytest

from mentionflow.cli.enrich import BatchEnricher
from mentionflow.io.raw_records import RawRecord
from mentionflow.pipeline import StageFailure
from mentionflow.settings import EnrichmentSettings
from tests.support import stages

RECORDS = [
    {"id": 2**70, "content": "flying to London tomorrow 🛫", "likes": 2**70},
    {"id": "b", "text": "mijn pakketje is na drie weken nog steeds niet bezorgd"},
    {"id": "b", "deleted": True},
]
LINES = [json.dumps(record) + "\n" for record in RECORDS]
COMMAND = [sys.executable, "-m", "mentionflow", "enrich"]


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "mentions.jsonl"
    path.write_text("".join(LINES))
    return path


def parse_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_enrich_file_matches_library(cli, enricher, file):
    result = cli("enrich", file, "-o", file.with_name("out.jsonl"))
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    records = parse_lines(file.with_name("out.jsonl").read_text(encoding="utf-8"))
    assert records == enricher.enrich(RECORDS)
    assert (records[0]["id"], records[0]["likes"]) == (str(2**70), 2**70)


def test_enrich_invalid_lines_are_reported_and_others_written(cli):
    result = cli("enrich", "-", stdin=LINES[0] + "{oops\n\n" + '{"id": 5}\n' + LINES[1])
    assert result.returncode == 1
    assert [record["id"] for record in parse_lines(result.stdout)] == [str(2**70), "b"]
    first, second, summary = result.stderr.splitlines()
    assert first.startswith("line 2: not valid JSON")
    assert second.startswith('line 4: the mention has no "content"')
    assert "2 of 4 records" in summary


def test_enrich_frequent_stage_failure_affects_only_those_posts(cli):
    texts = [f"this is {'POISON' if index % 4 else 'fine'} {index}" for index in range(200)]
    lines = "".join(json.dumps({"id": index, "content": text}) + "\n" for index, text in enumerate(texts))
    result = cli("enrich", "-", "--stages", "tests.support.stages:VerbStage", stdin=lines)
    assert result.returncode == 1
    assert [record["content"] for record in parse_lines(result.stdout)] == texts[::4]


def test_batch_enricher_stage_failure_names_line():
    class FailsOnFirst:
        def process_lazily(self, mentions):
            return [StageFailure(stage="ner", error=KeyError("x")), mentions[1].record]

    items = [RawRecord(index, record, 0) for index, record in enumerate([{}, *RECORDS[:2]], 1)]
    lines, report = BatchEnricher(EnrichmentSettings(), FailsOnFirst())(items)
    assert parse_lines(lines) == [RECORDS[1]]
    assert [message for *_, message in report.errors] == [
        'line 1: the mention has no "id"',
        "line 2: stage 'ner' failed: KeyError: 'x'",
    ]


def test_batch_enricher_pickles_without_models():
    batch_enricher = pickle.loads(
        pickle.dumps(BatchEnricher(EnrichmentSettings(format="twitter"), pipeline=lambda: "cannot be pickled"))
    )
    [record] = parse_lines(batch_enricher([RawRecord(1, b'{"id": 1, "text": "hello"}', 0)])[0])
    assert (record["id"], record["enrichment"]["status"]) == ("twitter:1", "enriched")


def test_enrich_platform_events_are_counted(cli, file):
    def make_event(collection, **commit):
        return {"did": "did:plc:ada", "kind": "commit", "commit": {"collection": collection, "rkey": "3k", **commit}}

    post, like = "app.bsky.feed.post", "app.bsky.feed.like"
    events = [
        make_event(post, record={"text": "hello"}),
        make_event(like),
        make_event(like),
        make_event(post, operation="delete"),
    ]
    file.write_bytes(gzip.compress(json.dumps(events).encode()))
    result = cli("enrich", file, "--format", "bluesky")
    assert (result.returncode, result.stderr) == (0, "Events with no public post: like 2\n")
    created, deleted = parse_lines(result.stdout)
    assert (created["content"], deleted["id"], deleted["deleted"]) == ("hello", created["id"], True)


def make_padded_records(count):
    """Return records large enough to be processed in parallel, with little text to enrich."""
    return [{"id": str(index), "content": f"flight {index} to London", "pad": "x" * 2000} for index in range(count)]


def test_enrich_parallel_output_matches_serial(cli, enricher):
    records = make_padded_records(600)
    lines = [json.dumps(record) + "\n" for record in records]
    result = cli("enrich", "--processes", 3, stdin="".join([*lines[:500], "{oops\n", *lines[500:]]))
    assert result.stderr.startswith("line 501: not valid JSON")

    def get_labels(record):
        return (
            record["id"],
            record["enrichment"]["tokens"],
            [entity["name"] for entity in record["enrichment"]["entities"]],
        )

    assert list(map(get_labels, parse_lines(result.stdout))) == list(map(get_labels, enricher.enrich(records)))


@pytest.mark.skipif(sys.platform != "linux", reason="finds the children in /proc")
@pytest.mark.parametrize("target", ["child", "parent"])
def test_enrich_killed_process_leaves_no_orphan(target):
    data = "".join(json.dumps(record) + "\n" for record in make_padded_records(600)).encode()
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*COMMAND, "--processes", "2"], **pipes) as process:
        writer = Thread(target=lambda: (process.stdin.write(data), process.stdin.flush()))
        writer.start()
        # Every line is enriched while the pipe is still open.
        assert [json.loads(process.stdout.readline())["id"] for _ in range(600)] == list(map(str, range(600)))
        writer.join()
        child = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()[0]
        os.kill(int(child) if target == "child" else process.pid, signal.SIGKILL)
        # This returns only when every process has closed the output.
        _, errors = process.communicate(data if target == "child" else None, timeout=120)
    if target == "child":
        assert process.returncode == 1
        assert f"process {child} was killed by signal 9, so the output is incomplete" in errors.decode()
    else:
        assert errors == b""


def test_enrich_text_prints_entities_and_tags(cli):
    result = cli("enrich", "--text", "flying to London tomorrow")
    assert "flying to [London LOCATION] tomorrow" in result.stdout
    assert "London/PROPN" in result.stdout


def test_enrich_output_equal_to_input_is_rejected(cli, file):
    result = cli("enrich", file, "-o", file)
    assert (result.returncode, file.read_text()) == (1, "".join(LINES))
    assert "is the same file as the input" in result.stderr


def test_enrich_output_equal_to_stage_module_is_rejected(file):
    source = Path(stages.__file__).read_text()
    (module_path := file.with_name("my_stages.py")).write_text(source)
    arguments = [file, "--stages", "my_stages:VerbStage", "-o", module_path]
    result = subprocess.run([*COMMAND, *arguments], cwd=file.parent, capture_output=True, text=True)
    assert (result.returncode, module_path.read_text()) == (1, source)
    assert "same file" in result.stderr


def test_enrich_missing_input_keeps_output(cli, file):
    result = cli("enrich", file.with_name("absent"), "-o", file)
    assert (result.returncode, file.read_text()) == (1, "".join(LINES))
    assert result.stderr == f"mentionflow: cannot read {file.with_name('absent')}: No such file or directory\n"


def test_enrich_unwritable_output_is_named(cli, file):
    result = cli("enrich", file, "-o", file.parent)
    assert (result.returncode, result.stderr) == (1, f"mentionflow: cannot write {file.parent}: Is a directory\n")


def test_enrich_pipe_streams_and_exits_on_broken_pipe():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(COMMAND, bufsize=0, **pipes) as process:
        process.stdin.write(LINES[1].encode())
        assert json.loads(process.stdout.readline())["id"] == "b"
        process.stdout.close()
        process.stdin.write(LINES[1].encode())
        process.wait(timeout=60)
        assert process.stderr.read() == b""


def test_enrich_terminal_shows_progress_bar(file):
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen([*COMMAND, file], stdout=subprocess.PIPE, stderr=terminal, env=environment) as process:
        os.close(terminal)
        terminal_output = b""
        with (
            suppress(OSError),
            os.fdopen(screen, "rb", buffering=0) as reader,
        ):  # Linux reports a closed terminal as EIO.
            while chunk := reader.read(4096):
                terminal_output += chunk
        assert len(process.stdout.readlines()) == 3
    assert b"100%" in terminal_output
    assert b"3 records" in terminal_output


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_enrich_appending_to_input_is_rejected(file, stream):
    with file.open("ab") as appended:
        streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, stream: appended}
        result = subprocess.run([*COMMAND, file], timeout=120, **streams)
    assert result.returncode == 1
    assert "enrichment" not in file.read_text()


def test_enrich_output_dev_stdout_keeps_appending(file):
    output = file.with_name("out.jsonl")
    output.write_text("{}\n")
    with output.open("ab") as appended:
        subprocess.run([*COMMAND, file, "-o", "/dev/stdout"], stdout=appended, timeout=120, check=True)
    assert [record.get("id") for record in parse_lines(output.read_text())] == [None, str(2**70), "b", "b"]


STAGES_MODULE = """
import multiprocessing, os
from mentionflow import Stage
from mentionflow.io import parallel

if os.environ["START_METHOD"] == "spawn":
    parallel.can_fork = lambda: False
print("imported")

class ProcessIdStage(Stage):
    name = "process_id"

    def process(self, doc):
        print("processing")
        if "550" in [token.text for token in doc.tokens]:
            raise ValueError("one bad mention")
        doc.annotations["process_id"] = os.getpid()

class BrokenInChildStage(Stage):
    name = "broken_in_child"

    def process(self, doc):
        if multiprocessing.parent_process():
            raise ValueError("every mention")
"""


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_enrich_runs_user_stages_in_child_processes(cli, file, start_method):
    file.with_name("user_stages.py").write_text(STAGES_MODULE)
    file.write_text("".join(json.dumps(record) + "\n" for record in make_padded_records(600)))
    variables = {"PYTHONPATH": os.pathsep.join([str(file.parent), *sys.path]), "START_METHOD": start_method}

    result = cli("enrich", file, "--processes", 2, "--stages", "user_stages:ProcessIdStage", **variables)
    records = parse_lines(result.stdout)
    assert [record["id"] for record in records] == [str(index) for index in range(600) if index != 550]
    assert len({record["enrichment"]["annotations"]["process_id"] for record in records}) == 3
    assert (result.returncode, "line 551: stage 'process_id' failed" in result.stderr) == (1, True)

    output = file.with_name("out.jsonl")
    result = cli(
        "enrich", file, "-o", output, "--processes", 2, "--stages", "user_stages:BrokenInChildStage", **variables
    )
    assert (result.returncode, output.exists(), "Traceback" in result.stderr) == (1, False, False)
    assert "broken_in_child" in result.stderr.splitlines()[-1]
    assert "left out" not in result.stderr
