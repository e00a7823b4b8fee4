"""Times commands from start to exit: `python -m benchmarks.commands {enrich,training} --data DIRECTORY`."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

import mentionflow
from benchmarks import inputs
from benchmarks.reporting import DataDirectory, Measurement, print_measurements
from mentionflow.mention import Record
from mentionflow.training.corpus.lexical import read_spelling_corpus
from mentionflow.training.corpus.readers import read_corpora

TWEET_COUNT = 1_000_000
_STARTUP_RUN_COUNT = 5
# A small input and a larger one for each command.
_NER_CORPORA = (["wnut-2016/dev_2015"], ["wnut-2016/train", "wnut-2016/dev"])
_SPELLING_CORPORA = ("multilexnorm/en/dev.norm", "multilexnorm/en/train.norm")
_EVALUATION_CORPORA = (["wnut-2016/dev_2015"], ["wnut-2016/train", "wnut-2016/test", "broad-twitter-corpus/btc.train"])
_ADAPTATION_TWEET_COUNTS = (1000, 10_000)

app = typer.Typer(add_completion=False)


def run_benchmark(data_directory: Path, tweet_count: int = TWEET_COUNT) -> list[Measurement]:
    """Time start-up, and `enrich` on large files with one process and with two."""
    measurements = []
    for arguments, maximum in ((("--help",), 0.3), (("enrich", "--text", "luv my nissan"), 2)):
        for name, timer in ((" ".join(arguments), _time_command), ("  without cached bytecode", _time_first_run)):
            seconds = statistics.median(timer(*arguments) for _ in range(_STARTUP_RUN_COUNT))
            measurements.append(Measurement(name, seconds, "s", maximum=maximum))
    tweets = inputs.synthesize_tweets(inputs.load_everyday_tweets(data_directory), tweet_count)
    return [
        *measurements,
        *_compare_process_counts("tweets", tweets, min_speedup=1.7),
        *_compare_process_counts("reviews", inputs.load_reviews(data_directory)),
    ]


def _compare_process_counts(name: str, mentions: list[Record], min_speedup: float | None = None) -> list[Measurement]:
    with tempfile.TemporaryDirectory() as directory:
        path = inputs.write_mentions(mentions, Path(directory) / "mentions.jsonl")
        serial, parallel = (len(mentions) / _time_command("enrich", path, "--processes", count) for count in "12")
    return [
        Measurement(f"enrich FILE, {len(mentions):,} {name}, 1 process", serial, "posts/s"),
        Measurement("  2 processes", parallel, "posts/s"),
        Measurement("  speedup", parallel / serial, "x", minimum=min_speedup),
    ]


def _time_train(data_directory: Path, model_directory: Path) -> Iterator[Measurement]:
    """Time `train`. The last model, a CRF, remains in `model_directory`."""
    for path in (data_directory / name for name in _SPELLING_CORPORA):
        seconds = _time_command("train", path, "-o", model_directory)
        yield Measurement(f"train, {len(read_spelling_corpus(path)):,} posts of spelling pairs", seconds, "s")
    for flags in (["--engine", "crf", "--from-scratch"], ["--engine", "crf"]):
        for paths in ([data_directory / name for name in names] for names in _NER_CORPORA):
            seconds = _time_command("train", *paths, *flags, "-o", model_directory)
            yield Measurement(f"train {' '.join(flags)}, {len(read_corpora(paths)):,} tweets", seconds, "s")


def _time_evaluate(data_directory: Path) -> Iterator[Measurement]:
    for paths in ([data_directory / name for name in names] for names in _EVALUATION_CORPORA):
        yield Measurement(f"evaluate, {len(read_corpora(paths)):,} tweets", _time_command("evaluate", *paths), "s")


def _time_adapt(data_directory: Path, model_directory: Path) -> Iterator[Measurement]:
    tweets = inputs.load_brand_tweets(data_directory)
    flags = ("--model", model_directory, "--dev", data_directory / "wnut-2016/dev_2015", "--rounds", "1")
    for count in _ADAPTATION_TWEET_COUNTS:
        path = inputs.write_mentions(tweets[:count], model_directory.with_name("mentions.jsonl"))
        seconds = _time_command("adapt", path, *flags, "-o", model_directory.with_name("adapted"))
        yield Measurement(f"adapt, 1 round of a CRF, {count:,} tweets", seconds, "s")


def _time_first_run(*arguments: str) -> float:
    """Time a command on a copy of the package that has no cached bytecode, as in a new clone."""
    with tempfile.TemporaryDirectory() as directory:
        package = Path(mentionflow.__file__).parent
        shutil.copytree(package, Path(directory) / package.name, ignore=shutil.ignore_patterns("__pycache__"))
        return _time_command(*arguments, PYTHONPATH=directory)


def _time_command(*arguments: str | Path, **variables: str) -> float:
    command = [sys.executable, "-m", "mentionflow", *map(str, arguments)]
    start_time = time.perf_counter()
    result = subprocess.run(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, env=os.environ | variables, text=True
    )
    if result.returncode:
        sys.exit(f"{' '.join(command)} exited with status {result.returncode}:\n{result.stderr}")
    return time.perf_counter() - start_time


@app.command("enrich")
def report_enrich(
    data_directory: DataDirectory,
    tweet_count: Annotated[int, typer.Option("--tweets", min=1, help="The size of the large file.")] = TWEET_COUNT,
) -> None:
    """Time start-up and `enrich`."""
    print_measurements(run_benchmark(data_directory, tweet_count))


@app.command("training")
def report_training(data_directory: DataDirectory) -> None:
    """Time `train`, `evaluate` and `adapt`, once on a small input and once on a larger one. None requires torch."""
    with tempfile.TemporaryDirectory() as directory:
        model = Path(directory, "crf")
        print_measurements(
            [*_time_train(data_directory, model), *_time_evaluate(data_directory), *_time_adapt(data_directory, model)]
        )


if __name__ == "__main__":
    app()
