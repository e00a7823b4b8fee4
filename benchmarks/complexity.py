"""Checks that time and memory are linear in a post's size: `python -m benchmarks.complexity [KIND ...]`.

Each post is decoded, enriched and serialized in its own forked process. The time is CPU time, which depends little on
the machine's load. The memory is the increase of the process's peak resident memory.
"""

import faulthandler
import math
import multiprocessing
import random
import re
import signal
import string
import sys
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Annotated

import typer

from benchmarks.inputs import FIXTURE_DIRECTORY
from benchmarks.timing import read_peak_megabytes
from mentionflow import Settings
from mentionflow.io.decoder import MentionDecoder
from mentionflow.mention import Mention, dump_json
from mentionflow.ml.blas import limit_blas_threads
from mentionflow.pipeline import Pipeline

SMALL_SIZE, LARGE_SIZE = 100_000, 1_000_000
# Linear growth gives 10, and quadratic 100. Values below the minimums are mostly noise, and are rounded up.
MAX_RATIO = 20
MAX_SECONDS = 3
MIN_SECONDS, MIN_MEGABYTES = 0.02, 10

_POSTS = re.sub(r"\[|\]\(\w+\)", "", (FIXTURE_DIRECTORY / "brand-posts.txt").read_text("utf-8")).splitlines()
_ROW_FORMAT = "{:<14}" + "{:>11}" * 6
_pipeline: Pipeline


def _generate_word() -> str:
    return "".join(random.choices(string.ascii_lowercase, k=7))


# A post is a concatenation of the fragments that its kind generates.
KINDS: dict[str, Callable[[], str]] = {
    "ordinary": lambda: random.choice(_POSTS) + " ",
    "one-word": _generate_word,
    "one-letter": lambda: "a",
    "new-words": lambda: _generate_word() + " ",
    "hashtags": lambda: f"#{_generate_word().title()}{_generate_word().title()} ",
    "one-hashtag": lambda: random.choice(["best", "phone", "ever"]),
    "entities": lambda: random.choice(["Apple, ", "London, ", "Barack Obama, ", "Nissan Leaf, "]),
    "one-entity": lambda: random.choice(["Apple ", "New York "]),
    "emoji": lambda: chr(random.randrange(0x1F600, 0x1F640)),
    "joined-emoji": lambda: "👩\u200d",
    "punctuation": lambda: random.choice(string.punctuation),
    "numbers": lambda: random.choice(["1.", "2-", "3:", "4/"]),
    "links": lambda: random.choice(["a.", "b-", "www.", "a@"]),
    "escapes": lambda: random.choice(["&amp;", "e\u0301", "\u200b", "𝗯"]),
    "retweets": lambda: "RT @ada: ",
    "nested-html": lambda: "<blockquote><span>a ",
    "open-html": lambda: random.choice(['<a b="', "<!-", "<a ", "&#1", "= "]),
}


def _generate_post(kind: str, size: int) -> bytes:
    random.seed(0)
    text = bytearray(b"#" if kind == "one-hashtag" else b"")
    while len(text) < size:
        text += KINDS[kind]().encode()
    return dump_json({"id": "1", "content": text.decode()})


def _set_cpu_timeout(seconds: float) -> None:
    """Terminate this process with a traceback after `seconds` of CPU time."""
    faulthandler.register(signal.SIGPROF, chain=True)
    signal.setitimer(signal.ITIMER_PROF, seconds)


def _measure_post(kind: str, raw: bytes) -> tuple[float, float]:
    decoder = MentionDecoder(Settings(format="mastodon" if kind.endswith("html") else "mentionflow"))
    peak, start = read_peak_megabytes(), time.process_time()
    [mention] = decoder.decode_json(raw)
    assert isinstance(mention, Mention), mention
    [record] = _pipeline.process([mention])
    assert isinstance(record, dict), record
    assert record["enrichment"]["status"] == "enriched"
    dump_json(record)
    return time.process_time() - start, read_peak_megabytes() - peak


def _measure_in_subprocess(kind: str, size: int, timeout: float) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _set_cpu_timeout, (timeout,)) as pool:
        try:
            return pool.submit(_measure_post, kind, _generate_post(kind, size)).result()
        except BrokenExecutor:
            return math.inf, math.inf


def main(kinds: Annotated[list[str] | None, typer.Argument(help=", ".join(KINDS))] = None) -> None:
    """Compare a post of 100 kB with one of 1 MB. The exit status is 1 if any kind is superlinear."""
    global _pipeline
    _pipeline = Pipeline(Settings(languages=("all",), catalog=FIXTURE_DIRECTORY / "homonyms-dev.csv"))
    print(_ROW_FORMAT.format("post", "100 kB: s", "MB", "1 MB: s", "MB", "time ratio", "mem ratio"))
    superlinear_kinds = []
    with limit_blas_threads():
        _measure_post("ordinary", _generate_post("ordinary", 5000))  # Parts of the model load on first use.
        for kind in kinds or KINDS:
            seconds, megabytes = _measure_in_subprocess(kind, SMALL_SIZE, MAX_SECONDS)
            timeout = MAX_RATIO * max(seconds, MIN_SECONDS)
            large_seconds, large_megabytes = (
                _measure_in_subprocess(kind, LARGE_SIZE, timeout + 1) if seconds < math.inf else (math.inf,) * 2
            )
            ratios = large_seconds / max(seconds, MIN_SECONDS), large_megabytes / max(megabytes, MIN_MEGABYTES)
            cells = f"{seconds:.2f}", f"{megabytes:.0f}", f"{large_seconds:.2f}", f"{large_megabytes:.0f}"
            print(_ROW_FORMAT.format(kind, *cells, *(f"{ratio:.1f}" for ratio in ratios)), flush=True)
            superlinear_kinds += [] if all(ratio <= MAX_RATIO for ratio in ratios) else [kind]
    if superlinear_kinds:
        sys.exit(f"time or memory grew by a factor above {MAX_RATIO} for: {', '.join(superlinear_kinds)}")


if __name__ == "__main__":
    typer.run(main)
