"""Fuzzes the tokenizer and the readers with atheris: `python -m tests.fuzz [TARGET ...] [--seconds 40]`.

Each target runs in a process of its own, under limits on CPU time and memory. Its inputs and findings are kept in
.cache/fuzz. Once a finding is fixed, add it to tests/cases/fuzz-findings.jsonl.
"""

import argparse
import multiprocessing
import os
import sys
import time
from itertools import count
from pathlib import Path

import atheris

OUTPUT_DIRECTORY = Path(__file__).parents[2] / ".cache" / "fuzz"
TARGET_NAMES = ("tokenizer", "mention", "platforms", "messages", "files", "catalog", "corpora")
MAX_MEMORY_MB = 1024
INPUT_TIMEOUT_SECONDS = 10
# Random mutation rarely produces these tokens.
DICTIONARY = [b"null", b"true", b"[]", b"{}", b'""', b"1e999", b"-1", b"\\ud83d", b"\\u0000", b"\r\n", b"\xef\xbb\xbf"]
DICTIONARY += [
    b"&amp;",
    b"&#",
    b"&nbsp;",
    b"&#32;",
    b"<!--",
    b"</p>",
    *(mark.encode() for mark in "\u200d\ufe0f\u0301’²İ😍"),
]


def fuzz_target(name, seconds):
    with atheris.instrument_imports(include=["mentionflow"]):
        from tests.fuzz.targets import TARGETS, get_seeds
    inputs = OUTPUT_DIRECTORY / name
    inputs.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(get_seeds(name)):
        (inputs / f"seed-{index}").write_bytes(seed)
    dictionary_path = OUTPUT_DIRECTORY / "tokens.dict"
    dictionary_path.write_text("".join('"' + "".join(f"\\x{byte:02x}" for byte in word) + '"\n' for word in DICTIONARY))
    deadline, runs = time.process_time() + seconds, count()

    def run_input(data):
        # libFuzzer's time limit counts wall time, so a busy machine would run fewer inputs.
        if time.process_time() > deadline:
            print(f"{name}: nothing found in {next(runs):,} inputs", flush=True)
            os._exit(0)
        next(runs)
        TARGETS[name](data)

    limits = [f"-rss_limit_mb={MAX_MEMORY_MB}", f"-timeout={INPUT_TIMEOUT_SECONDS}", "-max_len=2048"]
    files = [f"-dict={dictionary_path}", f"-artifact_prefix={OUTPUT_DIRECTORY}/{name}-", str(inputs)]
    atheris.Setup([sys.argv[0], "-verbosity=0", *limits, *files], run_input)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "targets", nargs="*", metavar="TARGET", help=f"any of {', '.join(TARGET_NAMES)}; by default all"
    )
    parser.add_argument("--seconds", type=int, default=40, help="of CPU time, for each target")
    arguments = parser.parse_args()
    failed = []
    for name in arguments.targets or TARGET_NAMES:
        if name not in TARGET_NAMES:
            parser.error(f"there is no target {name}")
        print(f"Fuzzing {name}", flush=True)
        process = multiprocessing.get_context("fork").Process(target=fuzz_target, args=(name, arguments.seconds))
        process.start()
        process.join()
        failed += [name] if process.exitcode else []
    sys.exit(f"Findings in {', '.join(failed)}: the inputs are in {OUTPUT_DIRECTORY}" if failed else 0)


if __name__ == "__main__":
    main()
