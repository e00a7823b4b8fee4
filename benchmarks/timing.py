"""Interleaved timing of several enrichers, for a machine whose speed drifts.

Each subject is a new process on the same core. They alternate in short time slices, so a slowdown of the machine
affects all of them equally. Model loading is timed separately, and there is no warm-up.
"""

import multiprocessing
import os
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, Protocol

from threadpoolctl import threadpool_limits

from mentionflow.mention import Record

BATCH_SIZE = 1000
_CHARACTERS_PER_SLICE = 200_000
_MIN_SLICE_COUNT = 3


class SupportsEnrich(Protocol):
    """`Enricher`, or a system that is compared with it."""

    def enrich(self, mentions: list[Record]) -> list[Record]:
        """Return each mention with its `enrichment`."""


class Subject(NamedTuple):
    """A system to time, and its input. `factory` must be picklable."""

    factory: Callable[[], SupportsEnrich]
    mentions: list[Record]
    batch_size: int = BATCH_SIZE


class Timing(NamedTuple):
    """The result for one subject. `throughput` is in mentions per second."""

    load_seconds: float
    batch_seconds: list[float]
    throughput: float
    peak_megabytes: float


_enricher: SupportsEnrich


def time_interleaved(*subjects: Subject) -> list[Timing]:
    """Time each subject on its mentions. The size of the first subject's input sets the number of time slices."""
    character_count = sum(len(mention["content"]) for mention in subjects[0].mentions)
    slice_count = max(character_count // _CHARACTERS_PER_SLICE, _MIN_SLICE_COUNT)
    with ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))) for _ in subjects]
        load_times = [
            pool.submit(_load_enricher, subject.factory).result() for pool, subject in zip(pools, subjects, strict=True)
        ]
        batch_times: list[list[float]] = [[] for _ in subjects]
        for index in range(slice_count):
            for pool, (_, mentions, size), seconds in zip(pools, subjects, batch_times, strict=True):
                starts = range(0, len(mentions), size)
                starts = starts[index * len(starts) // slice_count : (index + 1) * len(starts) // slice_count]
                seconds += pool.submit(_time_batches, [mentions[start : start + size] for start in starts]).result()
        return [
            Timing(load_time, seconds, len(subject.mentions) / sum(seconds), pool.submit(read_peak_megabytes).result())
            for pool, subject, load_time, seconds in zip(pools, subjects, load_times, batch_times, strict=True)
        ]


def read_peak_megabytes(pid: int | str = "self") -> float:
    """Return a process's peak resident memory. Unlike `getrusage`, this excludes the parent's peak."""
    return int(re.findall(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())[0]) * 1024 / 1e6


def _load_enricher(factory: Callable[[], SupportsEnrich]) -> float:
    global _enricher
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    start_time = time.perf_counter()
    _enricher = factory()
    threadpool_limits(1)
    return time.perf_counter() - start_time


def _time_batches(batches: list[list[Record]]) -> list[float]:
    seconds = []
    for batch in batches:
        start_time = time.perf_counter()
        _enricher.enrich(batch)
        seconds.append(time.perf_counter() - start_time)
    return seconds
